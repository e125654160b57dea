//! The on-disk encodings of a matrix, and the conversion of each to [`QuantizedRows`].

use std::ops::Range;
use std::sync::Arc;

use super::integer::IntegerEncoding;
use super::lora::LoraUpdate;
use super::quantization_config::BlockShape;
use super::stored_matrix::StoredMatrix;
use super::tensor::Tensor;
use crate::format::e4m3;
use crate::format::grid::{BlockQuantType, unpack_bit_fields};
use crate::gguf::tensor_types::GgmlType;
use crate::repack::{F16_ONE, repack_rows};
use crate::{InputTransform, MatrixInfo, QuantizedRows, Result, WeightSource};

/// The number of weights that share a scale in the OCP microscaling formats, MXFP4 and MXFP8.
pub(super) const MX_BLOCK_SIZE: usize = 32;

/// The on-disk encoding of a matrix.
#[derive(Clone)]
pub(super) enum Encoding {
    /// The layout of [`QuantizedRows`], with any block scales in a separate tensor.
    Native { scales: Option<Arc<Tensor>> },
    /// Floats with the shape `[columns, rows]`.
    InputMajor,
    /// Two E2M1 codes per byte, with the even column in the low nibble, and E8M0 scales.
    Mxfp4 { scales: Arc<Tensor> },
    /// E4M3 weights with one scale per two-dimensional block, or unscaled. They are read as F32.
    Fp8 { scales: Option<Arc<Tensor>>, block_shape: BlockShape },
    /// MLX's 8-bit affine mode: `weight = code * scale + bias`, per group. The weights are read as F32.
    Affine { scales: Arc<Tensor>, biases: Arc<Tensor>, group_size: usize },
    /// GPTQ, AWQ or compressed-tensors' packed integers. They are read as F32, or as a 4-bit block quantization type.
    Integer(Arc<IntegerEncoding>),
    /// Byte `k` of packed row `r` holds column `k` of rows `r`, `r + packed_row_count` and so on, two bits each,
    /// starting from its least significant bits.
    BitNet { packed_row_count: usize },
    /// The blocks of a GGUF tensor.
    Ggml(&'static GgmlType),
    /// The dequantized weights of `source`, after `operation`.
    Derived { source: Arc<StoredMatrix>, operation: Operation },
    /// Weights that override those in the file.
    Override(Arc<dyn WeightSource + Send>),
}

/// A function from the dequantized rows of one matrix to the rows of another.
#[derive(Clone)]
pub(super) enum Operation {
    /// Inverts the transform that was applied to each row before quantization.
    Restore(Arc<InputTransform>),
    /// Adds an adapter's low-rank update.
    MergeLora(LoraUpdate),
    /// Gathers the columns with these indices.
    SelectColumns(Arc<[usize]>),
}

impl Encoding {
    /// Reads `rows`, which are indices into the tensor `codes`, and converts them to the format of `info`.
    pub fn convert_rows(&self, codes: &Tensor, rows: &Range<usize>, info: MatrixInfo) -> Result<QuantizedRows> {
        let encode_floats = |weights: Vec<f32>| QuantizedRows::quantize(info, &weights);
        match self {
            Self::Native { scales } => {
                let codes = codes.read_rows(rows, info.row_code_bytes())?;
                let scales =
                    scales.as_ref().map(|scales| scales.read_rows(rows, info.row_scale_bytes())).transpose()?;
                Ok(QuantizedRows { info, codes, scales: scales.unwrap_or_default() })
            }
            Self::InputMajor => Ok(QuantizedRows { info, codes: codes.read_columns(rows)?, scales: Vec::new() }),
            Self::Override(weights) => weights.read_rows(rows.clone()),
            Self::Ggml(ggml_type) => {
                let row_bytes = info.column_count / ggml_type.block_size * ggml_type.block_bytes;
                Ok((ggml_type.convert_rows)(codes.read_rows(rows, row_bytes)?, info))
            }
            Self::Fp8 { scales, block_shape } => {
                dequantize_fp8(codes, scales.as_deref(), *block_shape, rows, info.column_count).map(encode_floats)
            }
            Self::Affine { scales, biases, group_size } => {
                dequantize_affine(codes, scales, biases, *group_size, rows, info.column_count).map(encode_floats)
            }
            Self::Integer(encoding) => encoding.convert_rows(codes, rows, info),
            Self::Mxfp4 { scales } => repack_mxfp4(codes, scales, rows, info),
            Self::BitNet { packed_row_count } => repack_bitnet(codes, *packed_row_count, rows, info),
            Self::Derived { source, operation } => operation.compute_rows(source, rows).map(encode_floats),
        }
    }

    /// The tensor of block scales, if they are not in the tensor of codes.
    pub fn get_scale_tensor(&self) -> Option<&Arc<Tensor>> {
        match self {
            Self::Native { scales } | Self::Fp8 { scales, .. } => scales.as_ref(),
            Self::Mxfp4 { scales } | Self::Affine { scales, .. } => Some(scales),
            Self::Integer(encoding) => Some(&encoding.scales),
            Self::InputMajor | Self::BitNet { .. } | Self::Ggml(_) | Self::Derived { .. } | Self::Override(_) => None,
        }
    }

