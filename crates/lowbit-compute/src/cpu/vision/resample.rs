//! Bilinear sampling and resizing of feature maps.

use crate::cpu::buffer::Buffer;
use crate::cpu::simd::{Simd, kernel};
use crate::cpu::{Cpu, Workspace};
use crate::{Extent, FeatureMapView};

impl<'a> FeatureMapView<'a, Cpu> {
    /// Returns the channels of the pixel at `(y, x)`, or `None` if it is out of bounds.
    #[inline(always)]
    pub(super) fn get_pixel(&self, y: isize, x: isize) -> Option<&'a [f32]> {
        let y = y.cast_unsigned();
        let x = x.cast_unsigned();
        (y < self.extent.height && x < self.extent.width).then(|| self.buffer.row(y * self.extent.width + x))
    }

    /// Sets `output` to `scale` times the bilinear interpolation at `(y, x)`. Out-of-bounds pixels are zero.
    pub(super) fn sample_bilinear<S: Simd>(&self, simd: S, y: f32, x: f32, scale: f32, output: &mut [f32]) {
        kernel!(simd, {
            let top = y.floor();
            let left = x.floor();
            output.fill(0.0);
            for (row, row_weight) in [(top, 1.0 - (y - top)), (top + 1.0, y - top)] {
                for (column, column_weight) in [(left, 1.0 - (x - left)), (left + 1.0, x - left)] {
                    let weight = scale * row_weight * column_weight;
                    let Some(values) = self.get_pixel(row as isize, column as isize) else { continue };
                    for (output, value) in output.iter_mut().zip(values) {
                        *output += weight * value;
                    }
                }
            }
        });
    }
}

/// See [`crate::VisionOps::resize_bilinear`].
pub fn resize_bilinear<S: Simd>(
    simd: S,
    workspace: &mut Workspace,
    feature_maps: &[FeatureMapView<Cpu>],
    output_extent: Extent,
    output: &mut Buffer,
) {
    assert!(feature_maps.iter().all(|map| map.buffer.row_count() == map.extent.pixel_count()));
    output.reshape(output_extent.pixel_count(), feature_maps.iter().map(|map| map.buffer.column_count()).sum());

    workspace.for_each_row(output, |pixel, mut remaining_channels| {
        for feature_map in feature_maps {
            let &FeatureMapView { buffer, extent } = feature_map;
            let (channels, remainder) = remaining_channels.split_at_mut(buffer.column_count());
            remaining_channels = remainder;
            if extent == output_extent {
                channels.copy_from_slice(buffer.row(pixel));
            } else {
                let y = map_coordinate(pixel / output_extent.width, extent.height, output_extent.height);
                let x = map_coordinate(pixel % output_extent.width, extent.width, output_extent.width);
                feature_map.sample_bilinear(simd, y, x, 1.0, channels);
            }
        }
    });
}

/// Maps an output coordinate to an input coordinate, as PyTorch does with `align_corners=True`.
fn map_coordinate(coordinate: usize, input_len: usize, output_len: usize) -> f32 {
    (coordinate * (input_len - 1)) as f32 / (output_len - 1).max(1) as f32
}
