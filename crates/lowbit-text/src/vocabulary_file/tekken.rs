//! Mistral's `tekken.json`: byte-level tokens by rank, whose IDs follow a fixed number of special tokens.

use std::path::Path;

use lowbit_formats::files::read_json;
use lowbit_formats::{InFile, Result};
use serde::Deserialize;
use serde_json::json;

use super::{NativeToken, NativeVocabulary};
use crate::gguf::find_pattern_name;

/// The special tokens of a file that does not list its own.
const DEFAULT_SPECIAL_TOKENS: &str = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] \
    [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] \
    [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]";

#[derive(Deserialize)]
struct TekkenFile {
    config: TekkenConfig,
    vocab: Vec<RankedToken>,
    special_tokens: Option<Vec<SpecialToken>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    /// The number of tokens in use, including the special ones. The file may list more.
    default_vocab_size: usize,
    default_num_special_tokens: u16,
}

#[derive(Deserialize)]
struct RankedToken {
    rank: usize,
    token_bytes: String,
}

#[derive(Deserialize)]
struct SpecialToken {
    rank: usize,
    token_str: String,
}

pub(super) fn read_vocabulary(path: &Path) -> Result<NativeVocabulary> {
    convert_file(read_json(path)?).in_file(path)
}

fn convert_file(file: TekkenFile) -> Result<NativeVocabulary, String> {
    let TekkenConfig { pattern, default_vocab_size, default_num_special_tokens } = file.config;
    let special_count = usize::from(default_num_special_tokens);
    let pattern_name = find_pattern_name(&pattern).ok_or_else(|| format!("the pattern {pattern} is not supported"))?;

    let mut tokens = Vec::from_iter((0..special_count).map(|id| NativeToken::from_special(format!("<SPECIAL_{id}>"))));
    let special_tokens = file.special_tokens.unwrap_or_else(|| {
        let texts = DEFAULT_SPECIAL_TOKENS.split(' ').enumerate();
        texts.map(|(rank, text)| SpecialToken { rank, token_str: text.into() }).collect()
    });
    for SpecialToken { rank, token_str } in special_tokens {
        let Some(token) = tokens.get_mut(rank) else {
            return Err(format!("{token_str} has rank {rank}, but default_num_special_tokens is {special_count}"));
        };
        token.text = token_str;
    }

    for (index, token) in file.vocab.iter().take(default_vocab_size.saturating_sub(special_count)).enumerate() {
        if token.rank != index {
            return Err(format!("token {index} of vocab has rank {}", token.rank));
        }
        tokens.push(NativeToken::from_base64(&token.token_bytes, index)?);
    }

    let mut entries = vec![("model", json!("gpt2")), ("pre", json!(pattern_name))];
    for (key, text) in [("bos_token_id", "<s>"), ("eos_token_id", "</s>")] {
        entries.extend(tokens.iter().position(|token| token.text == text).map(|id| (key, json!(id))));
    }
    Ok(NativeVocabulary { tokens, entries, adds_bos_by_default: true, ignore_merges: true })
}
