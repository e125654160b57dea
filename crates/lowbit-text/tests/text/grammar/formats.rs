//! A format for each kind of syntax that the grammar handles, and a writer of calls in any format.

use lowbit_text::{
    ArgumentFormat, ChatFormat, Delimiters, JsonType, Pattern, PatternPart, TaggedArguments, Tokenizer, ToolCallFormat,
};
use serde_json::Value;

use crate::byte_model::ByteModel;

/// Each `<|tag|>` here is a special token. `<|unused|>` is in no delimiter.
const SPECIAL_TOKENS: &str = "<|call|><|end|><|think|><|text|><|sep|><|q|><|unused|>";

pub fn create_tokenizer() -> Tokenizer {
    ByteModel::new(SPECIAL_TOKENS).tokenizer
}

/// Returns each format with its name.
pub fn list_formats() -> Vec<(&'static str, ChatFormat)> {
    let text_reasoning = Some(Delimiters::new("<think>", "</think>"));
    let special_reasoning = Some(Delimiters::new("<|think|>", "<|end|>"));
    let create_format = |reasoning: &Option<Delimiters>, tool_calls| ChatFormat {
        reasoning: reasoning.clone(),
        content: Delimiters::default(),
        commentary: None,
        tool_calls,
    };

    let bare_json = create_calls("", r#"{"name": "@", "parameters": "#, ArgumentFormat::Json, "", "}");
    let list = create_calls("[CALLS ]", r#"[CALLS ][{"id": "$", "@": "#, ArgumentFormat::Json, r#"}, {"@": "#, "}]");
    let xml_tags = create_tags("<parameter=", ">\n", ">\n", "\n</parameter>\n", "");
    let xml = create_calls("<f", "<f=@>\n", xml_tags, "</f>\n<f=@>\n", "</f>");
    let typed_tags = create_tags("<<|q|>p k=\"", "\" raw>", "\" json>", "</<|q|>p>", ";");
    let typed = create_calls("<<|q|>calls>", "<<|q|>calls>@", typed_tags, "<|sep|>@", "<|end|>");
    let python = create_calls("<|call|>", "<|call|>[@(", ArgumentFormat::Python, "), @(", ")]");
    let unquoted = ArgumentFormat::Unquoted { quote: "<|q|>".into() };
    let gemma = create_calls("<|call|>", "<|call|>call:@", unquoted, "<|sep|><|call|>call:@", "<|sep|>");
    let mut harmony = create_calls("", "<|sep|>commentary to=@ json<|text|>", ArgumentFormat::Json, "", "");
    harmony.openings.push(parse_pattern("to=@<|sep|>commentary<|text|>"));
    let indexed = create_calls("<|call|>", "<|call|>@:#<|sep|>", ArgumentFormat::Json, "<|call|>@:#<|sep|>", "");

    vec![
        ("hermes", create_format(&text_reasoning, ToolCallFormat::hermes())),
        ("bare JSON", create_format(&None, bare_json)),
        ("list", create_format(&Some(Delimiters::new("[think]", "[/think]")), list)),
        ("XML", create_format(&text_reasoning, xml)),
        ("typed tags", create_format(&special_reasoning, typed)),
        ("Python", create_format(&None, python)),
        ("unquoted", create_format(&special_reasoning, gemma)),
        (
            "channels",
            ChatFormat {
                reasoning: Some(Delimiters::new("<|sep|>analysis<|text|>", "<|end|><|think|>assistant")),
                content: Delimiters::new("<|sep|>final<|text|>", ""),
                commentary: Some(Delimiters::new("<|sep|>commentary<|text|>", "<|end|><|think|>assistant")),
                tool_calls: harmony,
            },
        ),
        (
            "delimited content",
            ChatFormat {
                content: Delimiters::new("<|text|>", "<|end|>"),
                ..create_format(&special_reasoning, indexed)
            },
        ),
    ]
}

/// Writes `calls`, each of which is a name and its arguments.
pub fn write_calls(format: &ToolCallFormat, calls: &[(&str, &Value)]) -> String {
    let mut text = String::new();
    for (index, (name, arguments)) in calls.iter().enumerate() {
        let header = format.separator.as_ref().filter(|_| index > 0).unwrap_or(&format.openings[0]);
        text += &write_pattern(header, name);
        text += &write_arguments(&format.arguments, arguments);
    }
    text + &write_pattern(&format.closing, "")
}

/// Returns the delimiters of `format`, which random bytes would never spell.
pub fn list_fragments(format: &ChatFormat, function_name: &str) -> Vec<String> {
    let calls = &format.tool_calls;
    let patterns = calls.openings.iter().chain(&calls.separator).chain([&calls.closing]);
    let mut fragments = Vec::from_iter(patterns.map(|pattern| write_pattern(pattern, function_name)));
    let blocks = format.reasoning.iter().chain(&format.commentary).chain([&format.content]);
    fragments.extend(blocks.flat_map(|block| [block.start.clone(), block.end.clone()]));
    match &calls.arguments {
        ArgumentFormat::Tagged(tags) => fragments.extend([tags.value_end.clone(), tags.value_starts[0].1.clone()]),
        ArgumentFormat::Unquoted { quote } => fragments.extend([quote.clone(), ":".into()]),
        ArgumentFormat::Python => fragments.extend(["=", "\")", "')"].map(String::from)),
        ArgumentFormat::Json => {}
    }
    fragments
}

/// In the patterns, `@` is the name, `$` an ID and `#` an index. An empty `trigger` or `separator` is absent.
fn create_calls(
    trigger: &str,
    opening: &str,
    arguments: ArgumentFormat,
    separator: &str,
    closing: &str,
) -> ToolCallFormat {
    ToolCallFormat {
        triggers: Vec::from_iter((!trigger.is_empty()).then(|| trigger.to_owned())),
        openings: vec![parse_pattern(opening)],
        arguments,
        separator: (!separator.is_empty()).then(|| parse_pattern(separator)),
        closing: parse_pattern(closing),
    }
}

fn create_tags(key_start: &str, string_start: &str, other_start: &str, end: &str, separator: &str) -> ArgumentFormat {
    let select_start = |json_type| if json_type == JsonType::String { string_start } else { other_start };
    ArgumentFormat::Tagged(TaggedArguments {
        key_start: key_start.into(),
        value_starts: JsonType::ALL.map(|json_type| (json_type, select_start(json_type).into())).into(),
        value_end: end.into(),
        separator: separator.into(),
        has_cdata: false,
    })
}

fn parse_pattern(text: &str) -> Pattern {
    let mut pattern = Vec::new();
    for character in text.chars() {
        match (character, pattern.last_mut()) {
            ('@', _) => pattern.push(PatternPart::Name),
            ('$', _) => pattern.push(PatternPart::Id),
            ('#', _) => pattern.push(PatternPart::Index),
            (_, Some(PatternPart::Literal(literal))) => literal.push(character),
            _ => pattern.push(PatternPart::Literal(character.into())),
        }
    }
    pattern
}

fn write_pattern(pattern: &Pattern, name: &str) -> String {
    String::from_iter(pattern.iter().map(|part| match part {
        PatternPart::Literal(text) => text,
        PatternPart::Name => name,
        PatternPart::Id | PatternPart::Index => "0",
    }))
}

fn write_arguments(format: &ArgumentFormat, arguments: &Value) -> String {
    let members = arguments.as_object().unwrap().iter();
    match format {
        ArgumentFormat::Json => arguments.to_string(),
        ArgumentFormat::Python => Vec::from_iter(members.map(|(key, value)| format!("{key}={value}"))).join(", "),
        ArgumentFormat::Unquoted { quote } => write_unquoted(arguments, quote),
        ArgumentFormat::Tagged(tags) => {
            let write_member = |(key, value): (&String, &Value)| {
                let start = tags.get_value_start(JsonType::from_value(value));
                let text = value.as_str().map_or(value.to_string(), String::from);
                format!("{}{key}{start}{text}{}", tags.key_start, tags.value_end)
            };
            Vec::from_iter(members.map(write_member)).join(&tags.separator)
        }
    }
}

fn write_unquoted(value: &Value, quote: &str) -> String {
    match value {
        Value::String(text) => format!("{quote}{text}{quote}"),
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(|item| write_unquoted(item, quote))).join(","))
        }
        Value::Object(members) => {
            let members = members.iter().map(|(key, value)| format!("{key}:{}", write_unquoted(value, quote)));
            format!("{{{}}}", Vec::from_iter(members).join(","))
        }
        _ => value.to_string(),
    }
}
