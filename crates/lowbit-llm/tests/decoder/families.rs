//! Compares SmolLM3 and Gemma 3 with transformers, and tests the loader's validation of tensors.

use lowbit_compute::{Cpu, CpuOptions, Isa};
use lowbit_llm::{
    ActivationSource, DecoderOptions, HiddenStates, ModelFiles, Phase, Quant, Sequence, SublayerId, SublayerRunner,
    TensorKind,
};
use serde_json::{Value, json};

use crate::support::{
    FAST, Fixture, PRECISE, TOLERANCE, assert_error_contains, compute_logits, compute_max_difference, get_fixture_path,
    read_reference,
};

const FIXTURES: [&str; 2] = ["smollm3", "gemma3"];

/// Returns the maximum difference from the reference logits of the fixture `name` with `overrides` in its config.
fn measure_error(name: &str, overrides: Value) -> f32 {
    let reference = read_reference(name);
    let decoder = Fixture::new(name, overrides).load_decoder(PRECISE);
    let logits = compute_logits(&decoder, &mut Sequence::default(), &reference.token_ids, Phase::Prefill);
    compute_max_difference(&logits, &reference.logits)
}

#[test]
fn precise_logits_match_transformers_in_prefill_and_decode() {
    for name in FIXTURES {
        let reference = read_reference(name);
        for isa in Isa::list_available() {
            let decoder = Fixture::new(name, json!({})).load_decoder(CpuOptions { isa: Some(isa), ..PRECISE });
            for (phase, chunk_size) in [(Phase::Prefill, reference.token_ids.len()), (Phase::Decode, 1)] {
                let mut sequence = Sequence::default();
                let chunks = reference.token_ids.chunks(chunk_size);
                let logits = Vec::from_iter(chunks.flat_map(|ids| compute_logits(&decoder, &mut sequence, ids, phase)));
                let error = compute_max_difference(&logits, &reference.logits);
                assert!(error < TOLERANCE, "{name}, {isa}, {phase:?}: {error:e}");
            }
        }
    }
}

#[test]
fn smollm3_nope_layers_come_from_the_list_or_the_interval() {
    assert!(measure_error("smollm3", json!({ "no_rope_layers": null, "no_rope_layer_interval": 2 })) < TOLERANCE);
    assert!(measure_error("smollm3", json!({ "no_rope_layers": [1, 0, 1, 0] })) < TOLERANCE);
    assert!(measure_error("smollm3", json!({ "no_rope_layers": [1, 1, 1] })) > 100.0 * TOLERANCE);
    assert!(measure_error("smollm3", json!({ "tie_word_embeddings": null })) < TOLERANCE);
}

#[test]
fn smollm3_sliding_windows_default_to_the_nope_layers() {
    let overrides = json!({ "use_sliding_window": true, "sliding_window": 5, "layer_types": null });
    let spec = Fixture::new("smollm3", overrides).open_files().unwrap().config;
    let windows = Vec::from_iter(spec.iter_token_mixers().map(|mixer| mixer.get_sliding_window()));
    assert_eq!(windows, [None, Some(5), None]);
}

#[test]
fn gemma3_reads_the_keys_of_published_configs() {
    let overrides = json!({
        "rope_parameters": null,
        "rope_theta": 50_000.0,
        "rope_scaling": { "rope_type": "linear", "factor": 8.0 },
        "rope_local_base_freq": 100.0,
        "layer_types": null,
        "sliding_window_pattern": 2,
        "tie_word_embeddings": null,
    });
    assert!(measure_error("gemma3", overrides) < TOLERANCE);
    for overrides in [json!({ "sliding_window": 9 }), json!({ "query_pre_attn_scalar": 16 })] {
        assert!(measure_error("gemma3", overrides.clone()) > 100.0 * TOLERANCE, "{overrides}");
    }
}

#[test]
fn unsupported_settings_are_rejected_by_name() {
    for (name, key, value) in [
        ("gemma3", "final_logit_softcapping", json!(30.0)),
        ("gemma3", "attn_logit_softcapping", json!(50.0)),
        ("gemma3", "use_bidirectional_attention", json!(true)),
        ("gemma3", "hidden_activation", json!("gelu_new")),
        ("gemma3", "rope_parameters", json!({ "rope_theta": 1e6 })),
        ("smollm3", "no_rope_layers", json!([1, 0])),
        ("llama-bf16", "no_rope_layers", json!([1, 0])),
    ] {
        assert_error_contains(Fixture::new(name, json!({ key: value })).open_files(), key);
    }
}

