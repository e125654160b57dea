//! Byte-level BPE in GGUF. The metadata holds the merges, but only a name for the pre-tokenizer's regular expressions.

use lowbit_formats::Result;
use lowbit_formats::gguf::Gguf;
use serde_json::{Value, json};

use super::bitnet::is_bitnet;
use super::merges::{MERGES_KEY, SCORES_KEY, derive_merges, read_merges};
use super::pre_tokenizers::{DIGIT_PATTERN, GPT2_PATTERN, LLAMA3_PATTERN, O200K_PATTERN, PRE_TOKENIZERS, PreTokenizer};
use super::tokenizer_json::{MetadataEntries, TokenizerJson, TokenizerPipeline};
use super::vocabulary::Vocabulary;

const PRE_TOKENIZER_KEY: &str = "tokenizer.ggml.pre";

/// Builds the normalizer, pre-tokenizer, merges and decoder that the metadata of `gguf` describes.
pub fn build_pipeline(gguf: &Gguf, vocabulary: &Vocabulary) -> Result<TokenizerPipeline> {
    let pre_tokenizer = read_pre_tokenizer(gguf)?;
    let build_split_step =
        |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let steps = Vec::from_iter(pre_tokenizer.patterns.iter().map(build_split_step).chain([byte_level.clone()]));

    // A rank-based vocabulary has scores instead of merges.
    let merges = match gguf.metadata.contains_key(SCORES_KEY) && !gguf.metadata.contains_key(MERGES_KEY) {
        true => json!(derive_merges(gguf, vocabulary)?),
        false => json!(read_merges(gguf)?),
    };
    let uses_nfc = gguf.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(false);
    let json = json!({
        "normalizer": uses_nfc.then(|| json!({"type": "NFC"})),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"type": "BPE", "merges": merges, "ignore_merges": pre_tokenizer.ignore_merges},
        "decoder": byte_level,
    });
    Ok(TokenizerPipeline { json, adds_bos_by_default: pre_tokenizer.adds_bos_by_default })
}

/// Looks up `tokenizer.ggml.pre`. It has no default, because the wrong pre-tokenizer silently gives wrong token IDs.
fn read_pre_tokenizer(gguf: &Gguf) -> Result<&'static PreTokenizer> {
    let name = match gguf.get(PRE_TOKENIZER_KEY)? {
        // The published BitNet file omits the key.
        None | Some("default") if is_bitnet(gguf) => "llama-bpe",
        None => {
            let message = format!("{PRE_TOKENIZER_KEY} is missing; convert the model again with a newer llama.cpp");
            return Err(gguf.make_error(message));
        }
        Some(name) => name,
    };

    let pre_tokenizer = PRE_TOKENIZERS.iter().find(|pre_tokenizer| pre_tokenizer.names.contains(&name));
    pre_tokenizer.ok_or_else(|| gguf.make_error(format!("{PRE_TOKENIZER_KEY} {name:?} is not supported")))
}

/// Builds the metadata that [`build_pipeline`] reads. The error describes the step that llama.cpp does not support.
pub fn build_metadata(tokenizer: &TokenizerJson) -> Result<MetadataEntries, String> {
    let normalizer_steps = tokenizer.get_normalizer_steps();
    if let Some(step) = normalizer_steps.iter().find(|step| step["type"] != "NFC") {
        return Err(format!("normalizer, {step}"));
    }
    let name =
        find_pre_tokenizer_name(tokenizer).ok_or_else(|| format!("pre_tokenizer, {}", tokenizer.pre_tokenizer))?;

    let mut entries = vec![
        ("model", json!("gpt2")),
        ("pre", json!(name)),
        // For some pre-tokenizers, llama.cpp's decoder removes spaces before punctuation unless this is false.
        ("clean_spaces", json!(false)),
        ("merges", tokenizer.get_merges().map(|(left, right)| format!("{left} {right}")).collect()),
    ];
    if !normalizer_steps.is_empty() {
        entries.push(("normalizer.nfc", json!(true)));
    }
    Ok(entries)
}

/// Returns the value of `tokenizer.ggml.pre` that splits text as `tokenizer` does.
fn find_pre_tokenizer_name(tokenizer: &TokenizerJson) -> Option<&'static str> {
    let steps = tokenizer.get_pre_tokenizer_steps();
    let (byte_level, split_steps) = steps.split_last()?;
    if byte_level["type"] != "ByteLevel" || byte_level["add_prefix_space"] != false {
        return None;
    }

    let mut patterns = split_steps.iter().map(|step| get_split_pattern(step)).collect::<Option<Vec<_>>>()?;
    if byte_level["use_regex"] != false {
        patterns.push(GPT2_PATTERN);
    }

    // Search from the end, so that Llama 3 is named `llama-bpe` and not `glm4`, which splits identically.
    // As in llama.cpp's converter, o200k is `gpt-4o` whether or not it ignores merges.
    let ignore_merges = tokenizer.model["ignore_merges"] == true && patterns != [O200K_PATTERN];
    PRE_TOKENIZERS
        .iter()
        .rfind(|candidate| candidate.patterns == patterns && candidate.ignore_merges == ignore_merges)
        .map(|pre_tokenizer| pre_tokenizer.names[0])
}

/// Returns the regular expression whose matches the pre-tokenizer `step` isolates.
fn get_split_pattern(step: &Value) -> Option<&str> {
    let pattern = step["pattern"]["Regex"].as_str();
    let is_inverted = step["invert"] == true;

    match step["type"].as_str()? {
        "Digits" if step["individual_digits"] == true => Some(DIGIT_PATTERN),
        "Split" if step["behavior"] == "Isolated" && !is_inverted => pattern,
        // Removing the unmatched text is equivalent for a pattern whose matches cover every character.
        "Split" if step["behavior"] == "Removed" && is_inverted => {
            pattern.filter(|pattern| [LLAMA3_PATTERN, O200K_PATTERN].contains(pattern))
        }
        _ => None,
    }
}
