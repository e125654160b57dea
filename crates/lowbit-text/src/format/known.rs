//! The parts of formats that cannot be inferred from what a template renders. Probing selects among them.

use super::Delimiters;
use super::tool_calls::{ArgumentFormat, Pattern, PatternPart, ToolCallFormat, surround_name};

/// The start and end delimiters of a model's reasoning and content. Both are empty for a block that has none.
pub struct BlockLayout {
    pub reasoning: [&'static str; 2],
    pub content: [&'static str; 2],
}

const UNDELIMITED: [&str; 2] = ["", ""];
const HARMONY_CONTENT_START: &str = "<|channel|>final<|message|>";
const HARMONY_MESSAGE_END: &str = "<|end|><|start|>assistant";
const MUSE_CONTENT_START: &str = "to=user<|message|>";
const MUSE_MESSAGE_END: &str = "<|eom|><|start|>assistant";

/// Layouts that delimit the content come first, because they are the more specific match.
pub const BLOCK_LAYOUTS: &[BlockLayout] = &[
    // Harmony (gpt-oss)
    BlockLayout {
        reasoning: ["<|channel|>analysis<|message|>", HARMONY_MESSAGE_END],
        content: [HARMONY_CONTENT_START, ""],
    },
    // Muse
    BlockLayout { reasoning: ["to=self<|message|>", MUSE_MESSAGE_END], content: [MUSE_CONTENT_START, ""] },
    // Kimi K3
    BlockLayout {
        reasoning: ["<|open|>think<|sep|>", "<|close|>think<|sep|>"],
        content: ["<|open|>response<|sep|>", "<|close|>response<|sep|>"],
    },
    // Command R7B, and Cohere's later models
    BlockLayout {
        reasoning: ["<|START_THINKING|>", "<|END_THINKING|>"],
        content: ["<|START_RESPONSE|>", "<|END_RESPONSE|>"],
    },
    BlockLayout { reasoning: ["<|START_THINKING|>", "<|END_THINKING|>"], content: ["<|START_TEXT|>", "<|END_TEXT|>"] },
    // Solar Open
    BlockLayout { reasoning: ["<|think|>", "<|end|><|begin|>assistant"], content: ["<|content|>", "<|end|>"] },
    // Olala
    BlockLayout {
        reasoning: ["<|channel_start|>analysis<|content|>", "<|channel_end|>"],
        content: ["<|channel_start|>final<|content|>", "<|channel_end|>"],
    },
    // Inkling 2, and Inkling, whose generation prompt has the first header
    BlockLayout {
        reasoning: ["<|message_model|><|content_thinking|>", "<|end_message|>"],
        content: ["<|message_model|><|content_text|>", "<|end_message|>"],
    },
    BlockLayout {
        reasoning: ["<|content_thinking|>", "<|end_message|><|message_model|>"],
        content: ["<|content_text|>", "<|end_message|>"],
    },
    // Functionary 3.2
    BlockLayout { reasoning: UNDELIMITED, content: ["all\n", ">>>"] },
    // Gemma 4
    BlockLayout { reasoning: ["<|channel>thought", "<channel|>"], content: UNDELIMITED },
    // Mistral
    BlockLayout { reasoning: ["[THINK]", "[/THINK]"], content: UNDELIMITED },
    // Apertus
    BlockLayout { reasoning: ["<|inner_prefix|>", "<|inner_suffix|>"], content: UNDELIMITED },
    // Apriel
    BlockLayout { reasoning: ["Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"], content: UNDELIMITED },
    // DeepSeek, Qwen and most others
    BlockLayout { reasoning: ["<think>", "</think>"], content: UNDELIMITED },
];

/// Returns the delimiters of the commentary channel, for the formats whose content starts with `content_start`.
pub fn find_commentary_delimiters(content_start: &str) -> Option<Delimiters> {
    match content_start {
        HARMONY_CONTENT_START => Some(Delimiters::new("<|channel|>commentary<|message|>", HARMONY_MESSAGE_END)),
        MUSE_CONTENT_START => Some(Delimiters::new("to=commentary<|message|>", MUSE_MESSAGE_END)),
        _ => None,
    }
}

/// Granite 3.3 delimits its content only in thinking mode, whose system prompt names these two tags side by side.
pub const PROMPTED_CONTENT_DELIMITERS: [&str; 2] = ["<response>", "</response>"];

/// Returns the formats of models whose templates list tools, but leave earlier calls to the message's content.
pub fn list_unrendered_call_formats() -> [ToolCallFormat; 3] {
    // Granite 3.1 is prompted to write the special token, and usually spells the second tag instead.
    let granite_3 = ToolCallFormat::from_json_objects(&["<|tool_call|>", "<tool_call>"], "[", ", ", "]");
    let lfm_2 = ToolCallFormat {
        triggers: vec!["<|tool_call_start|>".into()],
        openings: vec![surround_name("<|tool_call_start|>[", "(")],
        arguments: ArgumentFormat::Python,
        separator: Some(surround_name("), ", "(")),
        closing: vec![PatternPart::Literal(")]<|tool_call_end|>".into())],
    };
    [granite_3, lfm_2, ToolCallFormat::hermes()]
}

/// Returns the other openings that a model generates, if its template renders `opening`.
pub fn list_alternative_openings(opening: &[PatternPart]) -> Vec<Pattern> {
    const LLAMA_3_SUFFIX: &str = r#"", "parameters": "#;
    const HARMONY_PREFIX: &str = "to=functions.";

    match opening {
        [PatternPart::Literal(prefix), ..] if prefix == HARMONY_PREFIX => {
            let channel_first = format!("<|channel|>commentary {HARMONY_PREFIX}");
            vec![
                surround_name(&channel_first, " <|constrain|>json<|message|>"),
                surround_name(&channel_first, " json<|message|>"),
                surround_name(HARMONY_PREFIX, "<|channel|>commentary <|constrain|>json<|message|>"),
            ]
        }
        // In Inkling and Solar Open, calls that follow content need a header of their own, and other calls do not.
        [PatternPart::Literal(header), remainder @ ..] if header == "<|message_model|>" => vec![remainder.to_vec()],
        [PatternPart::Literal(prefix), remainder @ ..] if prefix == "<|tool_calls|><|tool_call:begin|>" => {
            vec![[&[PatternPart::Literal(format!("<|begin|>assistant{prefix}"))][..], remainder].concat()]
        }
        _ if opening == surround_name(r#"{"name": ""#, LLAMA_3_SUFFIX) => {
            let prefixes = [
                r#"<|python_tag|>{"name": ""#,
                r#"{"type": "function", "name": ""#,
                r#"<|python_tag|>{"type": "function", "name": ""#,
            ];
            prefixes.map(|prefix| surround_name(prefix, LLAMA_3_SUFFIX)).into()
        }
        _ => Vec::new(),
    }
}
