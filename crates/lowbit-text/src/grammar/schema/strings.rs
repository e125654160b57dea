//! Reads the keywords of strings.

use std::rc::Rc;

use lowbit_formats::Result;
use regex_syntax::hir::Hir;
use serde_json::Value;

use super::branches::Branch;
use super::formats::get_format_pattern;
use super::graph::GraphBuilder;
use super::{CountRange, StringShape};

/// The string keywords of a branch.
#[derive(Default)]
struct StringKeywords {
    patterns: Vec<PatternKeyword>,
    length: CountRange,
}

/// A `pattern` or a `format` that has compiled.
struct PatternKeyword {
    keyword: &'static str,
    source: String,
    hir: Rc<Hir>,
}

impl<'a> GraphBuilder<'a> {
    /// Returns the strings that satisfy `branch`, if there are any.
    pub fn read_string_shape(&mut self, branch: &Branch<'a>) -> Result<Option<StringShape>> {
        let StringKeywords { patterns, length } = self.read_string_keywords(branch)?;
        let mut shape = StringShape { length, ..StringShape::default() };
        if length.is_empty() {
            return Ok(None);
        }

        for PatternKeyword { keyword, hir, .. } in patterns {
            shape.patterns.push(hir);
            match self.check_string_shape(&shape)? {
                Some(true) => {}
                Some(false) => return Ok(None),
                None => {
                    self.reader.skip_keyword(keyword, "is too complex together with the other string keywords")?;
                    shape.patterns.pop();
                }
            }
        }
        Ok(Some(shape))
    }

    /// Returns those of the strings `values` that satisfy `branch`.
    pub fn filter_strings(&mut self, branch: &Branch<'a>, values: Vec<&'a Value>) -> Result<Vec<&'a Value>> {
        let StringKeywords { patterns, length } = self.read_string_keywords(branch)?;
        let mut valid_values = Vec::new();
        for value in values {
            let text = value.as_str().unwrap_or_default();
            self.reader.count_steps(text.len())?;
            let mut is_valid = length.contains(text.chars().count());
            for pattern in &patterns {
                is_valid = is_valid && self.matches_pattern(&pattern.source, text)?;
            }
            valid_values.extend(is_valid.then_some(value));
        }
        Ok(valid_values)
    }

    fn read_string_keywords(&mut self, branch: &Branch<'a>) -> Result<StringKeywords> {
        let mut result = StringKeywords::default();
        for keywords in &branch.schemas {
            result.length =
                result.length.intersect(self.reader.read_count_range(keywords, "minLength", "maxLength")?);
            let pattern = self.reader.read_keyword(keywords, "pattern", |value| value.as_str().map(String::from))?;
            let format = self.reader.read_keyword(keywords, "format", |value| get_format_pattern(value.as_str()?))?;

            for (keyword, source) in [("pattern", pattern), ("format", format)] {
                let Some(source) = source else { continue };
                match self.compile_pattern(&source)? {
                    Some(hir) => result.patterns.push(PatternKeyword { keyword, source, hir }),
                    None => self.reader.skip_keyword(keyword, &format!("has the unsupported regex {source:.80}"))?,
                }
            }
        }
        Ok(result)
    }
}
