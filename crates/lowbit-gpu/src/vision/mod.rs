//! The implementation of [`VisionOps`].

mod group_norm;
mod mlp;
mod qk_rope_norm;
mod resample;

use lowbit_compute::{Activation, Extent, FeatureMapView, LayerInput, LayerNorm, MlpLayer, QkRopeNorm, VisionOps};

use crate::Gpu;
use crate::buffer::Buffer;
use crate::copy::copy_words;
use crate::elementwise::ElementwiseOp;

impl VisionOps for Gpu {
    fn apply_fused_mlp(&self, input: LayerInput<Self>, layers: &[MlpLayer<Self>], output: &mut Buffer) {
        self.enqueue_operation(|workspace| mlp::apply_fused_mlp(self, workspace, &input, layers, output));
    }

    fn apply_qk_rope_norm(&self, layer: &QkRopeNorm<Self>, buffer: &mut Buffer) {
        self.enqueue_operation(|_| qk_rope_norm::apply_rope_and_norm(self, layer, buffer));
    }

    fn apply_group_norm(
        &self,
        norm: &LayerNorm<Self>,
        group_count: usize,
        activation: Option<Activation>,
        input: &Buffer,
        output: &mut Buffer,
    ) {
        self.enqueue_operation(|workspace| {
            let scratch = &mut workspace.temporaries.input;
            group_norm::apply_group_norm(self, scratch, norm, group_count, activation, input, output)
        });
    }

    fn resize_bilinear(&self, feature_maps: &[FeatureMapView<Self>], extent: Extent, output: &mut Buffer) {
        self.enqueue_operation(|_| resample::resize_bilinear(self, feature_maps, extent, output));
    }

    fn concat_rows(&self, inputs: &[&Buffer], output: &mut Buffer) {
        self.enqueue_operation(|_| {
            output.set_shape(self, inputs.iter().map(|input| input.row_count).sum(), inputs[0].column_count)?;
            let mut offset = 0;
            for input in inputs {
                assert_eq!(input.column_count, output.column_count);
                let word_count = input.row_count * input.row_stride();
                copy_words(self, input.get_memory(self), 0..word_count, output.get_memory(self), offset)?;
                offset += word_count;
            }
            Ok(())
        });
    }

    fn scale_rows(&self, scales: &Buffer, buffer: &mut Buffer) {
        let operation = ElementwiseOp { multiplier: Some(scales.as_view(self)), ..ElementwiseOp::default() };
        self.enqueue_operation(|_| operation.apply_to_rows(self, buffer.as_view(self), buffer.as_view(self)));
    }
}
