//! The denoiser: a diffusion transformer that predicts the flow-matching velocity of the latent and the camera, given
//! the image features.
//!
//! The joint blocks take the latent tokens, then the camera token, then the image tokens. Attention is
//! permutation-equivariant, so the order is free. This one puts the tokens that need an output first and the repeated
//! unconditional token last, as [`SequenceLayout`] requires.

mod block;
mod lora;

use lowbit_compute::{Activation, Device, VisionOps};
use lowbit_formats::Result;
use rayon::prelude::*;

use super::embeddings::{MAX_SOBOL_POINT_COUNT, PointEmbedding, embed_scalar, generate_sobol_points};
use super::host::TokenMatrix;
use super::layers::{Sequential, as_input, as_normalized_input, download_rows, upload_rows};
use super::loader::WeightLoader;
use super::transformer::{
    BLOCK_NORM_EPSILON, BlockModulation, Conditioning, ConditioningNetwork, DEFAULT_NORM_EPSILON,
    MODULATION_VECTOR_COUNT, Scratch, SequenceLayout, SublayerModulation, create_adaptive_norm, get_hidden_size,
    load_f32_mlp,
};
use crate::progress::FractionReporter;
pub use block::{Block, StackNames};
pub use lora::Lora;

pub const JOINT_STACK: StackNames = StackNames { blocks: "blocks", position_networks: "repo_layers" };
const NOISE_REFINER_STACK: StackNames = StackNames { blocks: "noise_refiner", position_networks: "noise_repo_layers" };
const CONTEXT_REFINER_STACK: StackNames =
    StackNames { blocks: "context_refiner", position_networks: "context_repo_layers" };

/// The optional tensor with the 3D position of each latent token. Without it, the positions are Sobol points.
const LATENT_POSITIONS: &str = "pos_pe";
/// Converts a time in the range 0 to 1 to the timestep that is embedded.
const TIMESTEP_SCALE: f64 = 1000.0;
const TIMESTEP_MAX_PERIOD: f32 = 10_000.0;

/// The denoiser's dimensions.
#[derive(Clone, Copy)]
pub struct Shape {
    pub hidden_size: usize,
    pub latent_token_count: usize,
    pub latent_channel_count: usize,
    pub camera_channel_count: usize,
}

impl Shape {
    /// `configured_token_count` is the number of latent tokens if the checkpoint does not store their positions.
    pub fn from_weights<D: VisionOps>(loader: &WeightLoader<D>, configured_token_count: usize) -> Result<Self> {
        let latent_token_count = if loader.has_tensor(LATENT_POSITIONS) {
            loader.get_axis_size(LATENT_POSITIONS, 1)?
        } else if (1..=MAX_SOBOL_POINT_COUNT).contains(&configured_token_count) {
            configured_token_count
        } else {
            return Err(loader.make_error(format!(
                "do not include {LATENT_POSITIONS}, so q_token_length must be from 1 to {MAX_SOBOL_POINT_COUNT}, not \
                 {configured_token_count}"
            )));
        };
        Ok(Self {
            hidden_size: get_hidden_size(loader, "input_layer")?,
            latent_token_count,
            latent_channel_count: loader.get_output_size("out_layer")?,
            camera_channel_count: loader.get_output_size("cam_out_layer")?,
        })
    }
}

/// The variables that are denoised, or their velocity.
#[derive(Clone, Debug)]
pub struct Sample {
    /// `[latent_token_count, latent_channel_count]`
    pub latent: Vec<f32>,
    /// `[camera_channel_count]`
    pub camera: Vec<f32>,
}

/// The outputs of the two image encoders. Both have the same number of tokens.
pub struct ImageFeatures {
    pub dino: TokenMatrix,
    pub vae: TokenMatrix,
}

/// The image tokens after the context refiner. They depend on neither the timestep nor the sample, so every step
/// reuses them.
pub struct Context<D: Device> {
    tokens: D::Buffer,
    layout: SequenceLayout,
}

/// A block that is conditioned on the timestep.
struct ModulatedBlock<'a, D: Device> {
    block: Block<'a, D>,
    /// The block's learned offsets to the shared adaLN vectors: `[MODULATION_VECTOR_COUNT, hidden_size]`.
    modulation_offsets: Vec<f32>,
}

