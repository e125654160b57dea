//! SentencePiece BPE in GGUF.
//!
//! The metadata holds scores instead of merges: any two adjacent symbols whose concatenation is a token can merge,
//! and the pair with the highest score merges first.

use std::collections::HashMap;

use lowbit_formats::Result;
use lowbit_formats::gguf::Gguf;
use serde_json::{Value, json};

use super::merges::{derive_merges, read_merges};
use super::tokenizer_json::{MetadataEntries, TokenizerJson, TokenizerPipeline};
use super::vocabulary::{Vocabulary, read_special_token};

/// The character that SentencePiece substitutes for a space.
const METASPACE: &str = "▁";

/// Builds the normalizer, merges and decoder that the metadata of `gguf` describes.
pub fn build_pipeline(gguf: &Gguf, vocabulary: &Vocabulary) -> Result<TokenizerPipeline> {
    let adds_space_prefix = gguf.get("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
    build_pipeline_with_merges(gguf, vocabulary, json!(derive_merges(gguf, vocabulary)?), adds_space_prefix)
}

/// Like [`build_pipeline`], for Gemma 4's metadata, which lists its merges.
pub fn build_gemma4_pipeline(gguf: &Gguf, vocabulary: &Vocabulary) -> Result<TokenizerPipeline> {
    build_pipeline_with_merges(gguf, vocabulary, json!(read_merges(gguf)?), false)
}

fn build_pipeline_with_merges(
    gguf: &Gguf,
    vocabulary: &Vocabulary,
    merges: Value,
    adds_space_prefix: bool,
) -> Result<TokenizerPipeline> {
    let build_replace_step =
        |pattern, content| json!({"type": "Replace", "pattern": {"String": pattern}, "content": content});
    let mut normalizers = vec![build_replace_step(" ", METASPACE)];
    let mut decoders =
        vec![build_replace_step(METASPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];

    // The prefix is added at the start of the text and after each special token.
    if adds_space_prefix {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": METASPACE}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }

    let unknown_token =
        read_special_token(gguf, "unknown")?.map(|token| token.text).filter(|text| vocabulary.contains_token(text));
    let json = json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "model": {"type": "BPE", "merges": merges, "byte_fallback": true, "unk_token": unknown_token},
        "decoder": {"type": "Sequence", "decoders": decoders},
    });
    Ok(TokenizerPipeline { json, adds_bos_by_default: true })
}

/// Builds the metadata that [`build_pipeline`] reads. `token_texts` is indexed by token ID.
///
/// The error describes the step of `tokenizer` that llama.cpp does not support.
pub fn build_metadata(tokenizer: &TokenizerJson, token_texts: &[String]) -> Result<MetadataEntries, String> {
    let mut replaces_spaces = false;
    let mut adds_space_prefix = false;
    for step in tokenizer.get_normalizer_steps().into_iter().chain(tokenizer.get_pre_tokenizer_steps()) {
        match step["type"].as_str() {
            Some("Prepend") if step["prepend"] == METASPACE => adds_space_prefix = true,
            Some("Replace") if step["pattern"]["String"] == " " && step["content"] == METASPACE => {
                replaces_spaces = true;
            }
            Some("Metaspace") if step["replacement"] == METASPACE && step["split"] == false => {
                replaces_spaces = true;
                adds_space_prefix |= step["prepend_scheme"] != "never";
            }
            _ => return Err(format!("step {step}")),
        }
    }
    if !replaces_spaces {
        return Err(format!("byte_fallback without a step that replaces spaces with {METASPACE}"));
    }

    // A token's score is the negated rank of the first merge that produces it.
    let mut ranks = HashMap::new();
    for (rank, (left, right)) in tokenizer.get_merges().enumerate() {
        ranks.entry([left, right].concat()).or_insert(rank);
    }
    let merge_count = tokenizer.get_merges().count();
    let scores = token_texts.iter().map(|text| -(*ranks.get(text).unwrap_or(&merge_count) as f32)).collect();

    Ok(vec![("model", json!("llama")), ("add_space_prefix", json!(adds_space_prefix)), ("scores", scores)])
}
