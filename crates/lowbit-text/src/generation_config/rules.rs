//! The generation settings of a model that apply to every request, whatever its sampling parameters.

use std::collections::BTreeMap;

use lowbit_formats::{ConfigReader, InFile, Result};

use crate::overrides::OneOrMany;
use crate::range::validate_range;
use crate::sampling::PENALTY_RANGE;

/// transformers' default `max_length`. Older versions saved it in configs without the publisher having chosen it.
const TRANSFORMERS_DEFAULT_MAX_LENGTH: usize = 20;

/// Each field has the name and the meaning of a key of `generation_config.json`. The default has no effect.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GenerationRules {
    /// The bias on the last token of each sequence, when the other tokens precede it.
    pub sequence_bias: BTreeMap<Vec<u32>, f32>,
    /// Values above 1 favor the tokens of the prompt.
    pub encoder_repetition_penalty: Option<f32>,
    /// No n-gram of this size may occur twice.
    pub no_repeat_ngram_size: Option<usize>,
    /// No n-gram of this size may be copied from the prompt.
    pub encoder_no_repeat_ngram_size: Option<usize>,
    /// The token sequences that are never completed.
    pub bad_words_ids: Vec<Vec<u32>>,
    /// The token that must follow a prompt of one token.
    pub forced_bos_token_id: Option<u32>,
    /// The last token of an output that reaches its length limit must be one of these.
    pub forced_eos_token_id: Vec<u32>,
    pub exponential_decay_length_penalty: Option<LengthPenalty>,
    /// The tokens that are never generated.
    pub suppress_tokens: Vec<u32>,
    /// The tokens that cannot start the output.
    pub begin_suppress_tokens: Vec<u32>,
    /// The minimum token count, including the prompt.
    pub min_length: Option<usize>,
    pub min_new_tokens: Option<usize>,
    /// The maximum token count, including the prompt.
    pub max_length: Option<usize>,
    pub max_new_tokens: Option<usize>,
    pub stop_strings: Vec<String>,
}

/// Raises the logits of EOS tokens exponentially, once the output has `start_index` tokens.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
pub struct LengthPenalty {
    pub start_index: usize,
    pub decay_factor: f64,
}

impl GenerationRules {
    pub(super) fn read(reader: ConfigReader) -> Result<Self> {
        let read_nonzero = |key| reader.get::<usize>(key).map(|count| count.filter(|&count| count > 0));
        let sequence_bias = reader.get::<Vec<(Vec<u32>, f32)>>("sequence_bias")?.unwrap_or_default();
        let rules = Self {
            sequence_bias: sequence_bias.into_iter().collect(),
            encoder_repetition_penalty: reader.get("encoder_repetition_penalty")?.filter(|&penalty| penalty != 1.0),
            no_repeat_ngram_size: read_nonzero("no_repeat_ngram_size")?,
            encoder_no_repeat_ngram_size: read_nonzero("encoder_no_repeat_ngram_size")?,
            bad_words_ids: reader.get("bad_words_ids")?.unwrap_or_default(),
            forced_bos_token_id: reader.get("forced_bos_token_id")?,
            forced_eos_token_id: reader.get::<OneOrMany<_>>("forced_eos_token_id")?.unwrap_or_default().into(),
            exponential_decay_length_penalty: reader.get("exponential_decay_length_penalty")?,
            suppress_tokens: reader.get("suppress_tokens")?.unwrap_or_default(),
            begin_suppress_tokens: reader.get("begin_suppress_tokens")?.unwrap_or_default(),
            min_length: read_nonzero("min_length")?,
            min_new_tokens: read_nonzero("min_new_tokens")?,
            max_length: read_nonzero("max_length")?.filter(|&length| length != TRANSFORMERS_DEFAULT_MAX_LENGTH),
            max_new_tokens: read_nonzero("max_new_tokens")?,
            stop_strings: reader.get::<OneOrMany<_>>("stop_strings")?.unwrap_or_default().into(),
        };

        if let Some(penalty) = rules.encoder_repetition_penalty {
            validate_range("encoder_repetition_penalty", penalty, PENALTY_RANGE).in_file(reader.path)?;
        }
        let empty_entry_key = find_first_key([
            ("sequence_bias", rules.sequence_bias.keys().any(Vec::is_empty)),
            ("bad_words_ids", rules.bad_words_ids.iter().any(Vec::is_empty)),
            ("stop_strings", rules.stop_strings.iter().any(String::is_empty)),
        ]);
        match empty_entry_key {
            Some(key) => Err(reader.make_error(format!("{key} has an empty entry"))),
            None => Ok(rules),
        }
    }

    /// Returns the key of a rule that changes which tokens are generated, and that GGUF has no metadata for.
    pub(super) fn find_key_without_gguf_equivalent(&self) -> Option<&'static str> {
        find_first_key([
            ("sequence_bias", !self.sequence_bias.is_empty()),
            ("encoder_repetition_penalty", self.encoder_repetition_penalty.is_some()),
            ("no_repeat_ngram_size", self.no_repeat_ngram_size.is_some()),
            ("encoder_no_repeat_ngram_size", self.encoder_no_repeat_ngram_size.is_some()),
            ("bad_words_ids", !self.bad_words_ids.is_empty()),
            ("forced_bos_token_id", self.forced_bos_token_id.is_some()),
            ("forced_eos_token_id", !self.forced_eos_token_id.is_empty()),
            ("exponential_decay_length_penalty", self.exponential_decay_length_penalty.is_some()),
            ("begin_suppress_tokens", !self.begin_suppress_tokens.is_empty()),
            ("min_length", self.min_length.is_some()),
            ("min_new_tokens", self.min_new_tokens.is_some()),
            ("stop_strings", !self.stop_strings.is_empty()),
        ])
    }
}

/// Returns the first key whose condition is true.
pub(super) fn find_first_key<const N: usize>(conditions: [(&'static str, bool); N]) -> Option<&'static str> {
    conditions.into_iter().find_map(|(key, is_true)| is_true.then_some(key))
}
