//! Converts a model directory's tokenizer and chat template to GGUF metadata.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use lowbit_formats::{Error, InFile, Result};
use serde_json::{Map, Value, json};

use super::tokenizer_json::TokenizerJson;
use super::vocabulary::{KNOWN_EOS_TOKENS, TEMPLATE_TOKEN_ROLES, token_type};
use super::{byte_level, sentencepiece};
use crate::chat::source::{GGUF_TOOL_USE_TEMPLATE_KEY, TOOL_USE_TEMPLATE_NAME, TemplateSources};
use crate::config::TokenizerConfig;
use crate::tokenizer::Tokenizer;

/// The arrays `tokenizer.ggml.tokens` and `tokenizer.ggml.token_type`, indexed by token ID.
struct TokenTable {
    texts: Vec<String>,
    types: Vec<i64>,
}

/// The tokens that the post-processor adds before and after a text.
struct PostProcessorTokens {
    bos_token_id: Option<u32>,
    eos_token_id: Option<u32>,
}

impl Tokenizer {
    /// Builds the `tokenizer.*` GGUF metadata for the model in `model_directory`, which has `vocab_size` embeddings.
    pub fn build_gguf_metadata(model_directory: &Path, vocab_size: usize) -> Result<Map<String, Value>> {
        Self::build_gguf_metadata_for_model(model_directory, model_directory, vocab_size)
    }

    /// Like [`Self::build_gguf_metadata`], for the tokenizer of [`Self::open_for_model`].
    pub fn build_gguf_metadata_for_model(
        tokenizer_directory: &Path,
        model_directory: &Path,
        vocab_size: usize,
    ) -> Result<Map<String, Value>> {
        let tokenizer = Self::open_for_model(tokenizer_directory, model_directory)?;
        let config = TokenizerConfig::open(tokenizer_directory)?;
        let path = config.get_tokenizer_path();
        let mut tokenizer_json: TokenizerJson = serde_json::from_str(&config.read_tokenizer_json()?).in_file(&path)?;
        // The tokenizer assigns the IDs of added tokens, including those that only the configuration files list.
        for token in &mut tokenizer_json.added_tokens {
            token.id = tokenizer.get_token_id(&token.content).map_or(token.id, |id| id as usize);
        }

        let model = &tokenizer_json.model;
        let is_set = |key| model[key].as_str().is_some_and(|affix| !affix.is_empty());
        if model["type"] != "BPE" || is_set("continuing_subword_prefix") || is_set("end_of_word_suffix") {
            return Err(Error::file(&path, "GGUF export requires a BPE tokenizer with no subword prefix or suffix"));
        }

        let table = build_token_table(&tokenizer_json, vocab_size).in_file(&path)?;
        let entries = if tokenizer_json.has_byte_fallback() {
            sentencepiece::build_metadata(&tokenizer_json, &table.texts)
        } else {
            byte_level::build_metadata(&tokenizer_json)
        };
        let mut entries =
            entries.map_err(|step| Error::file(&path, format!("llama.cpp does not support its {step}")))?;

        let added = detect_post_processor_tokens(&tokenizer)?
            .ok_or_else(|| Error::file(&path, "GGUF cannot represent the post_processor"))?;
        entries.extend([
            ("add_bos_token", json!(added.bos_token_id.is_some())),
            ("add_eos_token", json!(added.eos_token_id.is_some())),
            ("tokens", json!(table.texts)),
            ("token_type", json!(table.types)),
        ]);

        let mut metadata = Map::new();
        for (key, value) in entries {
            metadata.insert(format!("tokenizer.ggml.{key}"), value);
        }
        for (role, id) in assign_token_roles(&tokenizer, &config, &table.texts, &added) {
            metadata.insert(format!("tokenizer.ggml.{role}_token_id"), id.into());
        }
        if let Some(templates) = TemplateSources::from_config(&config)? {
            metadata.insert("tokenizer.chat_template".into(), templates.default.text.into());
            if let Some(tool_use) = templates.tool_use {
                metadata.insert("tokenizer.chat_templates".into(), json!([TOOL_USE_TEMPLATE_NAME]));
                metadata.insert(GGUF_TOOL_USE_TEMPLATE_KEY.into(), tool_use.text.into());
            }
        }
        Ok(metadata)
    }
}

