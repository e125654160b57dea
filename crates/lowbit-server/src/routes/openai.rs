//! The request fields and the response envelope that OpenAI's chat and text completions share.

use lowbit_llm::Usage;
use lowbit_text::GenerateOptions;
use serde::Serialize;
use serde_json::{Value, json};

use crate::chat::generate_id;
use crate::error::ApiError;
use crate::generation::StreamWriter;
use crate::models::ServedLanguageModel;
use crate::protocol::Protocol;
use crate::request::{RequestFields, take_generate_options};
use crate::state::get_unix_timestamp;

const END_OF_STREAM: &str = "[DONE]";

pub struct OpenAiOptions {
    pub options: GenerateOptions,
    pub choices_per_prompt: usize,
    pub is_streaming: bool,
    /// Whether a stream ends with a chunk that reports token usage.
    pub includes_usage_chunk: bool,
}

impl OpenAiOptions {
    /// Parses all of the remaining `fields`.
    pub fn from_fields(mut fields: RequestFields, model: &ServedLanguageModel) -> Result<Self, ApiError> {
        fields.rename("n_cmpl", "n")?;
        let choices_per_prompt = fields.take_optional("n")?.unwrap_or(1);
        let is_streaming = fields.take_optional("stream")?.unwrap_or(false);

        let mut stream_options = fields.take_object("stream_options")?;
        let includes_usage_chunk = stream_options.take_optional("include_usage")?.unwrap_or(false);
        stream_options.finish()?;

        let options = take_generate_options(&mut fields, model)?;
        fields.finish()?;
        Ok(Self { options, choices_per_prompt, is_streaming, includes_usage_chunk })
    }
}

/// The fields that are the same in every chunk of a response.
#[derive(Clone, Serialize)]
pub struct OpenAiEnvelope {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
}

/// A response, or a chunk of a stream.
#[derive(Serialize)]
pub struct OpenAiBody<C> {
    #[serde(flatten)]
    envelope: OpenAiEnvelope,
    choices: Vec<C>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

impl OpenAiEnvelope {
    pub fn new(id_prefix: &str, object: &'static str, model: &ServedLanguageModel) -> Self {
        let id = generate_id(id_prefix);
        Self { id, object, created: get_unix_timestamp(), model: model.name.clone() }
    }

    pub fn build_body<C>(&self, choices: Vec<C>, usage: Option<Value>) -> OpenAiBody<C> {
        OpenAiBody { envelope: self.clone(), choices, usage }
    }

    /// Ends a stream, after a chunk with `usage` if it is set.
    pub fn write_last_chunks(&self, usage: Option<Value>, writer: &mut StreamWriter) -> Result<(), ApiError> {
        if usage.is_some() {
            writer.write_json(&self.build_body(Vec::<Value>::new(), usage))?;
        }
        writer.write_text(END_OF_STREAM);
        Ok(())
    }
}

/// Ends a stream with `error`.
pub fn write_stream_error(error: &ApiError, writer: &mut StreamWriter) -> Result<(), ApiError> {
    writer.write_json(&error.format_body(Protocol::OpenAi))?;
    writer.write_text(END_OF_STREAM);
    Ok(())
}

pub fn format_usage(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_token_count,
        "completion_tokens": usage.generated_token_count,
        "total_tokens": usage.prompt_token_count + usage.generated_token_count,
        "prompt_tokens_details": { "cached_tokens": usage.cached_token_count },
    })
}
