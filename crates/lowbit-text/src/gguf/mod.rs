//! Converts between GGUF's `tokenizer.*` metadata and Hugging Face's `tokenizer.json`, in both directions.

mod bitnet;
mod byte_level;
mod merges;
mod pre_tokenizers;
pub(crate) mod read;
mod sentencepiece;
mod tokenizer_json;
mod vocabulary;
mod write;

pub(crate) use pre_tokenizers::find_pattern_name;
pub(crate) use tokenizer_json::MetadataEntries;
pub(crate) use vocabulary::token_type;
