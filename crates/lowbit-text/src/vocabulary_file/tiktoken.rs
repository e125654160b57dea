//! Kimi's `tiktoken.model`: a line for each byte-level token, with its bytes in Base64 and its rank.

use std::path::Path;

use lowbit_formats::files::read_text;
use lowbit_formats::{Error, InFile, Result};
use serde_json::json;

use super::{NativeToken, NativeVocabulary};
use crate::config::TokenizerConfig;

/// The file has no split pattern. Kimi's is in the Python code of this class.
const KIMI_CLASS: &str = "TikTokenTokenizer";
/// The number of special tokens after the ranked ones. `tokenizer_config.json` names those that are in use.
const RESERVED_TOKEN_COUNT: usize = 256;

pub(super) fn read_vocabulary(path: &Path, config: &TokenizerConfig) -> Result<NativeVocabulary> {
    if config.get_setting("tokenizer_class").is_none_or(|class_name| class_name != KIMI_CLASS) {
        return Err(Error::file(path, format!("the split pattern is unknown unless tokenizer_class is {KIMI_CLASS}")));
    }

    let parse_line = |(index, line): (usize, &str)| match line.split_once(' ') {
        Some((encoded_bytes, rank)) if rank.parse::<usize>() == Ok(index) => {
            NativeToken::from_base64(encoded_bytes, index)
        }
        _ => Err(format!("line {} must be a token in Base64 and the rank {index}", index + 1)),
    };
    let text = read_text(path)?;
    let lines = text.trim_end().lines().enumerate();
    let mut tokens = lines.map(parse_line).collect::<Result<Vec<_>, String>>().in_file(path)?;

    let reserved_ids = tokens.len()..tokens.len() + RESERVED_TOKEN_COUNT;
    tokens.extend(reserved_ids.map(|id| NativeToken::from_special(format!("<|reserved_token_{id}|>"))));
    let entries = vec![("model", json!("gpt2")), ("pre", json!("kimi-k2"))];
    Ok(NativeVocabulary { tokens, entries, adds_bos_by_default: false, ignore_merges: true })
}
