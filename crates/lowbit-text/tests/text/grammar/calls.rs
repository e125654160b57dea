//! Tool calls in each format, under each tool choice.

use lowbit_text::{
    ArgumentFormat, ChatFormat, ChatRequest, Message, ResponseSchema, ResponseSpec, ResponseStart, ToolConfig,
};
use serde_json::{Value, json};

use super::formats::{create_tokenizer, list_formats, list_fragments, write_calls};
use super::support::{TestGrammar, create_schema_spec, create_tool_config, load_schema_cases};
use crate::byte_model::{ByteModel, list_calls};

pub fn create_parameters() -> Value {
    let properties = json!({
        "dry_run": { "type": "boolean" },
        "path": { "type": "string" },
        "mode": { "enum": ["a", "a'b", 7] },
        "lines": { "type": "array", "items": { "type": "object", "additionalProperties": { "type": ["string", "null"] } } },
    });
    json!({ "type": "object", "properties": properties, "required": ["path"], "additionalProperties": false })
}

/// Returns a spec with the functions `delete` and `delete_all`.
pub fn create_spec(format: &ChatFormat, configure: impl FnOnce(&mut ToolConfig)) -> ResponseSpec {
    let no_parameters = json!({ "type": "object", "additionalProperties": false });
    let mut tools = create_tool_config(&[("delete", &create_parameters()), ("delete_all", &no_parameters)]);
    configure(&mut tools);
    ResponseSpec { format: format.clone(), tools: Some(tools), ..ResponseSpec::default() }
}

/// Writes `text` as the content of a response.
pub fn write_content(format: &ChatFormat, text: &str) -> String {
    format!("{}{text}{}", format.content.start, format.content.end)
}

#[test]
fn arguments_agree_with_jsonschema_in_every_syntax() {
    let tokenizer = create_tokenizer();
    let formats = list_formats();
    let syntaxes =
        formats.iter().filter(|(name, _)| ["hermes", "XML", "typed tags", "Python", "unquoted"].contains(name));
    for (format_name, format) in syntaxes {
        for case in load_schema_cases().iter().filter(|case| case.valid[0].is_object()) {
            let compile = |is_strict| {
                let mut tools = create_tool_config(&[("f", &case.schema)]);
                tools.functions[0].is_strict = is_strict;
                TestGrammar::new(create_spec(format, |config| *config = tools), &tokenizer)
            };
            let grammar = compile(false);
            let write_call = |arguments| write_calls(&format.tool_calls, &[("f", arguments)]);

            for arguments in case.valid.iter().filter(|instance| instance.is_object()) {
                let text = write_call(arguments);
                assert!(grammar.accepts(&text), "{format_name}, {}: {text}", case.name);
            }

            // XML writes the invalid number 1 like the valid string "1". Only a strict schema checks the text as a
            // number if it allows both types.
            let grammar = compile(*format_name == "XML" && case.skipped_keywords.is_empty());
            for arguments in case.invalid.iter().filter(|instance| instance.is_object()) {
                let text = write_call(arguments);
                let is_other_call = || list_calls(&grammar.parse(&grammar.encode(&text)))[0]["arguments"] != *arguments;
                let is_rejected = !grammar.accepts(&text) || *format_name == "XML" && is_other_call();
                assert!(is_rejected, "{format_name}, {}: {text}", case.name);
            }
        }
    }
}

#[test]
fn optional_argument_is_kept_in_either_order() {
    let tokenizer = create_tokenizer();
    for (name, format) in list_formats() {
        for is_strict in [false, true] {
            let spec = create_spec(&format, |tools| tools.functions[0].is_strict = is_strict);
            let grammar = TestGrammar::new(spec, &tokenizer);
            for arguments in [json!({ "path": "a.txt", "dry_run": true }), json!({ "dry_run": true, "path": "a.txt" })]
            {
                let text = write_calls(&format.tool_calls, &[("delete", &arguments)]);
                assert!(grammar.accepts(&text), "{name}: {text}");
                let calls = list_calls(&grammar.parse(&grammar.encode(&text)));
                assert_eq!(calls, json!([{ "name": "delete", "arguments": arguments }]), "{name}");
            }
        }
    }
}

