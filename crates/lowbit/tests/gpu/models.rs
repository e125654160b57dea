//! Language models, compared with the logits of transformers and of the CPU backend.

use std::process::Command;
use std::sync::Arc;

use lowbit::{
    BatchEntry, Calibration, Decoder, Device, Error, GenerateOptions, Gpu, GpuOptions, LoadOptions, Model, Phase,
    Prompt, Quant, Recipe, SamplingParams, Sequence,
};
use lowbit_compute::{GqaCacheShape, KvCacheLayout};
use lowbit_llm::{DecoderOptions, ModelFiles};
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::fixtures::{TestDirectory, get_fixture_path, list_model_fixtures};
use crate::operations::{create_seeded_rng, generate_values, to_bit_patterns, upload_buffer};
use crate::support::{
    FAST, HYBRID_FIXTURE, PHASES, PRECISE, TOLERANCE, assert_error_contains, assert_same_bits, compute_max_difference,
    compute_mean_kl, compute_precise_logits, generate_token_ids, load_model, make_load_options, read_expected_logits,
};
use crate::{get_precise_options, list_gpu_options};

/// The maximum mean KL divergence that 16-bit matmuls and a 16-bit KV cache may cause.
const MAX_FAST_KL: f64 = 0.001;
/// Rounding can flip a near tie between two experts or two indexer positions, so these models select all of them.
const NEAR_TIE_FIXTURES: [&str; 4] =
    [HYBRID_FIXTURE, "glm-moe-dsa-bf16", "glm-moe-dsa-modelopt-nvfp4", "qwen3-moe-modelopt-mixed"];
/// Long enough to grow the KV pool beyond its first allocation, and to give decode several KV splits.
const LONG_PROMPT_TOKENS: usize = 530;

fn load_gpu_model(path: &str, quant: Option<Quant>, gpu: GpuOptions) -> Model<Gpu> {
    Model::load_on(path, &LoadOptions { gpu, ..make_load_options(quant, FAST) }).unwrap()
}

/// Returns the logits of every token. Decode takes steps of several sizes, which cover the kernels for one token and for a
/// batch with an eighth of the launches that single tokens need.
fn compute_fixture_logits(model: &Model<Gpu>, token_ids: &[u32], phase: Phase) -> Vec<f32> {
    const DECODE_STEP_SIZES: [usize; 4] = [1, 1, 3, 27];
    if phase == Phase::Prefill {
        return model.compute_logits(token_ids, phase).unwrap();
    }

    let mut sequence = Sequence::default();
    let mut logits = Vec::new();
    for mut pending_ids in token_ids.chunks(DECODE_STEP_SIZES.iter().sum()) {
        for step_size in DECODE_STEP_SIZES {
            let step_ids = pending_ids.split_off(..step_size.min(pending_ids.len())).unwrap();
            if !step_ids.is_empty() {
                model.decoder().run_sequence(&mut sequence, step_ids, phase, step_ids.len()).unwrap();
                logits.extend(sequence.logits());
            }
        }
    }
    logits
}

#[test]
fn precise_logits_match_transformers() {
    for name in &list_model_fixtures() {
        let (token_ids, expected) = read_expected_logits(name, "logits");
        let model = load_gpu_model(&get_fixture_path(name), None, get_precise_options());
        for phase in PHASES {
            let difference = compute_max_difference(&expected, &compute_fixture_logits(&model, &token_ids, phase));
            assert!(difference < TOLERANCE, "{name}, {phase:?}: {difference:e}");
        }
    }
}

