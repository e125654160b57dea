//! Learns a model's format, and what its template can render, from the template's output for probe conversations.

mod arguments;
mod blocks;
mod calls;
mod prober;
mod text;
mod tools;

use lowbit_formats::Result;

use super::jinja::JinjaTemplate;
use super::message::Message;
use super::message_style::MessageStyle;
use crate::format::ChatFormat;
use crate::tokenizer::Tokenizer;
use blocks::{detect_blocks, detect_reasoning_style, expects_inline_reasoning};
use prober::{CONTENT_TEXT, Prober, SYSTEM_TEXT, USER_TEXT, create_tools};
use tools::{ToolSupport, detect_tools};

/// The result of probing one template.
#[derive(Debug, Default)]
pub struct TemplateProfile {
    pub format: ChatFormat,
    pub style: MessageStyle,
    /// Whether earlier reasoning goes into a message's content.
    pub inlines_reasoning: bool,
    pub roles: RoleSupport,
    pub tools: ToolSupport,
}

/// The sequences of roles that a template renders.
#[derive(Clone, Copy, Debug)]
pub struct RoleSupport {
    /// Whether a system message may be the first message.
    pub renders_system: bool,
    /// Whether a system message may follow another message.
    pub renders_later_system: bool,
    /// Whether a user's message may follow another.
    pub accepts_repeated_roles: bool,
}

impl Default for RoleSupport {
    fn default() -> Self {
        Self { renders_system: true, renders_later_system: true, accepts_repeated_roles: true }
    }
}

impl TemplateProfile {
    pub fn detect(template: &JinjaTemplate, tokenizer: &Tokenizer) -> Result<Self> {
        let mut prober = Prober::new(template).with_variable("tools", create_tools());
        if prober.render_generation_prompt().is_none() {
            // Nothing can be learned, so the template receives the messages unchanged and reports its own errors.
            return Ok(Self::default());
        }

        let token_names = String::from_iter(tokenizer.get_added_tokens().map(|token| token.text + "\n"));
        let mentions = token_names + template.source();
        let get_token_name = |&id| Ok(String::from_utf8_lossy(&tokenizer.get_token_bytes(id)?).into_owned());
        let mut eos_tokens = tokenizer.eos_token_ids().iter().map(get_token_name).collect::<Result<Vec<_>>>()?;
        eos_tokens.retain(|name| !name.trim().is_empty());

        prober.style = detect_reasoning_style(&prober);
        let format = detect_blocks(&prober, &mentions);
        let mut profile = Self {
            inlines_reasoning: expects_inline_reasoning(&prober, &format),
            format,
            style: prober.style,
            roles: detect_roles(&Prober::new(template).with_style(prober.style)),
            tools: ToolSupport::default(),
        };
        if let Some(detected) = detect_tools(&prober, &profile.format, &mentions, &eos_tokens) {
            profile.format.tool_calls = detected.format;
            profile.style = detected.style;
            profile.tools = detected.support;
        }
        Ok(profile)
    }
}

/// Returns whether `template` renders a prompt if its variable `name` is `value`, with thinking on or off.
pub fn accepts_variable(template: &JinjaTemplate, name: &str, value: &str, is_thinking: bool) -> bool {
    let prober = Prober::new(template).with_variable("enable_thinking", is_thinking);
    prober.with_variable(name, value).render_generation_prompt().is_some()
}

fn detect_roles(prober: &Prober) -> RoleSupport {
    let system = Message::system(SYSTEM_TEXT);
    let user = Message::user(USER_TEXT);
    let later_system =
        [Message::system("Be brief."), user.clone(), Message::assistant(CONTENT_TEXT), system.clone(), user.clone()];
    RoleSupport {
        renders_system: prober.is_in_prompt(&[system, user.clone()], SYSTEM_TEXT),
        renders_later_system: prober
            .render(&later_system, true)
            .is_some_and(|prompt| prompt.contains("Be brief.") && prompt.contains(SYSTEM_TEXT)),
        accepts_repeated_roles: prober.render(&[user.clone(), user], true).is_some(),
    }
}
