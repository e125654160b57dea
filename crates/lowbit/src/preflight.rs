//! Rejects a language model on the Hub before its weights are downloaded, if it could not be run.

use lowbit_formats::{Error, Result};
use lowbit_llm::{ModelFiles, ModelSpec};
use lowbit_storage::hub::RemoteModel;
use lowbit_text::{GenerationConfig, Tokenizer};

/// Checks the config or the GGUF header of the model `name`. If `needs_tokenizer` is set, also checks the tokenizer and
/// the generation settings.
pub fn check_remote_model(name: &str, model: RemoteModel, needs_tokenizer: bool) -> Result<()> {
    let explain_tokenizer_error = |error: Error| Error::Hub {
        name: name.into(),
        message: format!("the model has no usable tokenizer, so its weights were not downloaded: {error}"),
        source: Some(error.into()),
    };
    match model {
        RemoteModel::Safetensors { directory } => {
            ModelSpec::from_directory(directory)?;
            if needs_tokenizer {
                Tokenizer::open(directory).map_err(explain_tokenizer_error)?;
                GenerationConfig::from_model_directory(directory)?;
            }
        }
        RemoteModel::Gguf { fetch_header } => {
            let Some(header) = fetch_header()? else { return Ok(()) };
            ModelFiles::check_gguf_header(&header)?;
            if needs_tokenizer {
                Tokenizer::from_gguf(&header).map_err(explain_tokenizer_error)?;
                GenerationConfig::from_gguf(&header)?;
            }
        }
    }
    Ok(())
}
