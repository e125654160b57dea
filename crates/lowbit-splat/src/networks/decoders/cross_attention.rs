//! Cross-attention from points to the latent, with the key and value projections absorbed.
//!
//! Keys and values are affine functions of a latent token, which has a quarter as many channels as a head. As in MLA's
//! weight absorption, the key projection is folded into the queries and the value projection into the output
//! projection, so attention runs on the latent itself.

use lowbit_compute::{BidirectionalAttention, Device, HeadView, QkRopeNorm, SequenceBatch, VISION_HEAD_DIM, VisionOps};
use lowbit_formats::Result;
use rayon::prelude::*;

use crate::networks::affine::Affine;
use crate::networks::host::TokenMatrix;
use crate::networks::layers::{Sequential, as_input, as_normalized_input, upload_rows};
use crate::networks::loader::WeightLoader;
use crate::networks::transformer::{Scratch, SublayerModulation};

/// The lower bound on a key's squared L2 norm, which prevents a division by zero.
const MIN_SQUARED_NORM: f64 = 1e-24;

pub struct CrossAttention<'a, D: Device> {
    device: &'a D,
    head_count: usize,
    latent_channel_count: usize,
    query: Sequential<'a, D>,
    /// The elementwise product of the query and key RMSNorm weights. It is applied to the queries.
    qk_norm_weights: D::Buffer,
    /// Multiplies each query head by the transpose of that head's key projection, with the bias as an extra column.
    key_absorption: Sequential<'a, D>,
    /// `[latent tokens, heads, absorbed_dim]`: see [`compute_absorbed_keys`].
    absorbed_keys: D::Buffer,
    /// `[latent tokens, latent_channel_count]`. Every head uses it as its values.
    latent: D::Buffer,
    /// The output projection, with the value projection absorbed.
    output: Sequential<'a, D>,
}

impl<'a, D: VisionOps> CrossAttention<'a, D> {
    pub fn load(loader: &WeightLoader<'a, D>, latent: &TokenMatrix, hidden_size: usize) -> Result<Self> {
        let device = loader.device;
        let head_count = hidden_size / VISION_HEAD_DIM;
        let latent_channel_count = latent.channel_count;
        // One channel is added for the bias, and the attention kernel needs an even head dimension.
        let absorbed_dim = (latent_channel_count + 1).next_multiple_of(2);

        let query_norm = loader.read_floats("q_rms_norm.gamma", &[head_count, VISION_HEAD_DIM])?;
        let key_norm = loader.read_floats("k_rms_norm.gamma", &[head_count, VISION_HEAD_DIM])?;
        let qk_norm_weights = Vec::from_iter(query_norm.iter().zip(key_norm).map(|(query, key)| query * key));

        let kv = loader.read_linear("to_kv", latent_channel_count)?.require_output_size(2 * hidden_size)?;
        let kv_weights = kv.dequantize_weights()?;
        let (key_weights, value_weights) = kv_weights.split_at(hidden_size * latent_channel_count);
        let (key_bias, value_bias) = kv.bias.split_at(hidden_size);

        // [hidden_size, absorbed_dim]: each row of the key projection, followed by its bias and zero padding.
        let mut augmented_key_weights = vec![0.0; hidden_size * absorbed_dim];
        // [head_count * absorbed_dim, hidden_size]: block diagonal, with one transposed block per head.
        let mut absorption_weights = vec![0.0; head_count * absorbed_dim * hidden_size];
        for (channel, row) in augmented_key_weights.chunks_exact_mut(absorbed_dim).enumerate() {
            row[..latent_channel_count]
                .copy_from_slice(&key_weights[channel * latent_channel_count..][..latent_channel_count]);
            row[latent_channel_count] = key_bias[channel];

            let first_output = channel / VISION_HEAD_DIM * absorbed_dim;
            for (offset, &weight) in row.iter().enumerate() {
                absorption_weights[(first_output + offset) * hidden_size + channel] = weight;
            }
        }
        let key_absorption = kv.with_parameters(&absorption_weights, vec![0.0; head_count * absorbed_dim]);
        let absorbed_keys = compute_absorbed_keys(&augmented_key_weights, absorbed_dim, latent);

        let query = loader.read_linear("to_q", hidden_size)?.require_output_size(hidden_size)?;
        let output = loader.read_linear("to_out", hidden_size)?.require_output_size(hidden_size)?;
        Ok(Self {
            device,
            head_count,
            latent_channel_count,
            query: loader.load_quantized(query, None)?,
            qk_norm_weights: upload_rows(device, &qk_norm_weights, VISION_HEAD_DIM),
            key_absorption: loader.load_f32(key_absorption, None)?,
            absorbed_keys: upload_rows(device, &absorbed_keys, head_count * absorbed_dim),
            latent: upload_rows(device, &latent.values, latent_channel_count),
            output: loader.load_quantized(absorb_value_projection(&output, value_weights, value_bias)?, None)?,
        })
    }

