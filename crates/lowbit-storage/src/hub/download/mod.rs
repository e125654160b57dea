//! Downloads the files that a model needs into the `huggingface_hub` cache.

mod cache;
mod checksum;
mod client;
mod config;
mod error;
mod gguf_header;
mod lock;
#[cfg(test)]
mod mock_hub;
mod partial_file;
mod proxy;
mod range_reader;
mod retry;
#[cfg(test)]
mod tests;
mod transfer;
mod url;

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{io, process};

use lowbit_formats::checkpoint::dialect::{HADAMARD_FILE, KQUANT_FILE, MODELOPT_FILE};
use lowbit_formats::checkpoint::{INDEX_FILE, WEIGHTS_FILE};
use lowbit_formats::files::{
    ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE, CHAT_TEMPLATE_DIRECTORY, CONFIG_FILE, LICENSE_FILES, MODEL_CARD_FILE,
    SENTENCE_TRANSFORMERS_FILES, TOKENIZER_FILES, VOCABULARY_FILES,
};
use lowbit_formats::{Error, Progress, ProgressCallback, Result, Stage};

use super::gguf_variants::GgufVariants;
use super::listing::{has_only_adapter, has_safetensors_model, list_files, list_weight_files};
use super::model_id::{ModelId, is_safe_path_component};
use super::{RemoteModel, Validator};
use cache::RepositoryCache;
use checksum::{is_checksum, matches_checksum};
use client::{FileMetadata, HubClient, RemoteFile, RevisionInfo};
use config::HubConfig;
use error::{DownloadError, DownloadResult, InCache};
use lock::BlobLock;
use partial_file::PartialFile;
use retry::Backoff;
use transfer::Transfer;

/// The number of subdirectory levels of a cached snapshot that are searched for GGUF files.
const MAX_SEARCH_DEPTH: usize = 8;
/// The timeout for checking whether a cached model has a newer revision. The check is not retried.
const UPDATE_CHECK_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn download_model(
    model_id: ModelId,
    progress: Option<ProgressCallback>,
    validate: Validator,
) -> Result<PathBuf> {
    Downloader::new(&HubConfig::from_environment(), model_id, progress).resolve_model(validate)
}

pub(super) fn download_adapter(model_id: ModelId, progress: Option<ProgressCallback>) -> Result<PathBuf> {
    let config = HubConfig::from_environment();
    Downloader { requires_adapter: true, ..Downloader::new(&config, model_id, progress) }.resolve_model(&|_| Ok(()))
}

pub(super) fn download_file(model_id: ModelId, file_name: &str, progress: Option<ProgressCallback>) -> Result<PathBuf> {
    Downloader::new(&HubConfig::from_environment(), model_id, progress).fetch_file(model_id.revision, file_name)
}

/// Downloads files from one repository.
struct Downloader<'a> {
    config: &'a HubConfig,
    model_id: ModelId<'a>,
    progress: ProgressCallback,
    client: HubClient<'a>,
    cache: RepositoryCache,
    /// Whether to download the repository's adapter even if it also has a whole model.
    requires_adapter: bool,
}

impl<'a> Downloader<'a> {
    fn new(config: &'a HubConfig, model_id: ModelId<'a>, progress: Option<ProgressCallback>) -> Self {
        let client = HubClient::new(config, model_id);
        let cache = RepositoryCache::new(&config.cache_directory, model_id.repository);
        Self { config, model_id, progress: progress.unwrap_or_default(), client, cache, requires_adapter: false }
    }

    /// Updates the cached model and returns its path. If the update fails, falls back to a complete cached revision.
    fn resolve_model(&self, validate: Validator) -> Result<PathBuf> {
        let cached_commit = self.cache.resolve_revision(self.model_id.revision);
        let Some(cached_path) = self.find_cached_model(&cached_commit) else {
            return self.update_model(false, validate);
        };
        if !self.config.is_offline {
            match self.update_model(true, validate) {
                result @ (Ok(_) | Err(Error::Cancelled(_))) => return result,
                Err(error) => tracing::warn!("using cached revision {cached_commit}, since the update failed: {error}"),
            }
        }
        Ok(cached_path)
    }

    /// Returns the snapshot directory if it has a config and all weight files, or else a complete GGUF model in it.
    fn find_cached_model(&self, commit: &str) -> Option<PathBuf> {
        let snapshot_directory = self.cache.get_snapshot_directory(commit);
        let files = list_files(&snapshot_directory, MAX_SEARCH_DEPTH);
        if self.selects_adapter(&files) {
            return snapshot_directory.join(ADAPTER_WEIGHTS_FILE).exists().then_some(snapshot_directory);
        }
        let has_weights = list_weight_files(&snapshot_directory)
            .inspect_err(|error| tracing::debug!(%error, "the cached shard index is unusable"))
            .is_ok_and(|weight_files| weight_files.iter().all(|file| files.contains(file)));
        if self.model_id.gguf_type.is_none() && has_weights && snapshot_directory.join(CONFIG_FILE).exists() {
            return Some(snapshot_directory);
        }

        let parts = GgufVariants::from_files(&files).select_files(self.model_id.gguf_type)?;
        parts.iter().all(|part| files.contains(part)).then(|| snapshot_directory.join(&parts[0]))
    }

