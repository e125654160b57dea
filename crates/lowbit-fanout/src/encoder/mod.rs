//! A text embedding model that is compatible with sentence-transformers: tokenization, batching and pooling.

mod config;
mod loader;
mod network;

use std::borrow::Cow;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lowbit_compute::{CpuOptions, Crew, EncoderOps, ScratchPool};
use lowbit_formats::{Error, InFile, Progress, ProgressCallback, Result, Stage};
use lowbit_storage::hub::{self, RemoteModel};
use lowbit_text::Tokenizer;
use rayon::prelude::*;

use crate::vectors::{Vectors, normalize};
use config::{EncoderConfig, MODULES_FILE, Pooling, SPECIAL_TOKEN_COUNT};
use network::Network;

/// The name of the default encoder on the Hugging Face Hub.
pub const DEFAULT_ENCODER: &str = "sentence-transformers/all-MiniLM-L6-v2";
/// The Hub organization of a model name that has none.
const DEFAULT_ORGANIZATION: &str = "sentence-transformers";
/// The approximate number of tokens in one forward pass on one CPU core.
const BATCH_TOKENS_PER_CORE: usize = 384;
/// A typical token length, for estimating the token count of a text before tokenizing it.
const TYPICAL_BYTES_PER_TOKEN: usize = 4;
/// An overestimate of the token length, for choosing how much of a long text to tokenize.
const PREFIX_BYTES_PER_TOKEN: usize = 8;
/// The approximate number of forward passes per thread between two progress reports.
const BATCHES_PER_PROGRESS_REPORT: usize = 32;
/// The approximate number of forward passes per thread in a slice. With fewer, threads idle at the end of each slice.
const BATCHES_PER_SLICE: usize = 4;

/// A BERT or MPNet model with its pooling. A text's embedding is independent of the batch and of the thread count.
pub struct Encoder {
    directory: PathBuf,
    config: EncoderConfig,
    tokenizer: Tokenizer,
    thread_pool: Arc<rayon::ThreadPool>,
    /// The target number of tokens in one forward pass.
    batch_token_count: usize,
    forward: Box<ForwardFunction>,
}

/// [`Network::forward`] with the device type erased.
type ForwardFunction = dyn Fn(&[Vec<u32>]) -> Result<Vec<f32>> + Send + Sync;

/// The result of [`Encoder::embed`].
pub struct Embeddings {
    /// One vector for each text.
    pub vectors: Vectors,
    /// The number of texts that were truncated to [`Encoder::max_sequence_length`] tokens.
    pub truncated_count: usize,
    /// The total number of tokens after truncation.
    pub token_count: usize,
}

impl Encoder {
    /// Loads an encoder on the CPU. `name` is a directory, or a model on the Hugging Face Hub, which is downloaded if it
    /// is not cached.
    pub fn load(name: &str, options: &CpuOptions, progress: Option<ProgressCallback>) -> Result<Self> {
        Self::load_on(name, Crew::new(options)?, progress)
    }

