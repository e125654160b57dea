//! DINOv3, the vision transformer that computes semantic features for each patch of the image.

use lowbit_compute::{
    BidirectionalAttention, ConvWindow, Device, Extent, QkRopeNorm, RopeAngles, SequenceBatch, VISION_HEAD_DIM,
    VisionOps,
};
use lowbit_formats::Result;

use super::affine::Affine;
use super::host::{FloatImage, RGB_CHANNEL_COUNT, TokenMatrix};
use super::layers::{FeatureMap, Sequential, as_input, as_normalized_input, download_rows, upload_rows};
use super::loader::WeightLoader;
use super::transformer::{BlockModulation, DEFAULT_NORM_EPSILON, Scratch, SublayerModulation, get_hidden_size};
use crate::progress::FractionReporter;

const PATCH_EMBEDDINGS: &str = "embeddings.patch_embeddings";
const REGISTER_TOKENS: &str = "embeddings.register_tokens";
const ROPE_THETA: f64 = 100.0;

/// The encoder's dimensions.
#[derive(Clone, Copy)]
pub struct Shape {
    pub hidden_size: usize,
    pub patch_size: usize,
    /// The number of tokens before the patches: the class token and the register tokens.
    pub prefix_token_count: usize,
}

impl Shape {
    pub fn from_weights<D: VisionOps>(loader: &WeightLoader<D>) -> Result<Self> {
        Ok(Self {
            hidden_size: get_hidden_size(loader, PATCH_EMBEDDINGS)?,
            patch_size: loader.get_module(PATCH_EMBEDDINGS).get_axis_size("weight", 2)?,
            prefix_token_count: 1 + loader.get_axis_size(REGISTER_TOKENS, 1)?,
        })
    }

    pub fn compute_patch_grid(self, image_extent: Extent) -> Extent {
        image_extent.map(|length| length / self.patch_size)
    }

    pub fn count_tokens(self, image_extent: Extent) -> usize {
        self.prefix_token_count + self.compute_patch_grid(image_extent).pixel_count()
    }

    /// Returns the axial RoPE table: each token's cosines and then its sines. The first half of the angles encodes the
    /// patch's row, and the second half its column. Prefix tokens are not rotated.
    pub fn compute_rope_table(self, image_extent: Extent) -> Vec<f32> {
        const ANGLES_PER_AXIS: usize = VISION_HEAD_DIM / 4;

        let grid = self.compute_patch_grid(image_extent);
        // The center of a patch, in the range -1 to 1.
        let get_center = |index: usize, length: usize| (2 * index + 1) as f64 / length as f64 - 1.0;
        let patch_positions = (0..grid.pixel_count())
            .map(|patch| [get_center(patch / grid.width, grid.height), get_center(patch % grid.width, grid.width)]);
        let positions = std::iter::repeat_n([0.0; 2], self.prefix_token_count).chain(patch_positions);

        let table = positions.flat_map(|position| {
            let angles = (0..2 * ANGLES_PER_AXIS).map(move |index| {
                let frequency = ROPE_THETA.powf(-((index % ANGLES_PER_AXIS) as f64) / ANGLES_PER_AXIS as f64);
                std::f64::consts::TAU * position[index / ANGLES_PER_AXIS] * frequency
            });
            angles.clone().map(f64::cos).chain(angles.map(f64::sin))
        });
        table.map(|value| value as f32).collect()
    }
}

/// Returns the layer-normalized features of every token. The colors of `image` are in the range 0 to 1.
pub fn encode_image<D: VisionOps>(
    loader: &WeightLoader<D>,
    image: &FloatImage,
    report_progress: FractionReporter,
) -> Result<TokenMatrix> {
    let device = loader.device;
    let shape @ Shape { hidden_size, patch_size, prefix_token_count } = Shape::from_weights(loader)?;

    let embedder = loader.load_f32(loader.read_conv(PATCH_EMBEDDINGS, RGB_CHANNEL_COUNT, patch_size)?, None)?;
    let patches = embedder.forward_conv(
        &FeatureMap::from_image(device, &image.to_imagenet_normalized()),
        ConvWindow::non_overlapping(patch_size),
    );
    let mut prefix_tokens = loader.read_floats("embeddings.cls_token", &[hidden_size])?;
    prefix_tokens.extend(loader.read_floats(REGISTER_TOKENS, &[prefix_token_count - 1, hidden_size])?);
    let mut hidden_states = D::Buffer::default();
    device.concat_rows(&[&upload_rows(device, &prefix_tokens, hidden_size), &patches.buffer], &mut hidden_states);

    let rope_table = upload_rows(device, &shape.compute_rope_table(image.extent), VISION_HEAD_DIM);
    let token_count = shape.count_tokens(image.extent);
    let layers = loader.list_modules("layer")?;
    let mut scratch = Scratch::default();
    for (index, layer) in layers.iter().enumerate() {
        report_progress(index as f32 / layers.len() as f32)?;
        Layer::load(layer, hidden_size)?.forward(&rope_table, token_count, &mut hidden_states, &mut scratch);
    }

    device.apply_layer_norm(&loader.load_norm("norm", hidden_size, DEFAULT_NORM_EPSILON)?, &mut hidden_states);
    device.apply_layer_norm(&loader.create_non_affine_norm(hidden_size, DEFAULT_NORM_EPSILON), &mut hidden_states);
    Ok(TokenMatrix { values: download_rows(device, &hidden_states, token_count)?, channel_count: hidden_size })
}

