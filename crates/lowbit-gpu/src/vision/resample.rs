//! Kernels that resample feature maps: im2col for standard and deformable convolutions, and bilinear resizing.

use cubecl::prelude::*;
use lowbit_compute::{ConvWindow, Extent, FeatureMapView};
use lowbit_formats::Result;

use crate::Gpu;
use crate::buffer::{Buffer, get_optional_view};
use crate::launch::kernel_params;
use crate::math::sigmoid;
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

kernel_params! {
    pub struct FeatureMap / FeatureMapArgs {
        /// `[height * width, channels]`
        pixels: MatrixView / MatrixViewArgs,
        height: usize,
        width: usize,
    }
}

impl<'a> FeatureMapArgs<'a> {
    pub fn new(gpu: &'a Gpu, buffer: &'a Buffer, extent: Extent) -> Self {
        assert_eq!(buffer.row_count, extent.pixel_count());
        Self { pixels: buffer.as_view(gpu), height: extent.height, width: extent.width }
    }
}

#[cube]
impl FeatureMap {
    /// `y` and `x` must be integers. Returns zero outside the feature map.
    fn load_pixel(&self, y: f32, x: f32, channel: usize) -> f32 {
        let mut value = 0f32;
        if y >= 0.0f32 && x >= 0.0f32 && y < f32::cast_from(self.height) && x < f32::cast_from(self.width) {
            value = self.pixels.get(usize::cast_from(y) * self.width + usize::cast_from(x), channel);
        }
        value
    }

    fn sample_bilinear(&self, y: f32, x: f32, channel: usize) -> f32 {
        let top = y.floor();
        let left = x.floor();
        let y_fraction = y - top;
        let x_fraction = x - left;

        let mut value = 0f32;
        #[unroll]
        for corner in 0..4usize {
            let is_bottom = comptime!(corner / 2 == 1);
            let is_right = comptime!(corner % 2 == 1);
            let corner_y = if is_bottom { top + 1.0f32 } else { top };
            let y_weight = if is_bottom { y_fraction } else { 1.0f32 - y_fraction };
            let corner_x = if is_right { left + 1.0f32 } else { left };
            let x_weight = if is_right { x_fraction } else { 1.0f32 - x_fraction };
            value = fma(y_weight * x_weight, self.load_pixel(corner_y, corner_x, channel), value);
        }
        value
    }
}

kernel_params! {
    struct Im2colParams / Im2colArgs {
        input: FeatureMap / FeatureMapArgs,
        kernel_size: usize,
        stride: usize,
        /// The zero padding before each axis.
        padding: f32,
        /// For each output pixel: the y and x offset of each tap, and then each tap's modulation logit.
        deformation: MatrixView / MatrixViewArgs,
        /// The width of the convolution's output, in pixels.
        output_width: usize,
        first_pixel: usize,
        output: MatrixView / MatrixViewArgs,
    }
}

/// Fills `output` with the im2col rows of consecutive output pixels, starting at `first_pixel`.
pub fn gather_patches(
    gpu: &Gpu,
    input: FeatureMapArgs,
    window: ConvWindow,
    deformation: Option<&Buffer>,
    first_pixel: usize,
    output: MatrixViewArgs,
) -> Result<()> {
    let output_extent = window.compute_output_extent(Extent { height: input.height, width: input.width });
    if let Some(deformation) = deformation {
        assert_eq!(deformation.row_count, output_extent.pixel_count());
        assert_eq!(deformation.column_count, 3 * window.kernel_size.pow(2));
    }

    let args = Im2colArgs {
        input,
        kernel_size: window.kernel_size,
        stride: window.stride,
        padding: window.padding_before as f32,
        deformation: get_optional_view(gpu, deformation),
        output_width: output_extent.width,
        first_pixel,
        output,
    };
    gpu.launch_kernel(im2col_kernel::expand, deformation.is_some(), output.get_elementwise_config(), args)
}

#[cube]
fn im2col_kernel(mut params: Im2colParams, #[comptime] is_deformable: bool) {
    let (row, column) = params.output.get_thread_coordinates();
    let pixel = params.first_pixel + row;
    let tap = column / params.input.pixels.column_count;
    let channel = column % params.input.pixels.column_count;
    let y = f32::cast_from(pixel / params.output_width * params.stride + tap / params.kernel_size) - params.padding;
    let x = f32::cast_from(pixel % params.output_width * params.stride + tap % params.kernel_size) - params.padding;
    wait_for_grid_dependency();

    if row < params.output.row_count {
        let value = if is_deformable {
            let modulation_column = 2 * params.kernel_size * params.kernel_size + tap;
            let modulation = 2.0f32 * sigmoid(params.deformation.get(pixel, modulation_column));
            let sample_y = y + params.deformation.get(pixel, 2 * tap);
            let sample_x = x + params.deformation.get(pixel, 2 * tap + 1);
            modulation * params.input.sample_bilinear(sample_y, sample_x, channel)
        } else {
            params.input.load_pixel(y, x, channel)
        };
        params.output.set(row, column, value);
    }
}

kernel_params! {
    struct ResizeParams / ResizeArgs {
        input: FeatureMap / FeatureMapArgs,
        output_height: usize,
        output_width: usize,
        output: MatrixView / MatrixViewArgs,
    }
}

/// Resizes each of `feature_maps` to `output_extent` with aligned corners, and concatenates their channels.
pub fn resize_bilinear(
    gpu: &Gpu,
    feature_maps: &[FeatureMapView<Gpu>],
    output_extent: Extent,
    output: &mut Buffer,
) -> Result<()> {
    let channel_count = feature_maps.iter().map(|map| map.buffer.column_count).sum();
    output.set_shape(gpu, output_extent.pixel_count(), channel_count)?;

    let mut first_channel = 0;
    for &FeatureMapView { buffer, extent } in feature_maps {
        let args = ResizeArgs {
            input: FeatureMapArgs::new(gpu, buffer, extent),
            output_height: output_extent.height,
            output_width: output_extent.width,
            output: output.as_view(gpu).slice_columns(first_channel..first_channel + buffer.column_count),
        };
        gpu.launch_kernel(resize_bilinear_kernel::expand, (), args.output.get_elementwise_config(), args)?;
        first_channel += buffer.column_count;
    }
    Ok(())
}

/// Maps `output_index` to an input coordinate. The integer part uses integer division, because float division on a GPU
/// is not exact.
#[cube]
fn compute_input_coordinate(output_index: usize, input_size: usize, output_size: usize) -> f32 {
    let numerator = output_index * (input_size - 1);
    let denominator = max(output_size - 1, 1usize);
    f32::cast_from(numerator / denominator) + f32::cast_from(numerator % denominator) / f32::cast_from(denominator)
}

#[cube]
fn resize_bilinear_kernel(mut params: ResizeParams, #[comptime] _variant: ()) {
    let (pixel, channel) = params.output.get_thread_coordinates();
    wait_for_grid_dependency();

    if pixel < params.output.row_count {
        let y = compute_input_coordinate(pixel / params.output_width, params.input.height, params.output_height);
        let x = compute_input_coordinate(pixel % params.output_width, params.input.width, params.output_width);
        params.output.set(pixel, channel, params.input.sample_bilinear(y, x, channel));
    }
}
