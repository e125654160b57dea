//! Generates text for a single request on the caller's thread.

use lowbit_compute::Device;
use lowbit_formats::Result;
use lowbit_text::{FinishReason, GenerateOptions, Prompt, Tokenizer};

use super::kv_cache::RequestKvCache;
use super::output::{GeneratedToken, Usage};
use super::request::{RequestLimits, RequestState};
use super::speculative::{ScheduledRequest, SpeculativeDecoder};

/// An iterator over the text of each generated token. Tokens are computed on demand, so dropping it stops generation.
pub struct Generation<'a, D: Device> {
    decoder: &'a SpeculativeDecoder<D>,
    cache: &'a mut RequestKvCache<D>,
    request: RequestState,
}

impl<'a, D: Device> Generation<'a, D> {
    /// Starts generating from `prompt`. A prefix of it that `cache` can restore is not computed again.
    pub fn new(
        decoder: &'a SpeculativeDecoder<D>,
        tokenizer: &Tokenizer,
        cache: &'a mut RequestKvCache<D>,
        prompt: &Prompt,
        options: &GenerateOptions,
    ) -> Result<Self> {
        let spec = decoder.target.spec();
        let limits = RequestLimits { vocab_size: spec.vocab_size, max_context_length: spec.max_context_length };
        let grammar = options.compile_grammar(tokenizer)?;
        let mut request = RequestState::new(tokenizer, limits, prompt, options, &options.sampling, grammar.as_ref())?;
        let branch_position = cache.count_common_prefix(&request);
        cache.restore_for_request(decoder, &mut request, branch_position);
        Ok(Self { decoder, cache, request })
    }

    /// Returns the length of the prompt.
    pub fn prompt_token_count(&self) -> usize {
        self.request.usage.prompt_token_count
    }

    /// Returns the number of prompt tokens that were already in the cache.
    pub fn cached_token_count(&self) -> usize {
        self.request.usage.cached_token_count
    }

    /// Returns the number of tokens that the iterator has yielded, including any EOS token.
    pub fn generated_token_count(&self) -> usize {
        self.request.usage.generated_token_count - self.request.pending_outputs.iter().flatten().count()
    }

    /// Returns the token counts. They include accepted draft tokens that the iterator has not yielded yet.
    pub fn usage(&self) -> Usage {
        self.request.usage
    }

    /// Returns why generation finished, once the iterator has yielded the last token.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.request.finish_reason.filter(|_| self.request.pending_outputs.is_empty())
    }

    /// Advances like [`Iterator::next`], and also returns the token's ID and any log-probabilities.
    pub fn next_token(&mut self) -> Option<Result<GeneratedToken>> {
        while self.request.pending_outputs.is_empty() && !self.request.is_finished() {
            let request = ScheduledRequest { state: &mut self.request, cache: self.cache, submission_id: 0 };
            if let Err(error) = self.decoder.run_step(&mut [request], usize::MAX) {
                self.request.finish_with_error(error);
            }
        }
        self.request.pending_outputs.pop_front()
    }
}

impl<D: Device> Iterator for Generation<'_, D> {
    type Item = Result<String>;

    /// Returns the text of the next token. It is empty while a character or a stop string is incomplete.
    fn next(&mut self) -> Option<Self::Item> {
        Some(self.next_token()?.map(|token| token.text))
    }
}
