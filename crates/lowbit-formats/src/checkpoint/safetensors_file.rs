//! Reads and serializes a single safetensors file with arbitrary tensors.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::cast_slice;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};

use super::tensor::{DataFile, ElementType, Tensor, TensorRef};
use crate::error::WithContext;
use crate::files::{PLACEHOLDER_PREFIX_BYTES, format_truncation_message, reject_placeholder};
use crate::{Error, InFile, Result};

/// The size of the `u64` header length that starts the file.
pub(super) const LENGTH_PREFIX_BYTES: u64 = 8;
/// The header size limit of the safetensors specification.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// An open safetensors file. Opening it reads only its header.
pub struct SafetensorsFile {
    path: PathBuf,
    tensors: BTreeMap<String, Tensor>,
    metadata: HashMap<String, String>,
}

impl SafetensorsFile {
    /// Opens `path`, and checks that every tensor is within the file's bounds.
    pub fn open(path: &Path) -> Result<Self> {
        let Header { tensors, metadata } = read_header(&DataFile::open(path)?)?;
        let tensors = tensors.into_iter().map(|tensor| (tensor.name.clone(), tensor)).collect();
        Ok(Self { path: path.into(), tensors, metadata })
    }

    /// Serializes F32 `tensors`, each given as its name, shape and values. `path` is used only in error messages.
    pub fn serialize<'a>(
        path: &Path,
        tensors: impl IntoIterator<Item = (&'a str, Vec<usize>, &'a [f32])>,
        metadata: HashMap<String, String>,
    ) -> Result<Vec<u8>> {
        let mut views = Vec::new();
        for (name, shape, values) in tensors {
            views.push((name, TensorView::new(Dtype::F32, shape, cast_slice(values)).in_file(path)?));
        }
        safetensors::serialize(views, Some(metadata)).in_file(path)
    }

    /// Creates an error that names the file.
    pub fn make_error(&self, message: impl Display) -> Error {
        Error::file(&self.path, message)
    }

    /// Returns the value of `key` in the header's `__metadata__`.
    pub fn get_metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// The tensor names, in sorted order.
    pub fn tensor_names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    /// Returns the tensor `name`, or `None` if it is missing.
    pub fn find_tensor(&self, name: &str) -> Option<TensorRef<'_>> {
        self.tensors.get(name).map(TensorRef)
    }

    /// Returns the tensor `name`, or an error if it is missing.
    pub fn get_tensor(&self, name: &str) -> Result<TensorRef<'_>> {
        self.find_tensor(name).ok_or_else(|| self.make_error(format!("tensor {name} is missing")))
    }
}

pub(super) struct Header {
    pub tensors: Vec<Tensor>,
    pub metadata: HashMap<String, String>,
}

/// Parses the header of `file`, and checks that every tensor is within the file's bounds.
pub(super) fn read_header(file: &Arc<DataFile>) -> Result<Header> {
    let path = &file.path;
    let make_truncation_error =
        |required_bytes: u64| Error::file(path, format_truncation_message(file.byte_count, required_bytes));

    let prefix = file.read_bytes(0, PLACEHOLDER_PREFIX_BYTES.min(file.byte_count) as usize)?;
    reject_placeholder(path, &prefix)?;
    let length_prefix = prefix.first_chunk().ok_or_else(|| make_truncation_error(LENGTH_PREFIX_BYTES))?;
    let header_bytes = u64::from_le_bytes(*length_prefix);
    if header_bytes > MAX_HEADER_BYTES {
        return Err(Error::file(path, format!("not a safetensors file: its header length is {header_bytes} bytes")));
    }
    let data_offset = LENGTH_PREFIX_BYTES + header_bytes;
    if data_offset > file.byte_count {
        return Err(make_truncation_error(data_offset));
    }

    let json = file.read_bytes(LENGTH_PREFIX_BYTES, header_bytes as usize)?;
    let header: Metadata = serde_json::from_slice(&json).with_context(path, "invalid safetensors header")?;
    let required_bytes = data_offset.saturating_add(header.data_len() as u64);
    if required_bytes > file.byte_count {
        return Err(make_truncation_error(required_bytes));
    }

    let tensors = header.tensors().into_iter().map(|(name, info)| Tensor {
        name,
        file: file.clone(),
        offset: data_offset + info.data_offsets.0 as u64,
        element_type: ElementType::Safetensors(info.dtype),
        shape: info.shape.clone(),
        buffer: None,
    });
    Ok(Header { tensors: tensors.collect(), metadata: header.metadata().clone().unwrap_or_default() })
}
