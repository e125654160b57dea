//! The stopping criteria of a request, combined from its options and the model's generation rules.

use lowbit_formats::{Error, Result};

use crate::options::GenerateOptions;
use crate::tokenizer::Tokenizer;

/// The length and the tokens that end one request. The detokenizer matches stop strings.
#[derive(Clone, Debug, PartialEq)]
pub struct StoppingCriteria {
    /// The maximum number of tokens to generate. With `None`, only the context length limits it.
    pub max_tokens: Option<usize>,
    /// The tokens that end the output. They produce no text.
    pub stop_token_ids: Vec<u32>,
}

impl StoppingCriteria {
    /// Combines `options` with the settings of the model of `tokenizer`, for a prompt of `prompt_length` tokens.
    pub fn new(tokenizer: &Tokenizer, options: &GenerateOptions, prompt_length: usize) -> Result<Self> {
        let rules = tokenizer.get_generation_rules()?;
        let max_tokens = match (options.max_tokens.or(rules.max_new_tokens), rules.max_length) {
            (None, Some(max_length)) if prompt_length >= max_length => {
                return Err(Error::Input(format!(
                    "the prompt has {prompt_length} tokens, and the model's generation setting max_length is \
                     {max_length}; set max_tokens to override it"
                )));
            }
            (None, Some(max_length)) => Some(max_length - prompt_length),
            (max_tokens, _) => max_tokens,
        };

        let mut stop_token_ids = options.stop_token_ids.clone();
        if !options.ignore_eos {
            stop_token_ids.extend(tokenizer.eos_token_ids());
        }
        for stop_string in &rules.stop_strings {
            stop_token_ids.extend(find_matching_special_tokens(tokenizer, stop_string)?);
        }
        Ok(Self { max_tokens, stop_token_ids })
    }
}

/// Returns the special tokens whose names contain `stop_string`. transformers matches stop strings against those names,
/// whereas here a special token produces no text.
fn find_matching_special_tokens(tokenizer: &Tokenizer, stop_string: &str) -> Result<Vec<u32>> {
    let mut matching_ids = Vec::new();
    for token in tokenizer.get_added_tokens().filter(|token| token.is_special) {
        let Some(id) = tokenizer.get_token_id(&token.text) else { continue };
        if token.text.contains(stop_string) {
            matching_ids.push(id);
        } else if stop_string.contains(&token.text) && !tokenizer.eos_token_ids().contains(&id) {
            return Err(Error::Input(format!(
                "the model's stop_strings entry {stop_string:?} is not supported, because it combines the special \
                 token {} with other text",
                token.text
            )));
        }
    }
    Ok(matching_ids)
}
