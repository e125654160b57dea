//! Quantized matrices: row-major, `[output features, input features]`, with codes and scales in separate buffers.

use std::ops::Range;

use crate::Result;
use crate::format::float::{self, BF16_EXPONENT_MASK, F16_EXPONENT_MASK, are_all_finite};
use crate::format::{Format, e4m3, int8, nf3, nvfp4};

/// The number of weights in a chunk of rows that fits in the CPU cache.
const CHUNK_WEIGHT_COUNT: usize = 1 << 16;

/// A matrix's format and shape.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MatrixInfo {
    /// The storage format of the weights.
    pub format: Format,
    /// The number of output features.
    pub row_count: usize,
    /// The number of input features.
    pub column_count: usize,
    /// A multiplier on every block scale. It is 1 for float formats, Int8 and NF3.
    pub tensor_scale: f32,
}

impl MatrixInfo {
    /// Returns the same shape in F32.
    pub(crate) fn to_f32(self) -> Self {
        Self { format: Format::F32, tensor_scale: 1.0, ..self }
    }

    /// The number of blocks in a row, including a padded last block.
    pub fn blocks_per_row(&self) -> usize {
        self.column_count.div_ceil(self.format.block_layout().weight_count)
    }

    /// The size of one row's codes, in bytes.
    pub fn row_code_bytes(&self) -> usize {
        self.blocks_per_row() * self.format.block_layout().code_bytes
    }

    /// The size of one row's scales, in bytes.
    pub fn row_scale_bytes(&self) -> usize {
        self.blocks_per_row() * self.format.block_layout().scale_bytes
    }

    /// The size of the matrix in bytes, including padding and scales.
    pub fn byte_count(&self) -> usize {
        let tensor_scale_bytes = if self.format == Format::Nvfp4 { size_of::<f32>() } else { 0 };
        self.row_count * (self.row_code_bytes() + self.row_scale_bytes()) + tensor_scale_bytes
    }

    /// Splits the rows into consecutive chunks that each fit in the CPU cache.
    pub fn split_rows(&self) -> Vec<Range<usize>> {
        let rows_per_chunk = CHUNK_WEIGHT_COUNT.div_ceil(self.column_count);
        let starts = (0..self.row_count).step_by(rows_per_chunk);
        starts.map(|start| start..self.row_count.min(start + rows_per_chunk)).collect()
    }

    /// The column count rounded up to a whole number of blocks.
    pub fn padded_column_count(&self) -> usize {
        self.blocks_per_row() * self.format.block_layout().weight_count
    }
}

/// A weight matrix whose rows can be read on demand, from any thread.
pub trait WeightSource: Sync {
    /// The matrix's format and shape.
    fn info(&self) -> MatrixInfo;

    /// Reads a range of rows. Every weight in the result is finite.
    fn read_rows(&self, rows: Range<usize>) -> Result<QuantizedRows>;
}

/// Rows of a matrix, in memory and in their storage format.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizedRows {
    /// The format and shape of these rows.
    pub info: MatrixInfo,
    /// The bit-packed codes, or the values of a float format: `[row_count, row_code_bytes]`.
    pub codes: Vec<u8>,
    /// The block scales: `[row_count, row_scale_bytes]`.
    pub scales: Vec<u8>,
}

impl QuantizedRows {
    /// Creates rows whose code and scale bytes are all zero.
    pub fn zeroed(info: MatrixInfo) -> Self {
        Self {
            info,
            codes: vec![0; info.row_count * info.row_code_bytes()],
            scales: vec![0; info.row_count * info.row_scale_bytes()],
        }
    }

    /// Quantizes finite `[row_count, column_count]` weights with round-to-nearest.
    ///
    /// # Panics
    /// If `info.format` is not one of [`Format::RTN_FORMATS`].
    pub fn quantize(info: MatrixInfo, weights: &[f32]) -> Self {
        assert_eq!(weights.len(), info.row_count * info.column_count);
        let mut padded_weights = Vec::new();
        if info.padded_column_count() > info.column_count {
            for row in weights.chunks_exact(info.column_count) {
                let padded_row = row.iter().copied().chain(std::iter::repeat(0.0));
                padded_weights.extend(padded_row.take(info.padded_column_count()));
            }
        }
        let weights = if padded_weights.is_empty() { weights } else { &padded_weights };

        let Self { mut codes, mut scales, .. } = Self::zeroed(info);
        match info.format {
            Format::F32 => codes = float::encode_f32(weights),
            Format::F16 => codes = float::encode_f16(weights),
            Format::Bf16 => codes = float::encode_bf16(weights),
            Format::Int8 => int8::quantize(weights, &mut codes, &mut scales),
            Format::Nvfp4 => nvfp4::quantize(weights, info.tensor_scale, &mut codes, &mut scales),
            Format::Nf3 => nf3::quantize(weights, info.column_count, &mut codes, &mut scales),
            Format::BlockQuant(_) => panic!("{} has no round-to-nearest quantizer", info.format),
        }
        Self { info, codes, scales }
    }

