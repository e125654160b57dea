//! Compares the dequantization of each GGUF tensor type with ggml's output for the same bytes.

use std::fs;

use lowbit_formats::gguf::{Gguf, TensorEntry};
use lowbit_formats::{Checkpoint, WeightSource};
use safetensors::SafeTensors;

use crate::support::{assert_error_contains, get_fixture_path};

#[test]
fn every_type_dequantizes_exactly_as_its_reference_does() {
    for (fixture, type_count) in [("gguf-blocks", 5), ("gguf-types", 20), ("gguf-codebooks", 8)] {
        let mut gguf = Gguf::open(&get_fixture_path(fixture).join("blocks.gguf")).unwrap();
        assert_eq!(gguf.tensors.len(), type_count);
        // Only one fixture's tensor names have the suffix that `get_matrix` requires.
        for entry in &mut gguf.tensors {
            entry.name = format!("{}.weight", entry.name.trim_end_matches(".weight"));
        }
        let checkpoint = Checkpoint::from_gguf(&gguf).unwrap();
        let reference_file = fs::read(get_fixture_path(fixture).join("expected.safetensors")).unwrap();
        let reference_tensors = SafeTensors::deserialize(&reference_file).unwrap();

        for TensorEntry { name, shape, .. } in &gguf.tensors {
            let module = name.trim_end_matches(".weight");
            let row_count = shape[0];
            let column_count = shape[1];
            let expected = reference_tensors.tensor(module).unwrap().data().as_chunks().0;
            let expected = Vec::from_iter(expected.iter().map(|&bytes| f32::from_le_bytes(bytes)));

            let matrix = checkpoint.get_matrix(module, row_count, column_count).unwrap();
            assert!(matrix.read_rows(0..row_count).unwrap().dequantize() == expected, "{name}");
            assert!(matrix.read_rows(1..3).unwrap().dequantize() == expected[column_count..3 * column_count], "{name}");
        }
    }
}

#[test]
fn tensor_that_matches_no_type_or_several_is_rejected() {
    let gguf = Gguf::open(&get_fixture_path("gguf-types/ambiguous.gguf")).unwrap();
    for (type_id, column_count, expected) in [
        (42, 128, "could be Q2_0 or Q2_0 in groups of 128, which share the type id 42"),
        (42, 256, "has 64 bytes, but Q2_0 requires 72; the file is truncated, or uses the type ids of a ggml fork"),
        (41, 128, "has 64 bytes, but Q1_0 requires 18"),
        (12, 128, "has the shape [1, 128], but the row length of Q4_K must be a multiple of 256"),
        (16, 256, "has 64 bytes, but IQ2_XXS requires 66"),
        (999, 128, "has the type id 999, which is not supported"),
    ] {
        let tensors = vec![TensorEntry { type_id, shape: vec![1, column_count], ..gguf.tensors[0].clone() }];
        let result = Checkpoint::from_gguf(&Gguf { tensors, ..gguf.clone() });
        assert_error_contains(result, &format!("ambiguous.gguf: tensor small.weight {expected}"));
    }
}

#[test]
fn non_finite_scale_is_rejected() {
    let source_path = get_fixture_path("gguf-types/blocks.gguf");
    let mut bytes = fs::read(&source_path).unwrap();
    let mut entries = Gguf::open(&source_path).unwrap().tensors;
    // ggml's NVFP4 scales are always finite.
    entries.retain(|entry| entry.name != "nvfp4.weight");
    for entry in &entries {
        bytes[entry.offset as usize..][..entry.padded_bytes as usize].fill(0xFF);
    }
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("m.gguf");
    fs::write(&path, bytes).unwrap();

    let checkpoint = Checkpoint::from_gguf(&Gguf::open(&path).unwrap()).unwrap();
    for TensorEntry { name, shape, .. } in &entries {
        let matrix = checkpoint.get_matrix(name.trim_end_matches(".weight"), shape[0], shape[1]);
        let message = matrix.and_then(|matrix| matrix.read_rows(0..1)).unwrap_err().to_string();
        assert!(message.contains(name) && message.contains("NaN"), "{message}");
    }
}
