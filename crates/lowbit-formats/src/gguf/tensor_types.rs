//! ggml's tensor types. Each has a function that converts its blocks losslessly to a [`Format`].
//!
//! F32, F16, BF16, Q8_0 and NVFP4 can also be written. Byte offsets follow the block structs of `ggml-common.h`.

use fearless_simd::{Level, dispatch};

use super::codebook_types::{
    unpack_iq1_m, unpack_iq1_s, unpack_iq2_s, unpack_iq2_xs, unpack_iq2_xxs, unpack_iq3_s, unpack_iq3_xxs,
};
use crate::format::Format;
use crate::format::grid::{BlockQuantType, spread_bits, unpack_bit_fields};
use crate::repack::{F16_ONE, RowScales, repack_rows};
use crate::{MatrixInfo, QuantizedRows};

/// A tensor type of a GGUF file.
#[derive(Clone, Copy)]
pub(crate) struct GgmlType {
    pub id: u32,
    pub name: &'static str,
    /// The number of weights in a block.
    pub block_size: usize,
    pub block_bytes: usize,
    pub format: Format,
    /// The constant factor that the type has beyond the integer levels and the scales of `format`.
    pub tensor_scale: f32,
    /// Converts whole rows of blocks to the rows that the [`MatrixInfo`] describes.
    pub convert_rows: fn(Vec<u8>, MatrixInfo) -> QuantizedRows,
}

impl GgmlType {
    const fn with_tensor_scale(self, tensor_scale: f32) -> Self {
        Self { tensor_scale, ..self }
    }

    /// The inverse of `convert_rows`, for a type from [`find_writable_type`]. Each block is its scales, then its codes.
    pub fn serialize_rows(&self, rows: QuantizedRows) -> Vec<u8> {
        let QuantizedRows { mut codes, scales, .. } = rows;
        if self.format.is_float() {
            return codes;
        }
        if self.format == Format::Nvfp4 {
            // In ggml, byte `j` of a 16-weight sub-block holds weights `j` and `j + 8`.
            for sub_block in codes.as_chunks_mut::<8>().0 {
                let get_code = |column: usize| sub_block[column / 2] >> (column % 2 * 4) & 15;
                *sub_block = std::array::from_fn(|j| get_code(j) | get_code(j + 8) << 4);
            }
        }

        let layout = self.format.block_layout();
        let scale_bytes = self.block_size / layout.weight_count * layout.scale_bytes;
        let blocks = scales.chunks_exact(scale_bytes).zip(codes.chunks_exact(self.block_bytes - scale_bytes));
        Vec::from_iter(blocks.flat_map(|(scales, codes)| [scales, codes])).concat()
    }
}

/// Returns the type that `format` is written as, if it can be written.
pub(super) fn find_writable_type(format: Format) -> Option<&'static GgmlType> {
    GGML_TYPES.iter().find(|ggml_type| ggml_type.format == format && Format::RTN_FORMATS.contains(&format))
}

const fn define_float_type(id: u32, name: &'static str, format: Format) -> GgmlType {
    let convert_rows = |codes, info| QuantizedRows { info, codes, scales: Vec::new() };
    GgmlType {
        id,
        name,
        block_size: 1,
        block_bytes: format.block_layout().code_bytes,
        format,
        tensor_scale: 1.0,
        convert_rows,
    }
}

/// Defines a type that `$unpack_block` converts to a [`BlockQuantType`], one block at a time.
macro_rules! define_block_type {
    ($id:literal, $name:literal, $block_size:literal in $block_bytes:literal, $variant:ident, $unpack_block:expr) => {
        GgmlType {
            id: $id,
            name: $name,
            block_size: $block_size,
            block_bytes: $block_bytes,
            format: Format::BlockQuant(BlockQuantType::$variant),
            tensor_scale: 1.0,
            convert_rows: |bytes, info| {
                convert_blocks::<$block_size, $block_bytes>(BlockQuantType::$variant, &bytes, info, $unpack_block)
            },
        }
    };
}

/// The ID of bitnet.cpp's I2_S, which is read in its x86 layout.
pub(crate) const I2_S_TYPE_ID: u32 = 36;
/// The size of the trailer after an I2_S tensor's blocks: an F32 tensor scale and padding.
pub(crate) const I2_S_TRAILER_BYTES: u64 = 32;
/// The ID of F8_E4M3, whose scales are in a separate tensor. It is read as FP8 from safetensors is.
pub(crate) const F8_E4M3_TYPE_ID: u32 = 43;

