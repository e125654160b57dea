//! Tests of [`Device::apply_moe`].

use std::sync::Arc;

use super::epilogue::{CLAMPED_SWIGLU, compute_activation, compute_clamped_swiglu};
use super::*;

const HIDDEN_SIZE: usize = 150;
const INTERMEDIATE_SIZE: usize = 70;
const EXPERT_COUNT: usize = 6;
const NORM_WEIGHT: [f32; HIDDEN_SIZE] = [0.1; HIDDEN_SIZE];
const NORM_EPSILON: f32 = 1e-6;
const OUTPUT_SCALE: f32 = 0.5;
/// The input size of a router that has its own input.
const ROUTER_INPUT_SIZE: usize = 90;
const ROUTING: Routing = Routing::new(3);

/// A store that returns at most `max_resident_count` experts per call.
struct LimitedStore {
    experts: Vec<Arc<Expert<TestDevice>>>,
    max_resident_count: usize,
}

impl ExpertStore<TestDevice> for LimitedStore {
    fn fetch_experts(&self, ids: &[usize]) -> Result<Vec<Arc<Expert<TestDevice>>>> {
        Ok(ids.iter().take(self.max_resident_count).map(|&id| self.experts[id].clone()).collect())
    }
}

/// The options of a layer under test.
#[derive(Clone, Copy, Debug)]
struct MoeCase {
    activation: MlpActivation,
    routing: Routing,
    /// Whether the router and the experts have biases.
    has_bias: bool,
    /// Whether the router has a selection bias and a scale for each expert.
    has_expert_vectors: bool,
    /// Whether the router and the experts each have their own input, and only the router has a norm.
    has_separate_inputs: bool,
}

const PLAIN_CASE: MoeCase = MoeCase {
    activation: MlpActivation::Gated(Activation::SquaredRelu),
    routing: ROUTING,
    has_bias: false,
    has_expert_vectors: false,
    has_separate_inputs: false,
};

const CASES: [MoeCase; 3] = [
    PLAIN_CASE,
    MoeCase { activation: MlpActivation::ClampedSwiglu(CLAMPED_SWIGLU), has_bias: true, ..PLAIN_CASE },
    MoeCase {
        activation: MlpActivation::Ungated(Activation::SquaredRelu),
        routing: Routing { is_sigmoid: true, normalization_epsilon: 0.5, ..ROUTING },
        has_bias: false,
        has_expert_vectors: true,
        has_separate_inputs: true,
    },
];

struct HostProjection {
    weights: QuantizedRows,
    bias: Option<Vec<f32>>,
}

impl HostProjection {
    fn to_projection(&self) -> Projection<'_> {
        Projection { bias: self.bias.as_deref(), ..Projection::new(&self.weights) }
    }

    fn compute_reference(&self, input: &[f32]) -> Vec<f32> {
        let mut output = compute_reference_matmul(&self.weights, input);
        output.iter_mut().zip(self.bias.iter().flatten()).for_each(|(output, bias)| *output += bias);
        output
    }
}

struct ExpertWeights {
    gate: HostProjection,
    up: HostProjection,
    down: HostProjection,
}

/// An MoE layer whose experts have different formats, so that one step uses every matmul kernel.
struct MoeWeights {
    case: MoeCase,
    router: HostProjection,
    selection_bias: Option<Vec<f32>>,
    expert_scales: Option<Vec<f32>>,
    experts: [ExpertWeights; EXPERT_COUNT],
}

impl MoeWeights {
    fn new(rng: &mut ChaCha8Rng, case: MoeCase) -> Self {
        let formats = [
            Format::Nvfp4,
            Format::Nf3,
            Format::Bf16,
            Format::BlockQuant(BlockQuantType::Q1_0),
            Format::BlockQuant(BlockQuantType::Q4_0),
            Format::Nvfp4,
        ];
        let mut generate_projection = |format, row_count, column_count| HostProjection {
            weights: generate_matrix(rng, format, row_count, column_count),
            bias: case.has_bias.then(|| generate_values(rng, row_count)),
        };
        let experts = formats.map(|format| ExpertWeights {
            gate: generate_projection(format, INTERMEDIATE_SIZE, HIDDEN_SIZE),
            up: generate_projection(format, INTERMEDIATE_SIZE, HIDDEN_SIZE),
            down: generate_projection(format, HIDDEN_SIZE, INTERMEDIATE_SIZE),
        });
        let router_input_size = if case.has_separate_inputs { ROUTER_INPUT_SIZE } else { HIDDEN_SIZE };
        let router = generate_projection(Format::F32, EXPERT_COUNT, router_input_size);
        let selection_bias = case.has_expert_vectors.then(|| generate_values(rng, EXPERT_COUNT));
        let expert_scales = case.has_expert_vectors.then(|| generate_values(rng, EXPERT_COUNT));
        Self { case, router, selection_bias, expert_scales, experts }
    }

