//! The reasoning block and its token budget.

use lowbit_text::{ResponseSchema, ResponseSpec, ResponseStart};
use serde_json::json;

use super::calls::{create_spec, write_content};
use super::formats::{create_tokenizer, list_formats, write_calls};
use super::support::{TestGrammar, check_token};

#[test]
fn constraints_start_after_the_reasoning() {
    let tokenizer = create_tokenizer();
    for (name, format) in list_formats() {
        let Some(reasoning) = &format.reasoning else { continue };
        let call = write_calls(&format.tool_calls, &[("delete", &json!({ "path": "a" }))]);
        let rejected_call = write_calls(&format.tool_calls, &[("remove", &json!({}))]).replace("<|end|>", "");
        let thought = format!("\nI could write {rejected_call}<|unused|> < no.\n");

        for (start, opening) in [(ResponseStart::BeforeReasoning, &*reasoning.start), (ResponseStart::InReasoning, "")]
        {
            let block = format!("{opening}{thought}{}", reasoning.end);
            let tool_spec = ResponseSpec { start, ..create_spec(&format, |tools| tools.is_required = true) };
            let grammar = TestGrammar::new(tool_spec, &tokenizer);
            assert!(grammar.accepts(&format!("{block}\n\n{call}")), "{name}");
            assert!(!grammar.accepts(&block) && !grammar.accepts(&format!("{opening}{thought}")), "{name}");

            let schema = Some(ResponseSchema { schema: json!({ "const": [1] }), is_strict: true });
            let schema_spec = ResponseSpec { format: format.clone(), start, schema, ..ResponseSpec::default() };
            let grammar = TestGrammar::new(schema_spec, &tokenizer);
            assert!(grammar.accepts(&format!("{block}\n\n{}", write_content(&format, "[1]"))), "{name}");
            assert!(!grammar.accepts(&format!("{block}{}", write_content(&format, "[2]"))), "{name}");
            assert_eq!(grammar.accepts(&write_content(&format, "[1]")), !opening.is_empty(), "{name}");
        }

        let spec = ResponseSpec {
            start: ResponseStart::AfterReasoning,
            ..create_spec(&format, |tools| tools.is_required = true)
        };
        let text = format!("{}{}{call}", reasoning.start, reasoning.end);
        assert!(!TestGrammar::new(spec, &tokenizer).accepts(&text), "{name}");
    }
}

#[test]
fn rejected_answer_is_not_replaced_by_reasoning() {
    let tokenizer = create_tokenizer();
    for (name, format) in list_formats() {
        let Some(reasoning) = &format.reasoning else { continue };
        let grammar = TestGrammar::new(create_spec(&format, |tools| tools.is_required = true), &tokenizer);
        let call = write_calls(&format.tool_calls, &[("delete", &json!({ "path": "a" }))]);

        for (text, is_expected) in [(&reasoning.start, false), (&call, true)] {
            let mut matcher = grammar.compiled.create_matcher();
            let mask = check_token(&mut matcher, u32::from(b'!')).unwrap_err();
            assert!(!mask.is_allowed(tokenizer.eos_token_ids()[0]), "{name}");
            let is_accepted = grammar.encode(text).into_iter().all(|id| check_token(&mut matcher, id).is_ok());
            assert_eq!(is_accepted, is_expected, "{name}: {text}");
        }
    }
}

#[test]
fn budget_forces_the_end_delimiter_after_a_whole_character() {
    let tokenizer = create_tokenizer();
    for (name, format) in list_formats() {
        let Some(reasoning) = &format.reasoning else { continue };
        let content = write_content(&format, "Yes.");
        for (start, opening) in [(ResponseStart::BeforeReasoning, &*reasoning.start), (ResponseStart::InReasoning, "")]
        {
            // Each byte is a token, and `é` has two.
            for (budget, expected_thought) in [(0, ""), (2, "ab"), (3, "abé"), (5, "abéc")] {
                let reasoning_budget = Some(budget);
                let spec = ResponseSpec { format: format.clone(), start, reasoning_budget, ..ResponseSpec::default() };
                let grammar = TestGrammar::new(spec, &tokenizer);
                let mut matcher = grammar.compiled.create_matcher();

                // The model keeps reasoning. After its first rejected token, it takes the only token in each mask.
                let mut ids = grammar.encode(&format!("{opening}abécdef"));
                ids.truncate(ids.iter().position(|&id| check_token(&mut matcher, id).is_err()).unwrap());
                for id in grammar.encode(&reasoning.end) {
                    let mut logits = [0.0; 300];
                    check_token(&mut matcher, u32::from(b'!')).unwrap_err().apply(&mut logits);
                    assert_eq!(Vec::from_iter((0..300).filter(|&index| logits[index as usize] == 0.0)), [id], "{name}");
                    assert!(check_token(&mut matcher, id).is_ok());
                }
                assert_eq!(grammar.decode(&ids), format!("{opening}{expected_thought}"), "{name}");
                assert!(grammar.accepts(&format!("{opening}{expected_thought}{}{content}", reasoning.end)), "{name}");
            }
        }
    }
}

#[test]
fn budget_completes_an_end_delimiter_that_has_started() {
    let tokenizer = create_tokenizer();
    for (name, format) in list_formats() {
        let Some(reasoning) = format.reasoning.clone() else { continue };
        let text = format!("{}ab{}{}", reasoning.start, reasoning.end, write_content(&format, "Yes."));
        let spec = ResponseSpec { format, reasoning_budget: Some(3), ..ResponseSpec::default() };
        assert!(TestGrammar::new(spec, &tokenizer).accepts(&text), "{name}");
    }
}

#[test]
fn eos_inside_the_reasoning_is_replaced_by_the_end_delimiter() {
    let tokenizer = create_tokenizer();
    let eos_id = tokenizer.eos_token_ids()[0];
    for (name, format) in list_formats() {
        let Some(reasoning) = &format.reasoning else { continue };
        let grammar = TestGrammar::new(create_spec(&format, |tools| tools.is_required = false), &tokenizer);
        let mut matcher = grammar.compiled.create_matcher();
        for id in grammar.encode(&format!("{}It rains.", reasoning.start)) {
            assert!(check_token(&mut matcher, id).is_ok(), "{name}");
        }

        for id in grammar.encode(&reasoning.end) {
            let mask = check_token(&mut matcher, eos_id).unwrap_err();
            assert_eq!(Vec::from_iter((0..300).filter(|&index| mask.is_allowed(index))), [id], "{name}");
            assert!(check_token(&mut matcher, id).is_ok(), "{name}");
        }
        let mut answer_ids = grammar.encode(&write_content(&format, "Yes.")).into_iter().chain([eos_id]);
        assert!(answer_ids.all(|id| check_token(&mut matcher, id).is_ok()), "{name}");
    }
}
