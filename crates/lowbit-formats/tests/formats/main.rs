//! Tests the weight formats and checkpoints against their specifications and against other producers' files.

mod checkpoints;
mod dialects;
mod gguf;
mod gguf_types;
mod modelopt;
mod nf3;
mod quantizers;
mod support;
mod text;
mod views;
