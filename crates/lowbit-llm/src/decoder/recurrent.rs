//! Loads and runs recurrent token mixers: the gated delta rule, Mamba-2 and the short convolution.

use std::ops::Range;

use lowbit_compute::{
    Activation, Columns, Device, Product, RecurrentStep, RmsNorm, Scan, ScanInputs, ScanRule, ValueHeadOrder,
};
use lowbit_formats::Result;

use super::activations::Activations;
use super::convolution::ConvolutionWeights;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::output_projection::OutputProjection;
use crate::spec::{GatedDeltaSpec, Mamba2Spec, NormSpec, RecurrentSpec, RecurrentTensor, TensorId, TensorRole as Role};

pub struct RecurrentWeights<D: Device> {
    pub spec: RecurrentSpec,
    /// The fused input projections.
    input: D::Matrix,
    convolution: ConvolutionWeights<D>,
    body: RecurrentBody<D>,
}

/// What each kind of mixer has besides its projections and its convolution.
enum RecurrentBody<D: Device> {
    GatedDelta { spec: GatedDeltaSpec, scan: ScanWeights<D> },
    Mamba2 { spec: Mamba2Spec, scan: ScanWeights<D>, skip_weights: D::Buffer },
    ShortConv,
}

struct ScanWeights<D: Device> {
    decay_rates: D::Buffer,
    time_step_bias: D::Buffer,
    /// The norm on the scan's output.
    norm: RmsNorm<D>,
}

impl<D: Device> ScanWeights<D> {
    fn build_operation<'a>(
        &'a self,
        layer_index: usize,
        rule: ScanRule<'a, D>,
        head_order: ValueHeadOrder,
    ) -> Scan<'a, D> {
        Scan { layer_index, rule, head_order, decay_rates: &self.decay_rates, time_step_bias: &self.time_step_bias }
    }
}

