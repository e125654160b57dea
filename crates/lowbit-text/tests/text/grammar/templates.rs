//! Checks the grammar of a format that was inferred from a chat template.

use lowbit_text::{ChatRequest, PreparedChat, ToolChoice};
use serde::de::IgnoredAny;

use super::formats::list_fragments;
use super::support::TestGrammar;
use crate::byte_model::ByteModel;

const WALK_COUNT: u64 = 3;

/// Checks that the grammar accepts the response `ids`, which the template has rendered.
pub fn check_acceptance(model: &ByteModel, prepared: &PreparedChat, ids: &[u32]) -> Result<(), String> {
    let grammar = compile_grammar(model, prepared)?;
    let eos_id = model.tokenizer.eos_token_ids()[0];
    let ids = [ids.split(|&id| id == eos_id).next().unwrap(), &[eos_id]].concat();
    let Some(index) = grammar.find_rejection(&ids) else { return Ok(()) };

    // A test model has only one EOS token, so the rejected text may be the template's own end of turn.
    // If that is not a special token, the grammar has accepted its `<` as the start of another call.
    let is_complete_at = |length: usize| {
        let accepted_ids = [&ids[..length], &[eos_id]].concat();
        grammar.find_rejection(&accepted_ids).is_none() && grammar.parse(&accepted_ids) == grammar.parse(&ids)
    };
    if is_complete_at(index) || is_complete_at(index.saturating_sub(1)) {
        return Ok(());
    }
    Err(format!("the grammar rejects {:?} after {:?}", grammar.decode(&ids[index..]), grammar.decode(&ids[..index])))
}

/// Checks that random responses to `request` with a required tool call parse to calls with JSON arguments.
pub fn check_random_walks(model: &ByteModel, request: &ChatRequest) -> Result<(), String> {
    let request = ChatRequest { tool_choice: ToolChoice::Required, ..request.clone() };
    let prepared = model.prepare(&request).map_err(|error| error.to_string())?;
    let grammar = compile_grammar(model, &prepared)?;
    let fragments = list_fragments(&prepared.options.response.unwrap().format, "write");

    for seed in 0..WALK_COUNT {
        let ids = grammar.walk_randomly(seed, &fragments);
        let calls = grammar.parse(&ids).tool_calls;
        // A random number may be valid JSON and still overflow an `f64`, so only the syntax is checked.
        let is_object = |text: &str| text.starts_with('{') && serde_json::from_str::<IgnoredAny>(text).is_ok();
        if calls.is_empty() || !calls.iter().all(|call| is_object(&call.arguments)) {
            return Err(format!("the random response {:?} was parsed as {calls:?}", grammar.decode(&ids)));
        }
    }
    Ok(())
}

fn compile_grammar(model: &ByteModel, prepared: &PreparedChat) -> Result<TestGrammar, String> {
    let spec = prepared.options.response.as_deref().unwrap().clone();
    TestGrammar::try_new(spec, &model.tokenizer).map_err(|error| error.to_string())
}
