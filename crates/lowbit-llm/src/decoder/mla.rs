//! Loads and runs multi-head latent attention.

use lowbit_compute::{Device, Indexer, KvCacheLayout, LatentAttention, LatentInputs, RmsNorm, Step};
use lowbit_formats::{Format, MatrixInfo, QuantizedRows, Result, WeightSource};
use rayon::prelude::*;

use super::activations::Activations;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::output_projection::OutputProjection;
use super::rope_tables::RopeSet;
use crate::spec::{IndexerSpec, MlaSpec, TensorId, TensorRole as Role};
use crate::state::CacheSlot;

pub struct MlaWeights<D: Device> {
    pub spec: MlaSpec,
    /// The fused projections that produce [`lowbit_compute::LatentInputs::compressed`].
    pub down_projection: D::Matrix,
    /// The norm on the compressed query. `None` if queries are projected directly from the layer's input.
    pub query_norm: Option<RmsNorm<D>>,
    /// The fused projections that produce [`lowbit_compute::LatentInputs::queries`].
    pub query_projection: D::Matrix,
    pub latent_norm: RmsNorm<D>,
    /// Each head's key projection, transposed so that it can be absorbed into the query.
    pub key_projection: D::Matrix,
    /// Each head's projection from the latent to its value.
    pub value_projection: D::Matrix,
    pub indexer: Option<IndexerWeights<D>>,
    /// The index of the layer's RoPE table.
    pub rope_index: usize,
}

/// The indexer's LayerNorm. Its projections are fused with those of [`MlaWeights`].
pub struct IndexerWeights<D: Device> {
    pub spec: IndexerSpec,
    pub key_norm: RmsNorm<D>,
    pub key_bias: D::Buffer,
}

/// The projections from the latent, with one matrix for each head.
struct KvUpRows {
    /// The key projections, transposed so that they apply to the query.
    keys: Vec<QuantizedRows>,
    values: Vec<QuantizedRows>,
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads everything but the output projection, and adds the layer's RoPE to `ropes`.
    pub fn load_mla(&self, layer_index: usize, spec: &MlaSpec, ropes: &mut RopeSet) -> Result<MlaWeights<D>> {
        let make_id = |role| TensorId::in_layer(layer_index, role);
        let mut down_sources = Vec::new();
        let mut query_sources = Vec::new();
        if spec.q_lora_rank.is_some() {
            down_sources.push(self.find_projection(make_id(Role::QueryDown), spec.has_bias)?);
            query_sources.push(self.find_tensor(make_id(Role::QueryUp))?.into());
        } else {
            query_sources.push(self.find_tensor(make_id(Role::Query))?.into());
        }
        down_sources.push(self.find_projection(make_id(Role::KvDown), spec.has_bias)?);

        let mut indexer = None;
        if let Some(indexer_spec) = spec.get_own_indexer() {
            down_sources.push(self.find_tensor(make_id(Role::IndexerKey))?.into());
            down_sources.push(self.find_tensor(make_id(Role::IndexerHeadWeights))?.into());
            query_sources.push(self.find_tensor(make_id(Role::IndexerQuery))?.into());
            indexer = Some(IndexerWeights {
                spec: indexer_spec,
                key_norm: self.load_norm(make_id(Role::IndexerKeyNorm), spec.latent_norm, indexer_spec.head_dim)?,
                key_bias: self.matrix_loader.upload_vector(&self.read_vector(make_id(Role::IndexerKeyNormBias))?),
            });
        }

        let KvUpRows { keys, values } = self.read_kv_up_projection(layer_index, spec)?;
        let load_query_norm = |rank| self.load_norm(make_id(Role::CompressedQueryNorm), spec.latent_norm, rank);
        Ok(MlaWeights {
            spec: spec.clone(),
            down_projection: self.matrix_loader.load_fused(&down_sources)?,
            query_norm: spec.q_lora_rank.map(load_query_norm).transpose()?,
            query_projection: self.matrix_loader.load_fused(&query_sources)?,
            latent_norm: self.load_norm(make_id(Role::CompressedKvNorm), spec.latent_norm, spec.kv_lora_rank)?,
            key_projection: self.matrix_loader.load_rows(&keys)?,
            value_projection: self.matrix_loader.load_rows(&values)?,
            indexer,
            rope_index: ropes.insert(&spec.rope),
        })
    }

