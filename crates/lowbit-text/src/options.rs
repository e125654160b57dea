//! The options of one generation request.

use std::collections::BTreeMap;
use std::sync::Arc;

use lowbit_formats::{Error, Result};

use crate::format::ResponseSpec;
use crate::grammar::{CompiledGrammar, Grammar};
use crate::range::validate_range;
use crate::sampling::SamplingParams;
use crate::tokenizer::Tokenizer;

const MAX_STOP_STRING_COUNT: usize = 64;
const MAX_STOP_STRING_BYTES: usize = 1024;
const MAX_STOP_TOKEN_COUNT: usize = 1024;
const MAX_BAD_WORD_COUNT: usize = 256;
const MAX_BAD_WORD_BYTES: usize = 256;
const MAX_TOP_LOGPROB_COUNT: usize = 20;

/// The sampling parameters, constraints and stopping criteria of one request.
///
/// The rules in the model's `generation_config.json`, such as `suppress_tokens` and `stop_strings`, apply as well.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GenerateOptions {
    /// How the next token is sampled. The default is greedy decoding.
    pub sampling: SamplingParams,
    /// The maximum number of tokens to generate. The default is the model's limit, or else the context length.
    pub max_tokens: Option<usize>,
    /// The number of tokens to generate before an EOS or stop token is allowed. The default is the model's minimum.
    pub min_tokens: Option<usize>,
    /// Stop strings. The output ends before the first one that is generated.
    pub stop: Vec<String>,
    /// Further tokens that end the output, as an EOS token does.
    pub stop_token_ids: Vec<u32>,
    /// Whether to continue generating after an EOS token.
    pub ignore_eos: bool,
    /// A bias to add to the logit of each listed token ID. The range is -100 to 100.
    pub logit_bias: BTreeMap<u32, f32>,
    /// Words whose tokens are never generated in sequence, with or without a leading space.
    pub bad_words: Vec<String>,
    /// If set, only these tokens are generated.
    pub allowed_token_ids: Option<Vec<u32>>,
    /// If set, each token reports its log-probability and those of this many most probable tokens, at most 20.
    pub logprobs: Option<usize>,
    /// A grammar that the output must match.
    pub grammar: Option<Grammar>,
    /// The syntax of a chat response, which [`ChatRequest::prepare`](crate::ChatRequest::prepare) sets. With it, each
    /// token's text and the stop strings cover only the response's content.
    pub response: Option<Arc<ResponseSpec>>,
    /// Whether to disable speculative decoding. The output is the same either way.
    pub no_speculation: bool,
}

impl GenerateOptions {
    /// Compiles [`grammar`](Self::grammar), if it is set, for the vocabulary of `tokenizer`.
    pub fn compile_grammar(&self, tokenizer: &Tokenizer) -> Result<Option<CompiledGrammar>> {
        self.grammar.as_ref().map(|grammar| grammar.compile(tokenizer)).transpose()
    }

    /// Returns an error that names the setting `name` if `count` is too many most probable tokens to report.
    pub fn validate_top_logprob_count(name: &str, count: usize) -> Result<()> {
        if count > MAX_TOP_LOGPROB_COUNT {
            return Err(Error::Input(format!("{name} must be at most {MAX_TOP_LOGPROB_COUNT}, not {count}")));
        }
        Ok(())
    }

    /// Returns the strings of [`stop`](Self::stop), followed by the `stop_strings` of the model of `tokenizer`.
    pub fn list_stop_strings(&self, tokenizer: &Tokenizer) -> Result<Vec<String>> {
        Ok([&self.stop[..], &tokenizer.get_generation_rules()?.stop_strings].concat())
    }

    /// Validates the options for a model with `vocab_size` tokens.
    ///
    /// [`Sampler::new`](crate::Sampler::new) validates [`sampling`](Self::sampling).
    pub fn validate(&self, vocab_size: usize) -> Result<()> {
        validate_token_ids("logit_bias", self.logit_bias.keys(), vocab_size)?;
        validate_token_ids("stop_token_ids", &self.stop_token_ids, vocab_size)?;
        validate_token_ids("allowed_token_ids", self.allowed_token_ids.iter().flatten(), vocab_size)?;
        for (&id, &bias) in &self.logit_bias {
            validate_range(&format!("logit_bias for token {id}"), bias, -100.0..=100.0)?;
        }

        Self::validate_top_logprob_count("logprobs", self.logprobs.unwrap_or(0))?;
        validate_string_list("stop", &self.stop, MAX_STOP_STRING_COUNT, MAX_STOP_STRING_BYTES)?;
        validate_string_list("bad_words", &self.bad_words, MAX_BAD_WORD_COUNT, MAX_BAD_WORD_BYTES)?;
        if self.stop_token_ids.len() > MAX_STOP_TOKEN_COUNT {
            return Err(Error::Input(format!("stop_token_ids accepts at most {MAX_STOP_TOKEN_COUNT} IDs")));
        }
        if self.allowed_token_ids.as_ref().is_some_and(Vec::is_empty) {
            return Err(Error::Input("allowed_token_ids cannot be empty".into()));
        }
        if let Some((min_tokens, max_tokens)) = self.min_tokens.zip(self.max_tokens)
            && min_tokens > max_tokens
        {
            return Err(Error::Input(format!("min_tokens {min_tokens} exceeds max_tokens {max_tokens}")));
        }
        if self.ignore_eos && self.grammar.as_ref().is_some_and(Grammar::can_require_eos) {
            return Err(Error::Input("ignore_eos cannot be combined with a schema or tools".into()));
        }
        Ok(())
    }
}

/// Returns an error that names the setting `name` unless each of `token_ids` is less than `vocab_size`.
pub(crate) fn validate_token_ids<'a>(
    name: &str,
    token_ids: impl IntoIterator<Item = &'a u32>,
    vocab_size: usize,
) -> Result<()> {
    match token_ids.into_iter().find(|&&id| id as usize >= vocab_size) {
        Some(id) => Err(Error::Input(format!("{name} has token ID {id}, but vocab_size is {vocab_size}"))),
        None => Ok(()),
    }
}

fn validate_string_list(name: &str, strings: &[String], max_count: usize, max_bytes: usize) -> Result<()> {
    if strings.len() > max_count || strings.iter().any(|string| string.len() > max_bytes) {
        return Err(Error::Input(format!(
            "{name} accepts at most {max_count} strings of at most {max_bytes} bytes each"
        )));
    }
    Ok(())
}
