//! One transformer layer, repacked for the binary kernels.

use lowbit_compute::binary::{BitMatrix, Heads, Kernels};
use lowbit_formats::Result;

use crate::shape::Shape;
use crate::weights::LayerWeights;

pub struct Layer {
    /// The query, key, value, gate and up projections, fused because they all read the hidden state.
    pub fused: BitMatrix,
    pub down: BitMatrix,
    pub heads: Heads,
    pub output: BitMatrix,
    hidden_word_count: usize,
}

/// The activations of a layer that depend on one token only, and not on its context.
#[derive(Default)]
pub struct Projections {
    /// `[tokens, query | key | value | gate | up]`
    pub fused: Vec<u64>,
    /// The XNOR of the gate and up projections: `[tokens, intermediate words]`.
    gated: Vec<u64>,
    /// `[tokens, hidden words]`
    pub mlp_output: Vec<u64>,
}

impl Layer {
    pub fn load(kernels: &Kernels, shape: &Shape, weights: &LayerWeights) -> Result<Self> {
        let LayerWeights { slopes, query, key, value, output, gate, up, down } = weights;
        let fused_rows = [query, key, value, gate, up].map(|matrix| matrix.to_kernel_rows());
        Ok(Self {
            fused: kernels.load_matrix(&fused_rows.each_ref().map(Vec::as_slice))?,
            down: kernels.load_matrix(&[&down.to_kernel_rows()])?,
            heads: Heads::new(shape.hidden_size / shape.head_count, slopes),
            output: kernels.load_matrix(&[&output.to_kernel_rows()])?,
            hidden_word_count: shape.hidden_word_count(),
        })
    }

    /// Computes the QKV projections and the whole MLP for each row of `hidden_states`.
    pub fn compute_projections(&self, kernels: &Kernels, hidden_states: &[u64], projections: &mut Projections) {
        let Projections { fused, gated, mlp_output } = projections;
        kernels.compute_signs(&self.fused, hidden_states, fused);

        gated.clear();
        for row in fused.chunks(self.fused.output_word_count()) {
            let gate_and_up = &row[3 * self.hidden_word_count..];
            let (gate, up) = gate_and_up.split_at(gate_and_up.len() / 2);
            gated.extend(gate.iter().zip(up).map(|(gate, up)| !(gate ^ up)));
        }
        kernels.compute_signs(&self.down, gated, mlp_output);
    }
}
