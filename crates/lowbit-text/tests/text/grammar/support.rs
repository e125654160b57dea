//! Runs grammars on texts and on random tokens.

use std::time::{Duration, Instant};

use lowbit_formats::files::read_json;
use lowbit_text::{
    ChatParser, CompiledGrammar, FinishReason, FunctionDefinition, Grammar, GrammarMatcher, Message, ResponseSchema,
    ResponseSpec, TokenMask, Tokenizer, ToolConfig, Verdict,
};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Deserialize;
use serde_json::Value;

use crate::byte_model::collect_message;
use crate::support::get_fixture_path;

const VERDICT_TIMEOUT: Duration = Duration::from_secs(60);
const LONG_WALK_LENGTH: usize = 300;
const MAX_WALK_LENGTH: usize = 20_000;
/// Every test vocabulary has fewer tokens than this.
const MAX_VOCAB_SIZE: u32 = 1024;

/// A schema, with instances that Python's jsonschema has classified without `skipped_keywords`.
#[derive(Deserialize)]
pub struct SchemaCase {
    pub name: String,
    pub schema: Value,
    pub skipped_keywords: Vec<String>,
    pub valid: Vec<Value>,
    pub invalid: Vec<Value>,
}

pub fn load_schema_cases() -> Vec<SchemaCase> {
    read_json(&get_fixture_path("text/schemas.json")).unwrap()
}

pub fn create_schema_spec(schema: &Value, is_strict: bool) -> ResponseSpec {
    ResponseSpec { schema: Some(ResponseSchema { schema: schema.clone(), is_strict }), ..ResponseSpec::default() }
}

/// Returns optional, parallel and non-strict tools with the `(name, parameters)` of `functions`.
pub fn create_tool_config(functions: &[(&str, &Value)]) -> ToolConfig {
    let define_function = |&(name, parameters): &(&str, &Value)| FunctionDefinition {
        name: name.into(),
        parameters: parameters.clone(),
        is_strict: false,
    };
    let functions = functions.iter().map(define_function).collect();
    ToolConfig { functions, is_required: false, allows_parallel_calls: true }
}

/// The grammar and the parser of one response.
pub struct TestGrammar {
    pub compiled: CompiledGrammar,
    parser: ChatParser,
    tokenizer: Tokenizer,
}

impl TestGrammar {
    pub fn new(spec: ResponseSpec, tokenizer: &Tokenizer) -> Self {
        Self::try_new(spec, tokenizer).unwrap()
    }

    pub fn try_new(spec: ResponseSpec, tokenizer: &Tokenizer) -> lowbit_formats::Result<Self> {
        let spec = spec.into();
        let parser = ChatParser::new(&spec, tokenizer, &[])?;
        Ok(Self { compiled: Grammar::Response(spec).compile(tokenizer)?, parser, tokenizer: tokenizer.clone() })
    }

    /// Returns whether the grammar allows `text`, followed by an EOS token.
    pub fn accepts(&self, text: &str) -> bool {
        self.find_rejection(&[&self.encode(text), &self.tokenizer.eos_token_ids()[..1]].concat()).is_none()
    }

    /// Returns the index of the first of `ids` that the grammar rejects.
    pub fn find_rejection(&self, ids: &[u32]) -> Option<usize> {
        let mut matcher = self.compiled.create_matcher();
        ids.iter().position(|&id| check_token(&mut matcher, id).is_err())
    }

    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode_rendered(text).unwrap()
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        let bytes = Vec::from_iter(ids.iter().flat_map(|&id| self.tokenizer.get_token_bytes(id).unwrap()));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn parse(&self, ids: &[u32]) -> Message {
        let mut parser = self.parser.clone();
        let mut events = Vec::from_iter(ids.iter().flat_map(|&id| parser.push_token(id).unwrap()));
        events.extend(parser.finish(FinishReason::Stop).unwrap());
        collect_message(&events)
    }

    /// Generates a complete response from random allowed tokens and from the allowed prefixes of `fragments`.
    pub fn walk_randomly(&self, seed: u64, fragments: &[impl AsRef<str>]) -> Vec<u32> {
        const PUNCTUATION: [&str; 12] = ["\"", "'", "}", "]", ")", ",", "{", "[", "\n", "\\", "1", "</s>"];
        let fragments = fragments.iter().map(AsRef::as_ref).chain(PUNCTUATION);
        let fragments = Vec::from_iter(fragments.map(|fragment| self.encode(fragment)));
        let opening_fragments = [",", "{", "["].map(|fragment| self.encode(fragment));
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut matcher = self.compiled.create_matcher();

        let mut ids = Vec::new();
        while ids.len() < MAX_WALK_LENGTH {
            let mask = compute_mask(&mut matcher);
            let allowed_ids = Vec::from_iter((0..MAX_VOCAB_SIZE).filter(|&id| mask.is_allowed(id)));
            let random_id = [*allowed_ids.choose(&mut rng).unwrap()];
            // Recursive values branch faster than they close, so a long walk prefers the fragments that open nothing.
            let is_closing = |fragment: &&Vec<u32>| {
                fragment.first().is_some_and(|&id| mask.is_allowed(id)) && !opening_fragments.contains(*fragment)
            };
            let closing_fragments = Vec::from_iter(fragments.iter().filter(is_closing));
            let closing_fragment = closing_fragments.choose(&mut rng).copied().filter(|_| ids.len() > LONG_WALK_LENGTH);
            let fragment = closing_fragment.or(fragments.choose(&mut rng)).unwrap();
            let uses_fragment = fragment.first().is_some_and(|&id| mask.is_allowed(id)) && rng.random_bool(0.8);

            for (index, &id) in if uses_fragment { &fragment[..] } else { &random_id }.iter().enumerate() {
                if check_token(&mut matcher, id).is_err() {
                    assert!(index > 0, "the mask allows token {id} after {:?}", self.decode(&ids));
                    break;
                }
                ids.push(id);
                if self.tokenizer.eos_token_ids().contains(&id) {
                    return ids;
                }
            }
        }
        panic!("seed {seed} does not end: {:.500?}", self.decode(&ids));
    }
}

/// Advances `matcher` past `id`, or returns the mask if it is rejected.
pub fn check_token(matcher: &mut GrammarMatcher, id: u32) -> Result<(), TokenMask> {
    matcher.submit_token(id).unwrap();
    match matcher.receive_verdict(Instant::now() + VERDICT_TIMEOUT).unwrap().expect("the verdict timed out") {
        Verdict::Accepted(_) => Ok(()),
        Verdict::Rejected(mask) => Err(mask),
    }
}

pub fn compute_mask(matcher: &mut GrammarMatcher) -> TokenMask {
    check_token(matcher, MAX_VOCAB_SIZE).unwrap_err()
}
