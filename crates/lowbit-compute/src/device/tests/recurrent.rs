//! Tests of the convolution and the scan: their results, and their independence of segments, batches and threads.

use super::recurrent_reference::{ConvolutionCase, ScanCase};
use super::*;

type State = <TestDevice as Device>::RecurrentState;

const TOKEN_COUNT: usize = 70;
/// The layer under test is the second of three, so that its state is at an offset.
const LAYER_COUNT: usize = 3;
const LAYER_INDEX: usize = 1;
/// A sum of up to 128 terms has a relative error of about `sqrt(128) * 2^-24`, or 7e-7. The state accumulates such
/// errors over the tokens that it retains.
const MAX_RELATIVE_ERROR: f64 = 1e-5;

/// An operation with a recurrent state.
trait RecurrentCase {
    fn build_layout(&self) -> RecurrentLayout;
    fn apply_operation(&self, device: &TestDevice, input: &[f32], step: &mut RecurrentStep<TestDevice>) -> Vec<f32>;
}

impl RecurrentCase for ConvolutionCase {
    fn build_layout(&self) -> RecurrentLayout {
        RecurrentLayout { layer_count: LAYER_COUNT, convolution: self.shape, scan: None }
    }

    fn apply_operation(&self, device: &TestDevice, input: &[f32], step: &mut RecurrentStep<TestDevice>) -> Vec<f32> {
        let bias = self.bias.as_ref().map(|bias| upload_buffer(device, bias, bias.len()));
        let layer = Convolution {
            layer_index: LAYER_INDEX,
            first_column: self.first_column,
            weights: &upload_buffer(device, &self.weights, self.shape.channel_count),
            bias: bias.as_ref(),
            activation: self.has_silu.then_some(Activation::Silu),
        };
        let mut output = Buffer::default();
        device.apply_convolution(&layer, &upload_buffer(device, input, self.count_input_columns()), step, &mut output);
        download_buffer(device, &output)
    }
}

impl RecurrentCase for ScanCase {
    fn build_layout(&self) -> RecurrentLayout {
        let convolution = ConvolutionShape { channel_count: self.shape.compute_qkv_size(), width: 4, dilation: 1 };
        RecurrentLayout { layer_count: LAYER_COUNT, convolution, scan: Some(self.shape) }
    }

    fn apply_operation(&self, device: &TestDevice, input: &[f32], step: &mut RecurrentStep<TestDevice>) -> Vec<f32> {
        let shape = self.shape;
        let upload_vector = |values: &[f32]| upload_buffer(device, values, shape.value_head_count);
        let skip_weights = self.skip_weights.as_deref().map(upload_vector);
        let rule = match &skip_weights {
            Some(skip_weights) => ScanRule::Mamba2 { skip_weights, time_step_limit: self.time_step_limit },
            None => ScanRule::GatedDelta { beta_column: shape.compute_qkv_size() + shape.value_head_count },
        };
        let layer = Scan {
            layer_index: LAYER_INDEX,
            rule,
            head_order: self.head_order,
            decay_rates: &upload_vector(&self.decay_rates),
            time_step_bias: &upload_vector(&self.time_step_bias),
        };
        let buffer = upload_buffer(device, input, self.count_input_columns());
        let inputs = ScanInputs {
            qkv: &buffer,
            query_column: shape.compute_value_size() + shape.compute_key_size(),
            key_column: shape.compute_value_size(),
            value_column: 0,
            gates: &buffer,
            time_step_column: shape.compute_qkv_size(),
        };
        let mut output = Buffer::default();
        device.apply_scan(&layer, &inputs, step, &mut output);
        download_buffer(device, &output)
    }
}

/// The part of a sequence that is in one forward pass.
struct Entry<'a> {
    initial_state: Option<&'a State>,
    position: usize,
    segment_lengths: &'a [usize],
}

/// Runs one pass over sequences that are all prefixes of `input`. Returns the output, and the state of each segment.
fn run_pass(
    device: &TestDevice,
    case: &impl RecurrentCase,
    input: &[f32],
    is_prefill: bool,
    entries: &[Entry],
) -> (Vec<f32>, Vec<State>) {
    let layout = case.build_layout();
    let column_count = input.len() / TOKEN_COUNT;
    let lengths = Vec::from_iter(entries.iter().flat_map(|entry| entry.segment_lengths).copied());
    let mut states = Vec::from_iter(lengths.iter().map(|_| device.allocate_recurrent_state(layout).unwrap()));

    let mut apply_to_input = |input: &[f32]| {
        let mut unused_states = states.iter_mut();
        let mut rows = Vec::new();
        let mut sequences = Vec::new();
        for &Entry { initial_state, position, segment_lengths } in entries {
            let token_count: usize = segment_lengths.iter().sum();
            rows.extend_from_slice(&input[position * column_count..][..token_count * column_count]);
            let segments = segment_lengths.iter().zip(&mut unused_states);
            let segments = segments.map(|(&token_count, state)| RecurrentSegment { token_count, state }).collect();
            sequences.push(RecurrentSequence { initial_state, cached_token_count: position, is_prefill, segments });
        }
        case.apply_operation(device, &rows, &mut RecurrentStep { layout, sequences })
    };

    // States are reused, so first fill them with NaN, which the second pass must not read.
    apply_to_input(&vec![f32::NAN; input.len()]);
    let output = apply_to_input(input);
    (output, states)
}

