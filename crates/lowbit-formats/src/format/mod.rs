//! The weight formats. Each has one module with its layout, its scalar dequantizer and any round-to-nearest quantizer.
//!
//! A row is divided into blocks of weights that share a scale. An incomplete last block is padded, and readers ignore
//! the padding. Multi-byte values are little-endian.

mod block;
pub mod e4m3;
pub mod float;
pub mod grid;
pub mod int8;
pub mod nf3;
pub mod nvfp4;
mod scale_search;

use std::fmt;

pub use block::{BlockLayout, compute_absmax};
use grid::BlockQuantType;
pub use scale_search::Codebook;

/// The storage format of a matrix's weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Format {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16, the upper 16 bits of an F32.
    Bf16,
    /// 8.5 bits per weight; see [`int8`].
    Int8,
    /// 4.5 bits per weight; see [`nvfp4`].
    Nvfp4,
    /// 3.25 bits per weight; see [`nf3`].
    Nf3,
    /// A ggml-style block quantization type, MXFP4 or ternary; see [`grid`].
    BlockQuant(BlockQuantType),
}

impl Format {
    /// The formats that [`QuantizedRows::quantize`](crate::QuantizedRows::quantize) produces with round-to-nearest.
    pub const RTN_FORMATS: [Self; 6] = [Self::F32, Self::F16, Self::Bf16, Self::Int8, Self::Nvfp4, Self::Nf3];

    /// The block quantization types that a lowbit checkpoint may contain: 4.31, 5.5 and 6.56 bits per weight.
    pub const WRITABLE_BLOCK_QUANTS: [Self; 3] = [
        Self::BlockQuant(BlockQuantType::Iq4Xs),
        Self::BlockQuant(BlockQuantType::Q5_0),
        Self::BlockQuant(BlockQuantType::Q6K),
    ];

    /// Iterates over every format.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::RTN_FORMATS.into_iter().chain(BlockQuantType::ALL.map(Self::BlockQuant))
    }

    /// The sizes of one stored block. A float format has one weight per block.
    pub const fn block_layout(self) -> BlockLayout {
        match self {
            Self::F32 => BlockLayout { weight_count: 1, code_bytes: 4, scale_bytes: 0 },
            Self::F16 | Self::Bf16 => BlockLayout { weight_count: 1, code_bytes: 2, scale_bytes: 0 },
            Self::Int8 => int8::BLOCK,
            Self::Nvfp4 => nvfp4::BLOCK,
            Self::Nf3 => nf3::BLOCK,
            Self::BlockQuant(quant_type) => quant_type.spec().storage_layout(),
        }
    }

    /// Whether this is an unquantized float format.
    pub const fn is_float(self) -> bool {
        self.block_layout().scale_bytes == 0
    }
}

impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Nvfp4 => "nvfp4",
            Self::Nf3 => "nf3",
            Self::BlockQuant(quant_type) => quant_type.spec().name,
        })
    }
}
