//! Transformer components that several networks share.

use lowbit_compute::{
    Activation, BidirectionalAttention, Device, LayerNorm, QkRopeNorm, RopeAngles, SequenceBatch, VISION_HEAD_DIM,
    VisionOps,
};
use lowbit_formats::Result;

use super::affine::Affine;
use super::embeddings::SCALAR_EMBEDDING_SIZE;
use super::host::sigmoid;
use super::layers::{Sequential, as_input, as_normalized_input, upload_rows};
use super::loader::WeightLoader;

/// The epsilon of the layer norms inside the blocks of the denoiser and the decoders.
pub const BLOCK_NORM_EPSILON: f32 = 1e-6;
/// The epsilon of all other layer norms, which is PyTorch's default.
pub const DEFAULT_NORM_EPSILON: f32 = 1e-5;
/// The number of adaLN vectors of a block: a shift, a scale and a gate for each of its two sublayers.
pub const MODULATION_VECTOR_COUNT: usize = 6;

/// Buffers that consecutive blocks reuse.
pub struct Scratch<D: Device> {
    /// The outputs of an attention sublayer's projections. Each sublayer uses as many as it needs.
    pub projections: [D::Buffer; 3],
    pub temporary: D::Buffer,
}

impl<D: Device> Default for Scratch<D> {
    fn default() -> Self {
        Self { projections: Default::default(), temporary: Default::default() }
    }
}

/// Returns the output size of `module`, which is a transformer's hidden size and must be a whole number of heads.
pub fn get_hidden_size<D: VisionOps>(loader: &WeightLoader<D>, module: &str) -> Result<usize> {
    let hidden_size = loader.get_output_size(module)?;
    if !hidden_size.is_multiple_of(VISION_HEAD_DIM) {
        return Err(loader.make_error(format!(
            "have a hidden size of {hidden_size}, which is not a multiple of the head dimension {VISION_HEAD_DIM}"
        )));
    }
    Ok(hidden_size)
}

/// The norm before a sublayer, and the per-channel gate on its output.
pub struct SublayerModulation<D: Device> {
    pub norm: LayerNorm<D>,
    pub gate: Option<D::Buffer>,
}

impl<D: VisionOps> SublayerModulation<D> {
    pub fn without_gate(norm: LayerNorm<D>) -> Self {
        Self { norm, gate: None }
    }

    /// `vectors` is `[shift | scale | gate]`.
    fn from_adaln(device: &D, vectors: &[f32]) -> Self {
        let hidden_size = vectors.len() / 3;
        let (shift, scale_and_gate) = vectors.split_at(hidden_size);
        let (scale, gate) = scale_and_gate.split_at(hidden_size);
        Self {
            norm: create_adaptive_norm(device, shift, scale, BLOCK_NORM_EPSILON),
            gate: Some(upload_rows(device, gate, hidden_size)),
        }
    }
}

/// The modulation of both sublayers of a block.
pub struct BlockModulation<D: Device> {
    pub attention: SublayerModulation<D>,
    pub mlp: SublayerModulation<D>,
}

impl<D: VisionOps> BlockModulation<D> {
    /// `vectors` is `[shift | scale | gate]` for the attention, followed by the same for the MLP.
    pub fn from_adaln(device: &D, vectors: &[f32]) -> Self {
        let (attention, mlp) = vectors.split_at(vectors.len() / 2);
        Self {
            attention: SublayerModulation::from_adaln(device, attention),
            mlp: SublayerModulation::from_adaln(device, mlp),
        }
    }
}

/// Creates the adaptive layer norm (adaLN) `norm(x) * (1 + scale) + shift`.
pub fn create_adaptive_norm<D: VisionOps>(device: &D, shift: &[f32], scale: &[f32], epsilon: f32) -> LayerNorm<D> {
    LayerNorm::new(device, &Vec::from_iter(scale.iter().map(|scale| 1.0 + scale)), shift, epsilon)
}

/// Maps the sinusoidal embedding of a scalar, such as the timestep, to a block's adaLN vectors.
pub struct ConditioningNetwork<'a, D: Device> {
    embedder: Sequential<'a, D>,
    projection: Sequential<'a, D>,
}

/// The output of a [`ConditioningNetwork`].
pub struct Conditioning {
    /// `[hidden_size]`
    pub embedding: Vec<f32>,
    /// `[MODULATION_VECTOR_COUNT, hidden_size]`
    pub modulation: Vec<f32>,
}

impl<'a, D: VisionOps> ConditioningNetwork<'a, D> {
    pub fn load(loader: &WeightLoader<'a, D>, embedder_name: &str, hidden_size: usize) -> Result<Self> {
        let projection = loader
            .read_linear("adaLN_modulation.1", hidden_size)?
            .require_output_size(MODULATION_VECTOR_COUNT * hidden_size)?;
        Ok(Self {
            projection: loader.load_f32(projection, None)?,
            embedder: load_f32_mlp(
                &loader.get_module(embedder_name),
                SCALAR_EMBEDDING_SIZE,
                hidden_size,
                Activation::Silu,
            )?,
        })
    }

