//! Attention metadata: the positions, block tables, slot mapping and work list of a batch. It is built and uploaded
//! once per [`Step`](lowbit_compute::Step), for all layers of a KV cache group.
//!
//! Prefill has many queries, so one block handles all the keys of a query. Decode uses split-KV to fill the GPU: the
//! keys are divided into **splits** at fixed positions, and [`merge`](super::merge) combines their results.

use cubecl::prelude::*;
use lowbit_compute::{PAGE_TOKENS, Sequence};
use lowbit_formats::Result;

use crate::Gpu;
use crate::buffer::CachedIndexBuffer;
use crate::launch::kernel_params;
use crate::page_pool::PagePool;

pub const KV_SPLIT_TOKENS: usize = 4 * PAGE_TOKENS;
const WORDS_PER_TOKEN: usize = 6;
const WORDS_PER_TASK: usize = 4;

kernel_params! {
    pub struct AttentionMetadata / AttentionMetadataArgs {
        /// A [`TokenMetadata`] for each input row, then each sequence's block table, then each [`AttentionTask`].
        words: Box<[u32]>,
        /// The index in `words` of the first task.
        task_offset: usize,
    }
}

#[derive(CubeType)]
pub struct TokenMetadata {
    pub position: usize,
    /// The index in [`AttentionMetadata::words`] of the block table of the token's sequence.
    pub block_table_offset: usize,
    pub output_row: usize,
    /// The number of KV splits, or zero if the token has no output row.
    pub split_count: usize,
    /// The index of the token's first partial result, if it has several splits.
    pub first_partial: usize,
    /// The KV cache slot that the token's key and value are written to.
    pub slot: usize,
}

impl TokenMetadata {
    /// The order matches [`AttentionMetadata::load_token`].
    fn to_words(&self) -> [usize; WORDS_PER_TOKEN] {
        [self.position, self.block_table_offset, self.output_row, self.split_count, self.first_partial, self.slot]
    }
}

/// The work of one block per KV head: a range of queries from consecutive tokens of one sequence, and one KV split.
#[derive(CubeType)]
pub struct AttentionTask {
    /// The input row of the sequence's first token that has an output row.
    pub base_row: usize,
    /// Queries are numbered token by token from `base_row`, with `group_size` of them per token.
    pub first_query: usize,
    pub query_count: usize,
    pub split: usize,
}

impl AttentionTask {
    /// The order matches [`AttentionMetadata::load_task`].
    fn to_words(&self) -> [usize; WORDS_PER_TASK] {
        [self.base_row, self.first_query, self.query_count, self.split]
    }
}

#[cube]
impl AttentionMetadata {
    fn load_word(&self, index: usize) -> usize {
        self.words[index] as usize
    }

    pub fn load_token(&self, row: usize) -> TokenMetadata {
        let offset = row * WORDS_PER_TOKEN;
        TokenMetadata {
            position: self.load_word(offset),
            block_table_offset: self.load_word(offset + 1),
            output_row: self.load_word(offset + 2),
            split_count: self.load_word(offset + 3),
            first_partial: self.load_word(offset + 4),
            slot: self.load_word(offset + 5),
        }
    }

    pub fn load_task(&self, index: usize) -> AttentionTask {
        let offset = self.task_offset + index * WORDS_PER_TASK;
        AttentionTask {
            base_row: self.load_word(offset),
            first_query: self.load_word(offset + 1),
            query_count: self.load_word(offset + 2),
            split: self.load_word(offset + 3),
        }
    }

    /// Returns the KV cache slot of `position` in the sequence of `token`.
    pub fn lookup_slot(&self, token: &TokenMetadata, position: usize) -> usize {
        self.load_word(token.block_table_offset + position / PAGE_TOKENS) * PAGE_TOKENS + position % PAGE_TOKENS
    }
}

impl AttentionMetadataArgs<'_> {
    /// Drops the first `task_count` tasks.
    pub fn skip_tasks(self, task_count: usize) -> Self {
        Self { task_offset: self.task_offset + task_count * WORDS_PER_TASK, ..self }
    }
}

/// How queries are partitioned into tasks.
#[derive(Clone, Copy)]
pub struct QueryTiling {
    /// Query heads per KV head.
    pub group_size: usize,
    pub queries_per_task: usize,
    /// The maximum number of keys per token, if an indexer selects them.
    pub max_key_count: Option<usize>,
}

/// The uploaded metadata of a batch, with the totals that the host needs to size launches and buffers. Each batch
/// reuses the device memory of the previous one, unless it needs more.
#[derive(Default)]
pub struct AttentionBatch {
    words: CachedIndexBuffer,
    task_offset: usize,
    /// The number of input rows.
    pub row_count: usize,
    pub task_count: usize,
    pub output_count: usize,
    /// The total number of splits, over the tokens that have more than one.
    pub partial_count: usize,
    /// The length of the longest sequence, including its new tokens.
    pub max_sequence_length: usize,
    pub max_keys_per_task: usize,
    pub max_queries_per_task: usize,
    /// The [`PagePool::relocation_count`] for which the block tables and slots are valid.
    pub(crate) relocation_count: u64,
}

