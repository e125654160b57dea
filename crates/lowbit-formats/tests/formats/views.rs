//! Views of a stored matrix, bare expert parameters and non-finite JSON numbers, against their definitions.

use std::fs;

use lowbit_formats::checkpoint::{StoredMatrix, WEIGHTS_FILE};
use lowbit_formats::files::read_json;
use lowbit_formats::format::{e4m3, float, nvfp4};
use lowbit_formats::{Checkpoint, ExtendedFloat, Format, QuantizedView, WeightSource};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{assert_error_contains, generate_weights, quantize_matrix, read_all_rows, write_checkpoint};

const EXPERT_COUNT: usize = 3;
const ROW_COUNT: usize = 10;
const COLUMN_COUNT: usize = 64;
const WEIGHT_COUNT: usize = ROW_COUNT * COLUMN_COUNT;
const STACK_SHAPE: [usize; 3] = [EXPERT_COUNT, ROW_COUNT, COLUMN_COUNT];

/// Opens a checkpoint of `tensors`, each given as its name, type, shape and bytes.
fn open_checkpoint(tensors: &[(&str, Dtype, &[usize], &[u8])]) -> (Checkpoint, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let views =
        tensors.iter().map(|&(name, dtype, shape, bytes)| (name, TensorView::new(dtype, shape.into(), bytes).unwrap()));
    fs::write(directory.path().join(WEIGHTS_FILE), safetensors::serialize(views, None).unwrap()).unwrap();
    (Checkpoint::open(directory.path()).unwrap(), directory)
}

fn dequantize_matrix(matrix: &dyn WeightSource) -> Vec<f32> {
    read_all_rows(matrix).unwrap().dequantize()
}

/// Returns bytes that are neither of E4M3's NaN encodings.
fn generate_bytes(count: usize) -> Vec<u8> {
    (0..count).map(|index| (index * index / 3 % 253) as u8 & 0xFD).collect()
}

#[test]
fn row_and_column_views_select_the_dequantized_weights() {
    for format in Format::RTN_FORMATS {
        let rows = quantize_matrix(format, COLUMN_COUNT, &generate_weights(0, WEIGHT_COUNT, 1.0));
        let weights = rows.dequantize();
        let directory = tempfile::tempdir().unwrap();
        write_checkpoint(directory.path(), &rows);
        let matrix = Checkpoint::open(directory.path()).unwrap().get_matrix("m", ROW_COUNT, COLUMN_COUNT).unwrap();
        let gather_weights = |rows: &[usize], columns: &[usize]| {
            let indices = rows.iter().flat_map(|row| columns.iter().map(move |column| row * COLUMN_COUNT + column));
            Vec::from_iter(indices.map(|index| weights[index]))
        };
        let all_columns = Vec::from_iter(0..COLUMN_COUNT);

        let selected = matrix.slice_rows(1..ROW_COUNT).select_rows([8, 0, 2, 4, 4, 5, 1]).slice_rows(1..7);
        let row_indices = [1, 3, 5, 5, 6, 2];
        assert_eq!(selected.info().format, format);
        assert_eq!(dequantize_matrix(&selected), gather_weights(&row_indices, &all_columns), "{format}");
        assert_eq!(dequantize_matrix(&selected.select_columns([9, 3])), gather_weights(&row_indices, &[9, 3]));

        // The second permutation composes with the first.
        let order = Vec::from_iter((0..COLUMN_COUNT).map(|column| (5 * column + 3) % COLUMN_COUNT));
        let squared_order = Vec::from_iter(order.iter().map(|&column| order[column]));
        let permuted = selected.permute_columns(&order).permute_columns(&order);
        assert_eq!(dequantize_matrix(&permuted), gather_weights(&row_indices, &squared_order), "{format}");
        assert_eq!(permuted.find_quantized_form(format).is_some(), !format.is_float());
    }
}

#[test]
fn input_major_experts_are_transposed() {
    let weights = generate_weights(0, EXPERT_COUNT * WEIGHT_COUNT, 1.0);
    let stored_shape = [EXPERT_COUNT, COLUMN_COUNT, ROW_COUNT];
    for (dtype, format) in [(Dtype::F32, Format::F32), (Dtype::BF16, Format::Bf16)] {
        let stored = quantize_matrix(format, ROW_COUNT, &weights);
        let last_expert = &stored.dequantize()[2 * WEIGHT_COUNT..];
        let get_weight = |index: usize| last_expert[index % COLUMN_COUNT * ROW_COUNT + index / COLUMN_COUNT];
        let expected = Vec::from_iter((0..WEIGHT_COUNT).map(get_weight));

        let (checkpoint, _directory) = open_checkpoint(&[("experts", dtype, &stored_shape, &stored.codes)]);
        let matrix = checkpoint.get_input_major_matrix("experts", 2, STACK_SHAPE).unwrap();
        assert_eq!(matrix.read_rows(3..5).unwrap().dequantize(), expected[3 * COLUMN_COUNT..5 * COLUMN_COUNT]);
        assert_eq!(dequantize_matrix(&QuantizedView::new(matrix, format).unwrap()), expected);
        assert_error_contains(checkpoint.get_stacked_matrix("experts", 2, STACK_SHAPE), "has the shape [3, 64, 10]");
    }
}

