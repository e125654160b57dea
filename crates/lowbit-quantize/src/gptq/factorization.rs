//! The damped, permuted Cholesky (`L D Lᵀ`) factorization of the Hessian, which gives GPTQ its error feedback.

use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::ldlt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::triangular_solve::{solve_unit_lower_triangular_in_place, solve_unit_upper_triangular_in_place};
use faer::{Mat, Par};
use lowbit_formats::{Error, Result};
use rayon::prelude::*;

use super::scale_search::{DiagonalBlock, MAX_BLOCK_SIZE};
use crate::statistics::compute_median;

/// Weight rows per parallel task. It is a constant so that the thread count does not change any floating-point sum.
pub const ROWS_PER_TASK: usize = 256;
/// The smallest block size of any codebook.
const MIN_BLOCK_SIZE: usize = 16;
/// Factorizations that are attempted, each with [`DAMPING_GROWTH`] times the previous [`Damping::diagonal_fraction`].
const MAX_ATTEMPTS: i32 = 6;
const DAMPING_GROWTH: f32 = 4.0;
/// With an exact Hessian no pivot is below its damping. A pivot below this fraction of it fails the attempt.
const MIN_PIVOT_FRACTION: f32 = 0.25;
/// Smaller Hessians are factorized on one thread.
const MIN_PARALLEL_SIZE: usize = 512;

/// The regularization that is added to each diagonal entry of the Hessian, as the sum of two terms.
#[derive(Clone, Copy)]
pub struct Damping {
    /// The multiple of the entry itself.
    pub diagonal_fraction: f32,
    /// The multiple of the median nonzero diagonal entry. It must be positive.
    pub median_fraction: f32,
}

/// The Hessian `H = Xᵀ X` of inputs `X`, damped, permuted and factorized as `L D Lᵀ` with `L` unit lower triangular.
///
/// The loss of a weight error `e` is `Σ D[k] (Lᵀe)[k]²`. Term `k` depends only on the errors at positions `k` and
/// above, so positions are quantized from last to first, each compensating for those already quantized. The columns
/// with the largest inputs are quantized first (activation order), while the most columns remain to compensate.
pub struct HessianFactorization {
    /// The column at each position. Blocks stay contiguous, and the length is padded to a multiple of the largest.
    pub(super) permutation: Vec<usize>,
    /// `L` below the diagonal and `D` on it.
    pub(super) ldl: Mat<f32>,
}

impl HessianFactorization {
    /// The identity Hessian, with which GPTQ reduces to round-to-nearest (RTN) with a scale search.
    pub fn identity(column_count: usize) -> Self {
        let position_count = column_count.next_multiple_of(MAX_BLOCK_SIZE);
        Self { permutation: (0..position_count).collect(), ldl: Mat::identity(position_count, position_count) }
    }

    /// Factorizes the Hessian whose entries are `get_entry(row, column)`. At least one diagonal entry must be positive.
    pub fn new(column_count: usize, damping: Damping, get_entry: impl Fn(usize, usize) -> f32 + Sync) -> Result<Self> {
        // The Hessian is accumulated from int8 operands. If the inputs are nearly constant, that quantization error can
        // exceed the damping, so a failed factorization is retried with more.
        let factorization = (0..MAX_ATTEMPTS).find_map(|attempt| {
            let diagonal_fraction = damping.diagonal_fraction * DAMPING_GROWTH.powi(attempt);
            Self::try_factorize(column_count, Damping { diagonal_fraction, ..damping }, &get_entry)
        });
        factorization.ok_or_else(|| {
            Error::Runtime(format!(
                "the {column_count} x {column_count} calibration Hessian is not positive definite at any of \
                 {MAX_ATTEMPTS} damping levels; use different calibration text"
            ))
        })
    }