/// The supported types. Two share ID 42, and are distinguished by the tensor's size.
pub(crate) const GGML_TYPES: [GgmlType; 32] = [
    define_float_type(0, "F32", Format::F32),
    define_float_type(1, "F16", Format::F16),
    define_float_type(30, "BF16", Format::Bf16),
    GgmlType {
        id: 8,
        name: "Q8_0",
        block_size: 32,
        block_bytes: 34,
        format: Format::Int8,
        tensor_scale: 1.0,
        convert_rows: convert_q8_0,
    },
    GgmlType {
        id: 40,
        name: "NVFP4",
        block_size: 64,
        block_bytes: 36,
        format: Format::Nvfp4,
        tensor_scale: 1.0,
        convert_rows: convert_nvfp4,
    },
    define_block_type!(2, "Q4_0", 32 in 18, Q4_0, unpack_legacy_block::<2, 0>),
    define_block_type!(3, "Q4_1", 32 in 20, Q4_1, unpack_legacy_block::<2, 2>),
    define_block_type!(6, "Q5_0", 32 in 22, Q5_0, unpack_legacy_block::<2, 0>),
    define_block_type!(7, "Q5_1", 32 in 24, Q5_1, unpack_legacy_block::<2, 2>),
    define_block_type!(20, "IQ4_NL", 32 in 18, Iq4Nl, unpack_legacy_block::<2, 0>),
    define_block_type!(39, "MXFP4", 32 in 17, Mxfp4, unpack_legacy_block::<1, 0>),
    define_block_type!(10, "Q2_K", 256 in 84, Q2K, unpack_q2_k),
    define_block_type!(11, "Q3_K", 256 in 110, Q3K, unpack_q3_k),
    define_block_type!(12, "Q4_K", 256 in 144, Q4K, unpack_q4_k_or_q5_k),
    define_block_type!(13, "Q5_K", 256 in 176, Q5K, unpack_q4_k_or_q5_k),
    define_block_type!(14, "Q6_K", 256 in 210, Q6K, unpack_q6_k),
    define_block_type!(23, "IQ4_XS", 256 in 136, Iq4Xs, unpack_iq4_xs),
    define_block_type!(34, "TQ1_0", 256 in 54, Ternary, unpack_tq1_0),
    define_block_type!(35, "TQ2_0", 256 in 66, Ternary, unpack_tq2_0),
    define_block_type!(36, "I2_S", 128 in 32, Ternary, unpack_i2_s),
    define_block_type!(41, "Q1_0", 128 in 18, Q1_0, unpack_q1_0),
    define_block_type!(42, "Q2_0", 64 in 18, Q2_0, unpack_q2_0),
    define_block_type!(42, "Q2_0 in groups of 128", 128 in 34, Q2_0, unpack_q2_0),
    define_block_type!(143, "PTQ1_0", 128 in 28, Q2_0, unpack_ptq1_0),
    define_block_type!(19, "IQ1_S", 256 in 50, Iq1S, unpack_iq1_s).with_tensor_scale(0.125),
    define_block_type!(29, "IQ1_M", 256 in 56, Iq1M, unpack_iq1_m).with_tensor_scale(0.125),
    define_block_type!(16, "IQ2_XXS", 256 in 66, Iq2, unpack_iq2_xxs).with_tensor_scale(0.125),
    define_block_type!(17, "IQ2_XS", 256 in 74, Iq2, unpack_iq2_xs).with_tensor_scale(0.125),
    define_block_type!(22, "IQ2_S", 256 in 82, Iq2, unpack_iq2_s).with_tensor_scale(0.125),
    define_block_type!(18, "IQ3_XXS", 256 in 98, Iq3Xxs, unpack_iq3_xxs).with_tensor_scale(0.5),
    define_block_type!(21, "IQ3_S", 256 in 110, Iq3S, unpack_iq3_s),
    GgmlType { block_bytes: 1, ..define_float_type(F8_E4M3_TYPE_ID, "F8_E4M3", Format::F32) },
];

#[inline(always)]
fn convert_blocks<const BLOCK_SIZE: usize, const BLOCK_BYTES: usize>(
    quant_type: BlockQuantType,
    bytes: &[u8],
    info: MatrixInfo,
    unpack_block: impl Fn(&[u8], &mut [u8], &mut RowScales),
) -> QuantizedRows {
    let blocks_per_row = info.column_count / BLOCK_SIZE;
    dispatch!(Level::new(), _ => repack_rows(quant_type, info, #[inline(always)] |row_index, codes, scales| {
        let row = &bytes.as_chunks::<BLOCK_BYTES>().0[row_index * blocks_per_row..][..blocks_per_row];
        for (block, codes) in row.iter().zip(codes.as_chunks_mut::<BLOCK_SIZE>().0) {
            unpack_block(block, codes, scales);
        }
    }))
}

