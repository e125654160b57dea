//! The packed integer weights of GPTQ, AWQ and compressed-tensors: `weight = (code - zero_point) * scale`.
//!
//! Each group of consecutive columns of a row has a scale and a zero point. With `N` rows, `K` columns, `G` groups and
//! `P` unsigned fields per 32-bit word, filled from its least significant bits, the tensors have these shapes:
//!
//! | | Codes | Scales | Zero points |
//! |---|---|---|---|
//! | GPTQ | `[K / P, N]` | `[G, N]` | `[G, N / P]`, minus 1 in version 1 |
//! | AWQ | `[K, N / P]` | `[G, N]` | `[G, N / P]` |
//! | compressed-tensors | `[N, K / P]` | `[N, G]` | `[N / P, G]`, or none if all are in the middle of the range |

use std::ops::Range;
use std::sync::Arc;

use half::f16;

use super::tensor::Tensor;
use crate::format::grid::{BlockQuantType, unpack_bit_fields};
use crate::repack::repack_rows;
use crate::{Format, InputTransform, MatrixInfo, QuantizedRows, Result};

pub(super) const WORD_BITS: usize = 32;
const WORD_BYTES: usize = WORD_BITS / 8;
/// The field of an AWQ word that holds each of its eight rows.
const AWQ_FIELD_ORDER: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
/// The tensor scale of the 4-bit form. It moves small BF16 scales into the range in which F16 represents them exactly.
const TENSOR_SCALE: f32 = 1.0 / 256.0;

/// A producer's layout of packed integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum IntegerLayout {
    GptqV1,
    GptqV2,
    Awq,
    CompressedTensors,
}

impl IntegerLayout {
    /// The supported numbers of bits per code.
    pub fn list_bit_widths(self) -> &'static [usize] {
        if self == Self::Awq { &[4] } else { &[4, 8] }
    }
}

pub(super) struct IntegerEncoding {
    pub layout: IntegerLayout,
    /// 4 or 8.
    pub bits: usize,
    pub group_size: usize,
    pub scales: Arc<Tensor>,
    pub zero_points: Option<Arc<Tensor>>,
    /// Whether every zero point is in the middle of the range.
    pub is_symmetric: bool,
    /// With activation ordering, groups are not consecutive columns. The codes are then read in this order.
    pub column_order: Option<Arc<InputTransform>>,
    /// The tensors that were only needed to open the matrix: group indices and the shape.
    pub metadata_tensors: Vec<Arc<Tensor>>,
}

impl IntegerEncoding {
    pub fn list_tensors(&self) -> Vec<&Arc<Tensor>> {
        self.metadata_tensors.iter().chain([&self.scales]).chain(&self.zero_points).collect()
    }

    /// Whether the tensors have the output features on their last axis.
    pub fn is_input_major(&self) -> bool {
        self.layout != IntegerLayout::CompressedTensors
    }

    /// Returns `info` with the 4-bit format that keeps these codes, if there is one.
    pub fn find_block_quant_info(&self, info: MatrixInfo) -> Option<MatrixInfo> {
        let quant_type = if self.is_symmetric { BlockQuantType::Q4_0 } else { BlockQuantType::Q4_1 };
        let has_whole_blocks =
            self.group_size.is_multiple_of(quant_type.spec().block_size) || self.group_size >= info.column_count;
        let block_quant_info =
            MatrixInfo { format: Format::BlockQuant(quant_type), tensor_scale: TENSOR_SCALE, ..info };
        (self.bits == 4 && has_whole_blocks).then_some(block_quant_info)
    }

    /// Whether the 4-bit format keeps the weights exactly. It rounds each offset, and each F32 scale, to F16.
    pub fn has_lossless_block_quant(&self) -> bool {
        self.is_symmetric && self.scales.float_format() != Some(Format::F32)
    }

    /// Reads `rows` as F32, or in the format of [`Self::find_block_quant_info`].
    pub fn convert_rows(&self, codes: &Tensor, rows: &Range<usize>, info: MatrixInfo) -> Result<QuantizedRows> {
        let column_count = info.column_count;
        let group_count = column_count.div_ceil(self.group_size);
        // codes: [rows, columns]; scales and zero_points: [rows, groups]
        let codes = self.read_codes(codes, rows, column_count)?;
        let scales = self.read_scales(rows, group_count)?;
        let zero_points = self.read_zero_points(rows, group_count)?;

        let Format::BlockQuant(quant_type) = info.format else {
            let groups = codes.chunks(column_count).flat_map(|row| row.chunks(self.group_size));
            let mut weights = Vec::with_capacity(codes.len());
            for ((group, scale), zero_point) in groups.zip(scales).zip(zero_points) {
                weights.extend(group.iter().map(|&code| (f32::from(code) - f32::from(zero_point)) * scale));
            }
            return Ok(QuantizedRows::quantize(info, &weights));
        };

        Ok(repack_rows(quant_type, info, |row_index, row_codes, row_scales| {
            row_codes[..column_count].copy_from_slice(&codes[row_index * column_count..][..column_count]);
            for column in (0..column_count).step_by(quant_type.spec().block_size) {
                let group = row_index * group_count + column / self.group_size;
                let scale = scales[group] / TENSOR_SCALE;
                row_scales.block_scales.extend(f16::from_f32(scale).to_le_bytes());
                // Q4_0 has no offset section, so `repack_rows` drops these.
                row_scales.block_offsets.extend(f16::from_f32(-f32::from(zero_points[group]) * scale).to_le_bytes());
            }
        }))
    }

