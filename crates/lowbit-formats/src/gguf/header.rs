//! Parses and validates the header of one GGUF file. [`super::layout`] describes the format.

use std::io::Read;

use serde_json::{Map, Value};

use super::layout::{DEFAULT_ALIGNMENT, MAGIC};
use super::reader::{HeaderReader, ParseResult};
use crate::files::format_truncation_message;

const MAX_TENSOR_COUNT: u64 = 1 << 20;
const MAX_KEY_COUNT: u64 = 1 << 16;
const MAX_RANK: u32 = 4;

pub(super) struct Header {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<TensorEntry>,
}

/// A tensor's header entry. Code that interprets `type_id` must check the tensor's size against `padded_bytes`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TensorEntry {
    /// The tensor's name, which is unique across all parts of the model.
    pub name: String,
    /// An index into [`Gguf::files`](super::Gguf::files).
    pub file_index: usize,
    /// The `ggml_type` value.
    pub type_id: u32,
    /// The dimensions, outermost first as in safetensors. None is 0, and their product fits in an `isize`.
    pub shape: Vec<usize>,
    /// The byte offset of the tensor's data from the start of the file.
    pub offset: u64,
    /// The distance in bytes to the next tensor or the end of the file.
    pub padded_bytes: u64,
    /// The alignment of tensor data in this file, which is a power of two.
    pub alignment: u64,
}

pub(super) fn parse_header(source: impl Read, file_bytes: u64) -> ParseResult<Header> {
    let mut reader = HeaderReader::new(source, file_bytes);
    check_version(&mut reader)?;
    let tensor_count = reader.read_count("tensors", MAX_TENSOR_COUNT)?;
    let key_count = reader.read_count("keys", MAX_KEY_COUNT)?;

    let mut metadata = Map::new();
    for _ in 0..key_count {
        let key = reader.read_name()?;
        if metadata.contains_key(&key) {
            return Err(format!("the key {key} appears twice"));
        }
        let value = reader.read_u32().and_then(|type_id| reader.read_value(type_id, 0));
        let value = value.map_err(|message| format!("{key}: {message}"))?;
        metadata.insert(key, value);
    }

    let alignment = get_alignment(&metadata)?;
    let mut tensors = Vec::new();
    for _ in 0..tensor_count {
        let name = reader.read_name()?;
        let tensor = read_tensor_entry(&mut reader, &name, alignment);
        tensors.push(tensor.map_err(|message| format!("tensor {name}: {message}"))?);
    }
    resolve_offsets(&mut tensors, reader.position.next_multiple_of(alignment), file_bytes)?;
    Ok(Header { metadata, tensors })
}

fn check_version(reader: &mut HeaderReader<impl Read>) -> ParseResult<()> {
    if reader.read_bytes()? != MAGIC {
        return Err("not a GGUF file: it does not start with \"GGUF\"".into());
    }
    match reader.read_u32()? {
        2 | 3 => Ok(()),
        // The version field is the only indication of the byte order.
        version if (1..=3).contains(&version.swap_bytes()) => Err("big-endian GGUF files are not supported".into()),
        version => Err(format!("GGUF version {version} is not supported; the supported versions are 2 and 3")),
    }
}

fn get_alignment(metadata: &Map<String, Value>) -> ParseResult<u64> {
    let Some(value) = metadata.get("general.alignment") else { return Ok(DEFAULT_ALIGNMENT) };
    let alignment = value.as_u64().filter(|&bytes| bytes.is_power_of_two() && bytes < 1 << 32);
    alignment.ok_or_else(|| format!("general.alignment must be a power of two below 2^32, not {value}"))
}

/// Reads an entry whose `offset` is still relative to the data section. [`resolve_offsets`] completes it.
fn read_tensor_entry(reader: &mut HeaderReader<impl Read>, name: &str, alignment: u64) -> ParseResult<TensorEntry> {
    let rank = reader.read_u32()?;
    if rank > MAX_RANK {
        return Err(format!("its rank is {rank}, but the maximum is {MAX_RANK}"));
    }

    let mut shape = (0..rank).map(|_| reader.read_u64()).collect::<ParseResult<Vec<_>>>()?;
    shape.reverse();
    match shape.iter().try_fold(1_isize, |element_count, &size| element_count.checked_mul(size.try_into().ok()?)) {
        Some(0) => return Err(format!("its shape {shape:?} is empty")),
        None => return Err(format!("its shape {shape:?} overflows")),
        Some(_) => {}
    }
    let shape = shape.into_iter().map(|size| size as usize).collect();

    let type_id = reader.read_u32()?;
    let offset = reader.read_u64()?;
    if !offset.is_multiple_of(alignment) {
        return Err(format!("its offset {offset} is not a multiple of the alignment, {alignment}"));
    }
    Ok(TensorEntry { name: name.into(), file_index: 0, type_id, shape, offset, padded_bytes: 0, alignment })
}

/// Makes each tensor's `offset` relative to the start of the file, and computes its `padded_bytes`.
fn resolve_offsets(tensors: &mut [TensorEntry], data_offset: u64, file_bytes: u64) -> ParseResult<()> {
    let mut sorted_tensors: Vec<_> = tensors.iter_mut().collect();
    sorted_tensors.sort_by_key(|tensor| tensor.offset);

    let mut next_offset = file_bytes;
    for tensor in sorted_tensors.into_iter().rev() {
        tensor.offset = tensor.offset.saturating_add(data_offset);
        if tensor.offset >= file_bytes {
            let message = format_truncation_message(file_bytes, tensor.offset.saturating_add(1));
            return Err(format!("tensor {}: {message}", tensor.name));
        }
        if tensor.offset == next_offset {
            return Err(format!("tensor {}: another tensor has the same offset", tensor.name));
        }
        tensor.padded_bytes = next_offset - tensor.offset;
        next_offset = tensor.offset;
    }
    Ok(())
}
