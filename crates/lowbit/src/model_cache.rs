//! Finds the entry of the model cache that holds a calibrated copy of a model.
//!
//! An entry is a directory named by the job's [`ContentFingerprint`], so it outlives a move or a new download of the
//! same source. Computing that fingerprint reads the whole source, so an alias file, named by the job's
//! [`MetadataFingerprint`], records the entry's key for later loads.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use lowbit_formats::{Error, InFile, Result};
use lowbit_llm::ModelFiles;
use lowbit_quantize::{ContentFingerprint, MetadataFingerprint, Recipe};
use lowbit_storage::has_staging_directory;

use crate::LoadOptions;

const ALIAS_EXTENSION: &str = "alias";
/// The number of hexadecimal digits in a fingerprint's key.
const KEY_LENGTH: usize = 16;

/// Returns the cache's directory for `source` quantized with `recipe`. It may not exist yet.
pub(crate) fn locate_cache_entry(source: &ModelFiles, recipe: &Recipe, options: &LoadOptions) -> Result<PathBuf> {
    let cache_directory = resolve_cache_directory(options)?;
    let build_path = |key: &str| cache_directory.join(format!("{}-{key}", recipe.quant));

    // The first release named the entry itself by the metadata fingerprint.
    let metadata_path = build_path(&MetadataFingerprint::compute(source, recipe)?.compute_key());
    if metadata_path.exists() || has_staging_directory(&metadata_path) {
        return Ok(metadata_path);
    }
    let alias_path = metadata_path.with_added_extension(ALIAS_EXTENSION);
    if let Some(key) = read_alias(&alias_path)? {
        return Ok(build_path(&key));
    }

    let progress = options.progress.clone().unwrap_or_default();
    let thread_pool = options.cpu.build_rayon_pool()?;
    let key = thread_pool.install(|| ContentFingerprint::compute(source, recipe, &progress))?.compute_key();
    // The alias only saves time, so a read-only cache works without it.
    if let Err(error) = fs::create_dir_all(&cache_directory).and_then(|()| fs::write(&alias_path, &key)) {
        tracing::warn!(path = %alias_path.display(), %error, "failed to write an alias in the model cache");
    }
    Ok(build_path(&key))
}

/// Returns the key in the alias file, or `None` if the file is missing or was not completely written.
fn read_alias(path: &Path) -> Result<Option<String>> {
    let is_key = |text: &String| text.len() == KEY_LENGTH && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    match fs::read_to_string(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) => Ok(None),
        result => Ok(Some(result.in_file(path)?).filter(is_key)),
    }
}

/// Returns `options.cache_directory`, or else `LOWBIT_CACHE`, or else `lowbit` in the user's cache directory.
fn resolve_cache_directory(options: &LoadOptions) -> Result<PathBuf> {
    options
        .cache_directory
        .clone()
        .or_else(|| std::env::var_os("LOWBIT_CACHE").filter(|path| !path.is_empty()).map(PathBuf::from))
        .or_else(|| Some(dirs::cache_dir()?.join("lowbit")))
        .ok_or_else(|| Error::Runtime("the user's cache directory is unknown; set LOWBIT_CACHE".into()))
}
