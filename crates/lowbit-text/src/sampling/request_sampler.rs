//! Samples the tokens of one request, under both its own options and the model's generation rules.

use std::collections::BTreeMap;

use lowbit_formats::{Error, Result};

use super::params::SamplingParams;
use super::penalty::TokenCounter;
use super::processor::{LogitsProcessor, Scope, TokenHistory};
use super::sampler::Sampler;
use super::stopping::StoppingCriteria;
use crate::generation_config::GenerationRules;
use crate::options::{GenerateOptions, validate_token_ids};
use crate::tokenizer::Tokenizer;

/// The logits processors, the sampler and the stopping criteria of one request.
///
/// Its only state between tokens is the random number generator, so speculative decoding needs no rollback.
pub struct RequestSampler {
    processors: Vec<LogitsProcessor>,
    token_counter: TokenCounter,
    sampler: Sampler,
    prompt_length: usize,
    stopping_criteria: StoppingCriteria,
}

impl RequestSampler {
    /// Validates a request for a model with `vocab_size` logits. `sampling` overrides `options.sampling`.
    pub fn new(
        tokenizer: &Tokenizer,
        options: &GenerateOptions,
        sampling: &SamplingParams,
        prompt_length: usize,
        vocab_size: usize,
    ) -> Result<Self> {
        sampling.validate()?;
        options.validate(vocab_size)?;
        let rules = tokenizer.get_generation_rules()?;
        validate_token_ids("sequence_bias", rules.sequence_bias.keys().flatten(), vocab_size)?;
        validate_token_ids("bad_words_ids", rules.bad_words_ids.iter().flatten(), vocab_size)?;
        validate_token_ids("forced_bos_token_id", &rules.forced_bos_token_id, vocab_size)?;
        validate_token_ids("forced_eos_token_id", &rules.forced_eos_token_id, vocab_size)?;
        let stopping_criteria = StoppingCriteria::new(tokenizer, options, prompt_length)?;

        // This is transformers' order.
        let mut builder = ProcessorListBuilder { tokenizer, options, rules, prompt_length, processors: Vec::new() };
        builder.add_biases();
        builder.add_penalties(sampling);
        builder.add_exclusions(vocab_size)?;
        builder.add_length_rules(&stopping_criteria);
        builder.add_suppressions();

        // The repetition penalty is one of the processors, because later ones depend on its result.
        let sampler = Sampler::new(&SamplingParams { repetition_penalty: 1.0, ..sampling.clone() })?;
        Ok(Self {
            processors: builder.processors,
            token_counter: TokenCounter::default(),
            sampler,
            prompt_length,
            stopping_criteria,
        })
    }

    /// Returns what ends the request.
    pub fn stopping_criteria(&self) -> &StoppingCriteria {
        &self.stopping_criteria
    }

    /// Returns how many of the largest logits determine the next token, or `None` if all of them are needed.
    pub fn count_required_logits(&self) -> Option<usize> {
        self.sampler.count_required_logits().filter(|_| self.processors.is_empty())
    }

    /// Returns the index in `logits` of the token that follows `token_ids`, which is the prompt and the output so far.
    ///
    /// `logits` is modified in place. It must already have any grammar's mask, and may omit the tokens that
    /// [`count_required_logits`](Self::count_required_logits) does not require.
    pub fn sample(&mut self, logits: &mut [f32], token_ids: &[u32]) -> Result<u32> {
        let history = TokenHistory { token_ids, prompt_length: self.prompt_length };
        for processor in &self.processors {
            processor.process_logits(logits, history, &mut self.token_counter);
        }
        if logits.iter().all(|&logit| logit == f32::NEG_INFINITY) {
            let message = "the request's constraints and the model's generation settings together exclude every token";
            return Err(Error::Input(message.into()));
        }
        self.sampler.sample(logits, token_ids)
    }
}

/// Lists the processors that a request needs. A setting with its neutral value adds none.
struct ProcessorListBuilder<'a> {
    tokenizer: &'a Tokenizer,
    options: &'a GenerateOptions,
    rules: &'a GenerationRules,
    prompt_length: usize,
    processors: Vec<LogitsProcessor>,
}

