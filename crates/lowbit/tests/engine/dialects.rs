//! Tests of loading other quantizers' checkpoints: the settings that they declare, and layouts that no fixture has.

use lowbit::{CpuOptions, LoadOptions, Model, Phase, Result};
use lowbit_formats::format::nvfp4;
use safetensors::Dtype;
use serde_json::json;

use crate::fixtures::{Tensor, TestDirectory, get_fixture_path};
use crate::support::{
    FAST, HYBRID_FIXTURE, PHASES, PRECISE, TOLERANCE, assert_error_contains, assert_logits_match_fixture,
    assert_same_bits, compute_max_difference, compute_mean_kl, compute_precise_logits, generate_token_ids, load_model,
    make_load_options, read_expected_logits,
};

const NVFP4_FIXTURE: &str = "qwen3-modelopt-nvfp4";
const BITNET_FIXTURE: &str = "bitnet-autobitlinear";
const VOCAB_SIZE: usize = 256;

#[test]
fn unsupported_tensors_are_rejected_by_name() {
    for (suffix, expected_reason) in [
        ("pre_quant_scale", "is an AWQ input scale"),
        ("svdquant_lora_a", "is an SVD side matrix"),
        ("svdquant_lora_b", "is an SVD side matrix"),
        ("weight_g_idx", "is not used by the model"),
    ] {
        let name = format!("model.layers.1.mlp.experts.7.up_proj.{suffix}");
        let directory = TestDirectory::from_fixture(HYBRID_FIXTURE).edit_tensors(|tensors| {
            tensors.insert(name.clone(), Tensor::scalar(1.0));
        });
        assert_error_contains(
            compute_precise_logits(directory.path(), &[1]),
            &format!("tensor {name} {expected_reason}"),
        );
    }
}

#[test]
fn unsupported_quantization_settings_are_rejected_by_name() {
    let integer_groups = json!({ "group_0": { "weights": { "type": "int" } } });
    for (fixture_name, key, value, expected_message) in [
        (NVFP4_FIXTURE, "quant_algo", json!("NVFP4_AWQ"), "quant_algo \"NVFP4_AWQ\" is not supported"),
        (
            NVFP4_FIXTURE,
            "quantized_layers",
            json!({ "lm_head": { "quant_algo": "NVFP4_SVD" } }),
            "\"NVFP4_SVD\" is not",
        ),
        (NVFP4_FIXTURE, "group_size", json!(32), "group_size 32 is not supported"),
        (NVFP4_FIXTURE, "rotate", json!(true), "setting rotate is not supported"),
        ("llama-ct-nvfp4", "transform_config", json!({ "R1": "hadamard" }), "transform_config is not supported"),
        ("llama-ct-nvfp4", "config_groups", integer_groups, "weights' type \"int\" is not supported"),
        ("qwen3-mlx-nvfp4", "mode", json!("affine"), "mode \"affine\" is not supported"),
        ("qwen3-mlx-nvfp4", "mode", json!(null), "mode \"affine\" is not supported"),
        (BITNET_FIXTURE, "quantization_mode", json!("online"), "quantization_mode \"online\" is not supported"),
        (BITNET_FIXTURE, "use_rms_norm", json!(true), "use_rms_norm is not supported"),
        (BITNET_FIXTURE, "linear_class", json!(["autobitlinear"]), "linear_class [\"autobitlinear\"] is not supported"),
        (
            HYBRID_FIXTURE,
            "hybrid_bit_map",
            json!({ "1": [4, 3] }),
            "hybrid_bit_map has 2 entries for the 8 experts of layer 1",
        ),
        (HYBRID_FIXTURE, "hybrid_bit_map", json!({ "1": vec![4; 8] }), "is nf3, but hybrid_bit_map gives it 4 bits"),
        (HYBRID_FIXTURE, "hybrid_bit_map", json!({ "1": vec![3; 8] }), "is nvfp4, but hybrid_bit_map gives it 3 bits"),
        (HYBRID_FIXTURE, "hybrid_bit_map", json!([4, 3]), "hybrid_bit_map: invalid type"),
    ] {
        let directory = TestDirectory::from_fixture(fixture_name);
        let mut quantization_config = directory.read_config()["quantization_config"].take();
        quantization_config[key] = value;
        let directory = directory.with_config(json!({ "quantization_config": quantization_config }));
        assert_error_contains(compute_precise_logits(directory.path(), &[1]), expected_message);
    }

    let directory = TestDirectory::from_fixture(HYBRID_FIXTURE).with_file("kquant_config.json", "{}");
    assert_error_contains(compute_precise_logits(directory.path(), &[1]), "kquant's dialect of NF3 is not supported");
}

#[test]
fn multi_token_prediction_layer_is_skipped_only_if_declared() {
    let create_model = |declared_layer_count: u8| {
        TestDirectory::from_fixture(HYBRID_FIXTURE)
            .edit_tensors(|tensors| {
                tensors.insert("model.layers.4.eh_proj.weight".into(), Tensor::scalar(1.0));
            })
            .with_config(json!({ "num_nextn_predict_layers": declared_layer_count }))
    };
    assert_logits_match_fixture(create_model(1).path(), HYBRID_FIXTURE);
    assert_error_contains(
        compute_precise_logits(create_model(0).path(), &[1]),
        "layers.4.eh_proj.weight is not used by the model",
    );
}

