//! The indexer of block-sparse attention: it caches a key for each block of tokens, and selects the top-k blocks for
//! each query.

use std::sync::Arc;

use bytemuck::{cast_slice, must_cast};

use super::index_cache::{BlockKeyVector, BlockKeys, IndexSection};
use super::inputs::HeadReader;
use super::tile::{Scratch, quantize_queries};
use super::top_k::{ScoredPosition, select_top_k};
use crate::cpu::buffer::{Buffer, copy_padded, grow_scratch};
use crate::cpu::matmul::Matmul;
use crate::cpu::norm::apply_rms_norm;
use crate::cpu::page::KvPage;
use crate::cpu::rope::apply_rope;
use crate::cpu::simd::{LANES, Simd, kernel};
use crate::cpu::step::{PageWrite, borrow_written_pages};
use crate::cpu::{Cpu, Workspace};
use crate::{Attention, BlockIndexer, BlockIndexerShape, HeadColumns, PAGE_TOKENS, Step};

/// The keys that one token attends to.
#[derive(Default)]
pub struct BlockSelection {
    /// The selected blocks in ascending order, followed by the token's own block if that is incomplete. It is empty if
    /// the token attends to all earlier tokens.
    pub blocks: Vec<u32>,
    /// Number of visible keys in `blocks`.
    pub key_count: usize,
}

/// The indexer of one layer in one step.
struct IndexerOperands<'a> {
    layer: &'a Attention<'a, Cpu>,
    indexer: &'a BlockIndexer<'a, Cpu>,
    shape: BlockIndexerShape,
    section: IndexSection,
    qkv: &'a Buffer,
    columns: HeadColumns,
}

/// A token that needs an attention output.
struct SelectionTask<'a> {
    pages: &'a [Arc<KvPage>],
    position: usize,
    input_row: usize,
    selection: BlockSelection,
}

/// Caches the new tokens' indexer keys, and returns the selection of each output row.
pub fn select_blocks<S: Simd, K: BlockKeyVector>(
    simd: S,
    workspace: &mut Workspace,
    layer: &Attention<Cpu>,
    indexer: &BlockIndexer<Cpu>,
    qkv: &Buffer,
    step: &mut Step<Cpu>,
) -> Vec<BlockSelection> {
    let shape = layer.cache.indexer.expect("a layer with an indexer has a cache for its keys");
    let columns = layer.compute_columns().indexer_heads.expect("a layer with an indexer has columns for it");
    let section = IndexSection::new::<K>(shape, layer.cache.layer_count - layer.layer_index);
    let operands = IndexerOperands { layer, indexer, shape, section, qkv, columns };
    let Workspace { pool, scratch, .. } = workspace;

    pool.for_each(scratch, &mut borrow_written_pages(step), |scratch, write| {
        operands.write_keys::<_, K>(simd.to_base(), write, &mut scratch.attention);
    });

    let mut tasks = Vec::new();
    for (sequence, queries) in step.sequences.iter().zip(&step.metadata.queries) {
        for (position, input_row) in queries.positions.clone().zip(queries.input_row..) {
            tasks.push(SelectionTask { pages: sequence.pages, position, input_row, selection: Default::default() });
        }
    }
    pool.for_each(scratch, &mut tasks, |scratch, task| operands.select::<S, K>(simd, task, &mut scratch.attention));
    tasks.into_iter().map(|task| task.selection).collect()
}

