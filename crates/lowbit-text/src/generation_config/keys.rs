//! The keys of `generation_config.json`, and the sampling keys of GGUF.

use crate::key_table::{KeyTable, UnsupportedKey};

/// The keys of transformers' `GenerationConfig`, and the two penalties that vLLM reads from the same file.
pub const GENERATION_KEYS: KeyTable = KeyTable {
    applied: &[
        // Sampling defaults.
        "do_sample",
        "temperature",
        "top_h",
        "top_k",
        "top_p",
        "min_p",
        "typical_p",
        "epsilon_cutoff",
        "eta_cutoff",
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
        // Logits processors.
        "sequence_bias",
        "encoder_repetition_penalty",
        "no_repeat_ngram_size",
        "encoder_no_repeat_ngram_size",
        "bad_words_ids",
        "forced_bos_token_id",
        "forced_eos_token_id",
        "exponential_decay_length_penalty",
        "suppress_tokens",
        "begin_suppress_tokens",
        // Lengths and stopping criteria.
        "min_length",
        "min_new_tokens",
        "max_length",
        "max_new_tokens",
        "stop_strings",
        "eos_token_id",
    ],
    unsupported: &[
        UnsupportedKey::new("num_beams", "1", "beam search"),
        UnsupportedKey::new("constraints", "null", "constrained beam search"),
        UnsupportedKey::new("force_words_ids", "null", "constrained beam search"),
        UnsupportedKey::new("penalty_alpha", "0.0", "contrastive search"),
        UnsupportedKey::new("dola_layers", "null", "DoLa decoding"),
        UnsupportedKey::new("guidance_scale", "1.0", "classifier-free guidance"),
        UnsupportedKey::new("watermarking_config", "null", "watermarking"),
        UnsupportedKey::new("token_healing", "false", "token healing"),
        UnsupportedKey::new("max_time", "null", "a time limit"),
        UnsupportedKey::new("force_bos_token_to_be_generated", "false", "this legacy form of forced_bos_token_id"),
    ],
    inert: &[
        // Only beam search reads these.
        "early_stopping",
        "length_penalty",
        "num_beam_groups",
        "diversity_penalty",
        "low_memory",
        // These select what `generate` returns, which a request decides.
        "num_return_sequences",
        "output_attentions",
        "output_hidden_states",
        "output_scores",
        "output_logits",
        "return_dict_in_generate",
        // A constant offset does not change probabilities, and non-finite logits are an error.
        "renormalize_logits",
        "remove_invalid_values",
        // These tokens are used only for padding, or without a prompt.
        "pad_token_id",
        "bos_token_id",
        "decoder_start_token_id",
        // Speculative decoding never changes lowbit's output.
        "use_mtp",
        "is_assistant",
        "num_assistant_tokens",
        "num_assistant_tokens_schedule",
        "assistant_confidence_threshold",
        "assistant_early_exit",
        "assistant_lookbehind",
        "assistant_ensemble_weight",
        "target_lookbehind",
        "prompt_lookup_num_tokens",
        "max_matching_ngram_size",
        "speculation_type",
        // These configure transformers' own runtime.
        "use_cache",
        "cache_implementation",
        "cache_config",
        "max_cache_len",
        "compile_config",
        "disable_compile",
        "continuous_batching_config",
        "prefill_chunk_size",
        // Provenance.
        "_commit_hash",
        "_from_model_config",
        "transformers_version",
    ],
};

/// The keys under `general.sampling.` that llama.cpp reads.
pub const GGUF_SAMPLING_KEYS: KeyTable = KeyTable {
    applied: &["temp", "top_k", "top_p", "min_p", "penalty_repeat", "penalty_last_n"],
    unsupported: &[
        UnsupportedKey::new("sequence", "null", "a custom order of samplers"),
        UnsupportedKey::new("xtc_probability", "0.0", "XTC sampling"),
        UnsupportedKey::new("mirostat", "0", "Mirostat sampling"),
    ],
    // Only XTC and Mirostat read these.
    inert: &["xtc_threshold", "mirostat_tau", "mirostat_eta"],
};
