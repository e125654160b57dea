//! The preprocessing and postprocessing settings of a model, which are stored in a JSON sidecar file.

use std::path::{Path, PathBuf};

use lowbit_formats::files::read_optional_json;
use lowbit_formats::{Error, Result};
use lowbit_storage::FileKind;
use serde::{Deserialize, Serialize};

use super::weights::Weights;

/// Settings that the B1FO file format has no field for. The defaults suit a model that denoises noise, and a
/// model that lowbit trained requires its own.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelSettings {
    /// Whether the query is normalized, and added to each output as a residual before the output is normalized.
    pub adds_query: bool,
    /// A vector that is subtracted from the query before it enters the network.
    pub mean: Option<Vec<f32>>,
}

impl ModelSettings {
    /// The metadata key of the settings' JSON in a training checkpoint.
    pub const METADATA_KEY: &str = "lowbit-settings";

    /// Sidecar files. Their mean can be too long to parse from a prefix.
    pub(super) const FILE_KIND: FileKind = FileKind {
        description: "the settings of a B1FO model",
        matches_prefix: |prefix| prefix.starts_with(b"{") && String::from_utf8_lossy(prefix).contains("\"adds_query\""),
    };

    /// Reads the sidecar file of the model at `model_path`. Without one, the result is the defaults, or an error if
    /// `weights` require settings.
    pub(super) fn read_sidecar(model_path: &Path, weights: &Weights) -> Result<Self> {
        let path = Self::get_path(model_path);
        match read_optional_json(&path)? {
            Some(settings) => Ok(settings),
            None if weights.requires_settings() => {
                let message = "this file is missing, and a model that lowbit trained cannot run without it; copy it \
                               from the training directory, or export that directory's checkpoint again";
                Err(Error::file(path, message))
            }
            None => Ok(Self::default()),
        }
    }

    /// Returns the path of the sidecar file of the model at `model_path`.
    pub fn get_path(model_path: &Path) -> PathBuf {
        model_path.with_added_extension("json")
    }
}
