//! Fuses and stacks a model's tensors into those that other engines read.

use std::collections::HashMap;
use std::ops::Range;

use lowbit_formats::checkpoint::StoredMatrix;
use lowbit_formats::{MatrixInfo, QuantizedRows, Result, WeightSource};

use super::tensor::{Tensor, TensorKind};
use crate::spec::{FusedRows, ModelSpec, RecurrentSpec, RecurrentTensor, TensorRole as Role, TokenMixer};

/// A tensor of an exported file: one tensor of the model, several fused projections, or stacked experts.
pub struct ExportedTensor {
    /// The module of a matrix, or the full name of a vector.
    pub name: String,
    /// The dimensions, outermost first.
    pub shape: Vec<usize>,
    parts: Vec<Tensor>,
    /// The rows of each part, if the parts are fused.
    fused_rows: Vec<FusedRows>,
}

impl ExportedTensor {
    /// Returns the name with the suffix that GGUF gives to a matrix.
    pub fn get_gguf_tensor_name(&self) -> String {
        if self.parts[0].kind == TensorKind::Vector { self.name.clone() } else { format!("{}.weight", self.name) }
    }

    /// Returns the tensors whose concatenated rows are this tensor. Fused projections are one, named as the first.
    pub fn into_parts(self) -> Result<Vec<Tensor>> {
        let Some(first_rows) = self.fused_rows.first() else { return Ok(self.parts) };
        let first = &self.parts[0];
        let info = MatrixInfo { row_count: first_rows.total_row_count, ..first.stored.info() };
        let mut row_sources = vec![RowSource::default(); info.row_count];
        for (part_index, (part, rows)) in self.parts.iter().zip(&self.fused_rows).enumerate() {
            if (MatrixInfo { row_count: info.row_count, ..part.stored.info() }) != info {
                let message = format!("cannot be fused with {}, whose format or tensor scale differs", first.name);
                return Err(part.stored.make_error(message));
            }
            rows.iter_indices().enumerate().for_each(|(row, index)| row_sources[index] = RowSource { part_index, row });
        }

        let parts = self.parts.iter().map(|part| part.stored.clone()).collect();
        let stored = first.stored.with_weights(FusedMatrix { info, parts, row_sources });
        let info = MatrixInfo { row_count: info.row_count, ..first.info };
        Ok(vec![Tensor { info, shape: self.shape, stored, ..first.clone() }])
    }
}

impl ModelSpec {
    /// Arranges the model's `tensors` as the family's published checkpoints do, except that experts are not stacked.
    pub fn arrange_published_tensors(&self, tensors: Vec<Tensor>) -> Vec<ExportedTensor> {
        group_tensors(self, tensors, false)
    }

    /// Returns whether llama.cpp loads a tensor scale for `matrix`. Without one, the scale is 1.
    pub fn has_gguf_tensor_scale(&self, matrix: &Tensor) -> bool {
        match matrix.id.role {
            Role::Query | Role::Key | Role::Value | Role::AttentionGate | Role::AttentionOutput => true,
            Role::Mlp(_) | Role::SharedExpert(_) | Role::Expert(_) => true,
            Role::Recurrent(_) => !matches!(self.find_recurrent_mixer(matrix), Some(RecurrentSpec::ShortConv(_))),
            _ => false,
        }
    }

    fn find_recurrent_mixer(&self, tensor: &Tensor) -> Option<&RecurrentSpec> {
        match self.layers.get(tensor.id.layer_index?)?.get_token_mixer()? {
            TokenMixer::Recurrent(recurrent) => Some(recurrent),
            TokenMixer::Gqa(_) | TokenMixer::Mla(_) => None,
        }
    }
}

/// Groups `tensors` by their exported name, in order of first occurrence.
pub(super) fn group_tensors(spec: &ModelSpec, tensors: Vec<Tensor>, is_gguf: bool) -> Vec<ExportedTensor> {
    let mut groups = Vec::new();
    let mut group_indices = HashMap::new();
    for tensor in tensors {
        let layout = tensor.table.select_export_layout(tensor.id.role, is_gguf);
        let name =
            if is_gguf { tensor.id.expand_gguf_name(layout.pattern) } else { tensor.id.expand_name(layout.pattern) };
        let layer = tensor.id.layer_index.map(|layer_index| &spec.layers[layer_index]);
        let fused_rows =
            layout.fusion.and_then(|fusion| fusion.locate_rows(spec, layer?, tensor.id.role, tensor.shape[0]));

        let group_index = *group_indices.entry(name).or_insert_with_key(|name| {
            let mut shape = if is_gguf { get_gguf_shape(spec, &tensor) } else { tensor.shape.clone() };
            shape[0] = fused_rows.as_ref().map_or(shape[0], |rows| rows.total_row_count);
            if layout.stacking.is_some() {
                shape.insert(0, 0);
            }
            groups.push(ExportedTensor { name: name.clone(), shape, parts: Vec::new(), fused_rows: Vec::new() });
            groups.len() - 1
        });
        let group = &mut groups[group_index];
        group.shape[0] += usize::from(layout.stacking.is_some());
        group.parts.push(tensor);
        group.fused_rows.extend(fused_rows);
    }
    groups
}

/// Returns the shape that llama.cpp requires of a tensor that is not fused or stacked.
fn get_gguf_shape(spec: &ModelSpec, tensor: &Tensor) -> Vec<usize> {
    let element_count = tensor.shape.iter().product();
    match (tensor.id.role, spec.find_recurrent_mixer(tensor)) {
        (Role::Recurrent(RecurrentTensor::Convolution), _) => vec![tensor.shape[0], element_count / tensor.shape[0]],
        (
            Role::Recurrent(RecurrentTensor::LogDecayRates | RecurrentTensor::SkipWeights),
            Some(RecurrentSpec::Mamba2(_)),
        ) => {
            vec![element_count, 1]
        }
        (Role::Recurrent(RecurrentTensor::Norm), Some(RecurrentSpec::Mamba2(mamba))) => {
            vec![mamba.shape.key_head_count, element_count / mamba.shape.key_head_count]
        }
        _ => tensor.shape.clone(),
    }
}

#[derive(Clone, Copy, Default)]
struct RowSource {
    part_index: usize,
    row: usize,
}

/// A matrix whose rows come from several `parts` of one format.
struct FusedMatrix {
    info: MatrixInfo,
    parts: Vec<StoredMatrix>,
    row_sources: Vec<RowSource>,
}

impl WeightSource for FusedMatrix {
    fn info(&self) -> MatrixInfo {
        self.info
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<QuantizedRows> {
        let info = MatrixInfo { row_count: rows.len(), ..self.info };
        let mut fused = QuantizedRows { info, codes: Vec::new(), scales: Vec::new() };
        let is_next =
            |left: &RowSource, right: &RowSource| left.part_index == right.part_index && left.row + 1 == right.row;
        for run in self.row_sources[rows].chunk_by(is_next) {
            let part_rows = self.parts[run[0].part_index].read_rows(run[0].row..run[0].row + run.len())?;
            fused.codes.extend(part_rows.codes);
            fused.scales.extend(part_rows.scales);
        }
        Ok(fused)
    }
}
