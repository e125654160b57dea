//! Tests of [`Device::add_input_transform`].

use lowbit_formats::InputTransform;
use rand::seq::SliceRandom;

use super::*;

const COLUMN_COUNT: usize = 1536;
const ROW_COUNT: usize = 5;

/// Returns a permutation and Hadamard transforms of two sizes.
fn generate_transforms(rng: &mut ChaCha8Rng) -> [InputTransform; 3] {
    let mut columns = Vec::from_iter(0..COLUMN_COUNT as u32);
    columns.shuffle(rng);
    let signs: Vec<i8> = (0..COLUMN_COUNT).map(|_| if rng.random_bool(0.5) { 1 } else { -1 }).collect();
    [
        InputTransform::from_permutation(columns),
        InputTransform::from_hadamard(&signs, 8),
        InputTransform::from_hadamard(&signs, 512),
    ]
}

/// Applies the definition: element `(i, j)` of Sylvester's matrix is -1 if `i & j` has an odd number of set bits.
fn compute_transform(transform: &InputTransform, values: &[f32]) -> Vec<f32> {
    let size = transform.hadamard_size();
    let compute_element = |row: usize| {
        let terms = (0..size).map(|offset| {
            let column = row / size * size + offset;
            let value = values[transform.source_columns()[column] as usize] * transform.factors()[column];
            f64::from(if (row & offset).count_ones().is_multiple_of(2) { value } else { -value })
        });
        terms.sum::<f64>() as f32
    };
    (0..values.len()).map(compute_element).collect()
}

#[test]
fn linear_layer_transforms_its_normalized_input() {
    const EPSILON: f32 = 0.1;
    let rng = &mut create_seeded_rng();
    let weights = generate_matrix(rng, Format::F32, ROW_COUNT, COLUMN_COUNT);
    let dequantized = weights.dequantize();
    let norm_weight = generate_values(rng, COLUMN_COUNT);
    let input = generate_values(rng, 3 * COLUMN_COUNT);
    for transform in generate_transforms(rng) {
        for has_norm in [false, true] {
            let mut expected = Vec::new();
            for row in input.chunks(COLUMN_COUNT) {
                let normalized = if has_norm { compute_rms_norm(row, &norm_weight, EPSILON) } else { row.to_vec() };
                let transformed = compute_transform(&transform, &normalized);
                expected.extend(dequantized.chunks(COLUMN_COUNT).map(|row| compute_dot(row, &transformed) as f32));
            }

            for device in create_devices(true, 2) {
                let matrix = device.add_input_transform(load_projections(&device, &[&weights]), &transform).unwrap();
                let norm = RmsNorm { weight: upload_buffer(&device, &norm_weight, COLUMN_COUNT), epsilon: EPSILON };
                let layer = Linear { norm: has_norm.then_some(&norm), prefill_row_count: 2, ..Linear::new(&matrix) };
                let mut output = Buffer::default();
                device.apply_linear(&layer, &upload_buffer(&device, &input, COLUMN_COUNT), &mut output);
                // The sums have magnitudes near 13, and their rounding error grows as the root of their length.
                assert_near(&download_buffer(&device, &output), &expected, 1e-4, (device.isa(), has_norm));
            }
        }
    }
}

#[test]
fn embedding_lookup_inverts_the_transform() {
    const SCALE: f32 = 0.5;
    let rng = &mut create_seeded_rng();
    let embeddings = generate_values(rng, ROW_COUNT * COLUMN_COUNT);
    let token_ids = [4, 0, 4];
    let rows = token_ids.iter().flat_map(|&id| &embeddings[id as usize * COLUMN_COUNT..][..COLUMN_COUNT]);
    let expected = Vec::from_iter(rows.map(|value| value * SCALE));
    for transform in generate_transforms(rng) {
        let stored = Vec::from_iter(embeddings.chunks(COLUMN_COUNT).flat_map(|row| compute_transform(&transform, row)));
        let info =
            MatrixInfo { format: Format::F32, row_count: ROW_COUNT, column_count: COLUMN_COUNT, tensor_scale: 1.0 };
        let weights = QuantizedRows::quantize(info, &stored);
        for device in create_devices(false, 2) {
            let table = device.add_input_transform(load_projections(&device, &[&weights]), &transform).unwrap();
            let mut output = Buffer::default();
            device.embed_tokens(&table, &token_ids, SCALE, &mut output);
            assert_near(&download_buffer(&device, &output), &expected, 1e-6, (device.isa(), transform.hadamard_size()));
        }
    }
}
