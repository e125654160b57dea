//! Writes the config and tokenizer files of a quantized model.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use lowbit_formats::files::{CHAT_TEMPLATE_DIRECTORY, CONFIG_FILE, TEXT_CONFIG_KEY, TOKENIZER_FILES, VOCABULARY_FILES};
use lowbit_formats::{InFile, Result};
use lowbit_llm::{ModelFiles, Tensor, TensorKind};
use serde_json::{Map, Value};

/// The files of a BPE vocabulary that transformers reads if there is no `tokenizer.json`, but lowbit does not.
const GPT2_VOCABULARY_FILES: [&str; 2] = ["merges.txt", "vocab.json"];
const GENERATION_CONFIG_FILE: &str = "generation_config.json";
const QUANTIZATION_KEY: &str = "quantization_config";
const TIE_KEY: &str = "tie_word_embeddings";

/// Lists the tokenizer, chat template and generation files of `source`. It maps each relative path to the full one.
pub fn list_copied_files(source: &ModelFiles) -> Result<BTreeMap<PathBuf, PathBuf>> {
    let tokenizer_directory = source.get_tokenizer_directory();
    let resolve_path = |relative_path: &Path| {
        let directory =
            if relative_path.ends_with(GENERATION_CONFIG_FILE) { source.path.as_path() } else { tokenizer_directory };
        directory.join(relative_path)
    };
    // A dangling symlink is listed, so that reading it reports the error.
    let is_present = |name: &&str| resolve_path(Path::new(name)).symlink_metadata().is_ok();
    let vocabulary_files = VOCABULARY_FILES.into_iter().chain(GPT2_VOCABULARY_FILES);
    let vocabulary_files = vocabulary_files.filter(|_| !is_present(&"tokenizer.json"));
    let file_names = TOKENIZER_FILES.into_iter().chain(vocabulary_files).filter(is_present);
    let mut relative_paths = Vec::from_iter(file_names.map(PathBuf::from));

    let template_directory = tokenizer_directory.join(CHAT_TEMPLATE_DIRECTORY);
    if template_directory.is_dir() {
        for entry in fs::read_dir(&template_directory).in_file(&template_directory)? {
            let path = Path::new(CHAT_TEMPLATE_DIRECTORY).join(entry.in_file(&template_directory)?.file_name());
            if path.extension().is_some_and(|extension| extension == "jinja") {
                relative_paths.push(path);
            }
        }
    }
    Ok(relative_paths.into_iter().map(|path| (path.clone(), resolve_path(&path))).collect())
}

/// Writes `config` with `quantization_config`, and copies the files of [`list_copied_files`].
///
/// `tensors` are the output's tensors, which determine `tie_word_embeddings`.
pub fn write_metadata_files(
    source: &ModelFiles,
    mut config: Map<String, Value>,
    tensors: &[Tensor],
    quantization_config: Value,
    output_directory: &Path,
) -> Result<()> {
    // Tied embeddings are listed once, as the LM head.
    let is_tied = tensors.iter().all(|tensor| tensor.kind != TensorKind::Embedding);
    if let Some(Value::Object(text_config)) = config.get_mut(TEXT_CONFIG_KEY) {
        text_config.shift_remove(QUANTIZATION_KEY);
        text_config.insert(TIE_KEY.into(), is_tied.into());
    }
    config.insert(QUANTIZATION_KEY.into(), quantization_config);
    // MLX stores a duplicate of `quantization_config` under this key.
    config.shift_remove("quantization");
    config.insert(TIE_KEY.into(), is_tied.into());
    write_synced_file(&output_directory.join(CONFIG_FILE), format!("{:#}\n", Value::Object(config)).as_bytes())?;

    for (relative_path, source_path) in list_copied_files(source)? {
        let output_path = output_directory.join(&relative_path);
        if let Some(parent_directory) = output_path.parent() {
            fs::create_dir_all(parent_directory).in_file(parent_directory)?;
        }
        write_synced_file(&output_path, &fs::read(&source_path).in_file(&source_path)?)?;
    }
    Ok(())
}

/// Writes `contents` to `path`, and syncs the file to disk.
pub fn write_synced_file(path: &Path, contents: &[u8]) -> Result<()> {
    let mut file = File::create(path).in_file(path)?;
    file.write_all(contents).in_file(path)?;
    file.sync_all().in_file(path)
}
