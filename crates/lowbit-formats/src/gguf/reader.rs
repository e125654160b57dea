//! Reads the values in a GGUF header. Every length is checked against the file size before memory is allocated.

use std::io::{BufReader, Read};

use serde_json::{Number, Value};

use super::layout::value_type;
use crate::files::{MAX_TEXT_BYTES, format_truncation_message};

/// The size limit for a header, most of which is the tokenizer.
const MAX_HEADER_BYTES: u64 = MAX_TEXT_BYTES;
/// The limit on array elements in a header, three times what the largest vocabularies need. Each uses 72 bytes of RAM.
const MAX_ELEMENT_COUNT: u64 = 1 << 22;
/// The limit on array nesting. Published files have a depth of 1.
const MAX_ARRAY_DEPTH: usize = 4;
/// The length limit for a key or a tensor name.
const MAX_NAME_BYTES: u64 = 65_535;
const READ_BUFFER_BYTES: usize = 1 << 16;

/// The error is a message, to which the caller adds the file's path.
pub type ParseResult<T> = Result<T, String>;

pub struct HeaderReader<R> {
    source: BufReader<R>,
    file_bytes: u64,
    /// The number of bytes read so far.
    pub position: u64,
    remaining_element_count: u64,
}

impl<R: Read> HeaderReader<R> {
    pub fn new(source: R, file_bytes: u64) -> Self {
        let source = BufReader::with_capacity(READ_BUFFER_BYTES, source);
        Self { source, file_bytes, position: 0, remaining_element_count: MAX_ELEMENT_COUNT }
    }

    pub fn read_bytes<const N: usize>(&mut self) -> ParseResult<[u8; N]> {
        self.check_remaining_bytes(N as u64)?;
        self.fill_buffer([0; N])
    }

    pub fn read_u32(&mut self) -> ParseResult<u32> {
        self.read_bytes().map(u32::from_le_bytes)
    }

    pub fn read_u64(&mut self) -> ParseResult<u64> {
        self.read_bytes().map(u64::from_le_bytes)
    }

    /// Reads the count of a sequence whose items take at least one byte each. `item_name` is for error messages.
    pub fn read_count(&mut self, item_name: &str, max_count: u64) -> ParseResult<usize> {
        let count = self.read_u64()?;
        if count > max_count {
            return Err(format!("{count} {item_name} exceed the limit of {max_count}"));
        }
        self.check_remaining_bytes(count)?;
        Ok(count as usize)
    }

    /// Reads a key or a tensor name.
    pub fn read_name(&mut self) -> ParseResult<String> {
        String::from_utf8(self.read_string("bytes in a name", MAX_NAME_BYTES)?)
            .map_err(|error| format!("the name {:?} is not UTF-8", String::from_utf8_lossy(error.as_bytes())))
    }

    /// Reads a value of type `type_id` that is nested inside `depth` arrays.
    pub fn read_value(&mut self, type_id: u32, depth: usize) -> ParseResult<Value> {
        Ok(match type_id {
            value_type::U8 => u8::from_le_bytes(self.read_bytes()?).into(),
            value_type::I8 => i8::from_le_bytes(self.read_bytes()?).into(),
            value_type::U16 => u16::from_le_bytes(self.read_bytes()?).into(),
            value_type::I16 => i16::from_le_bytes(self.read_bytes()?).into(),
            value_type::U32 => self.read_u32()?.into(),
            value_type::I32 => i32::from_le_bytes(self.read_bytes()?).into(),
            value_type::F32 => convert_float(f32::from_le_bytes(self.read_bytes()?).into()),
            value_type::BOOL => (self.read_bytes()? != [0]).into(),
            value_type::STRING => match String::from_utf8(self.read_string("bytes in a string", MAX_HEADER_BYTES)?) {
                Ok(text) => text.into(),
                Err(error) => {
                    self.reserve_elements(error.as_bytes().len())?;
                    error.into_bytes().into()
                }
            },
            value_type::ARRAY => self.read_array(depth)?.into(),
            value_type::U64 => self.read_u64()?.into(),
            value_type::I64 => i64::from_le_bytes(self.read_bytes()?).into(),
            value_type::F64 => convert_float(f64::from_le_bytes(self.read_bytes()?)),
            _ => return Err(format!("value type {type_id} is unknown")),
        })
    }

    fn read_array(&mut self, depth: usize) -> ParseResult<Vec<Value>> {
        if depth == MAX_ARRAY_DEPTH {
            return Err(format!("arrays are nested deeper than the limit of {MAX_ARRAY_DEPTH}"));
        }
        let type_id = self.read_u32()?;
        let element_count = self.read_count("array elements", MAX_ELEMENT_COUNT)?;
        self.reserve_elements(element_count)?;

        let mut values = Vec::with_capacity(element_count);
        for _ in 0..element_count {
            values.push(self.read_value(type_id, depth + 1)?);
        }
        Ok(values)
    }

    fn read_string(&mut self, item_name: &str, max_bytes: u64) -> ParseResult<Vec<u8>> {
        let byte_count = self.read_count(item_name, max_bytes)?;
        self.fill_buffer(vec![0; byte_count])
    }

    /// Counts `element_count` array elements against the header's limit.
    fn reserve_elements(&mut self, element_count: usize) -> ParseResult<()> {
        self.remaining_element_count = self
            .remaining_element_count
            .checked_sub(element_count as u64)
            .ok_or_else(|| format!("the header exceeds the limit of {MAX_ELEMENT_COUNT} array elements"))?;
        Ok(())
    }

    /// Returns an error if `byte_count` more bytes would exceed the file size or the header size limit.
    fn check_remaining_bytes(&self, byte_count: u64) -> ParseResult<()> {
        match self.position + byte_count {
            end if end > self.file_bytes => Err(format_truncation_message(self.file_bytes, end)),
            end if end > MAX_HEADER_BYTES => {
                Err(format!("the header is larger than the limit of {} MiB", MAX_HEADER_BYTES >> 20))
            }
            _ => Ok(()),
        }
    }

    fn fill_buffer<B: AsMut<[u8]>>(&mut self, mut buffer: B) -> ParseResult<B> {
        self.source.read_exact(buffer.as_mut()).map_err(|error| error.to_string())?;
        self.position += buffer.as_mut().len() as u64;
        Ok(buffer)
    }
}

/// Converts a float to JSON. A non-finite value becomes a string, because `null` would be read as an absent key.
fn convert_float(value: f64) -> Value {
    Number::from_f64(value).map_or_else(|| value.to_string().into(), Value::Number)
}