fn convert_q8_0(bytes: Vec<u8>, info: MatrixInfo) -> QuantizedRows {
    let mut rows = QuantizedRows::zeroed(info);
    let output_blocks = rows.scales.as_chunks_mut::<2>().0.iter_mut().zip(rows.codes.as_chunks_mut::<32>().0);
    for (block, (scale, codes)) in bytes.as_chunks::<34>().0.iter().zip(output_blocks) {
        scale.copy_from_slice(&block[..2]);
        codes.copy_from_slice(&block[2..]);
    }
    rows
}

/// A block has four E4M3 scales, then four sub-blocks of 16 codes.
fn convert_nvfp4(bytes: Vec<u8>, info: MatrixInfo) -> QuantizedRows {
    // Gathers the low nibble of each byte into the low 32 bits, in order.
    let gather_low_nibbles = |word: u64| {
        let nibbles = word & 0x0F0F_0F0F_0F0F_0F0F;
        let pairs = (nibbles | nibbles >> 4) & 0x00FF_00FF_00FF_00FF;
        let quads = (pairs | pairs >> 8) & 0x0000_FFFF_0000_FFFF;
        (quads | quads >> 16) & 0xFFFF_FFFF
    };

    let mut rows = QuantizedRows::zeroed(info);
    let output_codes = rows.codes.as_chunks_mut::<8>().0.as_chunks_mut::<4>().0;
    let output_blocks = rows.scales.as_chunks_mut::<4>().0.iter_mut().zip(output_codes);
    for (block, (scales, codes)) in bytes.as_chunks::<36>().0.iter().zip(output_blocks) {
        // ggml ignores a scale's sign bit, and reads the NaN encoding as zero.
        scales.iter_mut().zip(block).for_each(|(scale, byte)| *scale = (byte & 0x7F) % 0x7F);
        for (codes, sub_block) in codes.iter_mut().zip(block[4..].as_chunks::<8>().0) {
            let word = u64::from_le_bytes(*sub_block);
            *codes = (gather_low_nibbles(word) | gather_low_nibbles(word >> 4) << 32).to_le_bytes();
        }
    }
    rows
}

/// A 32-weight block has a scale, an optional offset, optional fifth bits, and then 16 bytes of nibbles.
#[inline(always)]
fn unpack_legacy_block<const SCALE_BYTES: usize, const OFFSET_BYTES: usize>(
    block: &[u8],
    codes: &mut [u8],
    scales: &mut RowScales,
) {
    let (header, nibbles) = block.split_at(block.len() - 16);
    scales.block_scales.extend_from_slice(&header[..SCALE_BYTES]);
    scales.block_offsets.extend_from_slice(&header[SCALE_BYTES..][..OFFSET_BYTES]);
    unpack_bit_fields::<1, 1>(&header[SCALE_BYTES + OFFSET_BYTES..], 4, codes);
    unpack_bit_fields::<4, 16>(nibbles, 0, codes);
}

/// Reads a K-quant's F16 `d` and `dmin`. ggml subtracts `dmin`, so its sign is flipped to make it an offset.
#[inline(always)]
fn unpack_scale_and_min(bytes: &[u8], scales: &mut RowScales) {
    scales.block_scales.extend_from_slice(&bytes[..2]);
    scales.block_offsets.extend([bytes[2], bytes[3] ^ 0x80]);
}

#[inline(always)]
fn unpack_q2_k(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    scales.group_scales.extend(block[..16].iter().map(|byte| byte & 15));
    scales.group_offsets.extend(block[..16].iter().map(|byte| byte >> 4));
    unpack_bit_fields::<2, 32>(&block[16..80], 0, codes);
    unpack_scale_and_min(&block[80..], scales);
}

#[inline(always)]
fn unpack_q3_k(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    unpack_bit_fields::<1, 32>(&block[..32], 2, codes);
    unpack_bit_fields::<2, 32>(&block[32..96], 0, codes);

    let mut group_scales = [0; 16];
    unpack_bit_fields::<4, 8>(&block[96..104], 0, &mut group_scales);
    unpack_bit_fields::<2, 4>(&block[104..108], 4, &mut group_scales);
    scales.group_scales.extend(group_scales.map(|scale| scale.wrapping_sub(32)));
    scales.block_scales.extend_from_slice(&block[108..]);
}

