//! Perplexity and KL divergence from a reference model, by the method of llama.cpp's `llama-perplexity -c 512`.

use std::ops::ControlFlow;

use lowbit_compute::Device;
use lowbit_formats::{Error, Progress, Result, Stage};
use lowbit_llm::{Decoder, Phase, Sequence};
use lowbit_text::Tokenizer;
use rayon::prelude::*;

/// Tokens per chunk.
pub(crate) const CHUNK_LENGTH: usize = 512;
const DEFAULT_CHUNK_COUNT: usize = 16;

/// An evaluation text, tokenized and split into consecutive chunks of 512 tokens.
#[derive(Debug, PartialEq, Eq)]
pub struct EvalChunks(Vec<Vec<u32>>);

/// The accuracy of a model's next-token predictions on a text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EvalMetrics {
    /// The number of chunks that were evaluated.
    pub chunk_count: usize,
    /// The exponential of the mean cross-entropy loss.
    pub perplexity: f64,
    /// The comparison with the reference model, if one was given.
    pub reference_metrics: Option<ReferenceMetrics>,
}

/// The difference between a model's predictions and a reference model's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReferenceMetrics {
    /// The mean of KL(reference ‖ model), in nats.
    pub kl_divergence: f64,
    /// The fraction of positions at which both models have the same most likely token.
    pub top1_agreement: f64,
}

impl EvalChunks {
    /// Takes the first `chunk_count` chunks of `text`. The default is 16, or all of them if there are fewer.
    pub fn new(tokenizer: &Tokenizer, text: &str, chunk_count: Option<usize>) -> Result<Self> {
        let token_ids = tokenizer.encode(text)?;
        let available_count = token_ids.len() / CHUNK_LENGTH;
        let chunk_count = chunk_count.unwrap_or(available_count.min(DEFAULT_CHUNK_COUNT)).max(1);
        let required_token_count = chunk_count.saturating_mul(CHUNK_LENGTH);
        if chunk_count > available_count {
            return Err(Error::Input(format!(
                "the text has {} tokens, and needs {required_token_count} at {CHUNK_LENGTH} tokens per chunk",
                token_ids.len()
            )));
        }
        split_into_chunks(tokenizer, &token_ids[..required_token_count], CHUNK_LENGTH).map(Self)
    }

    /// Evaluates `model` with the kernels of `phase`, and compares it with `reference`, which always uses prefill.
    ///
    /// `on_progress` receives a report after each chunk, and can cancel the evaluation.
    pub fn evaluate_model<D: Device>(
        &self,
        model: &Decoder<D>,
        phase: Phase,
        reference: Option<&Decoder<D>>,
        mut on_progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<EvalMetrics> {
        let vocab_size = model.spec().vocab_size;
        let reference_vocab_size = reference.map_or(vocab_size, |reference| reference.spec().vocab_size);
        if reference_vocab_size != vocab_size {
            return Err(Error::Input(format!(
                "the model has a vocabulary of {vocab_size}, but the reference has {reference_vocab_size}"
            )));
        }

        let mut accumulator = MetricAccumulator::default();
        for (completed_count, chunk) in (1..).zip(&self.0) {
            let run_chunk = |decoder: &Decoder<D>, phase| {
                let mut sequence = Sequence::default();
                let logit_row_count = CHUNK_LENGTH - get_first_scored_position(chunk);
                decoder.run_sequence(&mut sequence, chunk, phase, logit_row_count).map(|()| sequence)
            };
            let sequence = run_chunk(model, phase)?;
            let reference_sequence = reference.map(|reference| run_chunk(reference, Phase::Prefill)).transpose()?;
            accumulator.add_chunk(chunk, sequence.logits(), reference_sequence.as_ref().map(Sequence::logits));
            Progress::from_counts(Stage::Evaluating, completed_count, self.0.len() as u64)
                .report_to(&mut on_progress)?;
        }
        Ok(accumulator.compute_metrics())
    }
}

/// Splits `token_ids` into chunks of `chunk_length`, dropping any remainder.
///
/// If the tokenizer adds a BOS token, it replaces the first token of every chunk, as in llama.cpp.
pub(crate) fn split_into_chunks(
    tokenizer: &Tokenizer,
    token_ids: &[u32],
    chunk_length: usize,
) -> Result<Vec<Vec<u32>>> {
    let special_token_ids = tokenizer.encode("")?;
    let chunks = token_ids.chunks_exact(chunk_length).map(|chunk| match special_token_ids.first() {
        Some(&bos_token_id) if bos_token_id == token_ids[0] => [&[bos_token_id], &chunk[1..]].concat(),
        _ => chunk.to_vec(),
    });
    Ok(chunks.collect())
}

/// Returns the first position of `chunk` whose prediction is scored. The first half of a chunk is only context.
pub(crate) fn get_first_scored_position(chunk: &[u32]) -> usize {
    chunk.len() / 2
}

/// Collects per-token metrics over several chunks.
#[derive(Default)]
pub(crate) struct MetricAccumulator {
    chunk_count: usize,
    has_reference: bool,
    tokens: Vec<TokenMetrics>,
}

impl MetricAccumulator {
    /// Adds `chunk`, given the logits of each position from [`get_first_scored_position`] to its end.
    ///
    /// The last position has no next token, and is not scored.
    pub fn add_chunk(&mut self, chunk: &[u32], logits: &[f32], reference_logits: Option<&[f32]>) {
        let scored_ids = &chunk[get_first_scored_position(chunk)..];
        let vocab_size = logits.len() / scored_ids.len();
        self.tokens.par_extend(scored_ids[1..].par_iter().enumerate().map(|(position, &next_token_id)| {
            let row = position * vocab_size..(position + 1) * vocab_size;
            TokenMetrics::new(&logits[row.clone()], reference_logits.map(|logits| &logits[row]), next_token_id)
        }));
        self.chunk_count += 1;
        self.has_reference = reference_logits.is_some();
    }

