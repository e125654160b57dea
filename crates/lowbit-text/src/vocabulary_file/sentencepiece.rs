//! SentencePiece's `tokenizer.model`, a `ModelProto` message of `sentencepiece_model.proto`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use lowbit_formats::files::MAX_TEXT_BYTES;
use lowbit_formats::{Error, InFile, Result};
use serde_json::json;

use super::protobuf::Message;
use super::{NativeToken, NativeVocabulary};
use crate::gguf::token_type;

// The field numbers of `ModelProto`.
const PIECES: u64 = 1;
const TRAINER_SPEC: u64 = 2;
const NORMALIZER_SPEC: u64 = 3;
// The field numbers of `SentencePiece`.
const PIECE_TEXT: u64 = 1;
const PIECE_SCORE: u64 = 2;
const PIECE_TYPE: u64 = 3;
// The field numbers of `TrainerSpec`.
const MODEL_TYPE: u64 = 3;
const TREAT_WHITESPACE_AS_SUFFIX: u64 = 24;
const BYTE_FALLBACK: u64 = 35;
const SPECIAL_ID_FIELDS: [(&str, u64); 3] = [("unknown_token_id", 40), ("bos_token_id", 41), ("eos_token_id", 42)];
// The field numbers of `NormalizerSpec`.
const PRECOMPILED_CHARSMAP: u64 = 2;
const ADD_DUMMY_PREFIX: u64 = 3;
const REMOVE_EXTRA_WHITESPACES: u64 = 4;
const ESCAPE_WHITESPACES: u64 = 5;

const BPE_MODEL_TYPE: u64 = 2;

pub(super) fn read_vocabulary(path: &Path) -> Result<NativeVocabulary> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_TEXT_BYTES).read_to_end(&mut bytes)).in_file(path)?;
    let make_parse_error = || Error::file(path, "the file is not a SentencePiece model, or is truncated");
    let model = Message::parse(&bytes).ok_or_else(make_parse_error)?;
    let trainer = Message::parse(model.get_bytes(TRAINER_SPEC)).ok_or_else(make_parse_error)?;
    let normalizer = Message::parse(model.get_bytes(NORMALIZER_SPEC)).ok_or_else(make_parse_error)?;
    let tokens = model.iter_bytes(PIECES).map(parse_piece).collect::<Option<_>>().ok_or_else(make_parse_error)?;

    let requirements = [
        (trainer.get_integer(MODEL_TYPE) == Some(BPE_MODEL_TYPE), "model_type must be BPE"),
        (trainer.get_flag(BYTE_FALLBACK, false), "byte_fallback must be true"),
        (!trainer.get_flag(TREAT_WHITESPACE_AS_SUFFIX, false), "treat_whitespace_as_suffix must be false"),
        (normalizer.get_bytes(PRECOMPILED_CHARSMAP).is_empty(), "the normalization rule must be identity"),
        (!normalizer.get_flag(REMOVE_EXTRA_WHITESPACES, true), "remove_extra_whitespaces must be false"),
        (normalizer.get_flag(ESCAPE_WHITESPACES, true), "escape_whitespaces must be true"),
    ];
    if let Some((_, requirement)) = requirements.into_iter().find(|&(is_met, _)| !is_met) {
        return Err(Error::file(path, format!("{requirement}, or the model needs a tokenizer.json")));
    }

    let adds_space_prefix = normalizer.get_flag(ADD_DUMMY_PREFIX, true);
    let mut entries = vec![("model", json!("llama")), ("add_space_prefix", json!(adds_space_prefix))];
    for (key, field) in SPECIAL_ID_FIELDS {
        // An ID of -1 means that there is no such token, as an ID outside the vocabulary does in GGUF.
        entries.extend(trainer.get_integer(field).map(|id| (key, json!(id as u32))));
    }
    Ok(NativeVocabulary { tokens, entries, adds_bos_by_default: false, ignore_merges: false })
}

fn parse_piece(bytes: &[u8]) -> Option<NativeToken> {
    let piece = Message::parse(bytes)?;
    Some(NativeToken {
        text: str::from_utf8(piece.get_bytes(PIECE_TEXT)).ok()?.into(),
        score: piece.get_bytes(PIECE_SCORE).first_chunk().map_or(0.0, |bytes| f32::from_le_bytes(*bytes).into()),
        // GGUF's token types have the same values.
        type_id: piece.get_integer(PIECE_TYPE).map_or(token_type::NORMAL, u64::cast_signed),
    })
}
