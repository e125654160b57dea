//! A stored matrix in the format that it is loaded in, with on-demand round-to-nearest quantization.

use std::ops::Range;

use rayon::prelude::*;

use crate::checkpoint::{QuantizedForm, StoredMatrix};
use crate::format::{Format, compute_absmax, e4m3, int8, nvfp4};
use crate::{InputTransform, MatrixInfo, QuantizedRows, Result, WeightSource};

/// A view of a stored matrix in another format. Rows are quantized as they are read.
pub struct QuantizedView {
    source: StoredMatrix,
    info: MatrixInfo,
}

impl QuantizedView {
    /// Creates a view of `source` in `format`. A matrix that is already in `format` passes through unchanged.
    ///
    /// For NVFP4, this reads all of `source` once to compute the tensor scale. If `format` is a block quantization type
    /// that `source` has only with an input transform, the view is F32.
    pub fn new(source: StoredMatrix, format: Format) -> Result<Self> {
        let source = source.buffer_strided_tensors()?;
        match source.find_quantized_form(format) {
            Some(QuantizedForm { matrix, input_transform: None, .. }) => return Ok(Self::from_stored(matrix)),
            Some(_) if matches!(format, Format::BlockQuant(_)) => return Ok(Self::from_stored(source)),
            _ => {}
        }

        let info = source.info();
        let tensor_scale = if info.format == format {
            info.tensor_scale
        } else if format == Format::Nvfp4 {
            let chunks = info.split_rows().into_par_iter();
            let chunk_absmaxes = chunks.map(|rows| Ok(compute_absmax(&source.read_rows(rows)?.dequantize())));
            nvfp4::compute_tensor_scale(chunk_absmaxes.try_reduce(|| 0.0, |left, right| Ok(left.max(right)))?)
        } else {
            1.0
        };
        Ok(Self { source, info: MatrixInfo { format, tensor_scale, ..info } })
    }

    /// Creates a view of `source` for inputs that have been through `transform`. It is in `format` if `source` is
    /// stored that way, and otherwise in F32.
    pub fn new_transformed(source: StoredMatrix, format: Format, transform: &InputTransform) -> Result<Self> {
        let source = source.buffer_strided_tensors()?;
        Ok(Self::from_stored(match source.find_quantized_form(format) {
            Some(form) if form.input_transform.as_deref() == Some(transform) => form.matrix,
            _ => source.with_weights(TransformedWeights { source: source.clone(), transform: transform.clone() }),
        }))
    }

    /// Creates an NVFP4 view of a float matrix with a given `tensor_scale`, which several matrices may share.
    pub fn new_nvfp4(source: StoredMatrix, tensor_scale: f32) -> Self {
        Self { info: MatrixInfo { format: Format::Nvfp4, tensor_scale, ..source.info() }, source }
    }

    fn from_stored(source: StoredMatrix) -> Self {
        Self { info: source.info(), source }
    }
}

impl WeightSource for QuantizedView {
    fn info(&self) -> MatrixInfo {
        self.info
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<QuantizedRows> {
        let stored_rows = self.source.read_rows(rows)?;
        let format = self.info.format;
        if stored_rows.info.format == format {
            return Ok(stored_rows);
        }

        let weights = stored_rows.dequantize();
        let max_weight = match format {
            Format::F32 | Format::BlockQuant(_) => f32::MAX,
            Format::F16 => half::f16::MAX.to_f32(),
            Format::Bf16 => half::bf16::MAX.to_f32(),
            Format::Int8 => int8::MAX,
            Format::Nvfp4 => nvfp4::MAX,
            Format::Nf3 => e4m3::MAX,
        };
        if compute_absmax(&weights) > max_weight {
            return Err(self
                .source
                .make_error(format!("has a weight whose magnitude exceeds {max_weight:?}, the maximum for {format}")));
        }
        Ok(QuantizedRows::quantize(MatrixInfo { row_count: stored_rows.info.row_count, ..self.info }, &weights))
    }
}

/// The rows of `source` in F32, each with `transform` applied.
struct TransformedWeights {
    source: StoredMatrix,
    transform: InputTransform,
}

impl WeightSource for TransformedWeights {
    fn info(&self) -> MatrixInfo {
        self.source.info().to_f32()
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<QuantizedRows> {
        let info = MatrixInfo { row_count: rows.len(), ..self.info() };
        let weights = self.source.read_rows(rows)?.dequantize();
        let mut transformed = vec![0.0; weights.len()];
        for (row, output) in weights.chunks(info.column_count).zip(transformed.chunks_mut(info.column_count)) {
            self.transform.transform_vector(row, output);
        }
        Ok(QuantizedRows::quantize(info, &transformed))
    }
}
