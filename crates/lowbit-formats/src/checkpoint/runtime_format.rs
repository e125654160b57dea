//! Selects the format that a stored matrix is loaded in.
//!
//! A matrix whose encoding has no equivalent [`Format`] is read as F32, so that code that needs the true weights gets
//! them. Its stored codes may still be usable by a kernel, as its [`QuantizedForm`].

use std::sync::Arc;

use super::encoding::{Encoding, Operation};
use super::stored_matrix::StoredMatrix;
use crate::{Format, InputTransform};

/// The stored codes of a matrix that is otherwise read as F32.
pub struct QuantizedForm {
    /// The matrix in its quantized format.
    pub matrix: StoredMatrix,
    /// The transform that the inputs of `matrix` must go through.
    pub input_transform: Option<Arc<InputTransform>>,
    is_lossless: bool,
}

impl StoredMatrix {
    /// Selects the format for inference, if the user requests none. If `is_precise` is set, it keeps the weights
    /// exactly. `allows_input_transform` says whether the operation that uses the matrix can transform its inputs.
    pub fn select_runtime_format(&self, is_precise: bool, allows_input_transform: bool) -> Format {
        let is_usable = |form: &QuantizedForm| {
            (form.is_lossless || !is_precise) && (form.input_transform.is_none() || allows_input_transform)
        };
        match self.build_quantized_form().filter(is_usable) {
            Some(form) => form.matrix.info.format,
            None if is_precise => self.info.format,
            None => self.get_requantized_format(),
        }
    }

    /// Returns the matrix's quantized form, if it has one in `format`.
    pub fn find_quantized_form(&self, format: Format) -> Option<QuantizedForm> {
        self.build_quantized_form().filter(|form| form.matrix.info.format == format)
    }

    /// Returns the smallest format that can hold the dequantized weights with about the precision of the stored ones.
    fn get_requantized_format(&self) -> Format {
        match &self.encoding {
            Encoding::Fp8 { .. } | Encoding::Integer(_) => Format::Int8,
            Encoding::Derived { source, .. } => match source.get_requantized_format() {
                format if format.is_float() => format,
                _ => Format::Int8,
            },
            _ => self.info.format,
        }
    }

    fn build_quantized_form(&self) -> Option<QuantizedForm> {
        match &self.encoding {
            Encoding::Integer(encoding) => Some(QuantizedForm {
                matrix: Self { info: encoding.find_block_quant_info(self.info)?, ..self.clone() },
                input_transform: None,
                is_lossless: encoding.has_lossless_block_quant(),
            }),
            Encoding::Derived { source, operation: Operation::Restore(transform) } => {
                let source_form = source.build_quantized_form().unwrap_or_else(|| QuantizedForm {
                    matrix: Self::clone(source),
                    input_transform: None,
                    is_lossless: true,
                });
                let is_usable = source_form.input_transform.is_none() && !source_form.matrix.info.format.is_float();
                is_usable.then(|| QuantizedForm {
                    matrix: self.replace_source(source_form.matrix),
                    input_transform: Some(transform.clone()),
                    is_lossless: source_form.is_lossless,
                })
            }
            _ => None,
        }
    }
}
