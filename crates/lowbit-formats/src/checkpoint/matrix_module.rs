//! Finds the tensors of a module that contains a matrix.
//!
//! They are named `MODULE.weight`, `MODULE.weight_scale` and so on. A stack of experts may instead be a bare parameter,
//! whose tensors are `MODULE` or `MODULE_blocks`, and `MODULE_scale_inv` and so on.

use std::path::Path;
use std::sync::Arc;

use super::dialect::{QWEIGHT, WEIGHT, WEIGHT_PACKED};
use super::quantization_config::QuantizationConfig;
use super::tensor::{Tensor, TensorMap};
use crate::{Error, Format, MatrixInfo, Result};

/// The suffix of gpt-oss's MXFP4 codes, which have an extra last axis for the bytes of a block.
pub(super) const BLOCKS_SUFFIX: &str = "_blocks";

/// The position of a matrix in a module that stacks one matrix per expert.
#[derive(Clone, Copy)]
pub(super) struct StackPosition {
    pub index: usize,
    pub expert_count: usize,
}

/// A checkpoint module, such as `lm_head`, that is expected to contain a `[row_count, column_count]` matrix.
pub(super) struct MatrixModule<'a> {
    pub checkpoint_path: &'a Path,
    pub tensors: &'a TensorMap,
    pub quantization_config: &'a QuantizationConfig,
    pub name: &'a str,
    pub row_count: usize,
    pub column_count: usize,
    pub stack: Option<StackPosition>,
}

/// Returns the tensor with the weights or the codes of `module`.
pub(super) fn find_codes<'a>(tensors: &'a TensorMap, module: &str) -> Option<&'a Arc<Tensor>> {
    let names = [WEIGHT, WEIGHT_PACKED, QWEIGHT].into_iter().map(|suffix| format!("{module}.{suffix}"));
    names.chain([module.into(), format!("{module}{BLOCKS_SUFFIX}")]).find_map(|name| tensors.get(&name))
}

impl MatrixModule<'_> {
    pub fn get_info(&self, format: Format) -> MatrixInfo {
        MatrixInfo { format, row_count: self.row_count, column_count: self.column_count, tensor_scale: 1.0 }
    }

    /// Returns `[row_count, column_count]`, preceded by the expert count if the module is stacked.
    pub fn get_tensor_shape(&self, row_count: usize, column_count: usize) -> Vec<usize> {
        self.stack.map(|stack| stack.expert_count).into_iter().chain([row_count, column_count]).collect()
    }

    pub fn check_shape(&self, tensor: &Tensor, row_count: usize, column_count: usize) -> Result<()> {
        let expected_shape = self.get_tensor_shape(row_count, column_count);
        if tensor.shape == expected_shape { Ok(()) } else { Err(tensor.make_shape_error(&expected_shape)) }
    }

    pub fn find_tensor(&self, suffix: &str) -> Option<&Arc<Tensor>> {
        let separators: &[char] = if self.stack.is_some() { &['.', '_'] } else { &['.'] };
        separators.iter().find_map(|separator| self.tensors.get(&format!("{}{separator}{suffix}", self.name)))
    }

    /// For a module `PARENT.shard_N`, which is a range of the rows of a large table, finds a tensor of the whole table.
    pub fn find_parent_tensor(&self, suffix: &str) -> Option<&Arc<Tensor>> {
        let (parent, _) = self.name.rsplit_once('.').filter(|(_, child)| child.starts_with("shard_"))?;
        self.tensors.get(&format!("{parent}.{suffix}"))
    }

    pub fn require_tensor(&self, suffix: &str) -> Result<&Arc<Tensor>> {
        self.find_tensor(suffix).ok_or_else(|| self.make_missing_error(suffix))
    }

    pub fn make_missing_error(&self, suffix: &str) -> Error {
        Error::file(self.checkpoint_path, format!("tensor {}.{suffix} is missing", self.name))
    }
}
