//! One transformer block of the denoiser, with the network that predicts its tokens' RoPE positions.

use lowbit_compute::{Device, LayerNorm, RopeAngles, VISION_HEAD_DIM, VisionOps};
use lowbit_formats::Result;

use super::lora::Lora;
use crate::networks::layers::{Sequential, as_normalized_input, upload_rows};
use crate::networks::loader::WeightLoader;
use crate::networks::transformer::{
    BlockModulation, DEFAULT_NORM_EPSILON, Scratch, SelfAttention, SelfAttentionNames, SequenceLayout, load_block_mlp,
};

const AXIS_COUNT: usize = 3;
const ROPE_ANGLE_COUNT: usize = VISION_HEAD_DIM / 2;
/// How many of a head's RoPE angles belong to each axis.
const ROPE_SECTIONS: [usize; AXIS_COUNT] = [10, 10, 12];
const ATTENTION_NAMES: SelfAttentionNames = SelfAttentionNames {
    qkv: "attn.qkv",
    query_norm: "attn.q_norm.gamma",
    key_norm: "attn.k_norm.gamma",
    output: "attn.out",
};

/// The module names of one stack of blocks.
#[derive(Clone, Copy)]
pub struct StackNames {
    pub blocks: &'static str,
    /// The module list that has one position network per block.
    pub position_networks: &'static str,
}

pub struct Block<'a, D: Device> {
    position_norm: LayerNorm<D>,
    /// Predicts a 3D position for each head of each token.
    position_network: Sequential<'a, D>,
    /// `[AXIS_COUNT, ROPE_ANGLE_COUNT]`. Each row is zero outside its axis's section.
    rope_frequencies: D::Buffer,
    attention: SelfAttention<'a, D>,
    mlp: Sequential<'a, D>,
}

impl<'a, D: VisionOps> Block<'a, D> {
    /// Loads block `index` of `stack`, merging `lora` into its attention and MLP weights.
    pub fn load(
        loader: &WeightLoader<'a, D>,
        stack: StackNames,
        index: usize,
        lora: Option<&Lora<D>>,
        hidden_size: usize,
    ) -> Result<Self> {
        let block = loader.get_module(stack.blocks).get_module(index);
        let read_linear = |name: &str, input_size| {
            let base = block.read_linear(name, input_size)?;
            match lora {
                Some(lora) => lora.merge_into(&format!("{}.{index}.{name}", stack.blocks), &base),
                None => Ok(base),
            }
        };

        let position_loader = loader.get_module(stack.position_networks).get_module(index);
        Ok(Self {
            position_norm: position_loader.load_norm("norm", hidden_size, DEFAULT_NORM_EPSILON)?,
            position_network: load_position_network(&position_loader, hidden_size)?,
            rope_frequencies: load_rope_frequencies(&position_loader)?,
            attention: SelfAttention::load(&block, &read_linear, &ATTENTION_NAMES, hidden_size)?,
            mlp: load_block_mlp(&block, &read_linear, hidden_size)?,
        })
    }

    pub fn forward(
        &self,
        modulation: &BlockModulation<D>,
        layout: SequenceLayout,
        hidden_states: &mut D::Buffer,
        scratch: &mut Scratch<D>,
    ) {
        let BlockModulation { attention, mlp } = modulation;
        let positions = self.position_network.forward(as_normalized_input(hidden_states, &self.position_norm));
        let rope = RopeAngles::Learned { positions: &positions, frequencies: &self.rope_frequencies };

        self.attention.forward_residual(attention, Some(rope), layout, hidden_states, scratch);
        self.mlp.forward_residual(&mlp.norm, mlp.gate.as_ref(), hidden_states, &mut scratch.temporary);
    }
}

fn load_position_network<'a, D: VisionOps>(
    loader: &WeightLoader<'a, D>,
    hidden_size: usize,
) -> Result<Sequential<'a, D>> {
    let gate = loader.read_linear_without_bias("gate_map", hidden_size)?;
    let intermediate_size = gate.output_size();
    let up = loader.read_linear_without_bias("content_map", hidden_size)?.require_output_size(intermediate_size)?;
    let down = loader
        .read_linear_without_bias("final_map", intermediate_size)?
        .require_output_size(AXIS_COUNT * hidden_size / VISION_HEAD_DIM)?;
    Ok(loader.load_swiglu_f32(gate, up)?.append_layers(loader.load_f32(down, None)?))
}

fn load_rope_frequencies<D: VisionOps>(loader: &WeightLoader<D>) -> Result<D::Buffer> {
    let mut frequencies = [[0.0; ROPE_ANGLE_COUNT]; AXIS_COUNT];
    let mut offset = 0;
    for (axis, angle_count) in ROPE_SECTIONS.into_iter().enumerate() {
        let section = loader.read_floats(&format!("freqs_{axis}"), &[angle_count])?;
        frequencies[axis][offset..][..angle_count].copy_from_slice(&section);
        offset += angle_count;
    }
    Ok(upload_rows(loader.device, frequencies.as_flattened(), ROPE_ANGLE_COUNT))
}