    /// Returns the layer's output for one token, including the residual.
    fn compute_reference(&self, residual: &[f32]) -> Vec<f32> {
        let normalize = |row: &[f32]| compute_rms_norm(row, &NORM_WEIGHT, NORM_EPSILON);
        let (router_input, expert_input) = match self.case.has_separate_inputs {
            true => (normalize(&derive_router_input(residual)), derive_expert_input(residual)),
            false => (normalize(residual), normalize(residual)),
        };

        let mut output = residual.to_vec();
        let logits = self.router.compute_reference(&router_input);
        for (expert_id, weight) in self.case.routing.select_experts(&logits, self.selection_bias.as_deref()) {
            let expert = &self.experts[expert_id];
            let gates = expert.gate.compute_reference(&expert_input).into_iter().map(f64::from);
            let ups = expert.up.compute_reference(&expert_input).into_iter().map(f64::from);
            let hidden = gates.zip(ups).map(|(gate, up)| match self.case.activation {
                MlpActivation::Ungated(activation) => compute_activation(activation, up),
                MlpActivation::Gated(activation) => compute_activation(activation, gate) * up,
                MlpActivation::ClampedSwiglu(swiglu) => compute_clamped_swiglu(swiglu, gate, up),
            });
            let hidden = Vec::from_iter(hidden.map(|value| value as f32));
            let weight = weight * self.expert_scales.as_ref().map_or(1.0, |scales| scales[expert_id]);
            for (output, value) in output.iter_mut().zip(expert.down.compute_reference(&hidden)) {
                *output += OUTPUT_SCALE * weight * value;
            }
        }
        output
    }

    /// If `max_resident_count` covers all experts, the device may also load them as stacked experts.
    fn run_moe(
        &self,
        device: &TestDevice,
        residual: &[f32],
        prefill_row_count: usize,
        max_resident_count: usize,
    ) -> Vec<f32> {
        let MoeCase { activation, routing, has_separate_inputs, .. } = self.case;
        let projections = self.experts.each_ref().map(|ExpertWeights { gate, up, down }| ExpertProjections {
            gate: activation.is_gated().then(|| gate.to_projection()),
            up: up.to_projection(),
            down: down.to_projection(),
        });
        let stacked_experts = device.load_stacked_experts(&projections).unwrap();
        let load_matrix =
            |projections: &[Projection]| device.load_matrix(projections, AllocationKind::Evictable).unwrap();
        let load_expert = |expert: &ExpertProjections| {
            Arc::new(Expert { gate_up: load_matrix(&expert.list_gate_up()), down: load_matrix(&[expert.down]) })
        };

        let upload_row = |values: &[f32]| upload_buffer(device, values, values.len());
        let router_input_size = self.router.weights.info.column_count;
        let norm = RmsNorm { weight: upload_row(&NORM_WEIGHT[..router_input_size]), epsilon: NORM_EPSILON };
        let router_input = upload_buffer(device, &derive_router_input(residual), ROUTER_INPUT_SIZE);
        let expert_input = upload_buffer(device, &derive_expert_input(residual), HIDDEN_SIZE);
        let selection_bias = self.selection_bias.as_deref().map(upload_row);
        let expert_scales = self.expert_scales.as_deref().map(upload_row);
        let layer = Experts {
            router: Router {
                input: has_separate_inputs.then_some(&router_input),
                norm: Some(&norm),
                matrix: &load_matrix(&[self.router.to_projection()]),
                selection_bias: selection_bias.as_ref(),
                expert_scales: expert_scales.as_ref(),
                routing: &routing,
            },
            input: has_separate_inputs.then_some(&expert_input),
            norm: (!has_separate_inputs).then_some(&norm),
            store: &LimitedStore { experts: projections.iter().map(load_expert).collect(), max_resident_count },
            stacked_experts: stacked_experts.as_ref().filter(|_| max_resident_count == EXPERT_COUNT),
            activation,
            prefill_row_count,
            output_scale: OUTPUT_SCALE,
        };

        let mut output = upload_buffer(device, residual, HIDDEN_SIZE);
        device.apply_moe(&layer, &mut output).unwrap();
        download_buffer(device, &output)
    }
}

