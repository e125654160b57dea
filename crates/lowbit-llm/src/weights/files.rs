//! Opens a model's config and weight files.

use std::path::{Path, PathBuf};

use lowbit_formats::checkpoint::check_gguf_tensor_types;
use lowbit_formats::gguf::Gguf;
use lowbit_formats::{Checkpoint, Result};
use lowbit_text::{ChatTemplate, GenerationConfig, SamplingParams, Tokenizer, find_tokenizer_file};

use super::gguf_import;
use super::prefix::TensorPrefixes;
use crate::spec::ModelSpec;

/// A model's parsed config and open weight files.
pub struct ModelFiles {
    /// The model directory, or the first GGUF file.
    pub path: PathBuf,
    /// The architecture that the config describes.
    pub config: ModelSpec,
    /// The weights.
    pub checkpoint: Checkpoint,
    /// The directory of the adapter that is merged into `checkpoint`, if there is one.
    pub adapter_directory: Option<PathBuf>,
    pub(super) prefixes: TensorPrefixes,
    pub(super) gguf: Option<Gguf>,
}

impl ModelFiles {
    /// Reads the config and the weight file headers from `path`, which is a model directory or a GGUF file.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            let config = ModelSpec::from_directory(path)?;
            let checkpoint = Checkpoint::open(path)?;
            let prefixes = TensorPrefixes::detect(&checkpoint);
            return Ok(Self {
                path: path.to_owned(),
                config,
                checkpoint,
                prefixes,
                gguf: None,
                adapter_directory: None,
            });
        }

        let gguf = Gguf::open(path)?;
        // An unsupported architecture is reported before an unsupported tensor type.
        Self::check_gguf_header(&gguf)?;
        let checkpoint = Checkpoint::from_gguf(&gguf)?;
        let read_tensor =
            |name: &str| checkpoint.has_tensor(name).then(|| checkpoint.get_tensor(name)?.read_floats()).transpose();
        let config = gguf_import::read_spec(&gguf, &read_tensor)?;
        Ok(Self {
            path: gguf.path.clone(),
            config,
            checkpoint,
            prefixes: TensorPrefixes::PLAIN,
            gguf: Some(gguf),
            adapter_directory: None,
        })
    }

    /// Makes the checks of [`Self::open`] that need only the header: the architecture, its settings and the tensor types.
    pub fn check_gguf_header(gguf: &Gguf) -> Result<()> {
        gguf_import::read_spec(gguf, &|_| Ok(None))?;
        check_gguf_tensor_types(gguf)
    }

    /// Returns whether the model is stored as GGUF.
    pub fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    /// Returns the directory of the tokenizer and the chat template: an adapter's if it has them, or else the model's.
    pub fn get_tokenizer_directory(&self) -> &Path {
        let adapter_directory = self.adapter_directory.as_deref();
        adapter_directory.filter(|directory| find_tokenizer_file(directory).is_some()).unwrap_or(&self.path)
    }

    /// Loads the tokenizer.
    pub fn load_tokenizer(&self) -> Result<Tokenizer> {
        let read_directory = || Tokenizer::open_for_model(self.get_tokenizer_directory(), &self.path);
        self.gguf.as_ref().map_or_else(read_directory, Tokenizer::from_gguf)
    }

    /// Loads the chat template. Base models have none.
    pub fn load_chat_template(&self) -> Result<Option<ChatTemplate>> {
        self.gguf.as_ref().map_or_else(|| ChatTemplate::open(self.get_tokenizer_directory()), ChatTemplate::from_gguf)
    }

    /// Loads the sampling parameters that the model's publisher recommends. An unsupported generation setting is
    /// an error.
    pub fn load_sampling_defaults(&self) -> Result<SamplingParams> {
        let read_directory = || GenerationConfig::from_model_directory(&self.path);
        Ok(self.gguf.as_ref().map_or_else(read_directory, GenerationConfig::from_gguf)?.sampling)
    }
}
