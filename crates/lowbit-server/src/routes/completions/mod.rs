//! The handler for `/v1/completions`.

mod choice;
mod prompt;

use std::sync::Arc;

use axum::response::Response;
use lowbit_formats::Result;
use lowbit_llm::{GeneratedToken, Logprobs, Usage};
use lowbit_text::{FinishReason, OneOrMany, Prompt};

use super::openai::{OpenAiBody, OpenAiEnvelope, OpenAiOptions, format_usage, write_stream_error};
use crate::blocking::run_blocking;
use crate::client::Client;
use crate::error::ApiError;
use crate::generation::{
    CompletedGeneration, GenerationRequest, MAX_CHOICE_COUNT, PendingGeneration, StreamEncoder, StreamFormat,
    StreamWriter,
};
use crate::request::{RequestFields, build_completion_grammar, take_response_schema};
use crate::state::{ServerState, SharedState};
use choice::{Choice, ChoiceBuilder, OutputSettings};
use prompt::{EncodedPrompt, PromptInput};

/// OpenAI's default for this route. Chat completions have no default limit.
const DEFAULT_MAX_TOKENS: usize = 16;

struct CompletionEncoder {
    envelope: OpenAiEnvelope,
    builders: Vec<ChoiceBuilder>,
    is_streaming: bool,
    includes_usage_chunk: bool,
}

pub async fn create_completion(
    state: SharedState,
    client: Client,
    fields: RequestFields,
) -> Result<Response, ApiError> {
    let (generation, encoder) = run_blocking(move || submit_request(&state, &client, fields)).await?;
    if encoder.is_streaming {
        Ok(generation.into_stream_response(encoder))
    } else {
        generation.into_json_response(|completed| encoder.build_body(completed)).await
    }
}

fn submit_request(
    state: &ServerState,
    client: &Client,
    mut fields: RequestFields,
) -> Result<(PendingGeneration, CompletionEncoder), ApiError> {
    let model = state.get_language_model()?;
    let tokenizer = model.engine.tokenizer();

    let inputs = Vec::from(fields.take_required::<OneOrMany<PromptInput>>("prompt")?);
    if inputs.len() > MAX_CHOICE_COUNT {
        let message = format!("expected at most {MAX_CHOICE_COUNT} prompts, not {}", inputs.len());
        return Err(ApiError::from_invalid_field("prompt", message));
    }
    let response_schema = take_response_schema(&mut fields)?;
    let adds_special_tokens = fields.take_optional("add_special_tokens")?.unwrap_or(true);
    let cache_scope = client.take_cache_scope(&mut fields)?;
    let settings = OutputSettings {
        echoes_prompt: fields.take_optional("echo")?.unwrap_or(false),
        top_logprob_count: fields.take_optional("logprobs")?,
        top_prompt_logprob_count: fields.take_optional("prompt_logprobs")?,
    };

    let OpenAiOptions { mut options, choices_per_prompt, is_streaming, includes_usage_chunk } =
        OpenAiOptions::from_fields(fields, model)?;
    options.grammar = response_schema.map(build_completion_grammar);
    options.logprobs = settings.top_logprob_count;
    options.max_tokens.get_or_insert(DEFAULT_MAX_TOKENS);
    if is_streaming && settings.top_prompt_logprob_count.is_some() {
        let message = "this field cannot be combined with stream; use echo and logprobs";
        return Err(ApiError::from_invalid_field("prompt_logprobs", message));
    }

    let encode_prompt = |input| EncodedPrompt::new(input, tokenizer, adds_special_tokens);
    let prompts = inputs.into_iter().map(encode_prompt).collect::<Result<Vec<_>>>()?;
    let request = GenerationRequest {
        prompts: prompts.iter().map(|prompt| Prompt::Text(prompt.token_ids.clone())).collect(),
        options,
        choices_per_prompt,
        cache_scope,
        prompt_logprobs: settings.count_top_prompt_logprobs(),
    };
    let generation = state.submit_generation(client, request)?;

    // The prompts are decoded only now that the engine has validated their lengths and token IDs.
    let mut builders = Vec::new();
    for prompt in prompts {
        let decoded_prompt = Arc::new(prompt.decode(tokenizer, settings)?);
        for _ in 0..choices_per_prompt {
            builders.push(ChoiceBuilder::new(builders.len(), tokenizer, settings, decoded_prompt.clone()));
        }
    }
    let envelope = OpenAiEnvelope::new("cmpl-", "text_completion", model);
    Ok((generation, CompletionEncoder { envelope, builders, is_streaming, includes_usage_chunk }))
}

impl CompletionEncoder {
    fn build_body(self, completed: CompletedGeneration) -> Result<OpenAiBody<Choice>, ApiError> {
        let choices = self.builders.into_iter().zip(completed.choices);
        let choices = choices.map(|(builder, choice)| builder.build_choice(choice)).collect::<Result<_>>()?;
        Ok(self.envelope.build_body(choices, Some(format_usage(completed.usage))))
    }

    fn write_chunk(&mut self, choice_index: usize, writer: &mut StreamWriter) -> Result<(), ApiError> {
        writer.write_json(&self.envelope.build_body(vec![self.builders[choice_index].take_pending()], None))
    }
}

impl StreamEncoder for CompletionEncoder {
    const FORMAT: StreamFormat = StreamFormat::ServerSentEvents;

    fn push_prompt_logprobs(
        &mut self,
        choice_index: usize,
        logprobs: Logprobs,
        writer: &mut StreamWriter,
    ) -> Result<(), ApiError> {
        self.builders[choice_index].push_prompt_logprobs(logprobs);
        self.write_chunk(choice_index, writer)
    }

    fn push_token(
        &mut self,
        choice_index: usize,
        token: GeneratedToken,
        writer: &mut StreamWriter,
    ) -> Result<(), ApiError> {
        self.builders[choice_index].push_token(token)?;
        if self.builders[choice_index].has_pending_text() { self.write_chunk(choice_index, writer) } else { Ok(()) }
    }

    fn finish_choice(
        &mut self,
        choice_index: usize,
        reason: FinishReason,
        writer: &mut StreamWriter,
    ) -> Result<(), ApiError> {
        self.builders[choice_index].finish(reason);
        self.write_chunk(choice_index, writer)
    }

    fn finish(&mut self, usage: Usage, writer: &mut StreamWriter) -> Result<(), ApiError> {
        self.envelope.write_last_chunks(self.includes_usage_chunk.then(|| format_usage(usage)), writer)
    }

    fn fail(&mut self, error: ApiError, writer: &mut StreamWriter) -> Result<(), ApiError> {
        write_stream_error(&error, writer)
    }
}