    pub fn compute_metrics(&self) -> EvalMetrics {
        let compute_mean = |get_value: fn(&TokenMetrics) -> f64| {
            self.tokens.iter().map(get_value).sum::<f64>() / self.tokens.len() as f64
        };
        EvalMetrics {
            chunk_count: self.chunk_count,
            perplexity: compute_mean(|token| token.loss).exp(),
            reference_metrics: self.has_reference.then(|| ReferenceMetrics {
                kl_divergence: compute_mean(|token| token.kl_divergence),
                top1_agreement: compute_mean(|token| token.is_top1_match.into()),
            }),
        }
    }
}

/// The metrics of one next-token prediction.
struct TokenMetrics {
    loss: f64,
    kl_divergence: f64,
    is_top1_match: bool,
}

impl TokenMetrics {
    fn new(logits: &[f32], reference_logits: Option<&[f32]>, next_token_id: u32) -> Self {
        let predicted = LogSoftmax::new(logits);
        let loss = -predicted.get_logprob(next_token_id as usize);
        let Some(reference) = reference_logits.map(LogSoftmax::new) else {
            return Self { loss, kl_divergence: 0.0, is_top1_match: false };
        };

        let kl_terms = (0..logits.len()).map(|token_id| {
            let reference_logprob = reference.get_logprob(token_id);
            reference_logprob.exp() * (reference_logprob - predicted.get_logprob(token_id))
        });
        Self { loss, kl_divergence: kl_terms.sum(), is_top1_match: predicted.argmax == reference.argmax }
    }
}

struct LogSoftmax<'a> {
    logits: &'a [f32],
    argmax: usize,
    log_sum_exp: f64,
}

impl<'a> LogSoftmax<'a> {
    fn new(logits: &'a [f32]) -> Self {
        let argmax = (0..logits.len()).fold(0, |best, index| if logits[index] > logits[best] { index } else { best });
        let max_logit = f64::from(logits[argmax]);
        let sum_exp: f64 = logits.iter().map(|&logit| (f64::from(logit) - max_logit).exp()).sum();
        Self { logits, argmax, log_sum_exp: max_logit + sum_exp.ln() }
    }

    fn get_logprob(&self, token_id: usize) -> f64 {
        f64::from(self.logits[token_id]) - self.log_sum_exp
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_metrics_match_their_definitions() {
        let logits = [0.2f32, 0.5, 0.3].map(|probability| probability.ln() + 7.0);
        let reference_logits = [0.5f32, 0.25, 0.25].map(f32::ln);
        let expected_kl = 0.5 * (0.5f64 / 0.2).ln() + 0.25 * (0.25f64 / 0.5).ln() + 0.25 * (0.25f64 / 0.3).ln();

        let metrics = TokenMetrics::new(&logits, Some(&reference_logits), 2);
        assert!((metrics.loss + 0.3f64.ln()).abs() < 1e-6);
        assert!((metrics.kl_divergence - expected_kl).abs() < 1e-6);
        assert!(!metrics.is_top1_match);
        assert!(TokenMetrics::new(&logits, Some(&logits), 0).is_top1_match);
    }
}
