//! The sizes, options and tensors of recurrent token mixers, whose state has a fixed size.

use lowbit_compute::{Activation, ConvolutionShape, RecurrentLayout, ScanShape, ValueHeadOrder};

use super::layer::NormSpec;
use super::tensor_layout::GgufTransform;
use super::tensor_table::{TensorName, TensorRole};

/// A token mixer with a recurrent state instead of a KV cache.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecurrentSpec {
    /// The gated delta rule.
    GatedDelta(GatedDeltaSpec),
    /// Mamba-2.
    Mamba2(Mamba2Spec),
    /// A gated short convolution.
    ShortConv(ShortConvSpec),
}

/// A causal depthwise convolution.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ConvolutionSpec {
    /// The sizes.
    pub shape: ConvolutionShape,
    /// Whether each channel has a bias.
    pub has_bias: bool,
    /// The function that is applied to the result, if there is one.
    pub activation: Option<Activation>,
}

/// `output(norm(scan(convolution(q, k, v), time_step, beta)) * gate_activation(z))`, as in Qwen3.5.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GatedDeltaSpec {
    /// The numbers and sizes of the heads.
    pub shape: ScanShape,
    /// Which key head a value head uses.
    pub head_order: ValueHeadOrder,
    /// The convolution over the queries, keys and values.
    pub convolution: ConvolutionSpec,
    /// The norm on each value head of the scan's output.
    pub norm: NormSpec,
    /// The function that is applied to the output gate.
    pub gate_activation: Activation,
}

/// `output(norm(scan(convolution(x, B, C), time_step) * silu(z)))`, as in Nemotron 3 and Granite 4.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mamba2Spec {
    /// The numbers and sizes of the heads. Each group of `B` and `C` is a key head.
    pub shape: ScanShape,
    /// The convolution over `x`, `B` and `C`.
    pub convolution: ConvolutionSpec,
    /// The minimum and the maximum of the time step.
    pub time_step_limit: [f32; 2],
    /// The norm on the gated output. It normalizes each group separately, and has a weight for every channel.
    pub norm: NormSpec,
    /// Whether the input and output projections have biases.
    pub has_projection_bias: bool,
}

/// `output(C * convolution(B * x))`, as in LFM2.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShortConvSpec {
    /// The convolution. `B`, `C` and `x` each have its number of channels.
    pub convolution: ConvolutionSpec,
    /// Whether the input and output projections have biases.
    pub has_projection_bias: bool,
}

/// A tensor of a recurrent token mixer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RecurrentTensor {
    /// The projection to `[q, k, v]` (gated delta), to `[z, x, B, C, time_step]` (Mamba-2) or to `[B, C, x]`.
    Input,
    /// The gated delta rule's projection to its output gate, `z`.
    Gate,
    /// The gated delta rule's projection to `beta`.
    Beta,
    /// The gated delta rule's projection to the time step, `a`.
    TimeStep,
    /// The filters of the convolution: `[channels, 1, width]`.
    Convolution,
    /// The bias of the convolution.
    ConvolutionBias,
    /// The logarithm of each head's negated decay rate, `A_log`.
    LogDecayRates,
    /// The bias of each head's time step.
    TimeStepBias,
    /// The weight of each head's skip connection in Mamba-2, `D`.
    SkipWeights,
    /// The norm on the scan's output.
    Norm,
    /// The output projection.
    Output,
}

impl RecurrentTensor {
    /// Returns the table row of a tensor of Mamba-2, given its name in safetensors. All GGUF architectures use the same
    /// name.
    pub(crate) const fn with_mamba2_name(self, name: &'static str) -> TensorName {
        let row = TensorName::new(TensorRole::Recurrent(self), name);
        match self {
            Self::Input => row.with_gguf("ssm_in"),
            Self::Convolution => row.with_gguf("ssm_conv1d.weight"),
            Self::ConvolutionBias => row.with_gguf("ssm_conv1d.bias"),
            Self::LogDecayRates => row.with_gguf("ssm_a").with_gguf_transform(GgufTransform::NegatedExp),
            Self::TimeStepBias => row.with_gguf("ssm_dt.bias"),
            Self::SkipWeights => row.with_gguf("ssm_d"),
            Self::Norm => row.with_gguf("ssm_norm.weight"),
            Self::Output => row.with_gguf("ssm_out"),
            Self::Gate | Self::Beta | Self::TimeStep => panic!("Mamba-2 has only one input projection"),
        }
    }
}

impl RecurrentSpec {
    /// Returns the convolution, which every kind has.
    pub fn get_convolution(&self) -> &ConvolutionSpec {
        match self {
            Self::GatedDelta(delta) => &delta.convolution,
            Self::Mamba2(mamba) => &mamba.convolution,
            Self::ShortConv(short_conv) => &short_conv.convolution,
        }
    }

    /// Returns the sizes of the scan, if there is one.
    pub fn get_scan_shape(&self) -> Option<ScanShape> {
        match self {
            Self::GatedDelta(delta) => Some(delta.shape),
            Self::Mamba2(mamba) => Some(mamba.shape),
            Self::ShortConv(_) => None,
        }
    }

    /// Returns the number of outputs of all input projections.
    pub fn compute_input_size(&self) -> usize {
        self.list_input_projections().iter().map(|(_, row_count)| row_count).sum()
    }

    /// Returns the number of inputs of the output projection.
    pub fn compute_output_size(&self) -> usize {
        self.get_scan_shape().map_or(self.get_convolution().shape.channel_count, |shape| shape.compute_value_size())
    }

    /// Lists the projections of the mixer's input with their row counts, in the order of their outputs.
    pub(crate) fn list_input_projections(&self) -> Vec<(RecurrentTensor, usize)> {
        let channel_count = self.get_convolution().shape.channel_count;
        match self {
            Self::GatedDelta(GatedDeltaSpec { shape, .. }) => vec![
                (RecurrentTensor::Input, channel_count),
                (RecurrentTensor::Gate, shape.compute_value_size()),
                (RecurrentTensor::Beta, shape.value_head_count),
                (RecurrentTensor::TimeStep, shape.value_head_count),
            ],
            Self::Mamba2(Mamba2Spec { shape, .. }) => {
                vec![(RecurrentTensor::Input, shape.compute_value_size() + channel_count + shape.value_head_count)]
            }
            Self::ShortConv(_) => vec![(RecurrentTensor::Input, 3 * channel_count)],
        }
    }

    pub(crate) fn has_projection_bias(&self) -> bool {
        match self {
            Self::GatedDelta(_) => false,
            Self::Mamba2(mamba) => mamba.has_projection_bias,
            Self::ShortConv(short_conv) => short_conv.has_projection_bias,
        }
    }

    /// Returns the layout of a state with `layer_count` layers like this one.
    pub(crate) fn build_layout(&self, layer_count: usize) -> RecurrentLayout {
        RecurrentLayout { layer_count, convolution: self.get_convolution().shape, scan: self.get_scan_shape() }
    }
}
