//! Conversations that a template cannot render as they are, and the selection of a named template.

use lowbit_text::{ChatRequest, Message, ToolCall, ToolChoice};
use serde_json::json;

use crate::byte_model::{ByteModel, create_call};
use crate::round_trip::create_tool_request;
use crate::templates::{CONTENT, HERMES_CALLS, TOOL_LIST, build_template};

const PLAIN_TURNS: &str =
    "{% for message in messages %}<|turn|>{{ message.role }}:{{ message.content }}</s>{% endfor %}";

fn create_tool_loop(call_ids: [&str; 2]) -> ChatRequest {
    let create_numbered_call =
        |index: usize| ToolCall { id: call_ids[index].into(), ..create_call("f", &json!({ "a": index })) };
    let messages = vec![
        Message::user("Go."),
        Message { tool_calls: vec![create_numbered_call(0), create_numbered_call(1)], ..Message::assistant("") },
        Message::tool(call_ids[1], "one"),
        Message::tool(call_ids[0], "zero"),
    ];
    ChatRequest { messages, tools: vec![json!({ "function": { "name": "f" } })], ..ChatRequest::default() }
}

#[test]
fn template_without_tools_or_a_system_role_gets_the_generic_description() {
    let alternation = "{% for message in messages %}\
        {{ raise_exception('roles') if message.role != loop.cycle('user', 'assistant') }}{% endfor %}";
    let model = ByteModel::new(&[alternation, PLAIN_TURNS].concat());
    let mut request = create_tool_loop(["x", "y"]);
    request.messages.insert(0, Message::system("Be exact."));
    request.messages.push(Message::user("Next."));

    let expected = "<|turn|>user:Be exact.\n\nYou can call these functions:\n<tools>\n{\"function\":{\"name\":\"f\"}}\n</tools>\n\n\
        To call one, write:\n<tool_call>\n{\"name\": \"its name\", \"arguments\": {\"a parameter\": \"its value\"}}\n</tool_call>\n\nGo.</s>\
        <|turn|>assistant:<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 0}}\n</tool_call>\n\
        <tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": 1}}\n</tool_call></s>\
        <|turn|>user:<tool_response>\none\n</tool_response>\n<tool_response>\nzero\n</tool_response>\n\nNext.</s>";
    assert_eq!(model.render(&request), expected);
}

