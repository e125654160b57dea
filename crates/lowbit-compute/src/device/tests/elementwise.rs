//! Tests of the element-wise operations against scalar references.

use super::epilogue::compute_activation;
use super::*;

/// With [`GROUP_COUNT`] groups of the largest of [`GROUP_SIZES`], this many rows make several tasks.
const ROW_COUNT: usize = 70;
const GROUP_COUNT: usize = 3;
const GROUP_SIZES: [usize; 4] = [1, 23, 64, 333];
const SCALE: f32 = 0.75;
/// A few f32 roundings of values of magnitude up to 10.
const TOLERANCE: f32 = 1e-5;

#[test]
fn rms_norm_of_groups_matches_reference() {
    const EPSILON: f32 = 0.1;
    let rng = &mut create_seeded_rng();
    for device in create_devices(false, 2) {
        for group_size in GROUP_SIZES {
            let column_count = GROUP_COUNT * group_size;
            let input = generate_values(rng, ROW_COUNT * column_count);
            for weight_count in [group_size, column_count] {
                let weight = generate_values(rng, weight_count);
                let groups = input.chunks(group_size).zip(weight.chunks(group_size).cycle());
                let expected =
                    Vec::from_iter(groups.flat_map(|(group, weight)| compute_rms_norm(group, weight, EPSILON)));

                let norm = RmsNorm { weight: upload_buffer(&device, &weight, weight_count), epsilon: EPSILON };
                let mut output = Buffer::default();
                device.apply_rms_norm(&norm, group_size, &upload_buffer(&device, &input, column_count), &mut output);
                assert_near(&download_buffer(&device, &output), &expected, TOLERANCE, (device.isa(), group_size));
            }
        }
    }
}

#[test]
fn unary_functions_match_reference() {
    const COLUMN_COUNT: usize = 999;
    let mut input = generate_values(&mut create_seeded_rng(), ROW_COUNT * COLUMN_COUNT);
    input[..6].copy_from_slice(&[0.0, 1e-9, -1e-9, 9.0, 100.0, -100.0]);
    let functions =
        [UnaryFunction::Scale(-0.125), UnaryFunction::SoftCap(2.0), UnaryFunction::SignedSqrt { min_magnitude: 1e-6 }];
    for function in functions {
        let expected = Vec::from_iter(input.iter().map(|&x| match function {
            UnaryFunction::Scale(scale) => scale * x,
            UnaryFunction::SoftCap(cap) => cap * (x / cap).tanh(),
            UnaryFunction::SignedSqrt { .. } if x == 0.0 => 0.0,
            UnaryFunction::SignedSqrt { min_magnitude } => x.abs().max(min_magnitude).sqrt().copysign(x),
        }));
        for device in create_devices(false, 2) {
            let mut buffer = upload_buffer(&device, &input, COLUMN_COUNT);
            device.apply_unary(function, &mut buffer);
            assert_near(&download_buffer(&device, &buffer), &expected, TOLERANCE, (device.isa(), function));
        }
    }
}

#[test]
fn product_copies_a_column_range_exactly() {
    const COLUMN_COUNT: usize = 700;
    let input = generate_values(&mut create_seeded_rng(), ROW_COUNT * COLUMN_COUNT);
    for device in create_devices(false, 2) {
        let buffer = upload_buffer(&device, &input, COLUMN_COUNT);
        for range in [0..COLUMN_COUNT, 5..6, 19..650] {
            let expected = Vec::from_iter(input.chunks(COLUMN_COUNT).flat_map(|row| &row[range.clone()]).copied());
            let mut output = Buffer::default();
            device.apply_product(&Product::new(Columns::new(&buffer, range)), &mut output);
            assert_eq!(download_buffer(&device, &output), expected, "{:?}", device.isa());
        }
    }
}

