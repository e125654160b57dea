//! The B1FO forward pass. Each query has one token per output direction.
//!
//! Three exact simplifications shorten the definition in `docs/fanout.md`:
//!
//! - The timestep is constant, so its embedding is computed once, at load time.
//! - Cross-attention has a single key, so it returns the same value for every token and needs no query or key.
//! - GELU preserves the sign, which is all that the next binary layer reads, so it is omitted.

use lowbit_compute::{
    AllocationKind, BidirectionalAttention, BinaryOps, Epilogue, LayerNorm, Linear, Projection, SequenceBatch,
};
use lowbit_formats::format::{compute_absmax, int8};
use lowbit_formats::{Error, Format, MatrixInfo, QuantizedRows, Result};

use super::shape::Shape;
use super::weights::Weights;
use crate::vectors::dot_product;

const LAYER_NORM_EPSILON: f32 = 1e-5;
/// The base of the frequencies of the sinusoidal timestep embedding.
const TIMESTEP_MAX_PERIOD: f32 = 10_000.0;

pub struct Network<D: BinaryOps> {
    shape: Shape,
    /// `[direction_count, hidden_size]`: the position embeddings plus the timestep embedding.
    position_embeddings: Vec<f32>,
    input_projection: D::Matrix,
    query_projection: D::Matrix,
    layers: Vec<Layer<D>>,
    final_norm: LayerNorm<D>,
    output_projection: D::Matrix,
}

struct Layer<D: BinaryOps> {
    attention_norm: LayerNorm<D>,
    qkv: D::SignMatrix,
    attention_output: D::SignMatrix,
    cross_value: D::SignMatrix,
    cross_output: D::SignMatrix,
    mlp_norm: LayerNorm<D>,
    up: D::SignMatrix,
    down: D::SignMatrix,
}

/// The scratch buffers of one forward pass.
pub struct Activations<D: BinaryOps> {
    /// `[token_count, hidden_size]`
    hidden_states: D::Buffer,
    /// An uploaded input, or the output of the latest projection.
    scratch: D::Buffer,
    /// The output of attention, or of the query projection.
    secondary_scratch: D::Buffer,
    /// The binarized input of a linear layer.
    input_signs: D::Signs,
    /// The binarized activation between two consecutive binary layers.
    intermediate_signs: D::Signs,
    /// `[query_count, hidden_size]`: the binarized query projections, which cross-attention reads.
    query_signs: D::Signs,
}

impl<D: BinaryOps> Default for Activations<D> {
    fn default() -> Self {
        Self {
            hidden_states: Default::default(),
            scratch: Default::default(),
            secondary_scratch: Default::default(),
            input_signs: Default::default(),
            intermediate_signs: Default::default(),
            query_signs: Default::default(),
        }
    }
}

impl<D: BinaryOps> Layer<D> {
    fn load(device: &D, weights: &Weights, layer_index: usize) -> Result<Self> {
        let load_fused_linear = |modules: &[&str]| {
            let concat_tensors = |suffix: &str| {
                let get_words = |module| weights.get_words(&format!("layers.{layer_index}.{module}.linear.{suffix}"));
                Vec::from_iter(modules.iter().map(get_words)).concat()
            };
            device.load_sign_matrix(&concat_tensors("weight"), bytemuck::cast_slice(&concat_tensors("bias")))
        };
        Ok(Self {
            attention_norm: load_layer_norm(device, weights, &format!("layers.{layer_index}.norm1")),
            qkv: load_fused_linear(&["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"])?,
            attention_output: load_fused_linear(&["self_attn.out_proj"])?,
            cross_value: load_fused_linear(&["cross_attn.v_proj"])?,
            cross_output: load_fused_linear(&["cross_attn.out_proj"])?,
            mlp_norm: load_layer_norm(device, weights, &format!("layers.{layer_index}.norm3")),
            up: load_fused_linear(&["mlp.fc1"])?,
            down: load_fused_linear(&["mlp.fc2"])?,
        })
    }
}

