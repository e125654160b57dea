//! The CPU implementation of [`VisionOps`].

mod group_norm;
mod im2col;
pub mod mlp;
mod qk_rope_norm;
mod resample;

use super::Cpu;
use super::buffer::Buffer;
use super::isa::{with_base_isa, with_isa};
use super::linear::panel::Panel;
use super::linear::prepacked::F32Panel;
use crate::{Activation, Extent, FeatureMapView, LayerInput, LayerNorm, MlpLayer, QkRopeNorm, VisionOps};
use mlp::FusedMlp;

impl VisionOps for Cpu {
    fn apply_fused_mlp(&self, input: LayerInput<Self>, layers: &[MlpLayer<Self>], output: &mut Buffer) {
        let mut projections = layers.iter().flat_map(|layer| layer.matrix.projections());
        let uses_f32 = self.precise || projections.any(|projection| projection.info.format.is_float());
        let mlp = FusedMlp { isa: self.isa, input, layers };
        let workspace = &mut self.lock_workspace();
        with_isa!(self.isa, |simd| match uses_f32 {
            true => mlp.compute_into::<_, F32Panel>(simd, workspace, output),
            false => mlp.compute_into::<_, Panel>(simd, workspace, output),
        });
    }

    fn apply_qk_rope_norm(&self, operation: &QkRopeNorm<Self>, buffer: &mut Buffer) {
        let workspace = &mut self.lock_workspace();
        with_base_isa!(self.isa, |simd| qk_rope_norm::apply_qk_rope_norm(simd, workspace, operation, buffer));
    }

    fn apply_group_norm(
        &self,
        norm: &LayerNorm<Self>,
        group_count: usize,
        activation: Option<Activation>,
        input: &Buffer,
        output: &mut Buffer,
    ) {
        let workspace = &mut self.lock_workspace();
        with_base_isa!(self.isa, |simd| {
            group_norm::apply_group_norm(simd, workspace, norm, group_count, activation, input, output)
        });
    }

    fn resize_bilinear(&self, feature_maps: &[FeatureMapView<Self>], extent: Extent, output: &mut Buffer) {
        let workspace = &mut self.lock_workspace();
        with_base_isa!(self.isa, |simd| resample::resize_bilinear(simd, workspace, feature_maps, extent, output));
    }

    fn concat_rows(&self, inputs: &[&Buffer], output: &mut Buffer) {
        let rows = Vec::from_iter(inputs.iter().flat_map(|input| (0..input.row_count()).map(|row| input.row(row))));
        output.reshape(rows.len(), inputs[0].column_count());
        self.lock_workspace().for_each_row(output, |row, values| values.copy_from_slice(rows[row]));
    }

    fn scale_rows(&self, scales: &Buffer, buffer: &mut Buffer) {
        assert_eq!(scales.shape(), (buffer.row_count(), 1));
        self.lock_workspace().for_each_row(buffer, |row, values| {
            let scale = scales.row(row)[0];
            values.iter_mut().for_each(|value| *value *= scale);
        });
    }
}