/// Copies the hybrid fixture with power-of-two block scales on its NVFP4 codes. The resulting weights are stored as
/// MXFP4 or, if `should_dequantize`, as the equivalent F32 values.
fn create_mxfp4_hybrid(should_dequantize: bool) -> TestDirectory {
    const BLOCK_SIZE: usize = 32;
    const E8M0_BIAS: i32 = 127;

    TestDirectory::from_fixture(HYBRID_FIXTURE).edit_tensors(|tensors| {
        let nvfp4_modules = tensors.keys().filter_map(|name| name.strip_suffix(".weight_scale_2"));
        for module in Vec::from_iter(nvfp4_modules.map(String::from)) {
            let weight_name = format!("{module}.weight");
            let scale_name = format!("{module}.weight_scale");
            tensors.remove(&scale_name);
            tensors.remove(&format!("{module}.weight_scale_2"));

            // Each byte holds two codes, with the first in its low nibble.
            let Tensor { shape, bytes, .. } = tensors[&weight_name].clone();
            let row_count = shape[0];
            let column_count = 2 * shape[1];
            let weight_count = row_count * column_count;
            let exponents =
                Vec::from_iter((0..weight_count / BLOCK_SIZE).map(|block_index| 120 + (block_index % 3) as u8));
            if should_dequantize {
                let weights = Vec::from_iter((0..weight_count).map(|index| {
                    let code = bytes[index / 2] >> (index % 2 * 4) & 0xF;
                    nvfp4::LEVELS[usize::from(code)] * 2f32.powi(i32::from(exponents[index / BLOCK_SIZE]) - E8M0_BIAS)
                }));
                tensors.insert(weight_name, Tensor::from_floats(&[row_count, column_count], &weights));
            } else {
                tensors.insert(scale_name, Tensor::new(Dtype::U8, &[row_count, column_count / BLOCK_SIZE], exponents));
            }
        }
    })
}

#[test]
fn hybrid_checkpoint_with_mxfp4_experts_matches_dequantized_weights() {
    let compute_logits = |path: &str| compute_precise_logits(path, &generate_token_ids(0, 12)).unwrap();
    let mxfp4_logits = compute_logits(create_mxfp4_hybrid(false).path());
    let dequantized_logits = compute_logits(create_mxfp4_hybrid(true).path());
    let original_logits = compute_logits(&get_fixture_path(HYBRID_FIXTURE));

    assert!(compute_max_difference(&mxfp4_logits, &dequantized_logits) < TOLERANCE);
    assert!(compute_max_difference(&mxfp4_logits, &original_logits) > 0.1);
}

#[test]
fn mlx_stacked_experts_match_separate_experts() {
    const EXPERT_COUNT: usize = 8;
    let fixture_name = "qwen3-moe-modelopt-mixed";
    let token_ids = generate_token_ids(0, 24);

    // MLX has no tensor scale, so it is set to 1, and 12 is subtracted from the exponent of each E4M3 block scale.
    let separate = TestDirectory::from_fixture(fixture_name).edit_tensors(|tensors| {
        for (name, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains(".experts.")) {
            match name.rsplit('.').next().unwrap() {
                "weight_scale_2" => *tensor = Tensor::scalar(1.0),
                "weight_scale" => tensor.bytes.iter_mut().for_each(|scale| *scale = scale.saturating_sub(12 << 3)),
                _ => {}
            }
        }
    });
    let expected_logits = compute_precise_logits(separate.path(), &token_ids).unwrap();

    let stacked = separate.edit_tensors(|tensors| {
        for prefix in ["model.layers.0.mlp", "model.layers.1.mlp"] {
            for projection in ["gate_proj", "up_proj", "down_proj"] {
                for (suffix, mlx_suffix, dtype) in
                    [("weight", "weight", Dtype::U32), ("weight_scale", "scales", Dtype::U8)]
                {
                    let get_expert = |index| &tensors[&format!("{prefix}.experts.{index}.{projection}.{suffix}")];
                    let expert_shape = &get_expert(0).shape;
                    let shape = [EXPERT_COUNT, expert_shape[0], expert_shape[1] * 8 / dtype.bitsize()];
                    let bytes = (0..EXPERT_COUNT).flat_map(|index| get_expert(index).bytes.clone()).collect();
                    tensors.insert(
                        format!("{prefix}.switch_mlp.{projection}.{mlx_suffix}"),
                        Tensor::new(dtype, &shape, bytes),
                    );
                }
            }
        }
        tensors.retain(|name, _| !name.contains(".experts."));
    });
    assert_same_bits(&compute_precise_logits(stacked.path(), &token_ids).unwrap(), &expected_logits, fixture_name);
}

