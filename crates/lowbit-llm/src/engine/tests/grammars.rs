//! A grammar changes only invalid tokens, and its output does not depend on when its masks arrive.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use lowbit_text::Grammar;
use serde_json::{Value, json};

use super::*;

const TIMEOUT: Duration = Duration::from_secs(120);

impl SteppedEngine {
    fn submit_choices(&self, options: &GenerateOptions, sample_count: usize) -> Vec<EventReceiver> {
        self.engine.submit_all(&[Prompt::Chat(make_prompt_ids(3, 10))], options, sample_count).unwrap()
    }

    /// Runs steps until every request of `receivers` has finished, and returns their texts.
    fn collect_texts(&mut self, receivers: &[EventReceiver]) -> Vec<String> {
        let deadline = Instant::now() + TIMEOUT;
        while self.scheduler.try_step() {
            assert!(Instant::now() < deadline, "the requests did not finish");
        }
        let decode_output = |receiver| self.engine.tokenizer().decode(&read_output(receiver).token_ids).unwrap();
        receivers.iter().map(decode_output).collect()
    }
}

fn create_options(schema: Option<Value>) -> GenerateOptions {
    GenerateOptions {
        sampling: SamplingParams { temperature: 1.0, seed: Some(1), ..SamplingParams::default() },
        max_tokens: Some(60),
        grammar: schema.map(Grammar::Json),
        ..GenerateOptions::default()
    }
}

#[test]
fn valid_output_is_the_same_with_and_without_a_grammar() {
    let mut engine = SteppedEngine::new(FULL_ATTENTION_FIXTURE);
    let allowed_token_ids = Some(engine.engine.tokenizer().encode_rendered("123456789").unwrap());
    let [constrained_texts, unconstrained_texts] = [Some(json!({ "type": "integer" })), None].map(|schema| {
        let options = GenerateOptions { allowed_token_ids: allowed_token_ids.clone(), ..create_options(schema) };
        let receivers = engine.submit_choices(&options, 4);
        engine.collect_texts(&receivers)
    });
    assert_eq!(constrained_texts, unconstrained_texts);
    assert_eq!(constrained_texts[0].len(), 60);
}

#[test]
fn choices_that_wait_for_masks_survive_preemption_and_speculation() {
    const CHOICE_COUNT: usize = 16;
    // The first masks of a large `enum` take longer than a step waits for them.
    let values = Vec::from_iter((0..10_000).map(|index| format!("{:x}", index * 40_503 % 65_536)));
    let schema = json!({ "type": "array", "items": { "enum": values }, "minItems": 3, "maxItems": 3 });

    let one_at_a_time = EngineOptions { max_running_requests: 1, ..EngineOptions::default() };
    let mut engine = SteppedEngine::with_options(FULL_ATTENTION_FIXTURE, |_| one_at_a_time);
    let options = GenerateOptions { no_speculation: true, ..create_options(Some(schema.clone())) };
    let receivers = engine.submit_choices(&options, CHOICE_COUNT);
    let expected_texts = engine.collect_texts(&receivers);
    for text in &expected_texts {
        assert!(serde_json::from_str::<[String; 3]>(text).unwrap().iter().all(|item| values.contains(item)));
    }

    let mut engine = SteppedEngine::new(FULL_ATTENTION_FIXTURE);
    let receivers = engine.submit_choices(&create_options(Some(schema.clone())), CHOICE_COUNT);
    for _ in 0..4 {
        engine.run_steps(1);
        let competitors = engine.submit(&make_prompt_ids(4, 10), 1, with_sample_count(8));
        engine.run_until_finished(&competitors[7]);
    }
    assert_eq!(engine.collect_texts(&receivers), expected_texts);
    assert!(engine.engine.stats().preemption_count.load(Relaxed) >= 8);
}
