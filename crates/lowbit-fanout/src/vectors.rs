//! Dense `f32` vectors and basic vector arithmetic.

use std::slice::ChunksExact;

use lowbit_formats::{Error, Result};

/// Independent accumulators in a dot product, which let the compiler vectorize it.
const LANE_COUNT: usize = 16;

/// A row-major matrix of vectors. Every vector has a finite norm. A zero vector represents an empty text.
#[derive(Clone, Debug, PartialEq)]
pub struct Vectors {
    values: Vec<f32>,
    dimension: usize,
}

impl Vectors {
    /// Wraps `values`, which is `[count, dimension]`. Fails if a vector's norm is not finite.
    pub fn new(values: Vec<f32>, dimension: usize) -> Result<Self> {
        if dimension == 0 || !values.len().is_multiple_of(dimension) {
            let message = format!("{} values cannot be split into vectors of dimension {dimension}", values.len());
            return Err(Error::Input(message));
        }
        match values.chunks_exact(dimension).position(|row| !dot_product(row, row).is_finite()) {
            Some(index) => Err(Error::Input(format!("vector {index} has a value that is NaN, infinite or too large"))),
            None => Ok(Self { values, dimension }),
        }
    }

    /// Scales every nonzero vector to unit L2 norm.
    pub fn into_normalized(mut self) -> Self {
        self.values.chunks_exact_mut(self.dimension).for_each(|row| _ = normalize(row));
        self
    }

    /// Moves vector `i` to `indices[i]` of `row_count` vectors, and makes the others zero. `indices` must be ascending.
    pub(crate) fn scatter_rows(mut self, indices: &[usize], row_count: usize) -> Self {
        let dimension = self.dimension;
        self.values.resize(row_count * dimension, 0.0);
        // In reverse order, each target row is already zero.
        for (source, &target) in indices.iter().enumerate().rev().filter(|&(source, &target)| source != target) {
            let (head, tail) = self.values.split_at_mut(target * dimension);
            head[source * dimension..][..dimension].swap_with_slice(&mut tail[..dimension]);
        }
        self
    }

    /// Returns the indices of the nonzero vectors, in ascending order.
    pub fn list_nonzero_rows(&self) -> Vec<usize> {
        (0..self.count()).filter(|&index| !is_zero(self.row(index))).collect()
    }

    /// Fails unless the dimension is `expected`. The message names `consumer`, such as "the model".
    pub fn check_dimension(&self, expected: usize, consumer: &str) -> Result<()> {
        if self.dimension == expected {
            return Ok(());
        }
        Err(Error::Input(format!("the vectors have dimension {}, but {consumer} expects {expected}", self.dimension)))
    }

    /// The number of values in each vector.
    pub fn dimension(&self) -> usize {
        self.dimension
    }

    /// The number of vectors.
    pub fn count(&self) -> usize {
        self.values.len() / self.dimension
    }

    /// All values, in row-major order.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// The vector at `index`.
    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[index * self.dimension..][..self.dimension]
    }

    /// An iterator over the vectors.
    pub fn rows(&self) -> ChunksExact<'_, f32> {
        self.values.chunks_exact(self.dimension)
    }

    /// Copies the vectors at `indices`, in that order.
    pub fn select_rows(&self, indices: impl IntoIterator<Item = usize>) -> Self {
        let rows = Vec::from_iter(indices.into_iter().map(|index| self.row(index)));
        Self { values: rows.concat(), dimension: self.dimension }
    }

    /// Computes the mean of the nonzero vectors, accumulating in `f64`.
    pub fn compute_mean(&self) -> Vec<f32> {
        let mut sums = vec![0.0; self.dimension];
        for row in self.rows() {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
        }
        let nonzero_count = self.rows().filter(|row| !is_zero(row)).count();
        sums.iter().map(|sum| (sum / nonzero_count.max(1) as f64) as f32).collect()
    }
}

/// Computes the dot product of two vectors of the same dimension.
pub fn dot_product(left: &[f32], right: &[f32]) -> f32 {
    let (left_chunks, left_tail) = left.as_chunks::<LANE_COUNT>();
    let (right_chunks, right_tail) = right.as_chunks::<LANE_COUNT>();
    let mut sums = [0.0; LANE_COUNT];
    for (left, right) in left_chunks.iter().zip(right_chunks) {
        (0..LANE_COUNT).for_each(|lane| sums[lane] += left[lane] * right[lane]);
    }
    sums.iter().sum::<f32>() + left_tail.iter().zip(right_tail).map(|(left, right)| left * right).sum::<f32>()
}

/// Whether the norm of `vector` is zero, so that it has no direction.
pub fn is_zero(vector: &[f32]) -> bool {
    vector.iter().all(|value| value * value == 0.0)
}

/// Scales `vector` to unit L2 norm, unless it is zero. Returns the original norm.
pub fn normalize(vector: &mut [f32]) -> f32 {
    let norm = dot_product(vector, vector).sqrt();
    let scale = if norm == 0.0 { 1.0 } else { norm.recip() };
    vector.iter_mut().for_each(|value| *value *= scale);
    norm
}
