//! Schemas and outputs that are large, deep or invalid.

use lowbit_text::ResponseSpec;
use serde_json::{Map, Value, json};

use super::formats::create_tokenizer;
use super::support::{TestGrammar, check_token, create_schema_spec, create_tool_config};

/// Returns a schema that starts at definition 0, in which `link` makes each definition from a reference to the next.
fn create_chain(length: usize, link: impl Fn(Value) -> Value) -> Value {
    let create_reference = |index: usize| json!({ "$ref": format!("#/$defs/{index}") });
    let mut definitions =
        Map::from_iter((0..length).map(|index| (index.to_string(), link(create_reference(index + 1)))));
    definitions.insert(length.to_string(), json!({ "const": 7 }));
    json!({ "$ref": "#/$defs/0", "$defs": definitions })
}

#[test]
fn deep_and_branching_schemas_compile() {
    let tokenizer = create_tokenizer();
    let choices = (0..40).map(|index| json!({ "anyOf": [{ "minimum": -index }, { "maxLength": index }] }));
    for (schema, accepted_text, rejected_text) in [
        (create_chain(2000, |next| json!({ "allOf": [next, { "minimum": 0 }] })), "7", "8"),
        (
            create_chain(3000, |next| json!({ "type": "object", "properties": { "a": next } })),
            r#"{"a":{}}"#,
            r#"{"a":1}"#,
        ),
        (json!({ "type": "integer", "allOf": Vec::from_iter(choices) }), "7", "true"),
        (json!({ "type": "integer", "$ref": "#" }), "7", "true"),
    ] {
        let grammar = TestGrammar::new(create_schema_spec(&schema, false), &tokenizer);
        assert!(grammar.accepts(accepted_text) && !grammar.accepts(rejected_text), "{accepted_text}");
    }
}

#[test]
fn invalid_and_oversized_schemas_are_errors() {
    let tokenizer = create_tokenizer();
    let numbers = Vec::from_iter(0..4000);
    for (schema, expected_message) in [
        (json!([]), "a schema must be a JSON object"),
        (json!({ "type": "string", "minLength": 2, "maxLength": 1 }), "no value satisfies it"),
        (
            json!({ "type": "object", "properties": { "a": { "$ref": "#" } }, "required": ["a"] }),
            "no value satisfies it",
        ),
        (json!({ "const": "a".repeat(2_200_000) }), "the limit of their grammar is 2097152 bytes"),
        (create_chain(9000, |next| json!({ "type": "array", "items": next, "prefixItems": [{}] })), "24000 rules"),
        (json!({ "enum": numbers, "allOf": [{ "enum": numbers }] }), "the limit is 10000000 compilation steps"),
    ] {
        let error = TestGrammar::try_new(create_schema_spec(&schema, false), &tokenizer).err().expect(expected_message);
        assert!(error.to_string().contains(expected_message), "{error}");
    }
}

#[test]
fn hundreds_of_tools_with_long_descriptions_compile() {
    let names = Vec::from_iter((0..512).map(|index| format!("tool_{index}")));
    let schemas = Vec::from_iter(names.iter().map(|name| {
        let describe_property = |index: usize| {
            let json_type = ["string", "integer", "array"][index % 3];
            (format!("{name}_{index}"), json!({ "type": json_type, "description": "text ".repeat(100) }))
        };
        json!({ "type": "object", "properties": Map::from_iter((0..8).map(describe_property)) })
    }));
    let tools = create_tool_config(&Vec::from_iter(names.iter().map(String::as_str).zip(&schemas)));
    let grammar = TestGrammar::new(ResponseSpec { tools: Some(tools), ..ResponseSpec::default() }, &create_tokenizer());

    let write_call = |value| {
        format!("<tool_call>\n{{\"name\": \"tool_511\", \"arguments\": {{\"tool_511_1\": {value}}}}}\n</tool_call>")
    };
    assert!(grammar.accepts(&write_call("1")) && !grammar.accepts(&write_call("[]")));
}

#[test]
fn long_outputs_stay_within_the_parser_limits() {
    let tokenizer = create_tokenizer();
    let map = Value::from(Map::from_iter((0..3000).map(|index| (index.to_string(), json!([])))));
    for (schema, instance) in [
        (json!({ "type": "object" }), map),
        (json!({ "type": "string", "maxLength": 60_000 }), json!("abé".repeat(20_000))),
    ] {
        assert!(TestGrammar::new(create_schema_spec(&schema, false), &tokenizer).accepts(&instance.to_string()));
    }
}

#[test]
fn matchers_of_one_grammar_advance_independently() {
    let values = Vec::from_iter((0..20_000).map(|index| format!("value-{}", index * 7)));
    let grammar = TestGrammar::new(create_schema_spec(&json!({ "enum": values }), true), &create_tokenizer());
    let mut sequences = Vec::from_iter((1000..1128).map(|number| {
        (number, grammar.encode(&format!("\"value-{number}\"")).into_iter(), grammar.compiled.create_matcher())
    }));

    // Every text has the same length, and only its closing quote or its last digit can be rejected.
    while sequences[0].1.len() > 0 {
        sequences.retain_mut(|(_, ids, matcher)| check_token(matcher, ids.next().unwrap()).is_ok());
    }
    let accepted_numbers = Vec::from_iter(sequences.iter().map(|(number, ..)| *number));
    assert_eq!(accepted_numbers, Vec::from_iter((1000..1128).filter(|number| number % 7 == 0)));
}