#[test]
fn product_broadcasts_a_gate_for_each_group_and_tiles_its_factor() {
    const FIRST_GATE: usize = 2;
    const GATE_COLUMN_COUNT: usize = FIRST_GATE + GROUP_COUNT;
    let rng = &mut create_seeded_rng();
    for device in create_devices(false, 2) {
        for group_size in GROUP_SIZES {
            let column_count = GROUP_COUNT * group_size;
            let gates = generate_values(rng, ROW_COUNT * GATE_COLUMN_COUNT);
            let factors = generate_values(rng, ROW_COUNT * group_size);
            let initial = generate_values(rng, ROW_COUNT * column_count);
            let gate_buffer = upload_buffer(&device, &gates, GATE_COLUMN_COUNT);
            let factor_buffer = upload_buffer(&device, &factors, group_size);

            for (activation, accumulates) in
                [(None, true), (Some(Activation::Sigmoid), true), (Some(Activation::GeluTanh), false)]
            {
                let mut expected = if accumulates { initial.clone() } else { vec![0.0; initial.len()] };
                for (index, group) in expected.chunks_mut(group_size).enumerate() {
                    let row = index / GROUP_COUNT;
                    let gate = gates[row * GATE_COLUMN_COUNT + FIRST_GATE + index % GROUP_COUNT];
                    let gate = activation.map_or(gate, |activation| compute_activation(activation, gate.into()) as f32);
                    for (value, factor) in group.iter_mut().zip(&factors[row * group_size..]) {
                        *value += SCALE * gate * factor;
                    }
                }

                let product = Product {
                    activation,
                    factor: Some(Columns::new(&factor_buffer, 0..group_size)),
                    scale: SCALE,
                    accumulates,
                    ..Product::new(Columns::new(&gate_buffer, FIRST_GATE..GATE_COLUMN_COUNT).repeat_each(group_size))
                };
                let mut output = upload_buffer(&device, &initial, column_count);
                device.apply_product(&product, &mut output);
                let context = (device.isa(), group_size, activation);
                assert_near(&download_buffer(&device, &output), &expected, TOLERANCE, context);
            }
        }
    }
}

#[test]
fn product_sums_match_reference() {
    let rng = &mut create_seeded_rng();
    for device in create_devices(false, 2) {
        for group_size in GROUP_SIZES {
            let column_count = GROUP_COUNT * group_size;
            let left = generate_values(rng, ROW_COUNT * column_count);
            let right = generate_values(rng, ROW_COUNT * column_count);
            let groups = left.chunks(group_size).zip(right.chunks(group_size));
            let within_groups = Vec::from_iter(groups.map(|(left, right)| SCALE * compute_dot(left, right) as f32));
            let mut across_groups = vec![0.0; ROW_COUNT * group_size];
            for (index, (left, right)) in left.iter().zip(&right).enumerate() {
                across_groups[index / column_count * group_size + index % group_size] += SCALE * left * right;
            }

            let left = &upload_buffer(&device, &left, column_count);
            let right = &upload_buffer(&device, &right, column_count);
            for (axis, expected) in [(SumAxis::WithinGroups, within_groups), (SumAxis::AcrossGroups, across_groups)] {
                let mut output = Buffer::default();
                device.sum_products(&ProductSum { left, right, group_size, axis, scale: SCALE }, &mut output);
                assert_near(&download_buffer(&device, &output), &expected, TOLERANCE, (device.isa(), group_size, axis));
            }
        }
    }
}

#[test]
fn concatenation_joins_the_columns_of_each_row() {
    const LEFT_COUNT: usize = 23;
    const RIGHT_COUNT: usize = 333;
    let rng = &mut create_seeded_rng();
    let left = generate_values(rng, ROW_COUNT * LEFT_COUNT);
    let right = generate_values(rng, ROW_COUNT * RIGHT_COUNT);
    let rows = left.chunks(LEFT_COUNT).zip(right.chunks(RIGHT_COUNT));
    let expected = Vec::from_iter(rows.flat_map(|(left, right)| [left, right].concat()));
    for device in create_devices(false, 2) {
        let left = upload_buffer(&device, &left, LEFT_COUNT);
        let right = upload_buffer(&device, &right, RIGHT_COUNT);
        let mut output = Buffer::default();
        device.concat_columns(&left, &right, &mut output);
        assert_eq!(download_buffer(&device, &output), expected, "{:?}", device.isa());
    }
}
