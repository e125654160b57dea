//! Batched prefill and decoding of independent sequences.

use lowbit_formats::{Error, Result};
use lowbit_text::SamplingParams;
use rayon::prelude::*;

use crate::forward::{KvCaches, Workspace};
use crate::model::Model;
use crate::sampling::TokenSampler;

/// Sequences that are decoded together, across the model's threads. No sequence's output depends on the others.
pub struct Batch<'a> {
    model: &'a Model,
    sequence_count: usize,
    /// One partition per thread, so that threads never synchronize within a call.
    partitions: Vec<Partition>,
}

/// The consecutive sequences that one thread owns. Each vector has one element per sequence.
struct Partition {
    /// The index in the batch of the partition's first sequence.
    first_sequence_index: usize,
    caches: Vec<KvCaches>,
    lengths: Vec<usize>,
    samplers: Vec<TokenSampler>,
    /// Between calls, `workspace.hidden_states` holds the final hidden state of each sequence's last token.
    workspace: Workspace,
}

impl Model {
    /// Starts one sequence per prompt. If `sampling` has a seed, sequence `i` samples as it would unbatched with that
    /// seed plus `i`.
    pub fn batch(&self, prompts: &[&[u8]], sampling: &SamplingParams) -> Result<Batch<'_>> {
        let sequence_count = prompts.len();
        let partition_count = sequence_count.min(self.thread_count());
        let create_partition = |index: usize| {
            let sequences = index * sequence_count / partition_count..(index + 1) * sequence_count / partition_count;
            Ok(Partition {
                first_sequence_index: sequences.start,
                caches: vec![self.create_kv_caches(); sequences.len()],
                lengths: vec![0; sequences.len()],
                samplers: sequences.map(|index| TokenSampler::new(sampling, index)).collect::<Result<_>>()?,
                workspace: Workspace::default(),
            })
        };
        let partitions = (0..partition_count).map(create_partition).collect::<Result<_>>()?;

        let mut batch = Batch { model: self, sequence_count, partitions };
        batch.prefill(prompts)?;
        Ok(batch)
    }
}

impl Batch<'_> {
    /// Appends `texts[i]` to sequence `i`. On an error, no sequence is changed.
    pub fn prefill(&mut self, texts: &[&[u8]]) -> Result<()> {
        let model = self.model;
        if texts.len() != self.sequence_count {
            let message = format!("expected {} texts, one per sequence, not {}", self.sequence_count, texts.len());
            return Err(Error::Input(message));
        }
        for (text, length) in texts.iter().zip(self.iter_lengths()) {
            model.check_text("prompt", text)?;
            model.check_length(length, text.len())?;
        }

        self.map_partitions(|partition| partition.prefill(model, &texts[partition.first_sequence_index..]));
        Ok(())
    }

    /// Generates `byte_count` bytes for each sequence, and returns them.
    pub fn generate(&mut self, byte_count: usize) -> Result<Vec<Vec<u8>>> {
        let model = self.model;
        self.iter_lengths().try_for_each(|length| model.check_length(length, byte_count))?;

        let mut outputs = Vec::with_capacity(self.sequence_count);
        for partition_outputs in self.map_partitions(|partition| partition.generate(model, byte_count)) {
            outputs.extend(partition_outputs?);
        }
        Ok(outputs)
    }

    fn iter_lengths(&self) -> impl Iterator<Item = usize> {
        self.partitions.iter().flat_map(|partition| &partition.lengths).copied()
    }

    /// Applies `operation` to the partitions in parallel. A single partition runs on the calling thread.
    fn map_partitions<T: Send>(&mut self, operation: impl Fn(&mut Partition) -> T + Send + Sync) -> Vec<T> {
        match &mut self.partitions[..] {
            [partition] => vec![operation(partition)],
            partitions => self.model.thread_pool.install(|| partitions.par_iter_mut().map(operation).collect()),
        }
    }
}

impl Partition {
    fn prefill(&mut self, model: &Model, texts: &[&[u8]]) {
        let mut last_hidden_states = Vec::new();
        for (index, text) in texts[..self.caches.len()].iter().enumerate() {
            model.prefill(text, &mut self.caches[index], &mut self.workspace, |_| {});
            let hidden_states = &self.workspace.hidden_states;
            last_hidden_states
                .extend_from_slice(&hidden_states[hidden_states.len() - model.shape.hidden_word_count()..]);

            text.iter().for_each(|&byte| self.samplers[index].record_token(byte.into()));
            self.lengths[index] += text.len();
        }
        self.workspace.hidden_states = last_hidden_states;
    }

    fn generate(&mut self, model: &Model, byte_count: usize) -> Result<Vec<Vec<u8>>> {
        let mut outputs = vec![Vec::new(); self.caches.len()];
        let mut token_ids = vec![0; self.caches.len()];
        for _ in 0..byte_count {
            for (index, logits) in model.compute_logits(&mut self.workspace).enumerate() {
                token_ids[index] = self.samplers[index].sample_token(logits)?;
                outputs[index].push(token_ids[index] as u8);
                self.lengths[index] += 1;
            }
            model.forward(&token_ids, &mut self.caches, &mut self.workspace);
        }
        Ok(outputs)
    }
}
