//! Loads and runs grouped-query attention.

use lowbit_compute::{Attention, BlockIndexer, Device, KvCacheLayout, RmsNorm, Step};
use lowbit_formats::Result;

use super::activations::Activations;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::output_projection::OutputProjection;
use super::rope_tables::RopeSet;
use crate::spec::{BlockIndexerSpec, GqaSpec, NormSpec, TensorId, TensorRole as Role};
use crate::state::CacheSlot;

pub struct GqaWeights<D: Device> {
    pub spec: GqaSpec,
    /// The fused input projections.
    qkv: D::Matrix,
    query_norm: Option<RmsNorm<D>>,
    key_norm: Option<RmsNorm<D>>,
    value_norm: Option<RmsNorm<D>>,
    sinks: Option<D::Buffer>,
    indexer: Option<BlockIndexerWeights<D>>,
    /// The index of the layer's RoPE table, or `None` for a NoPE layer.
    rope_index: Option<usize>,
}

/// The norms of a block indexer. Its projection is fused with those of [`GqaWeights`].
struct BlockIndexerWeights<D: Device> {
    spec: BlockIndexerSpec,
    query_norm: RmsNorm<D>,
    key_norm: RmsNorm<D>,
    /// The index of the RoPE table for the first position of each token's block.
    block_rope_index: Option<usize>,
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads everything but the output projection, and adds the layer's RoPE to `ropes`.
    pub fn load_gqa(&self, layer_index: usize, spec: &GqaSpec, ropes: &mut RopeSet) -> Result<GqaWeights<D>> {
        let make_id = |role| TensorId::in_layer(layer_index, role);
        let projections = spec.list_input_projections().into_iter();
        let sources = projections.map(|projection| self.find_projection(make_id(projection.role), projection.has_bias));
        let query_norm_size = spec.compute_qk_norm_size(spec.head_count);
        let key_norm_size = spec.compute_qk_norm_size(spec.kv_head_count);
        let value_norm = spec.value_norm.map(NormSpec::to_unweighted);
        let sinks = spec.has_sinks.then(|| self.read_vector(make_id(Role::AttentionSinks))).transpose()?;

        let mut indexer = None;
        if let Some(indexer_spec @ BlockIndexerSpec { norm, head_dim, block_size, .. }) = spec.indexer {
            indexer = Some(BlockIndexerWeights {
                spec: indexer_spec,
                query_norm: self.load_norm(make_id(Role::IndexerQueryNorm), norm, head_dim)?,
                key_norm: self.load_norm(make_id(Role::IndexerKeyNorm), norm, head_dim)?,
                block_rope_index: spec.rope.as_ref().map(|rope| ropes.insert(&rope.align_to_blocks(block_size))),
            });
        }
        Ok(GqaWeights {
            spec: spec.clone(),
            qkv: self.matrix_loader.load_fused(&sources.collect::<Result<Vec<_>>>()?)?,
            query_norm: self.load_optional_norm(make_id(Role::QueryNorm), spec.qk_norm, query_norm_size)?,
            key_norm: self.load_optional_norm(make_id(Role::KeyNorm), spec.get_key_norm(), key_norm_size)?,
            value_norm: self.load_optional_norm(make_id(Role::Value), value_norm, spec.head_dim)?,
            sinks: sinks.map(|sinks| self.matrix_loader.upload_vector(&sinks)),
            indexer,
            rope_index: spec.rope.as_ref().map(|rope| ropes.insert(rope)),
        })
    }

    pub fn load_gqa_output(&self, layer_index: usize, spec: &GqaSpec) -> Result<OutputProjection<D>> {
        let make_id = |role| TensorId::in_layer(layer_index, role);
        let input_size = spec.head_count * spec.head_dim;
        let sub_norm = self.load_optional_norm(make_id(Role::AttentionSubNorm), spec.sub_norm, input_size)?;
        let matrix = self.load_projections(&[make_id(Role::AttentionOutput)], spec.has_output_bias)?;
        Ok(OutputProjection { sub_norm, ..OutputProjection::new(matrix) })
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Projects the residual stream to queries, keys, values and any other inputs of attention.
    pub fn project_gqa_inputs(
        &self,
        gqa: &GqaWeights<D>,
        pre_norm: Option<&RmsNorm<D>>,
        activations: &mut Activations<D>,
    ) {
        let linear = self.build_linear(pre_norm, &gqa.qkv);
        self.device.apply_linear(&linear, &activations.residual, &mut activations.mixer_input);
    }

    /// Caches any keys and values, and writes the attention output to `mixer_output`.
    pub fn apply_gqa(
        &self,
        gqa: &GqaWeights<D>,
        slot: CacheSlot,
        step: &mut Step<D>,
        activations: &mut Activations<D>,
    ) {
        let KvCacheLayout::Gqa(cache) = slot.layout else {
            unreachable!("a layer's weights and cache layout come from the same spec");
        };
        let Activations { mixer_input, mixer_output, rope_tables, .. } = activations;
        let get_rope_table = |rope_index: Option<usize>| rope_index.map(|index| &rope_tables[index]);
        let indexer = gqa.indexer.as_ref().map(|indexer| BlockIndexer {
            head_count: indexer.spec.head_count,
            top_k: indexer.spec.top_k,
            query_norm: &indexer.query_norm,
            key_norm: &indexer.key_norm,
            block_rope_table: get_rope_table(indexer.block_rope_index),
        });
        let attention = Attention {
            cache,
            layer_index: slot.layer_index,
            head_count: gqa.spec.head_count,
            sliding_window: gqa.spec.sliding_window,
            kv_source: gqa.spec.get_kv_source(),
            query_norm: gqa.query_norm.as_ref(),
            key_norm: gqa.key_norm.as_ref(),
            qk_norm_scope: gqa.spec.qk_norm_scope,
            value_norm: gqa.value_norm.as_ref(),
            rope_table: get_rope_table(gqa.rope_index),
            rope_style: gqa.spec.rope_style,
            scale: gqa.spec.softmax_scale,
            query_scaling: gqa.spec.query_scaling,
            sinks: gqa.sinks.as_ref(),
            output_gate: gqa.spec.output_gate,
            indexer,
        };
        self.device.apply_attention(&attention, mixer_input, step, mixer_output);
    }
}
