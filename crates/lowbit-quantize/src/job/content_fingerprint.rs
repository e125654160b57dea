//! A fingerprint of a job's settings and of its source's contents. It does not depend on where the source is, on its
//! file times or on lowbit's version, so none of those invalidates a calibration.
//!
//! The labels and values are a stored format: staging directories record them, and their hash names cache entries.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use lowbit_formats::checkpoint::dialect::HADAMARD_FILE;
use lowbit_formats::checkpoint::{ShardIndex, WEIGHTS_FILE};
use lowbit_formats::files::{ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, CONFIG_FILE};
use lowbit_formats::{InFile, Progress, ProgressCallback, Result, Stage};
use lowbit_llm::ModelFiles;
use lowbit_storage::resume::StableHasher;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use serde_json::json;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::METHOD_VERSION;
use crate::dataset::read_calibration_file;
use crate::metadata_files::list_copied_files;
use crate::recipe::{Budget, Calibration, Effort, Recipe};

/// Precedes the JSON in a staging directory's job text.
const TEXT_PREFIX: &str = "lowbit job ";
/// A file is hashed in chunks of this size, with a progress report after each.
const CHUNK_BYTES: u64 = 16 << 20;

/// Identifies a quantization job. Jobs with equal fingerprints produce identical weights.
#[derive(Serialize, Deserialize)]
pub struct ContentFingerprint {
    #[serde(rename = "calibrated")]
    pub(super) is_calibrated: bool,
    /// Each setting's value and each source file's hash, by a label that error messages show.
    pub(super) inputs: BTreeMap<String, String>,
}

impl ContentFingerprint {
    /// Computes the fingerprint of quantizing `source` with `recipe`. It reads every source file, on the current rayon
    /// pool.
    pub fn compute(source: &ModelFiles, recipe: &Recipe, progress: &ProgressCallback) -> Result<Self> {
        let mut inputs = list_settings(recipe)?;
        inputs.extend(hash_source_files(source, progress)?);
        Ok(Self { is_calibrated: recipe.is_calibrated(), inputs })
    }

    /// Returns a hash that is suitable for a file name.
    pub fn compute_key(&self) -> String {
        let mut hasher = StableHasher::default();
        for (label, value) in &self.inputs {
            hasher.write_str(label);
            hasher.write_str(value);
        }
        hasher.finish_hex()
    }

    pub(super) fn to_text(&self) -> String {
        format!("{TEXT_PREFIX}{:#}\n", json!(self))
    }

    /// Parses the result of [`Self::to_text`], and returns `None` for any other text.
    pub(super) fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text.strip_prefix(TEXT_PREFIX)?).ok()
    }
}

fn list_settings(recipe: &Recipe) -> Result<BTreeMap<String, String>> {
    // The pattern is exhaustive, so that a new field does not compile until it is considered here. `weights_only`
    // affects only the export, which no checkpoint covers.
    let Recipe { quant, budget, calibration, effort, dialect, weights_only: _ } = recipe;
    let budget = match budget {
        None => "none".into(),
        Some(Budget::Bits(bits_per_weight)) => format!("{bits_per_weight} bits per weight"),
        Some(Budget::Bytes(byte_count)) => format!("{byte_count} bytes"),
    };
    let calibration = match calibration {
        Calibration::Own => "self".into(),
        Calibration::File(path) => {
            format!("a file with hash {:016x}", xxh3_64(read_calibration_file(path)?.as_bytes()))
        }
        Calibration::None => "none".into(),
    };
    let effort = match effort {
        Effort::Normal => "normal",
        Effort::High => "high",
    };
    let settings = [
        ("the method version", METHOD_VERSION.to_string()),
        ("the format", quant.to_string()),
        ("the budget", budget),
        ("the calibration", calibration),
        ("the effort", effort.into()),
        ("the dialect", dialect.map_or("none".into(), |dialect| dialect.to_string())),
    ];
    Ok(settings.into_iter().map(|(label, value)| (label.into(), value)).collect())
}

/// Lists the weights, the config, the tokenizer files and any adapter, by their labels. No other file affects the job.
fn list_source_files(source: &ModelFiles) -> Result<BTreeMap<PathBuf, PathBuf>> {
    let mut file_names = match ShardIndex::read(&source.path)? {
        Some(index) => BTreeSet::from_iter(index.weight_map.into_values()),
        None => BTreeSet::from([WEIGHTS_FILE.into()]),
    };
    file_names.insert(CONFIG_FILE.into());
    file_names.extend(source.path.join(HADAMARD_FILE).exists().then(|| HADAMARD_FILE.to_owned()));

    let mut files = list_copied_files(source)?;
    files.extend(file_names.iter().map(|name| (name.into(), source.path.join(name))));
    if let Some(directory) = &source.adapter_directory {
        files.extend([ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE].map(|name| (name.into(), directory.join(name))));
    }
    Ok(files)
}

fn hash_source_files(source: &ModelFiles, progress: &ProgressCallback) -> Result<BTreeMap<String, String>> {
    let files = list_source_files(source)?;
    let mut total_bytes = 0;
    for path in files.values() {
        total_bytes += path.metadata().in_file(path)?.len();
    }
    // The lock is held during each report, so that the reported counts never decrease.
    let hashed_bytes = Mutex::new(0);
    let report_chunk = |chunk_bytes| {
        let mut hashed_bytes = hashed_bytes.lock().unwrap_or_else(PoisonError::into_inner);
        *hashed_bytes += chunk_bytes;
        Progress::from_counts(Stage::Hashing, *hashed_bytes, total_bytes).report_to(progress.as_fn())
    };

    let hashes = files.par_iter().map(|(file_name, path)| {
        let hash = hash_file(path, report_chunk)?;
        Ok((format!("the hash of {}", file_name.display()), format!("{hash:016x}")))
    });
    hashes.collect()
}

fn hash_file(path: &Path, report_chunk: impl Fn(u64) -> Result<()>) -> Result<u64> {
    let file = File::open(path).in_file(path)?;
    let mut hasher = Xxh3::new();
    let mut chunk = Vec::new();
    loop {
        chunk.clear();
        if (&file).take(CHUNK_BYTES).read_to_end(&mut chunk).in_file(path)? == 0 {
            return Ok(hasher.digest());
        }
        hasher.update(&chunk);
        report_chunk(chunk.len() as u64)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A change of these settings orphans cached models, and blocks interrupted jobs from resuming.
    #[test]
    fn settings_keep_their_stored_serialization() {
        let recipe = Recipe::with_budget(None, Some(Budget::Bits(3.875)), Calibration::Own);
        let expected = json!({
            "the budget": "3.875 bits per weight", "the calibration": "self", "the dialect": "none",
            "the effort": "normal", "the format": "hybrid", "the method version": "3",
        });
        assert_eq!(json!(list_settings(&recipe).unwrap()), expected);
    }
}
