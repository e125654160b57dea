//! Reads a GGUF file's vocabulary and identifies its special tokens.

use std::collections::HashMap;

use lowbit_formats::Result;
use lowbit_formats::gguf::Gguf;
use serde_json::Value;

const TOKENS_KEY: &str = "tokenizer.ggml.tokens";

/// The values of `tokenizer.ggml.token_type`.
pub mod token_type {
    pub const NORMAL: i64 = 1;
    pub const UNKNOWN: i64 = 2;
    pub const CONTROL: i64 = 3;
    pub const USER_DEFINED: i64 = 4;
    pub const UNUSED: i64 = 5;
    pub const BYTE: i64 = 6;
}

/// Maps a chat template's variable name to the role in `tokenizer.ggml.{role}_token_id`.
pub const TEMPLATE_TOKEN_ROLES: [(&str, &str); 4] =
    [("bos_token", "bos"), ("eos_token", "eos"), ("unk_token", "unknown"), ("pad_token", "padding")];

/// The tokens that llama.cpp treats as end-of-generation, because many files declare only one EOS token.
pub const KNOWN_EOS_TOKENS: [&str; 20] = [
    "</s>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "<eos>",
    "<end_of_turn>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eot_id|>",
    "<|im_end|>",
    "<｜end▁of▁sentence｜>",
    "<|return|>",
    "<|call|>",
    "<turn|>",
    "<|tool_response>",
    "[e~[",
];

/// One of [`KNOWN_EOS_TOKENS`] that has another meaning in a vocabulary that also contains `marker`.
struct EosException {
    text: &'static str,
    marker: &'static str,
}

const EOS_EXCEPTIONS: [EosException; 2] = [
    // In Harmony, it ends one message of a response.
    EosException { text: "<|end|>", marker: "<|return|>" },
    // In Gemma 4, it is an HTML tag.
    EosException { text: "</s>", marker: "<|tool_response>" },
];

/// Maps each role that ends generation to the token texts to search for when the metadata has no ID for it.
const EOS_TOKEN_ROLES: [(&str, &[&str]); 6] = [
    ("eos", &[]),
    ("eot", &[]),
    ("eom", &[]),
    ("fim_pad", &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    ("fim_rep", &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    ("fim_sep", &["<|file_sep|>"]),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TokenKind {
    /// A token that BPE produces.
    Normal,
    /// A token that is matched as a whole, before pre-tokenization.
    UserDefined,
    /// A token that is matched as a whole, and omitted from decoded text.
    Control,
}

pub struct VocabularyToken<'a> {
    pub id: u32,
    pub text: &'a str,
    pub kind: TokenKind,
}

/// The token that has a role such as `bos`.
pub struct SpecialToken<'a> {
    pub id: u32,
    pub text: &'a str,
}

pub struct Vocabulary<'a> {
    /// The tokens in ID order, except those that encoding never produces: unused, empty and non-UTF-8 tokens.
    pub tokens: Vec<VocabularyToken<'a>>,
    pub eos_token_ids: Vec<u32>,
    token_to_id: HashMap<&'a str, u32>,
}

impl<'a> Vocabulary<'a> {
    pub fn read(gguf: &'a Gguf) -> Result<Self> {
        let token_texts = read_token_texts(gguf)?;
        let token_types = read_per_token_array(gguf, "tokenizer.ggml.token_type", Value::as_i64, token_type::NORMAL)?;
        let mut tokens = Vec::new();
        let mut token_to_id = HashMap::with_capacity(token_texts.len());

        for ((id, text), type_id) in (0..).zip(token_texts).zip(token_types) {
            let Some(text) = text.as_str().filter(|text| !text.is_empty()) else { continue };
            let kind = match type_id {
                token_type::NORMAL | token_type::BYTE => TokenKind::Normal,
                token_type::UNKNOWN | token_type::CONTROL => TokenKind::Control,
                token_type::USER_DEFINED => TokenKind::UserDefined,
                _ => continue,
            };
            if let Some(first_id) = token_to_id.insert(text, id) {
                return Err(
                    gguf.make_error(format!("{TOKENS_KEY} has the duplicate {text:?} at IDs {first_id} and {id}"))
                );
            }
            tokens.push(VocabularyToken { id, text, kind });
        }

        let mut vocabulary = Self { tokens, eos_token_ids: Vec::new(), token_to_id };
        vocabulary.detect_eos_tokens(gguf)?;
        Ok(vocabulary)
    }

    pub fn contains_token(&self, text: &str) -> bool {
        self.token_to_id.contains_key(text)
    }

    /// Fills `eos_token_ids` from the metadata and from well-known token texts.
    fn detect_eos_tokens(&mut self, gguf: &Gguf) -> Result<()> {
        let get_id = |text: &&str| self.token_to_id.get(text).copied();
        let is_exception = |text: &str| {
            EOS_EXCEPTIONS.iter().any(|exception| exception.text == text && self.contains_token(exception.marker))
        };
        let mut detected_ids =
            Vec::from_iter(KNOWN_EOS_TOKENS.iter().filter(|text| !is_exception(text)).filter_map(get_id));
        for (role, fallback_texts) in EOS_TOKEN_ROLES {
            match read_special_token(gguf, role)? {
                Some(token) => self.eos_token_ids.push(token.id),
                None => detected_ids.extend(fallback_texts.iter().find_map(get_id)),
            }
        }

        // Older files often do not mark these as control tokens.
        for token in self.tokens.iter_mut().filter(|token| detected_ids.contains(&token.id)) {
            token.kind = TokenKind::Control;
        }
        self.eos_token_ids.extend(detected_ids);
        Ok(())
    }
}

/// Reads the token that has `role`, such as `bos`. Some files use an out-of-range ID to mean that there is none.
pub fn read_special_token<'a>(gguf: &'a Gguf, role: &str) -> Result<Option<SpecialToken<'a>>> {
    // A SentencePiece model may omit the IDs that have their default values.
    let is_sentencepiece = gguf.get("tokenizer.ggml.model")? == Some("llama");
    let default_id = match role {
        "unknown" if is_sentencepiece => Some(0),
        "bos" if is_sentencepiece => Some(1),
        "eos" if is_sentencepiece => Some(2),
        _ => None,
    };

    let id: Option<u32> = gguf.get(&format!("tokenizer.ggml.{role}_token_id"))?.or(default_id);
    let token_texts = read_token_texts(gguf)?;
    Ok(id.and_then(|id| Some(SpecialToken { id, text: token_texts.get(id as usize)?.as_str()? })))
}

/// Reads the array under `key`, which has one number for each token. If `key` is absent, every token gets `default`.
pub fn read_per_token_array<T: Clone>(
    gguf: &Gguf,
    key: &str,
    parse_value: fn(&Value) -> Option<T>,
    default: T,
) -> Result<Vec<T>> {
    let token_count = read_token_texts(gguf)?.len();
    let Some(array) = gguf.metadata.get(key) else { return Ok(vec![default; token_count]) };

    let values = array.as_array().and_then(|values| values.get(..token_count)?.iter().map(parse_value).collect());
    values.ok_or_else(|| gguf.make_error(format!("{key} must have a number for each of the {token_count} tokens")))
}

fn read_token_texts(gguf: &Gguf) -> Result<&[Value]> {
    match gguf.metadata.get(TOKENS_KEY) {
        Some(Value::Array(texts)) if texts.iter().any(Value::is_string) => Ok(texts),
        _ => Err(gguf.make_error(format!("{TOKENS_KEY} is missing or is not an array of strings"))),
    }
}
