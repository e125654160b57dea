//! The state of one request apart from its KV cache: sampling, detokenization and stop conditions.

use std::collections::VecDeque;
use std::time::Instant;

use lowbit_compute::TopKLogits;
use lowbit_formats::{Error, Result};
use lowbit_text::{
    CompiledGrammar, FinishReason, GenerateOptions, GrammarMatcher, IncrementalDetokenizer, Prompt, RequestSampler,
    SamplingParams, Tokenizer, Verdict,
};

use super::mtp::MtpAcceptance;
use super::ngram::NgramProposer;
use super::output::{GeneratedToken, Logprobs, Usage};
use super::prompt_scorer::PromptScorer;
use crate::decoder::validate_token_ids;

/// The limits that a request is validated against.
#[derive(Clone, Copy)]
pub struct RequestLimits {
    pub vocab_size: usize,
    pub max_context_length: usize,
}

pub struct RequestState {
    /// The prompt, followed by the generated tokens.
    pub token_ids: Vec<u32>,
    pub usage: Usage,
    pub finish_reason: Option<FinishReason>,
    /// The outputs that the caller has not received yet. Nothing follows an error.
    pub pending_outputs: VecDeque<Result<GeneratedToken>>,
    /// Whether the request has been in a step.
    pub has_started: bool,
    pub is_speculation_enabled: bool,
    /// Whether the draft model or MTP head returned an error for this request, after which it is not run again.
    pub has_draft_model_failed: bool,
    pub ngram_proposer: NgramProposer,
    pub mtp_acceptance: MtpAcceptance,
    /// The number of tokens at the end of the prompt that the chat template renders differently in the next turn.
    pub rewritten_token_count: usize,
    /// The number of largest logits that determine the next token, or `None` if sampling needs all logits.
    pub logits_top_k: Option<usize>,
    prompt_scorer: Option<PromptScorer>,
    has_failed: bool,
    max_context_length: usize,
    max_tokens: Option<usize>,
    top_logprob_count: Option<usize>,
    sampler: RequestSampler,
    grammar_matcher: Option<GrammarMatcher>,
    /// The unmodified logits of the next token, while the grammar is checking a token that was sampled from them.
    unverified_logits: Option<Vec<f32>>,
    detokenizer: IncrementalDetokenizer,
}

impl RequestState {
    /// Validates a request. `sampling` overrides `options.sampling`, and `grammar` is the compiled form of
    /// `options.grammar`.
    pub fn new(
        tokenizer: &Tokenizer,
        limits: RequestLimits,
        prompt: &Prompt,
        options: &GenerateOptions,
        sampling: &SamplingParams,
        grammar: Option<&CompiledGrammar>,
    ) -> Result<Self> {
        let RequestLimits { vocab_size, max_context_length } = limits;
        let token_ids = prompt.token_ids();
        if token_ids.is_empty() {
            return Err(Error::Input("the prompt is empty".into()));
        }
        if token_ids.len() + usize::from(options.max_tokens != Some(0)) > max_context_length {
            return Err(Error::ContextExceeded { token_count: token_ids.len(), max_context_length });
        }
        validate_token_ids(token_ids, vocab_size)?;
        let sampler = RequestSampler::new(tokenizer, options, sampling, token_ids.len(), vocab_size)?;
        let detokenizer = IncrementalDetokenizer::from_request(tokenizer, prompt, options)?;

        Ok(Self {
            token_ids: token_ids.into(),
            usage: Usage { prompt_token_count: token_ids.len(), ..Usage::default() },
            finish_reason: (options.max_tokens == Some(0)).then_some(FinishReason::MaxTokens),
            pending_outputs: VecDeque::new(),
            has_started: false,
            is_speculation_enabled: !options.no_speculation,
            has_draft_model_failed: false,
            ngram_proposer: NgramProposer::default(),
            mtp_acceptance: MtpAcceptance::default(),
            rewritten_token_count: options.response.as_ref().map_or(0, |response| response.rewritten_token_count),
            logits_top_k: compute_logits_top_k(options, &sampler),
            prompt_scorer: None,
            has_failed: false,
            max_context_length,
            max_tokens: sampler.stopping_criteria().max_tokens,
            top_logprob_count: options.logprobs,
            sampler,
            grammar_matcher: grammar.map(CompiledGrammar::create_matcher),
            unverified_logits: None,
            detokenizer,
        })
    }

    pub fn is_finished(&self) -> bool {
        self.finish_reason.is_some() || self.has_failed
    }

    /// Returns whether a draft model or an MTP head may run for this request.
    pub fn can_use_draft_model(&self) -> bool {
        self.is_speculation_enabled && !self.has_draft_model_failed
    }

    /// Returns the tokens that may come from a cache, which are those whose logits are not needed.
    pub fn get_cacheable_token_ids(&self) -> &[u32] {
        &self.token_ids[..self.find_unscored_position().unwrap_or(self.token_ids.len() - 1)]
    }

    /// Makes the request compute its prompt's log-probabilities, each with the `top_count` most probable tokens.
    pub fn enable_prompt_logprobs(&mut self, top_count: usize) -> Result<()> {
        GenerateOptions::validate_top_logprob_count("prompt_logprobs", top_count)?;
        self.prompt_scorer = Some(PromptScorer::new(self.usage.prompt_token_count, top_count));
        // With no tokens to generate, the request finishes only once its prompt is scored.
        self.finish_reason.take_if(|_| self.usage.prompt_token_count > 1);
        Ok(())
    }

    /// Returns the first prompt position whose logits are still needed for log-probabilities.
    pub fn find_unscored_position(&self) -> Option<usize> {
        self.prompt_scorer.as_ref()?.find_unscored_position()
    }

