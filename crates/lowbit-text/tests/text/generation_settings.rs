//! How the keys of `generation_config.json` combine with a request's options.

use lowbit_formats::Result;
use lowbit_text::{GenerateOptions, GenerateOverrides, GenerationConfig, RequestSampler, SamplingParams, Tokenizer};
use serde_json::{Value, json};

use crate::support::create_model_directory;

const VOCAB_SIZE: usize = 256;
const BOS_TOKEN_ID: u32 = 1;
const EOS_TOKEN_ID: u32 = 2;
const PROMPT_IDS: [u32; 3] = [BOS_TOKEN_ID, 10, 11];

fn read_sampling_defaults(files: &[(&str, Value)]) -> Result<SamplingParams> {
    let texts = Vec::from_iter(files.iter().map(|(name, contents)| (*name, contents.to_string())));
    let directory = create_model_directory(&Vec::from_iter(texts.iter().map(|(name, text)| (*name, text.as_str()))));
    Ok(GenerationConfig::from_model_directory(directory.path())?.sampling)
}

fn load_tokenizer_with_config(config: &Value) -> Tokenizer {
    Tokenizer::open(create_model_directory(&[("generation_config.json", &config.to_string())]).path()).unwrap()
}

/// Creates the sampler of a `request` for [`PROMPT_IDS`], to a model whose generation config is `config`.
fn create_sampler(config: Value, request: Value) -> Result<RequestSampler> {
    let overrides = GenerateOverrides::from_json(request.as_object().unwrap().clone())?;
    let options = overrides.apply_to_defaults(&SamplingParams::default());
    RequestSampler::new(&load_tokenizer_with_config(&config), &options, &options.sampling, PROMPT_IDS.len(), VOCAB_SIZE)
}

/// Samples after `output_ids`, from logits that rank `ranked_ids` in order and exclude every other token.
fn sample_after(sampler: &mut RequestSampler, output_ids: &[u32], ranked_ids: &[u32]) -> Result<u32> {
    let mut logits = [f32::NEG_INFINITY; VOCAB_SIZE];
    for (rank, &id) in ranked_ids.iter().enumerate() {
        logits[id as usize] = 10.0 - rank as f32;
    }
    sampler.sample(&mut logits, &[&PROMPT_IDS, output_ids].concat())
}

#[track_caller]
fn assert_error_contains<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("expected an error containing: {expected}") };
    assert!(error.to_string().contains(expected), "{error}\ndoes not contain: {expected}");
}

#[test]
fn temperature_or_filter_enables_sampling_unless_do_sample_is_false() {
    let greedy = SamplingParams::default();
    for (config, expected) in [
        (json!({}), greedy.clone()),
        (json!({"repetition_penalty": 1.5}), SamplingParams { repetition_penalty: 1.5, ..greedy }),
        (json!({"temperature": 0.6, "top_p": 0.95}), SamplingParams { temperature: 0.6, top_p: 0.95, ..greedy }),
        (json!({"top_k": 20, "temperature": null}), SamplingParams { temperature: 1.0, top_k: 20, ..greedy }),
        (json!({"do_sample": true, "penalty_alpha": 0.6}), SamplingParams { temperature: 1.0, top_k: 50, ..greedy }),
        (json!({"do_sample": false, "temperature": 0.6, "top_k": 5}), SamplingParams { top_k: 5, ..greedy }),
        (json!({"presence_penalty": 1.5, "top_k": -1}), SamplingParams { presence_penalty: 1.5, ..greedy }),
    ] {
        assert_eq!(
            read_sampling_defaults(&[("generation_config.json", config.clone())]).unwrap(),
            expected,
            "{config}"
        );
    }
    assert_eq!(read_sampling_defaults(&[]).unwrap(), greedy);
}

