//! Calibrates the rescore depth: the number of candidates that the binary scan must return for each direction.
//!
//! Sign bits rank some corpora poorly, such as low-dimensional or tightly clustered vectors, so those need more.

use rayon::prelude::*;

use super::scan::BinaryIndex;
use crate::vectors::{Vectors, dot_product};

/// The default depth, which is sufficient for text embeddings.
pub const MIN_RESCORE_DEPTH: usize = 400;
/// The number of documents that are used as calibration queries.
const PROBE_COUNT: usize = 32;
/// Recall is measured on this many nearest neighbors of each probe.
const NEIGHBOR_COUNT: usize = 10;
const TARGET_RECALL: f32 = 0.98;

struct Probe<'a> {
    query: &'a [f32],
    /// The exact score of the last of its nearest neighbors.
    min_score: f32,
}

/// Doubles the depth from [`MIN_RESCORE_DEPTH`] until the scan reaches [`TARGET_RECALL`] or returns every document.
pub fn calibrate_rescore_depth(binary_index: &BinaryIndex, vectors: &Vectors) -> usize {
    let documents = binary_index.documents();
    let get_vector = |document: u32| vectors.row(document as usize);
    let document_count = documents.len();
    if document_count <= MIN_RESCORE_DEPTH {
        return MIN_RESCORE_DEPTH;
    }

    let create_probe = |probe_index: usize| {
        let query = get_vector(documents[probe_index * document_count / PROBE_COUNT]);
        let mut scores = Vec::from_iter(documents.iter().map(|&document| dot_product(get_vector(document), query)));
        let (_, &mut min_score, _) = scores.select_nth_unstable_by(NEIGHBOR_COUNT, |left, right| right.total_cmp(left));
        Probe { query, min_score }
    };
    let probes: Vec<_> = (0..PROBE_COUNT).into_par_iter().map(create_probe).collect();

    let reaches_target_recall = |depth: usize| {
        let recalled_counts = probes.par_iter().map(|probe| {
            let is_neighbor = |&document: &u32| dot_product(get_vector(document), probe.query) >= probe.min_score;
            let neighbors = binary_index.find_candidates(probe.query, depth).into_iter().filter(is_neighbor);
            // One of the matches is the probe itself.
            neighbors.take(NEIGHBOR_COUNT + 1).skip(1).count()
        });
        recalled_counts.sum::<usize>() as f32 >= TARGET_RECALL * (PROBE_COUNT * NEIGHBOR_COUNT) as f32
    };

    let mut depth = MIN_RESCORE_DEPTH;
    while depth < document_count && !reaches_target_recall(depth) {
        depth *= 2;
    }
    depth
}
