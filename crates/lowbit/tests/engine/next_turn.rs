//! The next turn of a chat with a recurrent model, whose template drops the reasoning of earlier turns.

use lowbit::{ChatRequest, GenerateOptions, Message, Model};

use crate::fixtures::{TestDirectory, get_fixture_path};
use crate::support::{FAST, load_model};

/// The end of the generation prompt, which the template removes from earlier turns.
const REASONING_START: &str = "<think>\n";

fn load_hybrid() -> Model {
    let template = std::fs::read(get_fixture_path("text/dropped_reasoning.jinja")).unwrap();
    let directory = TestDirectory::from_fixture("qwen3-5-mtp").with_file("chat_template.jinja", template);
    let model = load_model(directory.path(), FAST);
    // These files are read on first use, which must precede the removal of the directory.
    model.tokenizer().unwrap();
    model.chat_template().unwrap();
    model
}

#[test]
fn session_computes_only_the_tokens_after_the_common_prefix() {
    let model = load_hybrid();
    let tokenizer = model.tokenizer().unwrap();
    let options = GenerateOptions { max_tokens: Some(10), ignore_eos: true, ..GenerateOptions::default() };
    let make_response = |content| Message { reasoning: Some("Hm.".into()), ..Message::assistant(content) };
    let new_messages = [
        vec![Message::system("Be brief."), Message::user("One?")],
        vec![make_response("1"), Message::user("Two?")],
        // Without a new user message, as in a loop of tool calls, the prompts diverge inside the reasoning.
        vec![make_response("2"), Message::new("observation", "two")],
        vec![make_response("2"), Message::user("Three?")],
    ];

    let mut session = model.session();
    let mut messages = Vec::new();
    let mut prompt_lengths = Vec::new();
    let mut cached_counts = Vec::new();
    for turn in new_messages {
        messages.extend(turn);
        let mut chat = session.chat(&ChatRequest::from(&messages[..]), &options).unwrap();
        for event in &mut chat {
            event.unwrap();
        }
        prompt_lengths.push(chat.generation().prompt_token_count());
        cached_counts.push(chat.generation().cached_token_count());
    }

    let dropped_count = tokenizer.encode_rendered(REASONING_START).unwrap().len();
    assert!(dropped_count > 1);
    let second_prompt_length = prompt_lengths[1];
    assert_eq!(
        cached_counts,
        [0, prompt_lengths[0] - dropped_count, second_prompt_length - 1, second_prompt_length - dropped_count]
    );
}
