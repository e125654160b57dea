//! A tensor in a safetensors or GGUF file.
//!
//! Tensors are read with positional reads rather than memory-mapped. They therefore do not count toward the process's
//! resident memory, and a file that is truncated while open causes an error rather than `SIGBUS`.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::{Pod, cast_slice_mut};
use positioned_io::ReadAt;
use safetensors::Dtype;

use crate::gguf::tensor_types::{F8_E4M3_TYPE_ID, GgmlType};
use crate::{Error, Format, InFile, MatrixInfo, QuantizedRows, Result};

/// A checkpoint's tensors, by name.
pub(super) type TensorMap = BTreeMap<String, Arc<Tensor>>;

/// An open weight file, which its tensors share.
pub(super) struct DataFile {
    pub path: PathBuf,
    pub byte_count: u64,
    file: File,
}

impl DataFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let file = File::open(path).in_file(path)?;
        Ok(Arc::new(Self { path: path.to_owned(), byte_count: file.metadata().in_file(path)?.len(), file }))
    }

    pub fn read_bytes(&self, offset: u64, byte_count: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; byte_count];
        self.read_exact_at(offset, &mut bytes)?;
        Ok(bytes)
    }

    fn read_exact_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(offset, buffer).in_file(&self.path)
    }
}

#[derive(Clone, Copy)]
pub(super) enum ElementType {
    Safetensors(Dtype),
    Ggml(&'static GgmlType),
}

impl Display for ElementType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Safetensors(dtype) => dtype.fmt(formatter),
            Self::Ggml(ggml_type) => formatter.write_str(ggml_type.name),
        }
    }
}

/// A tensor whose data is known to be within the bounds of its file.
#[derive(Clone)]
pub(super) struct Tensor {
    pub name: String,
    pub file: Arc<DataFile>,
    /// The byte offset of the data from the start of the file.
    pub offset: u64,
    pub element_type: ElementType,
    pub shape: Vec<usize>,
    /// A copy of the data, which is read instead of the file.
    pub buffer: Option<Arc<Vec<u8>>>,
}

impl Tensor {
    pub fn make_error(&self, message: impl Display) -> Error {
        Error::file(&self.file.path, format!("tensor {} {message}", self.name))
    }

    pub fn make_type_error(&self) -> Error {
        self.make_error(format!("has the type {}, which is not supported for this tensor", self.element_type))
    }

    pub fn make_shape_error(&self, expected_shape: &[usize]) -> Error {
        self.make_error(format!("has the shape {:?}, but the model's config implies {expected_shape:?}", self.shape))
    }

    pub fn has_dtype(&self, dtype: Dtype) -> bool {
        matches!(self.element_type, ElementType::Safetensors(actual) if actual == dtype)
    }

    pub fn require_dtype(&self, dtype: Dtype) -> Result<()> {
        if self.has_dtype(dtype) { Ok(()) } else { Err(self.make_type_error()) }
    }

    pub fn rename(&self, name: String) -> Self {
        Self { name, ..self.clone() }
    }

    /// Returns element `index` of the first axis of a float tensor.
    pub fn slice_first_axis(&self, index: usize) -> Self {
        let offset = self.offset + (index * self.element_count() / self.shape[0] * self.get_element_bytes()) as u64;
        Self { offset, shape: self.shape[1..].to_vec(), buffer: None, ..self.clone() }
    }

    /// Returns a copy of a float or I32 tensor that has its data in memory.
    pub fn read_into_memory(&self) -> Result<Arc<Self>> {
        let bytes = self.read_rows(&(0..self.element_count()), self.get_element_bytes())?;
        Ok(Arc::new(Self { buffer: Some(Arc::new(bytes)), ..self.clone() }))
    }

    /// The element size of a float or I32 tensor.
    fn get_element_bytes(&self) -> usize {
        self.float_format().map_or(size_of::<i32>(), |format| format.block_layout().code_bytes)
    }

    /// Whether the elements are bytes that may be E8M0 scales. Some producers declare those as U8.
    pub fn has_byte_dtype(&self) -> bool {
        self.has_dtype(Dtype::U8) || self.has_dtype(Dtype::F8_E8M0)
    }

    pub fn element_count(&self) -> usize {
        self.shape.iter().product()
    }

    /// The tensor's format, if its type is F32, F16 or BF16.
    pub fn float_format(&self) -> Option<Format> {
        match self.element_type {
            ElementType::Safetensors(Dtype::F32) => Some(Format::F32),
            ElementType::Safetensors(Dtype::F16) => Some(Format::F16),
            ElementType::Safetensors(Dtype::BF16) => Some(Format::Bf16),
            ElementType::Safetensors(_) => None,
            ElementType::Ggml(ggml_type) => {
                Some(ggml_type.format).filter(|format| format.is_float() && ggml_type.id != F8_E4M3_TYPE_ID)
            }
        }
    }

    pub fn require_float_format(&self) -> Result<Format> {
        self.float_format().ok_or_else(|| self.make_type_error())
    }

