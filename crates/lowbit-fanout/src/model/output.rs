//! Writes a B1FO file together with its sidecar file.

use std::io::{self, Write};
use std::path::PathBuf;

use lowbit_formats::{Error, Result};
use lowbit_storage::{OutputFile, OutputPolicy};

use super::settings::ModelSettings;
use super::weights::Weights;

/// The planned destination of a model.
pub struct ModelOutput {
    weights_file: OutputFile,
    policy: OutputPolicy,
}

impl ModelOutput {
    /// Adds the sidecar file to `weights_file`. Fails if it would replace a file that `policy` protects.
    pub fn new(weights_file: OutputFile, policy: OutputPolicy) -> Result<Self> {
        let output = Self { weights_file, policy };
        // A model without settings has no sidecar file, so only an existing one is checked now.
        if output.get_settings_path().exists() {
            output.plan_settings_file()?;
        }
        Ok(output)
    }

    /// Writes the model, and its sidecar file if there are `settings`.
    pub fn write(&self, weights: &Weights, settings: Option<&ModelSettings>) -> Result<()> {
        if settings.is_none() && self.get_settings_path().exists() {
            let message = "these existing settings would apply to the exported model; choose another output";
            return Err(Error::file(self.get_settings_path(), message));
        }

        // The sidecar file is replaced after the weights are written and before they are renamed into place. A full
        // disk therefore changes neither file, and a new model never exists without its settings.
        self.weights_file.write(|mut file| {
            file.write_all(&weights.to_bytes())?;
            settings.map_or(Ok(()), |settings| self.write_settings(settings)).map_err(io::Error::other)
        })
    }

    fn write_settings(&self, settings: &ModelSettings) -> Result<()> {
        self.plan_settings_file()?.write(|mut file| file.write_all(&serde_json::to_vec(settings)?))
    }

    fn get_settings_path(&self) -> PathBuf {
        ModelSettings::get_path(self.weights_file.path())
    }

    fn plan_settings_file(&self) -> Result<OutputFile> {
        self.policy.plan_side_file(self.get_settings_path(), ModelSettings::FILE_KIND)
    }
}
