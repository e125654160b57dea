//! Penalties on the tokens that have already occurred.

/// Counts the occurrences of each token. Its buffer is reused, and is all zeros between calls.
#[derive(Debug, Default)]
pub struct TokenCounter(Vec<u32>);

impl TokenCounter {
    /// Replaces the logit of each distinct token of `token_ids` with `update(logit, occurrence_count)`.
    pub fn update_logits(&mut self, logits: &mut [f32], token_ids: &[u32], update: impl Fn(f32, u32) -> f32) {
        let vocab_size = logits.len();
        let indices = token_ids.iter().map(|&id| id as usize).filter(|&index| index < vocab_size);
        self.0.resize(vocab_size, 0);
        for index in indices.clone() {
            self.0[index] += 1;
        }
        for index in indices {
            let count = std::mem::take(&mut self.0[index]);
            if count > 0 {
                logits[index] = update(logits[index], count);
            }
        }
    }
}

/// Divides the positive logits of `token_ids` by `penalty`, and multiplies the negative ones.
pub fn apply_repetition_penalty(logits: &mut [f32], token_ids: &[u32], penalty: f32, counter: &mut TokenCounter) {
    counter.update_logits(logits, token_ids, |logit, _| if logit < 0.0 { logit * penalty } else { logit / penalty });
}

/// Returns the last `window` elements of `token_ids`, or all of them if it is `None`.
pub fn get_latest_tokens(token_ids: &[u32], window: Option<usize>) -> &[u32] {
    &token_ids[window.map_or(0, |window| token_ids.len().saturating_sub(window))..]
}
