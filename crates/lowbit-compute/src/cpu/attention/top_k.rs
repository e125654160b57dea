//! The top-k selection of sparse attention.

/// A token or block of tokens, and its indexer score.
pub struct ScoredPosition {
    pub position: u32,
    pub score: f32,
}

/// Appends the `top_k` best positions to `positions` in ascending order. A tie goes to the earlier position. There
/// must be more than `top_k` candidates.
pub fn select_top_k(candidates: &mut [ScoredPosition], top_k: usize, positions: &mut Vec<u32>) {
    candidates.select_nth_unstable_by(top_k, |a, b| b.score.total_cmp(&a.score).then(a.position.cmp(&b.position)));
    positions.extend(candidates[..top_k].iter().map(|candidate| candidate.position));
    positions.sort_unstable();
}
