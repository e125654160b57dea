//! Reorders and splits a model's tensors as llama.cpp's converter does, without changing any code or block scale.

use std::ops::Range;

use lowbit_compute::{ScanShape, ValueHeadOrder};
use lowbit_formats::checkpoint::StoredMatrix;
use lowbit_formats::{Format, MatrixInfo, QuantizedRows, Result, WeightSource};

use super::SettingTensor;
use crate::config::{GgufExport, GgufFeature};
use crate::spec::{MlaSpec, ModelSpec, RecurrentSpec, RecurrentTensor, TensorId, TensorRole as Role, TokenMixer};
use crate::weights::{Tensor, TensorKind};

fn get_mixer(spec: &ModelSpec, id: TensorId) -> Option<&TokenMixer> {
    spec.layers.get(id.layer_index?)?.get_token_mixer()
}

/// Converts `tensor` from the orders of RoPE channels and value heads in `source_spec` to those in `file_spec`.
pub fn reorder_tensor(tensor: &Tensor, source_spec: &ModelSpec, file_spec: &ModelSpec) -> Result<Tensor> {
    let stored = match (tensor.id.role, get_mixer(source_spec, tensor.id), get_mixer(file_spec, tensor.id)) {
        (Role::Query | Role::Key, Some(TokenMixer::Gqa(source)), Some(TokenMixer::Gqa(file)))
            if source.rope_style != file.rope_style =>
        {
            // Channels `2 i` and `2 i + 1` of each head are channel `i` of the head's first and second half.
            let head_dim = file.head_dim;
            let get_source_index =
                |index: usize| index / head_dim * head_dim + index % 2 * (head_dim / 2) + index % head_dim / 2;
            select_outputs(tensor, (0..tensor.shape[0]).map(get_source_index))
        }
        (Role::Recurrent(role), _, Some(TokenMixer::Recurrent(RecurrentSpec::GatedDelta(delta))))
            if delta.head_order == ValueHeadOrder::Tiled =>
        {
            tile_value_heads(tensor, role, delta.shape)?
        }
        _ => return Ok(tensor.clone()),
    };
    Ok(Tensor { stored, ..tensor.clone() })
}

/// Selects along the first axis of the tensor's shape.
fn select_outputs(tensor: &Tensor, indices: impl Iterator<Item = usize>) -> StoredMatrix {
    if tensor.kind != TensorKind::Vector {
        return tensor.stored.select_rows(indices);
    }
    let stride = tensor.info.column_count / tensor.shape[0];
    tensor.stored.select_columns(indices.flat_map(|index| index * stride..(index + 1) * stride))
}

/// Reorders value heads so that head `j` uses key head `j % key_head_count`.
fn tile_value_heads(tensor: &Tensor, role: RecurrentTensor, shape: ScanShape) -> Result<StoredMatrix> {
    let ScanShape { key_head_count, value_head_count, value_head_dim, .. } = shape;
    let group_size = value_head_count / key_head_count;
    let heads = (0..value_head_count).map(|head| head % key_head_count * group_size + head / key_head_count);
    let head_size = match role {
        RecurrentTensor::Input | RecurrentTensor::Convolution | RecurrentTensor::Gate => value_head_dim,
        RecurrentTensor::Output => return permute_column_groups(&tensor.stored, heads.collect(), value_head_dim),
        RecurrentTensor::Norm => return Ok(tensor.stored.clone()),
        _ => 1,
    };
    // Any query and key channels precede those of the values.
    let first_value = tensor.shape[0] - value_head_count * head_size;
    let values = heads.flat_map(|head| first_value + head * head_size..first_value + (head + 1) * head_size);
    Ok(select_outputs(tensor, (0..first_value).chain(values)))
}

fn permute_column_groups(stored: &StoredMatrix, order: Vec<usize>, group_size: usize) -> Result<StoredMatrix> {
    let format = stored.info().format;
    let block_size = format.block_layout().weight_count;
    if !group_size.is_multiple_of(block_size) {
        let message = format!("cannot be {format} in GGUF: linear_value_head_dim is not a multiple of {block_size}");
        return Err(stored.make_error(message));
    }
    Ok(stored.with_weights(PermutedColumnGroups { source: stored.clone(), order }))
}

/// A matrix whose columns are equal groups of whole blocks of `source`, in another order.
struct PermutedColumnGroups {
    source: StoredMatrix,
    order: Vec<usize>,
}

