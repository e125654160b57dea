//! The layout of a GQA KV cache page. For each of `[layers, kv_heads]`, it holds the keys, the per-token key and value
//! scales if the cache is quantized, and the values.
//!
//! Keys are `[head_dim, tokens]` and values are `[tokens, head_dim]`, with `head_dim` padded to whole vectors. Both
//! attention matmuls therefore have one output per lane and need no horizontal sums. In a quantized cache, two
//! consecutive rows are interleaved within each lane.
//!
//! A wide head is split into slices of [`SLICE_CHANNELS`] channels, so that the operand of each matmul is contiguous
//! and fits in L1. The values are therefore `[slices, tokens, channels of the slice]`.

use bytemuck::{cast_slice, cast_slice_mut, must_cast};

use super::quantize;
use crate::cpu::matmul::Operand;
use crate::cpu::simd::{F32x16, LANES, Simd, kernel};
use crate::{GqaCacheShape, PAGE_TOKENS};

/// Number of vectors that hold one value per token of a page.
pub const PAGE_VECTORS: usize = PAGE_TOKENS / LANES;

/// Maximum number of channels in a slice of a head.
pub const SLICE_CHANNELS: usize = 128;
/// Number of vectors in a row of the values of a whole slice.
pub const SLICE_WIDTH: usize = SLICE_CHANNELS / LANES;

/// Returns the number of `V` vectors in the keys of a whole slice, which is also that in its values.
pub const fn count_slice_vectors<V: Operand>() -> usize {
    PAGE_VECTORS * SLICE_CHANNELS / V::VALUES_PER_LANE
}

/// Returns the number of `V` vectors in the keys of one head, which is also that in its values.
fn count_data_vectors<V: Operand>(shape: GqaCacheShape) -> usize {
    PAGE_TOKENS * shape.head_dim.div_ceil(LANES) / V::VALUES_PER_LANE
}

/// Returns the number of `V` vectors that the key and value scales of one head occupy.
fn count_scale_vectors<V: Operand>() -> usize {
    if V::IS_QUANTIZED { 2 * PAGE_TOKENS * size_of::<f32>() / size_of::<V>() } else { 0 }
}

fn count_head_vectors<V: Operand>(shape: GqaCacheShape) -> usize {
    2 * count_data_vectors::<V>(shape) + count_scale_vectors::<V>()
}

/// Returns the size of a page, without the keys of any indexer.
pub fn compute_page_bytes<V: Operand>(shape: GqaCacheShape) -> usize {
    shape.layer_count * shape.kv_head_count * count_head_vectors::<V>(shape) * size_of::<V>()
}

/// One KV head of one layer in a page.
#[derive(Clone, Copy)]
pub struct KvHead<'a, V> {
    pub keys: &'a [V],
    /// The key scales followed by the value scales. It is empty for an f32 cache.
    pub scales: &'a [[F32x16; PAGE_VECTORS]],
    pub values: &'a [V],
}

impl<'a, V: Operand> KvHead<'a, V> {
    pub fn from_page(page: &'a [V], shape: GqaCacheShape, layer_index: usize, kv_head: usize) -> Self {
        let data_vector_count = count_data_vectors::<V>(shape);
        let head = &page[(layer_index * shape.kv_head_count + kv_head) * count_head_vectors::<V>(shape)..];
        let (keys, remainder) = head.split_at(data_vector_count);
        let (scales, values) = remainder.split_at(count_scale_vectors::<V>());
        // The Hadamard rotation of an int8 key also fills its padding channels, so those must be read too.
        let keys = if V::IS_INT8 { keys } else { &keys[..shape.head_dim / V::VALUES_PER_LANE * PAGE_VECTORS] };
        Self { keys, scales: cast_slice(scales), values: &values[..data_vector_count] }
    }

    pub fn prefetch_scales<S: Simd>(&self, simd: S) {
        self.scales.as_flattened().iter().for_each(|vector| simd.prefetch(std::ptr::from_ref(vector).cast()));
    }
}