    pub fn forward(&self, scalar_embedding: &[f32]) -> Result<Conditioning> {
        let embedding = self.embedder.forward_vector(scalar_embedding)?;
        let activated = Vec::from_iter(embedding.iter().map(|&x| x * sigmoid(x)));
        Ok(Conditioning { modulation: self.projection.forward_vector(&activated)?, embedding })
    }
}

/// Loads the two-layer MLP of an embedder, in float32.
pub fn load_f32_mlp<'a, D: VisionOps>(
    loader: &WeightLoader<'a, D>,
    input_size: usize,
    output_size: usize,
    activation: Activation,
) -> Result<Sequential<'a, D>> {
    let up = loader.load_f32(loader.read_linear("mlp.0", input_size)?, Some(activation))?;
    let down = loader.read_linear("mlp.2", up.output_size)?.require_output_size(output_size)?;
    Ok(up.append_layers(loader.load_f32(down, None)?))
}

/// Reads a block's linear layer, given its name and input size. The denoiser's implementation merges the LoRA.
pub type LinearReader<'a> = &'a dyn Fn(&str, usize) -> Result<Affine>;

/// Loads the GELU MLP of a transformer block.
pub fn load_block_mlp<'a, D: VisionOps>(
    loader: &WeightLoader<'a, D>,
    read_linear: LinearReader,
    hidden_size: usize,
) -> Result<Sequential<'a, D>> {
    let up = loader.load_quantized(read_linear("mlp.mlp.0", hidden_size)?, Some(Activation::GeluTanh))?;
    let down = read_linear("mlp.mlp.2", up.output_size)?.require_output_size(hidden_size)?;
    Ok(up.append_layers(loader.load_quantized(down, None)?))
}

/// Which tokens of a sequence need an output, and how many tokens the last one represents.
#[derive(Clone, Copy)]
pub struct SequenceLayout {
    /// The number of leading tokens that need an output. Attention drops the others from the hidden states.
    pub output_count: usize,
    /// The number of identical tokens that the last token represents as a key and value.
    pub last_token_repeat_count: usize,
}

impl SequenceLayout {
    /// A layout in which no token is repeated.
    pub fn new(output_count: usize) -> Self {
        Self { output_count, last_token_repeat_count: 1 }
    }
}

/// The tensor names of a [`SelfAttention`], relative to its block.
pub struct SelfAttentionNames {
    pub qkv: &'static str,
    pub query_norm: &'static str,
    pub key_norm: &'static str,
    pub output: &'static str,
}

/// Bidirectional self-attention with a per-head RMSNorm on the queries and keys.
pub struct SelfAttention<'a, D: Device> {
    device: &'a D,
    qkv: Sequential<'a, D>,
    /// `[2 * heads, head dimension]`: the norm weights of the queries, then those of the keys.
    qk_norm_weights: D::Buffer,
    output: Sequential<'a, D>,
}

impl<'a, D: VisionOps> SelfAttention<'a, D> {
    pub fn load(
        loader: &WeightLoader<'a, D>,
        read_linear: LinearReader,
        names: &SelfAttentionNames,
        hidden_size: usize,
    ) -> Result<Self> {
        let norm_shape = [hidden_size / VISION_HEAD_DIM, VISION_HEAD_DIM];
        let mut qk_norm_weights = loader.read_floats(names.query_norm, &norm_shape)?;
        qk_norm_weights.extend(loader.read_floats(names.key_norm, &norm_shape)?);

        let load_projection = |name, output_size| {
            loader.load_quantized(read_linear(name, hidden_size)?.require_output_size(output_size)?, None)
        };
        Ok(Self {
            device: loader.device,
            qkv: load_projection(names.qkv, 3 * hidden_size)?,
            qk_norm_weights: upload_rows(loader.device, &qk_norm_weights, VISION_HEAD_DIM),
            output: load_projection(names.output, hidden_size)?,
        })
    }

    /// Adds the sublayer's output to `hidden_states`, of which only the first `layout.output_count` rows remain.
    pub fn forward_residual(
        &self,
        modulation: &SublayerModulation<D>,
        rope: Option<RopeAngles<D>>,
        layout: SequenceLayout,
        hidden_states: &mut D::Buffer,
        scratch: &mut Scratch<D>,
    ) {
        let Scratch { projections: [qkv, ..], temporary: attended } = scratch;
        let head_count = self.output.output_size / VISION_HEAD_DIM;

        self.qkv.forward_into(as_normalized_input(hidden_states, &modulation.norm), qkv);
        let rope_norm = QkRopeNorm { head_count, projection_count: 2, rope, norm_weights: Some(&self.qk_norm_weights) };
        self.device.apply_qk_rope_norm(&rope_norm, qkv);

        let batch = SequenceBatch::Single {
            output_count: layout.output_count,
            last_key_repeat_count: layout.last_token_repeat_count,
        };
        let attention = BidirectionalAttention::from_qkv(&*qkv, head_count, VISION_HEAD_DIM, batch);
        self.device.apply_bidirectional_attention(&attention, attended);

        self.device.retain_rows(&Vec::from_iter(0..layout.output_count), hidden_states);
        self.output.forward_add(as_input(attended), modulation.gate.as_ref(), hidden_states);
    }
}