fn make_id(layer_index: usize, tensor: RecurrentTensor) -> TensorId {
    TensorId::in_layer(layer_index, Role::Recurrent(tensor))
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads everything but the output projection.
    pub fn load_recurrent(&self, layer_index: usize, spec: &RecurrentSpec) -> Result<RecurrentWeights<D>> {
        let body = match *spec {
            RecurrentSpec::GatedDelta(spec) => {
                let scan = self.load_scan(layer_index, spec.norm, spec.shape.value_head_dim)?;
                RecurrentBody::GatedDelta { spec, scan }
            }
            RecurrentSpec::Mamba2(spec) => {
                let scan = self.load_scan(layer_index, spec.norm, spec.shape.compute_value_size())?;
                let skip_weights = self.read_vector(make_id(layer_index, RecurrentTensor::SkipWeights))?;
                RecurrentBody::Mamba2 { spec, scan, skip_weights: self.matrix_loader.upload_vector(&skip_weights) }
            }
            RecurrentSpec::ShortConv(_) => RecurrentBody::ShortConv,
        };
        let projections = spec.list_input_projections().into_iter();
        let input_ids = Vec::from_iter(projections.map(|(tensor, _)| make_id(layer_index, tensor)));
        let filter_id = make_id(layer_index, RecurrentTensor::Convolution);
        let bias_id = make_id(layer_index, RecurrentTensor::ConvolutionBias);
        Ok(RecurrentWeights {
            spec: *spec,
            input: self.load_projections(&input_ids, spec.has_projection_bias())?,
            convolution: self.load_convolution(filter_id, bias_id, spec.get_convolution())?,
            body,
        })
    }

    pub fn load_recurrent_output(&self, layer_index: usize, spec: &RecurrentSpec) -> Result<OutputProjection<D>> {
        let id = make_id(layer_index, RecurrentTensor::Output);
        self.load_projections(&[id], spec.has_projection_bias()).map(OutputProjection::new)
    }

    fn load_scan(&self, layer_index: usize, norm: NormSpec, norm_size: usize) -> Result<ScanWeights<D>> {
        let log_rates = self.read_vector(make_id(layer_index, RecurrentTensor::LogDecayRates))?;
        let decay_rates = Vec::from_iter(log_rates.iter().map(|log_rate| -log_rate.exp()));
        let time_step_bias = self.read_vector(make_id(layer_index, RecurrentTensor::TimeStepBias))?;
        Ok(ScanWeights {
            decay_rates: self.matrix_loader.upload_vector(&decay_rates),
            time_step_bias: self.matrix_loader.upload_vector(&time_step_bias),
            norm: self.load_norm(make_id(layer_index, RecurrentTensor::Norm), norm, norm_size)?,
        })
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Projects the residual stream to the inputs of a recurrent mixer.
    pub fn project_recurrent_inputs(
        &self,
        weights: &RecurrentWeights<D>,
        pre_norm: Option<&RmsNorm<D>>,
        activations: &mut Activations<D>,
    ) {
        let linear = self.build_linear(pre_norm, &weights.input);
        self.device.apply_linear(&linear, &activations.residual, &mut activations.mixer_input);
    }

    /// Writes the states of layer `layer_index` of the group of `step`, and every token's output to `mixer_output`.
    pub fn apply_recurrent(
        &self,
        weights: &RecurrentWeights<D>,
        layer_index: usize,
        step: &mut RecurrentStep<D>,
        activations: &mut Activations<D>,
    ) {
        let device = self.device;
        let Activations { mixer_input, recurrent_scratch: scratch, mixer_output: output, .. } = activations;
        let input = &*mixer_input;
        let build_convolution = |first_column| weights.convolution.build_operation(layer_index, first_column);
        let channel_count = weights.spec.get_convolution().shape.channel_count;

        match &weights.body {
            // `input` is `[q, k, v, z, beta, time_step]`.
            RecurrentBody::GatedDelta { spec, scan } => {
                let key_size = spec.shape.compute_key_size();
                let gate_columns = channel_count..channel_count + spec.shape.compute_value_size();
                device.apply_convolution(&build_convolution(0), input, step, scratch);

                let rule = ScanRule::GatedDelta { beta_column: gate_columns.end };
                let inputs = ScanInputs::<D> {
                    qkv: scratch,
                    query_column: 0,
                    key_column: key_size,
                    value_column: 2 * key_size,
                    gates: input,
                    time_step_column: gate_columns.end + spec.shape.value_head_count,
                };
                device.apply_scan(&scan.build_operation(layer_index, rule, spec.head_order), &inputs, step, output);
                device.apply_rms_norm(&scan.norm, spec.shape.value_head_dim, output, scratch);
                self.apply_gate(input, gate_columns, Some(spec.gate_activation), scratch, output);
            }

            // `input` is `[z, x, B, C, time_step]`.
            RecurrentBody::Mamba2 { spec, scan, skip_weights } => {
                let value_size = spec.shape.compute_value_size();
                device.apply_convolution(&build_convolution(value_size), input, step, scratch);

                let rule = ScanRule::Mamba2 { skip_weights, time_step_limit: spec.time_step_limit };
                let inputs = ScanInputs::<D> {
                    qkv: scratch,
                    value_column: 0,
                    key_column: value_size,
                    query_column: value_size + spec.shape.compute_key_size(),
                    gates: input,
                    time_step_column: value_size + channel_count,
                };
                let operation = scan.build_operation(layer_index, rule, ValueHeadOrder::Grouped);
                device.apply_scan(&operation, &inputs, step, output);
                self.apply_gate(input, 0..value_size, Some(Activation::Silu), output, scratch);
                device.apply_rms_norm(&scan.norm, value_size / spec.shape.key_head_count, scratch, output);
            }

            // `input` is `[B, C, x]`.
            RecurrentBody::ShortConv => {
                let factor = Some(Columns::<D>::new(input, 2 * channel_count..3 * channel_count));
                device
                    .apply_product(&Product { factor, ..Product::new(Columns::new(input, 0..channel_count)) }, output);
                device.apply_convolution(&build_convolution(0), output, step, scratch);
                self.apply_gate(input, channel_count..2 * channel_count, None, scratch, output);
            }
        }
    }

    /// Sets `output` to `activation(gates[.., gate_columns]) * values`.
    fn apply_gate(
        &self,
        gates: &D::Buffer,
        gate_columns: Range<usize>,
        activation: Option<Activation>,
        values: &D::Buffer,
        output: &mut D::Buffer,
    ) {
        let factor = Some(Columns::<D>::new(values, 0..gate_columns.len()));
        let product = Product { activation, factor, ..Product::new(Columns::new(gates, gate_columns)) };
        self.device.apply_product(&product, output);
    }
}
