//! Streaming, truncation, stop strings and special tokens in the parser of chat responses.

use lowbit_text::{
    ChatEvent, ChatFinish, ChatRequest, FinishReason, GenerateOptions, IncrementalDetokenizer, Message, ResponseSchema,
};
use serde_json::json;

use crate::byte_model::{ByteModel, collect_message, list_calls, parse_tokens};
use crate::round_trip::create_tool_request;
use crate::templates::{CONTENT, HERMES_CALLS, THINK_BLOCK, XML_CALLS, build_template};

const HERMES_CALL: &str = "<tool_call>\n{\"name\": \"write\", \"arguments\": {\"path\": \"a\\nb\"}}\n</tool_call>";

fn create_model(calls: &str) -> ByteModel {
    ByteModel::new(&build_template(&[THINK_BLOCK, CONTENT, calls], ""))
}

fn get_finish(events: &[ChatEvent]) -> &ChatFinish {
    let Some(ChatEvent::Finish(finish)) = events.last() else { panic!("{events:?}") };
    finish
}

#[test]
fn tool_call_inside_reasoning_is_reasoning() {
    let model = create_model(HERMES_CALLS);
    let reasoning = format!("I could write {HERMES_CALL} but I will not.");
    let ids = model.encode(&format!("<think>\n{reasoning}\n</think>\n\nNothing was written."));
    let events = parse_tokens(&model.prepare(&create_tool_request()).unwrap(), &ids, FinishReason::Stop);

    assert_eq!(
        collect_message(&events),
        Message { reasoning: Some(reasoning), ..Message::assistant("Nothing was written.") }
    );
    assert_eq!(get_finish(&events).as_openai_str(), "stop");
}