/// A writable [`KvHead`].
pub struct KvHeadMut<'a, V> {
    keys: &'a mut [V],
    scales: &'a mut [f32],
    values: &'a mut [V],
}

/// The quantization scales of one token.
struct TokenScales {
    key: f32,
    value: f32,
}

impl<'a, V: Operand> KvHeadMut<'a, V> {
    /// Returns the KV heads of layer `layer_index` in `page`.
    pub fn split_layer(page: &'a mut [V], shape: GqaCacheShape, layer_index: usize) -> impl Iterator<Item = Self> {
        let heads = page.chunks_exact_mut(count_head_vectors::<V>(shape));
        heads.skip(layer_index * shape.kv_head_count).take(shape.kv_head_count).map(move |head| {
            let (keys, remainder) = head.split_at_mut(count_data_vectors::<V>(shape));
            let (scales, values) = remainder.split_at_mut(count_scale_vectors::<V>());
            Self { keys, scales: cast_slice_mut(scales), values }
        })
    }

    /// Writes one token's `key` and `value` to `slot`. Quantization overwrites both arguments.
    pub fn write_token<S: Simd>(&mut self, simd: S, slot: usize, key: &mut [F32x16], value: &mut [F32x16]) {
        let Self { keys, scales, values } = self;
        kernel!(simd, {
            let token_scales = if const { !V::IS_QUANTIZED } {
                write_column::<u32>(cast_slice_mut(keys), slot, cast_slice(key));
                None
            } else if const { V::IS_INT8 } {
                Some(quantize_int8_token(simd, slot, key, value, cast_slice_mut(keys)))
            } else {
                Some(quantize_int16_token(simd, slot, key, value, cast_slice_mut(keys)))
            };

            // In a quantized cache, a row is shared by the slots `slot` and `slot ^ 1`.
            let slices = values.chunks_mut(count_slice_vectors::<V>());
            for (slice, value) in slices.zip(value.chunks(SLICE_WIDTH)) {
                let row = &mut slice[slot / V::VALUES_PER_LANE * value.len()..][..value.len()];
                if const { !V::IS_QUANTIZED } {
                    row.copy_from_slice(cast_slice(value));
                } else if const { V::IS_INT8 } {
                    write_int8_value(simd, slot, value, cast_slice_mut(row));
                } else {
                    write_int16_value(simd, slot, value, cast_slice_mut(row));
                }
            }

            // A non-finite value scale would give NaN even for queries that mask this token, because 0 * inf is NaN.
            // Storing the NaN in the key scale instead affects only the queries that attend to the token.
            if let Some(token_scales) = token_scales {
                let is_finite = token_scales.value.is_finite();
                scales[slot] = if is_finite { token_scales.key } else { f32::NAN };
                scales[PAGE_TOKENS + slot] = if is_finite { token_scales.value } else { 0.0 };
            }
        });
    }

    /// Zeroes the scales, because those of slots that are never written must be finite.
    pub fn clear_scales(&mut self) {
        self.scales.fill(0.0);
    }

