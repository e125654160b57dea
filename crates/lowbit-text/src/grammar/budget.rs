//! Closes the reasoning once it has used its token budget, or when the model tries to end the response inside it.

use std::sync::Arc;

use llguidance::toktrie::TokTrie;
use lowbit_formats::Result;

use super::syntax::{Atom, split_delimiter};
use crate::format::ResponseSpec;
use crate::parser::ChatParser;
use crate::tokenizer::Tokenizer;

#[derive(Clone)]
pub struct ReasoningBudget {
    /// Tells whether the response is in its reasoning.
    parser: ChatParser,
    remaining_token_count: usize,
    end_token_ids: Vec<u32>,
    /// How many of `end_token_ids` the response ends with.
    matched_count: usize,
}

impl ReasoningBudget {
    /// Returns the budget of `spec`, which may be unlimited, if its format has reasoning.
    pub fn new(spec: &Arc<ResponseSpec>, tokenizer: &Tokenizer, trie: &TokTrie) -> Result<Option<Self>> {
        let Some(delimiters) = &spec.format.reasoning else { return Ok(None) };
        let remaining_token_count = spec.reasoning_budget.unwrap_or(usize::MAX);

        // The tokenizer itself may add a space before text, which would break the delimiter.
        let mut end_token_ids = Vec::new();
        for run in
            split_delimiter(&delimiters.end, tokenizer)?.split_inclusive(|atom| atom.get_special_token().is_some())
        {
            let text = String::from_iter(run.iter().filter_map(Atom::get_character));
            end_token_ids.extend(trie.greedy_tokenize(text.as_bytes()));
            end_token_ids.extend(run.iter().filter_map(Atom::get_special_token));
        }
        let parser = ChatParser::new(spec, tokenizer, &[])?;
        Ok(Some(Self { parser, remaining_token_count, end_token_ids, matched_count: 0 }))
    }

    pub fn is_in_reasoning(&self) -> bool {
        self.parser.is_in_reasoning()
    }

    /// Sets the remaining budget to zero, so that the end delimiter is forced next.
    pub fn exhaust(&mut self) {
        self.remaining_token_count = 0;
    }

    /// Returns the next token of the end delimiter, if the budget is exhausted and the reasoning is still open.
    pub fn get_forced_token(&self) -> Option<u32> {
        let is_exhausted = self.remaining_token_count == 0 && self.parser.is_in_reasoning();
        self.end_token_ids.get(self.matched_count).copied().filter(|_| is_exhausted)
    }

    pub fn push_token(&mut self, id: u32) -> Result<()> {
        if self.parser.is_in_reasoning() {
            self.remaining_token_count = self.remaining_token_count.saturating_sub(1);
            let continues_end = self.end_token_ids.get(self.matched_count) == Some(&id);
            let starts_end = self.end_token_ids.first() == Some(&id);
            self.matched_count = if continues_end { self.matched_count + 1 } else { usize::from(starts_end) };
        }
        self.parser.push_token(id).map(drop)
    }
}
