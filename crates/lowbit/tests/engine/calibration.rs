//! Tests of calibrated quantization: accuracy, bit allocation, resuming, calibration files and reports.

use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use lowbit::{
    Budget, Calibration, Cpu, Dialect, Effort, Error, EvalChunks, Format, LoadOptions, Model, Phase, ProgressCallback,
    Quant, Recipe, Report, Result, Stage, TensorKind,
};
use lowbit_formats::WeightSource;
use lowbit_llm::{SublayerId, SublayerRunner};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;
use serde_json::json;

use crate::fixtures::{
    Tensor, TestDirectory, WEIGHTS_FILE, get_fixture_path, list_model_fixtures, read_directory_files, read_tensors,
};
use crate::support::{
    FAST, PRECISE, TOLERANCE, assert_error_contains, assert_same_bits, compute_max_difference, compute_mean_kl,
    compute_precise_logits, generate_token_ids, load_model, make_load_options, read_expected_logits,
};

/// Float fixtures with a single weights file, which a test can edit.
const UNSHARDED_FIXTURES: [&str; 10] = [
    "llama-bf16",
    "qwen2-yarn",
    "qwen3-bf16",
    "mixtral",
    "granite-moe",
    "qwen3-moe-alternating",
    "deepseek-v3-plain-queries",
    "glm-moe-dsa-bf16",
    "gemma3",
    "smollm3",
];
const SHARDED_FIXTURE: &str = "llama-linear-odd";
const SHORT_CONTEXT_LENGTH: usize = 48;
const TEST_TOKENIZER_VOCAB_SIZE: usize = 256;
const EMBEDDING_TENSOR: &str = "model.embed_tokens.weight";
const EMBEDDING_SUFFIXES: [&str; 2] = [".embed_tokens.weight", ".embeddings.weight"];

/// Copies the fixture `name` with a short context, which shortens the calibration chunks. The copy has a tokenizer only
/// if the test tokenizer matches its vocabulary size.
pub fn copy_with_short_context(name: &str) -> TestDirectory {
    let overrides = json!({ "max_position_embeddings": SHORT_CONTEXT_LENGTH, "index_topk": SHORT_CONTEXT_LENGTH });
    let directory = TestDirectory::from_fixture(name);
    let overrides = match directory.read_config().get_mut("text_config") {
        Some(text_config) => {
            text_config["max_position_embeddings"] = SHORT_CONTEXT_LENGTH.into();
            json!({ "text_config": text_config })
        }
        None => overrides,
    };
    let directory = directory.with_config(overrides);
    if directory.read_config()["vocab_size"] == TEST_TOKENIZER_VOCAB_SIZE {
        directory
    } else {
        directory.without_file("tokenizer.json")
    }
}

pub struct QuantizedModel {
    pub directory: TestDirectory,
    pub report: Report,
}

fn try_quantize_model(source: &TestDirectory, recipe: &Recipe) -> Result<QuantizedModel> {
    let directory = TestDirectory::empty();
    let report = quantize_with_callback(source, directory.path(), recipe, ProgressCallback::default())?;
    Ok(QuantizedModel { directory, report })
}

#[track_caller]
pub fn quantize_model(source: &TestDirectory, recipe: &Recipe) -> QuantizedModel {
    try_quantize_model(source, recipe).unwrap()
}

pub fn quantize_with_callback(
    source: &TestDirectory,
    output_directory: &str,
    recipe: &Recipe,
    callback: ProgressCallback,
) -> Result<Report> {
    let options = LoadOptions { progress: Some(callback), ..make_load_options(None, FAST) };
    lowbit::quantize(source.path(), output_directory.as_ref(), recipe, &options)
}