#[test]
fn fast_logits_are_close_to_precise_logits() {
    for name in &list_model_fixtures() {
        let has_near_ties = NEAR_TIE_FIXTURES.contains(&name.as_str());
        let overrides = if has_near_ties { json!({ "num_experts_per_tok": 8, "index_topk": 512 }) } else { json!({}) };
        let directory = TestDirectory::from_fixture(name).with_config(overrides);
        let (token_ids, _) = read_expected_logits(name, "logits");
        let expected = compute_precise_logits(directory.path(), &token_ids).unwrap();
        let vocab_size = expected.len() / token_ids.len();

        for options in list_gpu_options(false) {
            let model = load_gpu_model(directory.path(), None, options);
            for phase in PHASES {
                let kl = compute_mean_kl(&expected, &compute_fixture_logits(&model, &token_ids, phase), vocab_size);
                assert!(kl < MAX_FAST_KL, "{name}, {options:?}, {phase:?}: {kl}");
            }
        }
    }
}

/// Copies a fixture with a longer context. Its indexers select more keys than one KV split holds, but not all keys.
fn create_long_context_fixture(name: &str) -> TestDirectory {
    TestDirectory::from_fixture(name).with_config(json!({ "max_position_embeddings": 1024, "index_topk": 270 }))
}

/// Returns the logits of a long prompt generated from `seed`, and of four decode tokens, run in chunks of `chunk_size`.
fn compute_long_context_logits<D: Device>(decoder: &Decoder<D>, seed: u32, chunk_size: usize) -> Vec<f32> {
    let mut sequence = Sequence::default();
    let mut logits = Vec::new();
    let mut run_chunks = |token_ids: &[u32], phase| {
        for chunk in token_ids.chunks(chunk_size) {
            decoder.run_sequence(&mut sequence, chunk, phase, chunk.len()).unwrap();
            logits.extend(sequence.logits());
        }
    };
    run_chunks(&generate_token_ids(seed, LONG_PROMPT_TOKENS), Phase::Prefill);
    run_chunks(&generate_token_ids(1, 4), Phase::Decode);
    logits
}

/// A long-context input, and its precise logits on the CPU.
struct StableInput {
    seed: u32,
    logits: Vec<f32>,
}

/// Returns the first seeded input for which no router or indexer of the fixture `name` has a near tie.
///
/// Two correct backends can break a near tie differently, which changes the logits by far more than [`TOLERANCE`]. To
/// detect one, `rms_norm_eps` is perturbed in both directions, which moves the scores by more than f32 rounding does.
/// The logits are then linear in the perturbation, so that their second difference vanishes, unless a selection flips.
fn find_stable_input(name: &str) -> StableInput {
    const RELATIVE_PERTURBATION: f64 = 0.03;
    const MAX_SEED_COUNT: u32 = 32;

    let directories = [1.0 - RELATIVE_PERTURBATION, 1.0, 1.0 + RELATIVE_PERTURBATION].map(|factor| {
        let directory = create_long_context_fixture(name);
        let epsilon = directory.read_config()["rms_norm_eps"].as_f64().unwrap();
        directory.with_config(json!({ "rms_norm_eps": epsilon * factor }))
    });
    let models = directories.each_ref().map(|directory| load_model(directory.path(), PRECISE));

    for seed in 0..MAX_SEED_COUNT {
        let [lower, logits, upper] =
            models.each_ref().map(|model| compute_long_context_logits(model.decoder(), seed, LONG_PROMPT_TOKENS));
        let midpoints = Vec::from_iter(lower.iter().zip(&upper).map(|(lower, &upper)| lower.midpoint(upper)));
        // A flip on one side moves the midpoint by half of its effect.
        if compute_max_difference(&midpoints, &logits) < TOLERANCE / 2.0 {
            return StableInput { seed, logits };
        }
    }
    panic!("{name}: each of the first {MAX_SEED_COUNT} inputs has a near tie");
}

#[test]
fn long_context_logits_match_cpu() {
    ["mistral-window", "deepseek-v3-yarn-long", "glm-moe-dsa-bf16"].par_iter().for_each(|name| {
        let StableInput { seed, logits: expected } = find_stable_input(name);
        let directory = create_long_context_fixture(name);
        let model = load_gpu_model(directory.path(), None, get_precise_options());

        let difference = compute_max_difference(&expected, &compute_long_context_logits(model.decoder(), seed, 200));
        assert!(difference < TOLERANCE, "{name}, seed {seed}: {difference:e}");
    });
}

