//! A fingerprint that is quick to compute, because it identifies the source by its path, file sizes and file times.
//!
//! The model cache looks this one up first, so that loading a cached model does not read the source. The first release
//! also named its cache entries and staging directories by it. It is a stored format, so it is serialized explicitly
//! and does not depend on Rust identifiers.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io};

use lowbit_formats::{InFile, Result};
use lowbit_llm::{ModelFiles, Quant};
use lowbit_storage::resume::StableHasher;

use super::METHOD_VERSION;
use crate::dataset::read_calibration_file;
use crate::dialect::Dialect;
use crate::recipe::{Budget, Calibration, Effort, Recipe};

/// This is not the crate's version: a new release with the same [`METHOD_VERSION`] keeps its cached models.
const TEXT_PREFIX: &str = "lowbit 0.1.0, method ";
/// What each line of the text identifies.
const LINE_LABELS: [&str; 4] = [
    "the quantization method",
    "the source directory",
    "the recipe",
    "the hash of the calibration text and of the source files' sizes and times",
];
/// The extensions of the source files that determine the output.
const SOURCE_EXTENSIONS: [&str; 3] = ["safetensors", "json", "jinja"];

/// The metadata that is hashed instead of a source file's contents.
struct FileVersion {
    byte_count: u64,
    modified_time: Option<SystemTime>,
}

/// A file whose metadata is unavailable, such as a dangling symlink, maps to `None`.
type FileVersions = BTreeMap<PathBuf, Option<FileVersion>>;

/// Identifies a quantization job without reading its source's weights.
pub struct MetadataFingerprint {
    text: String,
}

impl MetadataFingerprint {
    /// Computes the fingerprint of quantizing `source` with `recipe`.
    pub fn compute(source: &ModelFiles, recipe: &Recipe) -> Result<Self> {
        let model_directory = fs::canonicalize(&source.path).in_file(&source.path)?;
        let calibration_text = match &recipe.calibration {
            Calibration::File(path) => Some(read_calibration_file(path)?),
            Calibration::Own | Calibration::None => None,
        };
        let mut file_versions = list_file_versions(&model_directory).in_file(&model_directory)?;
        if let Some(directory) = &source.adapter_directory {
            // The extra component keeps the keys distinct even if the adapter is in the model's own directory.
            let directory = fs::canonicalize(directory).in_file(directory)?;
            let adapter_versions = list_file_versions(&directory).in_file(&directory)?;
            file_versions.extend(adapter_versions.into_iter().map(|(path, version)| (path.join("adapter"), version)));
        }
        Ok(Self::new(&model_directory, recipe, &hash_inputs(calibration_text.as_deref(), &file_versions)))
    }

    fn new(model_directory: &Path, recipe: &Recipe, input_hash: &str) -> Self {
        let directory = model_directory.display();
        let recipe = serialize_recipe(recipe);
        Self { text: format!("{TEXT_PREFIX}{METHOD_VERSION}\n{directory}\n{recipe}\n{input_hash}\n") }
    }

    /// Returns the fingerprint as the first release recorded it in a staging directory.
    pub fn as_text(&self) -> &str {
        &self.text
    }

    /// Returns a hash that is suitable for a file name.
    pub fn compute_key(&self) -> String {
        let mut hasher = StableHasher::default();
        hasher.write_str(&self.text);
        hasher.finish_hex()
    }

    /// Parses the job text of a staging directory that the first release left.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let is_valid = text.starts_with(TEXT_PREFIX) && text.lines().count() == LINE_LABELS.len();
        is_valid.then(|| Self { text: text.into() })
    }

    /// Returns the values that identify the job, by their labels.
    pub(super) fn list_inputs(&self) -> BTreeMap<String, String> {
        LINE_LABELS.into_iter().zip(self.text.lines()).map(|(label, line)| (label.into(), line.into())).collect()
    }
}

fn list_file_versions(model_directory: &Path) -> io::Result<FileVersions> {
    let mut versions = BTreeMap::new();
    for entry in fs::read_dir(model_directory)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| SOURCE_EXTENSIONS.iter().any(|&known| extension == known)) {
            let metadata = path.metadata().ok();
            let version = metadata
                .map(|metadata| FileVersion { byte_count: metadata.len(), modified_time: metadata.modified().ok() });
            versions.insert(path, version);
        }
    }
    Ok(versions)
}

