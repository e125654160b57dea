//! Constrained decoding: llguidance rejects the tokens that would violate a JSON schema or a response's format.
//!
//! A schema is normalized by `schema`, written as rules in the model's own syntax by `syntax`, and run by `matcher`.

mod budget;
mod lark;
mod matcher;
pub(crate) mod parser_factory;
mod schema;
mod state;
mod syntax;

use std::sync::Arc;

use lowbit_formats::{Error, Result};
use serde_json::Value;

use crate::format::ResponseSpec;
use crate::tokenizer::Tokenizer;
use budget::ReasoningBudget;
use lark::LarkBuilder;
pub use matcher::{CompiledGrammar, GRAMMAR_STACK_BYTES, GrammarMatcher, Verdict};
use schema::SchemaNormalizer;
use state::GrammarState;
pub use state::TokenMask;

/// A constraint on generated text. An EOS token is allowed only where the text is complete.
#[derive(Clone, Debug, PartialEq)]
pub enum Grammar {
    /// Single-line JSON that is valid under a JSON schema. A keyword that cannot be enforced is an error.
    Json(Value),
    /// A chat response: its reasoning, its content and its tool calls.
    Response(Arc<ResponseSpec>),
}

impl Grammar {
    /// Compiles the grammar for the vocabulary of `tokenizer`, on a thread with a stack of [`GRAMMAR_STACK_BYTES`].
    pub fn compile(&self, tokenizer: &Tokenizer) -> Result<CompiledGrammar> {
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .stack_size(GRAMMAR_STACK_BYTES)
                .spawn_scoped(scope, || self.build_initial_state(tokenizer))
                .map_err(|error| Error::Runtime(format!("cannot start the grammar compiler's thread: {error}")))?;
            let state = thread.join().map_err(|_| Error::Runtime("the grammar compiler panicked".into()))??;
            Ok(CompiledGrammar::new(state))
        })
    }

    /// Returns whether the grammar can leave an EOS token as the only choice. A reasoning budget alone does not.
    pub(crate) fn can_require_eos(&self) -> bool {
        !matches!(self, Self::Response(spec) if spec.tools.is_none() && spec.schema.is_none())
    }

    fn build_initial_state(&self, tokenizer: &Tokenizer) -> Result<GrammarState> {
        let factory = tokenizer.get_parser_factory()?;
        let trie = factory.tok_env().tok_trie();
        let mut builder = LarkBuilder::default();
        match self {
            Self::Json(schema) => {
                let start =
                    syntax::build_json_rule(&mut builder, &SchemaNormalizer::default().normalize(schema, true)?)?;
                GrammarState::new(factory, builder.finish(start)?, None, None)
            }
            Self::Response(spec) => {
                let rule = syntax::build_response_rule(&mut builder, spec, tokenizer, trie)?;
                let budget = ReasoningBudget::new(spec, tokenizer, trie)?;
                GrammarState::new(factory, builder.finish(rule.start)?, rule.answer_marker, budget)
            }
        }
    }
}
