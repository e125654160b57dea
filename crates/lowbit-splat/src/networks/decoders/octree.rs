//! The octree decoder, which samples anchor points by distributing them among the children of each cell, level by
//! level.

use lowbit_compute::{Device, LayerNorm, VisionOps};
use lowbit_formats::Result;

use super::cross_attention::CrossAttention;
use super::point_embedder::PointEmbedder;
use crate::networks::embeddings::embed_scalar;
use crate::networks::host::TokenMatrix;
use crate::networks::layers::{Sequential, as_normalized_input, download_rows};
use crate::networks::loader::WeightLoader;
use crate::networks::transformer::{
    BlockModulation, ConditioningNetwork, DEFAULT_NORM_EPSILON, Scratch, load_block_mlp,
};
use crate::progress::FractionReporter;

const CHILD_COUNT: usize = 8;
const RESOLUTION_MAX_PERIOD: f32 = 1024.0;

struct Block<'a, D: Device> {
    attention: CrossAttention<'a, D>,
    mlp: Sequential<'a, D>,
}

/// An occupied cell of one octree level.
struct Cell {
    /// The cell's integer position in the level's grid.
    coordinates: [u32; 3],
    anchor_count: usize,
}

pub struct OctreeDecoder<'a, D: Device> {
    embedder: PointEmbedder<'a, D>,
    level_network: ConditioningNetwork<'a, D>,
    blocks: Vec<Block<'a, D>>,
    final_norm: LayerNorm<D>,
    head: Sequential<'a, D>,
}

impl<'a, D: VisionOps> OctreeDecoder<'a, D> {
    pub fn load(loader: &WeightLoader<'a, D>, latent: &TokenMatrix) -> Result<Self> {
        let embedder = PointEmbedder::load(loader)?;
        let hidden_size = embedder.hidden_size;
        let load_block = |block: &WeightLoader<'a, D>| {
            Ok(Block {
                attention: CrossAttention::load(&block.get_module("cross_attn"), latent, hidden_size)?,
                mlp: load_block_mlp(block, &|name, input_size| block.read_linear(name, input_size), hidden_size)?,
            })
        };

        Ok(Self {
            embedder,
            level_network: ConditioningNetwork::load(loader, "l_embedder", hidden_size)?,
            blocks: loader.list_modules("blocks")?.iter().map(load_block).collect::<Result<_>>()?,
            final_norm: loader.create_non_affine_norm(hidden_size, DEFAULT_NORM_EPSILON),
            head: loader
                .load_f32(loader.read_linear("out_proj", hidden_size)?.require_output_size(CHILD_COUNT)?, None)?,
        })
    }

    /// Returns `[cells, CHILD_COUNT]` logits for the cells at `centers`. `child_resolution` is the number of children
    /// along one axis of the unit cube.
    pub fn compute_child_logits(&self, centers: &[[f32; 3]], child_resolution: u32) -> Result<Vec<f32>> {
        let device = self.embedder.device;
        let level_embedding = embed_scalar(std::f32::consts::TAU * child_resolution as f32, RESOLUTION_MAX_PERIOD);
        let conditioning = self.level_network.forward(&level_embedding)?;
        let BlockModulation { attention, mlp } = BlockModulation::from_adaln(device, &conditioning.modulation);

        let mut hidden_states = self.embedder.forward(centers);
        let mut scratch = Scratch::default();
        for block in &self.blocks {
            block.attention.forward_residual(&attention, centers.len(), &mut hidden_states, &mut scratch);
            block.mlp.forward_residual(&mlp.norm, mlp.gate.as_ref(), &mut hidden_states, &mut scratch.temporary);
        }

        let logits = self.head.forward(as_normalized_input(&hidden_states, &self.final_norm));
        download_rows(device, &logits, centers.len())
    }

    /// Samples one anchor for each row of `jitter`, which is the anchor's offset within its leaf cell.
    ///
    /// `uniforms` is `[levels, anchors]`. Each level uses one value per occupied cell.
    pub fn sample_anchors(
        &self,
        uniforms: &[f32],
        jitter: &[[f32; 3]],
        report_progress: FractionReporter,
    ) -> Result<Vec<[f32; 3]>> {
        let anchor_count = jitter.len();
        let mut cells = vec![Cell { coordinates: [0; 3], anchor_count }];
        let mut resolution = 1;
        for (level, level_uniforms) in uniforms.chunks_exact(anchor_count).enumerate() {
            // The deepest levels have nearly all the cells, so progress is not linear in the level.
            report_progress(((level * anchor_count) as f32 / uniforms.len() as f32).powi(4))?;

            let get_center = |cell: &Cell| cell.coordinates.map(|index| (index as f32 + 0.5) / resolution as f32);
            let centers = Vec::from_iter(cells.iter().map(get_center));
            resolution *= 2;
            let logits = self.compute_child_logits(&centers, resolution)?;

            let parents = cells.iter().zip(logits.as_chunks().0).zip(level_uniforms);
            cells = parents.flat_map(|((cell, logits), &uniform)| subdivide_cell(cell, logits, uniform)).collect();
        }

        let leaves = cells.iter().flat_map(|cell| std::iter::repeat_n(cell.coordinates, cell.anchor_count));
        let anchors = leaves
            .zip(jitter)
            .map(|(leaf, offset)| std::array::from_fn(|axis| (leaf[axis] as f32 + offset[axis]) / resolution as f32));
        Ok(anchors.collect())
    }
}

/// Distributes the anchors of `parent` among its children, and returns the occupied ones.
fn subdivide_cell(parent: &Cell, logits: &[f32; CHILD_COUNT], uniform: f32) -> impl Iterator<Item = Cell> {
    let anchor_counts = sample_systematically(parent.anchor_count, logits, uniform);
    let children = (0u32..).zip(anchor_counts).map(|(child_index, anchor_count)| Cell {
        coordinates: std::array::from_fn(|axis| 2 * parent.coordinates[axis] + (child_index >> axis & 1)),
        anchor_count,
    });
    children.filter(|child| child.anchor_count > 0)
}

/// Systematic sampling: takes `sample_count` evenly spaced quantiles of the softmax of `logits`, all offset by
/// `uniform`. Returns the number of samples in each class.
fn sample_systematically(sample_count: usize, logits: &[f32; CHILD_COUNT], uniform: f32) -> [usize; CHILD_COUNT] {
    let max_logit = logits.iter().copied().fold(f32::MIN, f32::max);
    let numerators = logits.map(|logit| (logit - max_logit).exp());
    let denominator: f32 = numerators.iter().sum();
    let mut cumulative_probability = 0.0;
    let cdf = numerators.map(|numerator| {
        cumulative_probability += numerator / denominator;
        cumulative_probability
    });

    let mut counts = [0; CHILD_COUNT];
    for index in 0..sample_count {
        let quantile = uniform / sample_count as f32 + index as f32 / sample_count as f32;
        counts[cdf.iter().position(|&bound| bound >= quantile).unwrap_or(CHILD_COUNT - 1)] += 1;
    }
    counts
}
