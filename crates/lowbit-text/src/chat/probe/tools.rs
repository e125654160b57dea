//! Detects which of tools, tool calls and tool results a template renders, and in which format.

use serde_json::json;

use super::calls::infer_call_format;
use super::prober::{
    ARGUMENT_VALUES, CALL_ID, CONTENT_TEXT, FUNCTION_NAME, Prober, RESULT_TEXT, SYSTEM_TEXT, USER_TEXT, add_reasoning,
    create_arguments, create_calls, create_tools,
};
use crate::chat::call_ids::CallIdStyle;
use crate::chat::message::Message;
use crate::chat::message_style::{CallContent, MessageStyle};
use crate::format::known::list_unrendered_call_formats;
use crate::format::{ChatFormat, ToolCallFormat};

/// The variables in which templates read tools. SmolLM3's first template has only the second.
const LIST_VARIABLES: [&str; 2] = ["tools", "xml_tools"];

/// What a template does with tools. The default is a template that knows nothing about them.
#[derive(Clone, Copy, Debug, Default)]
pub struct ToolSupport {
    /// The variable whose tools the template lists in the prompt.
    pub list_variable: Option<&'static str>,
    /// Whether the template fails on a function without a description or without parameters.
    pub requires_complete_definitions: bool,
    pub renders_calls: bool,
    pub renders_results: bool,
    /// Whether a prompt that ends with a result lacks the system message, as in Mistral NeMo's template.
    pub omits_system_after_results: bool,
    pub id_style: CallIdStyle,
}

pub struct DetectedTools {
    pub support: ToolSupport,
    pub style: MessageStyle,
    pub format: ToolCallFormat,
}

/// Returns `None` if the template has no tool-call format that lowbit can read.
///
/// `blocks` has the model's other delimiters, and `mentions` is the template's source and the added tokens' names.
pub fn detect_tools(
    prober: &Prober,
    blocks: &ChatFormat,
    mentions: &str,
    eos_tokens: &[String],
) -> Option<DetectedTools> {
    let lists_tools =
        |name: &str, tools| prober.with_variable(name, tools).is_in_prompt(&[Message::user(USER_TEXT)], FUNCTION_NAME);
    let list_variable = LIST_VARIABLES.into_iter().find(|name| lists_tools(name, create_tools()));
    let minimal_tools = json!([{ "type": "function", "function": { "name": FUNCTION_NAME } }]);

    let styles = [CallContent::Text, CallContent::Null].into_iter().flat_map(|call_content| {
        [false, true].map(|has_text_arguments| MessageStyle { has_text_arguments, call_content, ..prober.style })
    });
    let rendered = styles.map(|style| prober.with_style(style)).find_map(|prober| {
        // Apertus's template rejects an empty object, but not its text.
        prober.render_response(create_calls(&[CALL_ID], &json!({})))?;
        let id_style = detect_id_style(&prober)?;
        let format = infer_call_format(&prober, id_style, blocks, eos_tokens)?;
        Some((format, id_style, detect_call_content(&prober)))
    });

    let renders_calls = rendered.is_some();
    let (format, id_style, style) = match rendered {
        Some(rendered) => rendered,
        // The template renders calls in a syntax that cannot be inferred, so its instructions would mislead the model.
        None if detect_id_style(prober).is_some() => return None,
        None => {
            let is_mentioned = |format: &ToolCallFormat| mentions.contains(&format.triggers[0]);
            let format = list_variable.and(list_unrendered_call_formats().into_iter().find(is_mentioned))?;
            (format, CallIdStyle::Any, prober.style)
        }
    };

    let call =
        if renders_calls { create_calls(&[CALL_ID], &create_arguments()) } else { Message::assistant(CONTENT_TEXT) };
    let result = Message { name: Some(FUNCTION_NAME.into()), ..Message::tool(CALL_ID, RESULT_TEXT) };
    let tool_loop = [Message::system(SYSTEM_TEXT), Message::user(USER_TEXT), call, result];
    let prober = prober.with_style(style);
    let support = ToolSupport {
        list_variable,
        requires_complete_definitions: list_variable.is_some_and(|name| !lists_tools(name, minimal_tools)),
        renders_calls,
        renders_results: prober.is_in_prompt(&tool_loop[1..], RESULT_TEXT),
        omits_system_after_results: !prober.is_in_prompt(&tool_loop, SYSTEM_TEXT),
        id_style,
    };
    Some(DetectedTools { support, style, format })
}

/// Returns the IDs that the template needs, or `None` if it renders no call.
fn detect_id_style(prober: &Prober) -> Option<CallIdStyle> {
    let render_call = |id| prober.render_response(create_calls(&[id], &create_arguments()));
    let rendering = render_call(CALL_ID).filter(|rendering| rendering.contains(ARGUMENT_VALUES[0]))?;
    Some(if !rendering.contains(FUNCTION_NAME) {
        CallIdStyle::NameAndIndex
    } else if render_call("call_with_a_long_id").is_none() {
        CallIdStyle::NineCharacters
    } else {
        CallIdStyle::Any
    })
}

/// Returns the prober's style, without content beside calls if the template then fails or omits the calls.
fn detect_call_content(prober: &Prober) -> MessageStyle {
    let response = Message { content: CONTENT_TEXT.into(), ..create_calls(&[CALL_ID], &create_arguments()) };
    match prober.render_response(add_reasoning(response)) {
        Some(rendering) if rendering.contains(ARGUMENT_VALUES[0]) => prober.style,
        _ => MessageStyle { call_content: CallContent::Empty, ..prober.style },
    }
}