#[test]
fn model_config_is_read_only_without_a_generation_config() {
    let model_config = ("config.json", json!({"temperature": 0.3}));
    assert_eq!(read_sampling_defaults(std::slice::from_ref(&model_config)).unwrap().temperature, 0.3);
    assert_eq!(
        read_sampling_defaults(&[model_config, ("generation_config.json", json!({}))]).unwrap().temperature,
        0.0
    );
    assert_error_contains(
        read_sampling_defaults(&[("config.json", json!({"num_beams": 2}))]),
        "config.json: num_beams",
    );
}

#[test]
fn unsupported_or_malformed_setting_is_named() {
    let settings = json!({
        "num_beams": 4, "force_words_ids": [[5]], "penalty_alpha": 0.6, "dola_layers": "high", "guidance_scale": 1.5,
        "watermarking_config": {"bias": 2.0}, "token_healing": true, "max_time": 5.0, "suppress_tokens": "all",
        "bad_words_ids": [[]], "sequence_bias": [[[256], 1.0]], "stop_strings": [""], "forced_eos_token_id": 256,
        "encoder_repetition_penalty": 0.0, "typical_p": 1.5, "max_length": PROMPT_IDS.len(),
    });
    for (key, value) in settings.as_object().unwrap() {
        assert_error_contains(create_sampler(json!({key: value}), json!({})), key);
    }

    let requests = json!({
        "stop_token_ids": [256], "allowed_token_ids": [], "bad_words": [" "], "min_tokens": 10, "eta_cutoff": 2.0,
    });
    for (key, value) in requests.as_object().unwrap() {
        assert_error_contains(create_sampler(json!({}), json!({key: value, "max_tokens": 9})), key);
    }
}

#[test]
fn neutral_inert_and_unknown_settings_have_no_effect() {
    let config = json!({
        "num_beams": 1, "guidance_scale": 1, "token_healing": false, "max_time": null, "length_penalty": 2.0,
        "max_length": 20, "min_length": 0, "no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1.0,
        "suppress_tokens": [], "bad_words_ids": null, "cache_implementation": "hybrid", "chat_format": "chatml",
    });
    let sampler = create_sampler(config, json!({})).unwrap();

    assert_eq!(sampler.count_required_logits(), Some(1));
    assert_eq!(sampler.stopping_criteria(), create_sampler(json!({}), json!({})).unwrap().stopping_criteria());
}

#[test]
fn every_logits_processor_disables_the_top_k_shortcut() {
    let count_logits = |config, request| create_sampler(config, request).unwrap().count_required_logits();
    let settings = json!({
        "suppress_tokens": [5], "begin_suppress_tokens": [5], "bad_words_ids": [[5, 6]], "sequence_bias": [[[5], 1.0]],
        "no_repeat_ngram_size": 2, "encoder_no_repeat_ngram_size": 2, "encoder_repetition_penalty": 1.1,
        "min_new_tokens": 1, "min_length": 9, "forced_eos_token_id": 2, "exponential_decay_length_penalty": [4, 1.1],
    });
    for (key, value) in settings.as_object().unwrap() {
        assert_eq!(count_logits(json!({key: value}), json!({"max_tokens": 9})), None, "{key}");
    }

    let requests = json!({
        "logit_bias": {"5": 1.0}, "presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1,
        "min_tokens": 1, "bad_words": ["the"], "allowed_token_ids": [5], "top_p": 0.5,
    });
    for (key, value) in requests.as_object().unwrap() {
        assert_eq!(count_logits(json!({}), json!({key: value})), None, "{key}");
    }
    assert_eq!(count_logits(json!({}), json!({"top_k": 7, "typical_p": 0.5})), Some(7));
    assert_eq!(count_logits(json!({}), json!({"top_k": 7, "top_h": 0.5})), Some(100));
}