impl ProcessorListBuilder<'_> {
    fn add_biases(&mut self) {
        if !self.options.logit_bias.is_empty() {
            let biases = self.options.logit_bias.iter().map(|(&id, &bias)| (id, bias)).collect();
            self.processors.push(LogitsProcessor::TokenBias { biases });
        }
        self.add_sequence_bias(self.rules.sequence_bias.clone(), Scope::Sequence);
    }

    fn add_penalties(&mut self, sampling: &SamplingParams) {
        let presence = sampling.presence_penalty;
        let frequency = sampling.frequency_penalty;
        let window = sampling.penalty_window;
        if presence != 0.0 || frequency != 0.0 {
            self.processors.push(LogitsProcessor::FrequencyPenalty { presence, frequency, window });
        }
        if let Some(penalty) = self.rules.encoder_repetition_penalty {
            let penalty = penalty.recip();
            self.processors.push(LogitsProcessor::RepetitionPenalty { penalty, scope: Scope::Prompt, window: None });
        }
        if sampling.repetition_penalty != 1.0 {
            let penalty = sampling.repetition_penalty;
            self.processors.push(LogitsProcessor::RepetitionPenalty { penalty, scope: Scope::Sequence, window });
        }
    }

    fn add_exclusions(&mut self, vocab_size: usize) -> Result<()> {
        if let Some(size) = self.rules.no_repeat_ngram_size {
            self.processors.push(LogitsProcessor::NoRepeatNgram { size, scope: Scope::Sequence });
        }
        if let Some(size) = self.rules.encoder_no_repeat_ngram_size {
            self.processors.push(LogitsProcessor::NoRepeatNgram { size, scope: Scope::Prompt });
        }

        // As in transformers, an EOS token alone is never a bad word.
        let is_eos = |sequence: &[u32]| matches!(sequence, [id] if self.tokenizer.eos_token_ids().contains(id));
        let model_sequences = self.rules.bad_words_ids.iter().filter(|sequence| !is_eos(sequence)).cloned();
        let to_exclusion = |sequence| (sequence, f32::NEG_INFINITY);
        self.add_sequence_bias(model_sequences.map(to_exclusion).collect(), Scope::Sequence);
        let request_sequences = encode_bad_words(self.tokenizer, &self.options.bad_words)?;
        self.add_sequence_bias(request_sequences.into_iter().map(to_exclusion).collect(), Scope::Output);

        if let Some(allowed_ids) = &self.options.allowed_token_ids {
            let mut is_allowed = vec![false; vocab_size];
            for &id in allowed_ids {
                is_allowed[id as usize] = true;
            }
            self.processors.push(LogitsProcessor::Allowlist { is_allowed });
        }
        Ok(())
    }

    fn add_length_rules(&mut self, stopping_criteria: &StoppingCriteria) {
        let Self { options, rules, prompt_length, .. } = *self;
        let eos_ids = self.tokenizer.eos_token_ids();
        let add_prompt_length = |token_count: usize| prompt_length.saturating_add(token_count);

        let min_length = options.min_tokens.or(rules.min_new_tokens).map(add_prompt_length).or(rules.min_length);
        if let Some(length) = min_length.filter(|&length| length > prompt_length) {
            let stop_ids = [eos_ids, &options.stop_token_ids].concat();
            self.processors.push(LogitsProcessor::MinLength { length, stop_ids });
        }
        if let Some(id) = self.get_forced_first_token() {
            self.processors.push(LogitsProcessor::Force { position: prompt_length, token_ids: vec![id] });
        }
        if let Some(max_tokens) = stopping_criteria.max_tokens
            && !rules.forced_eos_token_id.is_empty()
            && options.grammar.is_none()
        {
            let position = add_prompt_length(max_tokens.saturating_sub(1));
            self.processors.push(LogitsProcessor::Force { position, token_ids: rules.forced_eos_token_id.clone() });
        }
        if let Some(penalty) = rules.exponential_decay_length_penalty {
            self.processors.push(LogitsProcessor::LengthPenalty {
                start_position: add_prompt_length(penalty.start_index),
                decay_factor: penalty.decay_factor,
                eos_ids: eos_ids.into(),
            });
        }
    }

    fn add_suppressions(&mut self) {
        let first_position = self.prompt_length + usize::from(self.get_forced_first_token().is_some());
        let suppressions =
            [(None, &self.rules.suppress_tokens), (Some(first_position), &self.rules.begin_suppress_tokens)];
        for (position, token_ids) in suppressions {
            if !token_ids.is_empty() {
                self.processors.push(LogitsProcessor::Suppress { position, token_ids: token_ids.clone() });
            }
        }
    }

    /// A grammar takes precedence over a forced token, which it may not allow.
    fn get_forced_first_token(&self) -> Option<u32> {
        self.rules.forced_bos_token_id.filter(|_| self.prompt_length == 1 && self.options.grammar.is_none())
    }

    fn add_sequence_bias(&mut self, biases: BTreeMap<Vec<u32>, f32>, scope: Scope) {
        if !biases.is_empty() {
            self.processors.push(LogitsProcessor::SequenceBias { biases, scope });
        }
    }
}

/// Encodes each word as vLLM does: without a leading space, and with one if that adds no token.
fn encode_bad_words(tokenizer: &Tokenizer, words: &[String]) -> Result<Vec<Vec<u32>>> {
    let mut sequences = Vec::new();
    for word in words.iter().map(|word| word.trim_start()) {
        let token_ids = tokenizer.encode_rendered(word)?;
        if token_ids.is_empty() {
            return Err(Error::Input("each entry of bad_words must have at least one token".into()));
        }
        let spaced_ids = tokenizer.encode_rendered(&format!(" {word}"))?;
        if spaced_ids.len() == token_ids.len() {
            sequences.push(spaced_ids);
        }
        sequences.push(token_ids);
    }
    Ok(sequences)
}
