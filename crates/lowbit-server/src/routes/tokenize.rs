//! The handlers for `/tokenize` and `/detokenize`. They accept the fields of both vLLM and llama.cpp.

use axum::response::Response;
use lowbit_formats::Result;
use lowbit_text::{GenerateOptions, Tokenizer};
use serde::Serialize;
use serde_json::json;

use super::chat::take_conversation;
use crate::blocking::run_blocking;
use crate::chat::prepare_chat;
use crate::error::ApiError;
use crate::json_body::respond_with_json;
use crate::logprobs::{TokenLocator, format_token_text};
use crate::models::ServedLanguageModel;
use crate::request::RequestFields;
use crate::state::SharedState;

/// The maximum number of tokens whose text one request returns.
const MAX_DECODED_TOKEN_COUNT: usize = 1 << 20;

#[derive(Serialize)]
struct Tokenization {
    count: usize,
    max_model_len: usize,
    tokens: Tokens,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_strs: Option<Vec<String>>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Tokens {
    Ids(Vec<u32>),
    Pieces(Vec<TokenPiece>),
}

#[derive(Serialize)]
struct TokenPiece {
    id: u32,
    piece: Piece,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Piece {
    Text(String),
    /// A token that is not valid UTF-8 by itself.
    Bytes(Vec<u8>),
}

pub async fn tokenize_text(state: SharedState, fields: RequestFields) -> Result<Response, ApiError> {
    let tokenization = run_blocking(move || build_tokenization(state.get_language_model()?, fields)).await?;
    respond_with_json(|| Ok(tokenization)).await
}

pub async fn detokenize_ids(state: SharedState, mut fields: RequestFields) -> Result<Response, ApiError> {
    let decode_ids = move || {
        let tokenizer = state.get_language_model()?.engine.tokenizer();
        let token_ids: Vec<u32> = fields.take_required("tokens")?;
        fields.finish()?;
        Ok(String::from_utf8_lossy(&decode_tokens(tokenizer, &token_ids, "tokens")?.concat()).into_owned())
    };
    let text = run_blocking(decode_ids).await?;
    respond_with_json(move || Ok(json!({ "prompt": text, "content": text }))).await
}

fn build_tokenization(model: &ServedLanguageModel, mut fields: RequestFields) -> Result<Tokenization, ApiError> {
    let tokenizer = model.engine.tokenizer();
    let token_ids = if fields.get("messages").is_some() {
        let request = take_conversation(&mut fields)?.request;
        prepare_chat(model, &request, GenerateOptions::default())?.prompt.token_ids().to_vec()
    } else {
        encode_text(tokenizer, &mut fields)?
    };
    let includes_strings = fields.take_optional("return_token_strs")?.unwrap_or(false);
    let includes_pieces = fields.take_optional("with_pieces")?.unwrap_or(false);
    fields.finish()?;

    let mut token_strs = None;
    if includes_strings {
        let token_bytes = decode_tokens(tokenizer, &token_ids, "return_token_strs")?;
        token_strs = Some(token_bytes.iter().map(|bytes| format_token_text(bytes)).collect());
    }
    let count = token_ids.len();
    let tokens = if includes_pieces {
        let pieces = decode_tokens(tokenizer, &token_ids, "with_pieces")?.into_iter().map(Piece::from);
        Tokens::Pieces(token_ids.into_iter().zip(pieces).map(|(id, piece)| TokenPiece { id, piece }).collect())
    } else {
        Tokens::Ids(token_ids)
    };
    Ok(Tokenization { count, max_model_len: model.engine.max_context_length(), tokens, token_strs })
}

/// Encodes vLLM's `prompt` or llama.cpp's `content`. By default, only the former gets a BOS token.
fn encode_text(tokenizer: &Tokenizer, fields: &mut RequestFields) -> Result<Vec<u32>, ApiError> {
    let is_prompt = fields.get("content").is_none();
    fields.rename("content", "prompt")?;
    fields.rename("add_special", "add_special_tokens")?;
    let text: String = fields.take_required("prompt")?;
    let adds_special_tokens = fields.take_optional("add_special_tokens")?.unwrap_or(is_prompt);
    let parses_special_tokens = fields.take_optional("parse_special")?.unwrap_or(true);

    Ok(match (parses_special_tokens, adds_special_tokens) {
        (true, true) => tokenizer.encode(&text)?,
        (true, false) => tokenizer.encode_rendered(&text)?,
        (false, _) => tokenizer.encode_as_plain_text(&text, adds_special_tokens)?,
    })
}

/// Returns the bytes that each token adds to the text, including special tokens. An error names `field_name`.
fn decode_tokens(tokenizer: &Tokenizer, token_ids: &[u32], field_name: &str) -> Result<Vec<Vec<u8>>, ApiError> {
    if token_ids.len() > MAX_DECODED_TOKEN_COUNT {
        let message = format!("at most {MAX_DECODED_TOKEN_COUNT} tokens can be decoded, not {}", token_ids.len());
        return Err(ApiError::from_invalid_field(field_name, message));
    }

    let mut locator = TokenLocator::default();
    let decode_token = |&id: &u32| {
        let (_, bytes) = locator.push_token(tokenizer, id, true)?;
        if bytes.is_empty() && tokenizer.get_token_bytes(id)?.is_empty() {
            return Err(ApiError::from_invalid_field(field_name, format!("{id} is not a token ID of this model")));
        }
        Ok(bytes)
    };
    token_ids.iter().map(decode_token).collect()
}

impl From<Vec<u8>> for Piece {
    fn from(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes).map_or_else(|error| Self::Bytes(error.into_bytes()), Self::Text)
    }
}
