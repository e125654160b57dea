//! The position of one sequence in a grammar.

use std::panic::AssertUnwindSafe;

use llguidance::api::TopLevelGrammar;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::SimpleVob;
use llguidance::{ParserFactory, TokenParser};
use lowbit_formats::{Error, Result};

use super::budget::ReasoningBudget;

const MAX_ERROR_LINE_COUNT: usize = 4;
const MAX_ERROR_CHARACTER_COUNT: usize = 300;

/// The tokens that a grammar allows next.
pub struct TokenMask(SimpleVob);

impl TokenMask {
    /// Returns whether the token `id` is allowed.
    pub fn is_allowed(&self, id: u32) -> bool {
        (id as usize) < self.0.len() && self.0.is_allowed(id)
    }

    /// Sets the logit of every token that is not allowed to negative infinity.
    pub fn apply(&self, logits: &mut [f32]) {
        let words = self.0.as_slice().iter().copied().chain(std::iter::repeat(0));
        for (chunk, word) in logits.chunks_mut(u32::BITS as usize).zip(words) {
            for (bit, logit) in chunk.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
    }
}

/// Clones share the grammar and the lexer's automaton, behind a lock that each method takes.
#[derive(Clone)]
pub struct GrammarState {
    parser: TokenParser,
    /// The position among the responses without reasoning, while the output can still be one of them. Masks come from
    /// it, so that a model only reasons by its own choice, and never because its answer was rejected.
    answer_parser: Option<TokenParser>,
    budget: Option<ReasoningBudget>,
}

impl GrammarState {
    /// Compiles the Lark grammar `source`. After the token `answer_marker`, it allows only responses without reasoning.
    pub fn new(
        factory: &ParserFactory,
        source: String,
        answer_marker: Option<u32>,
        budget: Option<ReasoningBudget>,
    ) -> Result<Self> {
        let mut parser = factory.create_parser(TopLevelGrammar::from_lark(source)).map_err(convert_error)?;
        parser.start_without_prompt();
        let mut answer_parser = None;
        if let Some(id) = answer_marker {
            consume_token(answer_parser.insert(parser.clone()), id)?;
        }
        Ok(Self { parser, answer_parser, budget })
    }

    /// Advances past the token `id` if it is allowed, and returns whether it is. An EOS token does not advance.
    pub fn try_advance(&mut self, id: u32) -> Result<bool> {
        let is_eos = self.parser.token_env.tok_trie().eos_tokens().contains(&id);
        // A response that ended here would have no answer, so the reasoning ends instead.
        if is_eos && let Some(budget) = self.budget.as_mut().filter(|budget| budget.is_in_reasoning()) {
            budget.exhaust();
            return Ok(false);
        }

        let is_other_token_forced = self.find_forced_token()?.is_some_and(|forced_id| forced_id != id);
        if is_other_token_forced || !is_valid_token(&mut self.parser, id)? {
            return Ok(false);
        }
        if is_eos {
            return Ok(true);
        }

        consume_token(&mut self.parser, id)?;
        if let Some(mut parser) = self.answer_parser.take()
            && is_valid_token(&mut parser, id)?
        {
            consume_token(self.answer_parser.insert(parser), id)?;
        }
        self.budget.as_mut().map(|budget| budget.push_token(id)).transpose()?;
        Ok(true)
    }

    /// Returns the tokens that may replace a rejected one.
    pub fn compute_mask(&mut self) -> Result<TokenMask> {
        if let Some(parser) = self.answer_parser.take() {
            self.parser = parser;
        }
        if let Some(id) = self.find_forced_token()? {
            return Ok(TokenMask(self.parser.token_env.tok_trie().singleton_token_set(id)));
        }
        let mut mask = catch_unwind(AssertUnwindSafe(|| self.parser.compute_mask())).map_err(convert_error)?;
        if self.budget.as_ref().is_some_and(ReasoningBudget::is_in_reasoning) {
            self.parser.token_env.tok_trie().eos_tokens().iter().for_each(|&id| mask.disallow_token(id));
        }
        Ok(TokenMask(mask))
    }

    /// Returns the fuel that the shared lexer has consumed since it was created.
    pub fn count_consumed_fuel(&self) -> Result<u64> {
        let count_fuel = || Ok(self.parser.parser.lexer_stats().total_fuel_spent as u64);
        catch_unwind(AssertUnwindSafe(count_fuel)).map_err(convert_error)
    }

    /// Resets the lexer's fuel, which llguidance only does when it computes a mask.
    pub fn reset_fuel(&mut self) -> Result<()> {
        self.parser.invalidate_bias_cache();
        catch_unwind(AssertUnwindSafe(|| self.parser.compute_mask())).map(drop).map_err(convert_error)
    }

    /// Returns the token that the reasoning budget forces. In the middle of a character, the budget waits.
    fn find_forced_token(&mut self) -> Result<Option<u32>> {
        let Some(id) = self.budget.as_ref().and_then(ReasoningBudget::get_forced_token) else { return Ok(None) };
        Ok(is_valid_token(&mut self.parser, id)?.then_some(id))
    }
}

fn is_valid_token(parser: &mut TokenParser, id: u32) -> Result<bool> {
    // A model can have more logits than its tokenizer has tokens.
    if id as usize >= parser.token_env.tok_trie().vocab_size() {
        return Ok(false);
    }
    catch_unwind(AssertUnwindSafe(|| parser.validate_token(id))).map_err(convert_error)
}

fn consume_token(parser: &mut TokenParser, id: u32) -> Result<()> {
    catch_unwind(AssertUnwindSafe(|| parser.consume_token(id))).map(drop).map_err(convert_error)
}

/// Shortens an llguidance error to one line, without the listing of the grammar's source that follows it.
fn convert_error(error: impl std::fmt::Display) -> Error {
    let message = error.to_string();
    let lines = message.lines().take_while(|line| !line.contains(" | ") && *line != "<backtrace>");
    let summary = Vec::from_iter(lines.take(MAX_ERROR_LINE_COUNT).flat_map(str::split_whitespace)).join(" ");
    Error::Input(format!("the schema cannot be enforced: {summary:.MAX_ERROR_CHARACTER_COUNT$}"))
}
