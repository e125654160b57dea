//! The keys of `tokenizer_config.json` and `special_tokens_map.json`.

use crate::key_table::{KeyTable, UnsupportedKey};

/// The keys that transformers reads when it loads a `tokenizer.json`. Any other key that ends in `_token` is applied
/// as a special token.
pub const TOKENIZER_KEYS: KeyTable = KeyTable {
    applied: &[
        // Added and special tokens.
        "added_tokens_decoder",
        "additional_special_tokens",
        "extra_special_tokens",
        "model_specific_special_tokens",
        "bos_token",
        "eos_token",
        "unk_token",
        "sep_token",
        "pad_token",
        "cls_token",
        "mask_token",
        // Options that override the pipeline of `tokenizer.json`.
        "tokenizer_class",
        "add_prefix_space",
        "legacy",
        "do_lower_case",
        "strip_accents",
        "tokenize_chinese_chars",
        "fix_mistral_regex",
        // These apply only without a `tokenizer.json`, whose post-processor takes precedence.
        "add_bos_token",
        "add_eos_token",
        // Chat.
        "chat_template",
        "chat_control_tokens",
        // transformers ignores this key for BPE. With another model, generating text is an error.
        "clean_up_tokenization_spaces",
    ],
    unsupported: &[
        UnsupportedKey::new("split_special_tokens", "false", "splitting the special tokens of a chat template"),
        UnsupportedKey::new("fast_tokenizer_files", "null", "versioned tokenizer files"),
        UnsupportedKey::new("init_inputs", "[]", "positional arguments to a tokenizer class"),
        UnsupportedKey::new(
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
            "false",
            "removing spaces from decoded text",
        ),
    ],
    inert: &[
        // transformers uses the post-processor of `tokenizer.json` instead.
        "post_processor",
        // These apply only when the caller asks for padding or truncation, or for other model inputs.
        "model_max_length",
        "max_len",
        "max_length",
        "stride",
        "padding_side",
        "pad_to_multiple_of",
        "pad_token_type_id",
        "truncation_side",
        "truncation_strategy",
        "tokenizer_padding",
        "tokenizer_truncation",
        "model_input_names",
        // These are other sources of the vocabulary, over which `tokenizer.json` takes precedence.
        "tokenizer",
        "tokenizer_file",
        "tokenizer_object",
        "gguf_file",
        "vocab_file",
        "vocab",
        "merges",
        "unk_id",
        // transformers stores these without using them.
        "errors",
        "use_default_system_prompt",
        // Control tokens in messages are always escaped, and the output parser is derived from the chat template.
        "sanitize_control_tokens",
        "response_template",
        "response_schema",
        // Remote code is never run, as in transformers by default.
        "auto_map",
        // Provenance and logging.
        "name_or_path",
        "processor_class",
        "backend",
        "files_loaded",
        "verbose",
    ],
};
