//! Causal attention for a block of queries that share a KV head, so that they read each key and value only once.

use std::mem::take;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};

use super::KV_SPLIT_TOKENS;
use super::block_indexer::BlockSelection;
use super::inputs::HeadReader;
use super::kv_layout::{KvHead, KvHeadMut, compute_page_bytes};
use super::softmax::OnlineSoftmaxState;
use super::tile::{AttentionTile, Scratch, TILE_QUERIES, quantize_queries};
use crate::cpu::Cpu;
use crate::cpu::buffer::grow_scratch;
use crate::cpu::matmul::Operand;
use crate::cpu::page::KvPage;
use crate::cpu::rope::apply_rope;
use crate::cpu::simd::{F32x16, LANES, Simd};
use crate::{Attention, GqaCacheShape, PAGE_TOKENS};

/// Consecutive tokens of one sequence and one KV head. Its rows are indexed by `[token, query head of the group]`.
pub struct QueryBlock<'a> {
    pub layer: &'a Attention<'a, Cpu>,
    pub queries: &'a HeadReader<'a>,
    pub pages: &'a [Arc<KvPage>],
    /// The keys of block-sparse attention, for a block of one token. Keys are then numbered within the selection.
    pub selection: Option<&'a BlockSelection>,
    pub kv_head: usize,
    /// Positions of the tokens in their sequence.
    pub positions: Range<usize>,
    /// Input row of the first token.
    pub input_row: usize,
    /// Row of the first token in the RoPE table.
    pub rope_row: usize,
    /// Output row of the first token.
    pub output_row: usize,
}

