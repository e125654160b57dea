//! Detects a matrix's format from the names, dtypes and shapes of its tensors.
//!
//! The `ignore` and `exclude_modules` lists in a quantization config are often incomplete, so they are not consulted.

use std::sync::Arc;

use safetensors::Dtype;

use super::dialect::{
    INPUT_GLOBAL_SCALE, INPUT_SCALE, WEIGHT, WEIGHT_GLOBAL_SCALE, WEIGHT_PACKED, WEIGHT_SCALE, WEIGHT_SCALE_2,
    get_block_scale_dtype, get_block_scale_suffix,
};
use super::encoding::{Encoding, MX_BLOCK_SIZE};
use super::matrix_module::{BLOCKS_SUFFIX, MatrixModule, StackPosition, find_codes};
use super::quantization_config::BlockShape;
use super::stored_matrix::{RowSelection, StoredMatrix, StoredScale, validate_tensor_scale};
use super::tensor::{ElementType, Tensor};
use crate::format::grid::BlockQuantType;
use crate::gguf::tensor_types::{F8_E4M3_TYPE_ID, I2_S_TYPE_ID};
use crate::{Format, MatrixInfo, Result};

/// The suffixes of block scales: the common one, then those of DeepSeek, of transformers' stacked FP8 experts, of the
/// first NF3 hybrid checkpoint, and of MLX and gpt-oss.
const BLOCK_SCALE_SUFFIXES: [&str; 5] = [WEIGHT_SCALE, "weight_scale_inv", "scale_inv", "weight_scale_fp8", "scales"];
/// The suffix of the scale that GGUF stores beside an NVFP4 or FP8 tensor.
const GGUF_SCALE: &str = "scale";
/// The tensor scale of the weights in ModelOpt, compressed-tensors and GGUF.
const TENSOR_SCALE_NAMES: [ScaleName; 3] = [
    ScaleName { suffix: WEIGHT_SCALE_2, is_divisor: false },
    ScaleName { suffix: WEIGHT_GLOBAL_SCALE, is_divisor: true },
    ScaleName { suffix: GGUF_SCALE, is_divisor: false },
];
/// The tensor scale of the input activations in ModelOpt and GGUF, and in compressed-tensors.
const INPUT_SCALE_NAMES: [ScaleName; 2] =
    [ScaleName { suffix: INPUT_SCALE, is_divisor: false }, ScaleName { suffix: INPUT_GLOBAL_SCALE, is_divisor: true }];
const MXFP8_BLOCK_SHAPE: BlockShape = BlockShape { height: 1, width: MX_BLOCK_SIZE };
const TERNARY_CODES_PER_BYTE: usize = 4;

/// A naming convention for a per-tensor scale.
struct ScaleName {
    suffix: &'static str,
    is_divisor: bool,
}

struct DetectedFormat {
    /// The format that the rows are read as.
    format: Format,
    encoding: Encoding,
}