/// One pre-norm transformer layer, with LayerScale and a SwiGLU MLP.
pub struct Layer<'a, D: Device> {
    device: &'a D,
    modulation: BlockModulation<D>,
    query: Sequential<'a, D>,
    key: Sequential<'a, D>,
    value: Sequential<'a, D>,
    output: Sequential<'a, D>,
    mlp: Sequential<'a, D>,
}

impl<'a, D: VisionOps> Layer<'a, D> {
    pub fn load(loader: &WeightLoader<'a, D>, hidden_size: usize) -> Result<Self> {
        let load_modulation = |norm_name, layer_scale_name| -> Result<_> {
            Ok(SublayerModulation {
                norm: loader.load_norm(norm_name, hidden_size, DEFAULT_NORM_EPSILON)?,
                gate: Some(loader.load_vector(layer_scale_name, hidden_size)?),
            })
        };
        let load_projection = |layer: Affine| loader.load_quantized(layer.require_output_size(hidden_size)?, None);

        let mlp = loader.get_module("mlp");
        let gate = mlp.read_linear("gate_proj", hidden_size)?;
        let intermediate_size = gate.output_size();
        let up = mlp.read_linear("up_proj", hidden_size)?.require_output_size(intermediate_size)?;
        let down = load_projection(mlp.read_linear("down_proj", intermediate_size)?)?;

        let attention = loader.get_module("attention");
        Ok(Self {
            device: loader.device,
            modulation: BlockModulation {
                attention: load_modulation("norm1", "layer_scale1.lambda1")?,
                mlp: load_modulation("norm2", "layer_scale2.lambda1")?,
            },
            query: load_projection(attention.read_linear("q_proj", hidden_size)?)?,
            key: load_projection(attention.read_linear_without_bias("k_proj", hidden_size)?)?,
            value: load_projection(attention.read_linear("v_proj", hidden_size)?)?,
            output: load_projection(attention.read_linear("o_proj", hidden_size)?)?,
            mlp: loader.load_swiglu_quantized(gate, up)?.append_layers(down),
        })
    }

    pub fn forward(
        &self,
        rope_table: &D::Buffer,
        token_count: usize,
        hidden_states: &mut D::Buffer,
        scratch: &mut Scratch<D>,
    ) {
        let Scratch { projections: [queries, keys, values], temporary } = scratch;
        let BlockModulation { attention, mlp } = &self.modulation;
        let head_count = self.output.output_size / VISION_HEAD_DIM;

        self.query.forward_into(as_normalized_input(hidden_states, &attention.norm), queries);
        self.key.forward_into(as_normalized_input(hidden_states, &attention.norm), keys);
        self.value.forward_into(as_normalized_input(hidden_states, &attention.norm), values);

        let rope = QkRopeNorm {
            head_count,
            projection_count: 1,
            rope: Some(RopeAngles::Table(rope_table)),
            norm_weights: None,
        };
        self.device.apply_qk_rope_norm(&rope, queries);
        self.device.apply_qk_rope_norm(&rope, keys);

        let batch = SequenceBatch::new_single(token_count);
        let self_attention =
            BidirectionalAttention::from_buffers(&*queries, keys, values, head_count, VISION_HEAD_DIM, batch);
        self.device.apply_bidirectional_attention(&self_attention, temporary);
        self.output.forward_add(as_input(temporary), attention.gate.as_ref(), hidden_states);

        self.mlp.forward_residual(&mlp.norm, mlp.gate.as_ref(), hidden_states, temporary);
    }
}