#[test]
fn gguf_export_names_the_setting_that_llama_cpp_would_ignore() {
    for (name, expected) in [("smollm3", "layers without RoPE"), ("gemma3", "scale on attention scores")] {
        let files = ModelFiles::open(&get_fixture_path(name)).unwrap();
        assert_error_contains(files.describe_for_gguf(), expected);
    }
}

#[test]
fn round_to_nearest_quantizes_every_layer_matrix() {
    for name in FIXTURES {
        for quant in [Quant::Int8, Quant::Nvfp4, Quant::Nf3] {
            let options = DecoderOptions { quant: Some(quant), ..DecoderOptions::default() };
            let decoder = Fixture::new(name, json!({})).load_with_options(FAST, options).unwrap();
            let mut groups = decoder.summary().0.keys().filter(|(kind, _)| *kind == TensorKind::Projection);
            assert!(groups.all(|&(_, format)| format == quant.format()), "{name}, {quant}");
            // A step fails if its logits are not finite.
            compute_logits(&decoder, &mut Sequence::default(), &read_reference(name).token_ids, Phase::Prefill);
        }
    }
}

#[test]
fn chained_sublayer_runners_match_transformers() {
    let device = Cpu::new(PRECISE).unwrap();
    for name in FIXTURES {
        let reference = read_reference(name);
        let files = ModelFiles::open(&get_fixture_path(name)).unwrap();
        let spec = &files.config;
        let tensors = files.list_tensors(None, true).unwrap();

        let mut states = spec.embed_tokens(&tensors, &reference.token_ids).unwrap();
        let sublayers = SublayerId::list_for_model(spec).into_iter().chain([SublayerId::LmHead]);
        for id in sublayers.flat_map(|id| id.list_components(spec)) {
            let mut runner = SublayerRunner::load(&device, spec, id, &id.select_tensors(spec, &tensors)).unwrap();
            let mut output = Vec::new();
            runner.run(&states).unwrap();
            runner.read_output(&mut output).unwrap();
            states.apply_output(spec, id, output);
        }
        let error = compute_max_difference(&states.residual, &reference.logits);
        assert!(error < TOLERANCE, "{name}: {error:e}");
    }
}

#[test]
fn calibration_inputs_include_the_unit_offset_of_gemma3_norms() {
    let device = Cpu::new(PRECISE).unwrap();
    let files = ModelFiles::open(&get_fixture_path("gemma3")).unwrap();
    let id = SublayerId::TokenMixer(0);
    let tensors = id.select_tensors(&files.config, &files.list_tensors(None, true).unwrap());

    let mut inputs = Vec::new();
    let mut runner = SublayerRunner::load(&device, &files.config, id, &tensors).unwrap();
    let residual = vec![1.0; files.config.hidden_size];
    let states = HiddenStates { token_ids: vec![0], residual, ..HiddenStates::default() };
    runner.compute_inputs(ActivationSource::Residual, &states, &mut inputs).unwrap();
    // The stored weights are between -0.4 and 0.4.
    assert!(inputs.iter().all(|input| (0.59..1.41).contains(input)), "{inputs:?}");
}

#[test]
fn loader_rejects_a_list_that_lacks_any_tensor() {
    let device = Cpu::new(PRECISE).unwrap();
    for name in ["gemma3", "qwen2-yarn", "bitnet-bitlinear", "glm-moe-dsa-bf16"] {
        let files = ModelFiles::open(&get_fixture_path(name)).unwrap();
        let spec = &files.config;
        let all_tensors = files.list_tensors(None, true).unwrap();
        let sublayers = SublayerId::list_for_model(spec).into_iter().chain([SublayerId::LmHead]);
        for id in sublayers {
            let tensors = id.select_tensors(spec, &all_tensors);
            for index in 0..tensors.len() {
                let mut incomplete = tensors.clone();
                incomplete.remove(index);
                assert_error_contains(SublayerRunner::load(&device, spec, id, &incomplete), "is missing");
            }
        }
    }
}
