//! Reads keywords, and decides what happens to one that cannot be enforced.

use lowbit_formats::{Error, Result};
use serde_json::{Map, Value};

use super::CountRange;

/// The work allowed for all schemas of a request. A step takes roughly 100 ns.
const MAX_STEP_COUNT: usize = 10_000_000;
/// No context holds this many characters, items or members, so a larger maximum has no effect.
const MAX_COUNT: f64 = 16_777_216.0;

/// The keywords of one schema object.
pub type Keywords = Map<String, Value>;

/// Reads the keywords of one request's schemas, under one limit on the work.
#[derive(Default)]
pub struct KeywordReader {
    step_count: usize,
    /// Whether a keyword of the current schema that cannot be enforced is an error.
    pub is_strict: bool,
}

impl KeywordReader {
    pub fn count_steps(&mut self, step_count: usize) -> Result<()> {
        self.step_count = self.step_count.saturating_add(step_count);
        if self.step_count > MAX_STEP_COUNT {
            let message = format!("the schemas are too complex: the limit is {MAX_STEP_COUNT} compilation steps");
            return Err(Error::Input(message));
        }
        Ok(())
    }

    /// Handles a `keyword` that cannot be enforced. The caller continues without it if this returns `Ok`.
    pub fn skip_keyword(&self, keyword: &str, reason: &str) -> Result<()> {
        if self.is_strict {
            return Err(Error::Input(format!("the schema cannot be enforced: keyword {keyword} {reason}")));
        }
        tracing::debug!(keyword, reason, "skipping a keyword of a non-strict schema");
        Ok(())
    }

    /// Returns the value of `keyword`, unless it is absent or `convert` does not support it.
    pub fn read_keyword<'a, T>(
        &self,
        keywords: &'a Keywords,
        keyword: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = keywords.get(keyword) else { return Ok(None) };
        let converted = convert(value);
        if converted.is_none() {
            self.skip_keyword(keyword, &format!("has the unsupported value {:.80}", value.to_string()))?;
        }
        Ok(converted)
    }

    pub fn read_subschema<'a>(&self, keywords: &'a Keywords, keyword: &str) -> Result<Option<&'a Value>> {
        self.read_keyword(keywords, keyword, |value| is_schema(value).then_some(value))
    }

    pub fn read_count_range(&self, keywords: &Keywords, min_keyword: &str, max_keyword: &str) -> Result<CountRange> {
        let convert_count = |value: &Value| value.as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
        let is_reachable = |count: &f64| *count <= MAX_COUNT;
        let min = self.read_keyword(keywords, min_keyword, |value| convert_count(value).filter(is_reachable))?;
        let max = self.read_keyword(keywords, max_keyword, convert_count)?.filter(is_reachable);
        Ok(CountRange { min: min.unwrap_or(0.0) as usize, max: max.map(|count| count as usize) })
    }
}

pub fn is_schema(value: &Value) -> bool {
    value.is_object() || value.is_boolean()
}
