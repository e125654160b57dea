//! Compares GGUF files from llama.cpp's converter with their source checkpoints.

use lowbit::{Cpu, CpuOptions, Device, Isa, Phase};
use lowbit_compute::{AllocationKind, Linear, Projection};
use lowbit_formats::Checkpoint;
use lowbit_formats::checkpoint::StoredMatrix;
use lowbit_formats::gguf::Gguf;

use crate::fixtures::{TestDirectory, get_fixture_path, read_tensors};
use crate::support::{
    FAST, PHASES, PRECISE, assert_error_contains, assert_logits_match_fixture, compute_max_difference, compute_mean_kl,
    load_model, read_expected_logits,
};

#[test]
fn converted_models_match_their_source_logits() {
    for (name, split_suffix) in [
        ("llama-ct-nvfp4", "-00001-of-00003"),
        ("llama-ct-nvfp4", "-00003-of-00003"),
        ("qwen3-modelopt-nvfp4", ""),
        ("qwen3-moe-modelopt-mixed", ""),
        ("granite-moe", ""),
        ("mixtral", ""),
        ("bitnet-autobitlinear", ""),
    ] {
        let path = get_fixture_path(&format!("gguf-models/{name}{split_suffix}.gguf"));
        assert_logits_match_fixture(&path, name);

        // On the fast path, activation quantization can change which experts a router selects.
        let model = load_model(&path, FAST);
        if model.decoder().spec().find_moe().is_some() {
            continue;
        }
        let (token_ids, reference) = read_expected_logits(name, "logits");
        for phase in PHASES {
            let kl = compute_mean_kl(&reference, &model.compute_logits(&token_ids, phase).unwrap(), 256);
            assert!(kl < 0.004, "{name}, {phase:?}: {kl}");
        }
    }
}

/// Multiplies `stored` by each one-hot vector, `batch_size` at a time, and returns the result: the transposed matrix.
fn multiply_by_identity(
    cpu: &Cpu,
    stored: &StoredMatrix,
    column_count: usize,
    batch_size: usize,
    phase: Phase,
) -> Vec<f32> {
    let matrix = cpu.load_matrix(&[Projection::new(stored)], AllocationKind::Arena).unwrap();
    let mut input = Default::default();
    let mut output = Default::default();
    let mut transposed = Vec::new();
    for indices in Vec::from_iter(0..column_count).chunks(batch_size) {
        let one_hot_rows =
            indices.iter().flat_map(|&index| (0..column_count).map(move |column| f32::from(column == index)));
        cpu.upload(&Vec::from_iter(one_hot_rows), column_count, &mut input);
        let prefill_row_count = if phase == Phase::Prefill { indices.len() } else { 0 };
        cpu.apply_linear(&Linear { prefill_row_count, ..Linear::new(&matrix) }, &input, &mut output);
        cpu.download(&output, 0..indices.len(), &mut transposed).unwrap();
    }
    transposed
}

#[test]
fn one_hot_inputs_reproduce_the_columns_of_every_type() {
    let gguf = Gguf::open(get_fixture_path("gguf-types/blocks.gguf").as_ref()).unwrap();
    let checkpoint = Checkpoint::from_gguf(&gguf).unwrap();
    let expected_tensors = read_tensors(get_fixture_path("gguf-types/expected.safetensors"));
    assert_eq!(expected_tensors.len(), 20);

    // The fast path may quantize prefill weights, or sums of inputs, to 8 bits. A wrong code gives a far larger error.
    let modes = [(PRECISE, Phase::Decode, 1e-6), (FAST, Phase::Decode, 0.01), (FAST, Phase::Prefill, 0.06)];
    for (isa, (options, phase, tolerance)) in Isa::list_available().flat_map(|isa| modes.map(|mode| (isa, mode))) {
        let cpu = Cpu::new(CpuOptions { isa: Some(isa), ..options }).unwrap();
        for (name, tensor) in &expected_tensors {
            let weights = tensor.to_floats();
            let row_count = tensor.shape[0];
            let column_count = tensor.shape[1];
            let get_transposed = |index: usize| weights[index % row_count * column_count + index / row_count];
            let expected = Vec::from_iter((0..weights.len()).map(get_transposed));
            let absmax = weights.iter().fold(0.0, |absmax, weight| weight.abs().max(absmax));

            let stored = checkpoint.get_matrix(name, row_count, column_count).unwrap();
            for batch_size in [1, 5] {
                let actual = multiply_by_identity(&cpu, &stored, column_count, batch_size, phase);
                let error = compute_max_difference(&actual, &expected) / absmax;
                assert!(error < tolerance, "{name}, {isa}, {options:?}, {batch_size} tokens, {phase:?}: {error:e}");
            }
        }
    }
}

#[test]
fn metadata_that_could_change_results_is_rejected_by_name() {
    const HEADER_BYTES: usize = 24;
    const KEY_COUNT_OFFSET: usize = 16;
    const STRING_TYPE_ID: u32 = 8;
    /// With this many bytes in its key and value, an entry takes 64 bytes and keeps the tensor data aligned.
    const ENTRY_TEXT_BYTES: usize = 44;

    let file = std::fs::read(get_fixture_path("gguf-models/mixtral.gguf")).unwrap();
    let encode_string = |bytes: &[u8]| [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
    for (key, expected) in [
        ("other.hadamard.version", "other.hadamard.version declares rotated weights"),
        ("llama.final_logit_softcapping", "the key llama.final_logit_softcapping is not supported"),
    ] {
        let value = vec![b'1'; ENTRY_TEXT_BYTES - key.len()];
        let entry =
            [encode_string(key.as_bytes()), STRING_TYPE_ID.to_le_bytes().into(), encode_string(&value)].concat();
        let mut bytes = [&file[..HEADER_BYTES], &entry, &file[HEADER_BYTES..]].concat();
        bytes[KEY_COUNT_OFFSET] += 1;
        let directory = TestDirectory::empty().with_file("model.gguf", bytes);
        assert_error_contains(lowbit::open_model_files(&directory.join("model.gguf"), None), expected);
    }
}
