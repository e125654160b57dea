//! Tests of lowbit-text's public API. `scripts/make_text_fixtures.py` generates the reference outputs.

mod byte_model;
mod call_formats;
mod chat;
mod detokenizer;
mod generation_settings;
mod gguf;
mod grammar;
mod history;
mod parser;
mod reasoning;
mod round_trip;
mod support;
mod template_directory;
mod templates;
mod tokenizer;
mod tokenizer_settings;
mod vocabularies;