/// Checks `case` against `expected` in both phases, and checks that its bits depend only on the tokens.
fn assert_matches_and_is_invariant(case: &impl RecurrentCase, input: &[f32], expected: &[f32]) {
    let output_size = expected.len() / TOKEN_COUNT;
    for (device, threaded_device) in create_devices(false, 1).zip(create_devices(false, 3)) {
        for is_prefill in [true, false] {
            let context = (device.isa(), case.build_layout(), is_prefill);
            let start = |segment_lengths: &'static [usize]| Entry { initial_state: None, position: 0, segment_lengths };
            let (whole, _) = run_pass(&device, case, input, is_prefill, &[start(&[TOKEN_COUNT])]);
            let error = compute_relative_error(&whole, expected);
            assert!(error < MAX_RELATIVE_ERROR, "{context:?}: the relative error is {error}");
            let get_rows = |start: usize, end: usize| &whole[start * output_size..end * output_size];

            let (first, states) = run_pass(&threaded_device, case, input, is_prefill, &[start(&[1, 1, 19, 1, 43])]);
            assert_eq!(to_bit_patterns(&first), to_bit_patterns(get_rows(0, 65)), "{context:?}");

            // Resume from several states in one batch, twice from one of them, beside a new sequence.
            let resume = |index: usize, position: usize, segment_lengths: &'static [usize]| Entry {
                initial_state: Some(&states[index]),
                position,
                segment_lengths,
            };
            let entries =
                [resume(0, 1, &[34]), start(&[2]), resume(2, 21, &[1, 1, 1]), resume(4, 65, &[5]), resume(4, 65, &[1])];
            let (batch, _) = run_pass(&threaded_device, case, input, is_prefill, &entries);
            let rows = [get_rows(1, 35), get_rows(0, 2), get_rows(21, 24), get_rows(65, 70), get_rows(65, 66)];
            assert_eq!(to_bit_patterns(&batch), to_bit_patterns(&rows.concat()), "{context:?}");
        }
    }
}

#[test]
fn convolution_matches_reference_for_any_segments() {
    let rng = &mut create_seeded_rng();
    let shapes = [
        ConvolutionShape { channel_count: 300, width: 4, dilation: 1 },
        ConvolutionShape { channel_count: 32, width: 3, dilation: 1 },
        ConvolutionShape { channel_count: 5, width: 4, dilation: 3 },
        ConvolutionShape { channel_count: 17, width: 1, dilation: 1 },
    ];
    for (index, shape) in shapes.into_iter().enumerate() {
        let case = ConvolutionCase {
            shape,
            first_column: 7 * index,
            weights: generate_values(rng, shape.width * shape.channel_count),
            bias: (index < 2).then(|| generate_values(rng, shape.channel_count)),
            has_silu: index.is_multiple_of(2),
        };
        let input = generate_values(rng, TOKEN_COUNT * case.count_input_columns());
        assert_matches_and_is_invariant(&case, &input, &case.compute_reference(&input));
    }
}

/// Tests the published head sizes, and sizes that are not multiples of a vector.
fn assert_scan_matches_reference(is_mamba: bool, head_order: ValueHeadOrder) {
    /// From a state that lasts for all tokens to one whose decay underflows.
    const DECAY_RATES: [f32; 6] = [-0.01, -1.0, -0.2, -300.0, -5.0, -0.05];
    let rng = &mut create_seeded_rng();
    let value_head_dim = if is_mamba { 64 } else { 128 };
    let shapes = [
        ScanShape { key_head_count: 1, key_head_dim: 128, value_head_count: 2, value_head_dim },
        ScanShape { key_head_count: 2, key_head_dim: 22, value_head_count: 6, value_head_dim: 19 },
        ScanShape { key_head_count: 3, key_head_dim: 3, value_head_count: 3, value_head_dim: 40 },
    ];
    for (index, shape) in shapes.into_iter().enumerate() {
        let head_count = shape.value_head_count;
        let mut case = ScanCase {
            shape,
            head_order,
            decay_rates: DECAY_RATES[..head_count].to_vec(),
            time_step_bias: generate_values(rng, head_count),
            skip_weights: is_mamba.then(|| generate_values(rng, head_count)),
            time_step_limit: if index == 0 { [0.0, f32::INFINITY] } else { [0.5, 1.0] },
        };
        if index == 2 {
            // The exponential in softplus overflows f32.
            case.time_step_bias[0] = 100.0;
        }
        let input = generate_values(rng, TOKEN_COUNT * case.count_input_columns());
        assert_matches_and_is_invariant(&case, &input, &case.compute_reference(&input));
    }
}

#[test]
fn gated_delta_scan_matches_reference_for_any_segments() {
    assert_scan_matches_reference(false, ValueHeadOrder::Grouped);
    assert_scan_matches_reference(false, ValueHeadOrder::Tiled);
}

#[test]
fn mamba2_scan_matches_reference_for_any_segments() {
    assert_scan_matches_reference(true, ValueHeadOrder::Grouped);
}
