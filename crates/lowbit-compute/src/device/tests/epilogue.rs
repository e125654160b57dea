//! Tests of every [`Epilogue`] and [`Activation`] variant against a scalar reference, in each kind of linear layer.

use super::*;

const TOKEN_COUNT: usize = 29;
/// An odd output size that spans more than one weight panel.
const OUTPUT_SIZE: usize = 83;
const INPUT_SIZE: usize = 40;
const OUTPUT_SCALE: f32 = 0.5;
const NORM_EPSILON: f32 = 0.1;
const ACTIVATIONS: [Activation; 6] = [
    Activation::Relu,
    Activation::SquaredRelu,
    Activation::Sigmoid,
    Activation::Silu,
    Activation::Gelu,
    Activation::GeluTanh,
];
/// The limit is low enough that a large part of both inputs is clamped.
pub const CLAMPED_SWIGLU: ClampedSwiglu = ClampedSwiglu { alpha: 1.702, limit: 0.75 };

pub fn compute_clamped_swiglu(swiglu: ClampedSwiglu, gate: f64, up: f64) -> f64 {
    let limit = f64::from(swiglu.limit);
    let gate = gate.min(limit);
    gate / (1.0 + (-f64::from(swiglu.alpha) * gate).exp()) * (up.clamp(-limit, limit) + 1.0)
}

pub fn compute_activation(activation: Activation, x: f64) -> f64 {
    const GELU_CUBIC_COEFFICIENT: f64 = 0.044715;
    match activation {
        Activation::Relu => x.max(0.0),
        Activation::SquaredRelu => x.max(0.0).powi(2),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => x * compute_normal_cdf(x),
        Activation::GeluTanh => {
            let argument = std::f64::consts::FRAC_2_PI.sqrt() * (x + GELU_CUBIC_COEFFICIENT * x.powi(3));
            0.5 * x * (1.0 + argument.tanh())
        }
    }
}

/// Sums the series `1/2 + pdf(x) * (x + x^3 / 3 + x^5 / (3 * 5) + ...)`, which has converged for `|x| < 10`.
fn compute_normal_cdf(x: f64) -> f64 {
    const TERM_COUNT: u32 = 200;
    assert!(x.abs() < 10.0);
    let mut term = x;
    let mut sum = 0.0;
    for index in 1..=TERM_COUNT {
        sum += term;
        term *= x * x / f64::from(2 * index + 1);
    }
    0.5 + sum * (-0.5 * x * x).exp() / std::f64::consts::TAU.sqrt()
}

/// Random operands of a layer, on the host.
struct Operands {
    input: Vec<f32>,
    residual: Vec<f32>,
    channel_scales: Vec<f32>,
    gate_weights: QuantizedRows,
    up_weights: QuantizedRows,
}

impl Operands {
    fn generate(gate_format: Format, up_format: Format) -> Self {
        let rng = &mut create_seeded_rng();
        let mut generate_weights = |format| {
            let info = MatrixInfo { format, row_count: OUTPUT_SIZE, column_count: INPUT_SIZE, tensor_scale: 1.0 };
            let weights =
                Vec::from_iter(generate_values(rng, OUTPUT_SIZE * INPUT_SIZE).iter().map(|value| 0.5 * value));
            QuantizedRows::quantize(info, &weights)
        };
        Self {
            gate_weights: generate_weights(gate_format),
            up_weights: generate_weights(up_format),
            input: generate_values(rng, TOKEN_COUNT * INPUT_SIZE),
            residual: generate_values(rng, TOKEN_COUNT * OUTPUT_SIZE),
            channel_scales: generate_values(rng, OUTPUT_SIZE),
        }
    }

