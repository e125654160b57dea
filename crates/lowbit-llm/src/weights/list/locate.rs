//! Finds a tensor under whichever of its names and layouts the checkpoint uses.

use lowbit_formats::checkpoint::StoredMatrix;
use lowbit_formats::{Format, MatrixInfo, QuantizedRows, Result, WeightSource};

use super::{MatrixShape, TensorList};
use crate::spec::{FusedRows, GgufTransform, Stacking, StorageLayout, TensorId, TensorRole};

/// Where a checkpoint stores a matrix or a vector.
struct Location {
    /// The module of a matrix or of its bias, or else the full name of a vector.
    name: String,
    fused_rows: Option<FusedRows>,
    stacking: Option<Stacking>,
}

impl Location {
    /// Returns the number of stored rows, given the `row_count` of the projection itself.
    fn count_stored_rows(&self, row_count: usize) -> usize {
        self.fused_rows.as_ref().map_or(row_count, |rows| rows.total_row_count)
    }

    /// Returns the projection's rows of `stored`, in their stored format.
    fn select_rows(&self, stored: StoredMatrix) -> StoredMatrix {
        let Some(rows) = &self.fused_rows else { return stored };
        rows.to_range().map_or_else(|| stored.select_rows(rows.iter_indices()), |range| stored.slice_rows(range))
    }

    /// Returns the projection's elements of the bias `stored`.
    fn select_elements(&self, stored: StoredMatrix) -> StoredMatrix {
        match &self.fused_rows {
            None => stored,
            Some(rows) => stored.select_columns(rows.iter_indices()),
        }
    }
}

