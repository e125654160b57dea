//! Writes a version 3 GGUF file in chunks of rows, so that memory use is independent of the model size.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use serde_json::{Map, Value};

use super::layout::{DEFAULT_ALIGNMENT, MAGIC, value_type};
use super::tensor_types::{GgmlType, find_writable_type};
use crate::{Error, Format, InFile, MatrixInfo, Result, WeightSource};

const VERSION: u32 = 3;

/// A tensor to write.
pub struct OutputTensor {
    /// The full tensor name.
    pub name: String,
    /// The dimensions, outermost first as in safetensors.
    pub shape: Vec<usize>,
    /// Matrices of one format, whose rows are concatenated to form the tensor. Their tensor scales are not written.
    pub parts: Vec<Box<dyn WeightSource>>,
}

struct TensorLayout {
    ggml_type: &'static GgmlType,
    /// The size of the tensor's data, without padding.
    byte_count: usize,
}

impl OutputTensor {
    fn compute_layout(&self) -> Result<TensorLayout, String> {
        let Self { name, shape, parts } = self;
        let part_infos = Vec::from_iter(parts.iter().map(|part| part.info()));
        let weight_count: usize = shape.iter().product();
        assert_eq!(part_infos.iter().map(|info| info.row_count * info.column_count).sum::<usize>(), weight_count);

        let MatrixInfo { format, column_count, .. } = part_infos[0];
        if let Some(other) = part_infos.iter().find(|info| info.format != format) {
            return Err(format!("tensor {name} cannot contain both {format} and {}", other.format));
        }
        let ggml_type = find_writable_type(format)
            .filter(|ggml_type| column_count.is_multiple_of(ggml_type.block_size))
            .ok_or_else(|| format!("tensor {name} cannot store {format} with {column_count} columns"))?;
        Ok(TensorLayout { ggml_type, byte_count: weight_count / ggml_type.block_size * ggml_type.block_bytes })
    }
}

/// Whether [`write_file`] accepts a matrix with this `format` and `column_count`. GGUF does not pad rows.
pub fn is_writable(format: Format, column_count: usize) -> bool {
    find_writable_type(format).is_some_and(|ggml_type| column_count.is_multiple_of(ggml_type.block_size))
}

/// Creates `path`, which must not exist, writes the model to it, and syncs it to disk.
///
/// Numbers are written with the types that llama.cpp requires: F32 for floats, U32 for integers, and I32 for integers
/// in arrays.
pub fn write_file(path: &Path, metadata: &Map<String, Value>, tensors: &[OutputTensor]) -> Result<()> {
    let mut header = MAGIC.to_vec();
    header.extend(VERSION.to_le_bytes());
    header.extend(encode_size(tensors.len()));
    header.extend(encode_size(metadata.len()));
    for (key, value) in metadata {
        let encoded = encode_value(value).ok_or_else(|| {
            Error::file(path, format!("metadata key {key} has the value {value}, which GGUF cannot represent"))
        })?;
        header.extend(encode_string(key));
        header.extend(encoded.type_id.to_le_bytes());
        header.extend(encoded.bytes);
    }

    let layouts = tensors.iter().map(OutputTensor::compute_layout).collect::<Result<Vec<_>, _>>().in_file(path)?;
    let mut data_offset = 0;
    for (tensor, layout) in tensors.iter().zip(&layouts) {
        header.extend(encode_string(&tensor.name));
        header.extend((tensor.shape.len() as u32).to_le_bytes());
        header.extend(tensor.shape.iter().rev().flat_map(|&size| encode_size(size)));
        header.extend(layout.ggml_type.id.to_le_bytes());
        header.extend(encode_size(data_offset));
        data_offset += align_size(layout.byte_count);
    }
    header.resize(align_size(header.len()), 0);

    let mut file = BufWriter::new(File::create_new(path).in_file(path)?);
    file.write_all(&header).in_file(path)?;
    for (tensor, layout) in tensors.iter().zip(layouts) {
        for part in &tensor.parts {
            for rows in part.info().split_rows() {
                file.write_all(&layout.ggml_type.serialize_rows(part.read_rows(rows)?)).in_file(path)?;
            }
        }
        file.write_all(&vec![0; align_size(layout.byte_count) - layout.byte_count]).in_file(path)?;
    }
    file.into_inner().map_err(|failure| failure.into_error()).in_file(path)?.sync_all().in_file(path)
}

fn align_size(byte_count: usize) -> usize {
    byte_count.next_multiple_of(DEFAULT_ALIGNMENT as usize)
}

struct EncodedValue {
    type_id: u32,
    bytes: Vec<u8>,
}

impl EncodedValue {
    fn new(type_id: u32, bytes: impl Into<Vec<u8>>) -> Self {
        Self { type_id, bytes: bytes.into() }
    }
}

/// Returns `None` unless `value` is a scalar that is in range, or an array of such scalars of one type.
fn encode_value(value: &Value) -> Option<EncodedValue> {
    let Value::Array(elements) = value else { return encode_scalar(value, false) };

    // The only array that can be empty is the tokenizer's merge list, whose elements are strings.
    let element_type = match elements.first() {
        Some(element) => encode_scalar(element, true)?.type_id,
        None => value_type::STRING,
    };
    let mut bytes = element_type.to_le_bytes().to_vec();
    bytes.extend(encode_size(elements.len()));
    for element in elements {
        bytes.extend(encode_scalar(element, true).filter(|encoded| encoded.type_id == element_type)?.bytes);
    }
    Some(EncodedValue::new(value_type::ARRAY, bytes))
}

fn encode_scalar(value: &Value, is_signed: bool) -> Option<EncodedValue> {
    Some(match value {
        Value::Number(number) if number.is_f64() => {
            EncodedValue::new(value_type::F32, (number.as_f64()? as f32).to_le_bytes())
        }
        Value::Number(number) if is_signed => {
            EncodedValue::new(value_type::I32, i32::try_from(number.as_i64()?).ok()?.to_le_bytes())
        }
        Value::Number(number) => {
            EncodedValue::new(value_type::U32, u32::try_from(number.as_u64()?).ok()?.to_le_bytes())
        }
        Value::Bool(flag) => EncodedValue::new(value_type::BOOL, [u8::from(*flag)]),
        Value::String(text) => EncodedValue::new(value_type::STRING, encode_string(text)),
        _ => return None,
    })
}

fn encode_string(text: &str) -> Vec<u8> {
    [&encode_size(text.len())[..], text.as_bytes()].concat()
}

fn encode_size(size: usize) -> [u8; 8] {
    (size as u64).to_le_bytes()
}