    /// Lists the tensors that the weights are read from, other than the codes and a tensor scale.
    pub fn list_tensors(&self) -> Vec<&Arc<Tensor>> {
        match self {
            Self::Affine { scales, biases, .. } => vec![scales, biases],
            Self::Integer(encoding) => encoding.list_tensors(),
            Self::Derived { source, operation: Operation::MergeLora(update) } => {
                [source.list_tensors(), update.list_tensors()].concat()
            }
            Self::Derived { source, .. } => source.list_tensors(),
            _ => Vec::from_iter(self.get_scale_tensor()),
        }
    }
}

impl Operation {
    fn compute_rows(&self, source: &StoredMatrix, rows: &Range<usize>) -> Result<Vec<f32>> {
        let column_count = source.info.column_count;
        let mut weights = source.read_rows(rows.clone())?.dequantize();
        match self {
            Self::Restore(transform) => weights.chunks_mut(column_count).for_each(|row| transform.restore_vector(row)),
            Self::MergeLora(update) => update.merge_into(rows, column_count, &mut weights)?,
            Self::SelectColumns(indices) => {
                let rows = weights.chunks(column_count);
                return Ok(rows.flat_map(|row| indices.iter().map(move |&index| row[index])).collect());
            }
        }
        Ok(weights)
    }
}

fn dequantize_fp8(
    codes: &Tensor,
    scales: Option<&Tensor>,
    block_shape: BlockShape,
    rows: &Range<usize>,
    column_count: usize,
) -> Result<Vec<f32>> {
    let BlockShape { height, width } = block_shape;
    let code_values: [f32; 256] = std::array::from_fn(|byte| e4m3::decode(byte as u8));
    let scales_per_row = column_count.div_ceil(width);
    let scale_rows = rows.start / height..rows.end.div_ceil(height);
    let scale_indices = scale_rows.start * scales_per_row..scale_rows.end * scales_per_row;
    let scales =
        scales.map_or_else(|| Ok(vec![1.0; scale_indices.len()]), |scales| scales.read_floats(&scale_indices))?;
    let codes = codes.read_rows(rows, column_count)?;

    let mut weights = Vec::with_capacity(rows.len() * column_count);
    for (row_index, row_codes) in rows.clone().zip(codes.chunks_exact(column_count)) {
        let row_scales = &scales[(row_index / height - scale_rows.start) * scales_per_row..];
        for (block_codes, scale) in row_codes.chunks(width).zip(row_scales) {
            weights.extend(block_codes.iter().map(|&code| code_values[usize::from(code)] * scale));
        }
    }
    Ok(weights)
}

fn dequantize_affine(
    codes: &Tensor,
    scales: &Tensor,
    biases: &Tensor,
    group_size: usize,
    rows: &Range<usize>,
    column_count: usize,
) -> Result<Vec<f32>> {
    let groups = rows.start * column_count / group_size..rows.end * column_count / group_size;
    let codes = codes.read_rows(rows, column_count)?;
    let scales = scales.read_floats(&groups)?;
    let biases = biases.read_floats(&groups)?;

    let dequantize_weight =
        |index: usize| f32::from(codes[index]) * scales[index / group_size] + biases[index / group_size];
    Ok((0..codes.len()).map(dequantize_weight).collect())
}

fn repack_mxfp4(codes: &Tensor, scales: &Tensor, rows: &Range<usize>, info: MatrixInfo) -> Result<QuantizedRows> {
    let block_count = info.column_count.div_ceil(MX_BLOCK_SIZE);
    let row_bytes = block_count * MX_BLOCK_SIZE / 2;
    let packed_codes = codes.read_rows(rows, row_bytes)?;
    let scales = scales.read_rows(rows, block_count)?;

    Ok(repack_rows(BlockQuantType::Mxfp4, info, |row_index, codes, row_scales| {
        unpack_bit_fields::<4, 1>(&packed_codes[row_index * row_bytes..][..row_bytes], 0, codes);
        row_scales.block_scales.extend_from_slice(&scales[row_index * block_count..][..block_count]);
    }))
}

fn repack_bitnet(
    codes: &Tensor,
    packed_row_count: usize,
    rows: &Range<usize>,
    info: MatrixInfo,
) -> Result<QuantizedRows> {
    let read_packed_row = |row_index: usize| {
        let packed_index = row_index % packed_row_count;
        codes.read_rows(&(packed_index..packed_index + 1), info.column_count)
    };
    let packed_rows = rows.clone().map(read_packed_row).collect::<Result<Vec<_>>>()?;

    Ok(repack_rows(BlockQuantType::Ternary, info, |row_index, codes, row_scales| {
        let shift = (rows.start + row_index) / packed_row_count * 2;
        codes.iter_mut().zip(&packed_rows[row_index]).for_each(|(code, byte)| *code = byte >> shift & 3);
        row_scales.block_scales.extend(F16_ONE.repeat(info.blocks_per_row()));
    }))
}
