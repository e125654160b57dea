//! Logits processors: the adjustments to a request's logits before the temperature and the filters.

use std::collections::BTreeMap;

use super::penalty::{TokenCounter, apply_repetition_penalty, get_latest_tokens};

/// The tokens that precede the one being sampled.
#[derive(Clone, Copy)]
pub struct TokenHistory<'a> {
    /// The prompt, followed by the generated tokens.
    pub token_ids: &'a [u32],
    pub prompt_length: usize,
}

/// A part of a [`TokenHistory`].
#[derive(Clone, Copy)]
pub enum Scope {
    Prompt,
    Output,
    Sequence,
}

/// One adjustment. Each leaves a logit of negative infinity unchanged, except `Force`, so a grammar's mask survives it.
///
/// A token ID outside the vocabulary is skipped.
pub enum LogitsProcessor {
    /// Adds a bias to each listed token.
    TokenBias { biases: Vec<(u32, f32)> },
    /// Adds a bias to the last token of each non-empty sequence whose other tokens end `scope`.
    SequenceBias { biases: BTreeMap<Vec<u32>, f32>, scope: Scope },
    /// Subtracts `presence + frequency * count` from each token among the last `window` of the output.
    FrequencyPenalty { presence: f32, frequency: f32, window: Option<usize> },
    /// Scales each token among the last `window` of `scope` towards a lower probability.
    RepetitionPenalty { penalty: f32, scope: Scope, window: Option<usize> },
    /// Excludes each token that would complete an n-gram that occurs in `scope`.
    NoRepeatNgram { size: usize, scope: Scope },
    /// Excludes each token whose element of `is_allowed` is false.
    Allowlist { is_allowed: Vec<bool> },
    /// Excludes `stop_ids` while the sequence is shorter than `length`, unless no other token remains.
    MinLength { length: usize, stop_ids: Vec<u32> },
    /// Excludes every token except `token_ids` at `position`.
    Force { position: usize, token_ids: Vec<u32> },
    /// Raises the logits of `eos_ids` exponentially with the distance past `start_position`.
    LengthPenalty { start_position: usize, decay_factor: f64, eos_ids: Vec<u32> },
    /// Excludes `token_ids` at `position`, or at every position if that is `None`.
    Suppress { position: Option<usize>, token_ids: Vec<u32> },
}

impl<'a> TokenHistory<'a> {
    fn get_scope(self, scope: Scope) -> &'a [u32] {
        match scope {
            Scope::Prompt => &self.token_ids[..self.prompt_length],
            Scope::Output => &self.token_ids[self.prompt_length..],
            Scope::Sequence => self.token_ids,
        }
    }
}

impl LogitsProcessor {
    /// Adjusts `logits`, which has one element for each token of the vocabulary. `counter` is scratch space.
    pub fn process_logits(&self, logits: &mut [f32], history: TokenHistory, counter: &mut TokenCounter) {
        let current_position = history.token_ids.len();
        match self {
            Self::TokenBias { biases } => {
                for &(id, bias) in biases {
                    update_logits(logits, [id], |logit| logit + bias);
                }
            }
            Self::SequenceBias { biases, scope } => {
                for (sequence, bias) in biases {
                    if let Some((&last_id, prefix)) = sequence.split_last()
                        && history.get_scope(*scope).ends_with(prefix)
                    {
                        update_logits(logits, [last_id], |logit| logit + bias);
                    }
                }
            }
            Self::FrequencyPenalty { presence, frequency, window } => {
                let token_ids = get_latest_tokens(history.get_scope(Scope::Output), *window);
                counter
                    .update_logits(logits, token_ids, |logit, count| logit - (*presence + *frequency * count as f32));
            }
            Self::RepetitionPenalty { penalty, scope, window } => {
                let token_ids = get_latest_tokens(history.get_scope(*scope), *window);
                apply_repetition_penalty(logits, token_ids, *penalty, counter);
            }
            Self::NoRepeatNgram { size, scope } => {
                let ngrams = history.get_scope(*scope).windows(*size).filter_map(<[u32]>::split_last);
                let repeated_ngrams = ngrams.filter(|(_, prefix)| history.token_ids.ends_with(prefix));
                exclude_tokens(logits, repeated_ngrams.map(|(&last_id, _)| last_id));
            }
            Self::Allowlist { is_allowed } => {
                for (logit, &is_allowed) in logits.iter_mut().zip(is_allowed) {
                    *logit = if is_allowed { *logit } else { f32::NEG_INFINITY };
                }
            }
            Self::MinLength { length, stop_ids } if current_position < *length => {
                // A grammar that is complete allows only EOS tokens.
                if (0..).zip(&*logits).any(|(id, logit)| logit.is_finite() && !stop_ids.contains(&id)) {
                    exclude_tokens(logits, stop_ids.iter().copied());
                }
            }
            Self::Force { position, token_ids } if current_position == *position => {
                logits.fill(f32::NEG_INFINITY);
                update_logits(logits, token_ids.iter().copied(), |_| 0.0);
            }
            Self::LengthPenalty { start_position, decay_factor, eos_ids } if current_position > *start_position => {
                let growth = (libm::pow(*decay_factor, (current_position - *start_position) as f64) - 1.0) as f32;
                // The sum overflows in a long output if a grammar or a minimum length keeps excluding EOS tokens.
                let raise_logit = |logit: f32| (logit + logit.abs() * growth).min(f32::MAX);
                let raise_finite_logit = |logit: f32| if logit.is_finite() { raise_logit(logit) } else { logit };
                update_logits(logits, eos_ids.iter().copied(), raise_finite_logit);
            }
            Self::Suppress { position, token_ids } if position.is_none_or(|position| position == current_position) => {
                exclude_tokens(logits, token_ids.iter().copied());
            }
            Self::MinLength { .. } | Self::Force { .. } | Self::LengthPenalty { .. } | Self::Suppress { .. } => {}
        }
    }
}

fn exclude_tokens(logits: &mut [f32], token_ids: impl IntoIterator<Item = u32>) {
    update_logits(logits, token_ids, |_| f32::NEG_INFINITY);
}

fn update_logits(logits: &mut [f32], token_ids: impl IntoIterator<Item = u32>, update: impl Fn(f32) -> f32) {
    for id in token_ids {
        if let Some(logit) = logits.get_mut(id as usize) {
            *logit = update(*logit);
        }
    }
}
