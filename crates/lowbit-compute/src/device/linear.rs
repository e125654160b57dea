//! Linear layers, and the norms and activations that are fused with them.

use lowbit_formats::WeightSource;

use super::Device;

/// The affine map `y = weights * x + bias`.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    /// Shape `[outputs, inputs]`.
    pub weights: &'a dyn WeightSource,
    /// Shape `[outputs]`.
    pub bias: Option<&'a [f32]>,
    /// If set, the activations are fake-quantized to NVFP4 with this tensor scale, to emulate GPUs that multiply in
    /// NVFP4. This is slow.
    pub input_scale: Option<f32>,
}

impl<'a> Projection<'a> {
    /// Creates a projection with no bias and no `input_scale`.
    pub fn new(weights: &'a dyn WeightSource) -> Self {
        Self { weights, bias: None, input_scale: None }
    }
}

/// The parameters of an RMSNorm.
pub struct RmsNorm<D: Device> {
    /// Shape `[1, channels]`.
    pub weight: D::Buffer,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// A linear layer with its fused pre-norm and epilogue.
pub struct Linear<'a, D: Device> {
    /// Applied to the input before the matmul.
    pub norm: Option<&'a RmsNorm<D>>,
    /// The weights and biases.
    pub matrix: &'a D::Matrix,
    /// Turns the matmul's result into the output.
    pub epilogue: Epilogue<'a, D>,
    /// Number of leading rows that are prefill tokens. They may use a different kernel and activation quantization than
    /// the decode rows after them.
    pub prefill_row_count: usize,
    /// Multiplies each value that the epilogue stores or adds.
    pub output_scale: f32,
}

impl<'a, D: Device> Linear<'a, D> {
    /// Creates a layer for decode rows that stores the matmul result, with no norm and no scaling.
    pub fn new(matrix: &'a D::Matrix) -> Self {
        Self { norm: None, matrix, epilogue: Epilogue::Store, prefill_row_count: 0, output_scale: 1.0 }
    }
}

/// The operation that turns the result of a matmul, including its bias, into the output of a layer.
pub enum Epilogue<'a, D: Device> {
    /// `output = result`
    Store,
    /// `output += result * channel_scales`. This is a residual connection, so `output` must already have its shape.
    Add {
        /// Shape `[1, outputs]`, such as a LayerScale or the gate of adaptive LayerNorm. `None` scales by 1.
        channel_scales: Option<&'a D::Buffer>,
    },
    /// `output = activation(result)`
    Activation(Activation),
    /// `output = activation(gate) * up`, where `gate` and `up` are the results of the matrix's two projections.
    Gate(Activation),
    /// Like `Gate`, with this function of `gate` and `up`.
    ClampedSwiglu(ClampedSwiglu),
}

impl<D: Device> Epilogue<'_, D> {
    /// Returns whether the epilogue adds to the output instead of overwriting it.
    pub fn accumulates(self) -> bool {
        match self {
            Self::Add { .. } => true,
            Self::Store | Self::Activation(_) | Self::Gate(_) | Self::ClampedSwiglu(_) => false,
        }
    }

    /// Returns whether the epilogue combines the results of a gate and an up projection.
    pub fn is_gated(self) -> bool {
        match self {
            Self::Gate(_) | Self::ClampedSwiglu(_) => true,
            Self::Store | Self::Add { .. } | Self::Activation(_) => false,
        }
    }
}

// Deriving these would require `D: Copy`.
impl<D: Device> Copy for Epilogue<'_, D> {}

impl<D: Device> Clone for Epilogue<'_, D> {
    fn clone(&self) -> Self {
        *self
    }
}

/// The function between the input projections of an MLP and its down projection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MlpActivation {
    /// `activation(up)`. The MLP has no gate projection.
    Ungated(Activation),
    /// `activation(gate) * up`
    Gated(Activation),
    /// This function of `gate` and `up`.
    ClampedSwiglu(ClampedSwiglu),
}

impl MlpActivation {
    /// Returns whether the MLP has a gate projection.
    pub fn is_gated(self) -> bool {
        match self {
            Self::Gated(_) | Self::ClampedSwiglu(_) => true,
            Self::Ungated(_) => false,
        }
    }

    /// Returns the epilogue of the MLP's fused input projections.
    pub fn to_epilogue<'a, D: Device>(self) -> Epilogue<'a, D> {
        match self {
            Self::Ungated(activation) => Epilogue::Activation(activation),
            Self::Gated(activation) => Epilogue::Gate(activation),
            Self::ClampedSwiglu(swiglu) => Epilogue::ClampedSwiglu(swiglu),
        }
    }
}

/// `g * sigmoid(alpha * g) * (u + 1)`, where `g = min(gate, limit)` and `u = clamp(up, -limit, limit)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClampedSwiglu {
    /// The slope of the sigmoid.
    pub alpha: f32,
    /// The bound on both inputs. It is positive.
    pub limit: f32,
}

/// An element-wise activation function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `max(x, 0)`
    Relu,
    /// `max(x, 0)^2`
    SquaredRelu,
    /// `1 / (1 + exp(-x))`
    Sigmoid,
    /// `x * sigmoid(x)`
    Silu,
    /// GELU, computed with the error function.
    Gelu,
    /// The tanh approximation of GELU.
    GeluTanh,
}
