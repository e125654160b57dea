//! An HTTP server with the APIs of OpenAI, Anthropic and ollama. One thread handles all connections, and the models
//! run on their own threads.
//!
//! The server logs through `tracing`. It never logs prompts, outputs, request bodies or API keys.

#![forbid(unsafe_code)]

mod access;
mod blocking;
mod chat;
mod client;
mod config;
mod connections;
mod embedding;
mod error;
mod generation;
mod json_body;
mod logprobs;
mod metrics;
mod models;
mod protocol;
mod request;
mod router;
mod routes;
mod server;
mod signal;
mod state;

pub use config::ServerConfig;
pub use models::{ServedEncoder, ServedLanguageModel, ServedModels, ServedSearch};
pub use server::Server;
pub use signal::wait_for_shutdown_signal;
