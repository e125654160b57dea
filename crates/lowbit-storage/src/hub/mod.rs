//! Resolves a model argument (a directory, a file, or a Hugging Face Hub ID) to a local path.

#[cfg(feature = "hub")]
mod download;
mod gguf_variants;
mod listing;
mod local;
mod model_id;

use std::path::{Path, PathBuf};

use lowbit_formats::gguf::Gguf;
use lowbit_formats::{ProgressCallback, Result};

use model_id::ModelId;

/// What is available of a Hub model before its weights are downloaded.
#[derive(Clone, Copy)]
pub enum RemoteModel<'a> {
    /// A model with safetensors weights.
    Safetensors {
        /// The model directory, which already has the config and tokenizer files.
        directory: &'a Path,
    },
    /// A GGUF model.
    Gguf {
        /// Fetches only the header. Returns `None` if the server does not report file sizes.
        fetch_header: &'a dyn Fn() -> Result<Option<Gguf>>,
    },
}

/// Rejects a model by returning an error.
pub type Validator<'a> = &'a dyn Fn(RemoteModel) -> Result<()>;

/// Returns the model directory or the GGUF file of `model`, which is a path or `owner/name[:TYPE][@revision]`.
///
/// A Hub model is downloaded into the `huggingface_hub` cache. `TYPE`, such as `Q4_K_M`, selects one of its GGUF
/// variants. If weights have to be downloaded, `validate` is called first.
pub fn resolve_model(model: &str, progress: Option<ProgressCallback>, validate: Validator) -> Result<PathBuf> {
    match ModelId::parse(model) {
        Some(model_id) => download::download_model(model_id, progress, validate),
        None => local::resolve_local_model(Path::new(model)),
    }
}

/// Returns the directory of the PEFT adapter `adapter`, which is a path or `owner/name[@revision]`.
pub fn resolve_adapter(adapter: &str, progress: Option<ProgressCallback>) -> Result<PathBuf> {
    match ModelId::parse(adapter) {
        Some(model_id) => download::download_adapter(model_id, progress),
        None => local::resolve_local_adapter(Path::new(adapter)),
    }
}

/// Returns whether `path`, a result of [`resolve_model`], is a PEFT adapter instead of a whole model.
pub fn is_adapter(path: &Path) -> bool {
    path.is_dir() && listing::has_only_adapter(&listing::list_files(path, 0))
}

/// Returns the cached path of `file` in `repository` at `commit`, and downloads the file if it is not cached.
pub fn resolve_file(repository: &str, commit: &str, file: &str, progress: Option<ProgressCallback>) -> Result<PathBuf> {
    download::download_file(ModelId { repository, gguf_type: None, revision: commit }, file, progress)
}

/// Stubs for builds without an HTTP client.
#[cfg(not(feature = "hub"))]
mod download {
    use super::*;

    pub fn download_model(model_id: ModelId, _: Option<ProgressCallback>, _: Validator) -> Result<PathBuf> {
        Err(make_missing_feature_error(model_id))
    }

    pub fn download_adapter(model_id: ModelId, _: Option<ProgressCallback>) -> Result<PathBuf> {
        Err(make_missing_feature_error(model_id))
    }

    pub fn download_file(model_id: ModelId, _: &str, _: Option<ProgressCallback>) -> Result<PathBuf> {
        Err(make_missing_feature_error(model_id))
    }

    fn make_missing_feature_error(model_id: ModelId) -> lowbit_formats::Error {
        let message = "no such directory, and this build lacks the `hub` feature that downloads models";
        lowbit_formats::Error::file(model_id.repository, message)
    }
}
