//! Lookups and scale computations on a model's tensors.

use std::collections::BTreeMap;

use lowbit_formats::format::{compute_absmax, nvfp4};
use lowbit_formats::{Format, Result, WeightSource};
use lowbit_llm::{ModelSpec, Tensor, TensorKind};
use rayon::prelude::*;

use crate::dialect::Dialect;

/// The largest input magnitude that calibration observed for each matrix, by module name.
pub type InputAbsmaxMap = BTreeMap<String, f32>;

/// Returns the tensor called `name`, and panics if there is none.
pub fn find_tensor_mut<'a>(tensors: &'a mut [Tensor], name: &str) -> &'a mut Tensor {
    tensors.iter_mut().find(|tensor| tensor.name == name).unwrap_or_else(|| panic!("tensor {name} is not in the list"))
}

/// Whether `tensor` is a decoder layer's matrix whose target format is quantized.
pub fn is_quantized_layer_matrix(tensor: &Tensor) -> bool {
    tensor.kind.is_layer_matrix() && !tensor.info.format.is_float()
}

pub fn is_embedding_or_lm_head(tensor: &Tensor) -> bool {
    matches!(tensor.kind, TensorKind::Embedding | TensorKind::LmHead)
}

/// Returns one tensor scale for all the NVFP4 matrices in `matrices`, or 1 if there are none.
///
/// Other engines fuse matrices that share an input, and assume that their tensor scales are equal.
pub fn compute_shared_tensor_scale<'a>(matrices: impl IntoIterator<Item = &'a Tensor>) -> Result<f32> {
    let nvfp4_matrices = matrices.into_iter().filter(|matrix| matrix.info.format == Format::Nvfp4);
    let absmax_values = nvfp4_matrices.map(compute_weight_absmax).collect::<Result<Vec<_>>>()?;
    Ok(absmax_values.into_iter().reduce(f32::max).map_or(1.0, nvfp4::compute_tensor_scale))
}

/// Returns the tensor scale of `matrices`, which share an input: 1 if `dialect` requires that, so that the block scales
/// carry the whole magnitude, and otherwise their shared scale.
pub fn select_tensor_scale<'a>(
    spec: &ModelSpec,
    dialect: Option<Dialect>,
    matrices: impl Iterator<Item = &'a Tensor> + Clone,
) -> Result<f32> {
    if requires_unit_tensor_scale(spec, dialect, matrices.clone()) {
        Ok(1.0)
    } else {
        compute_shared_tensor_scale(matrices)
    }
}

/// Whether there is a `dialect`, and it requires a tensor scale of 1 for any of `matrices`.
pub fn requires_unit_tensor_scale<'a>(
    spec: &ModelSpec,
    dialect: Option<Dialect>,
    matrices: impl IntoIterator<Item = &'a Tensor>,
) -> bool {
    dialect.is_some_and(|dialect| matrices.into_iter().any(|matrix| dialect.requires_unit_tensor_scale(spec, matrix)))
}

/// Returns the largest weight magnitude in `tensor`, or an error if any weight is not finite.
pub fn compute_weight_absmax(tensor: &Tensor) -> Result<f32> {
    let row_ranges = tensor.info.split_rows().into_par_iter();
    let absmax_values = row_ranges.map(|rows| Ok(compute_absmax(&tensor.stored.read_rows(rows)?.dequantize())));
    absmax_values.try_reduce(|| 0.0, |left, right| Ok(left.max(right)))
}