impl WeightSource for PermutedColumnGroups {
    fn info(&self) -> MatrixInfo {
        self.source.info()
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<QuantizedRows> {
        // As a matrix with one group in each row, the permutation is a selection of rows.
        let source_rows = self.source.read_rows(rows)?;
        let info = source_rows.info;
        let group_count = self.order.len();
        let group_info = MatrixInfo {
            row_count: info.row_count * group_count,
            column_count: info.column_count / group_count,
            ..info
        };
        let indices = (0..info.row_count).flat_map(|row| self.order.iter().map(move |group| row * group_count + group));
        let groups = QuantizedRows { info: group_info, ..source_rows }.select_rows(&Vec::from_iter(indices));
        Ok(QuantizedRows { info, ..groups })
    }
}

/// Replaces each [`Role::KvUp`] with its transposed key rows and its value rows.
pub fn split_kv_up_projections(tensors: Vec<Tensor>, spec: &ModelSpec) -> Vec<Tensor> {
    let split_tensor = |tensor: Tensor| match get_mixer(spec, tensor.id) {
        Some(TokenMixer::Mla(mla)) if tensor.id.role == Role::KvUp => split_kv_up_projection(&tensor, mla).into(),
        _ => vec![tensor],
    };
    tensors.into_iter().flat_map(split_tensor).collect()
}

fn split_kv_up_projection(tensor: &Tensor, mla: &MlaSpec) -> [Tensor; 2] {
    let &MlaSpec { head_count, kv_lora_rank, qk_nope_head_dim, v_head_dim, .. } = mla;
    let head_size = qk_nope_head_dim + v_head_dim;
    let select_head_rows = |rows: Range<usize>| {
        tensor
            .stored
            .select_rows((0..head_count).flat_map(|head| head * head_size + rows.start..head * head_size + rows.end))
    };
    let build_tensor = |role, shape: [usize; 3], stored: StoredMatrix| Tensor {
        id: TensorId { role, ..tensor.id },
        info: stored.info(),
        shape: shape.into(),
        stored,
        ..tensor.clone()
    };
    let keys = TransposedHeads { source: select_head_rows(0..qk_nope_head_dim), head_count };
    [
        build_tensor(
            Role::TransposedKeyUp,
            [head_count, kv_lora_rank, qk_nope_head_dim],
            tensor.stored.with_weights(keys),
        ),
        build_tensor(
            Role::ValueUp,
            [head_count, v_head_dim, kv_lora_rank],
            select_head_rows(qk_nope_head_dim..head_size),
        ),
    ]
}

/// The rows of each head of `source`, transposed. An NVFP4 weight with a tensor scale of 1 is exact in BF16.
struct TransposedHeads {
    source: StoredMatrix,
    head_count: usize,
}

impl WeightSource for TransposedHeads {
    fn info(&self) -> MatrixInfo {
        let MatrixInfo { format, row_count, column_count, .. } = self.source.info();
        let format = if format.is_float() { format } else { Format::Bf16 };
        MatrixInfo {
            format,
            row_count: self.head_count * column_count,
            column_count: row_count / self.head_count,
            tensor_scale: 1.0,
        }
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<QuantizedRows> {
        let info = MatrixInfo { row_count: rows.len(), ..self.info() };
        let rank = self.source.info().column_count;
        let head_dim = info.column_count;
        let first_head = rows.start / rank;
        let heads = self.source.read_rows(first_head * head_dim..rows.end.div_ceil(rank) * head_dim)?.dequantize();
        let weights = rows.flat_map(|row| {
            let start = (row / rank - first_head) * head_dim * rank + row % rank;
            heads[start..].iter().step_by(rank).take(head_dim).copied()
        });
        Ok(QuantizedRows::quantize(info, &Vec::from_iter(weights)))
    }
}

/// Returns weights for QK-norms that have none, if the architecture keeps the scale of the queries in them.
pub fn list_qk_norm_tensors(spec: &ModelSpec, export: GgufExport) -> Vec<SettingTensor> {
    let mut tensors = Vec::new();
    for (layer_index, mixer) in spec.iter_indexed_mixers().filter(|_| export.has_feature(GgufFeature::QueryScaleInNorm))
    {
        let TokenMixer::Gqa(gqa) = mixer else { continue };
        let query_scale = gqa.softmax_scale * (gqa.head_dim as f32).sqrt();
        for (role, weight) in [(Role::QueryNorm, query_scale), (Role::KeyNorm, 1.0)] {
            let name = spec.get_family().tensors.get_gguf_name(TensorId::in_layer(layer_index, role));
            tensors.extend(name.map(|name| SettingTensor { name, values: vec![weight; gqa.head_dim] }));
        }
    }
    tensors
}
