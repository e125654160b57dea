//! Round trips of matrices through a safetensors checkpoint.

use std::fs;

use lowbit_formats::checkpoint::WEIGHTS_FILE;
use lowbit_formats::{Checkpoint, Format, QuantizedRows, QuantizedView, Result};
use safetensors::SafeTensors;

use crate::support::{
    COLUMN_COUNTS, assert_error_contains, generate_weights, quantize_matrix, read_all_rows, write_checkpoint,
};

/// Writes `rows` to a checkpoint, and reads them back in `format`.
fn write_and_read(rows: &QuantizedRows, format: Format) -> Result<QuantizedRows> {
    let directory = tempfile::tempdir().unwrap();
    write_checkpoint(directory.path(), rows);
    let matrix = Checkpoint::open(directory.path())?.get_matrix("m", rows.info.row_count, rows.info.column_count)?;
    read_all_rows(&QuantizedView::new(matrix, format)?)
}

#[test]
fn round_trip_preserves_bytes_and_size_for_any_column_count() {
    // With this many rows, the widest matrix is written in several chunks.
    const ROW_COUNT: usize = 60;
    for (format, row_sizes, tensor_scale_bytes) in [
        (Format::F32, [4, 60, 68, 688, 2304, 10752], 0),
        (Format::F16, [2, 30, 34, 344, 1152, 5376], 0),
        (Format::Bf16, [2, 30, 34, 344, 1152, 5376], 0),
        (Format::Int8, [34, 34, 34, 204, 612, 2856], 0),
        (Format::Nvfp4, [9, 9, 18, 99, 324, 1512], 4),
        (Format::Nf3, [13, 13, 13, 78, 234, 1092], 0),
    ] {
        for (column_count, row_bytes) in COLUMN_COUNTS.into_iter().zip(row_sizes) {
            let case = format!("{format}, {column_count} columns");
            let weights = generate_weights(0, ROW_COUNT * column_count, 0.1);
            let rows = quantize_matrix(format, column_count, &weights);
            let directory = tempfile::tempdir().unwrap();
            write_checkpoint(directory.path(), &rows);

            let file = fs::read(directory.path().join(WEIGHTS_FILE)).unwrap();
            let tensors = SafeTensors::deserialize(&file).unwrap();
            let stored_bytes: usize = tensors.iter().map(|(_, tensor)| tensor.data().len()).sum();
            assert_eq!(stored_bytes, ROW_COUNT * row_bytes + tensor_scale_bytes, "{case}");
            assert_eq!(rows.info.byte_count(), stored_bytes, "{case}");

            let matrix = Checkpoint::open(directory.path()).unwrap().get_matrix("m", ROW_COUNT, column_count).unwrap();
            assert!(read_all_rows(&matrix).unwrap() == rows, "{case}");
            let float_rows = quantize_matrix(Format::F32, column_count, &weights);
            assert!(write_and_read(&float_rows, format).unwrap() == rows, "{case}");
        }
    }
}

#[test]
fn invalid_values_are_rejected_with_the_tensor_name() {
    type Corruption = fn(&mut QuantizedRows);
    let cases: [(Format, Corruption, &str); 10] = [
        (
            Format::F32,
            |rows| rows.codes[10..12].copy_from_slice(&[0x80, 0xFF]),
            "m.weight contains a weight that is NaN",
        ),
        (
            Format::Bf16,
            |rows| rows.codes[10..12].copy_from_slice(&[0xC0, 0x7F]),
            "m.weight contains a weight that is NaN",
        ),
        (Format::F16, |rows| rows.codes[11] = 0x7C, "m.weight contains a weight that is NaN"),
        (Format::Int8, |rows| rows.scales[3] = 0x7E, "m.weight_scale contains a block scale that is NaN"),
        (Format::Nvfp4, |rows| rows.scales[3] = 0x7F, "m.weight_scale contains a block scale that is NaN"),
        (Format::Nf3, |rows| rows.scales[3] = 0xFF, "m.weight_scale contains a block scale that is NaN"),
        (Format::Nf3, |rows| rows.scales[0] = 0xB8, "m.weight_scale contains a negative block scale"),
        (Format::Nvfp4, |rows| rows.info.tensor_scale = f32::INFINITY, "m.weight_scale_2 is inf"),
        (Format::Nvfp4, |rows| rows.info.tensor_scale = f32::NEG_INFINITY, "m.weight_scale_2 is -inf"),
        (Format::Nvfp4, |rows| rows.info.tensor_scale = 1e37, "m.weight_scale_2 is 1e37"),
    ];
    for (format, corrupt_rows, expected) in cases {
        let mut rows = quantize_matrix(format, 40, &generate_weights(0, 80, 1.0));
        corrupt_rows(&mut rows);
        assert_error_contains(write_and_read(&rows, format), &format!("{WEIGHTS_FILE}: tensor {expected}"));
    }
}

#[test]
fn large_weight_either_round_trips_or_is_rejected() {
    for (format, in_range, out_of_range) in [
        (Format::F16, 65504.0, 7e4),
        (Format::Bf16, 3e38, f32::MAX),
        (Format::Int8, 8e6, 9e6),
        (Format::Nvfp4, 1e38, 3e38),
        (Format::Nf3, 448.0, 500.0),
    ] {
        let quantize_weight = |weight: f32| write_and_read(&quantize_matrix(Format::F32, 2, &[1.0, -weight]), format);
        let dequantized = write_and_read(&quantize_weight(in_range).unwrap(), format).unwrap().dequantize();
        assert!((dequantized[1] / -in_range - 1.0).abs() < 0.01, "{format}: {dequantized:?}");
        assert_error_contains(quantize_weight(out_of_range), "tensor m.weight has a weight whose magnitude exceeds");
    }
}

#[test]
fn truncation_at_any_byte_is_an_error_before_and_after_opening() {
    let directory = tempfile::tempdir().unwrap();
    write_checkpoint(directory.path(), &quantize_matrix(Format::Nvfp4, 20, &generate_weights(0, 40, 1.0)));
    let checkpoint = Checkpoint::open(directory.path()).unwrap();
    let matrix = checkpoint.get_matrix("m", 2, 20).unwrap();

    let file = fs::File::options().write(true).open(directory.path().join(WEIGHTS_FILE)).unwrap();
    for file_bytes in (0..checkpoint.file_bytes()).rev() {
        file.set_len(file_bytes).unwrap();
        let expected = if file_bytes == 0 { "empty" } else { "truncated" };
        assert_error_contains(Checkpoint::open(directory.path()), &format!("{WEIGHTS_FILE}: the file is {expected}"));
        assert_error_contains(read_all_rows(&matrix), WEIGHTS_FILE);
    }
}
