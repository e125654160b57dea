//! Each kind of tool-call syntax is inferred from a template, and its calls are parsed back.

use lowbit_text::{ArgumentFormat, ChatRequest, Message, ToolCallFormat};
use serde_json::json;

use crate::byte_model::{ByteModel, create_call, list_calls};
use crate::grammar::check_acceptance;
use crate::round_trip::{check_responses, check_round_trips, create_tool_request, create_tools};
use crate::templates::{CONTENT, HERMES_CALLS, THINK_BLOCK, TOOL_LIST, XML_CALLS, build_template};

/// Checks the round trip of a template whose assistant's turn is `parts`, and returns the inferred format.
fn infer_format(parts: &[&str]) -> ToolCallFormat {
    let model = ByteModel::new(&build_template(parts, ""));
    check_round_trips(&model).unwrap();
    model.prepare(&create_tool_request()).unwrap().options.response.unwrap().format.tool_calls.clone()
}

#[test]
fn hermes_format_is_inferred() {
    assert_eq!(infer_format(&[THINK_BLOCK, CONTENT, HERMES_CALLS]), ToolCallFormat::hermes());
}

#[test]
fn json_formats_are_inferred() {
    let list_with_ids = "{% if calls %}[CALLS][{% for call in message.tool_calls %}{{ ', ' if not loop.first }}\
        {{ dict(call.function, id=call.id) | tojson }}{% endfor %}]{% endif %}";
    let names_as_keys = "{% if calls %}<|calls|>[{% for call in calls %}{{ ', ' if not loop.first }}\
        {{ {call.name: call.arguments} | tojson(indent=2) }}{% endfor %}]<|done|>{% endif %}";
    let name_outside = "{% for call in message.tool_calls or [] %}[CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}\
        [ARGS]{{ call.function.arguments | tojson }}{% endfor %}";
    let text_arguments = "{% for call in calls %}<｜call｜>function<｜sep｜>{{ call.name + '\\n```json\\n' + call.arguments }}\n\
        ```<｜end｜>{% endfor %}";
    let name_in_id = "{% for call in message.tool_calls or [] %}<|call|>{{ call.id }}<|arguments|>\
        {{ call.function.arguments | tojson }}<|end|>{% endfor %}";

    for (calls, trigger) in [
        (list_with_ids, "[CALLS]"),
        (names_as_keys, "<|calls|>"),
        (name_outside, "[CALLS]"),
        (text_arguments, "<｜call｜>"),
        (name_in_id, "<|call|>"),
    ] {
        let format = infer_format(&[CONTENT, calls]);
        assert_eq!((format.triggers, format.arguments), (vec![trigger.to_owned()], ArgumentFormat::Json), "{calls}");
        assert!(format.separator.is_some(), "{calls}");
    }
}

#[test]
fn tagged_formats_are_inferred() {
    let key_and_value_tags = "{% for call in calls %}<tool_call>{{ call.name }}{% for key, value in call.arguments | items %}\
        <key>{{ key }}</key><value>{{ value if value is string else value | tojson }}</value>{% endfor %}</tool_call>{% endfor %}";
    let typed_tags = "{% if calls %}<｜ML｜>calls:{% for call in calls %} invoke {{ call.name }}:\
        {% for key, value in call.arguments | items %}<arg name=\"{{ key }}\" string=\"{{ (value is string) | tojson }}\">\
        {{ value if value is string else value | tojson }}</arg>{% endfor %}{% endfor %}.{% endif %}";

    let cdata = "{% for call in calls %}<call name=\"{{ call.name }}\">{% for key, value in call.arguments | items %}\
        <arg name=\"{{ key }}\">{{ '<![CDATA[' + value + ']]>' if value is string and '<' in value else value }}</arg>\
        {% endfor %}</call>{% endfor %}";

    for (calls, value_end) in
        [(XML_CALLS, "\n</parameter>\n"), (key_and_value_tags, "</value>"), (typed_tags, "</arg>"), (cdata, "</arg>")]
    {
        let ArgumentFormat::Tagged(tags) = infer_format(&[THINK_BLOCK, CONTENT, calls]).arguments else {
            panic!("{calls}")
        };
        assert_eq!(tags.value_end, value_end);
    }
}