    /// Copies `token_count` tokens from `source_slot` of `source` to `slot`. All three numbers must be even.
    pub fn copy_tokens(&mut self, slot: usize, source: &KvHead<V>, source_slot: usize, token_count: usize) {
        let lane_bytes = size_of::<V>() / LANES;
        let key_rows = cast_slice_mut::<_, u8>(self.keys).chunks_exact_mut(PAGE_TOKENS * lane_bytes);
        let source_key_rows = cast_slice::<_, u8>(source.keys).chunks_exact(PAGE_TOKENS * lane_bytes);
        for (row, source_row) in key_rows.zip(source_key_rows) {
            let lanes = &mut row[slot * lane_bytes..][..token_count * lane_bytes];
            let source_lanes = &source_row[source_slot * lane_bytes..][..token_count * lane_bytes];
            // The usual block of 4 tokens gets a copy of constant length, instead of a call to `memcpy`.
            match token_count {
                4 => lanes[..4 * lane_bytes].copy_from_slice(&source_lanes[..4 * lane_bytes]),
                _ => lanes.copy_from_slice(source_lanes),
            }
        }

        for (scales, source_scales) in self.scales.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().zip(source.scales) {
            let source_scales = &cast_slice::<_, f32>(source_scales)[source_slot..][..token_count];
            scales[slot..][..token_count].copy_from_slice(source_scales);
        }

        let slices = self.values.chunks_mut(count_slice_vectors::<V>());
        for (slice, source_slice) in slices.zip(source.values.chunks(count_slice_vectors::<V>())) {
            let count_vectors = |token_count: usize| token_count * source_slice.len() / PAGE_TOKENS;
            let rows = &source_slice[count_vectors(source_slot)..][..count_vectors(token_count)];
            slice[count_vectors(slot)..][..rows.len()].copy_from_slice(rows);
        }
    }
}

/// Quantizes `key` and `value` to int16 in place, and writes the key to column `slot` of `keys`.
#[inline(always)]
fn quantize_int16_token<S: Simd>(
    simd: S,
    slot: usize,
    key: &mut [F32x16],
    value: &mut [F32x16],
    keys: &mut [u32],
) -> TokenScales {
    let scales =
        TokenScales { key: quantize::quantize_to_i16(simd, key), value: quantize::quantize_to_i16(simd, value) };
    quantize::pack_i16(simd, key);
    write_column(keys, slot, cast_slice(key));
    scales
}

/// Like [`quantize_int16_token`], for int8. The key is Hadamard-rotated first.
#[inline(always)]
fn quantize_int8_token<S: Simd>(
    simd: S,
    slot: usize,
    key: &mut [F32x16],
    value: &mut [F32x16],
    keys: &mut [u16],
) -> TokenScales {
    quantize::apply_hadamard_rotation(simd, key);
    let scales = TokenScales { key: quantize::quantize_to_i8(simd, key), value: quantize::quantize_to_i8(simd, value) };
    for (rows, vector) in keys.chunks_mut(PAGE_TOKENS * LANES / 2).zip(key) {
        write_column(rows, slot, &must_cast::<_, [u16; LANES / 2]>(simd.truncate_to_u8(simd.load_int(vector))));
    }
    scales
}

/// Writes the quantized `value` to the half of each lane of `row` that belongs to `slot`.
#[inline(always)]
fn write_int16_value<S: Simd>(simd: S, slot: usize, value: &[F32x16], row: &mut [F32x16]) {
    let shift = 16 * (slot as u32 % 2);
    for (pairs, value) in row.iter_mut().zip(value) {
        let shifted = simd.shift_left(simd.load_int(value), shift);
        *pairs = must_cast(simd.select(0xFFFF << shift, shifted, simd.load_int(pairs)));
    }
}

/// Like [`write_int16_value`], for int8.
#[inline(always)]
fn write_int8_value<S: Simd>(simd: S, slot: usize, value: &[F32x16], row: &mut [[u16; LANES]]) {
    let shift = 8 * (slot % 2);
    for (pairs, value) in row.iter_mut().zip(value) {
        for (pair, byte) in pairs.iter_mut().zip(simd.truncate_to_u8(simd.load_int(value))) {
            *pair = *pair & 0xFF00 >> shift | u16::from(byte) << shift;
        }
    }
}

/// Writes `column` to column `slot` of `rows`, which has [`PAGE_TOKENS`] columns.
#[inline(always)]
fn write_column<T: Copy>(rows: &mut [T], slot: usize, column: &[T]) {
    for (row, element) in rows.as_chunks_mut::<PAGE_TOKENS>().0.iter_mut().zip(column) {
        row[slot] = *element;
    }
}
