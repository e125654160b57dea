//! Reads a synthetic matrix in each producer's layout, and compares it with the layout's definition.

use std::fs;

use lowbit_formats::checkpoint::WEIGHTS_FILE;
use lowbit_formats::files::CONFIG_FILE;
use lowbit_formats::format::{e4m3, nvfp4};
use lowbit_formats::{Checkpoint, Result, WeightSource};
use safetensors::Dtype::{self, BF16, F8_E4M3, F8_E8M0, F32, U8, U32};
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::assert_error_contains;

// Neither dimension is a multiple of 128, the default FP8 block size.
const ROW_COUNT: usize = 136;
const COLUMN_COUNT: usize = 160;

/// A tensor of the module `m`.
#[derive(Clone)]
struct TestTensor {
    suffix: &'static str,
    dtype: Dtype,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

struct TestScales {
    tensor: TestTensor,
    values: Vec<f32>,
}

/// Writes a checkpoint and dequantizes its matrix in two chunks. Of a stack of experts, reads the last.
fn read_weights(quantization_config: Value, expert_count: Option<usize>, tensors: &[TestTensor]) -> Result<Vec<f32>> {
    let directory = tempfile::tempdir().unwrap();
    let views = tensors.iter().map(|TestTensor { suffix, dtype, shape, bytes }| {
        (format!("m.{suffix}"), TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    fs::write(directory.path().join(WEIGHTS_FILE), safetensors::serialize(views, None).unwrap()).unwrap();
    let config = json!({ "quantization_config": quantization_config });
    fs::write(directory.path().join(CONFIG_FILE), config.to_string()).unwrap();

    let checkpoint = Checkpoint::open(directory.path())?;
    let matrix = match expert_count {
        Some(count) => checkpoint.get_stacked_matrix("m", count - 1, [count, ROW_COUNT, COLUMN_COUNT])?,
        None => checkpoint.get_matrix("m", ROW_COUNT, COLUMN_COUNT)?,
    };
    checkpoint.reject_unused_tensors([&matrix].into_iter(), |_| false)?;
    Ok([matrix.read_rows(0..21)?.dequantize(), matrix.read_rows(21..ROW_COUNT)?.dequantize()].concat())
}

/// Creates a weight tensor of arbitrary bytes, excluding E4M3's NaN encodings.
fn make_codes(dtype: Dtype, shape: &[usize]) -> TestTensor {
    let byte_count = shape.iter().product::<usize>() * dtype.bitsize() / 8;
    let bytes = (0..byte_count).map(|index| (index * index / 3 % 253) as u8).map(|byte| byte - u8::from(byte == 0x7F));
    TestTensor { suffix: "weight", dtype, shape: shape.into(), bytes: bytes.collect() }
}

/// Creates arbitrary scales. A `dtype` other than F32, BF16 or E4M3 is encoded as E8M0.
fn make_scales(suffix: &'static str, dtype: Dtype, shape: &[usize]) -> TestScales {
    let make_scale = |index: usize| match (dtype, (index * 7 + 3) % 23) {
        (F32, step) => (((step + 1) as f32 / 64.0).to_le_bytes().to_vec(), (step + 1) as f32 / 64.0),
        (BF16, step) => (((step + 1) as f32).to_le_bytes()[2..].to_vec(), (step + 1) as f32),
        (F8_E4M3, step) => (vec![step as u8 * 5], e4m3::decode(step as u8 * 5)),
        (_, step) => (vec![110 + step as u8], 2f32.powi(step as i32 - 17)),
    };
    let (bytes, values): (Vec<_>, _) = (0..shape.iter().product()).map(make_scale).unzip();
    TestScales { tensor: TestTensor { suffix, dtype, shape: shape.into(), bytes: bytes.concat() }, values }
}

fn make_scalar(suffix: &'static str, shape: &[usize], value: f32) -> TestTensor {
    TestTensor { suffix, dtype: F32, shape: shape.into(), bytes: value.to_le_bytes().into() }
}

/// Multiplies each of the row-major `levels` by the scale of its `block_height` by `block_width` block.
fn apply_scales(
    levels: impl Iterator<Item = f32>,
    scales: &[f32],
    block_height: usize,
    block_width: usize,
) -> Vec<f32> {
    let scales_per_row = COLUMN_COUNT.div_ceil(block_width);
    let get_scale = |index: usize| {
        scales[index / COLUMN_COUNT / block_height * scales_per_row + index % COLUMN_COUNT / block_width]
    };
    levels.enumerate().map(|(index, level)| level * get_scale(index)).collect()
}

fn decode_fp4(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.iter().flat_map(|byte| [byte & 15, byte >> 4]).map(|code| nvfp4::LEVELS[usize::from(code)])
}

fn decode_fp8(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.iter().map(|&byte| e4m3::decode(byte))
}

#[test]
fn global_scale_is_a_divisor_and_is_validated() {
    let codes = make_codes(U8, &[ROW_COUNT, COLUMN_COUNT / 2]);
    let scales = make_scales("weight_scale", F8_E4M3, &[ROW_COUNT, COLUMN_COUNT / 16]);
    let expected = apply_scales(decode_fp4(&codes.bytes).map(|level| level / 4.0), &scales.values, 1, 16);
    let read_with_scale = |suffix, tensor_scale| {
        read_weights(Value::Null, None, &[TestTensor { suffix, ..codes.clone() }, scales.tensor.clone(), tensor_scale])
    };

    for shape in [&[][..], &[1]] {
        assert!(read_with_scale("weight", make_scalar("weight_scale_2", shape, 0.25)).unwrap() == expected);
        assert!(read_with_scale("weight_packed", make_scalar("weight_global_scale", shape, 4.0)).unwrap() == expected);
    }
    for divisor in [0.0, 1e-40, f32::INFINITY, f32::NAN] {
        assert_error_contains(
            read_with_scale("weight_packed", make_scalar("weight_global_scale", &[1], divisor)),
            &format!("m.weight_global_scale is {divisor:e}, which is not a valid scale"),
        );
    }
    assert_error_contains(
        read_with_scale("weight_packed", make_scalar("input_global_scale", &[1], 1.0)),
        "m.weight_global_scale is missing",
    );
}

#[test]
fn fp8_supports_per_tensor_per_row_and_block_scales() {
    let make_fp8_config = |block_size: [usize; 2]| json!({ "quant_method": "fp8", "weight_block_size": block_size });
    let group = json!({ "weights": { "type": "float", "block_structure": [64, 48] } });
    let compressed_tensors = json!({ "quant_method": "compressed-tensors", "config_groups": { "group_0": group } });
    for (config, suffix, dtype, shape, block_height, block_width) in [
        (Value::Null, "weight_scale", F32, &[][..], ROW_COUNT, COLUMN_COUNT),
        (Value::Null, "weight_scale", BF16, &[1], ROW_COUNT, COLUMN_COUNT),
        (Value::Null, "weight_scale", F32, &[ROW_COUNT, 1], 1, COLUMN_COUNT),
        (Value::Null, "weight_scale_fp8", BF16, &[ROW_COUNT], 1, COLUMN_COUNT),
        (make_fp8_config([128, 128]), "weight_scale_inv", F32, &[2, 2], 128, 128),
        (make_fp8_config([100, 90]), "weight_scale_inv", F32, &[2, 2], 100, 90),
        (make_fp8_config([128, 128]), "weight_scale_inv", F8_E8M0, &[2, 2], 128, 128),
        (Value::Null, "weight_scale", F32, &[2, 1, 2, 1], 128, 128),
        (compressed_tensors, "weight_scale", BF16, &[3, 4], 64, 48),
        (json!({ "quant_method": "mxfp8" }), "weight_scale", U8, &[ROW_COUNT, COLUMN_COUNT / 32], 1, 32),
    ] {
        let codes = make_codes(F8_E4M3, &[ROW_COUNT, COLUMN_COUNT]);
        let scales = make_scales(suffix, dtype, shape);
        let expected = apply_scales(decode_fp8(&codes.bytes), &scales.values, block_height, block_width);
        assert!(read_weights(config, None, &[codes, scales.tensor]).unwrap() == expected, "{suffix} {dtype} {shape:?}");
    }
}

#[test]
fn microscaling_and_mlx_formats_dequantize_with_and_without_stacking() {
    for (code_dtype, bits, suffix, scale_dtype, block_size) in [
        (U8, 4, "weight_scale", U8, 32),
        (U8, 4, "weight_scale", F8_E8M0, 32),
        (F8_E4M3, 8, "weight_scale", U8, 32),
        (U32, 4, "scales", U8, 32),
        (U32, 8, "scales", U8, 32),
        (U32, 4, "scales", F8_E4M3, 16),
    ] {
        for expert_count in [None, Some(3)] {
            let make_shape = |column_count| Vec::from_iter(expert_count.into_iter().chain([ROW_COUNT, column_count]));
            let codes = make_codes(code_dtype, &make_shape(COLUMN_COUNT * bits / code_dtype.bitsize()));
            let mut scales = make_scales(suffix, scale_dtype, &make_shape(COLUMN_COUNT / block_size));
            // MLX has no E4M3 dtype, so it declares all scales as U8.
            if code_dtype == U32 {
                scales.tensor.dtype = U8;
            }

            let levels: Vec<_> =
                if bits == 4 { decode_fp4(&codes.bytes).collect() } else { decode_fp8(&codes.bytes).collect() };
            let stacked_weights = apply_scales(levels.into_iter(), &scales.values, 1, block_size);
            let expected = &stacked_weights[stacked_weights.len() - ROW_COUNT * COLUMN_COUNT..];
            let actual = read_weights(Value::Null, expert_count, &[codes, scales.tensor]).unwrap();
            assert!(actual == expected, "{code_dtype}, {bits} bits, block size {block_size}, {expert_count:?}");
        }
    }
}

#[test]
fn mlx_8_bit_affine_mode_applies_scales_and_biases() {
    let codes = make_codes(U32, &[ROW_COUNT, COLUMN_COUNT / 4]);
    let scales = make_scales("scales", BF16, &[ROW_COUNT, COLUMN_COUNT / 32]);
    let biases = make_scales("biases", F32, &[ROW_COUNT, COLUMN_COUNT / 32]);

    let scaled_codes = apply_scales(codes.bytes.iter().map(|&byte| byte.into()), &scales.values, 1, 32);
    let expected =
        Vec::from_iter(scaled_codes.iter().enumerate().map(|(index, value)| value + biases.values[index / 32]));
    assert!(read_weights(Value::Null, None, &[codes, scales.tensor, biases.tensor]).unwrap() == expected);
}

#[test]
fn invalid_scales_are_rejected() {
    let fp8_codes = make_codes(F8_E4M3, &[ROW_COUNT, COLUMN_COUNT]);
    let fp4_codes = make_codes(U8, &[ROW_COUNT, COLUMN_COUNT / 2]);
    let mlx_codes = make_codes(U32, &[ROW_COUNT, COLUMN_COUNT / 8]);
    let make_block_scales = |suffix, dtype| make_scales(suffix, dtype, &[ROW_COUNT, COLUMN_COUNT / 32]).tensor;
    let mut nan_scales = make_block_scales("weight_scale", U8);
    nan_scales.bytes.fill(0xFF);

    for (tensors, expected) in [
        (vec![fp8_codes.clone()], "m.weight_scale is missing"),
        (vec![fp8_codes.clone(), make_scales("weight_scale_inv", F32, &[3, 3]).tensor], "has the shape [3, 3]"),
        (vec![fp8_codes.clone(), make_scalar("weight_scale", &[], f32::NAN)], "m.weight contains a weight that is NaN"),
        (vec![fp8_codes, nan_scales.clone()], "m.weight contains a weight that is NaN or infinite"),
        (vec![fp4_codes, nan_scales], "m.weight_scale contains a block scale that is NaN"),
        (
            vec![mlx_codes, make_block_scales("scales", BF16), make_block_scales("biases", BF16)],
            "m.weight is in MLX's affine mode",
        ),
    ] {
        assert_error_contains(read_weights(Value::Null, None, &tensors), expected);
    }
}