    /// Downloads the revision's missing files. Safetensors weights are preferred unless a GGUF type was requested.
    fn update_model(&self, is_cached: bool, validate: Validator) -> Result<PathBuf> {
        let info = self.fetch_revision_info(is_cached).map_err(|error| self.convert_error(error))?;
        let files = info.list_files();
        let path = if self.selects_adapter(&files) {
            self.fetch_adapter(&info.commit, &files)?
        } else if has_safetensors_model(&files) && self.model_id.gguf_type.is_none() {
            self.fetch_safetensors_model(&info.commit, &files, validate)?
        } else {
            self.fetch_gguf_model(&info.commit, &files, validate)?
        };

        // The ref is updated last, so that an interrupted update leaves the previous snapshot in use.
        self.cache.update_ref(self.model_id.revision, &info.commit)?;
        Ok(path)
    }

    /// Returns whether the adapter among a repository's `files` is to be used.
    fn selects_adapter(&self, files: &[String]) -> bool {
        self.requires_adapter || (self.model_id.gguf_type.is_none() && has_only_adapter(files))
    }

    fn fetch_revision_info(&self, is_cached: bool) -> DownloadResult<RevisionInfo> {
        let timeout = self.config.metadata_timeout;
        if self.config.is_offline {
            Err(DownloadError::Offline)
        } else if is_cached {
            self.client.fetch_revision_info(timeout.min(UPDATE_CHECK_TIMEOUT))
        } else {
            Backoff::new(self.config.initial_backoff).run_with_retries(|| self.client.fetch_revision_info(timeout))
        }
    }

    fn fetch_safetensors_model(&self, commit: &str, files: &[String], validate: Validator) -> Result<PathBuf> {
        self.require_listed(files, CONFIG_FILE)?;
        let small_files = [CONFIG_FILE, INDEX_FILE, MODELOPT_FILE, KQUANT_FILE, HADAMARD_FILE, MODEL_CARD_FILE];
        let small_files = small_files.into_iter().chain(SENTENCE_TRANSFORMERS_FILES).chain(LICENSE_FILES);
        self.fetch_listed_files(commit, files, small_files)?;
        self.fetch_tokenizer_files(commit, files)?;

        let directory = self.cache.get_snapshot_directory(commit);
        let weight_files = Vec::from_iter(list_weight_files(&directory)?);
        self.fetch_weight_files(commit, &weight_files, files, || {
            validate(RemoteModel::Safetensors { directory: &directory })
        })?;
        Ok(directory)
    }

    /// Downloads a PEFT adapter. Its weights come last, because they mark the snapshot as complete.
    fn fetch_adapter(&self, commit: &str, files: &[String]) -> Result<PathBuf> {
        let adapter_files = [ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE];
        adapter_files.iter().try_for_each(|name| self.require_listed(files, name))?;
        self.fetch_tokenizer_files(commit, files)?;
        self.fetch_listed_files(commit, files, adapter_files)?;
        Ok(self.cache.get_snapshot_directory(commit))
    }

    /// Downloads the tokenizer and the chat templates. A native vocabulary is needed only without a `tokenizer.json`.
    fn fetch_tokenizer_files(&self, commit: &str, files: &[String]) -> Result<()> {
        self.fetch_listed_files(commit, files, TOKENIZER_FILES)?;
        if !files.iter().any(|file| file == "tokenizer.json") {
            self.fetch_listed_files(commit, files, VOCABULARY_FILES)?;
        }
        let chat_templates = files.iter().map(String::as_str).filter(|file| is_named_chat_template(file));
        self.fetch_listed_files(commit, files, chat_templates)
    }

