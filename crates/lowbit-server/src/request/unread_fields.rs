//! The policy for a field that its route does not read: it is an error if it would change the response on another
//! server, and is otherwise ignored.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use serde_json::Value;

use crate::error::ApiError;

/// The number and length of the names that are logged, which clients choose, are bounded.
const MAX_LOGGED_NAME_COUNT: usize = 256;
const MAX_LOGGED_NAME_BYTES: usize = 64;

/// Labels, and hints about caching, scheduling and hardware. Clients send them routinely, so they are not logged.
const HINTS: &[&str] = &[
    // Each route has exactly one model.
    "model",
    // OpenAI
    "client_metadata",
    "include_obfuscation",
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
    "verbosity",
    // Anthropic
    "cache_control",
    "inference_geo",
    // vLLM and llama.cpp
    "cache_prompt",
    "cache_salt",
    "id_slot",
    "priority",
    "request_id",
    // ollama
    "keep_alive",
    "main_gpu",
    "num_batch",
    "num_gpu",
    "num_thread",
    "use_mmap",
    // These permit a server to shorten a long prompt. Here, a prompt either fits whole or is an error.
    "context_management",
    "n_keep",
    "num_ctx",
    "num_keep",
    "shift",
    "truncate",
    "truncation",
];

/// The settings that would change the response, each with the JSON of the values at which it has no effect. A route
/// that implements one removes it first. A parameter of a disabled setting, such as `mirostat_tau`, is not listed.
const UNSUPPORTED_SETTINGS: &[(&str, &[&str])] = &[
    // OpenAI
    ("audio", &[]),
    ("background", &["false"]),
    ("best_of", &["1"]),
    ("conversation", &[]),
    ("echo", &["false"]),
    ("function_call", &[r#""none""#]),
    ("functions", &["[]"]),
    ("logprobs", &["false"]),
    ("modalities", &[r#"["text"]"#]),
    ("moderation", &[]),
    ("n", &["1"]),
    ("previous_response_id", &[]),
    ("response_format", &[]),
    ("suffix", &[r#""""#]),
    ("top_logprobs", &["0"]),
    ("web_search_options", &[]),
    // vLLM
    ("add_special_tokens", &["true"]),
    ("chat_template", &[]),
    ("documents", &["[]"]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    ("guided_regex", &[]),
    ("include_stop_str_in_output", &["false"]),
    ("logits_processors", &["[]"]),
    ("logprob_token_ids", &["[]"]),
    ("previous_input_messages", &["[]"]),
    ("prompt_embeds", &[]),
    ("prompt_logprobs", &[]),
    ("repetition_detection", &[]),
    ("return_prompt_text", &["false"]),
    ("return_token_ids", &["false"]),
    ("return_token_offsets", &["false"]),
    ("return_tokens_as_token_ids", &["false"]),
    ("skip_special_tokens", &["true"]),
    ("structured_outputs", &["{}"]),
    ("truncate_prompt_tokens", &[]),
    ("use_beam_search", &["false"]),
    ("vllm_xargs", &["{}"]),
    ("watermarking", &["false"]),
    // llama.cpp
    ("adaptive_target", &["-1"]),
    ("dry_multiplier", &["0"]),
    ("dynatemp_range", &["0"]),
    ("grammar", &[r#""""#]),
    ("lora", &["[]"]),
    ("min_keep", &["0", "1"]),
    ("mirostat", &["0"]),
    ("n_cmpl", &["1"]),
    ("n_indent", &["0"]),
    ("n_probs", &["0"]),
    ("post_sampling_probs", &["false"]),
    ("reasoning_budget_message", &[r#""""#]),
    ("reasoning_format", &[r#""auto""#, r#""deepseek""#]),
    ("response_fields", &["[]"]),
    ("return_tokens", &["false"]),
    ("samplers", &[]),
    ("t_max_predict_ms", &["0", "-1"]),
    ("tfs_z", &["1"]),
    ("top_n_sigma", &["-1", "0"]),
    ("xtc_probability", &["0"]),
    // ollama
    ("images", &["[]"]),
    ("template", &[r#""""#]),
    // lowbit
    ("schema", &[]),
];

/// The names that this process has logged, each with its kind.
static LOGGED_NAMES: Mutex<BTreeSet<(&str, String)>> = Mutex::new(BTreeSet::new());

/// Applies the policy to the field `name`.
pub fn check_unread_field(name: &str, value: &Value) -> Result<(), ApiError> {
    let Some((_, neutral_values)) = UNSUPPORTED_SETTINGS.iter().find(|(setting, _)| *setting == name) else {
        if !HINTS.contains(&name) {
            log_ignored_once("field", name);
        }
        return Ok(());
    };

    if neutral_values.iter().any(|json| is_equal_to_json(value, json)) {
        return Ok(());
    }
    Err(match neutral_values {
        [] => ApiError::from_invalid_field(name, "this field is not supported on this route"),
        _ => ApiError::from_invalid_field(name, format!("only {} is supported", neutral_values.join(" or "))),
    })
}

/// Logs that the server ignores `name`, unless it has done so before. `kind` says what `name` is the name of.
pub fn log_ignored_once(kind: &'static str, name: &str) {
    // Any other text could be part of a prompt, or could forge a line of the log.
    let is_identifier = name.len() <= MAX_LOGGED_NAME_BYTES
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    let name = if is_identifier { name } else { "(not an identifier)" };

    let mut logged_names = LOGGED_NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let is_new = logged_names.len() < MAX_LOGGED_NAME_COUNT && logged_names.insert((kind, name.into()));
    drop(logged_names);
    if is_new {
        tracing::warn!(name, "ignoring an unknown {kind} in a request");
    }
}

/// Returns whether `value` equals the value that `json` spells. An integer equals the same number as a float.
fn is_equal_to_json(value: &Value, json: &str) -> bool {
    let expected: Value = serde_json::from_str(json).expect("UNSUPPORTED_SETTINGS holds valid JSON");
    *value == expected || value.as_f64().is_some_and(|number| expected.as_f64() == Some(number))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn unsupported_settings_accept_only_their_neutral_values() {
        for (name, neutral_values) in UNSUPPORTED_SETTINGS {
            for json in *neutral_values {
                assert!(check_unread_field(name, &serde_json::from_str(json).unwrap()).is_ok(), "{name}: {json}");
            }
            assert!(check_unread_field(name, &json!(0.5)).is_err(), "{name}");
        }
        assert!(check_unread_field("mirostat", &json!(0.0)).is_ok());
    }
}
