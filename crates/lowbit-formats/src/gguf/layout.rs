//! Constants of the GGUF format. Versions 2 and 3 have the same little-endian layout:
//!
//! ```text
//! "GGUF", u32 version, u64 tensor count, u64 key count
//! each key:    string name, u32 value type, value
//! each tensor: string name, u32 rank, one u64 per dimension (innermost first), u32 tensor type, u64 data offset
//! padding to the alignment, then the tensor data
//! ```
//!
//! A string is a u64 length followed by its bytes. An array is a u32 element type, a u64 count and the elements.

pub const MAGIC: [u8; 4] = *b"GGUF";
/// The alignment of tensor data if `general.alignment` is absent.
pub const DEFAULT_ALIGNMENT: u64 = 32;

/// The type IDs of metadata values.
pub mod value_type {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}
