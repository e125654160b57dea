//! Tests of model families, sequence state and speculative decoding on the tiny checkpoints in `tests/fixtures`.

mod attention_settings;
mod expert_settings;
mod families;
mod hybrid_settings;
mod mtp;
mod prefix_reuse;
mod prompt_logprobs;
mod recurrent_reuse;
mod recurrent_state;
mod residual_blocks;
mod sliding_window;
mod speculation;
mod support;
