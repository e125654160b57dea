//! The dimensions of a B1FO model, and the tensors that they imply.

use serde::{Deserialize, Serialize};

/// The limit on the hidden, embedding and intermediate sizes, and on the head count.
const MAX_WIDTH: usize = 1 << 16;
const MAX_LAYER_COUNT: usize = 4096;
const MAX_DIRECTION_COUNT: usize = 1024;
/// Binary weights are packed into 32-bit words.
pub const BITS_PER_WORD: usize = u32::BITS as usize;

/// The dimensions in the header of a B1FO file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// The width of the hidden states.
    #[serde(rename = "hidden")]
    pub hidden_size: usize,
    /// The dimension of a query and of a direction.
    #[serde(rename = "embedding")]
    pub embedding_size: usize,
    /// The number of layers. Each has self-attention, cross-attention and an MLP.
    #[serde(rename = "layers")]
    pub layer_count: usize,
    /// The number of attention heads. It divides `hidden_size`.
    #[serde(rename = "heads")]
    pub head_count: usize,
    /// The inner width of each MLP.
    #[serde(rename = "mlp")]
    pub intermediate_size: usize,
    /// The number of output directions for each query.
    #[serde(rename = "outputs")]
    pub direction_count: usize,
}

/// The name, shape and storage type of one tensor of a B1FO file.
#[derive(Clone, Debug)]
pub struct TensorSpec {
    /// The name in a training checkpoint, without the `backbone.` prefix.
    pub name: String,
    /// The row-major shape. A weight matrix is `[output_size, input_size]`.
    pub shape: Vec<usize>,
    /// Whether each element is stored as one bit rather than as an `f32`.
    pub is_binary: bool,
}

impl TensorSpec {
    /// The number of elements.
    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The number of 32-bit words that the tensor occupies in a file.
    pub fn word_count(&self) -> usize {
        if self.is_binary { self.element_count() / BITS_PER_WORD } else { self.element_count() }
    }
}

/// The EDM preconditioning coefficients of the denoiser, which computes
/// `skip_scale * x + output_scale * network(input_scale * x)` for a noisy input `x`.
#[derive(Clone, Copy, Debug)]
pub struct Preconditioning {
    /// `c_in`
    pub input_scale: f32,
    /// `c_skip`
    pub skip_scale: f32,
    /// `c_out`
    pub output_scale: f32,
}

impl Shape {
    /// The noise level from which the model takes its single denoising step.
    pub const SIGMA: f32 = 80.0;

    /// Checks the dimensions against the limits of the format. The error describes the first violation.
    pub fn validate(&self) -> Result<(), String> {
        let check_size = |name: &str, value: usize, max_value: usize, alignment: usize| {
            if !(1..=max_value).contains(&value) {
                return Err(format!("the {name} must be from {alignment} to {max_value}, not {value}"));
            }
            if !value.is_multiple_of(alignment) {
                return Err(format!("the {name} must be a multiple of {alignment}, not {value}"));
            }
            Ok(())
        };
        check_size("hidden size", self.hidden_size, MAX_WIDTH, BITS_PER_WORD)?;
        check_size("embedding size", self.embedding_size, MAX_WIDTH, 1)?;
        check_size("number of layers", self.layer_count, MAX_LAYER_COUNT, 1)?;
        check_size("number of heads", self.head_count, MAX_WIDTH, 1)?;
        check_size("MLP intermediate size", self.intermediate_size, MAX_WIDTH, BITS_PER_WORD)?;
        check_size("number of directions", self.direction_count, MAX_DIRECTION_COUNT, 1)?;

        if !self.hidden_size.is_multiple_of(self.head_count) {
            return Err(format!("{} heads do not divide a hidden size of {}", self.head_count, self.hidden_size));
        }
        Ok(())
    }

    /// Computes the preconditioning at [`Self::SIGMA`]. The data variance is that of one component of a unit vector.
    pub fn compute_preconditioning(&self) -> Preconditioning {
        let data_variance = (self.embedding_size as f32).recip();
        let total_variance = Self::SIGMA * Self::SIGMA + data_variance;
        Preconditioning {
            input_scale: total_variance.sqrt().recip(),
            skip_scale: data_variance / total_variance,
            output_scale: Self::SIGMA * (data_variance / total_variance).sqrt(),
        }
    }

    /// Lists the tensors in file order.
    pub fn list_tensors(&self) -> Vec<TensorSpec> {
        let Self { hidden_size, embedding_size, intermediate_size, direction_count, .. } = *self;
        let position_shape = vec![1, direction_count, hidden_size];
        let mut specs = vec![TensorSpec { name: "position".into(), shape: position_shape, is_binary: false }];
        let mut add_module = |module: &str, shape: &[usize]| {
            // The binary layers are exactly the modules named `linear`.
            let is_binary = module.ends_with(".linear");
            specs.push(TensorSpec { name: format!("{module}.weight"), shape: shape.into(), is_binary });
            specs.push(TensorSpec { name: format!("{module}.bias"), shape: vec![shape[0]], is_binary: false });
        };

        add_module("time_mlp.0", &[hidden_size, hidden_size]);
        add_module("time_mlp.2", &[hidden_size, hidden_size]);
        add_module("input_projection", &[hidden_size, embedding_size]);
        add_module("query_projection", &[hidden_size, embedding_size]);
        add_module("output_projection", &[embedding_size, hidden_size]);
        add_module("final_norm", &[hidden_size]);
        for layer_index in 0..self.layer_count {
            for norm in ["norm1", "norm2", "norm3"] {
                add_module(&format!("layers.{layer_index}.{norm}"), &[hidden_size]);
            }
            for attention in ["self_attn", "cross_attn"] {
                for projection in ["q_proj", "k_proj", "v_proj", "out_proj"] {
                    let module = format!("layers.{layer_index}.{attention}.{projection}.linear");
                    add_module(&module, &[hidden_size, hidden_size]);
                }
            }
            add_module(&format!("layers.{layer_index}.mlp.fc1.linear"), &[intermediate_size, hidden_size]);
            add_module(&format!("layers.{layer_index}.mlp.fc2.linear"), &[hidden_size, intermediate_size]);
        }
        specs
    }

    /// The number of parameters, both binary and float.
    pub fn parameter_count(&self) -> usize {
        self.list_tensors().iter().map(TensorSpec::element_count).sum()
    }

    /// The number of binary multiply-accumulates for one query. It excludes the first layer's self-attention, which
    /// depends only on the noise and is precomputed.
    pub fn binary_mac_count(&self) -> usize {
        let Self { hidden_size, layer_count, intermediate_size, direction_count, .. } = *self;
        let self_attention = (layer_count - 1) * direction_count * 4 * hidden_size * hidden_size;
        let cross_attention = layer_count * 2 * hidden_size * hidden_size;
        let mlp = layer_count * direction_count * 2 * hidden_size * intermediate_size;
        self_attention + cross_attention + mlp
    }
}