    /// Returns `None` if the damped Hessian is not numerically positive definite.
    fn try_factorize(
        column_count: usize,
        damping: Damping,
        get_entry: &(impl Fn(usize, usize) -> f32 + Sync),
    ) -> Option<Self> {
        let mut diagonal = Vec::from_iter((0..column_count).map(|column| get_entry(column, column)));
        let median = compute_median(diagonal.iter().copied().filter(|&entry| entry > 0.0));
        diagonal.resize(column_count.next_multiple_of(MAX_BLOCK_SIZE), 0.0);
        let damping_terms = Vec::from_iter(
            diagonal.iter().map(|entry| damping.diagonal_fraction * entry + damping.median_fraction * median),
        );
        diagonal.iter_mut().zip(&damping_terms).for_each(|(entry, term)| *entry += term);

        let permutation = compute_activation_order(&diagonal);
        let position_count = permutation.len();
        let mut ldl = Mat::zeros(position_count, position_count);
        ldl.par_col_iter_mut().enumerate().for_each(|(position, mut entries)| {
            let column = permutation[position];
            entries[position] = diagonal[column];
            for (row_position, &row) in permutation.iter().enumerate().skip(position + 1) {
                if row.max(column) < column_count {
                    entries[row_position] = get_entry(row, column);
                }
            }
        });

        let parallelism = if position_count < MIN_PARALLEL_SIZE { Par::Seq } else { Par::rayon(0) };
        let scratch_size = cholesky_in_place_scratch::<f32>(position_count, parallelism, Default::default());
        let mut scratch = MemBuffer::new(scratch_size);
        let stack = MemStack::new(&mut scratch);
        let result = cholesky_in_place(ldl.as_mut(), Default::default(), parallelism, stack, Default::default());

        let has_valid_pivots = (0..position_count)
            .all(|position| ldl[(position, position)] > MIN_PIVOT_FRACTION * damping_terms[permutation[position]]);
        (result.is_ok() && has_valid_pivots).then_some(Self { permutation, ldl })
    }

    /// Returns `cross_correlation` times `H⁻¹`. For `Eᵀ X`, that is the ridge regression of errors `E` on inputs `X`.
    pub fn solve_least_squares(&self, mut cross_correlation: Mat<f32>) -> Mat<f32> {
        let column_count = cross_correlation.ncols();
        cross_correlation.as_mut().par_row_chunks_mut(ROWS_PER_TASK).for_each(|mut rows| {
            let mut solution = Mat::zeros(rows.nrows(), self.permutation.len());
            for (position, column) in self.enumerate_columns(column_count) {
                solution.col_mut(position).copy_from(rows.as_ref().col(column));
            }

            solve_unit_lower_triangular_in_place(self.ldl.as_ref(), solution.as_mut().transpose_mut(), Par::Seq);
            for (position, mut column) in solution.col_iter_mut().enumerate() {
                column *= faer::Scale(self.ldl[(position, position)].recip());
            }
            solve_unit_upper_triangular_in_place(self.ldl.transpose(), solution.as_mut().transpose_mut(), Par::Seq);

            for (position, column) in self.enumerate_columns(column_count) {
                rows.as_mut().col_mut(column).copy_from(solution.col(position));
            }
        });
        cross_correlation
    }

    /// Yields `(position, column)` for each position that is not padding.
    pub(super) fn enumerate_columns(&self, column_count: usize) -> impl Iterator<Item = (usize, usize)> {
        self.permutation.iter().copied().enumerate().filter(move |&(_, column)| column < column_count)
    }

    /// Copies the diagonal block of `block_size` positions that starts at `block_start`.
    pub(super) fn extract_diagonal_block(&self, block_start: usize, block_size: usize) -> DiagonalBlock {
        let mut block =
            DiagonalBlock { feedback: [[0.0; MAX_BLOCK_SIZE]; MAX_BLOCK_SIZE], pivots: [0.0; MAX_BLOCK_SIZE] };
        for k in 0..block_size {
            let column = &self.ldl.col_as_slice(block_start + k)[block_start..][..block_size];
            block.feedback[k][..block_size].copy_from_slice(column);
            block.pivots[k] = block.feedback[k][k] / block.feedback[0][0];
        }
        block
    }
}

/// Sorts the columns by ascending Hessian `diagonal`, subject to keeping the blocks of every codebook contiguous.
fn compute_activation_order(diagonal: &[f32]) -> Vec<usize> {
    // Positive floats have the same order as their bit patterns.
    let compute_sort_key = |columns: &[usize]| columns.iter().map(|&column| diagonal[column]).sum::<f32>().to_bits();

    let mut permutation = Vec::from_iter(0..diagonal.len());
    for block in permutation.chunks_mut(MIN_BLOCK_SIZE) {
        block.sort_by_key(|&column| compute_sort_key(&[column]));
    }
    for block in permutation.chunks_mut(MAX_BLOCK_SIZE) {
        block.as_chunks_mut::<MIN_BLOCK_SIZE>().0.sort_by_key(|sub_block| compute_sort_key(sub_block));
    }
    permutation.as_chunks_mut::<MAX_BLOCK_SIZE>().0.sort_by_cached_key(|block| compute_sort_key(block));
    permutation
}