impl QueryBlock<'_> {
    /// Returns the number of query heads per KV head.
    fn group_size(&self) -> usize {
        self.layer.head_count / self.layer.cache.kv_head_count
    }

    pub fn row_count(&self) -> usize {
        self.positions.len() * self.group_size()
    }

    pub fn head_vector_count(&self) -> usize {
        self.layer.cache.head_dim.div_ceil(LANES)
    }

    /// Returns the token of `row`, relative to the block's first token.
    pub fn get_token(&self, row: usize) -> usize {
        row / self.group_size()
    }

    /// Returns the query head of `row`.
    pub fn get_head_index(&self, row: usize) -> usize {
        self.kv_head * self.group_size() + row % self.group_size()
    }

    /// Returns the key positions that at least one of `rows` attends to.
    fn get_visible_keys(&self, rows: &Range<usize>) -> Range<usize> {
        if let Some(selection) = self.selection {
            return 0..selection.key_count;
        }
        let get_key_end = |row: usize| self.positions.start + self.get_token(row) + 1;
        let start = self.layer.sliding_window.map_or(0, |window| get_key_end(rows.start).saturating_sub(window));
        start..get_key_end(rows.end - 1)
    }

    /// Returns the indices of the KV splits that contain the block's visible keys.
    pub fn get_kv_splits(&self) -> Range<usize> {
        let keys = self.get_visible_keys(&(0..self.row_count()));
        keys.start / KV_SPLIT_TOKENS..keys.end.div_ceil(KV_SPLIT_TOKENS)
    }

    /// Sets `state` to the block's attention over `kv_splits`.
    #[inline(never)]
    pub fn compute_attention<S: Simd, V: Operand>(
        &self,
        simd: S,
        kv_splits: Range<usize>,
        scratch: &mut Scratch,
        state: &mut OnlineSoftmaxState,
    ) {
        self.load_queries(simd.to_base(), scratch);
        quantize_queries::<_, V>(simd.to_base(), self.row_count(), self.head_vector_count(), scratch);

        state.reset(self.row_count(), self.head_vector_count());
        let mut gathered_pages = take(&mut scratch.gathered_pages);
        for split in kv_splits {
            let gathered =
                self.selection.map(|selection| self.gather_split::<V>(selection, split, &mut gathered_pages));
            for first_row in (0..self.row_count()).step_by(TILE_QUERIES) {
                let rows = first_row..self.row_count().min(first_row + TILE_QUERIES);
                let visible = self.get_visible_keys(&rows);
                let keys = visible.start.max(split * KV_SPLIT_TOKENS)..visible.end.min((split + 1) * KV_SPLIT_TOKENS);
                if !keys.is_empty() {
                    self.compute_tile::<S, V>(simd, rows, keys, gathered, scratch);
                    state.merge(simd.to_base(), first_row, &scratch.tile_state);
                }
            }
        }
        scratch.gathered_pages = gathered_pages;
    }

    /// Copies the queries to `scratch.heads`, and applies the query norm, RoPE and the score scale.
    fn load_queries<S: Simd>(&self, simd: S, scratch: &mut Scratch) {
        let layer = self.layer;
        let queries = grow_scratch(&mut scratch.heads, self.row_count() * self.head_vector_count());
        for (row, query) in queries.chunks_exact_mut(self.head_vector_count()).enumerate() {
            let token = self.get_token(row);
            let query = self.queries.read_head(simd, self.input_row + token, self.get_head_index(row), query);
            let cos_sin = layer.rope_table.map(|table| table.row(self.rope_row + token)).unwrap_or_default();
            let position = self.positions.start + token;
            let position_scale = layer.query_scaling.map_or(1.0, |scaling| scaling.compute_scale(position));
            apply_rope(simd, query, cos_sin, layer.rope_style, layer.scale * position_scale);
        }
    }

    /// Returns the shape of the pages of [`Self::gather_split`], which hold one KV head.
    fn get_gathered_shape(&self) -> GqaCacheShape {
        GqaCacheShape::new(1, 1, self.layer.cache.head_dim)
    }

    /// Copies the keys and values of one KV split of `selection` into consecutive pages in `scratch`, and returns them.
    fn gather_split<'b, V: Operand>(
        &self,
        selection: &BlockSelection,
        split: usize,
        scratch: &'b mut Vec<F32x16>,
    ) -> &'b [V] {
        let Attention { cache, layer_index, .. } = *self.layer;
        let block_size = cache.indexer.expect("only a layer with an indexer has a selection").block_size;
        let shape = self.get_gathered_shape();
        let page_size = compute_page_bytes::<V>(shape) / size_of::<F32x16>();
        let pages = grow_scratch(scratch, KV_SPLIT_TOKENS / PAGE_TOKENS * page_size);

        let blocks_by_page = selection.blocks[split * KV_SPLIT_TOKENS / block_size..].chunks(PAGE_TOKENS / block_size);
        for (page, blocks) in pages.chunks_exact_mut(page_size).zip(blocks_by_page) {
            for mut destination in KvHeadMut::<V>::split_layer(cast_slice_mut(page), shape, 0) {
                destination.clear_scales();
                for (slot, &block) in (0..).step_by(block_size).zip(blocks) {
                    let position = block as usize * block_size;
                    let page = self.pages[position / PAGE_TOKENS].as_vectors();
                    let source = KvHead::from_page(page, cache, layer_index, self.kv_head);
                    destination.copy_tokens(slot, &source, position % PAGE_TOKENS, block_size);
                }
            }
        }
        cast_slice(pages)
    }

    /// Sets `scratch.tile_state` to the attention of `rows` over `keys`, which lie within one KV split. They are read
    /// from `gathered` if it is set.
    fn compute_tile<S: Simd, V: Operand>(
        &self,
        simd: S,
        rows: Range<usize>,
        keys: Range<usize>,
        gathered: Option<&[V]>,
        scratch: &mut Scratch,
    ) {
        let Attention { cache, layer_index, .. } = *self.layer;
        let first_page = keys.start / PAGE_TOKENS;
        let end_page = keys.end.div_ceil(PAGE_TOKENS);
        let first_key = first_page * PAGE_TOKENS;
        let get_head = |page_index: usize| match gathered {
            // A page of one head has the layout of one layer of a page, so the page index serves as the layer index.
            Some(pages) => KvHead::from_page(pages, self.get_gathered_shape(), page_index - first_page, 0),
            None => KvHead::from_page(self.pages[page_index].as_vectors(), cache, layer_index, self.kv_head),
        };
        let pages = (first_page..end_page).map(get_head);
        // Only the first tile of a split reads it from memory, so only that tile prefetches.
        let should_prefetch = rows.start == 0 && gathered.is_none();
        let next_pages = should_prefetch.then(|| (end_page..self.pages.len()).map(get_head));

        let apply_mask = |row: usize, scores: &mut [f32]| {
            let visible = self.get_visible_keys(&(row..row + 1));
            let start = visible.start.saturating_sub(first_key).min(scores.len());
            let end = visible.end.saturating_sub(first_key).min(scores.len());
            scores[..start].fill(f32::NEG_INFINITY);
            scores[end..].fill(f32::NEG_INFINITY);
        };
        let tile = AttentionTile {
            rows,
            key_count: keys.end - first_key,
            query_vector_count: self.head_vector_count(),
            value_vector_count: self.head_vector_count(),
        };
        tile.compute_attention(simd, pages, next_pages, apply_mask, scratch);
    }
}
