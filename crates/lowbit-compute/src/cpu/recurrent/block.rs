//! Gathers the inputs of a scan for one block of tokens and one partition of a head.

use std::ops::Range;

use crate::cpu::Cpu;
use crate::cpu::buffer::{copy_padded, grow_scratch};
use crate::cpu::simd::{F32x16, LANES, Simd, kernel, math};
use crate::{L2_NORM_EPSILON, Scan, ScanInputs, ScanRule, ScanShape};

/// A decay below `exp(MIN_LOG_DECAY)` is 0. That is far below the rounding error, and subnormal numbers are slow.
const MIN_LOG_DECAY: f32 = -40.0;
/// Above this, `softplus(x)` rounds to `x`.
const SOFTPLUS_LINEAR_THRESHOLD: f32 = 20.0;

/// The inputs of a block, contiguous and padded to whole vectors.
#[derive(Default)]
pub(in crate::cpu) struct Block {
    /// `[tokens, key vectors]`
    pub(super) queries: Vec<F32x16>,
    /// `[tokens, key vectors]`
    pub(super) keys: Vec<F32x16>,
    /// `[tokens, tile_count]`. The scan replaces each value by its output.
    pub(super) values: Vec<F32x16>,
    /// One element for each token.
    pub(super) gates: Vec<Gates>,
    /// Number of state tiles in the partition.
    pub(super) tile_count: usize,
    /// The head's weight on the skip connection. It is `None` for the delta rule.
    pub(super) skip_weight: Option<f32>,
}

/// The scalars of one token and head.
#[derive(Clone, Copy)]
pub(super) struct Gates {
    /// Multiplies the state.
    pub decay: f32,
    /// Multiplies the update: `sigmoid(beta)` or `dt`.
    pub update_scale: f32,
}

/// The operands of a scan over a whole batch.
#[derive(Clone, Copy)]
pub(super) struct ScanOperands<'a> {
    pub layer: &'a Scan<'a, Cpu>,
    pub inputs: &'a ScanInputs<'a, Cpu>,
    pub shape: ScanShape,
}

impl ScanOperands<'_> {
    /// Fills `block` with the inputs of the batch rows `rows` for the output `channels`, which are in one head.
    pub fn gather_block<S: Simd>(self, simd: S, channels: Range<usize>, rows: Range<usize>, block: &mut Block) {
        let Self { layer, inputs, shape } = self;
        let head = channels.start / shape.value_head_dim;
        let key_offset = layer.head_order.get_key_head(&shape, head) * shape.key_head_dim;
        let key_vector_count = shape.key_head_dim.div_ceil(LANES);
        let tile_count = channels.len().div_ceil(LANES);

        block.tile_count = tile_count;
        block.skip_weight = match layer.rule {
            ScanRule::GatedDelta { .. } => None,
            ScanRule::Mamba2 { skip_weights, .. } => Some(skip_weights.row(0)[head]),
        };
        block.gates.clear();
        block.gates.extend(rows.clone().map(|row| self.compute_gates(row, head)));
        let values = grow_scratch(&mut block.values, rows.len() * tile_count).chunks_exact_mut(tile_count);
        for (row, vectors) in rows.clone().zip(values) {
            copy_padded(&inputs.qkv.row(row)[inputs.value_column..][channels.clone()], vectors);
        }

        let query_norm = (shape.key_head_dim as f32).sqrt().recip();
        let operands =
            [(&mut block.queries, inputs.query_column, query_norm), (&mut block.keys, inputs.key_column, 1.0)];
        for (storage, first_column, norm) in operands {
            let heads = grow_scratch(storage, rows.len() * key_vector_count).chunks_exact_mut(key_vector_count);
            for (row, vectors) in rows.clone().zip(heads) {
                let copy =
                    copy_padded(&inputs.qkv.row(row)[first_column + key_offset..][..shape.key_head_dim], vectors);
                if matches!(layer.rule, ScanRule::GatedDelta { .. }) {
                    kernel!(simd, scale_to_l2_norm(simd, copy, norm));
                }
            }
        }
    }

    fn compute_gates(self, row: usize, head: usize) -> Gates {
        let Self { layer, inputs, .. } = self;
        let gates = inputs.gates.row(row);
        let mut time_step = compute_softplus(gates[inputs.time_step_column + head] + layer.time_step_bias.row(0)[head]);
        let update_scale = match layer.rule {
            ScanRule::GatedDelta { beta_column } => (1.0 + (-gates[beta_column + head]).exp()).recip(),
            ScanRule::Mamba2 { time_step_limit: [min, max], .. } => {
                time_step = time_step.clamp(min, max);
                time_step
            }
        };
        let log_decay = layer.decay_rates.row(0)[head] * time_step;
        Gates { decay: if log_decay < MIN_LOG_DECAY { 0.0 } else { log_decay.exp() }, update_scale }
    }
}

/// Scales `values` so that their L2 norm is `norm`.
#[inline(always)]
fn scale_to_l2_norm<S: Simd>(simd: S, values: &mut [f32], norm: f32) {
    let square_sum = math::compute_mean_square(simd, values) * values.len() as f32;
    let scale = norm / (square_sum + L2_NORM_EPSILON).sqrt();
    for value in values {
        *value *= scale;
    }
}

fn compute_softplus(x: f32) -> f32 {
    if x > SOFTPLUS_LINEAR_THRESHOLD { x } else { x.exp().ln_1p() }
}
