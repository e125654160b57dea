//! Decodes an image file.

use std::fs::File;
use std::io::{BufRead, BufReader, Cursor, ErrorKind, Read, Seek};
use std::path::Path;

use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbaImage};
use lowbit_formats::{Error, InFile, Result};

use super::jpeg::JpegScans;
use super::limits::{MAX_PIXEL_COUNT, check_dimensions};

const TRUNCATED_MESSAGE: &str = "the image is truncated";
/// The size of a pixel with four 16-bit channels.
const MAX_BYTES_PER_PIXEL: u64 = 8;
/// The size limit of a decoded image, and of a file.
const MAX_IMAGE_BYTES: u64 = MAX_BYTES_PER_PIXEL * MAX_PIXEL_COUNT;

/// Decodes the file at `path` and applies its EXIF orientation. The format is detected from the file's contents.
pub fn decode_image(path: &Path) -> Result<RgbaImage> {
    let file = File::open(path).in_file(path)?;
    if file.metadata().in_file(path)?.len() > MAX_IMAGE_BYTES {
        let message = format!("the file is larger than the limit of {} GB", MAX_IMAGE_BYTES / 1_000_000_000);
        return Err(Error::file(path, message));
    }
    decode_contents(path, BufReader::new(file))
}

/// Decodes an image of any supported format from `source`. `path` is used only in error messages.
pub fn decode_contents(path: &Path, source: impl BufRead + Seek) -> Result<RgbaImage> {
    let reader = ImageReader::new(source).with_guessed_format().in_file(path)?;
    let image = match reader.format().filter(ImageFormat::reading_enabled) {
        None => return Err(Error::file(path, "this is not a JPEG, PNG or WebP image")),
        Some(ImageFormat::Jpeg) => decode_jpeg(path, reader.into_inner())?,
        Some(format) => decode_as_format(path, reader.into_inner(), format)?,
    };
    Ok(image.into_rgba8())
}

/// Decodes a JPEG file, and rejects it if any of its pixels are missing.
fn decode_jpeg(path: &Path, mut source: impl Read) -> Result<DynamicImage> {
    let mut file = Vec::new();
    source.read_to_end(&mut file).in_file(path)?;
    let make_truncation_error = || Error::file(path, TRUNCATED_MESSAGE);
    let scans = JpegScans::find(&file).ok_or_else(make_truncation_error)?;

    let image = decode_as_format(path, Cursor::new(scans.to_file()), ImageFormat::Jpeg)?;
    let padded_image = decode_as_format(path, Cursor::new(scans.to_padded_file()), ImageFormat::Jpeg)?;
    if image == padded_image { Ok(image) } else { Err(make_truncation_error()) }
}

fn decode_as_format(path: &Path, source: impl BufRead + Seek, format: ImageFormat) -> Result<DynamicImage> {
    let convert_error = |error: ImageError| {
        let message = match &error {
            ImageError::IoError(source) if source.kind() == ErrorKind::UnexpectedEof => TRUNCATED_MESSAGE.into(),
            _ => format!("{TRUNCATED_MESSAGE} or corrupt: {error}"),
        };
        Error::File { path: path.into(), message, source: Some(error.into()) }
    };

    let mut limits = Limits::no_limits();
    limits.max_alloc = Some(MAX_IMAGE_BYTES);
    let mut reader = ImageReader::with_format(source, format);
    reader.limits(limits);

    let mut decoder = reader.into_decoder().map_err(convert_error)?;
    let (width, height) = decoder.dimensions();
    check_dimensions(path, width, height)?;

    let orientation = decoder.orientation().map_err(convert_error)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(convert_error)?;
    image.apply_orientation(orientation);
    Ok(image)
}
