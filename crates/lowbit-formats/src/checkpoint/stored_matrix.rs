//! A matrix in a checkpoint, and views of its rows and columns.

use std::fmt::Display;
use std::ops::Range;
use std::sync::Arc;

use super::encoding::{Encoding, Operation};
use super::tensor::Tensor;
use crate::format::nvfp4::E2m1;
use crate::format::{Codebook, e4m3};
use crate::{Error, InputTransform, MatrixInfo, QuantizedRows, Result, WeightSource};

/// Selected rows whose indices increase by at most this much are read together, with the rows between them.
const MAX_ROW_STEP: usize = 2;

/// A per-tensor scale, stored as a scalar tensor or as one element of a per-expert vector.
#[derive(Clone)]
pub(super) struct StoredScale {
    pub tensor: Arc<Tensor>,
    pub index: usize,
    /// Whether the file stores the reciprocal of the multiplier.
    pub is_divisor: bool,
}

impl StoredScale {
    /// Reads the scale as a multiplier, and checks that it keeps every weight finite.
    pub fn read_multiplier(&self) -> Result<f32> {
        let stored_value = self.tensor.read_floats(&(self.index..self.index + 1))?[0];
        let multiplier = if self.is_divisor { stored_value.recip() } else { stored_value };
        validate_tensor_scale(&self.tensor, stored_value, multiplier)
    }
}

/// Returns `multiplier` if `stored_value` is finite and the largest NVFP4 weight stays finite when scaled.
pub(super) fn validate_tensor_scale(tensor: &Tensor, stored_value: f32, multiplier: f32) -> Result<f32> {
    if stored_value.is_finite() && (multiplier * e4m3::MAX * E2m1::MAX_LEVEL).is_finite() {
        Ok(multiplier)
    } else {
        Err(tensor.make_error(format!("is {stored_value:e}, which is not a valid scale")))
    }
}

/// A matrix whose tensors have been located and whose shapes have been validated. Its rows are read on demand.
#[derive(Clone)]
pub struct StoredMatrix {
    pub(super) info: MatrixInfo,
    /// The rows of the tensors, which may contain other matrices too, that the matrix consists of.
    pub(super) rows: RowSelection,
    pub(super) codes: Arc<Tensor>,
    pub(super) encoding: Encoding,
    pub(super) tensor_scale: Option<StoredScale>,
    pub(super) input_scale: Option<StoredScale>,
}

#[derive(Clone)]
pub(super) enum RowSelection {
    Consecutive { first_row: usize },
    Indices(Arc<[usize]>),
}

impl StoredMatrix {
    /// Creates a matrix that starts at the first row of `codes`, and has no tensor scales.
    pub(super) fn new(info: MatrixInfo, codes: Arc<Tensor>, encoding: Encoding) -> Self {
        let rows = RowSelection::Consecutive { first_row: 0 };
        Self { info, rows, codes, encoding, tensor_scale: None, input_scale: None }
    }

    /// Creates an error that names the file and the weight tensor, followed by `message`.
    pub fn make_error(&self, message: impl Display) -> Error {
        self.codes.make_error(message)
    }