fn load_with_nvfp4_activations(path: &str, cpu_options: CpuOptions) -> Result<Model> {
    Model::load(path, &LoadOptions { nvfp4_activations: true, ..make_load_options(None, cpu_options) })
}

#[test]
fn nvfp4_activation_quantization_matches_modelopt() {
    let unshared_scales_fixture = "qwen3-modelopt-nvfp4-unshared";
    for (model_name, reference_name) in [
        (NVFP4_FIXTURE, NVFP4_FIXTURE),
        (unshared_scales_fixture, unshared_scales_fixture),
        ("gguf-models/qwen3-modelopt-nvfp4.gguf", NVFP4_FIXTURE),
    ] {
        let (token_ids, expected_logits) = read_expected_logits(reference_name, "logits_w4a4");
        let model = load_with_nvfp4_activations(&get_fixture_path(model_name), PRECISE).unwrap();
        for phase in PHASES {
            // Without activation quantization, the KL divergence is 0.2.
            let kl_divergence =
                compute_mean_kl(&expected_logits, &model.compute_logits(&token_ids, phase).unwrap(), VOCAB_SIZE);
            assert!(kl_divergence < 0.002, "{model_name}, {phase:?}: {kl_divergence}");
        }
    }
}

#[test]
fn nvfp4_activations_support_experts_and_reciprocal_input_scales() {
    let token_ids = generate_token_ids(0, 8);
    let compute_w4a4_logits = |model_name: &str| {
        let path = get_fixture_path(model_name);
        let weight_only_logits = compute_precise_logits(&path, &token_ids).unwrap();
        let w4a4_logits =
            load_with_nvfp4_activations(&path, PRECISE).unwrap().compute_logits(&token_ids, Phase::Prefill).unwrap();
        assert!(compute_max_difference(&weight_only_logits, &w4a4_logits) > 0.1, "{model_name}");
        w4a4_logits
    };

    // llama.cpp's converter has inverted the divisors of compressed-tensors, and stacked the experts' scales.
    for (fixture_name, shard_suffix) in [("llama-ct-nvfp4", "-00001-of-00003"), ("qwen3-moe-modelopt-mixed", "")] {
        let safetensors_logits = compute_w4a4_logits(fixture_name);
        let gguf_logits = compute_w4a4_logits(&format!("gguf-models/{fixture_name}{shard_suffix}.gguf"));
        let kl_divergence = compute_mean_kl(&safetensors_logits, &gguf_logits, VOCAB_SIZE);
        assert!(kl_divergence < 0.002, "{fixture_name}: {kl_divergence}");
    }
}

#[test]
fn nvfp4_activations_require_valid_input_scales() {
    for fixture_name in ["llama-ct-nvfp4a16", "qwen3-mlx-nvfp4", "llama-bf16"] {
        let result = load_with_nvfp4_activations(&get_fixture_path(fixture_name), FAST);
        assert_error_contains(result, "no NVFP4 matrix has an input_scale");
    }

    let scale_name = "model.layers.1.mlp.up_proj.input_scale";
    let directory = TestDirectory::from_fixture(NVFP4_FIXTURE).edit_tensors(|tensors| {
        tensors.insert(scale_name.into(), Tensor::scalar(0.0));
    });
    assert_error_contains(
        load_with_nvfp4_activations(directory.path(), FAST),
        &format!("{scale_name} gives 0e0, which is not a valid scale"),
    );
    // A weight-only load does not read the input scales.
    assert_logits_match_fixture(directory.path(), NVFP4_FIXTURE);
}

#[test]
fn bitnet_matches_transformers_with_int8_activations() {
    for fixture_name in [BITNET_FIXTURE, "bitnet-bitlinear"] {
        let (token_ids, expected_logits) = read_expected_logits(fixture_name, "logits_a8");
        let model = load_model(&get_fixture_path(fixture_name), FAST);
        for phase in PHASES {
            let kl_divergence =
                compute_mean_kl(&expected_logits, &model.compute_logits(&token_ids, phase).unwrap(), VOCAB_SIZE);
            assert!(kl_divergence < 0.006, "{fixture_name}, {phase:?}: {kl_divergence}");
        }
    }
}

#[test]
fn hidden_act_overrides_the_default_activation_of_the_family() {
    for (fixture_name, other_activation) in [(BITNET_FIXTURE, "silu"), ("llama-bf16", "relu2"), ("mixtral", "relu2")] {
        let with_activation =
            |activation| TestDirectory::from_fixture(fixture_name).with_config(json!({ "hidden_act": activation }));
        assert_logits_match_fixture(with_activation(None).path(), fixture_name);

        let (token_ids, default_logits) = read_expected_logits(fixture_name, "logits");
        let other_logits = compute_precise_logits(with_activation(Some(other_activation)).path(), &token_ids).unwrap();
        assert!(compute_max_difference(&other_logits, &default_logits) > 0.3, "{fixture_name}");

        let result = compute_precise_logits(with_activation(Some("relu3")).path(), &token_ids);
        assert_error_contains(result, "hidden_act \"relu3\" is not supported");
    }
}
