//! The keys of a block-sparse indexer in a GQA page. They follow the KV heads of all layers, and each layer has:
//!
//! - the key of each token, `[tokens, head_dim]`, so that a block can be completed after a rollback to any position;
//! - the key of each complete block, `[head_dim, blocks]`, so that scoring has one block per lane;
//! - the quantization scale of each block's key.

use bytemuck::{cast_slice, cast_slice_mut, must_cast};

use super::quantize;
use crate::cpu::matmul::{I16x32, Operand};
use crate::cpu::page::{CacheVector, F16x16, KvPage};
use crate::cpu::simd::{F32x16, LANES, Simd, kernel};
use crate::{BlockIndexerShape, GqaCacheShape, PAGE_TOKENS};

/// The storage type of block keys. Rounding changes which blocks are selected, so it is never int8.
pub trait BlockKeyVector: Operand {
    /// The storage type of token keys.
    type TokenKeyVector: CacheVector;
}

impl BlockKeyVector for F32x16 {
    type TokenKeyVector = F32x16;
}

impl BlockKeyVector for I16x32 {
    type TokenKeyVector = F16x16;
}

/// The location in a page of one layer's indexer keys. Sizes are in 64-byte vectors.
#[derive(Clone, Copy)]
pub struct IndexSection {
    /// Distance from the start of the section to the end of the page.
    distance_to_end: usize,
    token_keys_size: usize,
    block_keys_size: usize,
    /// Number of vectors in a key of `head_dim` floats.
    pub head_vector_count: usize,
    /// Number of vectors that hold one value per block of a page.
    pub block_vector_count: usize,
}

/// The keys of the blocks of one page.
pub struct BlockKeys<'a, K> {
    /// Shape `[head_dim, block_vector_count]`.
    pub keys: &'a [K],
    /// Shape `[block_vector_count]`. They are 1 for f32 keys.
    pub scales: &'a [F32x16],
}

/// Returns the number of bytes that the indexer keys of all layers add to a page.
pub fn compute_index_bytes<K: BlockKeyVector>(cache: GqaCacheShape) -> usize {
    let first_section = cache.indexer.map(|shape| IndexSection::new::<K>(shape, cache.layer_count));
    first_section.map_or(0, |section| section.distance_to_end * size_of::<F32x16>())
}

impl IndexSection {
    /// Locates the section that is followed by `remaining_layer_count - 1` others.
    pub fn new<K: BlockKeyVector>(shape: BlockIndexerShape, remaining_layer_count: usize) -> Self {
        assert!(shape.block_size.is_multiple_of(2) && PAGE_TOKENS.is_multiple_of(shape.block_size));
        let head_vector_count = shape.head_dim.div_ceil(LANES);
        let block_vector_count = (PAGE_TOKENS / shape.block_size).div_ceil(LANES);
        let token_keys_size = PAGE_TOKENS * head_vector_count * size_of::<K::TokenKeyVector>() / size_of::<F32x16>();
        let block_keys_size = head_vector_count * LANES / K::VALUES_PER_LANE * block_vector_count;
        let distance_to_end = remaining_layer_count * (token_keys_size + block_keys_size + block_vector_count);
        Self { distance_to_end, token_keys_size, block_keys_size, head_vector_count, block_vector_count }
    }

    /// Returns the vectors of `page` from the start of this section.
    fn get_vectors(self, page: &KvPage) -> &[F32x16] {
        let vectors = page.as_vectors();
        &vectors[vectors.len() - self.distance_to_end..]
    }

    fn get_vectors_mut(self, page: &mut KvPage) -> &mut [F32x16] {
        let vectors = page.as_vectors_mut();
        let start = vectors.len() - self.distance_to_end;
        &mut vectors[start..]
    }

    pub fn get_block_keys<K: BlockKeyVector>(self, page: &KvPage) -> BlockKeys<'_, K> {
        let (keys, scales) = self.get_vectors(page)[self.token_keys_size..].split_at(self.block_keys_size);
        BlockKeys { keys: cast_slice(keys), scales: &scales[..self.block_vector_count] }
    }

    pub fn write_token_key<S: Simd, K: BlockKeyVector>(self, simd: S, page: &mut KvPage, slot: usize, key: &[F32x16]) {
        let token_keys = cast_slice_mut::<_, K::TokenKeyVector>(self.get_vectors_mut(page));
        kernel!(simd, {
            for (stored, values) in token_keys[slot * key.len()..].iter_mut().zip(key) {
                *stored = CacheVector::from_f32(simd, simd.load(values));
            }
        });
    }

    /// Sets `mean` to the mean of the `block_size` token keys of block `block_index` of `page`.
    pub fn average_token_keys<S: Simd, K: BlockKeyVector>(
        self,
        simd: S,
        page: &KvPage,
        block_index: usize,
        block_size: usize,
        mean: &mut [F32x16],
    ) {
        let token_keys = cast_slice::<_, K::TokenKeyVector>(self.get_vectors(page));
        let block_keys = &token_keys[block_index * block_size * mean.len()..][..block_size * mean.len()];
        kernel!(simd, {
            let weight = simd.splat((block_size as f32).recip());
            mean.fill(F32x16::default());
            for key in block_keys.chunks_exact(mean.len()) {
                for (mean, stored) in mean.iter_mut().zip(key) {
                    *mean = must_cast(simd.mul_add(stored.to_f32(simd), weight, simd.load(mean)));
                }
            }
        });
    }

    /// Writes the `key` of block `block_index` of `page`. Quantization overwrites `key`.
    pub fn write_block_key<S: Simd, K: BlockKeyVector>(
        self,
        simd: S,
        page: &mut KvPage,
        block_index: usize,
        key: &mut [F32x16],
    ) {
        let (keys, scales) = self.get_vectors_mut(page)[self.token_keys_size..].split_at_mut(self.block_keys_size);
        kernel!(simd, {
            let mut scale = 1.0;
            if const { K::IS_QUANTIZED } {
                scale = quantize::quantize_to_i16(simd, key);
                quantize::pack_i16(simd, key);
            }
            cast_slice_mut::<_, f32>(scales)[block_index] = scale;
            let rows = cast_slice_mut::<_, u32>(keys).chunks_exact_mut(self.block_vector_count * LANES);
            for (row, element) in rows.zip(cast_slice::<_, u32>(key)) {
                row[block_index] = *element;
            }
        });
    }
}
