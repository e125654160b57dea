//! Generates calibration text from built-in prompts, with a round-to-nearest (RTN) NVFP4 copy of the model.

use std::ops::Range;
use std::sync::Arc;

use lowbit_compute::Device;
use lowbit_formats::{ProgressCallback, Result, Stage};
use lowbit_llm::{BatchEntry, Decoder, DecoderOptions, ModelFiles, Phase, Quant, Sequence};
use lowbit_storage::resume::ResumeCheckpoint;
use lowbit_text::{ChatTemplate, Message, Sampler, SamplingParams, Tokenizer};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

/// One prompt per line, with `\n` for a line break.
const PROMPTS: &str = include_str!("prompts.txt");
/// Marks a line of [`PROMPTS`] as a user's chat message. Other lines are raw text to continue.
const USER_MESSAGE_PREFIX: &str = "> ";
/// The maximum KV cache size of one batch of sequences.
const MAX_KV_CACHE_BYTES: usize = 1_200_000_000;

pub struct TextGenerator<'a> {
    source: &'a ModelFiles,
    prompts: Vec<Vec<u32>>,
    eos_token_ids: &'a [u32],
    chunk_length: usize,
}

/// The generation state of one chunk.
struct ChunkState<D: Device> {
    sequence: Sequence<D>,
    sampler: Sampler,
    /// The tokens for the next forward pass.
    pending_token_ids: Vec<u32>,
    /// The index of the current prompt, modulo the prompt count.
    prompt_index: usize,
}

impl<'a> TextGenerator<'a> {
    /// Without a `tokenizer`, each prompt is one random token.
    pub fn new(source: &'a ModelFiles, tokenizer: Option<&'a Tokenizer>, chunk_length: usize) -> Result<Self> {
        let chat_template = source.load_chat_template().unwrap_or_else(|error| {
            tracing::warn!(%error, "generating calibration text without the chat template");
            None
        });
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let prompts = PROMPTS.lines().map(|line| match tokenizer {
            Some(tokenizer) => encode_prompt(&line.replace("\\n", "\n"), tokenizer, chat_template.as_ref()),
            None => Ok(vec![rng.random_range(0..source.config.vocab_size as u32)]),
        });
        let eos_token_ids = tokenizer.map_or(&[][..], Tokenizer::eos_token_ids);
        Ok(Self { source, prompts: prompts.collect::<Result<_>>()?, eos_token_ids, chunk_length })
    }

    /// Generates `chunk_count` chunks. Each depends only on its index, so batching and resuming do not change it.
    pub fn generate_chunks<D: Device>(
        &self,
        device: D,
        chunk_count: usize,
        checkpoint: &mut ResumeCheckpoint,
        progress: &ProgressCallback,
    ) -> Result<Vec<Vec<u32>>> {
        let mut chunks: Vec<Vec<u32>> = checkpoint.load_state()?.state;
        if chunks.len() == chunk_count {
            return Ok(chunks);
        }
        let total_token_count = chunk_count * self.chunk_length;
        progress.report_progress(Stage::Generating, chunks.len() * self.chunk_length, total_token_count)?;

        let kv_bytes_per_chunk = self.chunk_length * self.source.config.compute_kv_bytes_per_token(&device);
        let max_batch_size = (MAX_KV_CACHE_BYTES / kv_bytes_per_chunk).max(1);
        let batch_count = chunk_count.div_ceil(max_batch_size);
        let batch_size = chunk_count.div_ceil(batch_count);

        let options = DecoderOptions { quant: Some(Quant::Nvfp4), ..DecoderOptions::default() };
        let decoder = Decoder::load(Arc::new(device), self.source, options)?;
        while chunks.len() < chunk_count {
            let chunk_indices = chunks.len()..chunk_count.min(chunks.len() + batch_size);
            let completed_token_count = chunks.len() * self.chunk_length;
            let on_progress = |batch_token_count: usize| {
                progress.report_progress(
                    Stage::Generating,
                    completed_token_count + batch_token_count,
                    total_token_count,
                )
            };
            chunks.extend(self.generate_batch(&decoder, chunk_indices, on_progress)?);
            checkpoint.save_state(&chunks, &[])?;
        }
        Ok(chunks)
    }