    /// Downloads each of `names` that is among `listed_files`.
    fn fetch_listed_files<'b>(
        &self,
        commit: &str,
        listed_files: &[String],
        names: impl IntoIterator<Item = &'b str>,
    ) -> Result<()> {
        let mut listed_names = names.into_iter().filter(|name| listed_files.iter().any(|file| file == name));
        listed_names.try_for_each(|name| self.fetch_file(commit, name).map(drop))
    }

    fn require_listed(&self, listed_files: &[String], name: &str) -> Result<()> {
        match listed_files.iter().any(|file| file == name) {
            true => Ok(()),
            false => Err(self.convert_error(DownloadError::FileNotFound(name.into()))),
        }
    }

    /// Downloads every part of the requested GGUF variant, and returns the path of the first part.
    fn fetch_gguf_model(&self, commit: &str, files: &[String], validate: Validator) -> Result<PathBuf> {
        let variants = GgufVariants::from_files(files);
        let parts = variants.select_files(self.model_id.gguf_type).ok_or_else(|| self.make_variant_error(&variants))?;
        let fetch_header = &|| self.fetch_gguf_header(commit, &parts);
        self.fetch_weight_files(commit, &parts, files, || validate(RemoteModel::Gguf { fetch_header }))?;
        Ok(self.cache.get_snapshot_directory(commit).join(&parts[0]))
    }

    /// Downloads the missing `weight_files`, provided that all are among `listed_files` and that `validate` succeeds.
    fn fetch_weight_files(
        &self,
        commit: &str,
        weight_files: &[String],
        listed_files: &[String],
        validate: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let directory = self.cache.get_snapshot_directory(commit);
        if weight_files.iter().all(|file| directory.join(file).exists()) {
            return Ok(());
        }
        weight_files.iter().try_for_each(|file| self.require_listed(listed_files, file))?;
        validate()?;
        weight_files.iter().try_for_each(|file| self.fetch_file(commit, file).map(drop))
    }

    /// Returns the snapshot path of `file_name` at `commit`. A cached file needs no request.
    fn fetch_file(&self, commit: &str, file_name: &str) -> Result<PathBuf> {
        let path = self.cache.get_snapshot_directory(commit).join(file_name);
        if !path.exists() {
            let file = RemoteFile { commit, name: file_name };
            self.add_to_snapshot(file, &path).map_err(|error| self.convert_error(error))?;
        }
        Ok(path)
    }

    fn fetch_file_metadata(&self, file: RemoteFile) -> DownloadResult<FileMetadata> {
        Backoff::new(self.config.initial_backoff).run_with_retries(|| self.client.fetch_file_metadata(file))
    }

    fn add_to_snapshot(&self, file: RemoteFile, snapshot_path: &Path) -> DownloadResult<()> {
        if self.config.is_offline {
            return Err(DownloadError::Offline);
        }
        let metadata = self.fetch_file_metadata(file)?;
        let etag = &metadata.etag;
        let blob_path = self.cache.get_blob_path(etag);
        let report_progress = |downloaded_bytes| {
            Progress::from_counts(Stage::Downloading, downloaded_bytes, metadata.byte_count.unwrap_or(0))
                .with_file_name(file.name)
                .report_to(self.progress.as_fn())
        };

        let lock_path = self.cache.get_lock_path(etag);
        let lock = BlobLock::acquire(&lock_path, &blob_path, self.config.lock_timeout, || report_progress(0))?;
        let write_heartbeat = || lock.iter().for_each(BlobLock::write_heartbeat);
        // The previous holder of the lock may have downloaded the file.
        if snapshot_path.exists() {
            return Ok(());
        }

        // Another revision may share the blob. `huggingface_hub` does not verify every blob that it writes.
        if !is_blob_valid(&blob_path, &metadata, &write_heartbeat).in_cache(&blob_path)? {
            // Without the lock, a process-specific partial file keeps concurrent downloads apart.
            let partial_file_tag = if lock.is_some() { "lowbit".into() } else { format!("lowbit-{}", process::id()) };
            let transfer = Transfer {
                client: &self.client,
                config: self.config,
                file,
                metadata: &metadata,
                partial_file: PartialFile::new(&blob_path, &partial_file_tag),
                report_progress: &report_progress,
                write_heartbeat: &write_heartbeat,
            };
            transfer.download_to(&blob_path)?;
        }
        self.cache.link_blob(etag, file.commit, file.name)
    }

    fn make_variant_error(&self, variants: &GgufVariants) -> Error {
        let repository = self.model_id.repository;
        let hint = format!("write {repository}:TYPE, with one of {}", variants.format_labels());
        let message = match self.model_id.gguf_type {
            None if variants.is_empty() => format!(
                "the repository has no {WEIGHTS_FILE}, {INDEX_FILE} or GGUF model; PyTorch files are not supported"
            ),
            Some(_) if variants.is_empty() => "the repository has no GGUF model, so its name takes no :TYPE".into(),
            None => format!("the repository has several GGUF models; {hint}"),
            Some(requested) => format!("the repository has no unique GGUF model {requested:?}; {hint}"),
        };
        Error::Hub { name: repository.into(), message, source: None }
    }

    fn convert_error(&self, error: DownloadError) -> Error {
        match error {
            DownloadError::Cancelled(cancellation) => cancellation,
            _ => Error::Hub {
                name: self.model_id.repository.into(),
                message: error.to_string(),
                source: Some(error.into()),
            },
        }
    }
}

fn is_named_chat_template(file: &str) -> bool {
    file.split_once('/').is_some_and(|(directory, name)| {
        directory == CHAT_TEMPLATE_DIRECTORY && name.ends_with(".jinja") && is_safe_path_component(name)
    })
}

/// Whether `blob_path` exists and matches `metadata`: its checksum, or its size if the ETag is opaque.
fn is_blob_valid(blob_path: &Path, metadata: &FileMetadata, on_read: &dyn Fn()) -> io::Result<bool> {
    if !blob_path.exists() {
        return Ok(false);
    }
    if is_checksum(&metadata.etag) {
        return matches_checksum(blob_path, &metadata.etag, on_read);
    }
    let actual_bytes = blob_path.metadata()?.len();
    Ok(metadata.byte_count.is_none_or(|expected_bytes| actual_bytes == expected_bytes))
}