/// Lists the text and type of `vocab_size` tokens. Embedding rows that have no token get an unused padding token.
fn build_token_table(tokenizer: &TokenizerJson, vocab_size: usize) -> Result<TokenTable, String> {
    let has_byte_fallback = tokenizer.has_byte_fallback();
    let mut table = TokenTable {
        texts: (0..vocab_size).map(|id| format!("[PAD{id}]")).collect(),
        types: vec![token_type::UNUSED; vocab_size],
    };
    let mut set_token = |id: usize, text: &str, type_id: i64| {
        if id >= vocab_size {
            return Err(format!("the tokenizer has token ID {id}, but the model's vocab_size is {vocab_size}"));
        }
        let is_unknown_token = has_byte_fallback && tokenizer.model["unk_token"] == text;
        table.texts[id] = text.into();
        table.types[id] = if is_unknown_token { token_type::UNKNOWN } else { type_id };
        Ok(())
    };

    for (text, id) in tokenizer.model["vocab"].as_object().into_iter().flatten() {
        let Some(id) = id.as_u64() else { continue };
        let is_byte_token =
            has_byte_fallback && text.len() == "<0x00>".len() && text.starts_with("<0x") && text.ends_with('>');
        set_token(id as usize, text, if is_byte_token { token_type::BYTE } else { token_type::NORMAL })?;
    }
    for token in &tokenizer.added_tokens {
        let type_id = if token.special { token_type::CONTROL } else { token_type::USER_DEFINED };
        set_token(token.id, &token.content, type_id)?;
    }
    Ok(table)
}

/// Encodes a probe text to find what the post-processor adds. Returns `None` if either side has more than one token.
fn detect_post_processor_tokens(tokenizer: &Tokenizer) -> Result<Option<PostProcessorTokens>> {
    let processed_ids = tokenizer.encode("a")?;
    let text_ids = tokenizer.encode_rendered("a")?;
    let Some(text_start) = (0..processed_ids.len()).find(|&start| processed_ids[start..].starts_with(&text_ids)) else {
        return Ok(None);
    };

    let prefix = &processed_ids[..text_start];
    let suffix = &processed_ids[text_start + text_ids.len()..];
    if prefix.len() > 1 || suffix.len() > 1 {
        return Ok(None);
    }
    Ok(Some(PostProcessorTokens { bos_token_id: prefix.first().copied(), eos_token_id: suffix.first().copied() }))
}

/// Returns the token ID for each role in `tokenizer.ggml.{role}_token_id`.
fn assign_token_roles(
    tokenizer: &Tokenizer,
    config: &TokenizerConfig,
    token_texts: &[String],
    added: &PostProcessorTokens,
) -> BTreeMap<&'static str, u32> {
    let token_to_id: HashMap<&str, u32> = token_texts.iter().map(String::as_str).zip(0..).collect();
    let special_tokens = config.get_special_tokens();

    let mut roles = BTreeMap::new();
    for (variable_name, role) in TEMPLATE_TOKEN_ROLES {
        if let Some(&id) = special_tokens.get(variable_name).and_then(|text| token_to_id.get(text)) {
            roles.insert(role, id);
        }
    }
    roles.extend(added.bos_token_id.map(|id| ("bos", id)));
    roles.extend(added.eos_token_id.map(|id| ("eos", id)));

    let eos_token_ids = tokenizer.eos_token_ids().iter().copied().filter(|&id| (id as usize) < token_texts.len());
    if let Some(first_id) = eos_token_ids.clone().next() {
        let primary_id = *roles.entry("eos").or_insert(first_id);
        // An additional EOS token needs a role only if llama.cpp does not recognize its text.
        let needs_role = |&id: &u32| id != primary_id && !KNOWN_EOS_TOKENS.contains(&token_texts[id as usize].as_str());
        roles.extend(["eot", "eom"].into_iter().zip(eos_token_ids.filter(needs_role)));
    }
    roles
}