    /// Loads an encoder on the device of `crew`. `name` is as in [`Self::load`].
    pub fn load_on<D: EncoderOps + 'static>(
        name: &str,
        crew: Crew<D>,
        progress: Option<ProgressCallback>,
    ) -> Result<Self> {
        let is_unqualified = !name.contains(['/', '\\']) && !Path::new(name).exists();
        let name = if is_unqualified { &format!("{DEFAULT_ORGANIZATION}/{name}") } else { name };
        let directory = hub::resolve_model(name, progress, &|model| check_remote_encoder(name, model))?;
        let directory = std::path::absolute(&directory).in_file(&directory)?;

        let thread_pool = crew.pool().clone();
        let (network, tokenizer) = thread_pool
            .install(|| rayon::join(|| Network::load(crew.device(), &directory), || open_tokenizer(&directory)));
        let network = network?;
        let tokenizer = tokenizer?;

        let config = network.config.clone();
        let max_activation_width = config.intermediate_size.max(3 * config.hidden_size);
        let batch_token_count = crew.compute_batch_size(BATCH_TOKENS_PER_CORE, max_activation_width);
        let scratch_pool = ScratchPool::default();
        let forward = Box::new(move |sequences: &[_]| {
            scratch_pool.with_scratch(|activations| network.forward(crew.device(), sequences, activations))
        });
        Ok(Self { directory, config, tokenizer, thread_pool, batch_token_count, forward })
    }

    /// Returns whether `name` is recognizable as an encoder without loading it: a directory with a `modules.json`, or a
    /// Hub model of the sentence-transformers organization.
    pub fn is_encoder_name(name: &str) -> bool {
        name.split_once('/').is_some_and(|(organization, _)| organization == DEFAULT_ORGANIZATION)
            || !name.is_empty() && Path::new(name).join(MODULES_FILE).exists()
    }

    /// The absolute path of the model directory.
    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The dimension of the embeddings.
    pub fn dimension(&self) -> usize {
        self.config.hidden_size
    }

    /// The number of tokens that longer texts are truncated to.
    pub fn max_sequence_length(&self) -> usize {
        self.config.max_sequence_length
    }

    /// Embeds each of `texts`.
    pub fn embed(&self, texts: &[impl AsRef<str> + Sync]) -> Result<Embeddings> {
        self.embed_with_progress(texts, |_| ControlFlow::Continue(()))
    }

    /// Embeds each of `texts`, and periodically calls `on_progress`. If that returns `Break`, the result is
    /// [`Error::Cancelled`].
    pub fn embed_with_progress<T: AsRef<str> + Sync>(
        &self,
        texts: &[T],
        mut on_progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Embeddings> {
        let max_length = self.max_sequence_length();
        let mut values = Vec::with_capacity(texts.len() * self.dimension());
        let mut truncated_count = 0;
        let mut token_count = 0;
        for chunk in self.split_by_batch_count(texts, BATCHES_PER_PROGRESS_REPORT) {
            let mut sequences: Vec<_> = self
                .thread_pool
                .install(|| chunk.par_iter().map(|text| self.tokenize_prefix(text.as_ref())).collect::<Result<_>>())?;
            for token_ids in sequences.iter_mut().filter(|token_ids| token_ids.len() > max_length) {
                // Truncation keeps the final special token.
                token_ids.drain(max_length - 1..token_ids.len() - 1);
                truncated_count += 1;
            }
            token_count += sequences.iter().map(Vec::len).sum::<usize>();

            values.extend(self.embed_sequences(&sequences)?);
            let completed_count = values.len() / self.dimension();
            Progress::from_counts(Stage::Embedding, completed_count as u64, texts.len() as u64)
                .report_to(&mut on_progress)?;
        }

        let vectors = Vectors::new(values, self.dimension())
            .map_err(|error| Error::file(&self.directory, format!("the encoder's arithmetic overflowed: {error}")))?;
        Ok(Embeddings { vectors, truncated_count, token_count })
    }

    /// Splits `texts` into the shortest slices that keep every thread busy, for a caller that interleaves other work.
    pub fn split_into_slices<'a, T: AsRef<str>>(&self, texts: &'a [T]) -> impl Iterator<Item = &'a [T]> {
        self.split_by_batch_count(texts, BATCHES_PER_SLICE)
    }

    /// Splits `texts` into chunks of about `batch_count` forward passes per thread.
    fn split_by_batch_count<'a, T: AsRef<str>>(
        &self,
        texts: &'a [T],
        batch_count: usize,
    ) -> impl Iterator<Item = &'a [T]> {
        let max_length = self.max_sequence_length();
        let estimate_token_count =
            move |text: &T| (text.as_ref().len() / TYPICAL_BYTES_PER_TOKEN + SPECIAL_TOKEN_COUNT).min(max_length);
        let token_count = batch_count * self.batch_token_count * self.thread_pool.current_num_threads();
        split_by_size(texts, token_count, estimate_token_count)
    }

    /// Like [`Self::embed_with_progress`], but a text that is empty or only whitespace gets a zero vector, which a
    /// search never returns.
    pub fn embed_documents(
        &self,
        texts: &[impl AsRef<str>],
        on_progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Embeddings> {
        let indexed_texts = texts.iter().map(AsRef::as_ref).enumerate();
        let (indices, non_empty_texts): (Vec<_>, Vec<_>) =
            indexed_texts.filter(|(_, text)| !text.trim().is_empty()).unzip();
        let embeddings = self.embed_with_progress(&non_empty_texts, on_progress)?;
        Ok(Embeddings { vectors: embeddings.vectors.scatter_rows(&indices, texts.len()), ..embeddings })
    }

    /// Tokenizes all of `text`, or a prefix that ends at whitespace and exceeds the maximum sequence length.
    fn tokenize_prefix(&self, text: &str) -> Result<Vec<u32>> {
        let mut min_prefix_bytes = PREFIX_BYTES_PER_TOKEN * self.max_sequence_length();
        loop {
            let whitespace_offset = text.bytes().skip(min_prefix_bytes).position(|byte| byte == b' ' || byte == b'\n');
            let prefix = &text[..whitespace_offset.map_or(text.len(), |offset| min_prefix_bytes + offset)];
            let input = if self.config.lowercases_input { prefix.to_lowercase().into() } else { Cow::from(prefix) };
            let token_ids = self.tokenizer.encode(&input)?;
            if whitespace_offset.is_none() || token_ids.len() > self.max_sequence_length() {
                return Ok(token_ids);
            }
            min_prefix_bytes = 2 * prefix.len();
        }
    }

    /// Returns `[sequence_count, hidden_size]`. The sequences run in parallel batches of similar token count, which are
    /// small enough that every thread gets one.
    fn embed_sequences(&self, sequences: &[Vec<u32>]) -> Result<Vec<f32>> {
        let token_count = sequences.iter().map(Vec::len).sum::<usize>();
        let tokens_per_batch = token_count.div_ceil(self.thread_pool.current_num_threads()).min(self.batch_token_count);
        let batches = Vec::from_iter(split_by_size(sequences, tokens_per_batch, Vec::len));

        let embed_batch = |batch| (self.forward)(batch).map(|hidden_states| self.pool_tokens(batch, &hidden_states));
        let outputs = self.thread_pool.install(|| batches.into_par_iter().map(embed_batch).collect::<Result<Vec<_>>>());
        Ok(outputs?.concat())
    }

    /// Reduces `[token_count, hidden_size]` hidden states to `[sequence_count, hidden_size]` embeddings.
    fn pool_tokens(&self, sequences: &[Vec<u32>], hidden_states: &[f32]) -> Vec<f32> {
        let EncoderConfig { hidden_size, pooling, normalizes_output, .. } = self.config;
        let mut rows = hidden_states.chunks(hidden_size);
        let mut embeddings = vec![0.0; sequences.len() * hidden_size];
        for (embedding, token_ids) in embeddings.chunks_mut(hidden_size).zip(sequences) {
            for (position, row) in rows.by_ref().take(token_ids.len()).enumerate() {
                let channels = embedding.iter_mut().zip(row);
                match pooling {
                    Pooling::Mean => channels.for_each(|(output, value)| *output += value / token_ids.len() as f32),
                    Pooling::Cls | Pooling::Max if position == 0 => embedding.copy_from_slice(row),
                    Pooling::Max => channels.for_each(|(output, value)| *output = output.max(*value)),
                    Pooling::Cls => {}
                }
            }
            if normalizes_output {
                normalize(embedding);
            }
        }
        embeddings
    }
}

