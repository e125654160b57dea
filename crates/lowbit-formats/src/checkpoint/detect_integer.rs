//! Locates and validates the tensors of a matrix of [packed integers](super::integer).

use std::sync::Arc;

use safetensors::Dtype;

use super::dialect::{QWEIGHT, WEIGHT_SCALE};
use super::encoding::Encoding;
use super::integer::{IntegerEncoding, IntegerLayout, WORD_BITS};
use super::matrix_module::MatrixModule;
use super::quantization_config::IntegerScheme;
use super::stored_matrix::StoredMatrix;
use super::tensor::{Tensor, TensorRef};
use crate::{Format, InputTransform, Result};

/// The suffixes of the tensors that accompany the codes.
struct IntegerTensorNames {
    scales: &'static str,
    zero_points: &'static str,
    group_indices: &'static str,
}

const GPTQ_NAMES: IntegerTensorNames =
    IntegerTensorNames { scales: "scales", zero_points: "qzeros", group_indices: "g_idx" };
const COMPRESSED_TENSORS_NAMES: IntegerTensorNames =
    IntegerTensorNames { scales: WEIGHT_SCALE, zero_points: "weight_zero_point", group_indices: "weight_g_idx" };
const SHAPE_SUFFIX: &str = "weight_shape";

impl MatrixModule<'_> {
    /// Opens a matrix whose `codes` are I32 words. Its bit width and group size are inferred from the shapes, because
    /// they may differ between modules.
    pub fn open_integer_matrix(&self, codes: &Arc<Tensor>) -> Result<StoredMatrix> {
        let Self { row_count, column_count, .. } = *self;
        let is_input_major = codes.name.ends_with(QWEIGHT);
        let scheme = self.quantization_config.integer_scheme.filter(|scheme| {
            self.stack.is_none() && is_input_major == (scheme.layout != IntegerLayout::CompressedTensors)
        });
        let scheme = scheme.ok_or_else(|| {
            codes.make_error("contains packed integers in a layout that quantization_config does not declare")
        })?;
        let names = if is_input_major { GPTQ_NAMES } else { COMPRESSED_TENSORS_NAMES };
        let bits = self.detect_bits(codes, scheme.layout)?;

        let scales = self.require_tensor(names.scales)?;
        scales.require_float_format()?;
        let group_size = self.detect_group_size(scales, scheme);
        let group_count = column_count.div_ceil(group_size);
        let check_group_shape = |tensor: &Tensor, output_count: usize| match is_input_major {
            true => self.check_shape(tensor, group_count, output_count),
            false => self.check_shape(tensor, output_count, group_count),
        };
        check_group_shape(scales, row_count)?;

        let zero_points = match scheme.requires_zero_points {
            true => Some(self.require_tensor(names.zero_points)?),
            false => self.find_tensor(names.zero_points),
        };
        if let Some(zero_points) = zero_points {
            zero_points.require_dtype(Dtype::I32)?;
            check_group_shape(zero_points, count_words(row_count, bits))?;
        }

        let group_indices = self.find_tensor(names.group_indices);
        let column_order = match group_indices {
            Some(tensor) => read_column_order(tensor, column_count, group_size)?,
            None => None,
        };
        let mut encoding = IntegerEncoding {
            layout: scheme.layout,
            bits,
            group_size,
            scales: scales.clone(),
            zero_points: zero_points.cloned(),
            is_symmetric: zero_points.is_none(),
            column_order: column_order.clone(),
            metadata_tensors: group_indices.into_iter().chain(self.find_tensor(SHAPE_SUFFIX)).cloned().collect(),
        };
        // GPTQ stores zero points even if it is symmetric, and its config may be overridden for each module.
        if matches!(scheme.layout, IntegerLayout::GptqV1 | IntegerLayout::GptqV2) {
            let values = encoding.read_zero_points(&(0..row_count), group_count)?;
            encoding.is_symmetric = values.iter().all(|&value| value == encoding.get_symmetric_zero_point());
        }

        let matrix = StoredMatrix::new(self.get_info(Format::F32), codes.clone(), Encoding::Integer(encoding.into()));
        Ok(match column_order {
            Some(column_order) => matrix.restore_rows(column_order),
            None => matrix,
        })
    }

    fn detect_bits(&self, codes: &Tensor, layout: IntegerLayout) -> Result<usize> {
        let Self { row_count, column_count, .. } = *self;
        let compute_shape = |bits: usize| match layout {
            IntegerLayout::GptqV1 | IntegerLayout::GptqV2 => [count_words(column_count, bits), row_count],
            IntegerLayout::Awq => [column_count, count_words(row_count, bits)],
            IntegerLayout::CompressedTensors => [row_count, count_words(column_count, bits)],
        };
        let bits = layout.list_bit_widths().iter().copied().find(|&bits| codes.shape == compute_shape(bits));
        bits.ok_or_else(|| codes.make_shape_error(&compute_shape(4)))
    }

    /// Returns the group size that gives `scales` its number of groups. The declared size has priority, since it is the
    /// only one that can leave the last group incomplete.
    fn detect_group_size(&self, scales: &Tensor, scheme: IntegerScheme) -> usize {
        let column_count = self.column_count;
        let group_count = (scales.element_count() / self.row_count).max(1);
        match scheme.group_size {
            Some(size) if column_count.div_ceil(size) == group_count => size,
            _ if column_count.is_multiple_of(group_count) => column_count / group_count,
            declared_size => declared_size.unwrap_or(column_count),
        }
    }
}

fn count_words(field_count: usize, bits: usize) -> usize {
    (field_count * bits).div_ceil(WORD_BITS)
}

/// Reads each column's group index, and returns the permutation that sorts the columns by group if they are unsorted.
fn read_column_order(tensor: &Tensor, column_count: usize, group_size: usize) -> Result<Option<Arc<InputTransform>>> {
    let group_indices: Vec<i32> = TensorRef(tensor).require_shape(&[column_count])?.read_values(&[Dtype::I32])?;
    let mut columns = Vec::from_iter(0..column_count as u32);
    columns.sort_by_key(|&column| group_indices[column as usize]);

    let sorted_indices = columns.iter().map(|&column| usize::try_from(group_indices[column as usize]).ok());
    if !sorted_indices.eq((0..column_count).map(|column| Some(column / group_size))) {
        return Err(tensor.make_error(format!("does not assign {group_size} columns to each group")));
    }
    Ok((!group_indices.is_sorted()).then(|| Arc::new(InputTransform::from_permutation(columns))))
}