/// Asserts that the sequences of a mixed batch get the same logits as when each runs alone in smaller chunks.
fn assert_batch_invariant(decoder: &Decoder<Gpu>, case: &str) {
    struct Request {
        token_ids: Vec<u32>,
        phase: Phase,
        logit_row_count: usize,
    }
    let requests = [
        Request { token_ids: generate_token_ids(0, 3), phase: Phase::Decode, logit_row_count: 3 },
        Request { token_ids: generate_token_ids(1, 90), phase: Phase::Prefill, logit_row_count: 40 },
        Request { token_ids: generate_token_ids(2, 7), phase: Phase::Prefill, logit_row_count: 0 },
        Request { token_ids: generate_token_ids(3, 20), phase: Phase::Decode, logit_row_count: 20 },
    ];

    // The prefix ends inside a page, so each clone triggers a copy-on-write.
    let mut prefix = Sequence::default();
    decoder.run_sequence(&mut prefix, &generate_token_ids(0, 255), Phase::Prefill, 0).unwrap();
    let mut sequences = vec![prefix.clone(); requests.len()];
    let mut batch = Vec::from_iter(sequences.iter_mut().zip(&requests).map(|(sequence, request)| BatchEntry {
        sequence,
        token_ids: &request.token_ids,
        phase: request.phase,
        logit_row_count: request.logit_row_count,
    }));
    decoder.step(&mut batch).unwrap();

    for (batched, request) in sequences.iter().zip(&requests) {
        let mut unbatched = prefix.clone();
        let mut logits = Vec::<f32>::new();
        for chunk in request.token_ids.chunks(if request.phase == Phase::Prefill { 50 } else { 1 }) {
            decoder.run_sequence(&mut unbatched, chunk, request.phase, chunk.len()).unwrap();
            logits.extend(unbatched.logits());
        }
        assert_same_bits(batched.logits(), &logits[logits.len() - batched.logits().len()..], case);
    }
}

#[test]
fn logits_are_invariant_to_chunking_submissions_and_batching() {
    let models = [("llama-bf16", Some(Quant::Nvfp4)), ("qwen3-yarn-long", Some(Quant::Nf3)), (HYBRID_FIXTURE, None)];
    Vec::from_iter(list_gpu_options(false)).into_par_iter().for_each(|options| {
        models.into_par_iter().for_each(|(name, quant)| {
            let case = format!("{name}, {options:?}");
            let directory = create_long_context_fixture(name);
            let model = load_gpu_model(directory.path(), quant, options);
            let expected = compute_long_context_logits(model.decoder(), 0, LONG_PROMPT_TOKENS);
            assert_same_bits(&compute_long_context_logits(model.decoder(), 0, 67), &expected, &case);

            let split_options = GpuOptions { submission_products: Some(1 << 21), ..options };
            let split_model = load_gpu_model(directory.path(), quant, split_options);
            let split_logits = compute_long_context_logits(split_model.decoder(), 0, LONG_PROMPT_TOKENS);
            assert_same_bits(&split_logits, &expected, &case);

            assert_batch_invariant(model.decoder(), &case);
        });
    });
}

#[test]
fn logits_of_a_recurrent_model_are_batch_invariant() {
    for options in list_gpu_options(false) {
        let model = load_gpu_model(&get_fixture_path("qwen3-5"), None, options);
        assert_batch_invariant(model.decoder(), &format!("{options:?}"));
    }
}