    /// Returns the number of prompt positions before `end_position` whose logits are still needed.
    pub fn count_unscored_positions(&self, end_position: usize) -> usize {
        self.prompt_scorer.as_ref().map_or(0, |scorer| scorer.count_unscored_positions(end_position))
    }

    /// Scores the next prompt tokens. Each of `logit_rows` has the logits of one unscored position.
    pub fn score_prompt_tokens<'a>(&mut self, logit_rows: impl Iterator<Item = &'a [f32]>) {
        if let Some(scorer) = &mut self.prompt_scorer {
            scorer.score_tokens(&self.token_ids, logit_rows);
        }
        if self.find_unscored_position().is_none() && self.count_remaining_tokens() == 0 {
            self.finish_reason = Some(FinishReason::MaxTokens);
        }
    }

    /// Removes and returns the prompt log-probabilities that the caller has not received yet.
    pub fn take_prompt_logprobs(&mut self) -> Vec<Logprobs> {
        self.prompt_scorer.as_mut().map(PromptScorer::take_logprobs).unwrap_or_default()
    }

    /// Returns the maximum number of tokens that the request may still generate.
    pub fn count_remaining_tokens(&self) -> usize {
        let remaining_output_count = self.max_tokens.unwrap_or(usize::MAX) - self.usage.generated_token_count;
        remaining_output_count.min(self.max_context_length - self.token_ids.len())
    }

    /// Finishes the request, with `error` as its last output.
    pub fn finish_with_error(&mut self, error: Error) {
        self.pending_outputs.push_back(Err(error));
        self.has_failed = true;
        self.unverified_logits = None;
    }

    /// Samples the next token, modifying `logits` in place. If `logits` holds only the top-k candidates,
    /// `candidate_ids` gives their token IDs.
    ///
    /// With a grammar, the token may have to wait for [`resume_sampling`](Self::resume_sampling).
    pub fn sample_next_token(&mut self, logits: &mut [f32], candidate_ids: Option<&[u32]>) {
        if let Err(error) = self.try_sample_next_token(logits, candidate_ids) {
            self.finish_with_error(error);
        }
    }

    /// Returns whether the next token is still with the grammar's thread. Until it returns, the request cannot run.
    pub fn is_waiting_for_grammar(&self) -> bool {
        self.unverified_logits.is_some()
    }

    /// Completes the token that is waiting for the grammar, if there is one and its verdict arrives by `deadline`.
    pub fn resume_sampling(&mut self, deadline: Instant) {
        if let Err(error) = self.try_resume_sampling(deadline) {
            self.finish_with_error(error);
        }
    }

    fn try_sample_next_token(&mut self, logits: &mut [f32], candidate_ids: Option<&[u32]>) -> Result<()> {
        let needs_raw_logits = self.top_logprob_count.is_some() || self.grammar_matcher.is_some();
        let raw_logits = needs_raw_logits.then(|| logits.to_vec());
        let index = self.sampler.sample(logits, &self.token_ids)?;
        let id = candidate_ids.map_or(index, |ids| ids[index as usize]);

        let Some(matcher) = &mut self.grammar_matcher else { return self.push_token(id, raw_logits) };
        matcher.submit_token(id)?;
        self.unverified_logits = raw_logits;
        self.try_resume_sampling(Instant::now())
    }

    fn try_resume_sampling(&mut self, deadline: Instant) -> Result<()> {
        while let (Some(matcher), Some(raw_logits)) = (&mut self.grammar_matcher, &self.unverified_logits) {
            match matcher.receive_verdict(deadline)? {
                None => break,
                Some(Verdict::Accepted(id)) => {
                    let raw_logits = self.unverified_logits.take();
                    self.push_token(id, raw_logits)?;
                }
                Some(Verdict::Rejected(mask)) => {
                    let mut logits = raw_logits.clone();
                    mask.apply(&mut logits);
                    let id = self.sampler.sample(&mut logits, &self.token_ids)?;
                    if !mask.is_allowed(id) {
                        return Err(Error::Input(format!("the settings force token {id}, which the grammar forbids")));
                    }
                    matcher.submit_token(id)?;
                }
            }
        }
        Ok(())
    }

    /// Appends the token `id`, which was sampled from `raw_logits`, and checks the stop conditions.
    fn push_token(&mut self, id: u32, raw_logits: Option<Vec<f32>>) -> Result<()> {
        self.token_ids.push(id);
        self.usage.generated_token_count += 1;

        let is_eos = self.sampler.stopping_criteria().stop_token_ids.contains(&id);
        let mut text = String::new();
        let logprobs =
            raw_logits.zip(self.top_logprob_count).map(|(raw, count)| Logprobs::from_logits(&raw, id, count));
        if !is_eos {
            text = self.detokenizer.push(id)?;
        }

        if is_eos || self.detokenizer.is_stopped() || self.count_remaining_tokens() == 0 {
            // Flushing the detokenizer can complete a stop string.
            text += &self.detokenizer.finish()?;
            self.finish_reason = Some(if is_eos || self.detokenizer.is_stopped() {
                FinishReason::Stop
            } else if self.max_tokens == Some(self.usage.generated_token_count) {
                FinishReason::MaxTokens
            } else {
                FinishReason::ContextFull
            });
        }
        self.pending_outputs.push_back(Ok(GeneratedToken { id, text, is_eos, logprobs }));
        Ok(())
    }
}

/// Returns the number of largest logits that determine the next token, if it is small enough to select on the device.
fn compute_logits_top_k(options: &GenerateOptions, sampler: &RequestSampler) -> Option<usize> {
    let needs_all_logits = options.logprobs.is_some() || options.grammar.is_some();
    sampler.count_required_logits().filter(|&top_k| !needs_all_logits && top_k <= TopKLogits::MAX_K)
}