    /// Reads the zero points of `rows`, with the shape `[rows, group_count]`.
    pub fn read_zero_points(&self, rows: &Range<usize>, group_count: usize) -> Result<Vec<u8>> {
        let Some(tensor) = &self.zero_points else {
            return Ok(vec![self.get_symmetric_zero_point(); rows.len() * group_count]);
        };
        // Version 1 subtracts 1 from each field of a whole word, so a zero point of 0 borrows from the next field.
        let field_ones = u32::MAX / u32::from(self.get_field_mask());
        let word_addend = if self.layout == IntegerLayout::GptqV1 { field_ones } else { 0 };
        self.unpack_across_rows(tensor, rows, group_count, word_addend)
    }

    pub fn get_symmetric_zero_point(&self) -> u8 {
        1 << (self.bits - 1)
    }

    fn get_field_mask(&self) -> u8 {
        u8::MAX >> (8 - self.bits)
    }

    fn read_scales(&self, rows: &Range<usize>, group_count: usize) -> Result<Vec<f32>> {
        if self.is_input_major() {
            self.scales.read_float_columns(rows)
        } else {
            self.scales.read_floats(&(rows.start * group_count..rows.end * group_count))
        }
    }

    /// Reads the codes of `rows`, one per byte, with each group's columns consecutive.
    fn read_codes(&self, tensor: &Tensor, rows: &Range<usize>, column_count: usize) -> Result<Vec<u8>> {
        let row_bytes = (column_count * self.bits).div_ceil(WORD_BITS) * WORD_BYTES;
        let unpack_rows = |packed_rows: Vec<u8>| {
            let mut codes = vec![0; rows.len() * column_count];
            for (packed, codes) in packed_rows.chunks(row_bytes).zip(codes.chunks_mut(column_count)) {
                self.unpack_row(packed, codes);
            }
            codes
        };
        let codes = match self.layout {
            IntegerLayout::GptqV1 | IntegerLayout::GptqV2 => unpack_rows(tensor.read_columns(rows)?),
            IntegerLayout::CompressedTensors => unpack_rows(tensor.read_rows(rows, row_bytes)?),
            IntegerLayout::Awq => self.unpack_across_rows(tensor, rows, column_count, 0)?,
        };

        let Some(order) = &self.column_order else { return Ok(codes) };
        let columns = order.source_columns();
        Ok(codes.chunks(column_count).flat_map(|row| columns.iter().map(move |&column| row[column as usize])).collect())
    }

    /// Unpacks the consecutive fields of `packed`, which may have more of them than `codes`.
    fn unpack_row(&self, packed: &[u8], codes: &mut [u8]) {
        if self.bits == 8 {
            return codes.copy_from_slice(&packed[..codes.len()]);
        }
        unpack_bit_fields::<4, 1>(packed, 0, codes);
        let last_column = codes.len() - 1;
        codes[last_column] = packed[last_column / 2] >> (last_column % 2 * 4) & 15;
    }

    /// Reads `[rows, width]` fields from a `tensor` whose words each hold one field of several consecutive rows.
    /// `word_addend` is added to each word first.
    fn unpack_across_rows(
        &self,
        tensor: &Tensor,
        rows: &Range<usize>,
        width: usize,
        word_addend: u32,
    ) -> Result<Vec<u8>> {
        let rows_per_word = WORD_BITS / self.bits;
        let packed_rows = rows.start / rows_per_word..rows.end.div_ceil(rows_per_word);
        // bytes: [packed rows, width, bytes of a word]
        let bytes = if self.is_input_major() {
            tensor.read_columns(&packed_rows)?
        } else {
            tensor.read_rows(&packed_rows, width * WORD_BYTES)?
        };

        let mask = self.get_field_mask();
        let mut fields = Vec::with_capacity(rows.len() * width);
        for row in rows.clone() {
            let position = row % rows_per_word;
            let field_index = if self.layout == IntegerLayout::Awq { AWQ_FIELD_ORDER[position] } else { position };
            let shift = field_index * self.bits;
            let words =
                &bytes.as_chunks::<WORD_BYTES>().0[(row / rows_per_word - packed_rows.start) * width..][..width];
            fields.extend(
                words.iter().map(|word| (u32::from_le_bytes(*word).wrapping_add(word_addend) >> shift) as u8 & mask),
            );
        }
        Ok(fields)
    }
}