pub struct Denoiser<'a, D: Device> {
    loader: &'a WeightLoader<'a, D>,
    lora: Option<Lora<'a, D>>,
    shape: Shape,
    timestep_network: ConditioningNetwork<'a, D>,
    /// `[latent_token_count, hidden_size]`
    position_embeddings: D::Buffer,
    latent_embedder: Sequential<'a, D>,
    camera_embedder: Sequential<'a, D>,
    noise_refiner: Vec<ModulatedBlock<'a, D>>,
    joint_blocks: Vec<ModulatedBlock<'a, D>>,
    /// `[2, hidden_size]`: the final norm's shift and scale, before the timestep embedding is added to each.
    final_modulation_offsets: Vec<f32>,
    latent_head: Sequential<'a, D>,
    camera_head: Sequential<'a, D>,
}

impl<'a, D: VisionOps> Denoiser<'a, D> {
    pub fn load(loader: &'a WeightLoader<'a, D>, lora: Option<Lora<'a, D>>, shape: Shape) -> Result<Self> {
        let Shape { hidden_size, latent_token_count, latent_channel_count, camera_channel_count } = shape;
        let positions = if loader.has_tensor(LATENT_POSITIONS) {
            loader.read_floats(LATENT_POSITIONS, &[latent_token_count, 3])?.as_chunks().0.to_vec()
        } else {
            generate_sobol_points(latent_token_count)
        };

        let load_stack = |stack: StackNames| -> Result<Vec<_>> {
            let load_block = |(index, block_loader): (usize, &WeightLoader<D>)| {
                Ok(ModulatedBlock {
                    block: Block::load(loader, stack, index, lora.as_ref(), hidden_size)?,
                    modulation_offsets: block_loader
                        .read_floats("shift_table", &[MODULATION_VECTOR_COUNT * hidden_size])?,
                })
            };
            loader.list_modules(stack.blocks)?.par_iter().enumerate().map(load_block).collect()
        };
        let load_linear = |name, input_size| loader.load_f32(loader.read_linear(name, input_size)?, None);

        Ok(Self {
            timestep_network: ConditioningNetwork::load(loader, "t_embedder", hidden_size)?,
            position_embeddings: upload_rows(
                loader.device,
                &PointEmbedding::for_latents(hidden_size).embed_points(&positions),
                hidden_size,
            ),
            latent_embedder: load_linear("input_layer", latent_channel_count)?,
            camera_embedder: load_f32_mlp(
                &loader.get_module("cam_refiner"),
                camera_channel_count,
                hidden_size,
                Activation::GeluTanh,
            )?,
            noise_refiner: load_stack(NOISE_REFINER_STACK)?,
            joint_blocks: load_stack(JOINT_STACK)?,
            final_modulation_offsets: loader.read_floats("shift_table", &[2, hidden_size])?,
            latent_head: load_linear("out_layer", hidden_size)?,
            camera_head: load_linear("cam_out_layer", hidden_size)?,
            loader,
            lora,
            shape,
        })
    }

    pub fn compute_context(&self, features: &ImageFeatures) -> Result<Context<D>> {
        self.refine_context(features, SequenceLayout::new(features.dino.token_count()))
    }

    /// Computes the context of classifier-free guidance's unconditional pass, in which `features` are replaced by
    /// zeros. Those tokens are identical in every layer, so one token represents all of them.
    pub fn compute_unconditional_context(&self, features: &ImageFeatures) -> Result<Context<D>> {
        let create_zero_token =
            |&TokenMatrix { channel_count, .. }| TokenMatrix { values: vec![0.0; channel_count], channel_count };
        let zeros = ImageFeatures { dino: create_zero_token(&features.dino), vae: create_zero_token(&features.vae) };
        let layout = SequenceLayout { output_count: 1, last_token_repeat_count: features.dino.token_count() };
        self.refine_context(&zeros, layout)
    }

