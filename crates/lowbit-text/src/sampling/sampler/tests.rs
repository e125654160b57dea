use std::path::Path;

use lowbit_formats::files::read_json;
use lowbit_formats::gguf::Gguf;
use serde::Deserialize;

use super::*;
use crate::GenerationConfig;

fn create_seeded_params(seed: u64) -> SamplingParams {
    SamplingParams { temperature: 1.0, seed: Some(seed), ..SamplingParams::default() }
}

fn sample_tokens(params: &SamplingParams, logits: &[f32], sample_count: usize) -> Vec<u32> {
    let mut sampler = Sampler::new(params).unwrap();
    (0..sample_count).map(|_| sampler.sample(&mut logits.to_vec(), &[]).unwrap()).collect()
}

fn load_generation_config(json: &str) -> Result<SamplingParams> {
    let model_directory = tempfile::tempdir().unwrap();
    std::fs::write(model_directory.path().join("generation_config.json"), json).unwrap();
    Ok(GenerationConfig::from_model_directory(model_directory.path())?.sampling)
}

#[test]
fn probabilities_match_transformers() {
    #[derive(Deserialize)]
    struct Fixture {
        logits: Vec<f32>,
        previous_ids: Vec<u32>,
        cases: Vec<Case>,
    }
    #[derive(Deserialize)]
    struct Case {
        /// `None` stands for a GGUF file without sampling keys.
        config: Option<serde_json::Value>,
        candidate_ids: Vec<u32>,
        probabilities: Vec<f64>,
    }

    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/text/sampling.json");
    let Fixture { logits, previous_ids, cases } = read_json(&path).unwrap();
    for Case { config, candidate_ids, probabilities } in cases {
        let params = match &config {
            Some(config) => load_generation_config(&config.to_string()).unwrap(),
            None => GenerationConfig::from_gguf(&Gguf::default()).unwrap().sampling,
        };
        let mut sampler = Sampler::new(&params).unwrap();

        // The second iteration detects stale state in the reused buffers.
        for _ in 0..2 {
            assert!(candidate_ids.contains(&sampler.sample(&mut logits.clone(), &previous_ids).unwrap()));
            let actual_ids = Vec::from_iter(sampler.candidates.iter().map(|candidate| candidate.id));
            assert_eq!(actual_ids, candidate_ids, "{config:?}");

            let total_weight = sum_weights(&sampler.candidates) as f64;
            for (candidate, expected) in sampler.candidates.iter().zip(&probabilities) {
                assert!((candidate.weight as f64 / total_weight - expected).abs() < 1e-6, "{config:?}");
            }
        }
    }
}

#[test]
fn sample_frequencies_match_probabilities() {
    let probabilities = [0.1, 0.0, 0.6, 0.3f32];
    let samples = sample_tokens(&create_seeded_params(1), &probabilities.map(f32::ln), 20_000);

    assert!(!samples.contains(&1));
    for (id, probability) in (0..).zip(probabilities) {
        let frequency = samples.iter().filter(|&&sample| sample == id).count() as f32 / samples.len() as f32;
        assert!((frequency - probability).abs() < 0.01, "token {id}: frequency {frequency}");
    }
}

#[test]
fn seed_makes_sampling_deterministic() {
    let logits = [0.3, -0.2, 0.1, 0.0, 0.7, -1.0];
    let samples = sample_tokens(&create_seeded_params(7), &logits, 12);

    assert_eq!(samples, [0, 0, 4, 4, 3, 2, 0, 4, 2, 5, 0, 2]);
    assert_ne!(samples, sample_tokens(&create_seeded_params(8), &logits, 12));
}

#[test]
fn greedy_decoding_breaks_ties_by_lowest_id() {
    for (expected_id, max_logit) in [(0, 2.0), (63, -1.0), (64, -0.0), (140, 0.5)] {
        let mut logits = [-3.0; 150];
        logits[5] = f32::NEG_INFINITY;
        logits[expected_id] = max_logit;
        // Adding zero turns -0 into +0, which must count as a tie.
        logits[149] = max_logit + 0.0;

        assert_eq!(sample_tokens(&SamplingParams::default(), &logits, 1), [expected_id as u32]);
    }
}

#[test]
fn extreme_parameters_keep_the_most_probable_token() {
    for params in [
        SamplingParams { temperature: 1e-44, top_k: usize::MAX, ..create_seeded_params(0) },
        SamplingParams { top_p: 0.0, ..create_seeded_params(0) },
        SamplingParams { min_p: 1.0, ..create_seeded_params(0) },
        SamplingParams { top_h: Some(0.0), ..create_seeded_params(0) },
        SamplingParams { typical_p: 0.0, ..create_seeded_params(0) },
        SamplingParams { epsilon_cutoff: 1.0, ..create_seeded_params(0) },
        SamplingParams { eta_cutoff: 1.0, ..create_seeded_params(0) },
    ] {
        assert_eq!(sample_tokens(&params, &[0.9, 1.0, f32::MIN], 20), [1; 20]);
    }
}

#[test]
fn non_finite_logits_are_an_error() {
    for params in [SamplingParams::default(), create_seeded_params(0)] {
        for mut logits in [[1.0, f32::NAN], [-f32::NAN, 1.0], [1.0, f32::INFINITY], [f32::NEG_INFINITY; 2]] {
            assert!(matches!(Sampler::new(&params).unwrap().sample(&mut logits, &[]), Err(Error::Runtime(_))));
        }
    }
}

#[test]
fn validation_error_names_the_parameter() {
    for (name, params) in [
        ("temperature", SamplingParams { temperature: -1.0, ..create_seeded_params(0) }),
        ("temperature", SamplingParams { temperature: f32::INFINITY, ..create_seeded_params(0) }),
        ("top_p", SamplingParams { top_p: 1.5, ..create_seeded_params(0) }),
        ("min_p", SamplingParams { min_p: f32::NAN, ..create_seeded_params(0) }),
        ("repetition_penalty", SamplingParams { repetition_penalty: 0.0, ..create_seeded_params(0) }),
    ] {
        assert!(Sampler::new(&params).unwrap_err().to_string().starts_with(name));
    }

    let error = load_generation_config(r#"{"do_sample": true, "top_p": 2}"#).unwrap_err();
    assert!(error.to_string().contains("generation_config.json: top_p"));
}

#[test]
fn repetition_penalty_applies_to_greedy_decoding() {
    let params = SamplingParams { repetition_penalty: 1.5, ..SamplingParams::default() };
    assert_eq!(Sampler::new(&params).unwrap().sample(&mut [3.0, 2.5], &[0, 99]).unwrap(), 1);
}
