//! Lanczos resampling in fixed point. The result is byte-identical to Pillow's, which the models were trained with.

use std::f64::consts::PI;
use std::ops::Range;

use image::{Rgba, RgbaImage};
use rayon::prelude::*;

/// The radius of the Lanczos kernel, in pixels.
const KERNEL_RADIUS: f64 = 3.0;
const FRACTION_BITS: u32 = 22;

/// A rectangle of pixels, which may extend beyond the image.
pub struct CropBox {
    pub columns: Range<i64>,
    pub rows: Range<i64>,
}

/// One input pixel of a filter, and its fixed-point weight.
struct Tap {
    index: i64,
    weight: i32,
}

/// Multiplies the color channels of `pixel` by its alpha, with Pillow's rounding.
pub fn premultiply_alpha(pixel: &mut Rgba<u8>) {
    let Rgba([channels @ .., alpha]) = pixel;
    for channel in channels {
        let product = u32::from(*channel) * u32::from(*alpha) + 128;
        *channel = ((product + (product >> 8)) >> 8) as u8;
    }
}

/// Resizes the region `crop` of `image` to `width` by `height`. Pixels outside the image are treated as transparent,
/// without allocating a padded copy.
pub fn crop_and_resize(mut image: RgbaImage, crop: &CropBox, width: usize, height: usize) -> RgbaImage {
    let is_resized =
        crop.columns.end - crop.columns.start != width as i64 || crop.rows.end - crop.rows.start != height as i64;
    if is_resized {
        image.pixels_mut().for_each(premultiply_alpha);
    }

    let transposed = filter_and_transpose(image.as_chunks().0, image.width() as usize, &crop.columns, width);
    let resized = filter_and_transpose(&transposed, image.height() as usize, &crop.rows, height);

    RgbaImage::from_fn(width as u32, height as u32, |x, y| match resized[y as usize * width + x as usize] {
        [red, green, blue, alpha @ 1..=254] if is_resized => {
            let unpremultiply = |channel: u8| (255 * u32::from(channel) / u32::from(alpha)).min(255) as u8;
            Rgba([unpremultiply(red), unpremultiply(green), unpremultiply(blue), alpha])
        }
        pixel => Rgba(pixel),
    })
}

/// Resamples the range `crop` of each line, from `[lines, line_length]` to `[output_length, lines]`.
fn filter_and_transpose(
    pixels: &[[u8; 4]],
    line_length: usize,
    crop: &Range<i64>,
    output_length: usize,
) -> Vec<[u8; 4]> {
    let line_count = pixels.len() / line_length;
    let mut output = vec![[0; 4]; line_count * output_length];
    output.par_chunks_mut(line_count).enumerate().for_each(|(output_index, output_line)| {
        let mut taps = compute_taps(output_index, crop, output_length);
        taps.retain(|tap| (0..line_length as i64).contains(&tap.index));

        for (output_pixel, line) in output_line.iter_mut().zip(pixels.chunks_exact(line_length)) {
            let mut sums = [1 << (FRACTION_BITS - 1); 4];
            for &Tap { index, weight } in &taps {
                sums.iter_mut()
                    .zip(line[index as usize])
                    .for_each(|(sum, channel)| *sum += weight * i32::from(channel));
            }
            *output_pixel = sums.map(|sum| (sum >> FRACTION_BITS).clamp(0, 255) as u8);
        }
    });
    output
}

/// Computes the normalized filter taps of output pixel `output_index`, when `crop` is resized to `output_length`.
fn compute_taps(output_index: usize, crop: &Range<i64>, output_length: usize) -> Vec<Tap> {
    let input_length = (crop.end - crop.start) as f64;
    let scale = input_length / output_length as f64;
    let center = (output_index as f64 + 0.5) * scale;
    // Downsampling widens the kernel, for antialiasing.
    let filter_scale = scale.max(1.0);
    let support = KERNEL_RADIUS * filter_scale;

    let offsets = (center - support + 0.5).max(0.0) as i64..(center + support + 0.5).min(input_length) as i64;
    let weights =
        Vec::from_iter(offsets.clone().map(|offset| evaluate_lanczos((offset as f64 + 0.5 - center) / filter_scale)));
    let weight_sum: f64 = weights.iter().sum();

    let taps = offsets.zip(weights).map(|(offset, weight)| Tap {
        index: crop.start + offset,
        weight: (weight / weight_sum * f64::from(1 << FRACTION_BITS)).round() as i32,
    });
    taps.collect()
}

fn evaluate_lanczos(distance: f64) -> f64 {
    let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
    if distance.abs() < KERNEL_RADIUS { sinc(distance) * sinc(distance / KERNEL_RADIUS) } else { 0.0 }
}
