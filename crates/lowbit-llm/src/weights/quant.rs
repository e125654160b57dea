//! The quantization schemes that a user can request.

use std::fmt;

use lowbit_formats::Format;

/// How to quantize the decoder layers of a float model. The embeddings and the LM head become [`Format::Int8`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quant {
    /// Every layer matrix is [`Format::Int8`].
    Int8,
    /// Every layer matrix is [`Format::Nvfp4`].
    Nvfp4,
    /// Every layer matrix is [`Format::Nf3`].
    Nf3,
    /// Three in four routed experts are NF3, and all other layer matrices are NVFP4.
    Hybrid,
}

impl Quant {
    /// Returns the format of layer matrices, other than the NF3 experts of [`Quant::Hybrid`].
    pub fn format(self) -> Format {
        match self {
            Self::Int8 => Format::Int8,
            Self::Nvfp4 | Self::Hybrid => Format::Nvfp4,
            Self::Nf3 => Format::Nf3,
        }
    }
}

impl fmt::Display for Quant {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if *self == Self::Hybrid { formatter.pad("hybrid") } else { self.format().fmt(formatter) }
    }
}
