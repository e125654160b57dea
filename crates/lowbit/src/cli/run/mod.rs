//! `lowbit run`: generates one answer, or starts an interactive chat.

mod chat;
mod chat_input;
mod response;
mod sampling;

use std::ffi::OsString;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use clap::error::ErrorKind;
use lowbit_formats::files::read_text;
use serde_json::json;

use crate::cli::arguments::{ModelArguments, SpeculationArguments, reject_flags};
use crate::cli::device::on_device;
use crate::cli::{Report, terminal};
use crate::{
    Backend, ChatEvent, ChatRequest, Error, FinishReason, GenerateOptions, GenerateOverrides, Generation, LoadOptions,
    Message, ReasoningEffort, Result, SamplingParams, bit1,
};
use chat::run_chat;
use response::{Response, print_truncation_note, read_response};
use sampling::SamplingArguments;

#[derive(Args)]
pub struct RunCommand {
    /// The prompt; without one, each line of standard input is a turn of a chat
    #[arg(short, long, value_name = "TEXT", group = "input", allow_hyphen_values = true)]
    prompt: Option<OsString>,
    /// Read the prompt from a file; trailing whitespace is removed, except with --raw or a BIT1 model
    #[arg(short, long, group = "input")]
    file: Option<PathBuf>,
    /// The system prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
    /// How much a reasoning model reasons: none, minimal, low, medium, high, xhigh or max [default: the model's]
    #[arg(long, value_name = "LEVEL", conflicts_with = "raw")]
    reasoning_effort: Option<ReasoningEffort>,
    /// The maximum number of reasoning tokens
    #[arg(long, value_name = "N", conflicts_with = "raw")]
    reasoning_budget: Option<usize>,
    /// Continue the prompt without applying the chat template
    #[arg(long, requires = "input")]
    raw: bool,
    /// The maximum number of tokens to generate [default: until the context is full, or a BIT1 model's maximum
    /// sequence length]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Stop before this string; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Keep generating after the end-of-sequence token
    #[arg(long)]
    ignore_eos: bool,
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    speculation: SpeculationArguments,
    #[command(flatten)]
    sampling: SamplingArguments,
}

impl RunCommand {
    pub fn run(self, is_json: bool) -> Result<Report> {
        let file_text = self.file.as_deref().map(read_text).transpose()?;
        if let Some(model) = self.model.load_bit1()? {
            return self.run_bit1(&model, file_text, is_json);
        }

        let argument_text = self.prompt.clone().map(OsString::into_string).transpose();
        let argument_text = argument_text.map_err(|_| Error::Input("the prompt is not valid UTF-8".into()))?;
        let prompt = file_text.map(|text| if self.raw { text } else { text.trim_end().into() }).or(argument_text);
        if is_json && prompt.is_none() {
            clap::Error::raw(ErrorKind::MissingRequiredArgument, "--json needs a prompt (-p or -f)\n").exit();
        }
        // Invalid sampling flags are rejected before the model is loaded.
        self.build_generate_options(&SamplingParams::default()).sampling.validate()?;
        on_device!(self.model.device, |D| self.run_language_model::<D>(prompt, is_json))
    }

    fn run_language_model<D: Backend>(self, prompt: Option<String>, is_json: bool) -> Result<Report> {
        let load_options = LoadOptions { draft: self.speculation.draft.clone(), ..self.model.build_load_options()? };
        let model = self.model.load_with::<D>(&load_options)?;
        self.model.device.print_unused_gpu_note();
        if !self.raw && model.find_chat_template()?.is_none() {
            let message = "the model has no chat template; pass --raw with a prompt to continue";
            return Err(Error::file(model.path(), message));
        }

        let options = self.build_generate_options(&model.load_sampling_defaults()?);
        let mut request = ChatRequest {
            messages: Vec::from_iter(self.system.map(Message::system)),
            reasoning_effort: self.reasoning_effort,
            reasoning_budget: self.reasoning_budget,
            ..ChatRequest::default()
        };
        let Some(prompt) = prompt else {
            run_chat(&model, request, &options)?;
            return Ok(Report { text: String::new(), json: json!({}) });
        };

        let mut session = model.session();
        if self.raw {
            let mut generation = session.complete(&prompt, &options)?;
            let tokens = generation.by_ref().map(|text| Ok(vec![ChatEvent::Text(text?)]));
            return Ok(build_report(read_response(tokens, !is_json)?, &generation));
        }
        request.messages.push(Message::user(prompt));
        let mut chat = session.chat(&request, &options)?;
        let response = read_response(std::iter::from_fn(|| chat.parse_next_token()), !is_json)?;
        Ok(build_report(response, chat.generation()))
    }

    /// Prints a BIT1 model's output as raw bytes, or collects it for the JSON report.
    fn run_bit1(self, model: &bit1::Model, file_text: Option<String>, is_json: bool) -> Result<Report> {
        reject_flags(
            "BIT1",
            &[
                ("--system", self.system.is_some()),
                ("--reasoning-effort", self.reasoning_effort.is_some()),
                ("--reasoning-budget", self.reasoning_budget.is_some()),
                ("--draft", self.speculation.draft.is_some()),
            ],
        )?;
        let options = self.build_generate_options(&SamplingParams::default());
        let Some(prompt) = file_text.map(OsString::from).or(self.prompt) else {
            return Err(Error::Input("a BIT1 model continues a prompt, and cannot chat; pass -p or -f".into()));
        };

        let mut generation = model.generate(prompt.as_encoded_bytes(), &options)?;
        let mut bytes = Vec::new();
        for chunk in generation.by_ref() {
            if is_json {
                bytes.extend(chunk?);
            } else if !terminal::write_stdout(chunk?)? {
                break;
            }
        }
        let json = json!({
            "text": String::from_utf8_lossy(&bytes),
            "base64": BASE64_STANDARD.encode(&bytes),
            "finish_reason": format_finish_reason(generation.finish_reason()),
            "prompt_tokens": prompt.as_encoded_bytes().len(),
            "generated_tokens": bytes.len(),
        });
        Ok(Report { text: "\n".into(), json })
    }

    fn build_generate_options(&self, defaults: &SamplingParams) -> GenerateOptions {
        let overrides = GenerateOverrides {
            max_tokens: self.max_tokens,
            ignore_eos: self.ignore_eos,
            ..self.sampling.to_overrides()
        };
        GenerateOptions {
            stop: self.stop.clone(),
            no_speculation: self.speculation.no_speculation,
            ..overrides.apply_to_defaults(defaults)
        }
    }
}

fn build_report(response: Response, generation: &Generation<impl Backend>) -> Report {
    print_truncation_note(generation.finish_reason());
    let decode_token_count = generation.generated_token_count().saturating_sub(1);
    let json = json!({
        "text": response.message.content,
        "reasoning": response.message.reasoning,
        "finish_reason": format_finish_reason(generation.finish_reason()),
        "prompt_tokens": generation.prompt_token_count(),
        "generated_tokens": generation.generated_token_count(),
        "guessed_tokens": generation.usage().draft_token_count,
        "accepted_tokens": generation.usage().accepted_token_count,
        "generate_tps": decode_token_count as f64 / response.decode_start.elapsed().as_secs_f64(),
    });
    Report { text: String::new(), json }
}

/// A generation has no finish reason if its reader closed standard output first.
fn format_finish_reason(reason: Option<FinishReason>) -> &'static str {
    reason.unwrap_or(FinishReason::MaxTokens).as_openai_str()
}