    /// Generates the chunks at `chunk_indices` together. `on_progress` receives their token count after each step.
    fn generate_batch<D: Device>(
        &self,
        decoder: &Decoder<D>,
        chunk_indices: Range<usize>,
        on_progress: impl Fn(usize) -> Result<()>,
    ) -> Result<Vec<Vec<u32>>> {
        let mut chunks = chunk_indices.map(|index| self.start_chunk(index)).collect::<Result<Vec<ChunkState<D>>>>()?;
        loop {
            let mut unfinished =
                Vec::from_iter(chunks.iter_mut().filter(|chunk| chunk.sequence.token_ids().len() < self.chunk_length));
            if unfinished.is_empty() {
                return Ok(chunks.iter().map(|chunk| chunk.sequence.token_ids().to_vec()).collect());
            }

            // A batch this large is compute-bound, so it uses the prefill kernels.
            let entries = unfinished.iter_mut().map(|ChunkState { sequence, pending_token_ids, .. }| {
                let remaining_count = self.chunk_length - sequence.token_ids().len();
                let token_ids = &pending_token_ids[..pending_token_ids.len().min(remaining_count)];
                BatchEntry { sequence, token_ids, phase: Phase::Prefill, logit_row_count: 1 }
            });
            decoder.step(&mut Vec::from_iter(entries))?;
            unfinished.into_par_iter().try_for_each(|chunk| self.sample_next_token(chunk))?;
            on_progress(chunks.iter().map(|chunk| chunk.sequence.token_ids().len()).sum())?;
        }
    }

    fn start_chunk<D: Device>(&self, chunk_index: usize) -> Result<ChunkState<D>> {
        let params = SamplingParams {
            temperature: 1.0,
            top_k: 1000,
            seed: Some(chunk_index as u64),
            ..SamplingParams::default()
        };
        Ok(ChunkState {
            sequence: Sequence::default(),
            sampler: Sampler::new(&params)?,
            pending_token_ids: self.prompts[chunk_index % self.prompts.len()].clone(),
            prompt_index: chunk_index,
        })
    }

    /// After an EOS token, the chunk continues with a prompt from the other half of the list.
    fn sample_next_token<D: Device>(&self, chunk: &mut ChunkState<D>) -> Result<()> {
        let token_id = chunk.sampler.sample(&mut chunk.sequence.logits().to_vec(), &[])?;
        chunk.pending_token_ids = vec![token_id];
        if self.eos_token_ids.contains(&token_id) {
            chunk.prompt_index += self.prompts.len() / 2 + 1;
            chunk.pending_token_ids.extend(&self.prompts[chunk.prompt_index % self.prompts.len()]);
        }
        Ok(())
    }
}

/// Tokenizes one of [`PROMPTS`]. A user message is formatted as plain text if `chat_template` is absent or rejects a
/// single-turn conversation, since calibration does not depend on the chat format.
fn encode_prompt(prompt: &str, tokenizer: &Tokenizer, chat_template: Option<&ChatTemplate>) -> Result<Vec<u32>> {
    let Some(message) = prompt.strip_prefix(USER_MESSAGE_PREFIX) else {
        return tokenizer.encode(prompt);
    };
    if let Some(chat_template) = chat_template {
        match chat_template.render(&[Message::user(message)]) {
            Ok(rendered) => return tokenizer.encode_rendered(&rendered),
            Err(error) => tracing::debug!(%error, "the chat template rejected a built-in calibration prompt"),
        }
    }
    tokenizer.encode(&format!("Question: {message}\nAnswer:"))
}