impl<D: BinaryOps> Network<D> {
    pub fn load(device: &D, weights: &Weights) -> Result<Self> {
        let shape = weights.shape();
        let timestep_embedding = compute_timestep_embedding(weights);
        let embedding_terms = weights.get_floats("position").iter().zip(timestep_embedding.iter().cycle());
        Ok(Self {
            shape,
            position_embeddings: embedding_terms.map(|(position, timestep)| position + timestep).collect(),
            input_projection: load_projection(device, weights, "input_projection")?,
            query_projection: load_projection(device, weights, "query_projection")?,
            layers: (0..shape.layer_count).map(|index| Layer::load(device, weights, index)).collect::<Result<_>>()?,
            final_norm: load_layer_norm(device, weights, "final_norm"),
            output_projection: load_projection(device, weights, "output_projection")?,
        })
    }

    /// Runs the part of the network that does not depend on the query: up to the first self-attention.
    ///
    /// `noise` is `[token_count, embedding_size]` of standard normal values. Returns `[token_count, hidden_size]`.
    pub fn encode_noise(&self, device: &D, noise: &[f32], activations: &mut Activations<D>) -> Result<Vec<f32>> {
        let Shape { hidden_size, embedding_size, direction_count, .. } = self.shape;
        let token_count = noise.len() / embedding_size;
        let query_count = token_count / direction_count;
        let noise_scale = self.shape.compute_preconditioning().input_scale * Shape::SIGMA;

        let Activations { hidden_states, scratch, .. } = activations;
        device.upload(&self.position_embeddings.repeat(query_count), hidden_size, hidden_states);
        device.upload(&Vec::from_iter(noise.iter().map(|value| value * noise_scale)), embedding_size, scratch);
        let epilogue = Epilogue::Add { channel_scales: None };
        device.apply_linear(&Linear { epilogue, ..Linear::new(&self.input_projection) }, scratch, hidden_states);
        self.apply_self_attention(device, &self.layers[0], query_count, activations);

        let mut output = Vec::new();
        device.download(&activations.hidden_states, 0..token_count, &mut output)?;
        Ok(output)
    }

    /// Runs the rest of the network on `[query_count, embedding_size]` queries, and returns
    /// `[token_count, embedding_size]`.
    ///
    /// `noise_states` is the output of [`Self::encode_noise`], either for every query or for one, which is broadcast.
    pub fn forward(
        &self,
        device: &D,
        queries: &[f32],
        noise_states: &[f32],
        activations: &mut Activations<D>,
    ) -> Result<Vec<f32>> {
        let Shape { hidden_size, embedding_size, direction_count, .. } = self.shape;
        let query_count = queries.len() / embedding_size;
        let token_count = query_count * direction_count;

        let Activations { hidden_states, scratch, secondary_scratch, query_signs, .. } = activations;
        let row_indices = Vec::from_iter((0..noise_states.len() / hidden_size).cycle().take(token_count).map(Some));
        device.upload(noise_states, hidden_size, scratch);
        device.gather_rows(scratch, &row_indices, 1, hidden_states);
        device.upload(queries, embedding_size, scratch);
        device.apply_linear(&Linear::new(&self.query_projection), scratch, secondary_scratch);
        device.binarize_rows(None, secondary_scratch, query_signs);

        for (layer_index, layer) in self.layers.iter().enumerate() {
            if layer_index > 0 {
                self.apply_self_attention(device, layer, query_count, activations);
            }
            let Activations { hidden_states, scratch, input_signs, intermediate_signs, query_signs, .. } = activations;
            device.apply_binary_linear_to_signs(&layer.cross_value, query_signs, intermediate_signs);
            device.apply_binary_linear(&layer.cross_output, intermediate_signs, Epilogue::Store, scratch);
            device.add_broadcast_rows(scratch, hidden_states);

            device.binarize_rows(Some(&layer.mlp_norm), hidden_states, input_signs);
            device.apply_binary_linear_to_signs(&layer.up, input_signs, intermediate_signs);
            let residual_add = Epilogue::Add { channel_scales: None };
            device.apply_binary_linear(&layer.down, intermediate_signs, residual_add, hidden_states);
        }

        let Activations { hidden_states, scratch, .. } = activations;
        device.apply_layer_norm(&self.final_norm, hidden_states);
        device.apply_linear(&Linear::new(&self.output_projection), hidden_states, scratch);
        let mut output = Vec::new();
        device.download(scratch, 0..token_count, &mut output)?;
        Ok(output)
    }

