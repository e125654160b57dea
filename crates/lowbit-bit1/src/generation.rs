//! One prompt's continuation, a piece at a time.

use lowbit_formats::{Error, Result};
use lowbit_text::{FinishReason, GenerateOptions};

use crate::{Batch, Model};

/// A byte takes about as long as a write to a pipe, so they are handed over several at a time.
const PIECE_BYTES: usize = 128;

/// Bytes being generated: an iterator over pieces, which need not be whole characters. Dropping it stops the work.
pub struct Generation<'a> {
    batch: Batch<'a>,
    /// Bytes still to generate.
    left: usize,
    stops: Vec<String>,
    /// Bytes that may turn out to start a stop string.
    held: Vec<u8>,
    /// How it ends when none are left.
    finish_reason: FinishReason,
}

impl Model {
    /// Continues `prompt`: by default greedily, until the context is full or, if it has no end, for as many bytes as the
    /// file's longest sequence.
    ///
    /// A [`max_tokens`](GenerateOptions::max_tokens) that goes past the [context](Self::context) is refused at once.
    pub fn generate(&self, prompt: &[u8], options: &GenerateOptions) -> Result<Generation<'_>> {
        if options.stop.iter().any(String::is_empty) {
            return Err(Error::Input("a stop string cannot be empty".into()));
        }
        let GenerateOptions { presence_penalty, frequency_penalty, logit_bias, logprobs, grammar, .. } = options;
        if [*presence_penalty, *frequency_penalty] != [0.0; 2]
            || !logit_bias.is_empty()
            || logprobs.is_some()
            || grammar.is_some()
        {
            return Err(Error::Input(
                "a BIT1 model takes no presence or frequency penalty, bias, logprobs or schema".into(),
            ));
        }
        self.check_length(prompt.len(), options.max_tokens.unwrap_or(1))?;
        let (left, ending) = match (options.max_tokens, self.max_context_length()) {
            (None, Some(context)) => (context - prompt.len(), FinishReason::ContextFull),
            (count, _) => (count.unwrap_or(self.shape.max_sequence_length), FinishReason::MaxTokens),
        };
        let batch = self.batch(&[prompt], &options.sampling)?;
        Ok(Generation { batch, left, stops: options.stop.clone(), held: Vec::new(), finish_reason: ending })
    }
}

impl Generation<'_> {
    /// Why it ended, once it has.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        (self.left == 0).then_some(self.finish_reason)
    }

    fn piece(&mut self) -> Result<Vec<u8>> {
        let count = self.left.min(PIECE_BYTES);
        self.left -= count;
        self.held.extend(self.batch.generate(count).inspect_err(|_| self.left = 0)?.concat());

        let ending_at = |end: usize| {
            let stops = self.stops.iter().filter(|stop| self.held[..end].ends_with(stop.as_bytes()));
            stops.map(|stop| end - stop.len()).min()
        };
        if let Some(start) = (1..=self.held.len()).find_map(ending_at) {
            self.held.truncate(start);
            (self.left, self.finish_reason) = (0, FinishReason::Stop);
        }
        let kept = self.stops.iter().map(|stop| stop.len() - 1).max().filter(|_| self.left > 0).unwrap_or(0);
        Ok(self.held.drain(..self.held.len().saturating_sub(kept)).collect())
    }
}

impl Iterator for Generation<'_> {
    type Item = Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        (self.left > 0).then(|| self.piece())
    }
}
