//! A model's files, and the tensors that they contain.

mod adapter;
mod export_layout;
mod files;
mod gguf_export;
mod gguf_import;
mod list;
mod prefix;
mod quant;
mod summary;
mod tensor;

pub use adapter::Adapter;
pub use export_layout::ExportedTensor;
pub use files::ModelFiles;
pub use gguf_export::{GgufDescription, SettingTensor};
pub use gguf_import::LONGROPE_TENSORS;
pub use quant::Quant;
pub use summary::{TensorTotals, WeightSummary};
pub use tensor::{Tensor, TensorKind};