impl MatrixModule<'_> {
    /// Locates the module's tensors, detects their format and validates their shapes.
    pub fn open_matrix(&self) -> Result<StoredMatrix> {
        let codes = find_codes(self.tensors, self.name).ok_or_else(|| self.make_missing_error(WEIGHT))?;
        if codes.has_dtype(Dtype::I32) {
            return self.open_integer_matrix(codes);
        }
        let codes = &merge_block_axes(codes);
        let DetectedFormat { format, encoding } = self.detect_format(codes)?;
        let is_nvfp4 = format == Format::Nvfp4;

        let stored_scale = match (&encoding, self.quantization_config.bitnet_scale_is_divisor) {
            (Encoding::BitNet { .. }, Some(is_divisor)) => {
                let scale = self.find_scale(&[ScaleName { suffix: WEIGHT_SCALE, is_divisor }])?;
                Some(scale.ok_or_else(|| self.make_missing_error(WEIGHT_SCALE))?)
            }
            _ if is_nvfp4 => self.find_scale(&TENSOR_SCALE_NAMES)?,
            _ => None,
        };
        let tensor_scale = match (&stored_scale, &encoding) {
            (Some(scale), _) => scale.read_multiplier()?,
            (None, Encoding::Ggml(ggml_type)) if ggml_type.id == I2_S_TYPE_ID => read_i2_s_scale(codes)?,
            (None, Encoding::Ggml(ggml_type)) => ggml_type.tensor_scale,
            // NVFP4's tensor scale is optional only in MLX, whose codes are U32, and in GGUF.
            (None, Encoding::Native { .. }) if is_nvfp4 && codes.has_dtype(Dtype::U8) => {
                let suffix = if codes.name.ends_with(WEIGHT_PACKED) { WEIGHT_GLOBAL_SCALE } else { WEIGHT_SCALE_2 };
                return Err(self.make_missing_error(suffix));
            }
            _ => 1.0,
        };

        Ok(StoredMatrix {
            info: MatrixInfo { tensor_scale, ..self.get_info(format) },
            rows: RowSelection::Consecutive { first_row: self.stack.map_or(0, |stack| stack.index * self.row_count) },
            codes: codes.clone(),
            encoding,
            tensor_scale: stored_scale,
            input_scale: if is_nvfp4 { self.find_scale(&INPUT_SCALE_NAMES)? } else { None },
        })
    }

    /// Like [`Self::open_matrix`], but float weights are stored with the shape `[expert_count, columns, rows]`.
    pub fn open_input_major_matrix(&self) -> Result<StoredMatrix> {
        let codes = find_codes(self.tensors, self.name);
        let Some(codes) = codes.filter(|codes| !codes.name.ends_with(BLOCKS_SUFFIX)) else { return self.open_matrix() };
        let format = codes.require_float_format()?;
        self.check_shape(codes, self.column_count, self.row_count)?;
        let codes = self.stack.map_or_else(|| codes.clone(), |stack| Arc::new(codes.slice_first_axis(stack.index)));
        Ok(StoredMatrix::new(self.get_info(format), codes, Encoding::InputMajor))
    }

    fn detect_format(&self, codes: &Tensor) -> Result<DetectedFormat> {
        match (codes.element_type, codes.float_format()) {
            (ElementType::Ggml(ggml_type), _) if ggml_type.id == F8_E4M3_TYPE_ID => {
                self.check_shape(codes, self.row_count, self.column_count)?;
                let scales = self.find_tensor(GGUF_SCALE).cloned();
                let block_shape = match &scales {
                    Some(scales) => self.detect_fp8_block_shape(scales)?,
                    None => BlockShape { height: self.row_count, width: self.column_count },
                };
                Ok(DetectedFormat { format: Format::F32, encoding: Encoding::Fp8 { scales, block_shape } })
            }
            (ElementType::Ggml(ggml_type), _) => {
                self.check_shape(codes, self.row_count, self.column_count)?;
                Ok(DetectedFormat { format: ggml_type.format, encoding: Encoding::Ggml(ggml_type) })
            }
            (_, Some(format)) => {
                self.check_shape(codes, self.row_count, self.column_count)?;
                Ok(DetectedFormat { format, encoding: Encoding::Native { scales: None } })
            }
            (ElementType::Safetensors(dtype @ (Dtype::I8 | Dtype::U8 | Dtype::U32 | Dtype::F8_E4M3)), _) => {
                match self.detect_block_quant(codes)? {
                    Some(detected) => Ok(detected),
                    None => self.detect_scaled_format(codes, dtype),
                }
            }
            _ => Err(codes.make_type_error()),
        }
    }

    /// Detects a block quantization type in a lowbit checkpoint, where the scale tensor's name includes the type.
    fn detect_block_quant(&self, codes: &Tensor) -> Result<Option<DetectedFormat>> {
        for format in Format::WRITABLE_BLOCK_QUANTS {
            let Some(scales) = self.find_tensor(&get_block_scale_suffix(format)) else { continue };
            let info = self.get_info(format);
            for (tensor, row_bytes) in [(codes, info.row_code_bytes()), (scales, info.row_scale_bytes())] {
                tensor.require_dtype(Dtype::U8)?;
                self.check_shape(tensor, self.row_count, row_bytes)?;
            }
            return Ok(Some(DetectedFormat { format, encoding: Encoding::Native { scales: Some(scales.clone()) } }));
        }
        Ok(None)
    }

    /// Detects a format from the dtypes and shapes of `codes` and its scale tensor.
    fn detect_scaled_format(&self, codes: &Tensor, code_dtype: Dtype) -> Result<DetectedFormat> {
        let Self { row_count, column_count, .. } = *self;
        let scales = BLOCK_SCALE_SUFFIXES.into_iter().find_map(|suffix| self.find_tensor(suffix));
        let scales = scales.or_else(|| self.find_parent_tensor(WEIGHT_SCALE));
        let scales = scales.ok_or_else(|| self.make_missing_error(WEIGHT_SCALE))?;
        let code_width = codes.shape.last().copied().unwrap_or(0);
        let scale_width = scales.shape.last().copied().unwrap_or(0);
        let has_nf3_names = codes.name.ends_with(WEIGHT_PACKED) && self.find_scale(&TENSOR_SCALE_NAMES)?.is_none();

        let check_block_shapes = |block_size: usize, bits_per_code: usize| {
            let row_bits = column_count.next_multiple_of(block_size) * bits_per_code;
            self.check_shape(codes, row_count, row_bits / code_dtype.bitsize())?;
            self.check_shape(scales, row_count, column_count.div_ceil(block_size))
        };
        let accept_native = |format: Format| {
            let block = format.block_layout();
            check_block_shapes(block.weight_count, 8 * block.code_bytes / block.weight_count)?;
            Ok(DetectedFormat { format, encoding: Encoding::Native { scales: Some(scales.clone()) } })
        };
        let accept_mxfp4 = || {
            check_block_shapes(MX_BLOCK_SIZE, 4)?;
            let encoding = Encoding::Mxfp4 { scales: scales.clone() };
            Ok(DetectedFormat { format: Format::BlockQuant(BlockQuantType::Mxfp4), encoding })
        };
        let accept_fp8 = |block_shape| {
            Ok(DetectedFormat {
                format: Format::F32,
                encoding: Encoding::Fp8 { scales: Some(scales.clone()), block_shape },
            })
        };

        match code_dtype {
            Dtype::I8 if scales.has_dtype(get_block_scale_dtype(Format::Int8)) => accept_native(Format::Int8),
            // NVFP4 has 8 code bytes per scale, and NF3 has 12.
            Dtype::U8 if scales.has_dtype(Dtype::F8_E4M3) => {
                accept_native(if has_nf3_names && code_width != 8 * scale_width { Format::Nf3 } else { Format::Nvfp4 })
            }
            Dtype::U8 if scales.has_byte_dtype() => accept_mxfp4(),
            Dtype::U8 if self.quantization_config.bitnet_scale_is_divisor.is_some() && self.stack.is_none() => {
                let packed_row_count = row_count.div_ceil(TERNARY_CODES_PER_BYTE);
                self.check_shape(codes, packed_row_count, column_count)?;
                let encoding = Encoding::BitNet { packed_row_count };
                Ok(DetectedFormat { format: Format::BlockQuant(BlockQuantType::Ternary), encoding })
            }
            // MLX's float modes differ only in their U32 words per scale: 4 for MXFP4, 8 for MXFP8 and 2 for NVFP4.
            Dtype::U32 if scales.has_byte_dtype() => match code_width / scale_width.max(1) {
                4 => accept_mxfp4(),
                8 if column_count.is_multiple_of(MX_BLOCK_SIZE) => {
                    check_block_shapes(MX_BLOCK_SIZE, 8)?;
                    accept_fp8(MXFP8_BLOCK_SHAPE)
                }
                _ => accept_native(Format::Nvfp4),
            },
            // MLX stores the MoE routers of some families in 8-bit affine mode, regardless of the model's mode.
            Dtype::U32 if let Some(biases) = self.find_tensor("biases") => {
                if code_width.checked_mul(size_of::<u32>()) != Some(column_count) {
                    return Err(codes.make_error("is in MLX's affine mode, which is supported only with 8 bits"));
                }
                let group_size = (column_count / scale_width.max(1)).max(1);
                check_block_shapes(group_size, 8)?;
                self.check_shape(biases, row_count, column_count / group_size)?;
                scales.require_float_format()?;
                biases.require_float_format()?;
                let encoding = Encoding::Affine { scales: scales.clone(), biases: biases.clone(), group_size };
                Ok(DetectedFormat { format: Format::F32, encoding })
            }
            Dtype::F8_E4M3 if scales.has_byte_dtype() || scales.float_format().is_some() => {
                self.check_shape(codes, row_count, column_count)?;
                accept_fp8(self.detect_fp8_block_shape(scales)?)
            }
            _ => Err(scales.make_type_error()),
        }
    }

    /// Detects the granularity of FP8 `scales`: the config's block shape, MXFP8 blocks, per row, or per tensor.
    fn detect_fp8_block_shape(&self, scales: &Tensor) -> Result<BlockShape> {
        let Self { row_count, column_count, .. } = *self;
        let compute_scale_shape = |block: BlockShape| {
            self.get_tensor_shape(row_count.div_ceil(block.height), column_count.div_ceil(block.width))
        };
        let actual_shape = match (&scales.shape[..], self.stack) {
            ([], None) => vec![1, 1],
            (&[scale_row_count], None) => vec![scale_row_count, 1],
            (&[scale_row_count, 1, scale_column_count, 1], None) => vec![scale_row_count, scale_column_count],
            (&[expert_count], Some(_)) => vec![expert_count, 1, 1],
            (&[expert_count, scale_row_count], Some(_)) => vec![expert_count, scale_row_count, 1],
            (shape, _) => shape.to_vec(),
        };
        // Stacked experts are read as one matrix, so a block must not span two experts.
        let is_match = |block: &BlockShape| {
            compute_scale_shape(*block) == actual_shape
                && (self.stack.is_none() || row_count.is_multiple_of(block.height))
        };

        let declared = self.quantization_config.fp8_block_shape;
        let per_row = BlockShape { height: 1, width: column_count };
        let per_tensor = BlockShape { height: row_count, width: column_count };
        [declared, MXFP8_BLOCK_SHAPE, per_row, per_tensor]
            .into_iter()
            .find(is_match)
            .ok_or_else(|| scales.make_shape_error(&compute_scale_shape(declared)))
    }

    /// Returns the per-tensor scale with the first of `names` that the module has.
    fn find_scale(&self, names: &[ScaleName]) -> Result<Option<StoredScale>> {
        let StackPosition { index, expert_count } = self.stack.unwrap_or(StackPosition { index: 0, expert_count: 1 });
        for name in names {
            let Some(tensor) = self.find_tensor(name.suffix) else { continue };
            // Producers write a scalar with the shape `[]` or `[1]`.
            if tensor.shape != [expert_count] && !(expert_count == 1 && tensor.shape.is_empty()) {
                return Err(tensor.make_shape_error(&[expert_count]));
            }
            tensor.require_float_format()?;
            return Ok(Some(StoredScale { tensor: tensor.clone(), index, is_divisor: name.is_divisor }));
        }
        Ok(None)
    }
}

/// Returns `codes`, with the last two axes merged if it is a tensor of blocks: `[..., blocks, bytes of a block]`.
fn merge_block_axes(codes: &Arc<Tensor>) -> Arc<Tensor> {
    match codes.shape.split_last_chunk::<2>() {
        Some((outer_axes, [block_count, block_bytes])) if codes.name.ends_with(BLOCKS_SUFFIX) => {
            let shape = outer_axes.iter().copied().chain([block_count.saturating_mul(*block_bytes)]).collect();
            Arc::new(Tensor { shape, ..Tensor::clone(codes) })
        }
        _ => codes.clone(),
    }
}

/// Reads the F32 tensor scale that follows the blocks of an I2_S tensor.
fn read_i2_s_scale(tensor: &Tensor) -> Result<f32> {
    let code_bytes = tensor.element_count() / TERNARY_CODES_PER_BYTE;
    let bytes = tensor.file.read_bytes(tensor.offset + code_bytes as u64, size_of::<f32>())?;
    let scale = f32::from_le_bytes(bytes.as_chunks().0[0]);
    validate_tensor_scale(tensor, scale, scale)
}
