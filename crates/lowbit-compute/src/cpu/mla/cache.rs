//! The layout of an MLA cache page: `[layers, tokens]` entries of a latent followed by its RoPE key, then
//! `[indexers, tokens]` entries of an indexer key. Each entry is padded to whole vectors, so that any token's entry can
//! be gathered.

use std::sync::Arc;

use bytemuck::must_cast;

use crate::cpu::buffer::{Buffer, copy_padded, grow_scratch};
use crate::cpu::norm::apply_rms_norm;
use crate::cpu::page::{CacheVector, KvPage};
use crate::cpu::rope::apply_rope;
use crate::cpu::simd::{F32x16, LANES, Simd, kernel};
use crate::cpu::step::{PageWrite, borrow_written_pages};
use crate::cpu::{Cpu, Workspace};
use crate::{Indexer, LatentAttention, MlaCacheShape, PAGE_TOKENS, Step};

/// The location in a page of one layer's entries, or of one indexer's.
#[derive(Clone, Copy)]
pub struct CacheSection {
    /// Offset from the start of the page, in vectors.
    offset: usize,
    pub entry_vector_count: usize,
}

impl CacheSection {
    pub fn for_layer(shape: MlaCacheShape, layer_index: usize) -> Self {
        let entry_vector_count = (shape.kv_lora_rank + shape.qk_rope_head_dim).div_ceil(LANES);
        Self { offset: layer_index * PAGE_TOKENS * entry_vector_count, entry_vector_count }
    }

    pub fn for_indexer(shape: MlaCacheShape, indexer_index: usize) -> Self {
        let entry_vector_count = shape.index_head_dim.div_ceil(LANES);
        let layers_end = Self::for_layer(shape, shape.layer_count).offset;
        Self { offset: layers_end + indexer_index * PAGE_TOKENS * entry_vector_count, entry_vector_count }
    }

    /// Converts the entries at `positions` to f32 and writes them consecutively to `output`.
    pub fn gather_entries<S: Simd, V: CacheVector>(
        self,
        simd: S,
        pages: &[Arc<KvPage>],
        positions: impl Iterator<Item = usize>,
        output: &mut [F32x16],
    ) {
        kernel!(simd, {
            for (position, output) in positions.zip(output.chunks_exact_mut(self.entry_vector_count)) {
                let page = pages[position / PAGE_TOKENS].as_vectors::<V>();
                let entry = &page[self.offset + position % PAGE_TOKENS * self.entry_vector_count..];
                for (output, stored) in output.iter_mut().zip(entry) {
                    *output = must_cast(stored.to_f32(simd));
                }
            }
        });
    }

    fn write_entry<S: Simd, V: CacheVector>(self, simd: S, page: &mut KvPage, slot: usize, entry: &[F32x16]) {
        kernel!(simd, {
            let destination = &mut page.as_vectors_mut()[self.offset + slot * self.entry_vector_count..];
            for (stored, values) in destination.iter_mut().zip(entry) {
                *stored = V::from_f32(simd, simd.load(values));
            }
        });
    }
}

pub fn compute_page_bytes<V: CacheVector>(shape: MlaCacheShape) -> usize {
    CacheSection::for_indexer(shape, shape.indexer_count).offset * size_of::<V>()
}

/// Normalizes and rotates the new tokens' latents and keys in `compressed`, and writes them to their pages.
pub fn write_new_tokens<S: Simd, V: CacheVector>(
    simd: S,
    workspace: &mut Workspace,
    layer: &LatentAttention<Cpu>,
    compressed: &Buffer,
    step: &mut Step<Cpu>,
) {
    let MlaCacheShape { kv_lora_rank, qk_rope_head_dim, index_head_dim, .. } = layer.cache;
    let mut writes = borrow_written_pages(step);
    workspace.pool.for_each(&mut workspace.scratch, &mut writes, |scratch, PageWrite { page, slots, first_row }| {
        for (slot, row) in slots.clone().zip(*first_row..) {
            let (input, indexer_input) =
                compressed.row(row)[layer.q_lora_rank..].split_at(kv_lora_rank + qk_rope_head_dim);
            let cos_sin = layer.rope_table.row(row);

            let section = CacheSection::for_layer(layer.cache, layer.layer_index);
            let entry = grow_scratch(&mut scratch.mla.head, section.entry_vector_count);
            let (latent, k_rope) = copy_padded(input, entry).split_at_mut(kv_lora_rank);
            apply_rms_norm(simd, layer.latent_norm, &input[..kv_lora_rank], latent);
            apply_rope(simd, k_rope, cos_sin, layer.rope_style, 1.0);
            section.write_entry::<S, V>(simd, page, slot, entry);

            if let Some(indexer) = &layer.indexer {
                let section = CacheSection::for_indexer(layer.cache, indexer.cache_index);
                let entry = grow_scratch(&mut scratch.mla.head, section.entry_vector_count);
                let key = copy_padded(&indexer_input[..index_head_dim], entry);
                normalize_indexer_key(indexer, key);
                apply_rope(simd, &mut key[..qk_rope_head_dim], cos_sin, layer.rope_style, 1.0);
                section.write_entry::<S, V>(simd, page, slot, entry);
            }
        }
    });
}

/// Applies the indexer's LayerNorm to `key` in place.
fn normalize_indexer_key(indexer: &Indexer<Cpu>, key: &mut [f32]) {
    let mean = key.iter().sum::<f32>() / key.len() as f32;
    let variance = key.iter().map(|value| (value - mean).powi(2)).sum::<f32>() / key.len() as f32;
    let inverse_std = (variance + indexer.key_norm.epsilon).sqrt().recip();
    for ((value, weight), bias) in key.iter_mut().zip(indexer.key_norm.weight.row(0)).zip(indexer.key_bias.row(0)) {
        *value = (*value - mean) * inverse_std * weight + bias;
    }
}
