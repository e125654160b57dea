//! An orthogonal transform of a matrix's input: a permutation, sign flips and a blockwise Hadamard transform.
//!
//! A checkpoint may quantize `W Tᵀ` instead of `W`. Since `W x = (W Tᵀ) (T x)`, such a matrix stays quantized if its
//! activations are transformed. Each stored row is `T` times the corresponding row of `W`.

/// The transform `y = H (factors * x[source_columns])`, where `H` is block-diagonal with Sylvester's ±1 matrices.
#[derive(Clone, Debug, PartialEq)]
pub struct InputTransform {
    source_columns: Vec<u32>,
    factors: Vec<f32>,
    hadamard_size: usize,
}

impl InputTransform {
    /// Creates the transform `y[i] = x[source_columns[i]]`. `source_columns` must be a permutation.
    pub fn from_permutation(source_columns: Vec<u32>) -> Self {
        Self { factors: vec![1.0; source_columns.len()], source_columns, hadamard_size: 1 }
    }

    /// Creates the transform that multiplies by `signs`, and then by a normalized Hadamard matrix in each block.
    ///
    /// # Panics
    /// Unless `hadamard_size` is a power of two that divides the length of `signs`.
    pub fn from_hadamard(signs: &[i8], hadamard_size: usize) -> Self {
        assert!(hadamard_size.is_power_of_two() && signs.len().is_multiple_of(hadamard_size));
        let normalization = (hadamard_size as f32).sqrt().recip();
        let factors = signs.iter().map(|&sign| f32::from(sign) * normalization).collect();
        Self { source_columns: (0..signs.len() as u32).collect(), factors, hadamard_size }
    }

    /// Returns the same transform for an input whose column `i` is column `column_order[i]` of the present input.
    pub(crate) fn reorder_input(&self, column_order: &[usize]) -> Self {
        let mut new_indices = vec![0; column_order.len()];
        column_order.iter().zip(0..).for_each(|(&column, new_index)| new_indices[column] = new_index);
        let source_columns = self.source_columns.iter().map(|&column| new_indices[column as usize]).collect();
        Self { source_columns, ..self.clone() }
    }

    /// For each column, the input column that it is gathered from.
    pub fn source_columns(&self) -> &[u32] {
        &self.source_columns
    }

    /// For each gathered column, its sign divided by the square root of [`Self::hadamard_size`].
    pub fn factors(&self) -> &[f32] {
        &self.factors
    }

    /// The size of each Hadamard block. It is a power of two, and 1 for a plain permutation.
    pub fn hadamard_size(&self) -> usize {
        self.hadamard_size
    }

    /// Sets `output` to the transform of the vector `input`.
    pub fn transform_vector(&self, input: &[f32], output: &mut [f32]) {
        assert_eq!(output.len(), self.factors.len());
        for ((value, &column), factor) in output.iter_mut().zip(&self.source_columns).zip(&self.factors) {
            *value = input[column as usize] * factor;
        }
        apply_hadamard(output, self.hadamard_size);
    }

    /// Applies the inverse transform to the vector `values`, in place.
    pub fn restore_vector(&self, values: &mut [f32]) {
        assert_eq!(values.len(), self.factors.len());
        let mut gathered = values.to_vec();
        apply_hadamard(&mut gathered, self.hadamard_size);
        for ((value, &column), factor) in gathered.iter().zip(&self.source_columns).zip(&self.factors) {
            values[column as usize] = value * factor;
        }
    }
}

/// Applies the unnormalized fast Walsh-Hadamard transform to each `size` consecutive `values`.
fn apply_hadamard(values: &mut [f32], size: usize) {
    for stage in 0..size.ilog2() {
        // A distance below the vector width vectorizes only as a constant.
        match 1 << stage {
            1 => apply_butterflies(values, 1),
            2 => apply_butterflies(values, 2),
            4 => apply_butterflies(values, 4),
            distance => apply_butterflies(values, distance),
        }
    }
}

#[inline(always)]
fn apply_butterflies(values: &mut [f32], distance: usize) {
    for block in values.chunks_exact_mut(2 * distance) {
        let (low_half, high_half) = block.split_at_mut(distance);
        for (low, high) in low_half.iter_mut().zip(high_half) {
            let difference = *low - *high;
            *low += *high;
            *high = difference;
        }
    }
}