    /// Reads the raw bytes of `rows`, treating the data as consecutive rows of `row_bytes` bytes.
    pub fn read_rows(&self, rows: &Range<usize>, row_bytes: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; rows.len() * row_bytes];
        self.read_exact_at(rows.start * row_bytes, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads the raw bytes of `columns` of a two-dimensional float or I32 tensor, transposed to `[columns, rows]`.
    pub fn read_columns(&self, columns: &Range<usize>) -> Result<Vec<u8>> {
        match self.get_element_bytes() {
            2 => self.transpose_columns::<2>(columns),
            _ => self.transpose_columns::<4>(columns),
        }
    }

    /// Like [`Self::read_columns`], for a float tensor that is read as F32.
    pub fn read_float_columns(&self, columns: &Range<usize>) -> Result<Vec<f32>> {
        Ok(decode_floats(self.require_float_format()?, self.read_columns(columns)?))
    }

    fn transpose_columns<const ELEMENT_BYTES: usize>(&self, columns: &Range<usize>) -> Result<Vec<u8>> {
        let row_count = self.shape[0];
        let column_count = self.shape[1];
        let mut transposed = vec![[0u8; ELEMENT_BYTES]; columns.len() * row_count];
        let mut row = vec![[0u8; ELEMENT_BYTES]; columns.len()];
        for row_index in 0..row_count {
            self.read_exact_at((row_index * column_count + columns.start) * ELEMENT_BYTES, row.as_flattened_mut())?;
            for (output, element) in transposed.chunks_exact_mut(row_count).zip(&row) {
                output[row_index] = *element;
            }
        }
        Ok(transposed.into_flattened())
    }

    /// Fills `output` with the bytes at `offset` from the start of the data.
    fn read_exact_at(&self, offset: usize, output: &mut [u8]) -> Result<()> {
        let Some(buffer) = &self.buffer else { return self.file.read_exact_at(self.offset + offset as u64, output) };
        output.copy_from_slice(&buffer[offset..][..output.len()]);
        Ok(())
    }

    /// Reads a range of elements from a float tensor or a tensor of E8M0 scales.
    pub fn read_floats(&self, elements: &Range<usize>) -> Result<Vec<f32>> {
        if self.has_byte_dtype() {
            return Ok(self.read_rows(elements, 1)?.into_iter().map(decode_e8m0).collect());
        }
        let format = self.require_float_format()?;
        Ok(decode_floats(format, self.read_rows(elements, format.block_layout().code_bytes)?))
    }
}

fn decode_floats(format: Format, codes: Vec<u8>) -> Vec<f32> {
    let column_count = codes.len() / format.block_layout().code_bytes;
    let info = MatrixInfo { format, row_count: 1, column_count, tensor_scale: 1.0 };
    QuantizedRows { info, codes, scales: Vec::new() }.dequantize()
}

/// Returns `2^(byte - 127)`. Byte 0 gives a subnormal, and byte 255, which encodes NaN, gives infinity.
fn decode_e8m0(byte: u8) -> f32 {
    f32::from_bits((u32::from(byte) << 23).max(1 << 22))
}

/// A handle to a tensor in a [`SafetensorsFile`](super::SafetensorsFile) or a [`Checkpoint`](super::Checkpoint).
#[derive(Clone, Copy)]
pub struct TensorRef<'a>(pub(super) &'a Tensor);

impl<'a> TensorRef<'a> {
    /// Creates an error that names the file and the tensor, followed by `message`.
    pub fn make_error(self, message: impl Display) -> Error {
        self.0.make_error(message)
    }

    /// The dimensions, outermost first.
    pub fn shape(self) -> &'a [usize] {
        &self.0.shape
    }

    /// Returns `self` if its shape equals `expected_shape`, ignoring dimensions of size 1.
    pub fn require_shape(self, expected_shape: &[usize]) -> Result<Self> {
        let is_significant = |size: &&usize| **size != 1;
        if self.shape().iter().filter(is_significant).eq(expected_shape.iter().filter(is_significant)) {
            Ok(self)
        } else {
            Err(self.make_error(format!("has the shape {:?}, but {expected_shape:?} is needed", self.shape())))
        }
    }

    /// Whether the tensor's type is F32, F16 or BF16.
    pub fn is_float(self) -> bool {
        self.0.float_format().is_some()
    }

    /// Reads a whole F32, F16 or BF16 tensor as F32.
    pub fn read_floats(self) -> Result<Vec<f32>> {
        self.0.require_float_format()?;
        self.0.read_floats(&(0..self.0.element_count()))
    }

    /// Reads a whole tensor whose type is one of `dtypes`. Each of `dtypes` must have the same size as `T`.
    pub fn read_values<T: Pod>(self, dtypes: &[Dtype]) -> Result<Vec<T>> {
        self.read_range(dtypes, 0..self.0.element_count())
    }

    /// Like [`Self::read_values`], for a range of `elements` in row-major order.
    pub fn read_range<T: Pod>(self, dtypes: &[Dtype], elements: Range<usize>) -> Result<Vec<T>> {
        if !dtypes.iter().any(|&dtype| self.0.has_dtype(dtype)) {
            return Err(self.0.make_type_error());
        }
        if elements.start > elements.end || elements.end > self.0.element_count() {
            return Err(
                self.make_error(format!("does not contain the element range {elements:?}; the file is corrupt"))
            );
        }

        let mut values = vec![T::zeroed(); elements.len()];
        self.0.read_exact_at(elements.start * size_of::<T>(), cast_slice_mut(&mut values))?;
        Ok(values)
    }
}
