//! Reasoning in prompts and responses, and its effort and budget.

use lowbit_text::{ChatEvent, ChatRequest, FinishReason, Message, ReasoningEffort, ResponseStart};

use crate::byte_model::{ByteModel, collect_message, parse_tokens};
use crate::templates::{CONTENT, THINK_BLOCK, build_template};

const THINKING_SWITCH: &str = "<think>\n{% if enable_thinking is false %}</think>\n{% endif %}";

fn create_request(effort: Option<ReasoningEffort>) -> ChatRequest {
    ChatRequest { messages: vec![Message::user("Go.")], reasoning_effort: effort, ..ChatRequest::default() }
}

#[test]
fn earlier_reasoning_reaches_the_field_that_the_template_reads() {
    let parts = "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}\
        {{ part.text if part.type == 'text' else '(' + part.thinking + ')' }}{% endfor %}{% endif %}";
    let response = Message { reasoning: Some("2 + 2".into()), ..Message::assistant("4") };
    let request = ChatRequest::from(&[Message::user("Add."), response, Message::user("Why?")][..]);

    for (turn, expected) in [
        ("({{ message.reasoning_content }}){{ message.content }}", "(2 + 2)4"),
        ("({{ message.reasoning }}){{ message.content }}", "(2 + 2)4"),
        ("({{ message.thinking }}){{ message.content }}", "(2 + 2)4"),
        (parts, "(2 + 2)4"),
        ("{# <think></think> #}{{ message.content }}", "<think>\n2 + 2\n</think>\n4"),
        ("{# <think> #}{{ message.content.split('</think>')[-1] | trim }}", "4"),
        ("<think></think>{{ message.content }}", "<think></think>4"),
        (CONTENT, "4"),
    ] {
        let prompt = ByteModel::new(&build_template(&[turn], "")).render(&request);
        assert!(prompt.contains(&format!("assistant:{expected}</s>")), "{turn}: {prompt}");
    }
}

#[test]
fn reasoning_that_the_template_opens_is_returned_apart() {
    let model = ByteModel::new(&build_template(&[THINK_BLOCK, CONTENT], THINKING_SWITCH));
    let ids = model.encode("Hm.\n</think>\n\nYes.");
    let events = parse_tokens(&model.prepare(&create_request(None)).unwrap(), &ids, FinishReason::Stop);

    assert_eq!(collect_message(&events), Message { reasoning: Some("Hm.".into()), ..Message::assistant("Yes.") });
    let expected_count = "Hm.\n</think>".len();
    assert!(matches!(events.last(), Some(ChatEvent::Finish(finish)) if finish.reasoning_token_count == expected_count));
}

#[test]
fn unknown_reasoning_tags_are_inferred() {
    let model = ByteModel::new(&build_template(&["<x:plan>{{ message.reasoning_content }}</x:plan>", CONTENT], ""));
    let message = model.parse(&model.prepare(&create_request(None)).unwrap(), &model.encode("<x:plan>a</x:plan>b"));
    assert_eq!(message, Message { reasoning: Some("a".into()), ..Message::assistant("b") });
}

#[test]
fn variant_of_the_reasoning_tag_that_the_prompt_opens_is_used() {
    let suffix = "{{ '<think_fast>' if reasoning_effort == 'low' else '<think>' }}";
    let model = ByteModel::new(&build_template(&[THINK_BLOCK, CONTENT], suffix));
    let prepared = model.prepare(&create_request(Some(ReasoningEffort::Low))).unwrap();
    let message = model.parse(&prepared, &model.encode("a</think_fast>b"));
    assert_eq!(message, Message { reasoning: Some("a".into()), ..Message::assistant("b") });
}

#[test]
fn effort_uses_the_switch_of_the_template_or_else_a_budget() {
    for (generation_suffix, effort, expected_start, expected_budget) in [
        (THINKING_SWITCH, ReasoningEffort::None, ResponseStart::AfterReasoning, None),
        (THINKING_SWITCH, ReasoningEffort::Low, ResponseStart::InReasoning, Some(1024)),
        (THINKING_SWITCH, ReasoningEffort::High, ResponseStart::InReasoning, None),
        ("<think>", ReasoningEffort::None, ResponseStart::InReasoning, Some(0)),
        ("", ReasoningEffort::Minimal, ResponseStart::BeforeReasoning, Some(256)),
    ] {
        let model = ByteModel::new(&build_template(&[THINK_BLOCK, CONTENT], generation_suffix));
        let options = model.prepare(&create_request(Some(effort))).unwrap().options;
        let spec = options.response.unwrap();
        assert_eq!((spec.start, spec.reasoning_budget), (expected_start, expected_budget), "{effort:?}");
        assert_eq!(options.grammar.is_some(), expected_budget.is_some());
    }
}

#[test]
fn effort_becomes_the_nearest_level_that_the_template_accepts() {
    let any_level = "{{ reasoning_effort }}";
    let listed_levels = "{{ raise_exception('bad level') if reasoning_effort | default('max') not in ['off', 'high', 'max'] }}{{ reasoning_effort }}";
    for (suffix, effort, expected) in [
        (any_level, ReasoningEffort::Medium, "medium"),
        (any_level, ReasoningEffort::None, "low"),
        (any_level, ReasoningEffort::Max, "high"),
        (listed_levels, ReasoningEffort::None, "off"),
        (listed_levels, ReasoningEffort::Medium, "high"),
        (listed_levels, ReasoningEffort::XHigh, "max"),
    ] {
        let prompt = ByteModel::new(&build_template(&[CONTENT], suffix)).render(&create_request(Some(effort)));
        assert!(prompt.ends_with(&format!("assistant:{expected}")), "{effort:?}: {prompt}");
    }
}

#[test]
fn budget_is_ignored_for_a_model_that_does_not_reason() {
    let model = ByteModel::new(&build_template(&[CONTENT], ""));
    let request = ChatRequest { reasoning_budget: Some(5), ..create_request(Some(ReasoningEffort::Low)) };
    assert_eq!(model.prepare(&request).unwrap().options.grammar, None);
    assert!(!model.template.supports_reasoning(&model.tokenizer).unwrap());
}
