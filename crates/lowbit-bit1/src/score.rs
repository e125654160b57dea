//! Scores a text: its logits, and its cross-entropy in bits per byte.

use std::f64::consts::LN_2;

use lowbit_formats::{Error, Result};
use rayon::prelude::*;

use crate::forward::Workspace;
use crate::model::Model;
use crate::sampling::LOGIT_UNITS_PER_NAT;

/// The minimum number of bytes that one task scores, if the receptive field is bounded.
const MIN_CHUNK_BYTES: usize = 1 << 14;
/// The minimum length of a chunk in receptive fields. It bounds the cost of prefilling each chunk's context again.
const MIN_CHUNK_RECEPTIVE_FIELDS: usize = 16;

impl Model {
    /// Returns the next-token logits after each byte of `text`: `[bytes, vocab_size]`.
    pub fn logits(&self, text: &[u8]) -> Result<Vec<i64>> {
        self.check_text("text", text)?;
        self.check_length(text.len(), 0)?;

        let mut logits = Vec::new();
        self.prefill(text, &mut self.create_kv_caches(), &mut Workspace::default(), |workspace| {
            logits.extend(self.compute_logits(workspace).flatten());
        });
        Ok(logits)
    }

    /// Returns the mean cross-entropy, in bits, of every byte of `text` except the first. Logits are scaled by
    /// [`LOGIT_UNITS_PER_NAT`].
    ///
    /// Each byte is predicted from all the bytes before it. If the model has a
    /// [maximum context length](Self::max_context_length), the context is reset whenever it reaches that length.
    pub fn bits_per_byte(&self, text: &[u8]) -> Result<f64> {
        self.check_text("text", text)?;
        let prediction_count = text.len() - 1;
        if prediction_count == 0 {
            return Err(Error::Input("the text has one byte, and scoring needs at least two".into()));
        }

        // Prefilling one receptive field before a chunk gives the same logits as prefilling the whole prefix.
        let overlap = self.receptive_field().unwrap_or(0);
        let chunk_length =
            self.max_context_length().unwrap_or_else(|| MIN_CHUNK_BYTES.max(MIN_CHUNK_RECEPTIVE_FIELDS * overlap));
        let score_chunk = |start: usize| {
            let context_length = overlap.min(start);
            let end = prediction_count.min(start + chunk_length);
            self.sum_cross_entropy(&text[start - context_length..=end], context_length)
        };

        // The losses are summed in chunk order, so the result does not depend on the thread count.
        let losses: Vec<f64> = self
            .thread_pool
            .install(|| (0..prediction_count).into_par_iter().step_by(chunk_length).map(score_chunk).collect());
        Ok(losses.iter().sum::<f64>() / LN_2 / prediction_count as f64)
    }

    /// Returns the total cross-entropy, in nats, of the bytes after `text[context_length]`.
    fn sum_cross_entropy(&self, text: &[u8], context_length: usize) -> f64 {
        let mut caches = self.create_kv_caches();
        let mut workspace = Workspace::default();
        self.prefill(&text[..context_length], &mut caches, &mut workspace, |_| {});

        let mut targets = text[context_length + 1..].iter();
        let mut total = 0.0;
        self.prefill(&text[context_length..text.len() - 1], &mut caches, &mut workspace, |workspace| {
            let predictions = self.compute_logits(workspace).zip(&mut targets);
            total += predictions.map(|(logits, &target)| compute_cross_entropy(logits, target)).sum::<f64>();
        });
        total
    }
}

/// Returns the negative log-probability of `target`, in nats.
fn compute_cross_entropy(logits: impl Iterator<Item = i64> + Clone, target: u8) -> f64 {
    let max_logit = logits.clone().fold(i64::MIN, i64::max);
    let mut differences = logits.map(|logit| max_logit.abs_diff(logit) as f64 / LOGIT_UNITS_PER_NAT as f64);
    let denominator: f64 = differences.clone().map(|difference| (-difference).exp()).sum();
    denominator.ln() + differences.nth(target.into()).expect("check_text rejects bytes outside the vocabulary")
}