#[test]
fn top_k_candidates_include_ties_and_non_finite_logits() {
    const VOCAB_SIZE: usize = 20_001;
    let gpu = Gpu::new(get_precise_options()).unwrap();

    // Row 0 is random, row 1 has many ties, row 2 is constant, and row 3 has non-finite values.
    let mut logits = generate_values(&mut create_seeded_rng(), 4 * VOCAB_SIZE);
    logits[VOCAB_SIZE..][..VOCAB_SIZE].iter_mut().for_each(|logit| *logit = (*logit * 300.0).round());
    logits[2 * VOCAB_SIZE..][..VOCAB_SIZE].fill(-3.0);
    logits[3 * VOCAB_SIZE + 7..][..2].copy_from_slice(&[f32::NAN, f32::NEG_INFINITY]);

    for top_k in [1, 50, 64] {
        let results = gpu.select_top_k_logits(&upload_buffer(&gpu, &logits, VOCAB_SIZE), top_k).unwrap().unwrap();
        assert_eq!(results.len(), 4);
        assert!(results[0].ids.len() < 3 * top_k);

        for (candidates, row) in results.iter().zip(logits.chunks(VOCAB_SIZE)) {
            let mut descending = Vec::from_iter(row.iter().copied().filter(|logit| logit.is_finite()));
            descending.sort_by(|a, b| b.total_cmp(a));
            assert!(candidates.ids.is_sorted());
            for (token_id, &logit) in (0..).zip(row) {
                let is_required = !logit.is_finite() || logit >= descending[top_k - 1];
                assert!(!is_required || candidates.ids.binary_search(&token_id).is_ok(), "token {token_id}");
            }

            let expected = Vec::from_iter(candidates.ids.iter().map(|&token_id| row[token_id as usize]));
            assert_eq!(to_bit_patterns(&candidates.logits), to_bit_patterns(&expected));
        }
    }
}

#[test]
fn sampling_from_top_k_candidates_matches_sampling_from_all_logits() {
    let directory = TestDirectory::from_fixture("llama-bf16");
    let model = load_gpu_model(directory.path(), None, get_precise_options());
    let prompt = Prompt::Text(generate_token_ids(0, 9));

    for (temperature, top_k) in [(0.0, 0), (1.5, 20)] {
        let generate_tokens = |logprobs| {
            let sampling = SamplingParams { temperature, top_k, top_p: 0.9, seed: Some(1), ..Default::default() };
            let options =
                GenerateOptions { sampling, logprobs, max_tokens: Some(30), ignore_eos: true, ..Default::default() };
            Vec::from_iter(model.session().generate(&prompt, &options).unwrap().map(Result::unwrap))
        };

        // Requesting log-probabilities forces a download of all logits.
        let expected = generate_tokens(Some(0));
        assert_eq!(expected.len(), 30);
        assert_eq!(generate_tokens(None), expected);
    }
}

#[test]
fn nvfp4_activation_quantization_matches_cpu() {
    let name = "qwen3-modelopt-nvfp4";
    let path = get_fixture_path(name);
    let options =
        LoadOptions { nvfp4_activations: true, gpu: get_precise_options(), ..make_load_options(None, PRECISE) };
    let (token_ids, unquantized_logits) = read_expected_logits(name, "logits");
    let cpu_logits = Model::load(&path, &options).unwrap().compute_logits(&token_ids, Phase::Prefill).unwrap();
    let gpu_logits =
        Model::<Gpu>::load_on(&path, &options).unwrap().compute_logits(&token_ids, Phase::Prefill).unwrap();

    let vocab_size = cpu_logits.len() / token_ids.len();
    let backend_kl = compute_mean_kl(&cpu_logits, &gpu_logits, vocab_size);
    let quantization_kl = compute_mean_kl(&cpu_logits, &unquantized_logits, vocab_size);
    assert!(backend_kl < quantization_kl / 10.0, "backend KL {backend_kl}, quantization KL {quantization_kl}");
}