#[test]
fn arguments_are_streamed_before_their_value_ends() {
    let long_text = "x".repeat(50);
    for (calls, response, expected) in [
        (
            HERMES_CALLS,
            "<tool_call>\n{\"name\": \"write\", \"arguments\": {\"text\": \"ab".into(),
            r#"{"text": "ab"#.into(),
        ),
        (XML_CALLS, "<tool_call>\n<function=write>\n<parameter=text>\na\"b".into(), r#"{"text": "a\"b"#.into()),
        (XML_CALLS, "<tool_call>\n<function=write>\n<parameter=lines>\n[1, 'a".into(), r#"{"lines": [1, "a"#.into()),
        (
            XML_CALLS,
            format!("<tool_call>\n<function=write>\n<parameter=owner>\n{long_text}"),
            format!(r#"{{"owner": "{long_text}"#),
        ),
    ] {
        let model = create_model(calls);
        let mut parser = model.prepare(&create_tool_request()).unwrap().parser;
        assert_eq!(collect_message(&parser.push_text(&response).unwrap()).tool_calls[0].arguments, expected);
    }
}

#[test]
fn truncated_call_is_neither_text_nor_complete() {
    let model = create_model(XML_CALLS);
    let prepared = model.prepare(&create_tool_request()).unwrap();
    let response =
        "Hi <tool_call>\n<function=write>\n<parameter=path>\na\n</parameter>\n<parameter=force>\ntrue\n</parameter>\n";

    for length in "Hi <tool_call>".len()..response.len() {
        let events = parse_tokens(&prepared, &model.encode(&response[..length]), FinishReason::MaxTokens);
        let message = collect_message(&events);
        assert_eq!((message.content.as_str(), get_finish(&events).as_openai_str()), ("Hi", "length"));
        assert!(message.tool_calls.iter().all(|call| !call.arguments.ends_with('}')), "{message:?}");
    }
}

#[test]
fn text_without_a_complete_delimiter_is_unchanged() {
    let model = create_model(HERMES_CALLS);
    let schema = ResponseSchema { schema: json!({}), is_strict: false };
    let without_tools = ChatRequest::from(&[Message::user("Go.")][..]);
    for (request, text) in [
        (create_tool_request(), " \na <tool é <think> b</think> \n"),
        (create_tool_request(), "ends in <tool_"),
        (create_tool_request(), "<thin"),
        (without_tools, HERMES_CALL),
        (ChatRequest { response_schema: Some(schema), ..create_tool_request() }, &format!("[\"{HERMES_CALL}\"]")),
    ] {
        assert_eq!(model.parse(&model.prepare(&request).unwrap(), &model.encode(text)), Message::assistant(text));
    }
}

#[test]
fn spelling_of_a_special_token_is_not_a_delimiter() {
    let turn = "{% if message.reasoning %}[THINK]{{ message.reasoning }}[/THINK]{% endif %}{{ message.content }}\
        {% for call in calls %}[CALLS]{{ call.name }}[ARGS]{{ call.arguments | tojson }}{% endfor %}";
    let model = ByteModel::new(&build_template(&[turn], ""));
    let prepared = model.prepare(&create_tool_request()).unwrap();
    let spell = |text| model.tokenizer.encode_as_plain_text(text, false).unwrap();
    let call = "[CALLS]write[ARGS]{}";

    let ids = [model.encode("[THINK]"), spell("a[/THINK]b"), model.encode("[/THINK]"), spell(call), model.encode(call)];
    let message = model.parse(&prepared, &ids.concat());
    assert_eq!((message.reasoning.as_deref(), message.content.as_str()), (Some("a[/THINK]b"), call));
    assert_eq!(list_calls(&message), json!([{ "name": "write", "arguments": {} }]));
}

#[test]
fn stop_strings_apply_to_the_content_only() {
    let model = create_model(HERMES_CALLS);
    let options = GenerateOptions { stop: vec!["\n".into(), "path".into()], ..GenerateOptions::default() };
    let prepared = create_tool_request().prepare(&model.template, &model.tokenizer, options).unwrap();

    for (content, expected_content, expected_stop_string) in [("A pa", "A pa", None), ("A path", "A ", Some("path"))] {
        let ids = model.encode(&format!("<think>\nthe path\n</think>\n{content}\n{HERMES_CALL}"));
        let events = parse_tokens(&prepared, &ids, FinishReason::Stop);
        let message = collect_message(&events);
        assert_eq!((message.reasoning.as_deref(), message.content.as_str()), (Some("the path"), expected_content));
        assert_eq!(message.tool_calls.len(), usize::from(expected_stop_string.is_none()));
        assert_eq!(get_finish(&events).stop_string.as_deref(), expected_stop_string);

        let mut detokenizer =
            IncrementalDetokenizer::from_request(&model.tokenizer, &prepared.prompt, &prepared.options).unwrap();
        assert_eq!(String::from_iter(ids.iter().map(|&id| detokenizer.push(id).unwrap())), expected_content);
        assert_eq!(detokenizer.stop_string(), expected_stop_string);
    }
}

#[test]
fn each_call_has_its_own_index_and_id() {
    let model = create_model(HERMES_CALLS);
    let ids = model.encode(&format!("{HERMES_CALL}\n{HERMES_CALL}"));
    let events = parse_tokens(&model.prepare(&create_tool_request()).unwrap(), &ids, FinishReason::Stop);

    let starts = Vec::from_iter(events.iter().filter_map(|event| match event {
        ChatEvent::ToolCallStart { index, id, .. } => Some((*index, id)),
        _ => None,
    }));
    assert!(matches!(starts[..], [(0, first_id), (1, second_id)] if first_id != second_id), "{starts:?}");
    assert_eq!(get_finish(&events).as_openai_str(), "tool_calls");
}

#[test]
fn python_escapes_become_json_escapes() {
    let model = create_model(XML_CALLS);
    let value = r#"['it\'s', "\x41\u00e9\ud83d\ude42\U0001f642\\", '"\d', True, None]"#;
    let response = format!("<tool_call>\n<function=write>\n<parameter=lines>\n{value}\n</parameter>\n</function>");
    let message = model.parse(&model.prepare(&create_tool_request()).unwrap(), &model.encode(&response));
    assert_eq!(list_calls(&message)[0]["arguments"], json!({ "lines": ["it's", "Aé🙂🙂\\", "\"\\d", true, null] }));
}

#[test]
fn type_of_a_tagged_value_follows_references_in_the_schema() {
    let definitions = json!({ "Code": { "anyOf": [{ "enum": ["7"] }, { "$ref": "#/$defs/Code" }] } });
    let properties =
        json!({ "code": { "$ref": "#/$defs/Code" }, "any": {}, "size": { "type": ["integer", "string"] } });
    let tool = json!({ "function": { "name": "f", "parameters": { "$defs": definitions, "properties": properties } } });
    let model = create_model(XML_CALLS);
    let prepared = model.prepare(&ChatRequest { tools: vec![tool], ..create_tool_request() }).unwrap();

    let arguments = ["code>\n7", "any>\n['a']", "other>\n[a]", "size>\ntrue"]
        .map(|argument| format!("<parameter={argument}\n</parameter>\n"));
    let message =
        model.parse(&prepared, &model.encode(&format!("<tool_call>\n<function=f>\n{}</function>", arguments.concat())));
    assert_eq!(
        list_calls(&message)[0]["arguments"],
        json!({ "code": "7", "any": ["a"], "other": "[a]", "size": "true" })
    );
}
