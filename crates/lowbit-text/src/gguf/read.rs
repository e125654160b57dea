//! Converts GGUF metadata to a `tokenizer.json` that produces llama.cpp's token IDs, and reads the chat template.

use lowbit_formats::Result;
use lowbit_formats::gguf::Gguf;
use serde_json::{Map, Value, json};

use super::bitnet::replace_placeholder_template;
use super::tokenizer_json::TokenizerPipeline;
use super::vocabulary::{TEMPLATE_TOKEN_ROLES, TokenKind, Vocabulary, read_special_token};
use super::{byte_level, sentencepiece};

const GEMMA4_MODEL: &str = "gemma4";
/// The added tokens of Phi-3 that do not strip the whitespace that follows them.
const PHI3_TOKENS_WITHOUT_RSTRIP: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];

pub struct ConvertedTokenizer {
    /// The contents of the equivalent `tokenizer.json`.
    pub json: Value,
    pub eos_token_ids: Vec<u32>,
}

pub fn convert_tokenizer(gguf: &Gguf) -> Result<ConvertedTokenizer> {
    let build_pipeline: fn(&Gguf, &Vocabulary) -> _ = match gguf.require("tokenizer.ggml.model")? {
        "gpt2" => byte_level::build_pipeline,
        "llama" => sentencepiece::build_pipeline,
        GEMMA4_MODEL => sentencepiece::build_gemma4_pipeline,
        other => {
            return Err(gguf.make_error(format!(
                "tokenizer.ggml.model {other:?} is not supported; expected gpt2, llama or gemma4"
            )));
        }
    };
    let vocabulary = Vocabulary::read(gguf)?;
    let TokenizerPipeline { mut json, adds_bos_by_default } = build_pipeline(gguf, &vocabulary)?;

    json["model"]["vocab"] = vocabulary.tokens.iter().map(|token| (token.text, token.id)).collect();
    json["post_processor"] = build_post_processor(gguf, adds_bos_by_default)?;
    json["added_tokens"] = build_added_tokens(gguf, &vocabulary)?;
    Ok(ConvertedTokenizer { json, eos_token_ids: vocabulary.eos_token_ids })
}

/// Returns the source of the default chat template.
pub fn read_chat_template(gguf: &Gguf) -> Result<Option<&str>> {
    Ok(gguf.get("tokenizer.chat_template")?.map(|source| replace_placeholder_template(gguf, source)))
}

/// Returns each special token's template variable name, such as `bos_token`, and its text.
pub fn read_template_tokens(gguf: &Gguf) -> Result<Vec<(&str, &str)>> {
    let mut tokens = Vec::new();
    for (variable_name, role) in TEMPLATE_TOKEN_ROLES {
        tokens.extend(read_special_token(gguf, role)?.map(|token| (variable_name, token.text)));
    }
    Ok(tokens)
}

fn build_added_tokens(gguf: &Gguf, vocabulary: &Vocabulary) -> Result<Value> {
    // No metadata key records that Phi-3's added tokens set `rstrip`, so llama.cpp checks the model's name.
    let model_name = gguf.get::<&str>("general.name")?.unwrap_or_default().to_lowercase();
    let is_phi3 = model_name.contains("phi-3") || model_name.contains("phi3");

    let added_tokens = vocabulary.tokens.iter().filter(|token| token.kind != TokenKind::Normal).map(|token| {
        json!({
            "id": token.id,
            "content": token.text,
            "special": token.kind == TokenKind::Control,
            "single_word": false,
            "lstrip": false,
            "rstrip": is_phi3 && !PHI3_TOKENS_WITHOUT_RSTRIP.contains(&token.text),
            "normalized": false,
        })
    });
    Ok(added_tokens.collect())
}

/// Builds the post-processor that implements `add_bos_token` and `add_eos_token`.
fn build_post_processor(gguf: &Gguf, adds_bos_by_default: bool) -> Result<Value> {
    let mut special_tokens = Map::new();
    let mut build_template_piece = |role: &str, is_added_by_default: bool| -> Result<Option<Value>> {
        let is_added = gguf.get(&format!("tokenizer.ggml.add_{role}_token"))?.unwrap_or(is_added_by_default);
        // Early Gemma 4 files disable the BOS token, which the model needs, so llama.cpp overrides them.
        let is_required = role == "bos" && gguf.get::<&str>("tokenizer.ggml.model")? == Some(GEMMA4_MODEL);
        if !is_added && !is_required {
            return Ok(None);
        }
        let token = read_special_token(gguf, role)?.ok_or_else(|| {
            gguf.make_error(format!("tokenizer.ggml.{role}_token_id is missing or not in the vocabulary"))
        })?;
        special_tokens.insert(role.into(), json!({"id": role, "ids": [token.id], "tokens": [token.text]}));
        Ok(Some(json!({"SpecialToken": {"id": role, "type_id": 0}})))
    };

    let mut single = Vec::from_iter(build_template_piece("bos", adds_bos_by_default)?);
    single.push(json!({"Sequence": {"id": "A", "type_id": 0}}));
    single.extend(build_template_piece("eos", false)?);

    let mut pair = single.clone();
    pair.push(json!({"Sequence": {"id": "B", "type_id": 1}}));
    Ok(json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special_tokens}))
}