    /// Checks every epilogue of a layer against the scalar epilogue of that layer's stored results, so that the
    /// tolerance need not include the matmul's rounding.
    ///
    /// `run_layer(weights, epilogue, output)` applies the fused `weights` with `output_scale`. It returns `false` if
    /// the layer does not support that many projections.
    fn assert_epilogues_match_reference(
        &self,
        device: &TestDevice,
        output_scale: f32,
        run_layer: impl Fn(&[&QuantizedRows], Epilogue<TestDevice>, &mut Buffer) -> bool,
    ) {
        let compute_output = |weights: &[&QuantizedRows], epilogue: Epilogue<TestDevice>| {
            let mut output = upload_buffer(device, &self.residual, OUTPUT_SIZE);
            run_layer(weights, epilogue, &mut output).then(|| download_buffer(device, &output))
        };
        let compute_results = |weights| {
            let stored = compute_output(&[weights], Epilogue::Store).unwrap();
            Vec::from_iter(stored.iter().map(|value| f64::from(value / output_scale)))
        };
        let gate = compute_results(&self.gate_weights);
        let up = compute_results(&self.up_weights);
        let scale = f64::from(output_scale);

        let channel_scales = upload_buffer(device, &self.channel_scales, OUTPUT_SIZE);
        let mut epilogues =
            vec![Epilogue::Add { channel_scales: None }, Epilogue::Add { channel_scales: Some(&channel_scales) }];
        epilogues.extend(ACTIVATIONS.map(Epilogue::Activation));
        epilogues.extend(ACTIVATIONS.map(Epilogue::Gate));
        epilogues.push(Epilogue::ClampedSwiglu(CLAMPED_SWIGLU));

        for (epilogue_index, epilogue) in epilogues.into_iter().enumerate() {
            let projection_count = if epilogue.is_gated() { 2 } else { 1 };
            let weights = &[&self.gate_weights, &self.up_weights][..projection_count];
            let Some(actual) = compute_output(weights, epilogue) else { continue };

            let expected = Vec::from_iter((0..TOKEN_COUNT * OUTPUT_SIZE).map(|index| {
                let residual = f64::from(self.residual[index]);
                let channel_scale = f64::from(self.channel_scales[index % OUTPUT_SIZE]);
                let value = match epilogue {
                    Epilogue::Store => scale * gate[index],
                    Epilogue::Add { channel_scales: None } => residual + scale * gate[index],
                    Epilogue::Add { channel_scales: Some(_) } => residual + scale * channel_scale * gate[index],
                    Epilogue::Activation(activation) => scale * compute_activation(activation, gate[index]),
                    Epilogue::Gate(activation) => scale * compute_activation(activation, gate[index]) * up[index],
                    Epilogue::ClampedSwiglu(swiglu) => scale * compute_clamped_swiglu(swiglu, gate[index], up[index]),
                };
                value as f32
            }));
            assert_near(&actual, &expected, 1e-5, (device.isa(), epilogue_index));
        }
    }
}

#[test]
fn linear_epilogues_match_reference() {
    // A GPU fuses the gate only if both projections have the same format.
    for up_format in [Format::Int8, Format::Bf16] {
        let operands = Operands::generate(Format::Int8, up_format);
        for device in create_all_devices(2) {
            let input = upload_buffer(&device, &operands.input, INPUT_SIZE);
            operands.assert_epilogues_match_reference(&device, OUTPUT_SCALE, |weights, epilogue, output| {
                let matrix = &load_projections(&device, weights);
                let prefill_row_count = TOKEN_COUNT - 2;
                let layer = Linear { norm: None, matrix, epilogue, prefill_row_count, output_scale: OUTPUT_SCALE };
                device.apply_linear(&layer, &input, output);
                true
            });
        }
    }
}

#[test]
fn dense_epilogues_match_reference() {
    let operands = Operands::generate(Format::F32, Format::F32);
    for device in create_all_devices(1) {
        let input = upload_buffer(&device, &operands.input, INPUT_SIZE);
        operands.assert_epilogues_match_reference(&device, OUTPUT_SCALE, |weights, epilogue, output| {
            let [weights] = weights else { return false };
            let matrix = &device.load_dense_matrix(&weights.dequantize(), &[0.0; OUTPUT_SIZE]).unwrap();
            let prefill_row_count = TOKEN_COUNT;
            let layer = Linear { norm: None, matrix, epilogue, prefill_row_count, output_scale: OUTPUT_SCALE };
            device.apply_linear(&layer, &input, output);
            true
        });
    }
}

#[test]
fn fused_mlp_epilogues_match_reference() {
    let operands = Operands::generate(Format::Int8, Format::Int8);
    for device in create_all_devices(2) {
        let input = upload_buffer(&device, &operands.input, INPUT_SIZE);
        operands.assert_epilogues_match_reference(&device, 1.0, |weights, epilogue, output| {
            let layer = MlpLayer { matrix: &load_projections(&device, weights), epilogue };
            device.apply_fused_mlp(LayerInput::Rows { buffer: &input, norm: None }, &[layer], output);
            true
        });
    }
}

#[test]
fn dense_layer_applies_its_norm_and_output_scale() {
    let operands = Operands::generate(Format::F32, Format::F32);
    let norm_weight = generate_values(&mut create_seeded_rng(), INPUT_SIZE);
    let normalized =
        operands.input.chunks(INPUT_SIZE).flat_map(|row| compute_rms_norm(row, &norm_weight, NORM_EPSILON));
    let results = compute_reference_matmul(&operands.gate_weights, &Vec::from_iter(normalized));
    let expected = Vec::from_iter(results.iter().map(|result| OUTPUT_SCALE * result));

    for device in create_devices(true, 1) {
        let norm = RmsNorm { weight: upload_buffer(&device, &norm_weight, INPUT_SIZE), epsilon: NORM_EPSILON };
        let matrix = device.load_dense_matrix(&operands.gate_weights.dequantize(), &[0.0; OUTPUT_SIZE]).unwrap();
        let layer = Linear { norm: Some(&norm), output_scale: OUTPUT_SCALE, ..Linear::new(&matrix) };
        let mut output = Buffer::default();
        device.apply_linear(&layer, &upload_buffer(&device, &operands.input, INPUT_SIZE), &mut output);
        assert_near(&download_buffer(&device, &output), &expected, 1e-5, device.isa());
    }
}
