//! A chat request, and its conversion to a prompt, generation options and a parser.

use std::sync::Arc;

use lowbit_formats::{Error, Result};
use serde_json::{Map, Value};

use super::conversation::Conversation;
use super::effort::ReasoningEffort;
use super::jinja::JinjaTemplate;
use super::message::Message;
use super::template::ChatTemplate;
use crate::format::{ResponseSchema, ResponseSpec, ResponseStart};
use crate::grammar::Grammar;
use crate::options::GenerateOptions;
use crate::parser::ChatParser;
use crate::prompt::Prompt;
use crate::tokenizer::Tokenizer;
use crate::tools::{ToolChoice, select_tools};

/// A conversation, and what the next response may contain.
#[derive(Clone, Debug, Default)]
pub struct ChatRequest {
    /// The whole conversation.
    pub messages: Vec<Message>,
    /// The functions that the model may call, each as `{"type": "function", "function": {"name": ...}}`.
    pub tools: Vec<Value>,
    /// Whether the model calls a tool.
    pub tool_choice: ToolChoice,
    /// Whether a response may contain several tool calls. By default it may.
    pub parallel_tool_calls: Option<bool>,
    /// The schema of the response's content.
    pub response_schema: Option<ResponseSchema>,
    /// How much the model reasons. The default is the template's.
    pub reasoning_effort: Option<ReasoningEffort>,
    /// The maximum number of reasoning tokens.
    pub reasoning_budget: Option<usize>,
    /// Whether the response continues the content of the last message, which must be the assistant's.
    pub continue_final_message: bool,
    /// Additional template variables, such as `enable_thinking`.
    pub template_variables: Map<String, Value>,
}

/// A [`ChatRequest`] that is ready to be generated.
pub struct PreparedChat {
    /// The rendered conversation.
    pub prompt: Prompt,
    /// The generation options, with any grammar that the request needs.
    pub options: GenerateOptions,
    /// The parser of the generated tokens.
    pub parser: ChatParser,
}

impl From<&[Message]> for ChatRequest {
    fn from(messages: &[Message]) -> Self {
        Self { messages: messages.into(), ..Self::default() }
    }
}

impl ChatRequest {
    /// Renders the prompt, and adds the request's constraints to `options`.
    ///
    /// A control token that occurs in a message, a tool or a variable is tokenized as plain text. A
    /// [`Grammar::Json`] in `options` constrains the content, as a strict `response_schema` does.
    pub fn prepare(
        &self,
        template: &ChatTemplate,
        tokenizer: &Tokenizer,
        mut options: GenerateOptions,
    ) -> Result<PreparedChat> {
        if self.messages.is_empty() {
            return Err(Error::Input("messages must contain at least one message".into()));
        }
        let tools = select_tools(&self.tools, &self.tool_choice, self.parallel_tool_calls.unwrap_or(true))?;
        let schema = self.take_schema(&mut options)?;
        let template = template.select(tools.is_some(), tokenizer)?;

        let conversation = Conversation {
            messages: &self.messages,
            tools: if tools.is_some() { &self.tools } else { &[] },
            variables: self.build_template_variables(&template.jinja),
            continues_final_message: self.continue_final_message,
        };
        let text = conversation.render(&template)?;
        let prompt = Prompt::Chat(template.control_tokens.encode_rendered(&text)?);

        let format = template.profile.format.adapt_to_prompt(&text);
        let start = if self.continue_final_message { ResponseStart::InContent } else { format.find_start(&text) };
        let can_reason =
            format.reasoning.is_some() && matches!(start, ResponseStart::BeforeReasoning | ResponseStart::InReasoning);
        let effort_budget = self.reasoning_effort.and_then(|effort| effort.get_default_budget(&template.jinja));
        let reasoning_budget = self.reasoning_budget.or(effort_budget).filter(|_| can_reason);

        let rewritten_token_count = conversation.count_rewritten_tokens(&template, &text)?;
        let spec = Arc::new(ResponseSpec { format, start, tools, schema, reasoning_budget, rewritten_token_count });
        let parser = ChatParser::from_options(&spec, tokenizer, &options)?;
        options.grammar = spec.is_constrained().then(|| Grammar::Response(spec.clone()));
        options.response = Some(spec);
        Ok(PreparedChat { prompt, options, parser })
    }

    /// Returns the schema of the content, which is either the request's or the grammar of `options`.
    fn take_schema(&self, options: &mut GenerateOptions) -> Result<Option<ResponseSchema>> {
        match (options.grammar.take(), &self.response_schema) {
            (None, schema) => Ok(schema.clone()),
            (Some(Grammar::Json(schema)), None) => Ok(Some(ResponseSchema { schema, is_strict: true })),
            (Some(_), _) => Err(Error::Input("a chat request accepts one JSON schema, and no other grammar".into())),
        }
    }

    fn build_template_variables(&self, template: &JinjaTemplate) -> Map<String, Value> {
        let mut variables = self.template_variables.clone();
        if let Some(effort) = self.reasoning_effort {
            effort.add_variables(template, &mut variables);
        }
        if let Some(budget) = self.reasoning_budget {
            // Seed-OSS's template tells the model its budget.
            variables.entry("thinking_budget").or_insert(budget.into());
        }
        variables
    }
}