impl TensorList<'_> {
    /// Returns whether the checkpoint stores the matrix `id`, which has `row_count` rows.
    pub(super) fn has_matrix(&self, id: TensorId, row_count: usize) -> bool {
        self.files.checkpoint.has_matrix(&self.locate_tensor(id, row_count).name)
    }

    pub(super) fn find_matrix(&self, id: TensorId, shape: MatrixShape) -> Result<StoredMatrix> {
        let location = self.locate_tensor(id, shape.row_count);
        let row_count = location.count_stored_rows(shape.row_count);
        // GGUF stores a matrix with one row as a vector.
        if self.files.is_gguf() && row_count == 1 {
            return self.find_array(&format!("{}.weight", location.name), &[shape.column_count]);
        }
        Ok(location.select_rows(self.files.checkpoint.get_matrix(&location.name, row_count, shape.column_count)?))
    }

    /// Finds a projection of a routed expert, which may be a slice of a tensor that stacks `expert_count` experts.
    pub(super) fn find_expert_matrix(
        &self,
        id: TensorId,
        shape: MatrixShape,
        expert_count: usize,
    ) -> Result<StoredMatrix> {
        let checkpoint = &self.files.checkpoint;
        let expert_index = id.expert_index.expect("the ID is that of an expert");
        let location = self.locate_tensor(id, shape.row_count);
        let stack_shape = [expert_count, location.count_stored_rows(shape.row_count), shape.column_count];
        let stored = match location.stacking {
            Some(Stacking::OutputMajor) => checkpoint.get_stacked_matrix(&location.name, expert_index, stack_shape),
            Some(Stacking::InputMajor) => checkpoint.get_input_major_matrix(&location.name, expert_index, stack_shape),
            None => checkpoint.get_matrix(&location.name, stack_shape[1], shape.column_count),
        };
        Ok(location.select_rows(stored?))
    }

    /// Finds a tensor that stacks `head_count` matrices of `shape`, and returns their rows as one matrix.
    pub(super) fn find_head_stack(&self, id: TensorId, shape: MatrixShape, head_count: usize) -> Result<StoredMatrix> {
        let name = self.locate_tensor(id, shape.row_count).name;
        self.files.checkpoint.get_whole_stack(&name, [head_count, shape.row_count, shape.column_count])
    }

    /// Finds the bias `id` of a routed expert, which may be a row of a tensor that stacks `expert_count` experts.
    pub(super) fn find_expert_bias(&self, id: TensorId, length: usize, expert_count: usize) -> Result<StoredMatrix> {
        let checkpoint = &self.files.checkpoint;
        let expert_index = id.expert_index.expect("the ID is that of an expert");
        let location = self.locate_tensor(id, length);
        if location.stacking.is_none() {
            return self.find_vector(id, &[length]);
        }

        // In transformers, stacked weights and their biases are parameters of one module.
        let name = format!("{}{}bias", location.name, if self.files.is_gguf() { '.' } else { '_' });
        let biases = checkpoint.get_flattened_matrix(&name, 1)?;
        self.require_shape(&name, &[expert_count, location.count_stored_rows(length)])?;
        Ok(location.select_elements(biases.slice_rows(expert_index..expert_index + 1)))
    }

    /// Finds a float tensor of any rank, and returns it as one row. `shape` is its shape in transformers.
    pub(super) fn find_vector(&self, id: TensorId, shape: &[usize]) -> Result<StoredMatrix> {
        let location = self.locate_tensor(id, shape[0]);
        if !id.is_bias {
            return self.find_array(&location.name, shape);
        }
        let bias = self.find_array(&format!("{}.bias", location.name), &[location.count_stored_rows(shape[0])])?;
        Ok(location.select_elements(bias))
    }

    /// Allows the checkpoint to store the unused tensor `role` of the current layer, and returns its stored name.
    pub(super) fn ignore_tensor(&mut self, role: TensorRole) -> Option<String> {
        let layout = self.table.iter_layouts(role, self.files.is_gguf()).last()?;
        let name = self.get_stored_name(self.make_id(role), layout.pattern);
        self.ignored_names.push(name.clone());
        Some(name)
    }

    /// Returns whether `stored_name` is a tensor of [`Self::ignore_tensor`], or one in its module.
    pub(super) fn is_ignored(&self, stored_name: &str) -> bool {
        let mut suffixes = self.ignored_names.iter().filter_map(|name| stored_name.strip_prefix(name.as_str()));
        suffixes.any(|suffix| suffix.is_empty() || suffix.starts_with('.'))
    }

    /// Returns the float tensor `name` as one row, if it has `shape`.
    fn find_array(&self, name: &str, shape: &[usize]) -> Result<StoredMatrix> {
        let checkpoint = &self.files.checkpoint;
        let stored = checkpoint.get_flattened_matrix(name, 0)?;
        // llama.cpp's converter drops and adds axes of size 1, and splits some vectors into groups.
        if !self.files.is_gguf() {
            self.require_shape(name, shape)?;
        } else if shape != [stored.info().column_count] {
            checkpoint.get_tensor(name)?.require_shape(shape)?;
        }
        Ok(stored)
    }

    /// Returns an error unless the tensor `name` has exactly the axes of `shape`.
    fn require_shape(&self, name: &str, shape: &[usize]) -> Result<()> {
        let tensor = self.files.checkpoint.get_tensor(name)?;
        if tensor.shape() == shape {
            return Ok(());
        }
        Err(tensor.make_error(format!("has the shape {:?}, but the model's config implies {shape:?}", tensor.shape())))
    }

    /// Returns the first location of `id` that the checkpoint has, or else the one that an error should name.
    /// `row_count` is the number of rows of the matrix, or the length of its bias.
    fn locate_tensor(&self, id: TensorId, row_count: usize) -> Location {
        let checkpoint = &self.files.checkpoint;
        let weight_id = TensorId { is_bias: false, ..id };
        let resolve_layout = |layout: StorageLayout| {
            let fused_rows = match layout.fusion {
                Some(fusion) => Some(fusion.locate_rows(&self.files.config, self.layer?, id.role, row_count)?),
                None => None,
            };
            let name = self.get_stored_name(weight_id, layout.pattern);
            Some(Location { name, fused_rows, stacking: layout.stacking })
        };

        let locations = self.table.iter_layouts(id.role, self.files.is_gguf()).filter_map(resolve_layout);
        let is_stored =
            |location: &Location| checkpoint.has_matrix(&location.name) || checkpoint.has_tensor(&location.name);
        let location = locations.clone().find(is_stored).or_else(|| locations.last());
        location.expect("a GGUF family has a GGUF name for each of its tensors")
    }

    /// Expands `pattern`, a name from the family's table, to the name that this checkpoint would have for `id`.
    fn get_stored_name(&self, id: TensorId, pattern: &str) -> String {
        if self.files.is_gguf() {
            id.expand_gguf_name(pattern)
        } else {
            self.files.prefixes.to_stored_name(&self.apply_layer_prefix(id.expand_name(pattern)))
        }
    }
}

/// Returns the GGUF vector `stored` with the values that it had before the converter applied `transform`.
pub(super) fn invert_gguf_transform(stored: &StoredMatrix, transform: GgufTransform) -> Result<StoredMatrix> {
    let stored_values = stored.read_rows(0..1)?.dequantize();
    if let Some(value) = stored_values.iter().find(|&&value| !transform.invert(value).is_finite()) {
        return Err(stored.make_error(format!("contains {value}, which is out of range")));
    }
    let values = Vec::from_iter(stored_values.into_iter().map(|value| transform.invert(value)));
    Ok(stored.with_weights(QuantizedRows::quantize(MatrixInfo { format: Format::F32, ..stored.info() }, &values)))
}