/// Rejects the Hub model `name` before its weights are downloaded, unless its config and its tokenizer are supported.
fn check_remote_encoder(name: &str, model: RemoteModel) -> Result<()> {
    let RemoteModel::Safetensors { directory } = model else {
        return Err(Error::file(name, "an encoder needs safetensors weights, and this is a GGUF model"));
    };
    EncoderConfig::read(directory)?;
    open_tokenizer(directory).map(drop)
}

fn open_tokenizer(model_directory: &Path) -> Result<Tokenizer> {
    let tokenizer = Tokenizer::open(model_directory)?;
    if tokenizer.encode("")?.len() != SPECIAL_TOKEN_COUNT {
        let message = "its tokenizer must add one special token before a text and one after";
        return Err(Error::file(model_directory, message));
    }
    Ok(tokenizer)
}

/// Splits `items` into consecutive chunks. Each chunk ends with the item that brings its total size to `target_size`.
fn split_by_size<T>(mut items: &[T], target_size: usize, get_size: impl Fn(&T) -> usize) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let mut total_size = 0;
        let last_index = items.iter().position(|item| {
            total_size += get_size(item);
            total_size >= target_size
        });
        let item_count = last_index.map_or(items.len(), |index| index + 1);
        items.split_off(..item_count).filter(|chunk| !chunk.is_empty())
    })
}
