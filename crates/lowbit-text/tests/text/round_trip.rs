//! Renders responses through a template, and checks that parsing them gives back their calls, content and reasoning.

use lowbit_text::{ChatRequest, Message, PreparedChat, ReasoningEffort, ResponseStart};
use serde_json::{Value, json};

use crate::byte_model::{ByteModel, create_call, list_calls};
use crate::grammar::{check_acceptance, check_random_walks};

const CONTENT: &str = "Checking a < b, twice.";
const REASONING: &str = "The user needs {data}.\nSo <b>look</b> it up.";

pub fn create_tools() -> Vec<Value> {
    let describe = |json_type: &str| json!({ "type": json_type, "description": "A value" });
    let properties = json!({
        "path": describe("string"),
        "text": describe("string"),
        "count": describe("integer"),
        "ratio": describe("number"),
        "force": describe("boolean"),
        "owner": { "anyOf": [{ "type": "string" }, { "type": "null" }], "description": "A value" },
        "lines": describe("array"),
        "options": describe("object"),
    });
    [("write_file", properties.clone()), ("write", properties), ("get-time", json!({}))]
        .map(|(name, properties)| {
            let parameters = json!({ "type": "object", "properties": properties, "required": [] });
            json!({ "type": "function", "function": { "name": name, "description": "A tool", "parameters": parameters } })
        })
        .into()
}

pub fn create_tool_request() -> ChatRequest {
    ChatRequest { messages: vec![Message::user("Go.")], tools: create_tools(), ..ChatRequest::default() }
}

/// Checks the parser and the grammar of `model`, and describes the first failure.
pub fn check_round_trips(model: &ByteModel) -> Result<(), String> {
    check_responses(model, |prepared, ids| check_acceptance(model, prepared, ids))?;
    check_random_walks(model, &create_reasoning_request())
}

fn create_reasoning_request() -> ChatRequest {
    ChatRequest { reasoning_effort: Some(ReasoningEffort::High), ..create_tool_request() }
}

/// Renders each response, passes its tokens to `check_tokens`, and checks that they parse back to that response.
pub fn check_responses(
    model: &ByteModel,
    check_tokens: impl Fn(&PreparedChat, &[u32]) -> Result<(), String>,
) -> Result<(), String> {
    let request = create_reasoning_request();
    let prepared = model.prepare(&request).map_err(|error| error.to_string())?;
    let allows_parallel_calls = prepared.options.response.as_ref().unwrap().format.tool_calls.separator.is_some();

    for expected in
        list_responses().into_iter().filter(|response| allows_parallel_calls || response.tool_calls.len() < 2)
    {
        // A template may render a turn differently when it is the last. Either rendering can be the model's own.
        let results = vec![Message::new("tool", "Done."); expected.tool_calls.len()];
        let check_rendering = |following: &[Message]| {
            let ids =
                render_response(model, &request, &prepared, &[std::slice::from_ref(&expected), following].concat())?;
            check_tokens(&prepared, &ids)?;
            compare_response(&model.parse(&prepared, &ids), &expected, &model.decode(&ids))
        };
        check_rendering(&[]).or_else(|_| check_rendering(&results))?;
    }
    Ok(())
}

/// Checks that `actual` has the calls of `expected`, and the content and reasoning that its rendering `text` has.
fn compare_response(actual: &Message, expected: &Message, text: &str) -> Result<(), String> {
    // Some templates omit the reasoning, or the content beside a call, or render it where no model writes it.
    let precedes_calls = |part: &str| text.find(part).is_some_and(|offset| !text[..offset].contains("write"));
    let expected_content = if precedes_calls(CONTENT) { CONTENT } else { "" };
    let expected_reasoning = precedes_calls(REASONING).then_some(REASONING);

    // An answer is followed by the end of its turn, which is not an EOS token in the byte tokenizer.
    let is_content_equal =
        actual.content == expected_content || expected.tool_calls.is_empty() && actual.content.starts_with(CONTENT);
    let is_equal = list_calls(actual) == list_calls(expected)
        && is_content_equal
        && actual.reasoning.as_deref() == expected_reasoning;
    if is_equal { Ok(()) } else { Err(format!("{text:?} was parsed as {actual:?}")) }
}