#[test]
fn tool_choice_and_schema_select_what_a_response_may_contain() {
    let tokenizer = create_tokenizer();
    let arguments = json!({ "path": "a" });
    let schema = json!({ "anyOf": [{ "type": "array" }, { "type": "object", "required": ["name"] }] });

    for (name, format) in list_formats() {
        let calls = &format.tool_calls;
        let call = write_calls(calls, &[("delete", &arguments)]);
        let invalid_call = write_calls(calls, &[("delete", &json!({}))]);
        let two_calls = write_calls(calls, &[("delete_all", &json!({})), ("delete", &arguments)]);
        let text = write_content(&format, " — <b>{x}<|unused|> [1");
        let json_object = write_content(&format, r#"{"name": "delete", "size": 1}"#);
        let json_array = write_content(&format, "[1]");
        let text_and_call = format!("{text}\n{call}");

        for is_required in [false, true] {
            for has_schema in [false, true] {
                // The functions of a named `tool_choice` are also required and not parallel.
                let allows_parallel_calls = is_required == has_schema;
                let mut spec = create_spec(&format, |tools| {
                    tools.is_required = is_required;
                    tools.allows_parallel_calls = allows_parallel_calls;
                });
                spec.schema = has_schema.then(|| ResponseSchema { schema: schema.clone(), is_strict: false });
                let grammar = TestGrammar::new(spec, &tokenizer);
                let assert_acceptance = |text: &str, expected: bool| {
                    let context = format!("{name}, is_required {is_required}, has_schema {has_schema}");
                    assert_eq!(grammar.accepts(text), expected, "{context}: {text}");
                };

                assert_acceptance(&call, true);
                assert_acceptance(&format!("\n{call}\n"), true);
                assert_acceptance(&invalid_call, false);
                assert_acceptance(&two_calls, allows_parallel_calls && calls.separator.is_some());
                assert_acceptance(&text, !is_required && !has_schema);
                assert_acceptance("", !is_required && !has_schema);
                assert_acceptance(&json_array, !is_required);
                if has_schema {
                    assert_acceptance(&json_object, !is_required);
                }
                if let Some(commentary) = &format.commentary {
                    let text = format!("{}One moment.{}{call}", commentary.start, commentary.end);
                    assert_acceptance(&text, !is_required && !has_schema);
                }
                if !calls.triggers.is_empty() {
                    assert_acceptance(&text_and_call, !is_required && !has_schema);
                    assert_acceptance(&write_calls(calls, &[("remove", &arguments)]), false);
                }
            }
        }
    }
}

#[test]
fn undeclared_arguments_are_allowed_unless_the_schema_lists_all_arguments() {
    let model = ByteModel::new("{% for message in messages %}{{ message.content }}{% endfor %}");
    for (parameters, allows_undeclared) in [
        (json!(null), false),
        (json!({ "type": "object", "properties": { "a": {} } }), false),
        (json!({ "type": "object" }), true),
        (json!({ "properties": { "a": {} }, "required": ["b"] }), true),
        (json!({ "properties": { "a": {} }, "if": {}, "then": { "properties": { "b": {} } } }), true),
        (json!({ "properties": { "a": { "enum": [] } }, "required": ["a"] }), true),
    ] {
        let tools = vec![json!({ "type": "function", "function": { "name": "f", "parameters": parameters } })];
        let request = ChatRequest { messages: vec![Message::user("Go.")], tools, ..ChatRequest::default() };
        let spec = model.prepare(&request).unwrap().options.response.unwrap();
        let text = write_calls(&spec.format.tool_calls, &[("f", &json!({ "b": 1 }))]);
        assert_eq!(
            TestGrammar::new((*spec).clone(), &model.tokenizer).accepts(&text),
            allows_undeclared,
            "{parameters}"
        );
    }
}

#[test]
fn python_literals_and_unescaped_quotes_are_accepted() {
    let (_, format) =
        list_formats().into_iter().find(|(_, item)| item.tool_calls.arguments == ArgumentFormat::Python).unwrap();
    let grammar = TestGrammar::new(create_spec(&format, |_| ()), &create_tokenizer());
    let text = r#"<|call|>[delete(lines=[{'a': None}], path='it's 'a'', dry_run = False, mode='a\'b')]"#;
    let arguments = json!({ "lines": [{ "a": null }], "path": "it's 'a'", "dry_run": false, "mode": "a'b" });
    assert!(grammar.accepts(text));
    assert_eq!(list_calls(&grammar.parse(&grammar.encode(text)))[0]["arguments"], arguments);
}

#[test]
fn random_walks_parse_to_valid_calls() {
    let tokenizer = create_tokenizer();
    let validator = TestGrammar::new(create_schema_spec(&create_parameters(), false), &tokenizer);
    let schema = ResponseSchema { schema: json!({ "type": "object" }), is_strict: false };

    for (name, format) in list_formats() {
        let fragments = list_fragments(&format, "delete");
        let mut call_count = 0;
        for (is_required, schema) in [(false, None), (true, None), (false, Some(schema.clone()))] {
            for start in [ResponseStart::BeforeReasoning, ResponseStart::AfterReasoning] {
                let spec = create_spec(&format, |tools| tools.is_required = is_required);
                let grammar = TestGrammar::new(ResponseSpec { schema: schema.clone(), start, ..spec }, &tokenizer);
                for seed in 0..6 {
                    let ids = grammar.walk_randomly(seed, &fragments);
                    let Message { content, tool_calls, .. } = grammar.parse(&ids);
                    let context = format!("{name}: {:?} has {tool_calls:?}", grammar.decode(&ids));

                    let has_json = serde_json::from_str::<serde::de::IgnoredAny>(&content).is_ok();
                    assert!(!tool_calls.is_empty() || !is_required && (schema.is_none() || has_json), "{context}");
                    for call in &tool_calls {
                        let arguments = serde_json::from_str::<Value>(&call.arguments).expect(&context).to_string();
                        let is_valid =
                            if call.name == "delete" { validator.accepts(&arguments) } else { arguments == "{}" };
                        assert!(is_valid, "{context}");
                    }
                    call_count += tool_calls.len();
                }
            }
        }
        assert!(call_count >= 12, "{name} made only {call_count} calls");
    }
}
