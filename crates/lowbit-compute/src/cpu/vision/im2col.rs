//! Produces the input rows of a linear layer one at a time, so that a convolution's im2col matrix is never
//! materialized.

use crate::cpu::Cpu;
use crate::cpu::norm::apply_layer_norm;
use crate::cpu::simd::Simd;
use crate::{FeatureMapView, LayerInput};

impl LayerInput<'_, Cpu> {
    /// Checks the operands' shapes, and returns the input's `(row_count, column_count)`.
    pub(super) fn compute_shape(&self) -> (usize, usize) {
        match *self {
            Self::Rows { buffer, norm } => {
                assert!(norm.is_none_or(|norm| norm.affine.column_count() == buffer.column_count()));
                buffer.shape()
            }
            Self::Patches { feature_map, extent, window, deformation } => {
                let pixel_count = window.compute_output_extent(extent).pixel_count();
                let tap_count = window.kernel_size.pow(2);
                assert_eq!(feature_map.row_count(), extent.pixel_count());
                assert!(deformation.is_none_or(|deformation| deformation.shape() == (pixel_count, 3 * tap_count)));
                (pixel_count, tap_count * feature_map.column_count())
            }
        }
    }

    /// Writes input row `row` to `output`.
    pub(super) fn gather_row<S: Simd>(&self, simd: S, row: usize, output: &mut [f32]) {
        match *self {
            Self::Rows { buffer, norm } => {
                output.copy_from_slice(buffer.row(row));
                if let Some(norm) = norm {
                    apply_layer_norm(simd, norm, output);
                }
            }
            Self::Patches { feature_map, extent, window, deformation } => {
                let source = FeatureMapView::<Cpu> { buffer: feature_map, extent };
                let output_width = window.compute_output_extent(extent).width;
                let kernel_size = window.kernel_size;
                let top = (row / output_width * window.stride) as isize - window.padding_before as isize;
                let left = (row % output_width * window.stride) as isize - window.padding_before as isize;

                for (tap, output) in output.chunks_exact_mut(feature_map.column_count()).enumerate() {
                    let y = top + (tap / kernel_size) as isize;
                    let x = left + (tap % kernel_size) as isize;
                    if let Some(deformation) = deformation {
                        let (offsets, mask_logits) = deformation.row(row).split_at(2 * kernel_size * kernel_size);
                        let modulation = 2.0 / (1.0 + (-mask_logits[tap]).exp());
                        let y = y as f32 + offsets[2 * tap];
                        let x = x as f32 + offsets[2 * tap + 1];
                        source.sample_bilinear(simd, y, x, modulation, output);
                    } else if let Some(values) = source.get_pixel(y, x) {
                        output.copy_from_slice(values);
                    } else {
                        output.fill(0.0);
                    }
                }
            }
        }
    }
}
