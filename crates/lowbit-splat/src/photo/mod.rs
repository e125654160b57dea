//! The input photo, and its preprocessing for the encoders.

pub(crate) mod decode;
mod jpeg;
mod limits;
mod resample;

use std::path::{Path, PathBuf};

use glam::UVec2;
use image::{Rgba, RgbaImage};
use lowbit_compute::Extent;
use lowbit_formats::{Error, Result};

use crate::networks::host::{FloatImage, RGB_CHANNEL_COUNT};
pub use limits::{MAX_ASPECT_RATIO, MAX_PIXEL_COUNT};
use resample::{CropBox, crop_and_resize, premultiply_alpha};

const ALPHA_CHANNEL: usize = 3;
const BYTES_PER_PIXEL: usize = 4;

/// An 8-bit RGBA image, with its EXIF orientation applied.
#[derive(Clone)]
pub struct Photo {
    image: RgbaImage,
    /// The path that error messages name.
    path: PathBuf,
}

impl Photo {
    /// Reads a JPEG, PNG or WebP file, and applies its EXIF orientation.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::new(decode::decode_image(path.as_ref())?, path.as_ref().into())
    }

    /// Creates a photo from row-major RGBA `bytes`. If every pixel is opaque, the model removes the background itself.
    pub fn from_rgba(width: u32, height: u32, bytes: Vec<u8>) -> Result<Self> {
        let path = PathBuf::from("the photo");
        limits::check_dimensions(&path, width, height)?;

        let byte_count = bytes.len();
        let expected_byte_count = BYTES_PER_PIXEL * width as usize * height as usize;
        match RgbaImage::from_raw(width, height, bytes) {
            Some(image) if byte_count == expected_byte_count => Self::new(image, path),
            _ => Err(Error::Input(format!(
                "an RGBA image of {width} by {height} pixels has {expected_byte_count} bytes, not {byte_count} bytes"
            ))),
        }
    }

    fn new(image: RgbaImage, path: PathBuf) -> Result<Self> {
        let first_pixel = image.get_pixel(0, 0);
        if image.pixels().all(|pixel| pixel[ALPHA_CHANNEL] == 0) {
            Err(Error::file(path, "the image has no subject: it is fully transparent"))
        } else if image.pixels().all(|pixel| pixel == first_pixel) {
            Err(Error::file(path, "the image has no subject: it is one uniform color"))
        } else {
            Ok(Self { image, path })
        }
    }

    pub(crate) fn pixels(&self) -> &RgbaImage {
        &self.image
    }

    pub(crate) fn is_opaque(&self) -> bool {
        self.image.pixels().all(|pixel| pixel[ALPHA_CHANNEL] == u8::MAX)
    }

    /// Converts the color channels to the range 0 to 1, and drops the alpha channel.
    pub(crate) fn to_float_image(&self) -> FloatImage {
        let channels = self.image.pixels().flat_map(|pixel| &pixel.0[..RGB_CHANNEL_COUNT]);
        FloatImage {
            values: channels.map(|&channel| f32::from(channel) / 255.0).collect(),
            extent: Extent { height: self.image.height() as usize, width: self.image.width() as usize },
        }
    }

    /// `alpha` has one value per pixel, in the range 0 to 1.
    pub(crate) fn set_alpha(&mut self, alpha: &[f32]) {
        self.image.pixels_mut().zip(alpha).for_each(|(pixel, alpha)| pixel[ALPHA_CHANNEL] = (alpha * 255.0) as u8);
    }

    /// Resizes the photo so that its shorter side has `size` pixels, preserving the aspect ratio.
    pub(crate) fn resize_shorter_side(self, size: usize) -> Self {
        let (width, height) = self.image.dimensions();
        let scale = size as f64 / f64::from(width.min(height));
        let scale_length = |length: u32| (f64::from(length) * scale).round_ties_even() as usize;

        let crop = CropBox { columns: 0..width.into(), rows: 0..height.into() };
        Self { image: crop_and_resize(self.image, &crop, scale_length(width), scale_length(height)), ..self }
    }

    /// Centers the subject on a black square of `size` pixels. The crop's side is `margin` times the longer side of the
    /// subject's bounding box.
    pub(crate) fn crop_to_subject(self, margin: f64, size: usize) -> Result<Self> {
        let create_no_subject_error = || Error::file(&self.path, "no subject was found in the image");
        let eroded = erode_alpha(&self.image);
        let bounds = find_bounding_box(&eroded).ok_or_else(create_no_subject_error)?;

        let radius = margin * f64::from((bounds.max - bounds.min).max_element()) / 2.0;
        let center = bounds.min.as_dvec2().midpoint(bounds.max.as_dvec2());
        let crop = CropBox {
            columns: (center.x - radius) as i64..(center.x + radius) as i64,
            rows: (center.y - radius) as i64..(center.y + radius) as i64,
        };
        if crop.columns.is_empty() || crop.rows.is_empty() {
            return Err(create_no_subject_error());
        }

        let mut image = crop_and_resize(eroded, &crop, size, size);
        image.pixels_mut().for_each(premultiply_alpha);
        Ok(Self { image, ..self })
    }
}

/// A rectangle of pixels. Both corners are inclusive.
struct BoundingBox {
    min: UVec2,
    max: UVec2,
}

/// Returns the bounding box of the pixels that are not fully transparent.
fn find_bounding_box(image: &RgbaImage) -> Option<BoundingBox> {
    let visible_pixels = image.enumerate_pixels().filter(|(.., pixel)| pixel[ALPHA_CHANNEL] > 0);
    visible_pixels
        .map(|(x, y, _)| BoundingBox { min: UVec2::new(x, y), max: UVec2::new(x, y) })
        .reduce(|bounds, pixel| BoundingBox { min: bounds.min.min(pixel.min), max: bounds.max.max(pixel.max) })
}

/// Applies a 3x3 minimum filter to the alpha channel.
fn erode_alpha(image: &RgbaImage) -> RgbaImage {
    let get_neighborhood = |index: u32, length: u32| index.saturating_sub(1)..length.min(index + 2);
    RgbaImage::from_fn(image.width(), image.height(), |x, y| {
        let neighbor_alphas = get_neighborhood(y, image.height())
            .flat_map(|y| get_neighborhood(x, image.width()).map(move |x| image[(x, y)][ALPHA_CHANNEL]));
        let [red, green, blue, alpha] = image[(x, y)].0;
        Rgba([red, green, blue, neighbor_alphas.fold(alpha, u8::min)])
    })
}