/// Returns the last [`ROUTER_INPUT_SIZE`] columns of each row of `residual`.
fn derive_router_input(residual: &[f32]) -> Vec<f32> {
    residual.chunks(HIDDEN_SIZE).flat_map(|row| &row[HIDDEN_SIZE - ROUTER_INPUT_SIZE..]).copied().collect()
}

/// Returns each row of `residual` reversed, and scaled to about the magnitude of a normalized row.
fn derive_expert_input(residual: &[f32]) -> Vec<f32> {
    residual.chunks(HIDDEN_SIZE).flat_map(|row| row.iter().rev()).map(|value| 0.2 * value).collect()
}

#[test]
fn moe_matches_reference() {
    for case in CASES {
        let rng = &mut create_seeded_rng();
        let weights = MoeWeights::new(rng, case);
        let input = generate_values(rng, 20 * HIDDEN_SIZE);
        let expected = Vec::from_iter(input.chunks(HIDDEN_SIZE).map(|row| weights.compute_reference(row)));

        for device in create_all_devices(3) {
            let relative_tolerance = if device.is_precise() { 1e-4 } else { 0.12 };
            let actual = weights.run_moe(&device, &input, 15, EXPERT_COUNT);
            for (actual, expected) in actual.chunks(HIDDEN_SIZE).zip(&expected) {
                let rms = (compute_dot(expected, expected) / HIDDEN_SIZE as f64).sqrt() as f32;
                assert_near(actual, expected, rms * relative_tolerance, (device.isa(), case));
            }
        }
    }
}

#[test]
fn moe_is_invariant_to_batch_thread_count_and_resident_experts() {
    const PREFILL_ROW_COUNT: usize = 200;
    for case in CASES {
        let rng = &mut create_seeded_rng();
        let weights = MoeWeights::new(rng, case);
        let input = generate_values(rng, 220 * HIDDEN_SIZE);

        for (single_threaded, multithreaded) in create_devices(false, 1).zip(create_devices(false, 5)) {
            let context = format!("{}, {case:?}", single_threaded.isa());
            let expected = to_bit_patterns(&weights.run_moe(&multithreaded, &input, PREFILL_ROW_COUNT, EXPERT_COUNT));

            let two_resident = weights.run_moe(&multithreaded, &input, PREFILL_ROW_COUNT, 2);
            assert!(to_bit_patterns(&two_resident) == expected, "{context}, two resident experts");

            let last_rows = weights.run_moe(&single_threaded, &input[216 * HIDDEN_SIZE..], 0, EXPERT_COUNT);
            assert!(to_bit_patterns(&last_rows) == expected[216 * HIDDEN_SIZE..], "{context}, last four rows");

            for row in [0, 199, 200, 219] {
                let input_row = &input[row * HIDDEN_SIZE..][..HIDDEN_SIZE];
                let actual = weights.run_moe(&single_threaded, input_row, usize::from(row < PREFILL_ROW_COUNT), 1);
                let expected = &expected[row * HIDDEN_SIZE..][..HIDDEN_SIZE];
                assert_eq!(to_bit_patterns(&actual), expected, "{context}, row {row}");
            }
        }
    }
}

#[test]
fn normalization_epsilon_is_added_to_the_sum_of_the_selected_scores() {
    let routing = Routing { is_sigmoid: true, normalization_epsilon: 1.0, ..Routing::new(2) };
    assert_eq!(routing.select_experts(&[0.0, -9.0, 0.0], None), [(0, 0.25), (2, 0.25)]);
}
