//! A model's generation settings hold for every way of generating, and survive quantization.

use std::fs;
use std::time::Duration;

use lowbit::*;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::fixtures::{TestDirectory, get_fixture_path};
use crate::support::{FAST, PRECISE, assert_error_contains, load_model, make_load_options, quantize_rtn};

const GENERATION_CONFIG_FILE: &str = "generation_config.json";
const TIMEOUT: Duration = Duration::from_secs(300);

/// The greedy output of transformers, from `scripts/make_settings_fixtures.py`.
#[derive(Deserialize)]
struct Case {
    settings: Value,
    prompt_ids: Vec<u32>,
    output_ids: Vec<u32>,
}

fn copy_with_settings(settings: &Value) -> TestDirectory {
    TestDirectory::from_fixture("llama-bf16").with_file(GENERATION_CONFIG_FILE, settings.to_string())
}

fn generate_token_ids(model: &Model, prompt: &Prompt, options: &GenerateOptions) -> (Vec<u32>, Usage) {
    let mut session = model.session();
    let mut generation = session.generate(prompt, options).unwrap();
    let token_ids = std::iter::from_fn(|| generation.next_token()).map(|token| token.unwrap().id).collect();
    (token_ids, generation.usage())
}

fn generate_text(path: &str, options: &GenerateOptions) -> Result<String> {
    load_model(path, FAST).session().complete("in the end", options)?.collect()
}

#[test]
fn greedy_output_matches_transformers_with_and_without_speculation_and_batching() {
    let fixture = fs::read(get_fixture_path("text/generation_settings.json")).unwrap();
    let mut accepted_token_count = 0;
    for Case { settings, prompt_ids, output_ids } in serde_json::from_slice::<Vec<Case>>(&fixture).unwrap() {
        let directory = copy_with_settings(&settings);
        // The draft model ignores the settings, so it proposes exactly the tokens that they exclude.
        let load_options = LoadOptions { draft: Some(directory.path().into()), ..make_load_options(None, PRECISE) };
        let model = Model::load(directory.path(), &load_options).unwrap();
        let prompt = Prompt::Text(prompt_ids);
        let sampling = model.load_sampling_defaults().unwrap();

        for no_speculation in [true, false] {
            let options = GenerateOptions { sampling: sampling.clone(), no_speculation, ..GenerateOptions::default() };
            let (actual_ids, usage) = generate_token_ids(&model, &prompt, &options);
            assert_eq!(actual_ids, output_ids, "{settings}");
            accepted_token_count += usage.accepted_token_count;
        }

        let engine = model.engine(EngineOptions::default()).unwrap();
        let options = GenerateOptions { sampling, ..GenerateOptions::default() };
        for receiver in [(); 2].map(|()| engine.submit(&prompt, &options).unwrap()) {
            let token_ids = std::iter::from_fn(|| match receiver.recv_timeout(TIMEOUT).unwrap().unwrap() {
                Event::Token(token) => Some(token.id),
                _ => None,
            });
            assert_eq!(Vec::from_iter(token_ids), output_ids, "{settings}");
        }
    }
    assert!(accepted_token_count > 0);
}

#[test]
fn suppressed_tokens_and_min_new_tokens_combine_with_a_grammar() {
    let options = GenerateOptions { grammar: Some(Grammar::Json(json!({"enum": [7, 8]}))), ..Default::default() };
    let tokenizer = Tokenizer::open(get_fixture_path("tokenizer").as_ref()).unwrap();
    let generate_without = |text| {
        let suppress_tokens = tokenizer.encode_rendered(text).unwrap();
        let settings = json!({"suppress_tokens": suppress_tokens, "min_new_tokens": 5, "max_new_tokens": 9});
        generate_text(copy_with_settings(&settings).path(), &options)
    };

    assert_eq!(generate_without("7").unwrap().trim(), "8");
    assert_eq!(generate_without("8").unwrap().trim(), "7");
}

#[test]
fn stop_strings_end_the_output() {
    let settings = json!({"max_new_tokens": 9, "sequence_bias": [[[70], 50.0], [[70, 71], 99.0], [[71, 72], 99.0]]});
    let full_text = generate_text(copy_with_settings(&settings).path(), &GenerateOptions::default()).unwrap();
    assert_eq!(full_text.len(), 9);

    let mut settings = settings;
    settings["stop_strings"] = full_text[2..4].into();
    assert_eq!(
        generate_text(copy_with_settings(&settings).path(), &GenerateOptions::default()).unwrap(),
        full_text[..2]
    );
}

#[test]
fn unsupported_setting_prevents_generation_but_not_logits() {
    let directory = copy_with_settings(&json!({"num_beams": 4}));
    let model = load_model(directory.path(), FAST);

    assert!(model.compute_logits(&model.tokenizer().unwrap().encode("the").unwrap(), Phase::Prefill).is_ok());
    assert_error_contains(generate_text(directory.path(), &GenerateOptions::default()), "num_beams 4");
}

#[test]
fn quantize_copies_every_tokenizer_and_template_file() {
    let source = copy_with_settings(&json!({"suppress_tokens": [5]}));
    fs::create_dir(source.join("additional_chat_templates")).unwrap();
    let files = [
        ("added_tokens.json", "{}"),
        ("special_tokens_map.json", "{}"),
        ("chat_template.json", r#"{"chat_template": "a"}"#),
        ("chat_template.jinja", "b"),
        ("additional_chat_templates/tool_use.jinja", "c"),
        ("additional_chat_templates/rag.jinja", "d"),
    ];
    let source = files.iter().fold(source, |source, (name, contents)| source.with_file(name, contents));

    let (output, _) = quantize_rtn(source.path(), Quant::Int8);
    for name in files.map(|(name, _)| name).into_iter().chain([GENERATION_CONFIG_FILE, "tokenizer_config.json"]) {
        assert_eq!(output.read_file(name), source.read_file(name), "{name}");
    }

    let source = source.without_file("tokenizer.json").with_file("tokenizer.model", [0xff, 0, 1]);
    assert_eq!(quantize_rtn(source.path(), Quant::Int8).0.read_file("tokenizer.model"), [0xff, 0, 1]);
}

#[test]
fn gguf_export_keeps_suppressed_tokens_and_rejects_what_it_cannot_store() {
    let export_model = |settings: Value| {
        let source = copy_with_settings(&settings);
        let output = TestDirectory::empty();
        let recipe = Recipe { dialect: Some(Dialect::Gguf), ..Recipe::new(Quant::Nvfp4, Calibration::None) };
        quantize(source.path(), output.path().as_ref(), &recipe, &make_load_options(None, FAST)).map(|_| output)
    };

    let allowed_id = 70;
    let output =
        export_model(json!({"suppress_tokens": Vec::from_iter((0..256).filter(|&id| id != allowed_id))})).unwrap();
    let model = load_model(&output.join("model.gguf"), FAST);
    let options = GenerateOptions { max_tokens: Some(4), ..GenerateOptions::default() };
    assert_eq!(generate_token_ids(&model, &Prompt::Text(vec![1]), &options).0, [allowed_id; 4]);
    assert_eq!(model.load_sampling_defaults().unwrap(), SamplingParams::default());

    assert_error_contains(export_model(json!({"bad_words_ids": [[5, 6]]})), "bad_words_ids");
}