#[test]
fn python_format_is_inferred() {
    let calls = "{% if calls %}<|calls|>[{% for call in calls %}{{ ', ' if not loop.first }}{{ call.name }}(\
        {% for key, value in call.arguments | items %}{{ ', ' if not loop.first }}{{ key }}=\
        {{ \"'\" + value + \"'\" if value is string else value }}{% endfor %}){% endfor %}]<|done|>{% endif %}";
    // The parser looks ahead to tell an unescaped quote from the end of a string, which the grammar's lexer cannot.
    check_responses(&ByteModel::new(&build_template(&[CONTENT, calls], "")), |_, _| Ok(())).unwrap();

    let escaped_calls = calls.replace(r#""'" + value + "'""#, "value | tojson");
    assert_eq!(infer_format(&[CONTENT, &escaped_calls]).arguments, ArgumentFormat::Python);
}

#[test]
fn unquoted_format_is_inferred() {
    let calls = "{% macro write(value) %}{% if value is string %}<|\"|>{{ value }}<|\"|>{% elif value is mapping %}{{ '{' }}\
        {% for key, item in value | dictsort %}{{ ',' if not loop.first }}{{ key }}:{{ write(item) }}{% endfor %}}\
        {% elif value is sequence %}[{% for item in value %}{{ ',' if not loop.first }}{{ write(item) }}{% endfor %}]\
        {% else %}{{ value | tojson }}{% endif %}{% endmacro %}\
        {% for call in calls %}<|call>call:{{ call.name }}{{ write(call.arguments) }}<call|>{% endfor %}";
    assert_eq!(infer_format(&[CONTENT, calls]).arguments, ArgumentFormat::Unquoted { quote: "<|\"|>".into() });
}

#[test]
fn bare_json_is_a_call_only_at_the_start_and_for_a_listed_function() {
    let turn = "{% if calls | length > 1 %}{{ raise_exception('one call') }}{% elif calls %}\
        {{ {'name': calls[0].name, 'parameters': calls[0].arguments} | tojson }}{% else %}{{ message.content }}{% endif %}";
    let format = infer_format(&[turn]);
    assert_eq!((format.triggers.len(), format.separator), (0, None));

    let model = ByteModel::new(&(build_template(&[turn], "") + "{# <|python_tag|> #}"));
    let prepared = model.prepare(&create_tool_request()).unwrap();
    let parse = |text| model.parse(&prepared, &model.encode(text));
    for text in [r#"{"name": "Ada", "parameters": {}}"#, r#"Use {"name": "write", "parameters": {}}"#] {
        assert_eq!(parse(text), Message::assistant(text));
    }
    assert_eq!(
        parse(r#"<|python_tag|>{"name": "write", "parameters": {}}"#).tool_calls,
        [create_call("write", &json!({}))]
    );
}

#[test]
fn harmony_accepts_the_recipient_on_either_side_of_the_channel() {
    let source = [
        TOOL_LIST,
        "{% for message in messages %}<|start|>{{ message.role }}{% if message.thinking %}<|channel|>analysis<|message|>\
        {{ message.thinking }}<|end|><|start|>assistant{% endif %}{% if message.tool_calls %}\
        {% set call = message.tool_calls[0].function %} to=functions.{{ call.name }}<|channel|>commentary json<|message|>\
        {{ call.arguments | tojson }}</s>{% elif message.role == 'assistant' %}<|channel|>final<|message|>{{ message.content }}</s>\
        {% else %}<|message|>{{ message.content }}<|end|>{% endif %}{% endfor %}\
        {% if add_generation_prompt %}<|start|>assistant{% endif %}{# <|constrain|> #}",
    ];
    let model = ByteModel::new(&source.concat());
    check_round_trips(&model).unwrap();

    let response = "<|channel|>analysis<|message|>Write it.<|end|><|start|>assistant\
        <|channel|>commentary<|message|>Writing.<|end|><|start|>assistant\
        <|channel|>commentary to=functions.write <|constrain|>json<|message|>{\"count\":1}";
    let message = model.parse(&model.prepare(&create_tool_request()).unwrap(), &model.encode(response));
    assert_eq!((message.reasoning.as_deref(), message.content.as_str()), (Some("Write it."), "Writing."));
    assert_eq!(list_calls(&message), json!([{ "name": "write", "arguments": { "count": 1 } }]));
}

#[test]
fn granite_3_may_spell_its_trigger_instead_of_writing_the_special_token() {
    let model = ByteModel::new(&build_template(&["{# <|tool_call|> #}", CONTENT], ""));
    let prepared = model.prepare(&create_tool_request()).unwrap();

    for trigger in ["<|tool_call|>", "<tool_call>"] {
        let ids = model.encode(&format!(r#"Now. {trigger}[{{"name": "write", "arguments": {{}}}}]"#));
        check_acceptance(&model, &prepared, &ids).unwrap();
        let expected = Message { tool_calls: vec![create_call("write", &json!({}))], ..Message::assistant("Now.") };
        assert_eq!(model.parse(&prepared, &ids), expected);
        assert!(check_acceptance(&model, &prepared, &model.encode(&format!("{trigger}[{{\"other"))).is_err());
    }
}

#[test]
fn template_that_only_lists_tools_gets_the_format_that_it_or_the_vocabulary_names() {
    for (tag, expected) in [
        (
            "<|tool_call|>",
            r#"<|tool_call|>[{"name": "write", "arguments": {"force": true}}, {"name": "get-time", "arguments": {}}]"#,
        ),
        ("<|tool_call_start|>", "<|tool_call_start|>[write(force=True), get-time()]<|tool_call_end|>"),
    ] {
        let source = build_template(&[CONTENT], "");
        let model = ByteModel::from_files(&format!("<|turn|>{tag}"), &[("chat_template.jinja", &source)]).unwrap();
        let tool_calls = vec![create_call("write", &json!({ "force": true })), create_call("get-time", &json!({}))];
        let response = Message { tool_calls, ..Message::assistant("") };
        let messages = vec![Message::user("Go."), response.clone(), Message::new("tool", "1")];
        let request = ChatRequest { messages, tools: create_tools(), ..ChatRequest::default() };

        let prompt = model.render(&request);
        assert!(prompt.ends_with(&format!("assistant:{expected}</s><|turn|>tool:1</s><|turn|>assistant:")), "{prompt}");
        assert!(!prompt.contains("You can call these functions"));
        let prepared = model.prepare(&request).unwrap();
        assert!(prepared.prompt.token_ids().contains(&model.encode(tag)[0]), "{tag} was escaped");
        assert_eq!(list_calls(&model.parse(&prepared, &model.encode(expected))), list_calls(&response));
    }
}