    fn refine_context(&self, features: &ImageFeatures, layout: SequenceLayout) -> Result<Context<D>> {
        let loader = self.loader;
        let hidden_size = self.shape.hidden_size;

        let mut tokens = upload_rows(loader.device, &vec![0.0; layout.output_count * hidden_size], hidden_size);
        for (name, input) in [("cond_embedder", &features.dino), ("cond_embedder2", &features.vae)] {
            let embedder = loader.read_linear(name, input.channel_count)?.require_output_size(hidden_size)?;
            let input = upload_rows(loader.device, &input.values, input.channel_count);
            loader.load_f32(embedder, None)?.forward_add(as_input(&input), None, &mut tokens);
        }

        let mut scratch = Scratch::default();
        for (index, block_loader) in loader.list_modules(CONTEXT_REFINER_STACK.blocks)?.iter().enumerate() {
            let load_modulation = |name| {
                block_loader.load_norm(name, hidden_size, BLOCK_NORM_EPSILON).map(SublayerModulation::without_gate)
            };
            let modulation = BlockModulation { attention: load_modulation("norm1")?, mlp: load_modulation("norm2")? };
            let block = Block::load(loader, CONTEXT_REFINER_STACK, index, self.lora.as_ref(), hidden_size)?;
            block.forward(&modulation, layout, &mut tokens, &mut scratch);
        }
        Ok(Context { tokens, layout })
    }

    /// Predicts the velocity of `sample` once for each of `contexts`. `time` is 1 for pure noise and 0 for data.
    pub fn predict_velocities(
        &self,
        sample: &Sample,
        time: f64,
        contexts: &[Context<D>],
        report_progress: FractionReporter,
    ) -> Result<Vec<Sample>> {
        let device = self.loader.device;
        let Shape { hidden_size, latent_token_count, latent_channel_count, camera_channel_count } = self.shape;
        let timestep_embedding = embed_scalar((TIMESTEP_SCALE * time) as f32, TIMESTEP_MAX_PERIOD);
        let Conditioning { embedding, modulation } = self.timestep_network.forward(&timestep_embedding)?;

        let total_block_count = self.noise_refiner.len() + contexts.len() * self.joint_blocks.len();
        let mut completed_block_count = 0;
        let mut scratch = Scratch::default();
        let mut run_block = |block: &ModulatedBlock<D>, layout, hidden_states: &mut D::Buffer| -> Result<()> {
            report_progress(completed_block_count as f32 / total_block_count as f32)?;
            let modulation = BlockModulation::from_adaln(device, &add_vectors(&modulation, &block.modulation_offsets));
            block.block.forward(&modulation, layout, hidden_states, &mut scratch);
            completed_block_count += 1;
            Ok(())
        };

        // The latent and camera tokens do not depend on the context, so all the contexts share them.
        let mut latent_tokens = D::Buffer::default();
        device.concat_rows(&[&self.position_embeddings], &mut latent_tokens);
        let latent = upload_rows(device, &sample.latent, latent_channel_count);
        self.latent_embedder.forward_add(as_input(&latent), None, &mut latent_tokens);
        for block in &self.noise_refiner {
            run_block(block, SequenceLayout::new(latent_token_count), &mut latent_tokens)?;
        }
        let camera = upload_rows(device, &sample.camera, camera_channel_count);
        let camera_token = self.camera_embedder.forward(as_input(&camera));

        let (shift, scale) = self.final_modulation_offsets.split_at(hidden_size);
        let final_norm = create_adaptive_norm(
            device,
            &add_vectors(shift, &embedding),
            &add_vectors(scale, &embedding),
            DEFAULT_NORM_EPSILON,
        );

        let mut hidden_states = D::Buffer::default();
        let predict_velocity = |context: &Context<D>| {
            device.concat_rows(&[&latent_tokens, &camera_token, &context.tokens], &mut hidden_states);
            for (index, block) in self.joint_blocks.iter().enumerate() {
                // Nothing reads the image tokens after the last block.
                let is_last = index + 1 == self.joint_blocks.len();
                let context_output_count = if is_last { 0 } else { context.layout.output_count };
                let output_count = latent_token_count + 1 + context_output_count;
                run_block(block, SequenceLayout { output_count, ..context.layout }, &mut hidden_states)?;
            }

            let latent = self.latent_head.forward(as_normalized_input(&hidden_states, &final_norm));
            let latent = download_rows(device, &latent, latent_token_count)?;
            device.retain_rows(&[latent_token_count], &mut hidden_states);
            let camera = self.camera_head.forward(as_normalized_input(&hidden_states, &final_norm));
            Ok(Sample { latent, camera: download_rows(device, &camera, 1)? })
        };
        contexts.iter().map(predict_velocity).collect()
    }
}

fn add_vectors(left: &[f32], right: &[f32]) -> Vec<f32> {
    left.iter().zip(right).map(|(left, right)| left + right).collect()
}
