//! N-gram speculation (prompt lookup): proposes the tokens that followed an earlier occurrence of the current suffix.

use super::latency::SpeculationCosts;

/// The minimum length of a match.
const MIN_NGRAM_LENGTH: usize = 3;
/// Longer matches rank equally with matches of this length.
const MAX_NGRAM_LENGTH: usize = 16;

const INITIAL_ACCEPTANCE_RATE: f32 = 0.5;
/// The factor on the acceptance rate after an incorrect prediction.
const ACCEPTANCE_DECAY: f32 = 0.75;
/// The factor on the rejection rate for each correctly predicted token.
const REJECTION_DECAY: f32 = 0.8;

pub struct NgramProposer {
    /// A moving estimate of the probability that a proposed token is accepted.
    acceptance_rate: f32,
    last_prediction: Option<Prediction>,
}

/// The first token of a proposal.
pub struct Prediction {
    pub position: usize,
    pub token_id: u32,
}

impl Default for NgramProposer {
    fn default() -> Self {
        Self { acceptance_rate: INITIAL_ACCEPTANCE_RATE, last_prediction: None }
    }
}

impl NgramProposer {
    /// Proposes up to `max_count` tokens to follow `token_ids`. A token is proposed if the probability that it and its
    /// predecessors are accepted is at least the cost of verifying it.
    pub fn propose_tokens(&mut self, token_ids: &[u32], max_count: usize, costs: SpeculationCosts) -> Vec<u32> {
        self.update_acceptance_rate(token_ids);

        let compute_match_length = |end: usize| {
            let pairs = token_ids[..end].iter().rev().zip(token_ids.iter().rev());
            pairs.take(MAX_NGRAM_LENGTH).take_while(|(earlier_id, suffix_id)| earlier_id == suffix_id).count()
        };
        let longest_match = (1..token_ids.len()).map(|end| (compute_match_length(end), end)).max();
        let Some((match_length, match_end)) = longest_match.filter(|&(length, _)| length >= MIN_NGRAM_LENGTH) else {
            return Vec::new();
        };

        // The prediction is recorded even if nothing is proposed, so that a low acceptance rate can recover.
        self.last_prediction = Some(Prediction { position: token_ids.len(), token_id: token_ids[match_end] });
        let has_expected_gain = |&count: &usize| self.acceptance_rate.powi(count as i32) >= costs.verify_row;
        let count = (1..=max_count.min(match_length)).take_while(has_expected_gain).count();
        token_ids[match_end..].iter().cycle().take(count).copied().collect()
    }

    fn update_acceptance_rate(&mut self, token_ids: &[u32]) {
        let Some(Prediction { position, token_id }) = self.last_prediction.take() else { return };
        match token_ids.get(position) {
            Some(&actual_id) if actual_id == token_id => {
                let accepted_count = (token_ids.len() - position - 1).max(1);
                self.acceptance_rate = 1.0 - (1.0 - self.acceptance_rate) * REJECTION_DECAY.powi(accepted_count as i32);
            }
            Some(_) => self.acceptance_rate *= ACCEPTANCE_DECAY,
            None => {}
        }
    }
}
