//! The input of a sublayer that runs in isolation.

use std::collections::BTreeMap;
use std::ops::Range;

use super::SublayerId;
use crate::spec::ModelSpec;

/// Everything that the remaining sublayers of a model read about some tokens.
#[derive(Clone, Debug, Default)]
pub struct HiddenStates {
    /// The tokens, which per-layer and n-gram embeddings look up.
    pub token_ids: Vec<u32>,
    /// The residual stream, or all streams of a model with hyper-connections: `[tokens, residual_size]`.
    pub residual: Vec<f32>,
    /// By layer index, the `residual` that entered each token mixer whose KV cache other layers read.
    pub kv_source_inputs: BTreeMap<usize, Vec<f32>>,
}

impl HiddenStates {
    /// Returns the largest number of values that one token has in the states of `spec`.
    pub fn count_values_per_token(spec: &ModelSpec) -> usize {
        spec.compute_residual_size() * (1 + iter_kv_source_layers(spec, spec.count_layers()).count())
    }

    /// Rebuilds the states of `token_ids` after `layer_count` layers, from the next of `buffers` in the order of
    /// [`Self::iter_buffers`]. Returns `None` if there are too few.
    pub fn from_buffers(
        spec: &ModelSpec,
        layer_count: usize,
        token_ids: &[u32],
        buffers: &mut impl Iterator<Item = Vec<f32>>,
    ) -> Option<Self> {
        let residual = buffers.next()?;
        let inputs = iter_kv_source_layers(spec, layer_count).map(|layer_index| Some((layer_index, buffers.next()?)));
        Some(Self { token_ids: token_ids.into(), residual, kv_source_inputs: inputs.collect::<Option<_>>()? })
    }

    /// Iterates over everything except the token IDs.
    pub fn iter_buffers(&self) -> impl Iterator<Item = &[f32]> {
        [&self.residual].into_iter().chain(self.kv_source_inputs.values()).map(Vec::as_slice)
    }

    /// Returns the number of tokens.
    pub fn count_tokens(&self) -> usize {
        self.token_ids.len()
    }

    /// Turns the input of `sublayer` into that of the next one, given the `output` of `sublayer`.
    pub fn apply_output(&mut self, spec: &ModelSpec, sublayer: SublayerId, output: Vec<f32>) {
        let input = std::mem::replace(&mut self.residual, output);
        if let SublayerId::TokenMixer(layer_index) = sublayer
            && spec.count_kv_readers(layer_index) > 0
        {
            self.kv_source_inputs.insert(layer_index, input);
        }
    }

    /// Returns a copy of the states of the tokens at `indices`.
    pub fn select_tokens(&self, indices: impl Iterator<Item = usize> + Clone) -> Self {
        let select_rows = |values: &[f32]| {
            let row_size = values.len() / self.count_tokens();
            Vec::from_iter(indices.clone().map(|index| &values[index * row_size..][..row_size])).concat()
        };
        let kv_source_inputs = self.kv_source_inputs.iter().map(|(&index, values)| (index, select_rows(values)));
        Self {
            token_ids: indices.clone().map(|index| self.token_ids[index]).collect(),
            residual: select_rows(&self.residual),
            kv_source_inputs: kv_source_inputs.collect(),
        }
    }

    /// Iterates over copies of the states of `tokens`, with at most `chunk_length` tokens in each.
    pub fn iter_chunks(&self, tokens: Range<usize>, chunk_length: usize) -> impl Iterator<Item = Self> {
        let end = tokens.end;
        tokens.step_by(chunk_length).map(move |start| self.select_tokens(start..end.min(start + chunk_length)))
    }
}

/// Iterates over those of the first `layer_count` layers whose KV cache other layers read.
fn iter_kv_source_layers(spec: &ModelSpec, layer_count: usize) -> impl Iterator<Item = usize> {
    (0..layer_count).filter(|&layer_index| spec.count_kv_readers(layer_index) > 0)
}
