//! Looks up a network's tensors, validates their shapes, and loads each layer in the format that it runs in.

use std::fmt::Display;

use lowbit_compute::{Activation, AllocationKind, Epilogue, LayerNorm, Projection, VisionOps};
use lowbit_formats::checkpoint::TensorRef;
use lowbit_formats::{Checkpoint, Error, Format, QuantizedView, Result, WeightSource};

use super::affine::Affine;
use super::layers::{Sequential, upload_rows};

/// PyTorch's default for `BatchNorm2d`.
const BATCH_NORM_EPSILON: f32 = 1e-5;

/// Returns whether `module` is one of the large projections in a transformer block. Only those may be quantized to
/// fewer than 8 bits.
pub fn is_block_projection(module: &str) -> bool {
    const SUFFIXES: [&str; 12] = [
        ".attn.qkv",
        ".attn.proj",
        ".attn.out",
        ".self_attn.to_qkv",
        ".self_attn.to_out",
        ".cross_attn.to_q",
        ".mlp.fc1",
        ".mlp.fc2",
        ".mlp.mlp.0",
        ".mlp.mlp.2",
        ".gate_proj",
        ".up_proj",
    ];
    let is_dino_projection = module.starts_with("layer.") && module.ends_with("_proj");
    is_dino_projection || SUFFIXES.iter().any(|suffix| module.ends_with(suffix))
}

/// The tensors of a checkpoint under one name prefix, and the device that they are loaded on.
///
/// The `read_*` methods return host values, and the `load_*` methods return device-resident ones.
pub struct WeightLoader<'a, D> {
    pub device: &'a D,
    checkpoint: &'a Checkpoint,
    prefix: String,
    /// The requested format of the block projections.
    quant: Option<Format>,
}

impl<D> Clone for WeightLoader<'_, D> {
    fn clone(&self) -> Self {
        Self { prefix: self.prefix.clone(), ..*self }
    }
}

impl<'a, D: VisionOps> WeightLoader<'a, D> {
    pub fn new(device: &'a D, checkpoint: &'a Checkpoint, quant: Option<Format>) -> Self {
        Self { device, checkpoint, prefix: String::new(), quant }
    }

    /// Returns the loader of the submodule `name`.
    pub fn get_module(&self, name: impl Display) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    /// Returns the loaders of `name.0`, `name.1` and so on. It is an error if there are none.
    pub fn list_modules(&self, name: &str) -> Result<Vec<Self>> {
        let prefix = self.get_module(name).prefix;
        let indices = self
            .checkpoint
            .tensor_names()
            .filter_map(|name| name.strip_prefix(&prefix)?.split('.').next()?.parse().ok());
        let last_index: u8 =
            indices.max().ok_or_else(|| self.checkpoint.make_error(format!("no tensor name starts with {prefix}0")))?;
        Ok((0..=last_index).map(|index| self.get_module(format_args!("{name}.{index}"))).collect())
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.checkpoint.has_tensor(&self.qualify_name(name))
    }

    /// Creates an error about all the tensors under the prefix. `message` continues the sentence "the tensors ...".
    pub fn make_error(&self, message: impl Display) -> Error {
        self.checkpoint.make_error(format!("the tensors {}* {message}", self.prefix))
    }

    /// Returns the size of one axis of the tensor `name`. It is an error if the tensor is empty.
    pub fn get_axis_size(&self, name: &str, axis: usize) -> Result<usize> {
        get_nonzero_axis_size(self.checkpoint.get_tensor(&self.qualify_name(name))?, axis)
    }

    /// Returns the output size of the linear layer or convolution `module`.
    pub fn get_output_size(&self, module: &str) -> Result<usize> {
        get_nonzero_axis_size(self.checkpoint.get_weight_tensor(&self.qualify_name(module))?, 0)
    }