#[test]
fn mxfp4_blocks_have_the_even_column_in_the_low_nibble() {
    let codes = generate_bytes(EXPERT_COUNT * WEIGHT_COUNT / 2);
    let exponents = Vec::from_iter((0..EXPERT_COUNT * ROW_COUNT * 2).map(|index| 120 + index as u8 % 11));
    let (checkpoint, _directory) = open_checkpoint(&[
        ("experts_blocks", Dtype::U8, &[EXPERT_COUNT, ROW_COUNT, 2, 16], &codes),
        ("experts_scales", Dtype::U8, &[EXPERT_COUNT, ROW_COUNT, 2], &exponents),
    ]);
    let get_weight = |index: usize| {
        let level = nvfp4::LEVELS[usize::from(codes[index / 2] >> (index % 2 * 4) & 15)];
        level * 2f32.powi(i32::from(exponents[index / 32]) - 127)
    };

    let matrix = checkpoint.get_input_major_matrix("experts", 1, STACK_SHAPE).unwrap();
    assert_eq!(dequantize_matrix(&matrix), Vec::from_iter((WEIGHT_COUNT..2 * WEIGHT_COUNT).map(get_weight)));
    checkpoint.reject_unused_tensors([&matrix].into_iter(), |_| false).unwrap();
}

#[test]
fn fp8_scale_may_belong_to_a_bare_parameter_or_to_a_sharded_table() {
    let codes = generate_bytes(EXPERT_COUNT * WEIGHT_COUNT);
    let last_codes = &codes[2 * WEIGHT_COUNT..];
    let scales = float::encode_f32(&[1.0, 2.0, 0.25]);
    let (checkpoint, _directory) = open_checkpoint(&[
        ("experts", Dtype::F8_E4M3, &STACK_SHAPE, &codes),
        ("experts_scale_inv", Dtype::F32, &[EXPERT_COUNT], &scales),
        ("experts_activation_scale", Dtype::F32, &[EXPERT_COUNT], &scales),
        ("table.shard_7.weight", Dtype::F8_E4M3, &[ROW_COUNT, COLUMN_COUNT], last_codes),
        ("table.weight_scale", Dtype::F32, &[1], &scales[8..]),
    ]);
    let expected = Vec::from_iter(last_codes.iter().map(|&code| e4m3::decode(code) * 0.25));

    let matrices: [StoredMatrix; 2] = [
        checkpoint.get_stacked_matrix("experts", 2, STACK_SHAPE).unwrap(),
        checkpoint.get_matrix("table.shard_7", ROW_COUNT, COLUMN_COUNT).unwrap(),
    ];
    for matrix in &matrices {
        assert_eq!(dequantize_matrix(matrix), expected);
        assert_eq!(matrix.select_rows([0, 2]).select_runtime_format(false, true), Format::Int8);
        assert_eq!(matrix.select_runtime_format(true, true), Format::F32);
    }
    checkpoint.reject_unused_tensors(matrices.iter(), |_| false).unwrap();
}

#[test]
fn json_may_have_the_non_finite_numbers_of_python_and_transformers() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("config.json");
    fs::write(&path, r#"[0.5, Infinity, -Infinity, {"__float__": "Infinity"}, 3, NaN]"#).unwrap();
    let [numbers @ .., nan] = read_json::<[ExtendedFloat; 6]>(&path).unwrap();
    assert_eq!(numbers, [0.5, f64::INFINITY, f64::NEG_INFINITY, f64::INFINITY, 3.0].map(ExtendedFloat));
    assert!(nan.0.is_nan());

    fs::write(&path, r#"["é NaN \" Infinity \\", NaN]"#).unwrap();
    assert_eq!(read_json::<Value>(&path).unwrap(), json!(["é NaN \" Infinity \\", {"__float__": "NaN"}]));
    assert_error_contains(read_json::<Vec<ExtendedFloat>>(&path), "expected a number, Infinity");
}