/// Runs a job, cancels it halfway through `stage`, and asserts that it reports the cancellation and has no output.
#[track_caller]
pub fn cancel_during_stage(source: &TestDirectory, output_directory: &str, recipe: &Recipe, stage: Stage) {
    let callback = ProgressCallback::new(move |progress| {
        let should_cancel = progress.stage == stage && 2 * progress.completed_count >= progress.total_count;
        if should_cancel { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    let result = quantize_with_callback(source, output_directory, recipe, callback);
    assert!(matches!(result, Err(Error::Cancelled(_))), "{result:?}");
    assert_error_contains(result, &format!("cancelled while {stage}"));
    assert!(!Path::new(output_directory).exists());
}

pub fn make_gptq_recipe(quant: Quant) -> Recipe {
    Recipe::new(quant, Calibration::Own)
}

pub fn make_rtn_recipe(quant: Quant) -> Recipe {
    Recipe::new(quant, Calibration::None)
}

pub fn make_budget_recipe(budget: Budget) -> Recipe {
    Recipe::with_budget(None, Some(budget), Calibration::Own)
}

/// Returns the KL divergence of `quantized` from `source` in the full decoder, on random held-out tokens.
pub fn measure_kl(source: &TestDirectory, quantized: &TestDirectory) -> f64 {
    let vocab_size = lowbit::open_model_files(source.path(), None).unwrap().config.vocab_size as u32;
    let compute_logits = |directory: &TestDirectory| {
        let model = load_model(directory.path(), PRECISE);
        let mut rng = ChaCha8Rng::seed_from_u64(7);
        let mut logits = Vec::new();
        for _ in 0..8 {
            let token_ids = Vec::from_iter((0..SHORT_CONTEXT_LENGTH).map(|_| rng.random_range(0..vocab_size)));
            logits.extend(model.compute_logits(&token_ids, Phase::Prefill).unwrap());
        }
        logits
    };
    compute_mean_kl(&compute_logits(source), &compute_logits(quantized), vocab_size as usize)
}

#[track_caller]
pub fn measure_recipe_kl(source: &TestDirectory, recipe: &Recipe) -> f64 {
    measure_kl(source, &quantize_model(source, recipe).directory)
}

/// Makes the embedding channels of a random model strongly correlated, as those of a trained model are.
pub fn correlate_embeddings(source: TestDirectory) -> TestDirectory {
    source.edit_tensors(|tensors| {
        let is_embedding = |name: &str| EMBEDDING_SUFFIXES.iter().any(|suffix| name.ends_with(suffix));
        let (_, embedding) = tensors.iter_mut().find(|(name, _)| is_embedding(name)).unwrap();
        let weights = convert_to_f32(embedding);
        let rows = weights.chunks(embedding.shape[1]);
        let correlated = rows.flat_map(|row| (0..row.len()).map(|column| 0.2 * row[column] + row[column % 4]));
        *embedding = Tensor::from_floats(&embedding.shape, &Vec::from_iter(correlated));
    })
}

/// Multiplies each tensor whose name contains `pattern` by `multiplier`.
pub fn scale_tensors(source: TestDirectory, pattern: &str, multiplier: f32) -> TestDirectory {
    source.edit_tensors(|tensors| {
        for (_, tensor) in tensors.iter_mut().filter(|(name, _)| name.contains(pattern)) {
            let scaled = Vec::from_iter(convert_to_f32(tensor).iter().map(|weight| weight * multiplier));
            *tensor = Tensor::from_floats(&tensor.shape, &scaled);
        }
    })
}

/// Returns the values of an F32 or BF16 tensor.
fn convert_to_f32(tensor: &Tensor) -> Vec<f32> {
    if tensor.dtype == Dtype::F32 {
        return tensor.to_floats();
    }
    tensor.bytes.as_chunks().0.iter().map(|&[low, high]| f32::from_le_bytes([0, 0, low, high])).collect()
}

pub fn list_tensors(directory: &TestDirectory) -> Vec<lowbit_llm::Tensor> {
    lowbit::open_model_files(directory.path(), None).unwrap().list_tensors(None, true).unwrap()
}

#[test]
fn sublayer_by_sublayer_logits_match_transformers() {
    let device = Cpu::new(PRECISE).unwrap();
    for name in list_model_fixtures() {
        let files = lowbit::open_model_files(&get_fixture_path(&name), None).unwrap();
        let config = &files.config;
        let tensors = files.list_tensors(None, true).unwrap();
        let (token_ids, expected_logits) = read_expected_logits(&name, "logits");

        let token_count = token_ids.len().min(config.get_max_sublayer_tokens());
        let mut states = config.embed_tokens(&tensors, &token_ids[..token_count]).unwrap();
        for sublayer in SublayerId::list_for_model(config).into_iter().chain([SublayerId::LmHead]) {
            let sublayer_tensors = sublayer.select_tensors(config, &tensors);
            let mut runner = SublayerRunner::load(&device, config, sublayer, &sublayer_tensors).unwrap();
            let mut output = Vec::new();
            runner.run(&states).unwrap();
            runner.read_output(&mut output).unwrap();
            states.apply_output(config, sublayer, output);
        }
        let logits = states.residual;
        assert!(compute_max_difference(&logits, &expected_logits[..logits.len()]) < TOLERANCE, "{name}");
    }
}

#[test]
fn gptq_has_lower_kl_than_rtn_in_every_family() {
    for name in UNSHARDED_FIXTURES {
        let source = correlate_embeddings(copy_with_short_context(name));
        let rtn_kl = measure_recipe_kl(&source, &make_rtn_recipe(Quant::Nf3));
        let gptq_kl = measure_recipe_kl(&source, &make_gptq_recipe(Quant::Nf3));
        assert!(gptq_kl < 0.8 * rtn_kl, "{name}: GPTQ {gptq_kl}, RTN {rtn_kl}");
    }
}

#[test]
fn large_budget_selects_int8_and_preserves_accuracy_in_every_family() {
    for name in UNSHARDED_FIXTURES.into_iter().chain([SHARDED_FIXTURE]) {
        let source = copy_with_short_context(name);
        let QuantizedModel { directory, report } = quantize_model(&source, &make_budget_recipe(Budget::Bits(32.0)));
        assert!(report.summary.0.keys().all(|(_, format)| format.is_float() || *format == Format::Int8), "{name}");

        let gptq_kl = measure_kl(&source, &directory);
        let rtn_kl = measure_recipe_kl(&source, &make_rtn_recipe(Quant::Int8));
        // The constant allows for one changed routing decision, which outweighs all the quantization error.
        assert!(gptq_kl < 2.0 * rtn_kl + 0.005, "{name}: GPTQ {gptq_kl}, RTN {rtn_kl}");
    }
}

#[test]
fn bit_budget_is_nearly_filled_and_kl_decreases_with_it() {
    let source = copy_with_short_context("qwen3-bf16");
    let divergences = [3.5, 4.5, 6.0].map(|bits| {
        let QuantizedModel { directory, report } = quantize_model(&source, &make_budget_recipe(Budget::Bits(bits)));
        assert!((bits - 0.1..=bits).contains(&report.summary.bits_per_weight()), "{report}");
        measure_kl(&source, &directory)
    });
    assert!(divergences.is_sorted_by(|previous, next| *next < previous / 2.0), "{divergences:?}");
}

#[test]
fn size_budget_covers_the_whole_output_directory() {
    let source = copy_with_short_context("qwen3-bf16");
    let QuantizedModel { directory, report } = quantize_model(&source, &make_budget_recipe(Budget::Bytes(320_000)));
    let total_bytes: usize = read_directory_files(directory.path()).values().map(Vec::len).sum();
    assert!((295_000..=320_000).contains(&total_bytes), "{total_bytes}");
    assert_eq!(report.file_bytes, directory.read_file(WEIGHTS_FILE).len() as u64);
}

#[test]
fn insufficient_or_missing_budget_is_rejected() {
    let source = copy_with_short_context("qwen3-bf16");
    for (recipe, expected_message) in [
        (make_budget_recipe(Budget::Bits(3.0)), "is 3 bits per weight, but this model requires at least 3.25"),
        (make_budget_recipe(Budget::Bytes(100_000)), "is 0.1 MB, but this model requires at least"),
        (make_gptq_recipe(Quant::Hybrid), "requires a budget"),
    ] {
        assert_error_contains(try_quantize_model(&source, &recipe), expected_message);
    }
}

#[test]
fn sensitive_experts_get_more_bits() {
    let source = scale_tensors(copy_with_short_context("qwen3-moe-bf16"), "experts.5.down_proj", 8.0);
    let source = scale_tensors(source, "experts.2.down_proj", 8.0);

    let config = quantize_model(&source, &make_gptq_recipe(Quant::Hybrid)).directory.read_config();
    let expected_bits = [3, 3, 4, 3, 3, 4, 3, 3];
    assert_eq!(config["quantization_config"]["hybrid_bit_map"], json!({ "0": expected_bits, "1": expected_bits }));

    let quantized = quantize_model(&source, &make_budget_recipe(Budget::Bits(3.9)));
    let tensors = list_tensors(&quantized.directory);
    let count_expert_bytes = |expert_index: usize| {
        let matrices = tensors.iter().filter(|tensor| tensor.name.contains(&format!("experts.{expert_index}.")));
        matrices.map(|matrix| matrix.info.byte_count()).sum::<usize>()
    };
    for expert_index in [0, 1, 3, 4, 6, 7] {
        assert!(count_expert_bytes(expert_index) < count_expert_bytes(5), "expert {expert_index}");
    }
}

#[test]
fn stacked_experts_are_quantized_and_float_tensors_are_reported() {
    let QuantizedModel { directory, report } =
        quantize_model(&copy_with_short_context("granite-moe"), &Recipe::default());
    assert!(report.summary.sum_by_kind(TensorKind::Expert).bits_per_weight() < 4.6);

    let float_names = read_tensors(directory.join(WEIGHTS_FILE))
        .into_iter()
        .filter(|(name, tensor)| !name.contains("_scale") && [Dtype::F32, Dtype::BF16].contains(&tensor.dtype))
        .map(|(name, _)| name.replace(".weight", ""));
    let mut reported_names =
        Vec::from_iter(report.unconverted.iter().map(|note| note.tensor.trim_end_matches(".weight")));
    reported_names.sort_unstable();
    assert!(float_names.eq(reported_names), "{report}");
    assert!(report.to_string().contains("model.layers.*.mlp.gate (2 tensors): routers, indexers"), "{report}");
}

#[test]
fn unselected_expert_falls_back_to_rtn_and_is_reported() {
    let source = copy_with_short_context("deepseek-v3-plain-queries").edit_tensors(|tensors| {
        let mut bias = [0.0; 12];
        bias[3] = -9.0;
        tensors.insert("model.layers.1.mlp.gate.e_score_correction_bias".into(), Tensor::from_floats(&[12], &bias));
    });
    let expected_names =
        ["gate", "up", "down"].map(|projection| format!("model.layers.1.mlp.experts.3.{projection}_proj"));
    let read_down_projection = |directory: &TestDirectory| {
        let matrix =
            list_tensors(directory).into_iter().find(|tensor| tensor.name.ends_with("1.mlp.experts.3.down_proj"));
        matrix.unwrap().stored.read_rows(0..32).unwrap().dequantize()
    };
    let expected_weights = read_down_projection(&source);
    let absmax = expected_weights.iter().map(|weight| weight.abs()).fold(0.0, f32::max);

    for recipe in [Recipe::default(), make_budget_recipe(Budget::Bits(5.0)), make_gptq_recipe(Quant::Hybrid)] {
        let QuantizedModel { directory, report } = quantize_model(&source, &recipe);
        assert!(report.uncalibrated.iter().map(|note| &note.tensor).eq(&expected_names), "{report}");
        assert!(compute_max_difference(&expected_weights, &read_down_projection(&directory)) < 0.3 * absmax);
    }
}

#[test]
fn gptq_has_lower_kl_than_rtn_with_always_zero_inputs() {
    let with_zero_channel = copy_with_short_context("llama-bf16").edit_tensors(|tensors| {
        tensors.iter_mut().filter(|(name, _)| name.contains("norm")).for_each(|(_, norm)| norm.bytes[..2].fill(0));
    });
    let with_zero_matrix = scale_tensors(copy_with_short_context("llama-bf16"), "0.mlp.up_proj", 0.0);

    for source in [with_zero_channel, with_zero_matrix] {
        let rtn_kl = measure_recipe_kl(&source, &make_rtn_recipe(Quant::Nvfp4));
        for recipe in [Recipe::default(), make_budget_recipe(Budget::Bits(4.6))] {
            assert!(measure_recipe_kl(&source, &recipe) < rtn_kl, "{recipe:?}");
        }
    }
}

#[test]
fn calibration_tolerates_constant_outlier_channels_and_repetitive_text() {
    let with_outliers = copy_with_short_context("llama-bf16").edit_tensors(|tensors| {
        let embedding = tensors.get_mut(EMBEDDING_TENSOR).unwrap();
        let mut weights = convert_to_f32(embedding);
        weights.chunks_mut(128).for_each(|row| row[5..8].copy_from_slice(&[33.0, -41.0, 50.0]));
        *embedding = Tensor::from_floats(&embedding.shape, &weights);
    });
    let with_text = copy_with_short_context("llama-bf16").with_file("a.txt", "a ".repeat(3000));
    let repetitive_text = Calibration::File(with_text.join("a.txt").into());

    for (source, calibration) in [(&with_outliers, Calibration::Own), (&with_text, repetitive_text)] {
        let gptq_kl = measure_recipe_kl(source, &Recipe::new(Quant::Nvfp4, calibration));
        let rtn_kl = measure_recipe_kl(source, &make_rtn_recipe(Quant::Nvfp4));
        assert!(gptq_kl < 1.5 * rtn_kl, "GPTQ {gptq_kl}, RTN {rtn_kl}");
    }
}

#[test]
fn job_cancelled_in_any_stage_resumes_to_identical_bytes() {
    let source = copy_with_short_context("glm-moe-dsa-bf16");
    let gptq_stages = [Stage::Generating, Stage::EstimatingSensitivity, Stage::Quantizing, Stage::Evaluating];
    for (recipe, stages) in [
        (make_budget_recipe(Budget::Bits(4.0)), &gptq_stages[..]),
        (make_rtn_recipe(Quant::Nvfp4), &[Stage::Quantizing]),
    ] {
        let expected_files = read_directory_files(quantize_model(&source, &recipe).directory.path());
        let parent_directory = TestDirectory::empty();
        let output_directory = parent_directory.join("quantized");
        for &stage in stages {
            cancel_during_stage(&source, &output_directory, &recipe, stage);
        }

        let first_step = Arc::new(AtomicUsize::new(usize::MAX));
        let callback = ProgressCallback::new({
            let first_step = first_step.clone();
            move |progress| {
                if progress.stage == Stage::Quantizing {
                    first_step.fetch_min(progress.completed_count as usize, Relaxed);
                }
                ControlFlow::Continue(())
            }
        });
        quantize_with_callback(&source, &output_directory, &recipe, callback).unwrap();

        // GPTQ reports progress before each layer, and RTN after each tensor.
        let first_step_of_new_job = if recipe.is_calibrated() { 0 } else { 1 };
        assert!(first_step.load(Relaxed) > first_step_of_new_job, "the job restarted instead of resuming");
        assert!(read_directory_files(&output_directory) == expected_files);
        assert_eq!(std::fs::read_dir(parent_directory.path()).unwrap().count(), 1);
    }
}

#[test]
fn checkpoint_without_its_weights_file_is_discarded() {
    let source = copy_with_short_context("llama-bf16");
    let recipe = Recipe::default();
    let parent_directory = TestDirectory::empty();
    let output_directory = parent_directory.join("quantized");
    cancel_during_stage(&source, &output_directory, &recipe, Stage::Evaluating);
    std::fs::remove_file(format!("{output_directory}.lowbit-partial/packed/{WEIGHTS_FILE}")).unwrap();

    quantize_with_callback(&source, &output_directory, &recipe, ProgressCallback::default()).unwrap();
    let expected_files = read_directory_files(quantize_model(&source, &recipe).directory.path());
    assert!(read_directory_files(&output_directory) == expected_files);
}

#[test]
fn foreign_staging_directory_is_rejected_and_preserved() {
    let parent_directory = TestDirectory::empty();
    std::fs::create_dir(parent_directory.join("output.lowbit-partial")).unwrap();
    let parent_directory = parent_directory
        .with_file("output.lowbit-partial/job", "another program's job")
        .with_file("output.lowbit-partial/data", "another program's data");
    let expected_files = read_directory_files(parent_directory.join("output.lowbit-partial"));

    let source = copy_with_short_context("llama-bf16");
    let result = quantize_with_callback(
        &source,
        &parent_directory.join("output"),
        &Recipe::default(),
        ProgressCallback::default(),
    );
    assert_error_contains(result, "was not created by lowbit");
    assert_eq!(read_directory_files(parent_directory.join("output.lowbit-partial")), expected_files);
}

#[test]
fn high_effort_supplements_a_short_file_with_generated_text() {
    let source = copy_with_short_context("llama-bf16");
    let text = "The tide came in over the flats, and went out again. ".repeat(10);
    let text_directory = TestDirectory::empty().with_file("text", text);
    let file_recipe = Recipe::new(Quant::Nf3, Calibration::File(text_directory.join("text").into()));

    let normal_effort = quantize_model(&source, &file_recipe);
    let high_effort = quantize_model(&source, &Recipe { effort: Effort::High, ..file_recipe });
    let default_token_count = quantize_model(&source, &make_gptq_recipe(Quant::Nf3)).report.calibration_token_count;
    assert!(normal_effort.report.calibration_token_count < default_token_count);
    assert_eq!(high_effort.report.calibration_token_count, 3 * default_token_count);
    assert!(measure_kl(&source, &high_effort.directory) < measure_kl(&source, &normal_effort.directory));
}

#[test]
fn conflicting_settings_and_unsuitable_sources_are_rejected() {
    let source = copy_with_short_context("mixtral");
    let rtn_hybrid = make_rtn_recipe(Quant::Hybrid);
    for (recipe, expected_message) in [
        (Recipe { quant: Quant::Nf3, ..make_budget_recipe(Budget::Bits(4.0)) }, "a budget requires the hybrid format"),
        (make_budget_recipe(Budget::Bits(f64::NAN)), "must be finite, but is NaN"),
        (Recipe { budget: Some(Budget::Bits(4.0)), ..rtn_hybrid.clone() }, "a budget requires calibration"),
        (Recipe { effort: Effort::High, ..rtn_hybrid }, "high effort requires calibration"),
        (
            Recipe { dialect: Some(Dialect::Gguf), ..make_gptq_recipe(Quant::Nf3) },
            "the gguf dialect requires nvfp4, but the format is nf3",
        ),
    ] {
        assert_error_contains(try_quantize_model(&source, &recipe), expected_message);
    }

    for (source, expected_message) in [
        (TestDirectory::from_fixture("mixtral"), "but vocab_size is 64"),
        (copy_with_short_context("qwen3-modelopt-nvfp4"), "is already nvfp4"),
    ] {
        assert_error_contains(try_quantize_model(&source, &Recipe::default()), expected_message);
    }
}

#[test]
fn fused_projections_share_scales_in_a_dialect() {
    let source = scale_tensors(copy_with_short_context("qwen3-moe-bf16"), "up_proj", 3.0);
    let rtn_kl = measure_recipe_kl(&source, &make_rtn_recipe(Quant::Nvfp4));
    let w4a4_recipe = Recipe { dialect: Some(Dialect::ModelOpt), ..Recipe::default() };
    let weight_only_recipe = Recipe { weights_only: true, ..w4a4_recipe.clone() };
    let rtn_recipe = Recipe { calibration: Calibration::None, ..w4a4_recipe.clone() };

    for recipe in [&w4a4_recipe, &weight_only_recipe, &rtn_recipe] {
        let QuantizedModel { directory, report } = quantize_model(&source, recipe);
        assert!(measure_kl(&source, &directory) < 1.3 * rtn_kl);
        assert!(report.to_string().contains("lm_head: other engines"), "{report}");

        let tensors = read_tensors(directory.join(WEIGHTS_FILE));
        for (name, scale) in tensors.iter().filter(|(_, tensor)| tensor.shape.is_empty()) {
            let fused_name =
                name.replace("k_proj", "q_proj").replace("v_proj", "q_proj").replace("up_proj", "gate_proj");
            assert_eq!(scale.to_floats(), tensors[&fused_name].to_floats(), "{name}");
            assert!(scale.to_floats()[0] > 0.0, "{name}");
        }
        assert_eq!(tensors.contains_key("model.layers.0.self_attn.q_proj.input_scale"), *recipe == w4a4_recipe);
    }
}

#[test]
fn unaligned_matrix_stays_unquantized_in_a_dialect() {
    let source = copy_with_short_context("llama-linear-odd");
    let recipe = Recipe { dialect: Some(Dialect::CompressedTensors), ..Recipe::default() };
    let QuantizedModel { directory, report } = quantize_model(&source, &recipe);

    let note = report.unconverted.iter().find(|note| note.tensor == "model.layers.0.mlp.down_proj");
    assert!(note.is_some_and(|note| note.reason.contains("16")), "{report}");
    assert!(measure_kl(&source, &directory) < 0.05);
}

#[test]
fn model_card_contains_the_report_and_the_source_license() {
    let source_card =
        "\u{feff}---\r\nlanguage:\r\n- en\r\nlicense: other\r\nlicense_name: custom\r\n---\r\nlicense: no\r\n";
    let source =
        copy_with_short_context("llama-bf16").with_file("README.md", source_card).with_file("LICENSE", "License text.");
    let QuantizedModel { directory, report } = quantize_model(&source, &Recipe::default());

    let model_card = String::from_utf8(directory.read_file("README.md")).unwrap();
    assert!(model_card.starts_with("---\nlicense: other\nlicense_name: custom\ntags:"), "{model_card}");
    assert!(model_card.contains(&report.to_string()), "{model_card}");
    assert!(!model_card.contains(source.path()), "{model_card}");
    assert_eq!(directory.read_file("LICENSE"), b"License text.");
}

#[test]
fn reported_metrics_match_full_model_evaluation() {
    let source = TestDirectory::from_fixture("llama-bf16");
    let QuantizedModel { directory, report } = quantize_model(&source, &make_rtn_recipe(Quant::Nvfp4));
    let model = load_model(directory.path(), FAST);
    let reference = load_model(source.path(), PRECISE);

    let text = include_str!("../../../lowbit-quantize/src/dataset/held_out.txt");
    let chunks = EvalChunks::new(model.tokenizer().unwrap(), text, Some(report.held_out_token_count / 512)).unwrap();
    let metrics = chunks
        .evaluate_model(model.decoder(), Phase::Prefill, Some(reference.decoder()), |_| ControlFlow::Continue(()))
        .unwrap();

    let expected = metrics.reference_metrics.unwrap();
    let actual = report.reference_metrics;
    assert!((actual.kl_divergence / expected.kl_divergence - 1.0).abs() < 0.03, "{actual:?}, {expected:?}");
    assert!((actual.top1_agreement - expected.top1_agreement).abs() < 0.03, "{actual:?}, {expected:?}");
}

/// Calibrates `source` on a temporary file called `file_name` that holds `contents`.
fn calibrate_on_file(source: &TestDirectory, file_name: &str, contents: &str) -> Result<QuantizedModel> {
    let directory = TestDirectory::empty().with_file(file_name, contents);
    try_quantize_model(source, &Recipe::new(Quant::Nvfp4, Calibration::File(directory.join(file_name).into())))
}

#[test]
fn equivalent_calibration_files_give_identical_weights() {
    let source = copy_with_short_context("llama-bf16");
    let read_weights = |model: &QuantizedModel| model.directory.read_file(WEIGHTS_FILE);
    let assert_same_model = |file_name: &str, contents: &str, expected: &QuantizedModel| {
        let actual = calibrate_on_file(&source, file_name, contents).unwrap();
        assert!(read_weights(&actual) == read_weights(expected), "{file_name}");
        assert_eq!(actual.report.calibration_token_count, expected.report.calibration_token_count, "{file_name}");
    };
    let text = "the quick brown fox jumps over the lazy dog ".repeat(4);
    let text_record = format!(r#"{{"text": "{text}", "id": 1}}"#);
    let chat_record = format!(r#"{{"messages": [{{"role": "user", "content": "{text}"}}]}}"#);

    let expected = calibrate_on_file(&source, "a.jsonl", &format!("{text_record}\n{chat_record}\n")).unwrap();
    let without_chat = calibrate_on_file(&source, "a.jsonl", &format!("{text_record}\n{text_record}\n")).unwrap();
    assert!(expected.report.calibration_token_count >= 2 * SHORT_CONTEXT_LENGTH);
    assert!(read_weights(&expected) != read_weights(&without_chat));

    assert_same_model("a.txt", &format!("\u{feff}\r\n{text_record}\r\n\r\n{chat_record}"), &expected);
    let json_array = format!("[\n{},\n{}\n]", text_record.replace("text", "Text"), chat_record.replace("user", "USER"));
    assert_same_model("A.JSON", &json_array, &expected);

    let prepend_record = |text: &str| format!("{{\"text\": {text}}}\n{text_record}\n{chat_record}");
    let expected = calibrate_on_file(&source, "a.jsonl", &prepend_record("\"\"")).unwrap();
    assert_same_model("a.jsonl", &prepend_record("null"), &expected);

    let expected = calibrate_on_file(&source, "a.txt", &format!("{text}\n{text}\n")).unwrap();
    assert_same_model("a", &format!("\u{feff}{text}\r\n{text}\r\n"), &expected);
}

#[test]
fn invalid_calibration_files_are_rejected() {
    let source = copy_with_short_context("llama-bf16");
    let directory_recipe = Recipe::new(Quant::Nvfp4, Calibration::File(source.path().into()));
    assert_error_contains(try_quantize_model(&source, &directory_recipe), "not a directory or a pipe");

    let record = r#"{"text": "a valid record"}"#;
    for (file_name, contents, expected_message) in [
        ("a.txt", "Too short.", "calibration requires at least 48"),
        ("a.txt", "", "the file is empty"),
        (
            "a.jsonl",
            &format!("{record}\n{{\"text\": \"truncated"),
            "invalid JSON: EOF while parsing a string at line 2",
        ),
        ("a.txt", &format!("{record}\n\n{{\"prompt\": \"x\"}}"), "line 3: a record requires a \"text\" string"),
    ] {
        assert_error_contains(calibrate_on_file(&source, file_name, contents), expected_message);
    }
}

#[test]
fn loading_as_nf3_calibrates_once_unless_rtn_is_requested() {
    let source = copy_with_short_context("llama-bf16");
    let cache_directory = TestDirectory::empty();
    let token_ids = generate_token_ids(0, 9);
    let job_count = Arc::new(AtomicUsize::new(0));
    let callback = ProgressCallback::new({
        let job_count = job_count.clone();
        move |progress| {
            if progress.stage == Stage::Evaluating && progress.completed_count == 0 {
                job_count.fetch_add(1, Relaxed);
            }
            ControlFlow::Continue(())
        }
    });
    let assert_load_matches_recipe = |calibration, recipe: &Recipe| {
        let options = LoadOptions {
            calibration,
            cache_directory: Some(cache_directory.path().into()),
            progress: Some(callback.clone()),
            ..make_load_options(Some(Quant::Nf3), PRECISE)
        };
        let actual = Model::load(source.path(), &options).unwrap().compute_logits(&token_ids, Phase::Prefill).unwrap();
        let expected = compute_precise_logits(quantize_model(&source, recipe).directory.path(), &token_ids).unwrap();
        assert_same_bits(&actual, &expected, format!("{recipe:?}"));
    };

    assert_load_matches_recipe(Some(Calibration::None), &make_rtn_recipe(Quant::Nf3));
    assert_eq!(job_count.load(Relaxed), 0);
    for _ in 0..2 {
        assert_load_matches_recipe(None, &make_gptq_recipe(Quant::Nf3));
        assert_eq!(job_count.load(Relaxed), 1);
    }
}