    /// Reads the tensor `name`, whose shape must equal `shape` except for axes of size one.
    pub fn read_floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let name = self.qualify_name(name);
        self.checkpoint.get_tensor(&name)?.require_shape(shape)?;
        Ok(self.checkpoint.get_flattened_matrix(&name, 0)?.read_rows(0..1)?.dequantize())
    }

    pub fn read_linear(&self, name: &str, input_size: usize) -> Result<Affine> {
        self.read_conv(name, input_size, 1)
    }

    pub fn read_linear_without_bias(&self, name: &str, input_size: usize) -> Result<Affine> {
        self.read_conv_without_bias(name, input_size, 1)
    }

    pub fn read_conv(&self, name: &str, input_channel_count: usize, kernel_size: usize) -> Result<Affine> {
        let layer = self.read_conv_without_bias(name, input_channel_count, kernel_size)?;
        Ok(Affine { bias: self.get_module(name).read_floats("bias", &[layer.output_size()])?, ..layer })
    }

    pub fn read_conv_without_bias(&self, name: &str, input_channel_count: usize, kernel_size: usize) -> Result<Affine> {
        let module = self.qualify_name(name);
        let output_size = self.get_output_size(name)?;
        let tap_count = kernel_size * kernel_size;
        let tensor = self.checkpoint.get_weight_tensor(&module)?;
        let weights = if tensor.is_float() {
            tensor.require_shape(&[output_size, input_channel_count, kernel_size, kernel_size])?;
            self.checkpoint.get_flattened_matrix(&format!("{module}.weight"), 1)?
        } else {
            self.checkpoint.get_matrix(&module, output_size, input_channel_count * tap_count)?
        };
        let layer = Affine { weights, bias: vec![0.0; output_size], allows_low_bit: is_block_projection(&module) };
        if kernel_size == 1 {
            return Ok(layer);
        }

        // Transposes each row from `[input channels, taps]` to `[taps, input channels]`.
        let channels_first = layer.dequantize_weights()?;
        let channels_last = channels_first
            .chunks_exact(input_channel_count * tap_count)
            .flat_map(|row| (0..tap_count).flat_map(move |tap| row[tap..].iter().step_by(tap_count).copied()));
        Ok(layer.with_parameters(&Vec::from_iter(channels_last), layer.bias.clone()))
    }

    /// Folds the batch norm `name` into `layer`, which precedes it.
    pub fn fold_batch_norm(&self, layer: &Affine, name: &str) -> Result<Affine> {
        let batch_norm = self.get_module(name);
        let shape = [layer.output_size()];
        let mean = batch_norm.read_floats("running_mean", &shape)?;
        let variance = batch_norm.read_floats("running_var", &shape)?;
        let gamma = batch_norm.read_floats("weight", &shape)?;
        let mut bias = batch_norm.read_floats("bias", &shape)?;

        let mut weights = layer.dequantize_weights()?;
        for (channel, row) in weights.chunks_exact_mut(layer.input_size()).enumerate() {
            let scale = gamma[channel] / (variance[channel] + BATCH_NORM_EPSILON).sqrt();
            row.iter_mut().for_each(|weight| *weight *= scale);
            bias[channel] += (layer.bias[channel] - mean[channel]) * scale;
        }
        Ok(layer.with_parameters(&weights, bias))
    }

    /// Loads the tensor `name` as a buffer with one row of `length` values.
    pub fn load_vector(&self, name: &str, length: usize) -> Result<D::Buffer> {
        Ok(upload_rows(self.device, &self.read_floats(name, &[length])?, length))
    }

    pub fn load_norm(&self, name: &str, channel_count: usize, epsilon: f32) -> Result<LayerNorm<D>> {
        let module = self.get_module(name);
        let weight = module.read_floats("weight", &[channel_count])?;
        let bias = module.read_floats("bias", &[channel_count])?;
        Ok(LayerNorm::new(self.device, &weight, &bias, epsilon))
    }

    /// Creates a layer norm that has no learned weight or bias.
    pub fn create_non_affine_norm(&self, channel_count: usize, epsilon: f32) -> LayerNorm<D> {
        LayerNorm::new(self.device, &vec![1.0; channel_count], &vec![0.0; channel_count], epsilon)
    }

    /// Loads `layer`, quantizing float weights to the requested format. The default is int8, or the stored format on a
    /// precise device.
    pub fn load_quantized(&self, layer: Affine, activation: Option<Activation>) -> Result<Sequential<'a, D>> {
        let epilogue = activation.map_or(Epilogue::Store, Epilogue::Activation);
        self.load_fused(&[layer], epilogue, |layer| self.select_format(layer))
    }

    /// Loads `silu(gate(x)) * up(x)`, in the format that [`Self::load_quantized`] selects.
    pub fn load_swiglu_quantized(&self, gate: Affine, up: Affine) -> Result<Sequential<'a, D>> {
        self.load_fused(&[gate, up], Epilogue::Gate(Activation::Silu), |layer| self.select_format(layer))
    }

    /// Loads `layer` in float32. This is for small layers that are sensitive to quantization error: a network's input
    /// and output layers, and the layers that predict positions.
    pub fn load_f32(&self, layer: Affine, activation: Option<Activation>) -> Result<Sequential<'a, D>> {
        let epilogue = activation.map_or(Epilogue::Store, Epilogue::Activation);
        self.load_fused(&[layer], epilogue, |_| Some(Format::F32))
    }

    /// Loads `silu(gate(x)) * up(x)` in float32.
    pub fn load_swiglu_f32(&self, gate: Affine, up: Affine) -> Result<Sequential<'a, D>> {
        self.load_fused(&[gate, up], Epilogue::Gate(Activation::Silu), |_| Some(Format::F32))
    }

    fn select_format(&self, layer: &Affine) -> Option<Format> {
        let default = (!self.device.is_precise()).then_some(Format::Int8);
        self.quant.filter(|_| layer.allows_low_bit).or(default)
    }

    /// Loads `layers` as one device matrix. Weights that are already quantized keep their stored format, as do those
    /// for which `get_format` returns `None`.
    fn load_fused(
        &self,
        layers: &[Affine],
        epilogue: Epilogue<'a, D>,
        get_format: impl Fn(&Affine) -> Option<Format>,
    ) -> Result<Sequential<'a, D>> {
        let convert_weights = |layer: &Affine| {
            let stored = layer.weights.info().format;
            if let Some(requested) = self.quant.filter(|&requested| requested != stored && !stored.is_float()) {
                let message = format!("is already quantized to {stored}, and cannot be requantized to {requested}");
                return Err(layer.weights.make_error(message));
            }
            QuantizedView::new(layer.weights.clone(), get_format(layer).filter(|_| stored.is_float()).unwrap_or(stored))
        };
        let weights = layers.iter().map(convert_weights).collect::<Result<Vec<_>>>()?;

        let projections = weights
            .iter()
            .zip(layers)
            .map(|(weights, layer)| Projection { bias: Some(&layer.bias), ..Projection::new(weights) });
        let matrix = self.device.load_matrix(&Vec::from_iter(projections), AllocationKind::Evictable)?;
        Ok(Sequential::new(self.device, matrix, epilogue, layers[0].output_size()))
    }

    fn qualify_name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

fn get_nonzero_axis_size(tensor: TensorRef, axis: usize) -> Result<usize> {
    let shape = tensor.shape();
    let size = shape.get(axis).filter(|_| !shape.contains(&0));
    size.copied().ok_or_else(|| {
        tensor.make_error(format!("has the shape {shape:?}; expected a non-empty tensor with an axis {axis}"))
    })
}
