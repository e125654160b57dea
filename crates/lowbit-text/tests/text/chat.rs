//! Chat template loading and rendering.

use lowbit_formats::files::{read_json, read_text};
use lowbit_formats::{Error, Result};
use lowbit_text::{ChatTemplate, Message};
use serde::Deserialize;

use crate::support::{create_model_directory, get_fixture_path};

fn render_messages(files: &[(&str, &str)], messages: &[Message]) -> Result<String> {
    ChatTemplate::open(create_model_directory(files).path())?.unwrap().render(messages)
}

#[test]
fn rendering_matches_transformers() {
    #[derive(Deserialize)]
    struct Case {
        template: String,
        messages: Vec<Message>,
        expected: Result<String, String>,
    }

    for case in read_json::<Vec<Case>>(&get_fixture_path("text/chats.json")).unwrap() {
        let source = read_text(&get_fixture_path("text/templates").join(&case.template)).unwrap();
        let actual = render_messages(&[("chat_template.jinja", &source)], &case.messages);

        match (actual, case.expected) {
            (Ok(actual), Ok(expected)) => assert_eq!(actual, expected, "{}", case.template),
            (Err(Error::Input(actual)), Err(expected)) => assert!(actual.ends_with(&expected), "{actual}"),
            (actual, expected) => panic!("{}: expected {expected:?}, got {actual:?}", case.template),
        }
    }
}

#[test]
fn template_is_read_from_tokenizer_config() {
    let messages = [Message::user("Hi")];
    assert_eq!(render_messages(&[], &messages).unwrap(), "<s>user: Hi</s>assistant:");

    let named_templates = r#"{"bos_token": {"content": "<b>"}, "chat_template":
        [{"name": "rag", "template": "no"}, {"name": "default", "template": "{{ bos_token }}"}]}"#;
    assert_eq!(render_messages(&[("tokenizer_config.json", named_templates)], &messages).unwrap(), "<b>");

    let base_model = create_model_directory(&[("tokenizer_config.json", "{}")]);
    assert!(ChatTemplate::open(base_model.path()).unwrap().is_none());
}

#[test]
fn syntax_error_and_fuel_exhaustion_name_the_template_file() {
    for source in ["{% if %}", "{% for a in range(9999) %}{% for b in range(9999) %}{{ '' }}{% endfor %}{% endfor %}"] {
        let error = render_messages(&[("chat_template.jinja", source)], &[Message::user("Hi")]).unwrap_err();
        assert!(matches!(error, Error::File { path, .. } if path.ends_with("chat_template.jinja")));
    }
}
