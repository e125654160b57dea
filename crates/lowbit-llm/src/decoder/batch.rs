//! The input of a decoder step.

use lowbit_compute::Device;
use lowbit_formats::{Error, Result};

use crate::spec::ModelSpec;
use crate::state::Sequence;

/// The inference phase of a token.
///
/// The phase selects the matmul kernel and activation quantization. Batch size never does, so logits are
/// batch-invariant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Prompt tokens, usually many per step.
    Prefill,
    /// Generated tokens, usually one per step.
    Decode,
}

/// The new tokens of one sequence in a step.
pub struct BatchEntry<'a, D: Device> {
    /// The sequence that the tokens are appended to.
    pub sequence: &'a mut Sequence<D>,
    /// The new tokens.
    pub token_ids: &'a [u32],
    /// The phase of all the new tokens.
    pub phase: Phase,
    /// The number of tokens at the end of `token_ids` that need logits.
    pub logit_row_count: usize,
}

impl<D: Device> BatchEntry<'_, D> {
    pub(super) fn validate(&self, spec: &ModelSpec) -> Result<()> {
        let new_token_count = self.token_ids.len();
        let token_count = self.sequence.token_ids().len() + new_token_count;
        if token_count > spec.max_context_length {
            return Err(Error::ContextExceeded { token_count, max_context_length: spec.max_context_length });
        }
        if self.logit_row_count > new_token_count {
            let message = format!("logit_row_count {} exceeds the {new_token_count} new tokens", self.logit_row_count);
            return Err(Error::Input(message));
        }
        validate_token_ids(self.token_ids, spec.vocab_size)
    }
}

pub fn validate_token_ids(token_ids: &[u32], vocab_size: usize) -> Result<()> {
    match token_ids.iter().find(|&&id| id as usize >= vocab_size) {
        Some(id) => Err(Error::Input(format!("the token id {id} is outside the model's vocabulary of {vocab_size}"))),
        None => Ok(()),
    }
}