#[test]
fn request_overrides_length_limits_and_adds_to_stop_strings() {
    let get_criteria = |config, request| create_sampler(config, request).unwrap().stopping_criteria().clone();
    assert_eq!(get_criteria(json!({"max_length": 10}), json!({})).max_tokens, Some(7));
    assert_eq!(get_criteria(json!({"max_length": 10, "max_new_tokens": 30}), json!({})).max_tokens, Some(30));
    assert_eq!(get_criteria(json!({"max_length": 2}), json!({"max_tokens": 50})).max_tokens, Some(50));

    let criteria = get_criteria(json!({"stop_strings": ["END", "<s>"]}), json!({"stop": "\n", "stop_token_ids": [9]}));
    assert_eq!(criteria.stop_token_ids, [9, EOS_TOKEN_ID, BOS_TOKEN_ID]);
    assert_error_contains(create_sampler(json!({"stop_strings": "<s>user"}), json!({})), "stop_strings");

    let options = GenerateOptions { stop: vec!["\n".into()], ..GenerateOptions::default() };
    let tokenizer = load_tokenizer_with_config(&json!({"stop_strings": "END"}));
    assert_eq!(options.list_stop_strings(&tokenizer).unwrap(), ["\n", "END"]);
}

#[test]
fn min_tokens_excludes_stop_tokens_unless_nothing_else_is_allowed() {
    let mut sampler =
        create_sampler(json!({"min_new_tokens": 9}), json!({"min_tokens": 2, "stop_token_ids": [9]})).unwrap();

    assert_eq!(sample_after(&mut sampler, &[20], &[EOS_TOKEN_ID, 9, 30]).unwrap(), 30);
    assert_eq!(sample_after(&mut sampler, &[20], &[EOS_TOKEN_ID]).unwrap(), EOS_TOKEN_ID);
    assert_eq!(sample_after(&mut sampler, &[20, 21], &[9, 30]).unwrap(), 9);
}

#[test]
fn bad_words_are_excluded_with_and_without_a_leading_space() {
    let tokenizer = load_tokenizer_with_config(&json!({}));
    let mut sampler = create_sampler(json!({}), json!({"bad_words": ["tin"]})).unwrap();

    for text in ["tin", " tin"] {
        let [first_id, last_id] = tokenizer.encode_rendered(text).unwrap()[..] else {
            panic!("{text} is not 2 tokens")
        };
        assert_eq!(sample_after(&mut sampler, &[first_id], &[last_id, 30]).unwrap(), 30);
        assert_eq!(sample_after(&mut sampler, &[first_id, 30], &[last_id, 30]).unwrap(), last_id);
    }
}

#[test]
fn allowed_tokens_combine_with_suppressed_tokens() {
    let mut sampler = create_sampler(json!({"suppress_tokens": [30]}), json!({"allowed_token_ids": [30, 31]})).unwrap();

    assert_eq!(sample_after(&mut sampler, &[], &[29, 30, 31]).unwrap(), 31);
    assert_error_contains(sample_after(&mut sampler, &[], &[29, 30]), "exclude every token");
}

#[test]
fn penalties_count_only_the_last_n_tokens() {
    for penalty_name in ["repetition_penalty", "presence_penalty", "frequency_penalty"] {
        for (last_n, expected_id) in [(-1, 31), (2, 31), (1, 30), (0, 30)] {
            let mut sampler = create_sampler(json!({}), json!({penalty_name: 2.0, "repeat_last_n": last_n})).unwrap();
            assert_eq!(
                sample_after(&mut sampler, &[30, 40], &[30, 31]).unwrap(),
                expected_id,
                "{penalty_name}, {last_n}"
            );
        }
    }
}

#[test]
fn length_penalty_cannot_overflow_or_undo_a_mask() {
    let mut sampler = create_sampler(json!({"exponential_decay_length_penalty": [0, 10.0]}), json!({})).unwrap();

    assert_eq!(sample_after(&mut sampler, &[20; 400], &[30, EOS_TOKEN_ID]).unwrap(), EOS_TOKEN_ID);
    assert_eq!(sample_after(&mut sampler, &[20; 400], &[30]).unwrap(), 30);
}
