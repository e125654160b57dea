//! How much a model reasons before it answers.

use std::str::FromStr;

use serde::Deserialize;
use serde::de::IntoDeserializer;
use serde_json::{Map, Value};

use super::jinja::JinjaTemplate;
use super::probe::accepts_variable;

/// The boolean variables with which templates turn thinking on and off.
const THINKING_VARIABLES: [&str; 2] = ["enable_thinking", "thinking"];
const LEVEL_VARIABLE: &str = "reasoning_effort";
const STANDARD_LEVELS: [&str; 3] = ["low", "medium", "high"];
const MINIMAL_TOKEN_BUDGET: usize = 256;
const LOW_TOKEN_BUDGET: usize = 1024;

/// A level of reasoning, as in OpenAI's `reasoning_effort`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReasoningEffort {
    /// No reasoning.
    None,
    /// The least reasoning.
    Minimal,
    /// Less reasoning than `Medium`.
    Low,
    /// The usual amount of reasoning.
    Medium,
    /// More reasoning than `Medium`.
    High,
    /// More reasoning than `High`.
    XHigh,
    /// The most reasoning.
    Max,
}

impl FromStr for ReasoningEffort {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(name.into_deserializer())
    }
}

impl ReasoningEffort {
    /// Sets the variables through which `template` controls reasoning, except those that `variables` already has.
    pub(super) fn add_variables(self, template: &JinjaTemplate, variables: &mut Map<String, Value>) {
        let is_thinking = self != Self::None;
        for name in THINKING_VARIABLES {
            variables.entry(name).or_insert(is_thinking.into());
        }

        // gpt-oss's template prints any level, so a level that a template does not quote must be a standard one.
        let is_quoted =
            |level: &str| ['"', '\''].iter().any(|quote| template.source().contains(&format!("{quote}{level}{quote}")));
        let is_supported = |level: &&str| {
            (STANDARD_LEVELS.contains(level) || is_quoted(level))
                && accepts_variable(template, LEVEL_VARIABLE, level, is_thinking)
        };
        if let Some(level) = self.list_level_names().iter().copied().find(is_supported) {
            variables.entry(LEVEL_VARIABLE).or_insert(level.into());
        }
    }

    /// Returns the number of reasoning tokens that this level allows, if `template` cannot express it by itself.
    pub(super) fn get_default_budget(self, template: &JinjaTemplate) -> Option<usize> {
        match self {
            Self::None => Some(0),
            _ if template.source().contains(LEVEL_VARIABLE) => None,
            Self::Minimal => Some(MINIMAL_TOKEN_BUDGET),
            Self::Low => Some(LOW_TOKEN_BUDGET),
            Self::Medium | Self::High | Self::XHigh | Self::Max => None,
        }
    }

    /// Returns the names that templates have for this level, followed by those of the nearest levels.
    fn list_level_names(self) -> &'static [&'static str] {
        match self {
            Self::None => &["none", "off", "no_think", "minimal", "low"],
            Self::Minimal => &["minimal", "low"],
            Self::Low => &["low", "medium"],
            Self::Medium => &["medium", "high"],
            Self::High => &["high"],
            Self::XHigh => &["xhigh", "max", "high"],
            Self::Max => &["max", "xhigh", "high"],
        }
    }
}
