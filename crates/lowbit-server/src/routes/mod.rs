//! The request handlers.

pub mod anthropic;
pub mod chat;
pub mod completions;
pub mod embeddings;
pub mod fanout;
pub mod ollama;
pub mod openai;
pub mod page;
pub mod responses;
pub mod status;
pub mod tokenize;
