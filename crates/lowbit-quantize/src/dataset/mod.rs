//! The token chunks that a job calibrates on, and the held-out chunks that it is evaluated on.

mod file;
mod generate;

use lowbit_compute::Device;
use lowbit_formats::{Error, ProgressCallback, Result};
use lowbit_llm::ModelFiles;
use lowbit_storage::resume::ResumeCheckpoint;
use lowbit_text::{Tokenizer, find_tokenizer_file};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::evaluation::{CHUNK_LENGTH, split_into_chunks};
use crate::recipe::{Calibration, Effort, Recipe};
pub use file::read_calibration_file;
use generate::TextGenerator;

/// Prose, code and dialogue that is never used for calibration.
const HELD_OUT_TEXT: &str = include_str!("held_out.txt");
const NORMAL_EFFORT_CHUNK_COUNT: usize = 32;
const HIGH_EFFORT_CHUNK_COUNT: usize = 96;
const HELD_OUT_CHUNK_COUNT: usize = 3;
/// Differs from the seeds that generate calibration text, which count up from zero.
const HELD_OUT_SEED: u64 = u64::MAX;
/// The second half of a chunk is scored, and needs at least one predicting token and its next token.
const MIN_CHUNK_LENGTH: usize = 4;

/// Chunks of token IDs, all of the same length.
pub struct Dataset {
    /// Tokens per chunk.
    pub chunk_length: usize,
    pub calibration_chunks: Vec<Vec<u32>>,
    pub held_out_chunks: Vec<Vec<u32>>,
    /// The number of calibration chunks that the model has yet to generate.
    pending_chunk_count: usize,
    /// Without a tokenizer, random tokens replace the built-in prompts and the held-out text.
    tokenizer: Option<Tokenizer>,
}

impl Dataset {
    /// Reads, tokenizes and validates all text except what [`Self::generate_pending_chunks`] adds later.
    pub fn load(source: &ModelFiles, recipe: &Recipe) -> Result<Self> {
        let chunk_length = CHUNK_LENGTH.min(source.config.get_max_sublayer_tokens());
        if chunk_length < MIN_CHUNK_LENGTH {
            let message =
                format!("the context length is {chunk_length}, but evaluation requires at least {MIN_CHUNK_LENGTH}");
            return Err(Error::file(&source.path, message));
        }
        let requested_chunk_count = match recipe.effort {
            Effort::Normal => NORMAL_EFFORT_CHUNK_COUNT,
            Effort::High => HIGH_EFFORT_CHUNK_COUNT,
        };

        let tokenizer = load_optional_tokenizer(source, matches!(recipe.calibration, Calibration::File(_)))?;

        let mut calibration_chunks = Vec::new();
        if let Calibration::File(path) = &recipe.calibration
            && let Some(tokenizer) = &tokenizer
        {
            let token_ids = file::tokenize_file(path, source, tokenizer, requested_chunk_count * chunk_length)?;
            calibration_chunks = split_into_chunks(tokenizer, &token_ids, chunk_length)?;
            if calibration_chunks.is_empty() {
                let message = format!(
                    "the text has {} tokens, but calibration requires at least {chunk_length}",
                    token_ids.len()
                );
                return Err(Error::file(path, message));
            }
        }

        let vocab_size = source.config.vocab_size;
        let held_out_chunks = build_held_out_chunks(tokenizer.as_ref(), vocab_size, chunk_length)?;
        let mut token_ids = calibration_chunks.iter().chain(&held_out_chunks).flatten();
        if let Some(token_id) = token_ids.find(|&&token_id| token_id as usize >= vocab_size) {
            let message = format!("the tokenizer produced token ID {token_id}, but vocab_size is {vocab_size}");
            return Err(Error::file(&source.path, message));
        }

        let generates_text = recipe.is_calibrated() && (calibration_chunks.is_empty() || recipe.effort == Effort::High);
        let pending_chunk_count =
            if generates_text { requested_chunk_count.saturating_sub(calibration_chunks.len()) } else { 0 };
        Ok(Self { chunk_length, calibration_chunks, held_out_chunks, pending_chunk_count, tokenizer })
    }

    /// Returns the number of calibration tokens, including those that are yet to be generated.
    pub fn count_calibration_tokens(&self) -> usize {
        (self.calibration_chunks.len() + self.pending_chunk_count) * self.chunk_length
    }

    /// Generates the remaining calibration chunks, if there are any, by running `source` on `device`.
    pub fn generate_pending_chunks<D: Device>(
        &mut self,
        device: D,
        source: &ModelFiles,
        checkpoint: &mut ResumeCheckpoint,
        progress: &ProgressCallback,
    ) -> Result<()> {
        if self.pending_chunk_count > 0 {
            let generator = TextGenerator::new(source, self.tokenizer.as_ref(), self.chunk_length)?;
            self.calibration_chunks.extend(generator.generate_chunks(
                device,
                self.pending_chunk_count,
                checkpoint,
                progress,
            )?);
            self.pending_chunk_count = 0;
        }
        Ok(())
    }
}

/// Tokenizes [`HELD_OUT_TEXT`]. Uses random tokens if there is no tokenizer or the text is shorter than a chunk.
fn build_held_out_chunks(
    tokenizer: Option<&Tokenizer>,
    vocab_size: usize,
    chunk_length: usize,
) -> Result<Vec<Vec<u32>>> {
    let mut chunks = match tokenizer {
        Some(tokenizer) => split_into_chunks(tokenizer, &tokenizer.encode(HELD_OUT_TEXT)?, chunk_length)?,
        None => Vec::new(),
    };
    if chunks.is_empty() {
        let mut rng = ChaCha8Rng::seed_from_u64(HELD_OUT_SEED);
        chunks.resize_with(HELD_OUT_CHUNK_COUNT, || {
            (0..chunk_length).map(|_| rng.random_range(0..vocab_size as u32)).collect()
        });
    }
    chunks.truncate(HELD_OUT_CHUNK_COUNT * CHUNK_LENGTH / chunk_length);
    Ok(chunks)
}

/// Loads the tokenizer of `source`. Unless it `is_required`, a model may have none, or only an unsupported native
/// vocabulary file, which is still copied to the output.
fn load_optional_tokenizer(source: &ModelFiles, is_required: bool) -> Result<Option<Tokenizer>> {
    match find_tokenizer_file(source.get_tokenizer_directory()) {
        None if !is_required => Ok(None),
        Some(path) if !is_required && !path.ends_with("tokenizer.json") => Ok(source
            .load_tokenizer()
            .inspect_err(|error| tracing::warn!("quantizing without a tokenizer: {error}"))
            .ok()),
        _ => source.load_tokenizer().map(Some),
    }
}