    fn apply_self_attention(&self, device: &D, layer: &Layer<D>, query_count: usize, activations: &mut Activations<D>) {
        let Activations { hidden_states, scratch, secondary_scratch, input_signs, .. } = activations;
        let Shape { hidden_size, head_count, direction_count, .. } = self.shape;
        let sequence_lengths = vec![direction_count; query_count];
        let batch = SequenceBatch::Varlen { lengths: &sequence_lengths, bias: None };

        device.binarize_rows(Some(&layer.attention_norm), hidden_states, input_signs);
        device.apply_binary_linear(&layer.qkv, input_signs, Epilogue::Store, scratch);
        let attention = BidirectionalAttention::from_qkv(&*scratch, head_count, hidden_size / head_count, batch);
        device.apply_bidirectional_attention(&attention, secondary_scratch);
        device.binarize_rows(None, secondary_scratch, input_signs);
        let residual_add = Epilogue::Add { channel_scales: None };
        device.apply_binary_linear(&layer.attention_output, input_signs, residual_add, hidden_states);
    }
}

/// The parameters of a float linear layer or of a LayerNorm.
struct FloatModule<'a> {
    weight: &'a [f32],
    bias: &'a [f32],
}

impl<'a> FloatModule<'a> {
    fn new(weights: &'a Weights, module: &str) -> Self {
        Self {
            weight: weights.get_floats(&format!("{module}.weight")),
            bias: weights.get_floats(&format!("{module}.bias")),
        }
    }

    fn apply_linear(&self, input: &[f32]) -> Vec<f32> {
        self.weight.chunks(input.len()).zip(self.bias).map(|(row, bias)| dot_product(row, input) + bias).collect()
    }
}

fn load_layer_norm<D: BinaryOps>(device: &D, weights: &Weights, module: &str) -> LayerNorm<D> {
    let FloatModule { weight, bias } = FloatModule::new(weights, module);
    LayerNorm::new(device, weight, bias, LAYER_NORM_EPSILON)
}

/// Loads a float linear layer, quantized to int8 unless the device is in precise mode.
fn load_projection<D: BinaryOps>(device: &D, weights: &Weights, module: &str) -> Result<D::Matrix> {
    let FloatModule { weight, bias } = FloatModule::new(weights, module);
    if compute_absmax(weight) > int8::MAX {
        return Err(Error::Input(format!("{module} has a weight whose magnitude exceeds {:?}", int8::MAX)));
    }

    let info = MatrixInfo {
        format: if device.is_precise() { Format::F32 } else { Format::Int8 },
        row_count: bias.len(),
        column_count: weight.len() / bias.len(),
        tensor_scale: 1.0,
    };
    let rows = QuantizedRows::quantize(info, weight);
    device.load_matrix(&[Projection { bias: Some(bias), ..Projection::new(&rows) }], AllocationKind::Arena)
}

/// Computes the sinusoidal embedding of the timestep `ln(σ) / 4`, followed by a linear layer, SiLU and a linear layer.
fn compute_timestep_embedding(weights: &Weights) -> Vec<f32> {
    let timestep = Shape::SIGMA.ln() / 4.0;
    let frequency_count = weights.shape().hidden_size / 2;
    let angles =
        (0..frequency_count).map(|index| timestep * TIMESTEP_MAX_PERIOD.powf(-(index as f32) / frequency_count as f32));
    let sinusoids = Vec::from_iter(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));

    let hidden = FloatModule::new(weights, "time_mlp.0").apply_linear(&sinusoids);
    let activated = Vec::from_iter(hidden.into_iter().map(|value| value / (1.0 + (-value).exp())));
    FloatModule::new(weights, "time_mlp.2").apply_linear(&activated)
}