impl IndexerOperands<'_> {
    /// Writes the key of each new token of a page, and that of each block that one of them completes.
    fn write_keys<S: Simd, K: BlockKeyVector>(&self, simd: S, write: &mut PageWrite, scratch: &mut Scratch) {
        let Self { layer, indexer, section, .. } = *self;
        let BlockIndexerShape { head_dim, block_size } = self.shape;
        let keys = HeadReader::new(self.qkv, self.columns, None);
        let key_and_mean = grow_scratch(&mut scratch.heads, 2 * section.head_vector_count);
        let (key, mean) = key_and_mean.split_at_mut(section.head_vector_count);

        for (slot, row) in write.slots.clone().zip(write.first_row..) {
            keys.read_head(simd, row, indexer.head_count, key);
            section.write_token_key::<S, K>(simd, write.page, slot, key);
            if (slot + 1).is_multiple_of(block_size) {
                section.average_token_keys::<S, K>(simd, write.page, slot / block_size, block_size, mean);
                let mean = &cast_slice::<_, f32>(mean)[..head_dim];
                let channels = copy_padded(mean, key);
                apply_rms_norm(simd, indexer.key_norm, mean, channels);
                if let Some(table) = indexer.block_rope_table {
                    apply_rope(simd, channels, table.row(row), layer.rope_style, 1.0);
                }
                section.write_block_key::<S, K>(simd, write.page, slot / block_size, key);
            }
        }
    }

    /// Sets the selection of `task`, unless it has at most `top_k` complete blocks.
    fn select<S: Simd, K: BlockKeyVector>(&self, simd: S, task: &mut SelectionTask, scratch: &mut Scratch) {
        let top_k = self.indexer.top_k;
        let block_size = self.shape.block_size;
        let complete_block_count = (task.position + 1) / block_size;
        if complete_block_count <= top_k {
            return;
        }

        self.load_queries::<_, K>(simd.to_base(), task.input_row, scratch);
        scratch.candidates.clear();
        for page in &task.pages[..(complete_block_count * block_size).div_ceil(PAGE_TOKENS)] {
            self.score_page(simd, &self.section.get_block_keys::<K>(page), scratch);
        }
        select_top_k(&mut scratch.candidates[..complete_block_count], top_k, &mut task.selection.blocks);

        let tail_length = (task.position + 1) % block_size;
        task.selection.blocks.extend((tail_length > 0).then_some(complete_block_count as u32));
        task.selection.key_count = top_k * block_size + tail_length;
    }

    /// Sets `scratch.heads` to the query heads of `row`, as the left operand of a matmul with block keys.
    fn load_queries<S: Simd, K: BlockKeyVector>(&self, simd: S, row: usize, scratch: &mut Scratch) {
        let head_count = self.indexer.head_count;
        let vector_count = self.section.head_vector_count;
        let reader = HeadReader::new(self.qkv, self.columns, Some(self.indexer.query_norm));
        let queries = grow_scratch(&mut scratch.heads, head_count * vector_count);
        for (head_index, query) in queries.chunks_exact_mut(vector_count).enumerate() {
            let query = reader.read_head(simd, row, head_index, query);
            if let Some(table) = self.layer.rope_table {
                apply_rope(simd, query, table.row(row), self.layer.rope_style, 1.0);
            }
        }
        quantize_queries::<S, K>(simd, head_count, vector_count, scratch);
    }

    /// Appends the score of each block of a page to `scratch.candidates`. That of an incomplete block is arbitrary.
    fn score_page<S: Simd, K: BlockKeyVector>(&self, simd: S, blocks: &BlockKeys<K>, scratch: &mut Scratch) {
        let IndexSection { head_vector_count, block_vector_count, .. } = self.section;
        let head_count = self.indexer.head_count;
        let blocks_per_page = PAGE_TOKENS / self.shape.block_size;
        let Scratch { heads: queries, query_scales, scores: dots, candidates, .. } = scratch;

        // dots: [heads, blocks]
        let dots = grow_scratch(dots, head_count * block_vector_count);
        Matmul::new(head_count, cast_slice(queries), head_vector_count * LANES, blocks.keys, block_vector_count)
            .compute_into(simd, dots);

        let simd = simd.to_base();
        kernel!(simd, {
            for (column, key_scales) in blocks.scales.iter().enumerate() {
                let mut sums = simd.splat(0.0);
                for head_index in 0..head_count {
                    let stored = &dots[head_index * block_vector_count + column];
                    let dot = if const { K::IS_QUANTIZED } {
                        simd.mul(simd.int_to_f32(simd.load_int(stored)), simd.splat(query_scales[head_index]))
                    } else {
                        simd.load(stored)
                    };
                    sums = simd.add(sums, simd.max(simd.splat(0.0), dot));
                }
                let scores: [f32; LANES] = must_cast(simd.mul(sums, simd.load(key_scales)));
                for &score in &scores[..blocks_per_page.min(LANES)] {
                    candidates.push(ScoredPosition { position: candidates.len() as u32, score });
                }
            }
        });
    }
}