fn list_responses() -> Vec<Message> {
    let simple = create_call("write_file", &json!({ "path": "a.txt" }));
    let empty = create_call("get-time", &json!({}));
    let scalars =
        create_call("write", &json!({ "count": -12, "ratio": 0.25, "force": true, "owner": null, "path": "" }));
    let nested = json!({ "mode": { "depth": [1, [2.5, false], { "x": null }], "label": "it's {a, b}: [c]" }, "filter[name]": {} });
    let containers = create_call("write", &json!({ "options": nested, "lines": ["a\nb", "\"q\"", 3, []] }));
    let json_like =
        create_call("write_file", &json!({ "path": "42", "text": r#"{"a": [1, true], "b": "c"}"#, "owner": "me" }));
    let markup = "  def f(x):\n\treturn re.match('\\d+', x) < 2\n\n<p>é 日本 🙂</p> <tool_call> </think> & \"end\"\n";
    let multiline = create_call("write_file", &json!({ "text": markup, "path": "true" }));

    let create_response = |calls: &[_]| Message { tool_calls: calls.to_vec(), ..Message::assistant("") };
    let mut responses = Vec::from_iter(
        [&simple, &empty, &scalars, &containers, &json_like, &multiline]
            .map(|call| create_response(std::slice::from_ref(call))),
    );
    let with_call = create_response(std::slice::from_ref(&simple));
    responses.extend([
        create_response(&[simple, empty, scalars]),
        Message { content: CONTENT.into(), ..with_call.clone() },
        Message { reasoning: Some(REASONING.into()), ..with_call },
        Message::assistant(CONTENT),
        Message { reasoning: Some(REASONING.into()), ..Message::assistant(CONTENT) },
    ]);
    responses
}

/// Returns the tokens that a model would generate for the first of `messages`: their rendering, less the prompt.
fn render_response(
    model: &ByteModel,
    request: &ChatRequest,
    prepared: &PreparedChat,
    messages: &[Message],
) -> Result<Vec<u32>, String> {
    let mut request = request.clone();
    request.messages.extend_from_slice(messages);
    request.template_variables.insert("add_generation_prompt".into(), false.into());
    let conversation = model.prepare(&request).map_err(|error| error.to_string())?.prompt;
    let conversation = model.decode(conversation.token_ids());
    let prompt = model.decode(prepared.prompt.token_ids());

    // A generation prompt may open or close a reasoning block that the rendered turn does not have.
    let spec = prepared.options.response.as_ref().unwrap();
    let reasoning = spec.format.reasoning.clone().unwrap_or_default();
    let strip_user_turn = |text: &str| text.rsplit_once("Go.").unwrap().1.to_owned();
    let (prompt, conversation) = (strip_user_turn(&prompt), strip_user_turn(&conversation));
    let header = match spec.start {
        ResponseStart::BeforeReasoning | ResponseStart::InContent => &prompt,
        _ => prompt.trim_end().trim_end_matches(&reasoning.end).trim_end().trim_end_matches(&reasoning.start),
    };
    let common_count = model
        .encode(header)
        .iter()
        .zip(model.encode(&conversation))
        .take_while(|&(&left, right)| left == right)
        .count();
    let turn = model.decode(&model.encode(&conversation)[common_count..]);

    let unopened_turn = turn.trim_start().strip_prefix(&reasoning.start).unwrap_or(&turn);
    let is_closed = unopened_turn.trim_start().starts_with(&reasoning.end) || turn.contains(REASONING);
    Ok(model.encode(&match spec.start {
        ResponseStart::InReasoning if is_closed => unopened_turn.into(),
        ResponseStart::InReasoning => format!("{}{unopened_turn}", reasoning.end),
        ResponseStart::AfterReasoning if is_closed => turn.split_once(&reasoning.end).unwrap().1.into(),
        _ => turn,
    }))
}