    fn read_kv_up_projection(&self, layer_index: usize, spec: &MlaSpec) -> Result<KvUpRows> {
        let make_id = |role| TensorId::in_layer(layer_index, role);
        if self.has_tensor(make_id(Role::TransposedKeyUp)) {
            let split_heads = |role, head_row_count: usize| {
                let matrix = self.read_matrix(make_id(role))?;
                let head_starts = (0..matrix.info.row_count).step_by(head_row_count);
                head_starts.map(|start| matrix.read_rows(start..start + head_row_count)).collect::<Result<Vec<_>>>()
            };
            let keys = split_heads(Role::TransposedKeyUp, spec.kv_lora_rank)?;
            return Ok(KvUpRows { keys, values: split_heads(Role::ValueUp, spec.v_head_dim)? });
        }

        // Each head has its key rows followed by its value rows.
        let kv_up = self.read_matrix(make_id(Role::KvUp))?;
        let is_precise = self.matrix_loader.device.is_precise();
        let heads = (0..spec.head_count).into_par_iter().map(|head_index| {
            let key_start = head_index * (spec.qk_nope_head_dim + spec.v_head_dim);
            let value_start = key_start + spec.qk_nope_head_dim;
            let key = transpose_matrix(&kv_up.read_rows(key_start..value_start)?, is_precise);
            Ok((key, kv_up.read_rows(value_start..value_start + spec.v_head_dim)?))
        });
        let (keys, values): (Vec<_>, Vec<_>) = heads.collect::<Result<_>>()?;
        Ok(KvUpRows { keys, values })
    }

    pub fn load_mla_output(&self, layer_index: usize, spec: &MlaSpec) -> Result<OutputProjection<D>> {
        let id = TensorId::in_layer(layer_index, Role::AttentionOutput);
        self.load_projections(&[id], spec.has_bias).map(OutputProjection::new)
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Projects the residual stream to the query heads, the latent and the RoPE key.
    pub fn project_mla_inputs(
        &self,
        mla: &MlaWeights<D>,
        pre_norm: Option<&RmsNorm<D>>,
        activations: &mut Activations<D>,
    ) {
        let Activations { residual, mixer_input, mla_queries, .. } = activations;
        self.device.apply_linear(&self.build_linear(pre_norm, &mla.down_projection), residual, mixer_input);

        // The compressed query, if there is one, is in the leading columns of `mixer_input`.
        let query_input = if mla.query_norm.is_some() { &*mixer_input } else { &*residual };
        let norm = mla.query_norm.as_ref().or(pre_norm);
        self.device.apply_linear(&self.build_linear(norm, &mla.query_projection), query_input, mla_queries);
    }

    /// Caches the latents, and writes the attention output to `mixer_output`.
    pub fn apply_mla(
        &self,
        mla: &MlaWeights<D>,
        slot: CacheSlot,
        step: &mut Step<D>,
        activations: &mut Activations<D>,
    ) {
        let KvCacheLayout::Mla(cache) = slot.layout else {
            unreachable!("a layer's weights and cache layout come from the same spec");
        };
        let Activations { mixer_input, mla_queries, selection, mixer_output, rope_tables, .. } = activations;
        let indexer = mla.indexer.as_ref().map(|indexer| Indexer {
            cache_index: slot.indexer_index,
            head_count: indexer.spec.head_count,
            top_k: indexer.spec.top_k,
            key_norm: &indexer.key_norm,
            key_bias: &indexer.key_bias,
        });
        let attention = LatentAttention {
            cache,
            layer_index: slot.layer_index,
            q_lora_rank: mla.spec.q_lora_rank.unwrap_or(0),
            latent_norm: &mla.latent_norm,
            key_projection: &mla.key_projection,
            value_projection: &mla.value_projection,
            prefill_row_count: self.prefill_row_count,
            indexer,
            rope_table: &rope_tables[mla.rope_index],
            rope_style: mla.spec.rope_style,
            scale: mla.spec.softmax_scale,
        };
        let inputs = LatentInputs { compressed: &*mixer_input, queries: &*mla_queries };
        self.device.apply_latent_attention(&attention, &inputs, step, selection, mixer_output);
    }
}

/// Transposes `matrix`. Quantization blocks run along rows, so a quantized matrix cannot keep its format: it becomes
/// Int8, or F32 if `is_precise` is set.
fn transpose_matrix(matrix: &QuantizedRows, is_precise: bool) -> QuantizedRows {
    let MatrixInfo { format, row_count, column_count, .. } = matrix.info;
    let format = match format {
        _ if format.is_float() => format,
        _ if is_precise => Format::F32,
        _ => Format::Int8,
    };
    let weights = matrix.dequantize();
    let columns = (0..column_count).flat_map(|column| weights[column..].iter().step_by(column_count).copied());
    let info = MatrixInfo { format, row_count: column_count, column_count: row_count, tensor_scale: 1.0 };
    QuantizedRows::quantize(info, &Vec::from_iter(columns))
}
