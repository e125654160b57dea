//! Reads query, key and value heads from the input of a GQA layer, and applies their norms.

use crate::cpu::buffer::{Buffer, copy_padded};
use crate::cpu::norm::apply_rms_norm;
use crate::cpu::simd::{F32x16, Simd, kernel, math};
use crate::cpu::{Cpu, Workspace};
use crate::{Attention, HeadColumns, QkNormScope, RmsNorm};

/// The heads of one kind in the input, with their norm.
pub struct HeadReader<'a> {
    qkv: &'a Buffer,
    columns: HeadColumns,
    norm: HeadNorm<'a>,
}

enum HeadNorm<'a> {
    Identity,
    Head(&'a RmsNorm<Cpu>),
    AllHeads {
        /// Shape `[heads, head_dim]`.
        weights: &'a [f32],
        /// For each input row, the reciprocal of the root mean square of all its heads.
        inverse_rms: Vec<f32>,
    },
}

impl<'a> HeadReader<'a> {
    /// Creates a reader that applies `norm` to each head separately.
    pub fn new(qkv: &'a Buffer, columns: HeadColumns, norm: Option<&'a RmsNorm<Cpu>>) -> Self {
        assert!(norm.is_none_or(|norm| norm.weight.column_count() == columns.width));
        Self { qkv, columns, norm: norm.map_or(HeadNorm::Identity, HeadNorm::Head) }
    }

    /// Creates a reader of queries or keys, whose `norm` has the scope that `layer` gives.
    pub fn with_qk_norm<S: Simd>(
        simd: S,
        workspace: &mut Workspace,
        layer: &Attention<Cpu>,
        qkv: &'a Buffer,
        columns: HeadColumns,
        norm: Option<&'a RmsNorm<Cpu>>,
    ) -> Self {
        let (Some(norm), QkNormScope::AllHeads) = (norm, layer.qk_norm_scope) else {
            return Self::new(qkv, columns, norm);
        };
        let weights = norm.weight.row(0);
        let head_count = weights.len() / columns.width;

        let mut rows = Vec::from_iter((0..qkv.row_count()).map(|row| (qkv.row(row), 0.0)));
        workspace.pool.for_each(&mut workspace.scratch, &mut rows, |_, (values, inverse_rms)| {
            let heads = (0..head_count).map(|head_index| &values[columns.get_range(head_index)]);
            let sum: f32 = heads.map(|head| kernel!(simd, math::compute_mean_square(simd, head))).sum();
            *inverse_rms = (sum / head_count as f32 + norm.epsilon).sqrt().recip();
        });
        let inverse_rms = rows.into_iter().map(|(_, inverse_rms)| inverse_rms).collect();
        Self { qkv, columns, norm: HeadNorm::AllHeads { weights, inverse_rms } }
    }

    /// Sets `output` to the normalized head `head_index` of `row`, padded with zeros. Returns it without the padding.
    pub fn read_head<'b, S: Simd>(
        &self,
        simd: S,
        row: usize,
        head_index: usize,
        output: &'b mut [F32x16],
    ) -> &'b mut [f32] {
        let input = &self.qkv.row(row)[self.columns.get_range(head_index)];
        let head = copy_padded(input, output);
        match &self.norm {
            HeadNorm::Identity => {}
            HeadNorm::Head(norm) => apply_rms_norm(simd, norm, input, head),
            HeadNorm::AllHeads { weights, inverse_rms } => {
                let weights = &weights[head_index * input.len()..][..input.len()];
                let inverse_rms = inverse_rms[row];
                head.iter_mut().zip(weights).for_each(|(value, weight)| *value *= inverse_rms * weight);
            }
        }
        head
    }
}
