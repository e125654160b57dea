//! Computes the log-probabilities of a prompt's tokens during prefill, one chunk at a time.

use std::ops::Range;

use super::output::Logprobs;

pub struct PromptScorer {
    top_count: usize,
    /// The positions whose logits are still needed. The logits at position `i` score token `i + 1`.
    unscored_positions: Range<usize>,
    /// The log-probabilities that the caller has not received yet.
    pending_logprobs: Vec<Logprobs>,
}

impl PromptScorer {
    /// Creates a scorer that also reports the `top_count` most probable tokens at each position.
    pub fn new(prompt_token_count: usize, top_count: usize) -> Self {
        Self { top_count, unscored_positions: 0..prompt_token_count - 1, pending_logprobs: Vec::new() }
    }

    /// Returns the first position whose logits are still needed. It must be computed, even if a cache holds it.
    pub fn find_unscored_position(&self) -> Option<usize> {
        self.unscored_positions.clone().next()
    }

    /// Returns the number of unscored positions before `end_position`.
    pub fn count_unscored_positions(&self, end_position: usize) -> usize {
        self.unscored_positions.end.min(end_position).saturating_sub(self.unscored_positions.start)
    }

    /// Scores the next tokens of `prompt_ids`. Each of `logit_rows` has the logits of one unscored position.
    pub fn score_tokens<'a>(&mut self, prompt_ids: &[u32], logit_rows: impl Iterator<Item = &'a [f32]>) {
        for (logits, position) in logit_rows.zip(&mut self.unscored_positions) {
            self.pending_logprobs.push(Logprobs::from_logits(logits, prompt_ids[position + 1], self.top_count));
        }
    }

    pub fn take_logprobs(&mut self) -> Vec<Logprobs> {
        std::mem::take(&mut self.pending_logprobs)
    }
}
