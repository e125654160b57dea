//! Integration tests of the Rust API and the command line, on the tiny checkpoints in `tests/fixtures`.

mod batches;
mod bit1;
mod calibration;
mod checkpoints;
mod command;
mod dialects;
mod experts;
mod fanout;
mod fixtures;
mod generation;
mod generation_settings;
mod gguf;
mod gguf_families;
mod harmless_settings;
mod indexers;
mod kv_cache;
mod logits;
mod mtp;
mod next_turn;
mod other_engines;
mod positions;
mod real_weights;
mod saved_calibration;
mod serving;
mod support;
