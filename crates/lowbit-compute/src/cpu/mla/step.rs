//! The per-step state that the MLA indexer and the MLA attention kernel share.

use std::sync::Arc;

use crate::cpu::attention::softmax::OnlineSoftmaxState;
use crate::cpu::attention::top_k::ScoredPosition;
use crate::cpu::page::KvPage;
use crate::cpu::simd::{F32x16, LANES};
use crate::cpu::step::StepMetadata;
use crate::{Device, Step};

/// For each input row of a step, the ascending positions that it attends to. An empty list means all visible positions.
#[derive(Default)]
pub struct Selection(pub(super) Vec<Vec<u32>>);

/// A token that needs an attention output.
pub(super) struct QueryToken<'a> {
    pub pages: &'a [Arc<KvPage>],
    pub position: usize,
    pub input_row: usize,
}

impl<'a> QueryToken<'a> {
    pub fn collect_from_step<D: Device<Page = KvPage, StepMetadata = StepMetadata>>(step: &'a Step<D>) -> Vec<Self> {
        let mut tokens = Vec::new();
        for (sequence, queries) in step.sequences.iter().zip(&step.metadata.queries) {
            for (position, input_row) in queries.positions.clone().zip(queries.input_row..) {
                tokens.push(Self { pages: sequence.pages, position, input_row });
            }
        }
        tokens
    }
}

/// Per-thread scratch memory.
#[derive(Default)]
pub struct Scratch {
    /// One query head, or one cache entry.
    pub(super) head: Vec<F32x16>,
    /// Shape `[channels, heads]`.
    pub(super) queries: Vec<F32x16>,
    /// Shape `[keys, channels]`.
    pub(super) keys: Vec<F32x16>,
    /// Shape `[keys, heads]`.
    pub(super) scores: Vec<F32x16>,
    /// Shape `[heads, keys]`.
    pub(super) numerators: Vec<F32x16>,
    pub(super) split_state: OnlineSoftmaxState,
    /// The indexer's weight for each of its heads.
    pub(super) head_weights: Vec<F32x16>,
    pub(super) candidates: Vec<ScoredPosition>,
}

/// Writes `query` to column `head` of `queries`, which has shape `[channels, head_count]`.
pub(super) fn write_query_column(queries: &mut [F32x16], head: usize, head_count: usize, query: &[f32]) {
    for (row, value) in queries.chunks_exact_mut(head_count.div_ceil(LANES)).zip(query) {
        row[head / LANES].0[head % LANES] = *value;
    }
}