impl AttentionBatch {
    pub(crate) fn to_kernel_args<'a>(&'a self, gpu: &'a Gpu) -> AttentionMetadataArgs<'a> {
        AttentionMetadataArgs { words: self.words.get_memory(gpu), task_offset: self.task_offset }
    }

    /// Builds and uploads the metadata for causal attention over `sequences`.
    pub(crate) fn upload_causal(
        &mut self,
        gpu: &Gpu,
        pool: &PagePool,
        sequences: &[Sequence<Gpu>],
        tiling: QueryTiling,
    ) -> Result<()> {
        let row_count: usize = sequences.iter().map(|sequence| sequence.new_token_count).sum();
        let mut tokens = Vec::new();
        let mut block_tables = Vec::new();
        let mut tasks = Vec::new();
        let mut output_count = 0;
        let mut partial_count = 0;
        let mut max_sequence_length = 0;
        let mut max_keys_per_task = 0;

        for sequence in sequences {
            let length = sequence.cached_token_count + sequence.new_token_count;
            let pages = &sequence.pages[..length.div_ceil(PAGE_TOKENS)];
            assert!(sequence.output_count <= sequence.new_token_count);
            assert!(pages.iter().all(|page| pool.contains_page(page)));

            let block_table_offset = row_count * WORDS_PER_TOKEN + block_tables.len();
            block_tables.extend(pages.iter().map(|page| page.index()));
            max_sequence_length = max_sequence_length.max(length);

            // An empty split contributes exactly zero, so every token of a sequence can use the last token's count.
            let key_count = length.min(tiling.max_key_count.unwrap_or(length));
            let split_count = if sequence.is_prefill { 1 } else { key_count.div_ceil(KV_SPLIT_TOKENS) };
            max_keys_per_task = max_keys_per_task.max(if split_count > 1 { KV_SPLIT_TOKENS } else { key_count });

            for position in sequence.cached_token_count..length {
                let has_output = position + sequence.output_count >= length;
                let split_count = if has_output { split_count } else { 0 };
                tokens.push(TokenMetadata {
                    position,
                    block_table_offset,
                    output_row: output_count,
                    split_count,
                    first_partial: partial_count,
                    slot: pages[position / PAGE_TOKENS].index() * PAGE_TOKENS + position % PAGE_TOKENS,
                });
                output_count += split_count.min(1);
                partial_count += if split_count > 1 { split_count } else { 0 };
            }

            // Later queries have more keys, so the reverse order schedules the longest tasks first.
            let base_row = tokens.len() - sequence.output_count;
            let total_query_count = sequence.output_count * tiling.group_size;
            for first_query in (0..total_query_count).step_by(tiling.queries_per_task).rev() {
                let query_count = tiling.queries_per_task.min(total_query_count - first_query);
                tasks.extend((0..split_count).map(|split| AttentionTask { base_row, first_query, query_count, split }));
            }
        }

        self.output_count = output_count;
        self.partial_count = partial_count;
        self.max_sequence_length = max_sequence_length;
        self.max_keys_per_task = max_keys_per_task;
        self.relocation_count = pool.relocation_count;
        self.upload_metadata(gpu, &tokens, &block_tables, &tasks)
    }

    /// Builds and uploads the metadata for `row_count` queries that each attend to the keys in slots `0..key_count`.
    pub(crate) fn upload_bidirectional(
        &mut self,
        gpu: &Gpu,
        row_count: usize,
        key_count: usize,
        queries_per_task: usize,
    ) -> Result<()> {
        let tokens = Vec::from_iter((0..row_count).map(|output_row| TokenMetadata {
            position: key_count - 1,
            block_table_offset: row_count * WORDS_PER_TOKEN,
            output_row,
            split_count: 1,
            first_partial: 0,
            slot: 0,
        }));
        let block_table = Vec::from_iter(0..key_count.div_ceil(PAGE_TOKENS));
        let tasks = Vec::from_iter((0..row_count).step_by(queries_per_task).map(|first_query| AttentionTask {
            base_row: 0,
            first_query,
            query_count: queries_per_task.min(row_count - first_query),
            split: 0,
        }));

        self.output_count = row_count;
        self.partial_count = 0;
        self.max_sequence_length = key_count;
        self.max_keys_per_task = key_count;
        self.upload_metadata(gpu, &tokens, &block_table, &tasks)
    }

    fn upload_metadata(
        &mut self,
        gpu: &Gpu,
        tokens: &[TokenMetadata],
        block_tables: &[usize],
        tasks: &[AttentionTask],
    ) -> Result<()> {
        self.row_count = tokens.len();
        self.task_count = tasks.len();
        self.max_queries_per_task = tasks.iter().map(|task| task.query_count).max().unwrap_or(0);
        self.task_offset = tokens.len() * WORDS_PER_TOKEN + block_tables.len();

        let token_words = tokens.iter().flat_map(TokenMetadata::to_words);
        let task_words = tasks.iter().flat_map(AttentionTask::to_words);
        let words = token_words.chain(block_tables.iter().copied()).chain(task_words);
        self.words.upload_indices(gpu, &Vec::from_iter(words.map(|word| word as u32)))?;
        Ok(())
    }
}