    /// Adds the sublayer's output to `hidden_states`, which has `point_count` rows.
    pub fn forward_residual(
        &self,
        modulation: &SublayerModulation<D>,
        point_count: usize,
        hidden_states: &mut D::Buffer,
        scratch: &mut Scratch<D>,
    ) {
        let Scratch { projections: [queries, absorbed_queries, _], temporary: attended } = scratch;
        let head_count = self.head_count;

        self.query.forward_into(as_normalized_input(hidden_states, &modulation.norm), queries);
        let norm =
            QkRopeNorm { head_count, projection_count: 1, rope: None, norm_weights: Some(&self.qk_norm_weights) };
        self.device.apply_qk_rope_norm(&norm, queries);
        self.key_absorption.forward_into(as_input(queries), absorbed_queries);

        let absorbed_dim = self.key_absorption.output_size / head_count;
        let view_heads =
            |buffer| HeadView { buffer, column_offset: 0, head_stride: absorbed_dim, head_dim: absorbed_dim };
        let values =
            HeadView { buffer: &self.latent, column_offset: 0, head_stride: 0, head_dim: self.latent_channel_count };
        let attention = BidirectionalAttention {
            head_count,
            queries: view_heads(&*absorbed_queries),
            keys: view_heads(&self.absorbed_keys),
            values,
            // The keys are L2-normalized. RMSNorm would multiply them by sqrt(head_dim), which cancels the softmax
            // scale.
            scale: 1.0,
            sequences: SequenceBatch::new_single(point_count),
        };
        self.device.apply_bidirectional_attention(&attention, attended);

        self.output.forward_add(as_input(attended), modulation.gate.as_ref(), hidden_states);
    }
}

/// Returns `[latent tokens, heads, absorbed_dim]`: each latent token with a 1 appended, divided by the L2 norm of its
/// key in that head.
///
/// The squared norm is a quadratic form of the token, given by the Gram matrix of the head's key projection, so the
/// keys are never materialized.
fn compute_absorbed_keys(augmented_key_weights: &[f32], absorbed_dim: usize, latent: &TokenMatrix) -> Vec<f32> {
    let compute_gram_matrix = |head_weights: &[f32]| -> Vec<f64> {
        let compute_entry = |index: usize| {
            let rows = head_weights.chunks_exact(absorbed_dim);
            rows.map(|row| f64::from(row[index / absorbed_dim]) * f64::from(row[index % absorbed_dim])).sum()
        };
        (0..absorbed_dim * absorbed_dim).map(compute_entry).collect()
    };
    let gram_matrices =
        Vec::from_iter(augmented_key_weights.chunks_exact(VISION_HEAD_DIM * absorbed_dim).map(compute_gram_matrix));

    let row_length = gram_matrices.len() * absorbed_dim;
    let mut keys = vec![0.0; latent.token_count() * row_length];
    keys.par_chunks_mut(row_length).zip(latent.values.par_chunks(latent.channel_count)).for_each(|(heads, token)| {
        let token = Vec::from_iter(token.iter().map(|&value| f64::from(value)).chain([1.0]));
        let dot_with_token = |row: &[f64]| row.iter().zip(&token).map(|(entry, value)| entry * value).sum::<f64>();
        for (key, gram_matrix) in heads.chunks_exact_mut(absorbed_dim).zip(&gram_matrices) {
            let rows = gram_matrix.chunks_exact(absorbed_dim).zip(&token);
            let squared_norm: f64 = rows.map(|(row, value)| dot_with_token(row) * value).sum();
            let scale = squared_norm.max(MIN_SQUARED_NORM).sqrt().recip();
            key.iter_mut().zip(&token).for_each(|(key, value)| *key = (value * scale) as f32);
        }
    });
    keys
}

/// Composes the `output` projection with the value projection. The result's input is each head's attention-weighted
/// mean of the latent tokens.
fn absorb_value_projection(output: &Affine, value_weights: &[f32], value_bias: &[f32]) -> Result<Affine> {
    let hidden_size = output.input_size();
    let latent_channel_count = value_weights.len() / value_bias.len();

    // [hidden_size, heads, latent_channel_count]
    let mut absorbed = vec![0.0; hidden_size * hidden_size / VISION_HEAD_DIM * latent_channel_count];
    for (index, output_weight) in output.dequantize_weights()?.iter().enumerate() {
        let sums = &mut absorbed[index / VISION_HEAD_DIM * latent_channel_count..][..latent_channel_count];
        let value_row = &value_weights[index % hidden_size * latent_channel_count..];
        sums.iter_mut().zip(value_row).for_each(|(sum, value_weight)| *sum += output_weight * value_weight);
    }
    Ok(output.with_parameters(&absorbed, output.forward_vector(value_bias)?))
}
