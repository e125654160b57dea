//! Parses sampling parameters and stopping criteria, under every server's names for them.

use lowbit_text::{GenerateOptions, GenerateOverrides};
use serde_aux::serde_introspection::serde_introspect;
use serde_json::{Map, Value, json};

use super::RequestFields;
use crate::error::ApiError;
use crate::models::ServedLanguageModel;

const MAX_TOKENS_NAMES: [&str; 6] =
    ["max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict"];

/// Removes the generation options from `fields`, and applies them to the defaults of `model`.
pub fn take_generate_options(
    fields: &mut RequestFields,
    model: &ServedLanguageModel,
) -> Result<GenerateOptions, ApiError> {
    fields.rename("repeat_penalty", "repetition_penalty")?;
    fields.rename("stop_sequences", "stop")?;
    let max_tokens = take_max_tokens(fields, model.engine.max_context_length())?;

    let mut overrides = Map::new();
    // A schema is not a sampling parameter: a chat combines it with its tools and its reasoning.
    for &name in serde_introspect::<GenerateOverrides>().iter().filter(|&&name| name != "schema") {
        if let Some(value) = fields.take_optional(name)?.filter(|value| !is_unset(name, value)) {
            overrides.insert(name.into(), value);
        }
    }
    let overrides = GenerateOverrides { max_tokens, ..GenerateOverrides::from_json(overrides)? };
    Ok(overrides.apply_to_defaults(&model.default_sampling))
}

/// Returns `top_logprobs` if `logprobs` is true, and otherwise `None`.
pub fn take_top_logprob_count(fields: &mut RequestFields) -> Result<Option<usize>, ApiError> {
    let is_enabled = fields.take_optional("logprobs")?.unwrap_or(false);
    let top_logprob_count = fields.take_optional("top_logprobs")?.unwrap_or(0);

    if top_logprob_count > 0 && !is_enabled {
        return Err(ApiError::from_invalid_field("top_logprobs", "this field requires logprobs to be true"));
    }
    Ok(is_enabled.then_some(top_logprob_count))
}

/// Returns the smallest of the request's limits on its output.
fn take_max_tokens(fields: &mut RequestFields, max_context_length: usize) -> Result<Option<usize>, ApiError> {
    let mut limits = Vec::new();
    for name in MAX_TOKENS_NAMES {
        limits.extend(match fields.take_optional::<i64>(name)? {
            None => None,
            // In llama.cpp and ollama, -1 means no limit, and -2 means until the context is full.
            Some(-2..=-1) => Some(max_context_length),
            Some(count) => Some(count.try_into().map_err(|_| {
                ApiError::from_invalid_field(name, format!("expected a token count, or -1 for no limit, not {count}"))
            })?),
        });
    }
    Ok(limits.into_iter().min())
}

/// Returns whether `value` is how the clients of llama.cpp, vLLM and ollama leave the option `name` unset.
fn is_unset(name: &str, value: &Value) -> bool {
    match name {
        "seed" => *value == -1,
        "logit_bias" => *value == json!([]),
        _ => false,
    }
}