fn hash_inputs(calibration_text: Option<&str>, file_versions: &FileVersions) -> String {
    let mut hasher = StableHasher::default();
    if let Some(text) = calibration_text {
        hasher.write_str(text);
    }
    hasher.write_u64(file_versions.len() as u64);
    for (path, version) in file_versions {
        hasher.write_path(path);
        hasher.write_u64(version.is_some().into());
        if let Some(FileVersion { byte_count, modified_time }) = *version {
            hasher.write_u64(byte_count);
            hasher.write_modified_time(modified_time);
        }
    }
    hasher.finish_hex()
}

/// The patterns are exhaustive, so that a new field or variant does not compile until it has a serialization.
fn serialize_recipe(recipe: &Recipe) -> String {
    let Recipe { quant, budget, calibration, effort, dialect, weights_only } = recipe;
    let quant = match quant {
        Quant::Int8 => "Int8",
        Quant::Nvfp4 => "Nvfp4",
        Quant::Nf3 => "Nf3",
        Quant::Hybrid => "Hybrid",
    };
    let budget = match budget {
        None => "None".into(),
        Some(Budget::Bits(bits_per_weight)) => format!("Some(Bits({bits_per_weight:?}))"),
        Some(Budget::Bytes(byte_count)) => format!("Some(Bytes({byte_count}))"),
    };
    let calibration = match calibration {
        Calibration::Own => "Own",
        // The file's contents are hashed instead of its path, since many paths can name the same file.
        Calibration::File(_) => r#"File("")"#,
        Calibration::None => "None",
    };
    let effort = match effort {
        Effort::Normal => "Normal",
        Effort::High => "High",
    };
    let dialect = match dialect {
        None => "None",
        Some(Dialect::ModelOpt) => "Some(ModelOpt)",
        Some(Dialect::CompressedTensors) => "Some(CompressedTensors)",
        Some(Dialect::Gguf) => "Some(Gguf)",
    };
    format!(
        "Recipe {{ quant: {quant}, budget: {budget}, calibration: {calibration}, effort: {effort}, \
         dialect: {dialect}, weights_only: {weights_only} }}"
    )
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// One serialized recipe per line, as existing caches and staging directories record them. Never regenerate it.
    const GOLDEN_RECIPES: &str = include_str!("golden_recipes.txt");

    #[test]
    fn fingerprints_match_the_golden_strings() {
        let with_budget = |budget| Recipe::with_budget(None, Some(budget), Calibration::Own);
        let with_dialect = |dialect| Recipe { dialect: Some(dialect), ..Recipe::default() };
        let recipes = [
            Recipe::default(),
            Recipe::new(Quant::Int8, Calibration::None),
            Recipe { effort: Effort::High, ..Recipe::new(Quant::Nf3, Calibration::File("chats.jsonl".into())) },
            with_budget(Budget::Bits(4.0)),
            with_budget(Budget::Bits(3.875)),
            with_budget(Budget::Bits(1e16)),
            with_budget(Budget::Bytes(600_000_000)),
            with_dialect(Dialect::ModelOpt),
            Recipe { weights_only: true, ..with_dialect(Dialect::CompressedTensors) },
            with_dialect(Dialect::Gguf),
        ];
        assert_eq!(recipes.len(), GOLDEN_RECIPES.lines().count());

        for (recipe, golden) in recipes.iter().zip(GOLDEN_RECIPES.lines()) {
            let expected = format!("lowbit 0.1.0, method 3\n/models/smol\n{golden}\n0000000000000abc\n");
            assert_eq!(MetadataFingerprint::new(Path::new("/models/smol"), recipe, "0000000000000abc").text, expected);
        }
    }

    /// The expected key is what the first release computes with Rust 1.100. Never regenerate it.
    #[test]
    fn key_matches_the_first_release() {
        let modified_time = Some(SystemTime::UNIX_EPOCH + Duration::new(1_700_000_000, 123_456_700));
        let file_versions = FileVersions::from([
            ("/models/smol/config.json".into(), Some(FileVersion { byte_count: 846, modified_time })),
            ("/models/smol/dangling.json".into(), None),
        ]);
        let recipe = Recipe::new(Quant::Nf3, Calibration::File("text.txt".into()));
        let input_hash = hash_inputs(Some("some text"), &file_versions);

        let fingerprint = MetadataFingerprint::new(Path::new("/models/smol"), &recipe, &input_hash);
        assert_eq!(fingerprint.compute_key(), "2eb100126eb2a007");
    }
}
