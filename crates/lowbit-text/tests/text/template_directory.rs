//! The round trip for a directory of published templates, such as llama.cpp's `models/templates`.

use std::fs;

use lowbit_text::{ChatRequest, Message};
use serde_json::json;

use crate::byte_model::{ByteModel, create_call};
use crate::round_trip::{check_responses, check_round_trips, create_tools};

const DIRECTORY_VARIABLE: &str = "LOWBIT_TEMPLATE_DIRECTORY";
const NATIVE_MARKER: &str = "(calls are passed to the template)";
const MIN_PASSING_PERCENT: usize = 95;

#[test]
#[ignore = "needs LOWBIT_TEMPLATE_DIRECTORY"]
fn published_templates_round_trip() {
    let directory = std::env::var(DIRECTORY_VARIABLE).expect("LOWBIT_TEMPLATE_DIRECTORY must name a directory");
    let mut paths = Vec::from_iter(fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "jinja"));
    paths.sort();

    let mut template_count = 0;
    let mut passing_count = 0;
    for path in paths {
        let source = fs::read_to_string(&path).unwrap();
        if !source.contains("tool_calls") {
            continue;
        }
        let result = check_template(&source);
        template_count += 1;
        passing_count += usize::from(result.is_ok());
        println!(
            "{}: {}",
            path.file_stem().unwrap().display(),
            result.unwrap_or_else(|error| format!("FAILED: {error}"))
        );
    }

    println!("{passing_count} of {template_count} templates that render tool calls round-trip");
    assert!(template_count > 0 && passing_count * 100 >= template_count * MIN_PASSING_PERCENT);
}

/// Returns the result of checking the grammar too, if the template round-trips.
fn check_template(source: &str) -> Result<String, String> {
    // lowbit's generic format always round-trips, so the template reports whether it received the calls itself.
    let source = format!("{{% for message in messages if message.tool_calls %}}{NATIVE_MARKER}{{% endfor %}}{source}");
    let model =
        ByteModel::from_files(&source, &[("chat_template.jinja", &source)]).map_err(|error| error.to_string())?;

    let call =
        Message { tool_calls: vec![create_call("write", &json!({ "path": "b.txt" }))], ..Message::assistant("") };
    let messages = vec![Message::system("Be exact."), Message::user("Go."), call, Message::new("tool", "Written.")];
    let request = ChatRequest { messages, tools: create_tools(), ..ChatRequest::default() };
    let prepared = model.prepare(&request).map_err(|error| error.to_string())?;
    let prompt = model.decode(prepared.prompt.token_ids());
    let expected_texts = [NATIVE_MARKER, "Be exact.", "get-time", "b.txt", "Written."];
    if let Some(missing_text) = expected_texts.iter().find(|text| !prompt.contains(*text)) {
        return Err(format!("the prompt lacks {missing_text:?}"));
    }

    check_responses(&model, |_, _| Ok(()))?;
    Ok(check_round_trips(&model).map_or_else(|error| format!("round-trips, but {error}"), |()| "ok".into()))
}
