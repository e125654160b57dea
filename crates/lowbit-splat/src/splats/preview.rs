//! Renders four orthographic views of an object.

use std::io::{self, BufWriter, Write};
use std::path::Path;

use glam::{Mat2, Mat3, Quat, Vec2, Vec3};
use image::{Rgb, RgbImage};
use lowbit_formats::Result;
use lowbit_storage::{FileKind, OutputPolicy};
use rayon::prelude::*;

use super::scene::{Gaussian, Splats};

/// The side of one view, in pixels.
const VIEW_SIZE: usize = 512;
const VIEWS_PER_ROW: usize = 2;
/// The distance from the center of a view to its edge, in world units.
const VIEW_HALF_EXTENT: f32 = 0.65;
/// The direction from the origin to each camera, starting at the front.
const CAMERA_DIRECTIONS: [Vec3; 4] = [Vec3::X, Vec3::Y, Vec3::NEG_X, Vec3::NEG_Y];
/// A low-pass filter, in square pixels. It is added to each projected variance, so that every Gaussian covers a pixel.
const DILATION_VARIANCE: f32 = 0.3;
/// An opacity or a transmittance below this value is negligible.
const MIN_ALPHA: f32 = 1.0 / 255.0;
/// A gray level that contrasts with both white and black objects.
const BACKGROUND_LEVEL: f32 = 0.8;

/// The keyword and the text of the PNG `tEXt` chunk that identifies a preview.
const MARKER_KEYWORD: &str = "Software";
const MARKER_TEXT: &str = "lowbit splat preview";

/// The PNG files of [`Splats::write_preview`]. No other image matches.
pub const PREVIEW_FILE_KIND: FileKind =
    FileKind { description: "a preview that lowbit wrote", matches_prefix: has_preview_marker };

/// The state of one pixel during front-to-back alpha compositing.
#[derive(Clone, Copy)]
struct PixelAccumulator {
    color: Vec3,
    transmittance: f32,
}

impl Splats {
    /// Writes the [preview](Self::write_preview) to `path` atomically. An existing file is replaced only if it is a
    /// preview.
    pub fn save_preview(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_preview_with_policy(path.as_ref(), &OutputPolicy::default())
    }

    /// Like [`Self::save_preview`], but `policy` decides which existing file may be replaced.
    pub fn save_preview_with_policy(&self, path: &Path, policy: &OutputPolicy) -> Result<()> {
        policy.plan_file(path, PREVIEW_FILE_KIND)?.write(|file| self.write_preview(file))
    }

    /// Writes a PNG file of 1024 by 1024 pixels to `writer`. It shows the views from +x, +y, -x and -y in row-major
    /// order, with +z up.
    pub fn write_preview(&self, writer: impl Write) -> io::Result<()> {
        let image = self.render_preview();
        let mut encoder = png::Encoder::new(BufWriter::new(writer), image.width(), image.height());
        encoder.set_color(png::ColorType::Rgb);
        encoder.add_text_chunk(MARKER_KEYWORD.into(), MARKER_TEXT.into())?;

        let mut png_writer = encoder.write_header()?;
        png_writer.write_image_data(&image)?;
        Ok(png_writer.finish()?)
    }

    pub(crate) fn render_preview(&self) -> RgbImage {
        let views: Vec<_> =
            CAMERA_DIRECTIONS.par_iter().map(|&direction| render_view(&self.gaussians, direction)).collect();

        let image_size = (VIEWS_PER_ROW * VIEW_SIZE) as u32;
        RgbImage::from_fn(image_size, image_size, |x, y| {
            let x = x as usize;
            let y = y as usize;
            let view = &views[y / VIEW_SIZE * VIEWS_PER_ROW + x / VIEW_SIZE];
            let PixelAccumulator { color, transmittance } = view[y % VIEW_SIZE * VIEW_SIZE + x % VIEW_SIZE];
            Rgb((color + transmittance * BACKGROUND_LEVEL).to_array().map(|channel| (255.0 * channel).round() as u8))
        })
    }
}

fn has_preview_marker(prefix: &[u8]) -> bool {
    png::Decoder::new(io::Cursor::new(prefix)).read_info().is_ok_and(|reader| {
        let chunks = &reader.info().uncompressed_latin1_text;
        chunks.iter().any(|chunk| chunk.keyword == MARKER_KEYWORD && chunk.text == MARKER_TEXT)
    })
}

/// Composites `gaussians` from front to back, as seen from `camera_direction`. Returns `[VIEW_SIZE, VIEW_SIZE]`.
fn render_view(gaussians: &[Gaussian], camera_direction: Vec3) -> Vec<PixelAccumulator> {
    let compute_depth = |gaussian: &Gaussian| -camera_direction.dot(gaussian.position.into());
    let mut sorted = gaussians.to_vec();
    sorted.sort_by(|left, right| compute_depth(left).total_cmp(&compute_depth(right)));

    // Maps world coordinates to pixels to the right of and below the view's center.
    let pixels_per_unit = VIEW_SIZE as f32 / 2.0 / VIEW_HALF_EXTENT;
    let projection =
        Mat3::from_cols(Vec3::Z.cross(camera_direction), Vec3::NEG_Z, Vec3::ZERO).transpose() * pixels_per_unit;

    let mut pixels = vec![PixelAccumulator { color: Vec3::ZERO, transmittance: 1.0 }; VIEW_SIZE * VIEW_SIZE];
    for gaussian in sorted.iter().filter(|gaussian| gaussian.opacity > MIN_ALPHA) {
        rasterize_gaussian(gaussian, projection, &mut pixels);
    }
    pixels
}

fn rasterize_gaussian(gaussian: &Gaussian, projection: Mat3, pixels: &mut [PixelAccumulator]) {
    let rotation = Mat3::from_quat(Quat::from_array(gaussian.rotation));
    let axes = projection * rotation * Mat3::from_diagonal(gaussian.scale.into());
    let covariance = Mat2::from_mat3(axes * axes.transpose()) + Mat2::IDENTITY * DILATION_VARIANCE;
    let inverse_covariance = covariance.inverse();
    let center = (projection * Vec3::from(gaussian.position)).truncate() + VIEW_SIZE as f32 / 2.0;

    // The bounding box of the ellipse at which alpha falls to `MIN_ALPHA`.
    let max_squared_mahalanobis = 2.0 * (gaussian.opacity / MIN_ALPHA).ln();
    let half_size = (max_squared_mahalanobis * Vec2::new(covariance.x_axis.x, covariance.y_axis.y)).map(f32::sqrt);
    let min_corner = center - half_size;
    let max_corner = (center + half_size).ceil();

    let color = Vec3::from(gaussian.color()).clamp(Vec3::ZERO, Vec3::ONE);
    for y in min_corner.y as usize..VIEW_SIZE.min(max_corner.y as usize) {
        for x in min_corner.x as usize..VIEW_SIZE.min(max_corner.x as usize) {
            let pixel = &mut pixels[y * VIEW_SIZE + x];
            if pixel.transmittance > MIN_ALPHA {
                let offset = Vec2::new(x as f32, y as f32) + 0.5 - center;
                let alpha = gaussian.opacity * (-0.5 * offset.dot(inverse_covariance * offset)).exp();
                pixel.color += pixel.transmittance * alpha * color;
                pixel.transmittance *= 1.0 - alpha;
            }
        }
    }
}
