//! Resolves the type of a GGUF tensor and validates its size.

use std::path::Path;
use std::sync::Arc;

use super::hadamard::HadamardDeclaration;
use super::tensor::{DataFile, ElementType, Tensor};
use crate::gguf::tensor_types::{GGML_TYPES, GgmlType, I2_S_TRAILER_BYTES, I2_S_TYPE_ID};
use crate::gguf::{Gguf, TensorEntry};
use crate::{Error, Result};

/// Returns an error unless every tensor of `gguf` has a supported type and the size of that type, and any Hadamard
/// transform is supported. It opens no file.
pub fn check_gguf_tensor_types(gguf: &Gguf) -> Result<()> {
    HadamardDeclaration::from_gguf(gguf)?;
    gguf.tensors.iter().try_for_each(|entry| require_ggml_type(&gguf.files[entry.file_index], entry).map(drop))
}

pub(super) fn resolve_gguf_tensor(file: &Arc<DataFile>, entry: &TensorEntry) -> Result<Tensor> {
    let ggml_type = require_ggml_type(&file.path, entry)?;
    Ok(Tensor {
        name: entry.name.clone(),
        file: file.clone(),
        offset: entry.offset,
        element_type: ElementType::Ggml(ggml_type),
        shape: entry.shape.clone(),
        buffer: None,
    })
}

fn require_ggml_type(path: &Path, entry: &TensorEntry) -> Result<&'static GgmlType> {
    find_ggml_type(entry).map_err(|message| Error::file(path, format!("tensor {} {message}", entry.name)))
}

/// Finds the only type that matches both the entry's type ID and its size. Forks of ggml have reassigned some IDs.
fn find_ggml_type(entry: &TensorEntry) -> Result<&'static GgmlType, String> {
    let TensorEntry { type_id, shape, padded_bytes, alignment, .. } = entry;
    let weight_count = shape.iter().fold(1u64, |count, &size| count.saturating_mul(size as u64));
    let compute_byte_count = |ggml_type: &GgmlType| {
        let block_count = weight_count / ggml_type.block_size as u64;
        let trailer_bytes = if ggml_type.id == I2_S_TYPE_ID { I2_S_TRAILER_BYTES } else { 0 };
        block_count.saturating_mul(ggml_type.block_bytes as u64).saturating_add(trailer_bytes)
    };
    let has_whole_blocks = |ggml_type: &GgmlType| shape.last().unwrap_or(&1).is_multiple_of(ggml_type.block_size);

    let candidates = GGML_TYPES.iter().filter(|ggml_type| ggml_type.id == *type_id);
    let Some(first_candidate) = candidates.clone().next() else {
        return Err(format!("has the type id {type_id}, which is not supported"));
    };
    let matches = Vec::from_iter(candidates.filter(|ggml_type| {
        let padding = padded_bytes.checked_sub(compute_byte_count(ggml_type));
        has_whole_blocks(ggml_type) && padding.is_some_and(|padding| padding < *alignment)
    }));

    let GgmlType { name, block_size, .. } = first_candidate;
    match matches[..] {
        [ggml_type] => Ok(ggml_type),
        [first, second, ..] => {
            Err(format!("could be {} or {}, which share the type id {type_id}", first.name, second.name))
        }
        [] if !has_whole_blocks(first_candidate) => {
            Err(format!("has the shape {shape:?}, but the row length of {name} must be a multiple of {block_size}"))
        }
        [] => Err(format!(
            "has {padded_bytes} bytes, but {name} requires {}; the file is truncated, or uses the type ids of a ggml fork",
            compute_byte_count(first_candidate)
        )),
    }
}