#[test]
fn control_tokens_in_every_field_are_encoded_as_text() {
    const TAG: &str = "<|tool_call|>";
    let call =
        ToolCall { id: TAG.into(), name: TAG.into(), arguments: r#"{"\u003c|tool_call|>": "<|tool_call|>"}"#.into() };
    let response = Message { reasoning: Some(TAG.into()), tool_calls: vec![call], ..Message::assistant(TAG) };
    let request = ChatRequest {
        messages: vec![Message::user(TAG), response, Message::tool(TAG, TAG)],
        tools: vec![json!({ "function": { "name": "f", "description": TAG } })],
        ..ChatRequest::default()
    };
    let model = ByteModel::new(&build_template(&["{# <|tool_call|> #}{{ message.reasoning }}", CONTENT], ""));

    // The only real tag is the one that lowbit writes before the call.
    let prompt = model.prepare(&request).unwrap().prompt;
    assert_eq!(prompt.token_ids().iter().filter(|&&id| id == model.encode(TAG)[0]).count(), 1);
    assert_eq!(model.decode(prompt.token_ids()).matches(TAG).count(), 9);
}

#[test]
fn later_system_messages_become_user_messages_if_the_template_rejects_them() {
    let check =
        "{% for message in messages[1:] if message.role == 'system' %}{{ raise_exception('late') }}{% endfor %}";
    let messages = [("developer", "a"), ("developer", "b"), ("user", "c"), ("system", "d")]
        .map(|(role, text)| Message::new(role, text));
    let request = ChatRequest::from(&messages[..]);

    let strict_prompt = ByteModel::new(&[check, PLAIN_TURNS].concat()).render(&request);
    assert_eq!(strict_prompt, "<|turn|>system:a\n\nb</s><|turn|>user:c</s><|turn|>user:d</s>");
    let lenient_prompt = ByteModel::new(PLAIN_TURNS).render(&request);
    assert_eq!(lenient_prompt, "<|turn|>system:a</s><|turn|>system:b</s><|turn|>user:c</s><|turn|>system:d</s>");
}

#[test]
fn system_message_survives_a_template_that_attaches_it_to_a_final_user_message() {
    let turn = "{% if message.role != 'system' %}{{ message.content }}{% endif %}\
        {{ '+' + messages[0].content if loop.last and message.role == 'user' and messages[0].role == 'system' }}";
    let model = ByteModel::new(&build_template(&[HERMES_CALLS], "").replace(CONTENT, turn));
    let mut request = create_tool_loop(["x", "y"]);
    request.messages.insert(0, Message::system("Be exact."));

    assert!(model.render(&request).contains("user:Be exact.</s><|turn|>user:Go.</s>"));
    request.messages.truncate(2);
    assert!(model.render(&request).contains("user:Go.+Be exact.</s>"));
}

#[test]
fn parallel_calls_are_split_for_a_template_that_renders_one() {
    let turn = "{% for call in calls[:1] %}<|call|>{{ call.name }} {{ call.arguments | tojson }}{% endfor %}";
    let prompt = ByteModel::new(&build_template(&[turn], "")).render(&create_tool_loop(["x", "y"]));
    let expected = "assistant:<|call|>f {\"a\": 0}</s><|turn|>tool:zero</s><|turn|>assistant:<|call|>f {\"a\": 1}</s><|turn|>tool:one</s>";
    assert!(prompt.contains(expected), "{prompt}");
}

#[test]
fn call_ids_are_replaced_only_if_the_template_rejects_them() {
    let render_ids = |check: &str, call_ids| {
        let source = [
            TOOL_LIST,
            "{% for message in messages %}|{{ message.content }} {{ message.tool_call_id }}{% for call in message.tool_calls or [] %}",
            check,
            "<|call|>{{ call.id }}:{{ call.function | tojson }}{% endfor %}{% endfor %}",
        ];
        ByteModel::new(&source.concat()).render(&create_tool_loop(call_ids))
    };
    let length_check = "{{ raise_exception('length') if call.id | length != 9 }}";

    assert!(render_ids("", ["toolu_a", "toolu_b"]).ends_with("|one toolu_b|zero toolu_a"));
    assert!(render_ids(length_check, ["toolu_a", "toolu_b"]).ends_with("|one call00001|zero call00000"));
    assert!(render_ids(length_check, ["", ""]).ends_with("|one call00000|zero call00001"));
}

#[test]
fn truncated_arguments_in_the_history_are_rendered_as_a_string() {
    let mut request = create_tool_loop(["x", "y"]);
    request.messages[1].tool_calls[1].arguments = r#"{"a": "b"#.into();
    let prompt = ByteModel::new(&build_template(&[CONTENT, HERMES_CALLS], "")).render(&request);
    assert!(prompt.contains(r#""arguments": {"invalid_json": "{\"a\": \"b"}}"#), "{prompt}");
}

#[test]
fn omitted_description_is_filled_in_if_the_template_needs_it() {
    let list = "{% for tool in tools or [] %}{{ tool.function.name + ': ' + tool.function.description }};{% endfor %}";
    let source = build_template(&[CONTENT, HERMES_CALLS], "").replace(TOOL_LIST, list);
    assert!(ByteModel::new(&source).render(&create_tool_loop(["x", "y"])).starts_with("f: ;<|turn|>user"));
}

#[test]
fn lists_in_a_namespace_can_be_modified() {
    let source = "{% set state = namespace(roles=[], count=2) %}{% for message in messages %}\
        {% set _ = state.roles.append(message.role) %}{% endfor %}{{ state.roles.pop(0) }} {{ state.roles + [state.count] }}";
    let messages = [Message::user("a"), Message::assistant("b")];
    assert_eq!(ByteModel::new(source).template.render(&messages).unwrap(), "user ['assistant', 2]");
}

#[test]
fn final_message_is_continued() {
    let model = ByteModel::new(&build_template(&["{{ message.content | trim }}"], "<think>{# </think> #}"));
    let messages = vec![Message::user("Go."), Message::assistant("It is ")];
    let mut request = ChatRequest { messages, continue_final_message: true, ..ChatRequest::default() };

    assert_eq!(model.render(&request), "<|turn|>user:Go.</s><|turn|>assistant:It is ");
    assert_eq!(model.parse(&model.prepare(&request).unwrap(), &model.encode(" so.")), Message::assistant(" so."));
    request.messages.pop();
    assert!(model.prepare(&request).is_err_and(|error| error.to_string().contains("must be the assistant's")));
}

#[test]
fn template_named_tool_use_renders_requests_that_have_tools() {
    let tool_use = build_template(&[CONTENT, HERMES_CALLS], "");
    let templates =
        json!([{ "name": "default", "template": PLAIN_TURNS }, { "name": "tool_use", "template": tool_use }]);
    let config = json!({ "eos_token": "</s>", "chat_template": templates }).to_string();
    let as_list = [("tokenizer_config.json", config.as_str())];
    let as_files = [("chat_template.jinja", PLAIN_TURNS), ("additional_chat_templates/tool_use.jinja", &tool_use)];

    for files in [&as_list[..], &as_files] {
        let model = ByteModel::from_files(&tool_use, files).unwrap();
        assert_eq!(model.render(&create_tool_request()), ByteModel::new(&tool_use).render(&create_tool_request()));
        let without_tools = ChatRequest { tool_choice: ToolChoice::None, ..create_tool_request() };
        assert_eq!(model.render(&without_tools), "<|turn|>user:Go.</s>");
    }
}

#[test]
fn invalid_tools_are_rejected() {
    let model = ByteModel::new(PLAIN_TURNS);
    let tool = json!({ "function": { "name": "f" } });
    for (tools, tool_choice, expected) in [
        (
            vec![json!({ "function": { "name": "a b" } })],
            ToolChoice::Auto,
            "tools[0]: each function needs a unique name",
        ),
        (vec![tool.clone(); 2], ToolChoice::Auto, "tools[1]: each function needs a unique name"),
        (
            vec![json!({ "function": { "name": "f", "parameters": 1 } })],
            ToolChoice::Auto,
            "tools[0]: function.parameters",
        ),
        (vec![tool.clone(); 513], ToolChoice::Auto, "at most 512 tools"),
        (vec![tool], ToolChoice::Function("g".into()), "not listed in tools"),
        (Vec::new(), ToolChoice::Required, "not listed in tools"),
    ] {
        let result = model.prepare(&ChatRequest { tools, tool_choice, ..create_tool_request() });
        assert!(result.is_err_and(|error| error.to_string().contains(expected)), "{expected}");
    }
}
