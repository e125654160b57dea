//! The result of a run, its file formats and its preview image.

mod export;
mod preview;
mod scene;

pub use export::FileFormat;
pub use preview::PREVIEW_FILE_KIND;
pub use scene::{Camera, Gaussian, Splats};
