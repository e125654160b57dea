//! Tests of the B1FO model, its file format and checkpoint export.

use std::fs;

use lowbit::CpuOptions;
use lowbit::fanout::{HEAD_COUNT_HINT, Model, Vectors, Weights, dot_product};
use safetensors::Dtype;

use super::{enumerate_isa_options, get_fanout_fixture_path};
use crate::fixtures::{Tensor, Tensors, TestDirectory, read_tensors};
use crate::support::{FAST, PRECISE, assert_error_contains, assert_same_bits, read_vectors};

const EMBEDDING_SIZE: usize = 20;
const DIRECTION_COUNT: usize = 7;

fn load_fixture_model(options: CpuOptions) -> Model {
    Model::load(get_fanout_fixture_path("model.bin"), &options).unwrap()
}

#[test]
fn file_round_trips() {
    let path = get_fanout_fixture_path("model.bin");
    assert!(Weights::read(path.as_ref()).unwrap().to_bytes() == fs::read(path).unwrap());
}

#[test]
fn directions_are_invariant_to_batch_and_thread_count() {
    let queries = read_vectors(&get_fanout_fixture_path("queries.npy"));
    let single_threaded = load_fixture_model(CpuOptions { threads: Some(1), ..FAST });
    let batched = load_fixture_model(CpuOptions { threads: Some(3), ..FAST }).run(&queries).unwrap();

    let run_unbatched = |row| single_threaded.run(&queries.select_rows([row])).unwrap().values().to_vec();
    assert_same_bits(batched.values(), &Vec::from_iter((0..queries.count()).flat_map(run_unbatched)), "a batch");
    assert_ne!(single_threaded.with_seed(1).unwrap().run(&queries).unwrap(), batched);
}

#[test]
fn fast_mode_matches_precise_mode_up_to_quantization_error() {
    // With zero noise and a zero query, only the output projection has quantization error.
    let query = Vectors::new(vec![0.0; EMBEDDING_SIZE], EMBEDDING_SIZE).unwrap();
    let noise = Vectors::new(vec![0.0; DIRECTION_COUNT * EMBEDDING_SIZE], EMBEDDING_SIZE).unwrap();
    let run_model = |options| load_fixture_model(options).run_with_noise(&query, &noise).unwrap();

    let reference = run_model(PRECISE);
    for options in enumerate_isa_options(FAST) {
        for (actual, expected) in run_model(options).rows().zip(reference.rows()) {
            assert!(dot_product(actual, expected) > 0.999, "{options:?}");
        }
    }
}

#[test]
fn corrupt_files_and_invalid_settings_are_rejected() {
    let file_bytes = fs::read(get_fanout_fixture_path("model.bin")).unwrap();
    let directory = TestDirectory::empty();
    let load_bytes = |bytes: &[u8]| {
        fs::write(directory.join("model.bin"), bytes).unwrap();
        Model::load(directory.join("model.bin"), &FAST)
    };

    for length in (0..40).chain((40..file_bytes.len()).step_by(4999)) {
        assert_error_contains(load_bytes(&file_bytes[..length]), "the file is truncated");
    }
    assert_error_contains(load_bytes(&[&file_bytes[..], &[0]].concat()), "header specifies 140784");
    for (word_index, value, expected) in [
        (0, 1, "not a B1FO file"),
        (1, 2, "version 2 is unknown"),
        (2, 100, "the hidden size must be a multiple of 32, not 100"),
        (2, 65536, "the file is truncated"),
        (4, u32::MAX, "the number of layers must be from 1 to 4096"),
        (5, 0, "the number of heads must be"),
        (5, 5, "5 heads do not divide"),
        (9, f32::NAN.to_bits(), "position has a value that is NaN"),
    ] {
        let mut corrupt_bytes = file_bytes.clone();
        corrupt_bytes[4 * word_index..][..4].copy_from_slice(&value.to_le_bytes());
        assert_error_contains(load_bytes(&corrupt_bytes), expected);
    }

    for (settings, expected) in [(r#"{"adds_query": true, "mean": [1]}"#, "20 finite"), (r#"{"sigma": 1}"#, "sigma")] {
        fs::write(directory.join("model.bin.json"), settings).unwrap();
        assert_error_contains(load_bytes(&file_bytes), expected);
    }
}

#[test]
fn invalid_vectors_are_rejected() {
    let model = load_fixture_model(FAST);
    let queries = read_vectors(&get_fanout_fixture_path("queries.npy"));
    assert_error_contains(model.run(&Vectors::new(vec![1.0; 8], 8).unwrap()), "dimension 8, but the model expects 20");
    assert_error_contains(model.run_with_noise(&queries, &queries), "the noise has 11 vectors");
    assert_error_contains(Vectors::new(vec![1.0, 1.0, f32::NAN, 1.0], 2), "vector 1 has a value that is NaN");
}

#[test]
fn invalid_checkpoints_are_rejected() {
    let checkpoint_path = get_fanout_fixture_path("state.safetensors");
    assert_error_contains(Weights::from_checkpoint(checkpoint_path.as_ref(), None), HEAD_COUNT_HINT);

    let convert_tensors = |tensors: &Tensors| {
        let directory = TestDirectory::empty().with_tensors("checkpoint", tensors);
        Weights::from_checkpoint(directory.join("checkpoint").as_ref(), Some(4))
    };
    let mut incomplete_tensors = read_tensors(&checkpoint_path);
    incomplete_tensors.remove("backbone.final_norm.bias");
    assert_error_contains(convert_tensors(&incomplete_tensors), "backbone.final_norm.bias is missing");

    for (name, tensor, expected) in [
        ("layers.9.norm1.bias", Tensor::scalar(0.0), "layers.2.norm1.weight is missing"),
        ("input_projection.weight", Tensor::from_floats(&[20, 96], &[0.0; 1920]), "[96, 20] is needed"),
        ("time_mlp.0.weight.scale", Tensor::from_floats(&[2], &[1.0; 2]), "has 2 scales"),
        ("query_projection.weight.packed", Tensor::new(Dtype::U8, &[96, 10], vec![0x87; 960]), "offset by 8"),
    ] {
        let mut tensors = read_tensors(&checkpoint_path);
        tensors.insert(format!("backbone.{name}"), tensor);
        assert_error_contains(convert_tensors(&tensors), expected);
    }
}
