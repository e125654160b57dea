//! A brute-force Hamming scan over binary-quantized vectors, which selects the candidates for exact rescoring.
//!
//! A document has one bit per component: its sign after subtracting the corpus mean. A direction has two bits per
//! component, stored as two bit planes with weights 2 and 1. This asymmetric quantization reaches the same recall as
//! one bit with far fewer candidates.

use std::ops::Range;

use fearless_simd::{Level, dispatch};
use lowbit_compute::CpuOptions;
use lowbit_compute::binary::{BitMatrix, Kernels, Row, WORD_BITS};
use lowbit_formats::Result;
use rayon::prelude::*;

use crate::vectors::dot_product;

/// Documents in one block. Their distances to all directions fit in the L1 cache.
const DOCUMENTS_PER_BLOCK: usize = 256;
/// The minimum size of a parallel task, which amortizes the cost of establishing its own top-k thresholds.
const MIN_BLOCKS_PER_TASK: usize = 512;

pub struct BinaryIndex {
    kernels: Kernels,
    mean: Vec<f32>,
    blocks: Vec<BitMatrix>,
    /// The document index of each row of `blocks`, in ascending order. Empty documents have no row.
    documents: Vec<u32>,
}

/// Appends to `words` the bit `is_set(value - mean)` of each component of `vector`, zero-padded to a whole word.
pub fn pack_centered_bits(vector: &[f32], mean: &[f32], is_set: impl Fn(f32) -> bool, words: &mut Vec<u64>) {
    for (values, means) in vector.chunks(WORD_BITS).zip(mean.chunks(WORD_BITS)) {
        words
            .push(values.iter().zip(means).rfold(0, |word, (value, mean)| word << 1 | u64::from(is_set(value - mean))));
    }
}

impl BinaryIndex {
    /// `sign_words` holds one row of packed sign bits for each document. Only `documents` are searched.
    pub fn new(sign_words: &[u64], documents: Vec<u32>, mean: Vec<f32>, options: &CpuOptions) -> Result<Self> {
        let kernels = Kernels::new(options)?;
        let words_per_row = mean.len().div_ceil(WORD_BITS);
        let get_row = |&document: &u32| Row {
            bits: &sign_words[document as usize * words_per_row..][..words_per_row],
            offset: 0,
        };
        let load_block = |block: &[u32]| kernels.load_matrix(&[&Vec::from_iter(block.iter().map(get_row))]);
        let blocks = documents.chunks(DOCUMENTS_PER_BLOCK).map(load_block).collect::<Result<_>>()?;
        Ok(Self { kernels, mean, blocks, documents })
    }

    pub fn mean(&self) -> &[f32] {
        &self.mean
    }

    pub fn documents(&self) -> &[u32] {
        &self.documents
    }

    /// Returns the union of the `depth` nearest documents of each of `directions`, in ascending order of index.
    pub fn find_candidates(&self, directions: &[f32], depth: usize) -> Vec<u32> {
        let direction_count = directions.len() / self.mean.len();
        let bit_planes = self.quantize_directions(directions);

        let blocks_per_task = self.blocks.len().div_ceil(rayon::current_num_threads()).max(MIN_BLOCKS_PER_TASK);
        let task_results = self.blocks.par_chunks(blocks_per_task).enumerate().map(|(task_index, blocks)| {
            let mut selectors = vec![TopKSelector::new(depth); direction_count];
            let mut distances = Vec::new();
            for (block, block_index) in blocks.iter().zip(task_index * blocks_per_task..) {
                let first_row = block_index * DOCUMENTS_PER_BLOCK;
                self.kernels.compute_sums(block, &bit_planes, &mut distances);
                let distance_rows = distances.chunks(distances.len() / direction_count);
                dispatch!(Level::new(), _ => for (selector, distances) in selectors.iter_mut().zip(distance_rows) {
                    let (high_distances, low_distances) = distances.split_at(distances.len() / 2);
                    selector.push_block(first_row..self.documents.len(), high_distances, low_distances);
                });
            }
            selectors
        });
        let selectors = task_results.reduce_with(|mut merged, others| {
            merged.iter_mut().zip(others).for_each(|(selector, other)| selector.entries.extend(other.entries));
            merged
        });

        let mut documents = Vec::new();
        for mut selector in selectors.unwrap_or_default() {
            selector.prune_entries();
            documents.extend(selector.entries.iter().map(|entry| self.documents[entry.row as usize]));
        }
        documents.sort_unstable();
        documents.dedup();
        documents
    }

    /// Returns the high and then the low bit plane of each direction. The four levels are split at zero and at plus and
    /// minus the RMS of the centered direction.
    fn quantize_directions(&self, directions: &[f32]) -> Vec<u64> {
        let mut bit_planes = Vec::new();
        for direction in directions.chunks(self.mean.len()) {
            let centered = Vec::from_iter(direction.iter().zip(&self.mean).map(|(value, mean)| value - mean));
            let rms = (dot_product(&centered, &centered) / centered.len() as f32).sqrt();
            pack_centered_bits(direction, &self.mean, |value| value >= 0.0, &mut bit_planes);
            pack_centered_bits(direction, &self.mean, |value| (value >= 0.0) == (value.abs() > rms), &mut bit_planes);
        }
        bit_planes
    }
}

/// Ordered by distance, then by row.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DocumentDistance {
    distance: i32,
    /// An index into [`BinaryIndex::documents`].
    row: u32,
}

/// Streaming selection of the `top_k` nearest documents of one direction.
#[derive(Clone)]
struct TopKSelector {
    top_k: usize,
    /// A superset of the nearest documents so far. It is pruned when it exceeds `2 * top_k` entries.
    entries: Vec<DocumentDistance>,
    /// A later document is kept only if its distance is below this.
    threshold: i32,
}

impl TopKSelector {
    fn new(top_k: usize) -> Self {
        Self { top_k, entries: Vec::new(), threshold: i32::MAX }
    }

    /// Adds one block, given its Hamming distances to both bit planes. The block starts at `rows.start`, and
    /// positions from `rows.end` on are padding.
    #[inline(always)]
    fn push_block(&mut self, rows: Range<usize>, high_distances: &[i32], low_distances: &[i32]) {
        const LANE_COUNT: usize = 32;
        let (high_chunks, _) = high_distances.as_chunks::<LANE_COUNT>();
        let (low_chunks, _) = low_distances.as_chunks::<LANE_COUNT>();
        for (chunk_index, (high, low)) in high_chunks.iter().zip(low_chunks).enumerate() {
            let get_distance = |lane: usize| 2 * high[lane] + low[lane];
            let mut lane_mask =
                (0..LANE_COUNT).fold(0u32, |mask, lane| mask | u32::from(get_distance(lane) < self.threshold) << lane);
            while lane_mask != 0 {
                let lane = lane_mask.trailing_zeros() as usize;
                let row = rows.start + chunk_index * LANE_COUNT + lane;
                if row < rows.end {
                    self.entries.push(DocumentDistance { distance: get_distance(lane), row: row as u32 });
                }
                lane_mask &= lane_mask - 1;
            }
        }
        if self.entries.len() > 2 * self.top_k {
            self.prune_entries();
        }
    }

    /// Keeps the `top_k` nearest entries, and lowers the threshold to the distance of the farthest of them.
    fn prune_entries(&mut self) {
        if self.entries.len() > self.top_k {
            let (_, farthest, _) = self.entries.select_nth_unstable(self.top_k - 1);
            self.threshold = farthest.distance;
            self.entries.truncate(self.top_k);
        }
    }
}
