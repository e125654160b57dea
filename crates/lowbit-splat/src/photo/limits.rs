//! The limits on the size of a photo.

use std::path::Path;

use lowbit_formats::{Error, Result};

/// The maximum number of pixels in a photo.
pub const MAX_PIXEL_COUNT: u64 = 250_000_000;
/// The maximum ratio of a photo's longer side to its shorter side.
pub const MAX_ASPECT_RATIO: u64 = 16;

/// Returns an error that names `path` if the image is empty or exceeds a limit.
pub fn check_dimensions(path: &Path, width: u32, height: u32) -> Result<()> {
    let shorter_side = u64::from(width.min(height));
    let longer_side = u64::from(width.max(height));

    let reason = if shorter_side == 0 {
        "it is empty".into()
    } else if shorter_side * longer_side > MAX_PIXEL_COUNT {
        format!("the limit is {} megapixels", MAX_PIXEL_COUNT / 1_000_000)
    } else if longer_side > MAX_ASPECT_RATIO * shorter_side {
        format!("one side may be at most {MAX_ASPECT_RATIO} times the other")
    } else {
        return Ok(());
    };
    Err(Error::file(path, format!("the image is {width} by {height} pixels, and {reason}")))
}