#[inline(always)]
fn unpack_q4_k_or_q5_k(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    unpack_scale_and_min(block, scales);

    // Each section has eight 6-bit values. Values 0 to 3 are the low six bits of four bytes. The top two bits of those
    // bytes are the high bits of values 4 to 7, whose low bits are nibbles of bytes 12 to 15.
    for (section, start, shift) in [(&mut scales.group_scales, 4, 0), (&mut scales.group_offsets, 8, 4)] {
        section.extend((0..4).map(|j| block[start + j] & 63));
        section.extend((0..4).map(|j| block[12 + j] >> shift & 15 | block[start + j] >> 6 << 4));
    }

    let (fifth_bits, nibbles) = block[16..].split_at(block.len() - 16 - 128);
    unpack_bit_fields::<1, 32>(fifth_bits, 4, codes);
    unpack_bit_fields::<4, 32>(nibbles, 0, codes);
}

#[inline(always)]
fn unpack_q6_k(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    unpack_bit_fields::<4, 64>(&block[..128], 0, codes);
    unpack_bit_fields::<2, 32>(&block[128..192], 4, codes);
    scales.group_scales.extend_from_slice(&block[192..208]);
    scales.block_scales.extend_from_slice(&block[208..]);
}

#[inline(always)]
fn unpack_iq4_xs(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    scales.block_scales.extend_from_slice(&block[..2]);

    let mut group_scales = [0; 8];
    unpack_bit_fields::<2, 1>(&block[2..4], 4, &mut group_scales);
    unpack_bit_fields::<4, 1>(&block[4..8], 0, &mut group_scales);
    scales.group_scales.extend(group_scales.map(|scale| scale.wrapping_sub(32)));

    unpack_bit_fields::<4, 16>(&block[8..], 0, codes);
}

/// Each byte is a fixed-point fraction, `byte / 256`, whose leading base-3 digits are the codes. Digit `i` of byte `j`
/// is code `j + i * bytes.len()`.
#[inline(always)]
fn unpack_base3_digits(bytes: &[u8], codes: &mut [u8]) {
    for (codes, power_of_three) in codes.chunks_exact_mut(bytes.len()).zip([1, 3, 9, 27, 81]) {
        for (code, byte) in codes.iter_mut().zip(bytes) {
            *code = ((u16::from(byte.wrapping_mul(power_of_three)) * 3) >> 8) as u8;
        }
    }
}

#[inline(always)]
fn unpack_tq1_0(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    unpack_base3_digits(&block[..32], &mut codes[..160]);
    unpack_base3_digits(&block[32..48], &mut codes[160..240]);
    unpack_base3_digits(&block[48..52], &mut codes[240..]);
    scales.block_scales.extend_from_slice(&block[52..]);
}

/// A 128-weight block becomes two Q2_0 blocks with the same scale.
#[inline(always)]
fn unpack_ptq1_0(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    unpack_base3_digits(&block[..16], &mut codes[..80]);
    unpack_base3_digits(&block[16..24], &mut codes[80..120]);
    unpack_base3_digits(&block[24..26], &mut codes[120..]);
    (0..2).for_each(|_| scales.block_scales.extend_from_slice(&block[26..]));
}

#[inline(always)]
fn unpack_tq2_0(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    unpack_bit_fields::<2, 32>(&block[..64], 0, codes);
    scales.block_scales.extend_from_slice(&block[64..]);
}

/// Fields start from a byte's most significant bits. I2_S has no block scales, so each is 1. This appends twice as many
/// as the 256-weight ternary blocks need, and [`repack_rows`] drops the excess.
#[inline(always)]
fn unpack_i2_s(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    unpack_bit_fields::<2, 32>(block, 0, codes);
    codes.as_chunks_mut::<32>().0.reverse();
    scales.block_scales.extend(F16_ONE);
}

#[inline(always)]
fn unpack_q1_0(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    scales.block_scales.extend_from_slice(&block[..2]);
    for (codes, &byte) in codes.as_chunks_mut().0.iter_mut().zip(&block[2..]) {
        *codes = spread_bits(byte).to_le_bytes();
    }
}

/// A 128-weight block becomes two 64-weight blocks with the same scale.
#[inline(always)]
fn unpack_q2_0(block: &[u8], codes: &mut [u8], scales: &mut RowScales) {
    (0..codes.len() / 64).for_each(|_| scales.block_scales.extend_from_slice(&block[..2]));
    unpack_bit_fields::<2, 1>(&block[2..], 0, codes);
}