#[test]
fn calibration_quality_matches_cpu() {
    let source = TestDirectory::from_fixture("llama-bf16").with_config(json!({ "max_position_embeddings": 48 }));
    let recipe = Recipe::new(Quant::Nf3, Calibration::Own);
    let options = LoadOptions { gpu: list_gpu_options(false).next().unwrap(), ..make_load_options(None, FAST) };

    let cpu_report = lowbit::quantize(source.path(), TestDirectory::empty().path().as_ref(), &recipe, &options);
    let gpu_report =
        lowbit::quantize_on::<Gpu>(source.path(), TestDirectory::empty().path().as_ref(), &recipe, &options);
    let cpu_kl = cpu_report.unwrap().reference_metrics.kl_divergence;
    let gpu_kl = gpu_report.unwrap().reference_metrics.kl_divergence;
    assert!((gpu_kl / cpu_kl - 1.0).abs() < 0.25, "GPU KL {gpu_kl}, CPU KL {cpu_kl}");
}

#[test]
fn kv_pool_compaction_does_not_change_logits() {
    let gpu = Arc::new(Gpu::new(get_precise_options()).unwrap());
    let files = ModelFiles::open(get_fixture_path("gemma3").as_ref()).unwrap();
    let decoder = Decoder::load(gpu.clone(), &files, DecoderOptions::default()).unwrap();
    let run_prefill = |token_ids: &[u32]| {
        let mut sequence = Sequence::default();
        decoder.run_sequence(&mut sequence, token_ids, Phase::Prefill, 1).unwrap();
        sequence
    };
    let compute_next_logits = |mut sequence: Sequence<Gpu>| {
        decoder.run_sequence(&mut sequence, &[9], Phase::Decode, 1).unwrap();
        to_bit_patterns(sequence.logits())
    };

    // The temporary sequences take the low page indices, so compaction must move the pages of `sequence`.
    let temporary_sequences = Vec::from_iter((0..20).map(|_| run_prefill(&[1, 2, 3])));
    let sequence = run_prefill(&[4, 5, 6]);
    let expected = compute_next_logits(sequence.clone());
    drop(temporary_sequences);

    let other_shape = GqaCacheShape::new(1, 1, 2);
    gpu.allocate_kv_page(KvCacheLayout::Gqa(other_shape), None).unwrap();
    assert_eq!(compute_next_logits(sequence), expected);
}

#[test]
fn allocation_failure_reports_its_size_and_is_recoverable() {
    let gpu = Gpu::new(get_precise_options()).unwrap();
    let huge_shape = GqaCacheShape::new(4096, 1 << 10, 1 << 10);
    let result = gpu.allocate_kv_page(KvCacheLayout::Gqa(huge_shape), None);
    assert!(matches!(result, Err(Error::OutOfMemory(_))));
    assert_error_contains(result, "cannot allocate 4295.0 MB on the GPU");

    let small_shape = GqaCacheShape { layer_count: 1, kv_head_count: 1, head_dim: 2, ..huge_shape };
    gpu.allocate_kv_page(KvCacheLayout::Gqa(small_shape), None).unwrap();
}

#[test]
fn command_lists_gpu_and_matches_cpu_output() {
    let directory = TestDirectory::from_fixture("llama-bf16");
    let run_command = |command_line: &str| {
        let arguments = command_line.split(' ').map(|word| if word == "MODEL" { directory.path() } else { word });
        let output = Command::new(env!("CARGO_BIN_EXE_lowbit")).args(arguments).arg("--json").output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice::<Value>(&output.stdout).unwrap()
    };
    let adapter_index = get_precise_options().adapter_index;
    let run_on_gpu = |command_line: &str| run_command(&format!("{command_line} --device gpu --gpu {adapter_index}"));

    assert_eq!(run_on_gpu("inspect MODEL")["gpu"], run_command("inspect")["gpus"][adapter_index]["name"]);

    let generate_command = "run MODEL --raw -p Hello -n 12 --temperature 0 --ignore-eos --precise";
    assert_eq!(run_on_gpu(generate_command)["text"].as_str().unwrap(), run_command(generate_command)["text"]);

    let report = run_on_gpu("bench MODEL --prompt 8 --generate 4 --repeat 1");
    assert!(report["generate_tps"].as_f64().unwrap() < report["generate_limit_tps"].as_f64().unwrap());
}
