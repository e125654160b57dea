//! Text generation in a session: sampling, cache reuse and finish reasons.

use lowbit::{Cpu, FinishReason, GenerateOptions, Generation, Message, Model, Phase, Result};
use serde_json::json;

use crate::fixtures::TestDirectory;
use crate::support::{FAST, PHASES, PRECISE, assert_error_contains, load_model};

const VOCAB_SIZE: usize = 256;

#[derive(Debug, PartialEq)]
struct Completion {
    text: String,
    token_count: usize,
    finish_reason: FinishReason,
}

/// Returns options for `max_tokens` greedy tokens that ignore EOS.
fn make_options(max_tokens: usize) -> GenerateOptions {
    GenerateOptions { max_tokens: Some(max_tokens), ignore_eos: true, ..GenerateOptions::default() }
}

fn run_to_completion(generation: Result<Generation<Cpu>>) -> Completion {
    let mut generation = generation.unwrap();
    let text = generation.by_ref().collect::<Result<_>>().unwrap();
    Completion {
        text,
        token_count: generation.generated_token_count(),
        finish_reason: generation.finish_reason().unwrap(),
    }
}

/// Returns the greedy continuation of `prompt_ids`, computed without a KV cache.
fn decode_greedily(model: &Model, prompt_ids: &[u32], token_count: usize) -> Vec<u32> {
    let mut token_ids = prompt_ids.to_vec();
    for _ in 0..token_count {
        let logits = model.compute_logits(&token_ids, Phase::Prefill).unwrap();
        let last_row = &logits[logits.len() - VOCAB_SIZE..];
        let argmax = (0..VOCAB_SIZE).max_by(|&left, &right| last_row[left].total_cmp(&last_row[right])).unwrap();
        token_ids.push(argmax as u32);
    }
    token_ids.split_off(prompt_ids.len())
}

#[test]
fn completion_and_chat_decode_greedily_after_one_bos_token() {
    let directory = TestDirectory::from_fixture("llama-bf16");
    let model = load_model(directory.path(), PRECISE);
    let tokenizer = model.tokenizer().unwrap();
    let options = make_options(9);
    for (is_chat, rendered_prompt) in [(false, "<s>Hi"), (true, "<s>user: Hi</s>assistant:")] {
        let prompt_ids = tokenizer.encode_rendered(rendered_prompt).unwrap();
        let mut session = model.session();
        let generation =
            if is_chat { session.answer(&[Message::user("Hi")], &options) } else { session.complete("Hi", &options) };
        assert_eq!(generation.as_ref().unwrap().prompt_token_count(), prompt_ids.len());

        let text = tokenizer.decode(&decode_greedily(&model, &prompt_ids, 9)).unwrap();
        let expected = Completion { text, token_count: 9, finish_reason: FinishReason::MaxTokens };
        assert_eq!(run_to_completion(generation), expected);
    }
}

#[test]
fn eos_token_from_either_config_stops_generation_unless_ignored() {
    let original = TestDirectory::from_fixture("llama-bf16");
    let model = load_model(original.path(), PRECISE);
    let tokenizer = model.tokenizer().unwrap();
    let token_ids = decode_greedily(&model, &tokenizer.encode("Hi").unwrap(), 3);
    let text = tokenizer.decode(&token_ids[..2]).unwrap();
    let expected = Completion { text, token_count: 3, finish_reason: FinishReason::Stop };

    let overrides = json!({ "eos_token_id": [2, token_ids[2]] });
    for directory in [
        TestDirectory::from_fixture("llama-bf16").with_file("generation_config.json", overrides.to_string()),
        TestDirectory::from_fixture("llama-bf16").with_config(overrides),
    ] {
        let model = load_model(directory.path(), PRECISE);
        let generate = |ignore_eos| {
            run_to_completion(model.session().complete("Hi", &GenerateOptions { ignore_eos, ..make_options(5) }))
        };
        assert_eq!(generate(false), expected);
        assert!(matches!(generate(true), Completion { token_count: 5, finish_reason: FinishReason::MaxTokens, .. }));
    }
}

#[test]
fn prompt_is_never_truncated_and_output_stops_at_the_context_length() {
    let directory = TestDirectory::from_fixture("llama-bf16").with_config(json!({ "max_position_embeddings": 32 }));
    let model = load_model(directory.path(), FAST);
    // The BOS token counts toward `token_count`.
    let make_text = |token_count: usize| "x".repeat(token_count - 1);

    for (prompt_length, max_tokens, expected_count, expected_reason) in [
        (1, 99, 31, FinishReason::ContextFull),
        (31, 99, 1, FinishReason::ContextFull),
        (30, 2, 2, FinishReason::MaxTokens),
        (30, 0, 0, FinishReason::MaxTokens),
    ] {
        let completion =
            run_to_completion(model.session().complete(&make_text(prompt_length), &make_options(max_tokens)));
        let case = format!("{prompt_length} prompt tokens, max_tokens {max_tokens}");
        assert_eq!(completion.token_count, expected_count, "{case}");
        assert_eq!(completion.finish_reason, expected_reason, "{case}");
    }
    for prompt_length in [32, 33] {
        let expected = format!("the input has {prompt_length} tokens, but the model's context length is 32");
        assert_error_contains(model.session().complete(&make_text(prompt_length), &make_options(1)), &expected);
    }
    for phase in PHASES {
        assert_eq!(model.compute_logits(&[5; 32], phase).unwrap().len(), 32 * VOCAB_SIZE);
        assert_error_contains(model.compute_logits(&[5; 40], phase), "the input has 40 tokens");
    }

    let directory = directory.with_file("chat_template.jinja", "{{ '' }}");
    let model = load_model(directory.path(), FAST);
    assert_error_contains(model.session().answer(&[Message::user("")], &make_options(1)), "the prompt is empty");
}

#[test]
fn session_reuses_the_common_prefix_of_its_cache() {
    let directory = TestDirectory::from_fixture("llama-bf16");
    let model = load_model(directory.path(), PRECISE);
    let options = make_options(4);
    let mut session = model.session();
    // The last token of a prompt is always computed, for its logits.
    for (prompt, expected_cached_count) in [("12345", 0), ("12345", 5), ("123999", 4), ("12", 2), ("9", 1)] {
        let generation = session.complete(prompt, &options);
        assert_eq!(generation.as_ref().unwrap().cached_token_count(), expected_cached_count, "{prompt}");
        assert_eq!(
            run_to_completion(generation),
            run_to_completion(model.session().complete(prompt, &options)),
            "{prompt}"
        );
    }
}

#[test]
fn threads_can_share_a_model() {
    let directory = TestDirectory::from_fixture("qwen3-modelopt-nvfp4");
    let model = load_model(directory.path(), FAST);
    let generate = |prompt| run_to_completion(model.session().complete(prompt, &make_options(30)));
    let prompts = ["one", "two", "three"];
    let concurrent_completions = std::thread::scope(|scope| {
        prompts.map(|prompt| scope.spawn(move || generate(prompt))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(concurrent_completions, prompts.map(generate));
}