    /// Returns a view of a range of rows.
    pub fn slice_rows(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.info.row_count);
        let selection = match &self.rows {
            RowSelection::Consecutive { first_row } => RowSelection::Consecutive { first_row: first_row + rows.start },
            RowSelection::Indices(indices) => RowSelection::Indices(indices[rows.clone()].into()),
        };
        Self { info: MatrixInfo { row_count: rows.len(), ..self.info }, rows: selection, ..self.clone() }
    }

    /// Returns a view of the rows at `row_indices`, in that order.
    pub fn select_rows(&self, row_indices: impl IntoIterator<Item = usize>) -> Self {
        let resolve_index = |index: usize| {
            assert!(index < self.info.row_count);
            match &self.rows {
                RowSelection::Consecutive { first_row } => first_row + index,
                RowSelection::Indices(indices) => indices[index],
            }
        };
        let indices: Arc<[usize]> = row_indices.into_iter().map(resolve_index).collect();
        let info = MatrixInfo { row_count: indices.len(), ..self.info };
        Self { info, rows: RowSelection::Indices(indices), ..self.clone() }
    }

    /// Returns a view of the columns at `column_indices`, in that order. A quantized matrix becomes F32.
    pub fn select_columns(&self, column_indices: impl IntoIterator<Item = usize>) -> Self {
        let indices: Arc<[usize]> = column_indices.into_iter().collect();
        assert!(indices.iter().all(|&index| index < self.info.column_count));
        let float_info = if self.info.format.is_float() { self.info } else { self.info.to_f32() };
        let info = MatrixInfo { column_count: indices.len(), ..float_info };
        Self { info, ..self.derive_matrix(Operation::SelectColumns(indices)) }
    }

    /// Like [`Self::select_columns`], for a permutation. The matrix keeps a quantized form, whose input is permuted.
    pub fn permute_columns(&self, column_order: &[usize]) -> Self {
        assert_eq!(column_order.len(), self.info.column_count);
        if let Encoding::Derived { source, operation: Operation::Restore(transform) } = &self.encoding {
            let operation = Operation::Restore(Arc::new(transform.reorder_input(column_order)));
            return Self { encoding: Encoding::Derived { source: source.clone(), operation }, ..self.clone() };
        }
        let identity = InputTransform::from_permutation((0..column_order.len() as u32).collect());
        self.restore_rows(Arc::new(identity.reorder_input(column_order)))
    }

    /// Returns a matrix that reads from `weights`, but keeps this matrix's tensor names for error messages.
    pub fn with_weights(&self, weights: impl WeightSource + Send + 'static) -> Self {
        let rows = RowSelection::Consecutive { first_row: 0 };
        Self { info: weights.info(), rows, encoding: Encoding::Override(Arc::new(weights)), ..self.clone() }
    }

    /// Whether the matrix is stored as FP8. Its rows are read as F32.
    pub fn is_fp8(&self) -> bool {
        matches!(self.encoding, Encoding::Fp8 { .. })
    }

    /// Reads the calibrated tensor scale for quantizing this matrix's input activations to NVFP4, if there is one.
    pub fn read_input_scale(&self) -> Result<Option<f32>> {
        let Some(input_scale) = &self.input_scale else {
            return Ok(None);
        };
        match input_scale.read_multiplier()? {
            scale @ f32::MIN_POSITIVE.. => Ok(Some(scale)),
            scale => Err(input_scale.tensor.make_error(format!("gives {scale:e}, which is not a valid scale"))),
        }
    }

    /// Whether both matrices have the same format, shape, codes and scales.
    pub fn has_same_bytes(&self, other: &StoredMatrix) -> Result<bool> {
        if self.info != other.info {
            return Ok(false);
        }
        for rows in self.info.split_rows() {
            if self.read_rows(rows.clone())? != other.read_rows(rows)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Returns the F32 matrix whose rows, after `transform`, are those of this one.
    pub(super) fn restore_rows(&self, transform: Arc<InputTransform>) -> Self {
        self.derive_matrix(Operation::Restore(transform))
    }

    /// Returns the F32 matrix that `operation` computes from this one.
    pub(super) fn derive_matrix(&self, operation: Operation) -> Self {
        let encoding = Encoding::Derived { source: Arc::new(self.clone()), operation };
        Self::new(self.info.to_f32(), self.codes.clone(), encoding)
    }

    /// For a derived matrix, returns the same rows of `source` instead.
    pub(super) fn replace_source(&self, source: Self) -> Self {
        let info = MatrixInfo { row_count: self.info.row_count, ..source.info };
        Self { info, encoding: Encoding::Override(Arc::new(source)), ..self.clone() }
    }

    /// Returns the same matrix with its input-major tensors in memory. Reading a few rows of such a tensor from its
    /// file takes a system call per column.
    pub(crate) fn buffer_strided_tensors(mut self) -> Result<Self> {
        match &mut self.encoding {
            Encoding::InputMajor => self.codes = self.codes.read_into_memory()?,
            Encoding::Integer(encoding) if encoding.is_input_major() => self.codes = self.codes.read_into_memory()?,
            Encoding::Derived { source, operation } => {
                *source = Arc::new(Self::clone(source).buffer_strided_tensors()?);
                if let Operation::MergeLora(update) = operation {
                    *update = update.buffer_column_factors()?;
                }
            }
            _ => {}
        }
        Ok(self)
    }

    /// Lists the tensors that the weights are read from.
    pub(super) fn list_tensors(&self) -> Vec<&Arc<Tensor>> {
        let mut tensors = self.encoding.list_tensors();
        tensors.push(&self.codes);
        tensors.extend(self.tensor_scale.as_ref().map(|scale| &scale.tensor));
        tensors
    }

    /// Reads `rows`, which are indices into the tensors.
    fn convert_rows(&self, rows: Range<usize>) -> Result<QuantizedRows> {
        self.encoding.convert_rows(&self.codes, &rows, MatrixInfo { row_count: rows.len(), ..self.info })
    }

    /// Like [`Self::convert_rows`], for any `row_indices`.
    fn gather_rows(&self, row_indices: &[usize]) -> Result<QuantizedRows> {
        let info = MatrixInfo { row_count: row_indices.len(), ..self.info };
        let mut gathered = QuantizedRows { info, codes: Vec::new(), scales: Vec::new() };
        for run in row_indices.chunk_by(|&previous, &next| (previous..=previous + MAX_ROW_STEP).contains(&next)) {
            let span = self.convert_rows(run[0]..run[run.len() - 1] + 1)?;
            let selected = span.select_rows(&Vec::from_iter(run.iter().map(|index| index - run[0])));
            gathered.codes.extend(selected.codes);
            gathered.scales.extend(selected.scales);
        }
        Ok(gathered)
    }
}

impl WeightSource for StoredMatrix {
    fn info(&self) -> MatrixInfo {
        self.info
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<QuantizedRows> {
        assert!(rows.end <= self.info.row_count);
        let converted_rows = match &self.rows {
            RowSelection::Consecutive { first_row } => {
                self.convert_rows(first_row + rows.start..first_row + rows.end)?
            }
            RowSelection::Indices(indices) => self.gather_rows(&indices[rows])?,
        };

        let Some(description) = converted_rows.find_invalid_value() else { return Ok(converted_rows) };
        Err(match &self.encoding {
            Encoding::Fp8 { .. } => self.make_error("contains a weight that is NaN or infinite after scaling"),
            Encoding::Derived { operation: Operation::MergeLora(_), .. } => {
                self.make_error("contains a weight that is NaN or infinite after merging the adapter")
            }
            encoding => {
                encoding.get_scale_tensor().unwrap_or(&self.codes).make_error(format!("contains {description}"))
            }
        })
    }
}
