//! The Gaussian decoder, which predicts a group of Gaussians around each anchor.

use glam::{Quat, Vec3, Vec4};
use lowbit_compute::VisionOps;
use lowbit_formats::Result;

use super::cross_attention::CrossAttention;
use super::point_embedder::PointEmbedder;
use crate::config::RepresentationConfig;
use crate::networks::host::{TokenMatrix, sigmoid};
use crate::networks::layers::{as_normalized_input, download_rows};
use crate::networks::loader::WeightLoader;
use crate::networks::transformer::{
    BLOCK_NORM_EPSILON, DEFAULT_NORM_EPSILON, Scratch, SelfAttention, SelfAttentionNames, SequenceLayout,
    SublayerModulation, load_block_mlp,
};
use crate::progress::FractionReporter;
use crate::splats::Gaussian;

/// The tensor `[Gaussians per anchor, 3]` of fixed terms that are added to the predicted offsets.
const OFFSET_PERTURBATIONS: &str = "points_offset_perturbation";
/// The number of raw values per Gaussian: offset, color, scale, rotation, opacity and offset scale.
const VALUES_PER_GAUSSIAN: usize = 3 + 3 + 3 + 4 + 1 + 1;
const ATTENTION_NAMES: SelfAttentionNames = SelfAttentionNames {
    qkv: "self_attn.to_qkv",
    query_norm: "self_attn.q_rms_norm.gamma",
    key_norm: "self_attn.k_rms_norm.gamma",
    output: "self_attn.to_out",
};

pub fn get_gaussians_per_anchor<D: VisionOps>(loader: &WeightLoader<D>) -> Result<usize> {
    loader.get_axis_size(OFFSET_PERTURBATIONS, 0)
}

/// Runs the decoder's transformer. Returns one row per anchor, with the pre-activation values of its Gaussians.
pub fn predict_raw_values<D: VisionOps>(
    loader: &WeightLoader<D>,
    latent: &TokenMatrix,
    anchors: &[[f32; 3]],
    report_progress: FractionReporter,
) -> Result<TokenMatrix> {
    let embedder = PointEmbedder::load(loader)?;
    let hidden_size = embedder.hidden_size;
    let mut hidden_states = embedder.forward(anchors);

    let blocks = loader.list_modules("blocks")?;
    let layout = SequenceLayout::new(anchors.len());
    let non_affine = SublayerModulation::without_gate(loader.create_non_affine_norm(hidden_size, BLOCK_NORM_EPSILON));
    let mut scratch = Scratch::default();
    for (index, block) in blocks.iter().enumerate() {
        report_progress(index as f32 / blocks.len() as f32)?;
        let read_linear = |name: &str, input_size| block.read_linear(name, input_size);

        let self_attention = SelfAttention::load(block, &read_linear, &ATTENTION_NAMES, hidden_size)?;
        self_attention.forward_residual(&non_affine, None, layout, &mut hidden_states, &mut scratch);

        let modulation = SublayerModulation::without_gate(block.load_norm("norm2", hidden_size, BLOCK_NORM_EPSILON)?);
        let cross_attention = CrossAttention::load(&block.get_module("cross_attn"), latent, hidden_size)?;
        cross_attention.forward_residual(&modulation, anchors.len(), &mut hidden_states, &mut scratch);

        let mlp = load_block_mlp(block, &read_linear, hidden_size)?;
        mlp.forward_residual(&non_affine.norm, None, &mut hidden_states, &mut scratch.temporary);
    }

    let output_size = VALUES_PER_GAUSSIAN * get_gaussians_per_anchor(loader)?;
    let head = loader.load_f32(loader.read_linear("out_proj", hidden_size)?.require_output_size(output_size)?, None)?;
    let final_norm = loader.create_non_affine_norm(hidden_size, DEFAULT_NORM_EPSILON);
    let raw_values = head.forward(as_normalized_input(&hidden_states, &final_norm));
    Ok(TokenMatrix { values: download_rows(loader.device, &raw_values, anchors.len())?, channel_count: output_size })
}

/// Converts the result of [`predict_raw_values`] to Gaussians, by applying each attribute's activation.
pub fn build_gaussians<D: VisionOps>(
    loader: &WeightLoader<D>,
    config: &RepresentationConfig,
    raw_values: &TokenMatrix,
    anchors: &[[f32; 3]],
) -> Result<Vec<Gaussian>> {
    let RepresentationConfig { multipliers, perturbation_size, min_scale, initial_scale, initial_opacity } = *config;
    let gaussians_per_anchor = get_gaussians_per_anchor(loader)?;
    let perturbations = loader.read_floats(OFFSET_PERTURBATIONS, &[gaussians_per_anchor, 3])?;
    let offset_scale_bias = loader.read_floats("base_offset_scale", &[])?[0];
    // The inverses of softplus and sigmoid, so that a raw value of zero gives the initial value.
    let scale_bias = initial_scale.exp_m1().ln();
    let opacity_bias = (initial_opacity / (1.0 - initial_opacity)).ln();

    let mut gaussians = Vec::with_capacity(anchors.len() * gaussians_per_anchor);
    for (row, &anchor) in raw_values.values.chunks_exact(raw_values.channel_count).zip(anchors) {
        // A row stores one attribute of all its Gaussians, then the next attribute.
        let (offsets, row) = row.split_at(3 * gaussians_per_anchor);
        let (colors, row) = row.split_at(3 * gaussians_per_anchor);
        let (scales, row) = row.split_at(3 * gaussians_per_anchor);
        let (rotations, row) = row.split_at(4 * gaussians_per_anchor);
        let (opacities, offset_scales) = row.split_at(gaussians_per_anchor);

        for index in 0..gaussians_per_anchor {
            let get_vector = |values: &[f32]| Vec3::from_slice(&values[3 * index..]);
            let offset = (get_vector(offsets) * multipliers.position + get_vector(&perturbations)).map(f32::tanh);
            let offset_scale = perturbation_size / 2.0 * softplus(offset_scales[index] + offset_scale_bias);
            let scale = (get_vector(scales) * multipliers.scale + scale_bias).map(|x| softplus(x).hypot(min_scale));
            let [w, x, y, z] = std::array::from_fn(|component| multipliers.rotation * rotations[4 * index + component]);

            gaussians.push(Gaussian {
                position: (Vec3::from(anchor) - 0.5 + offset_scale * offset).into(),
                sh_dc: (get_vector(colors) * multipliers.color).into(),
                scale: scale.into(),
                rotation: Vec4::new(x, y, z, w + 1.0).normalize_or(Quat::IDENTITY.into()).into(),
                opacity: sigmoid(opacities[index] * multipliers.opacity + opacity_bias),
            });
        }
    }
    Ok(gaussians)
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
