//! Batch invariance: a sequence's logits depend only on its tokens and their phases.

use lowbit::{BatchEntry, Cpu, CpuOptions, Isa, Model, Phase, Quant, Sequence};
use serde_json::json;

use crate::fixtures::{TestDirectory, get_fixture_path};
use crate::support::{
    FAST, HYBRID_FIXTURE, PHASES, PRECISE, assert_error_contains, assert_same_bits, generate_token_ids, load_model,
    make_load_options,
};

/// This is longer than one forward pass.
const PROMPT_LENGTH: usize = 530;
const OUTPUT_LENGTH: usize = 4;

/// Calls `run_test` with a description and a loader, which takes a thread count, for each of a set of models. They
/// cover several sizes, sliding windows, experts and indexers, on the fast and precise paths.
fn for_each_model(run_test: impl Fn(&str, &dyn Fn(usize) -> Model)) {
    let mut cases = vec![
        ("llama-bf16", Some(Quant::Nvfp4), FAST),
        ("qwen3-yarn-long", Some(Quant::Nf3), FAST),
        ("llama-linear-odd", Some(Quant::Int8), FAST),
        ("qwen2-yarn", Some(Quant::Nvfp4), PRECISE),
        ("gemma3", Some(Quant::Nvfp4), FAST),
        ("bitnet-bitlinear", None, FAST),
        ("qwen3-moe-modelopt-mixed", None, FAST),
        ("deepseek-v3-yarn-long", None, PRECISE),
        (HYBRID_FIXTURE, None, FAST),
    ];
    for isa in Isa::list_available().skip(1) {
        let cpu = CpuOptions { isa: Some(isa), ..FAST };
        cases.push(("llama-linear-odd", Some(Quant::Nvfp4), cpu));
        cases.push(("deepseek-v3-yarn-long", Some(Quant::Hybrid), cpu));
    }

    for (name, quant, cpu) in cases {
        // This `index_topk` spans more than one KV split of the attention kernel, and is less than the prompt length.
        let overrides = json!({ "max_position_embeddings": 1024, "index_topk": 270 });
        let directory = TestDirectory::from_fixture(name).with_config(overrides);
        run_test(&format!("{name}, {quant:?}, {cpu:?}"), &|thread_count| {
            let options = make_load_options(quant, CpuOptions { threads: Some(thread_count), ..cpu });
            Model::load(directory.path(), &options).unwrap()
        });
    }
}

/// Appends `token_ids` to `sequence`, and returns the logits of all of them.
fn compute_logits(model: &Model, sequence: &mut Sequence<Cpu>, token_ids: &[u32], phase: Phase) -> Vec<f32> {
    model.decoder().run_sequence(sequence, token_ids, phase, token_ids.len()).unwrap();
    sequence.logits().to_vec()
}

/// Returns the logits of a prompt and an output, run in chunks of at most `chunk_size` tokens.
fn compute_chunked_logits(model: &Model, chunk_size: usize) -> Vec<f32> {
    let prompt_ids = generate_token_ids(0, PROMPT_LENGTH);
    let output_ids = generate_token_ids(1, OUTPUT_LENGTH);
    let mut sequence = Sequence::default();
    let mut logits = Vec::new();
    for (token_ids, phase) in [(prompt_ids, Phase::Prefill), (output_ids, Phase::Decode)] {
        logits
            .extend(token_ids.chunks(chunk_size).flat_map(|chunk| compute_logits(model, &mut sequence, chunk, phase)));
    }
    logits
}

#[test]
fn logits_do_not_depend_on_thread_count_or_chunk_size() {
    for_each_model(|case, load_with_threads| {
        let expected = compute_chunked_logits(&load_with_threads(1), PROMPT_LENGTH);
        for (thread_count, chunk_size) in [(3, PROMPT_LENGTH), (1, 1), (2, 67)] {
            let actual = compute_chunked_logits(&load_with_threads(thread_count), chunk_size);
            assert_same_bits(&actual, &expected, format!("{case}: {thread_count} threads, chunks of {chunk_size}"));
        }
    });
}

/// The input of one sequence in a step.
struct StepInput {
    token_ids: Vec<u32>,
    phase: Phase,
    logit_row_count: usize,
}

#[test]
fn logits_do_not_depend_on_the_rest_of_the_batch() {
    let mut seeds = 0..;
    let mut make_input = |token_count, phase, logit_row_count| StepInput {
        token_ids: generate_token_ids(seeds.next().unwrap(), token_count),
        phase,
        logit_row_count,
    };
    let steps = [
        [
            make_input(3, Phase::Decode, 3),
            make_input(PROMPT_LENGTH, Phase::Prefill, 40),
            make_input(70, Phase::Prefill, 0),
        ],
        [make_input(21, Phase::Prefill, 1), make_input(1, Phase::Decode, 1), make_input(2, Phase::Decode, 1)],
        [make_input(1, Phase::Decode, 1), make_input(1, Phase::Decode, 1), make_input(0, Phase::Prefill, 0)],
    ];

    for_each_model(|case, load_with_threads| {
        let model = load_with_threads(2);
        let vocab_size = model.decoder().spec().vocab_size;
        let mut batched = vec![Sequence::default(); 3];
        let mut unbatched = vec![Sequence::default(); 3];
        for (step_index, inputs) in steps.iter().enumerate() {
            let entries = batched.iter_mut().zip(inputs).map(|(sequence, input)| BatchEntry {
                sequence,
                token_ids: &input.token_ids,
                phase: input.phase,
                logit_row_count: input.logit_row_count,
            });
            model.decoder().step(&mut Vec::from_iter(entries)).unwrap();

            for (index, input) in inputs.iter().enumerate() {
                let all_logits = compute_logits(&model, &mut unbatched[index], &input.token_ids, input.phase);
                let expected = &all_logits[(input.token_ids.len() - input.logit_row_count) * vocab_size..];
                assert_same_bits(
                    batched[index].logits(),
                    expected,
                    format!("{case}: step {step_index}, sequence {index}"),
                );
            }
        }
    });
}