    /// Bit-packs `[row_count, padded_column_count]` codes, given as one byte each. `scales` is already encoded.
    pub fn from_codes(info: MatrixInfo, codes: &[u8], scales: Vec<u8>) -> Self {
        assert_eq!(codes.len(), info.row_count * info.padded_column_count());
        assert_eq!(scales.len(), info.row_count * info.row_scale_bytes());

        let mut packed = vec![0; info.row_count * info.row_code_bytes()];
        match info.format {
            Format::Int8 => packed.copy_from_slice(codes),
            Format::Nvfp4 => {
                packed.iter_mut().zip(codes.as_chunks().0).for_each(|(byte, [low, high])| *byte = low | high << 4);
            }
            Format::Nf3 => {
                let blocks = packed.as_chunks_mut().0.iter_mut().zip(codes.as_chunks().0);
                blocks.for_each(|(bytes, block)| *bytes = nf3::pack_codes(block));
            }
            Format::BlockQuant(quant_type) => quant_type.spec().pack_codes(codes, &mut packed),
            float_format => panic!("{float_format} is a float format, which has no codes"),
        }
        Self { info, codes: packed, scales }
    }

    /// Returns the `[row_count, column_count]` weights. This scalar implementation is the reference for every kernel.
    pub fn dequantize(&self) -> Vec<f32> {
        let Self { info, codes, scales } = self;
        let mut weights = vec![0.0; info.row_count * info.padded_column_count()];
        match info.format {
            Format::F32 => float::decode_f32(codes, &mut weights),
            Format::F16 => float::decode_f16(codes, &mut weights),
            Format::Bf16 => float::decode_bf16(codes, &mut weights),
            Format::Int8 => int8::dequantize(codes, scales, &mut weights),
            Format::Nvfp4 => nvfp4::dequantize(codes, scales, info.tensor_scale, &mut weights),
            Format::Nf3 => nf3::dequantize(codes, scales, &mut weights),
            Format::BlockQuant(quant_type) => {
                quant_type.spec().dequantize(codes, scales, info.tensor_scale, &mut weights)
            }
        }

        if info.padded_column_count() == info.column_count {
            return weights;
        }
        weights.chunks_exact(info.padded_column_count()).flat_map(|row| &row[..info.column_count]).copied().collect()
    }

    /// Gathers the rows at `row_indices`, in that order.
    pub fn select_rows(&self, row_indices: &[usize]) -> Self {
        let gather_rows = |bytes: &[u8], row_bytes: usize| {
            row_indices.iter().flat_map(|index| &bytes[index * row_bytes..][..row_bytes]).copied().collect()
        };
        Self {
            info: MatrixInfo { row_count: row_indices.len(), ..self.info },
            codes: gather_rows(&self.codes, self.info.row_code_bytes()),
            scales: gather_rows(&self.scales, self.info.row_scale_bytes()),
        }
    }

    /// Describes a non-finite weight or an invalid scale, if these rows contain one.
    pub(crate) fn find_invalid_value(&self) -> Option<&'static str> {
        const INVALID_WEIGHT: &str = "a weight that is NaN or infinite";
        const INVALID_SCALE: &str = "a block scale that is NaN or infinite";
        match self.info.format {
            Format::F32 => (!are_all_finite::<4>(&self.codes, BF16_EXPONENT_MASK)).then_some(INVALID_WEIGHT),
            Format::Bf16 => (!are_all_finite::<2>(&self.codes, BF16_EXPONENT_MASK)).then_some(INVALID_WEIGHT),
            Format::F16 => (!are_all_finite::<2>(&self.codes, F16_EXPONENT_MASK)).then_some(INVALID_WEIGHT),
            Format::Int8 => (!are_all_finite::<2>(&self.scales, F16_EXPONENT_MASK)).then_some(INVALID_SCALE),
            Format::BlockQuant(quant_type) => {
                (!quant_type.spec().has_finite_scales(&self.scales)).then_some(INVALID_SCALE)
            }
            Format::Nvfp4 | Format::Nf3 => match self.scales.iter().fold(0, |max_byte, &byte| byte.max(max_byte)) {
                0..=e4m3::MAX_BYTE => None,
                0x7F | 0xFF => Some("a block scale that is NaN"),
                _ => Some("a negative block scale"),
            },
        }
    }
}

impl WeightSource for QuantizedRows {
    fn info(&self) -> MatrixInfo {
        self.info
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<QuantizedRows> {
        let copy_rows = |bytes: &[u8], row_bytes: usize| bytes[rows.start * row_bytes..rows.end * row_bytes].to_vec();
        Ok(QuantizedRows {
            info: MatrixInfo { row_count: rows.len(), ..self.info },
            codes: copy_rows(&self.codes, self.info.row_code_bytes()),
            scales: copy_rows(&self.scales, self.info.row_scale_bytes()),
        })
    }
}
