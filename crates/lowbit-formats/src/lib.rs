//! Quantized weight formats, and the safetensors and GGUF checkpoints that store them.
//!
//! A [`WeightSource`] returns a range of a matrix's rows as [`QuantizedRows`]. It may be a matrix in a [`Checkpoint`],
//! or a [`QuantizedView`] that quantizes a float matrix on demand. Matrices are streamed in row chunks, so none has to
//! fit in memory.
//!
//! The crate also defines the [`Error`] and [`Progress`] types that the whole workspace uses.

#![forbid(unsafe_code)]

pub mod checkpoint;
mod config_reader;
mod error;
mod extended_float;
pub mod files;
pub mod format;
pub mod gguf;
mod input_transform;
mod matrix;
mod progress;
mod quantized_view;
mod repack;
pub mod text;

pub use checkpoint::Checkpoint;
pub use config_reader::ConfigReader;
pub use error::{Error, InFile, Result, SourceError};
pub use extended_float::ExtendedFloat;
pub use format::Format;
pub use input_transform::InputTransform;
pub use matrix::{MatrixInfo, QuantizedRows, WeightSource};
pub use progress::{Progress, ProgressCallback, Stage};
pub use quantized_view::QuantizedView;