#[test]
fn cloned_and_restored_sequences_match_new_ones() {
    for name in ["qwen3-modelopt-nvfp4", HYBRID_FIXTURE] {
        assert_clone_and_restore_match_new_sequences(&load_model(&get_fixture_path(name), FAST));
    }
}

fn assert_clone_and_restore_match_new_sequences(model: &Model) {
    let prompt_ids = generate_token_ids(0, 150);
    let long_suffix = generate_token_ids(1, 70);
    let short_suffix = generate_token_ids(2, 5);
    let assert_continuation_matches = |sequence: &mut Sequence<Cpu>, suffix_ids: &[u32], position: usize| {
        let mut new_sequence = Sequence::default();
        compute_logits(model, &mut new_sequence, sequence.token_ids(), Phase::Prefill);
        let expected = compute_logits(model, &mut new_sequence, suffix_ids, Phase::Prefill);
        assert_same_bits(&compute_logits(model, sequence, suffix_ids, Phase::Prefill), &expected, position);
    };

    // The positions are on both sides of a page boundary.
    for position in [0, 63, 64, 65, 150] {
        let mut original = Sequence::default();
        compute_logits(model, &mut original, &prompt_ids, Phase::Prefill);
        let mut clone = original.clone();
        assert_eq!(clone.restore(position), position);
        assert_eq!(clone.token_ids(), &prompt_ids[..position]);
        assert!(clone.logits().is_empty());

        assert_continuation_matches(&mut clone, &long_suffix, position);
        assert_eq!(original.token_ids(), prompt_ids);
        assert_continuation_matches(&mut original, &short_suffix, position);
        assert_continuation_matches(&mut clone, &short_suffix, position);
    }
}

#[test]
fn rejected_step_leaves_all_sequences_unchanged() {
    let model = load_model(&get_fixture_path("mistral-window"), FAST);
    for (token_ids, logit_row_count, expected) in [
        (&[1, 64][..], 1, "token id 64 is outside the model's vocabulary of 64"),
        (&[1; 129], 1, "has 129 tokens, but the model's context length is 128"),
        (&[1], 2, "logit_row_count 2 exceeds the 1 new tokens"),
    ] {
        let mut valid = Sequence::default();
        let mut invalid = Sequence::default();
        let batch = &mut [
            BatchEntry { sequence: &mut valid, token_ids: &[3, 4], phase: Phase::Prefill, logit_row_count: 1 },
            BatchEntry { sequence: &mut invalid, token_ids, phase: Phase::Prefill, logit_row_count },
        ];
        assert_error_contains(model.decoder().step(batch), expected);
        assert!(valid.token_ids().is_empty() && invalid.token_ids().is_empty());
    }
}

#[test]
fn overflow_fails_the_step_and_leaves_the_sequence_usable() {
    const ROW_BYTES: usize = 256;
    const OVERFLOW_TOKEN_ID: u32 = 7;
    const EMBEDDING_NAME: &str = "model.embed_tokens.weight";
    // Only one token has a nonzero first channel. The first layer's value projection scales that channel until its
    // square overflows, which the 16-bit KV cache cannot handle.
    let directory = TestDirectory::from_fixture("qwen3-bf16").edit_tensors(|tensors| {
        for (name, high_byte) in [(EMBEDDING_NAME, 0), ("model.layers.0.self_attn.v_proj.weight", 0x60)] {
            for row in tensors.get_mut(name).unwrap().bytes.chunks_mut(ROW_BYTES) {
                row[..2].copy_from_slice(&[0, high_byte]);
            }
        }
        tensors.get_mut(EMBEDDING_NAME).unwrap().bytes[OVERFLOW_TOKEN_ID as usize * ROW_BYTES + 1] = 0x3F;
    });
    let model = load_model(directory.path(), FAST);
    let overflowing_ids = [8, 9, 10, OVERFLOW_TOKEN_ID];
    let valid_ids = [11, 12];

    for phase in PHASES {
        let mut sequence = Sequence::default();
        let result = model.decoder().run_sequence(&mut sequence, &overflowing_ids, phase, 1);
        assert_error_contains(result, "precise mode has more range");
        let actual = compute_logits(&model, &mut sequence, &valid_ids, phase);
        assert_same_bits(&actual, &model.compute_logits(&valid_ids, phase).unwrap(), "after the overflow");
    }
    load_model(directory.path(), PRECISE).compute_logits(&overflowing_ids, Phase::Prefill).unwrap();
}
