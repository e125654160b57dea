//! The state of a request in the multi-token prediction (MTP) head.

use lowbit_compute::{Device, PAGE_TOKENS};
use lowbit_formats::Result;

use crate::decoder::Decoder;
use crate::state::Sequence;

/// Pending rows are run once there are more than this many, so that they share one read of the head's weights.
const MAX_PENDING_ROWS: usize = PAGE_TOKENS;

/// The head's input at a position is the target model's hidden state there, and the token at the next position.
///
/// The cache covers consecutive positions from `first_position`: first those in `sequence`, and then the pending ones.
/// It affects only draft tokens, so it never makes the target model recompute anything. After a gap it starts again.
pub struct MtpCache<D: Device> {
    pub sequence: Sequence<D>,
    first_position: usize,
    /// The hidden states that the head has not read yet, one `[hidden_size]` row per position.
    pending_rows: Vec<Vec<f32>>,
}

impl<D: Device> Default for MtpCache<D> {
    fn default() -> Self {
        Self { sequence: Sequence::default(), first_position: 0, pending_rows: Vec::new() }
    }
}

impl<D: Device> Clone for MtpCache<D> {
    fn clone(&self) -> Self {
        Self { sequence: self.sequence.clone(), pending_rows: self.pending_rows.clone(), ..*self }
    }
}

impl<D: Device> MtpCache<D> {
    /// Returns the position after the last one that the cache covers.
    fn get_end_position(&self) -> usize {
        self.get_first_pending_position() + self.pending_rows.len()
    }

    /// Returns whether the next row of the head's logits would predict the token after `token_ids`.
    pub fn can_predict(&self, token_ids: &[u32]) -> bool {
        !self.pending_rows.is_empty() && self.get_end_position() + 1 == token_ids.len()
    }

    /// Discards everything that depends on the tokens from `position`, to which the target model has been restored.
    pub fn restore(&mut self, position: usize, hidden_size: usize) {
        let first_pending_position = self.get_first_pending_position();
        if position <= self.first_position {
            *self = Self::default();
        } else if position > first_pending_position {
            self.pending_rows.truncate(position - first_pending_position);
        } else {
            // The row before `position` has read a token that may change. Its hidden state was not kept, so zeros
            // replace it.
            self.sequence.restore(position - 1 - self.first_position);
            self.pending_rows = vec![vec![0.0; hidden_size]];
        }
    }

    /// Appends `hidden_states`, which are the target model's rows from `position`. `token_ids` are the request's tokens.
    pub fn append_hidden_states(
        &mut self,
        model: &Decoder<D>,
        token_ids: &[u32],
        position: usize,
        hidden_states: &[f32],
    ) -> Result<()> {
        if position != self.get_end_position() {
            *self = Self { first_position: position, ..Self::default() };
        }
        self.pending_rows.extend(hidden_states.chunks_exact(model.spec().hidden_size).map(<[f32]>::to_vec));
        if self.pending_rows.len() <= MAX_PENDING_ROWS {
            return Ok(());
        }
        // The last row stays pending, because its logits give the first draft token.
        self.run_pending_rows(model, token_ids, self.pending_rows.len() - 1, 0)
    }

    /// Runs all pending rows, and stores the logits and the hidden state of the last one in `sequence`.
    pub fn predict_next_token(&mut self, model: &Decoder<D>, token_ids: &[u32]) -> Result<()> {
        self.run_pending_rows(model, token_ids, self.pending_rows.len(), 1)
    }

    /// Calls [`Sequence::estimate_growth_bytes`] for the rows up to the position `token_count`.
    pub fn estimate_growth_bytes(&self, empty_sequence: &Sequence<D>, token_count: usize) -> usize {
        self.sequence.estimate_growth_bytes(empty_sequence, token_count - self.first_position)
    }

    fn run_pending_rows(
        &mut self,
        model: &Decoder<D>,
        token_ids: &[u32],
        row_count: usize,
        logit_row_count: usize,
    ) -> Result<()> {
        let next_ids = &token_ids[self.get_first_pending_position() + 1..][..row_count];
        model.run_mtp_head(&mut self.sequence, next_ids, &self.pending_rows[..row_count].concat(), logit_row_count)?;
        self.pending_rows.drain(..row_count);
        Ok(())
    }

    fn get_first_pending_position(&self) -> usize {
        self.first_position + self.sequence.token_ids().len()
    }
}
