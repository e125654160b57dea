//! Rescores the candidates of the binary scan with exact cosines, and ranks them.

use crate::vectors::{Vectors, dot_product};

/// The minimum number of nearest neighbors that MMR selects from.
pub const MMR_POOL_SIZE: usize = 100;

/// A retrieved document.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hit {
    /// The zero-based index of the document in the corpus.
    pub index: usize,
    /// The zero-based index of the direction that retrieved it.
    pub direction: usize,
    /// The cosine between the document and that direction.
    pub score: f32,
}

/// The documents that the binary scan selected for one query's directions, with their full-precision vectors.
pub struct Candidates {
    pub(super) directions: Vectors,
    /// Document indices, in ascending order.
    pub(super) documents: Vec<u32>,
    /// The vector of each of `documents`.
    pub(super) vectors: Vectors,
}

#[derive(Clone, Copy)]
struct ScoredCandidate {
    /// The index in [`Candidates::documents`].
    row: usize,
    hit: Hit,
}

struct MmrCandidate {
    candidate: ScoredCandidate,
    /// The highest cosine with any selected result.
    max_similarity: f32,
}

impl Candidates {
    /// Returns the `top_k` candidates of `direction` by descending score. Ties go to the lower document index.
    fn select_top_k(&self, direction: usize, top_k: usize) -> Vec<ScoredCandidate> {
        let mut ranking = Vec::from_iter(self.documents.iter().enumerate().map(|(row, &document)| {
            let score = dot_product(self.vectors.row(row), self.directions.row(direction));
            ScoredCandidate { row, hit: Hit { index: document as usize, direction, score } }
        }));

        let compare_ranks = |left: &ScoredCandidate, right: &ScoredCandidate| {
            right.hit.score.total_cmp(&left.hit.score).then(left.row.cmp(&right.row))
        };
        if ranking.len() > top_k {
            ranking.select_nth_unstable_by(top_k, compare_ranks);
            ranking.truncate(top_k);
        }
        ranking.sort_unstable_by(compare_ranks);
        ranking
    }

    /// Merges the rankings of the directions into up to `result_count` distinct documents.
    ///
    /// In each round, every direction contributes its best document that is not yet selected, in descending order of
    /// score. With one direction, the result is its nearest neighbors.
    pub fn merge_round_robin(&self, result_count: usize) -> Vec<Hit> {
        let direction_count = self.directions.count();
        let mut rankings = Vec::from_iter(
            (0..direction_count).map(|direction| self.select_top_k(direction, result_count).into_iter().peekable()),
        );
        let mut is_selected = vec![false; self.documents.len()];
        let mut pending_directions = Vec::new();
        let mut hits = Vec::new();
        while hits.len() < result_count.min(self.documents.len()) {
            if pending_directions.is_empty() {
                // `max_by` returns the last maximum, so in reverse order ties go to the lowest direction.
                pending_directions.extend((0..direction_count).rev());
            }
            let best_per_direction = pending_directions.iter().filter_map(|&direction| {
                while rankings[direction].next_if(|candidate| is_selected[candidate.row]).is_some() {}
                rankings[direction].peek().copied()
            });
            let ScoredCandidate { row, hit } = best_per_direction
                .max_by(|left, right| left.hit.score.total_cmp(&right.hit.score))
                .expect("each ranking has more entries than have been selected");

            pending_directions.retain(|&direction| direction != hit.direction);
            is_selected[row] = true;
            hits.push(hit);
        }
        hits
    }

    /// Selects up to `result_count` documents for the first direction by maximal marginal relevance (MMR).
    ///
    /// The first result is the nearest document. Each further result maximizes
    /// `relevance * score - (1 - relevance) * max_similarity`, where `max_similarity` is its highest cosine with an
    /// earlier result.
    pub fn rerank_mmr(&self, result_count: usize, relevance: f32) -> Vec<Hit> {
        let nearest = self.select_top_k(0, result_count.max(MMR_POOL_SIZE));
        let mut pool =
            Vec::from_iter(nearest.into_iter().map(|candidate| MmrCandidate { candidate, max_similarity: -1.0 }));
        let compute_mmr_score =
            |entry: &MmrCandidate| relevance * entry.candidate.hit.score - (1.0 - relevance) * entry.max_similarity;

        let mut hits = Vec::new();
        while hits.len() < result_count && !pool.is_empty() {
            // In reverse order, ties go to the nearer document.
            let best_index = (0..pool.len())
                .rev()
                .max_by(|&left, &right| compute_mmr_score(&pool[left]).total_cmp(&compute_mmr_score(&pool[right])));
            let selected = pool.remove(best_index.unwrap_or(0)).candidate;
            for entry in &mut pool {
                let similarity = dot_product(self.vectors.row(selected.row), self.vectors.row(entry.candidate.row));
                entry.max_similarity = similarity.max(entry.max_similarity);
            }
            hits.push(selected.hit);
        }
        hits
    }
}
