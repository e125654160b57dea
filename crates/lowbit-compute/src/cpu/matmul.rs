//! A register-tiled matmul of a few rows with a small matrix: the microkernel of attention and of f32 linear layers.

use bytemuck::{Pod, Zeroable, must_cast};

use super::simd::{F32x16, LANES, Simd, kernel, unroll};

/// Maximum number of rows in a register tile.
pub const MAX_TILE_ROWS: usize = 6;

/// Evaluates `$body` with the constant `$rows` set to the run-time value `$count`, which must be in `1..=$max`. `$max`
/// is a constant of at most [`MAX_TILE_ROWS`], and no code is generated for larger counts.
macro_rules! with_row_count {
    ($count:expr, $max:expr, |$rows:ident| $body:expr) => { with_row_count!($count, $max, $rows, $body, 1 2 3 4 5 6) };
    ($count:expr, $max:expr, $rows:ident, $body:expr, $($value:literal)*) => {
        match $count {
            $($value if const { $value <= $max } => {
                const $rows: usize = $value;
                $body
            })*
            _ => unreachable!(),
        }
    };
}
pub(crate) use with_row_count;

/// Returns the width in vectors (1, 2 or 4) of a register tile with `row_count` rows.
pub const fn get_tile_width<S: Simd>(row_count: usize) -> usize {
    match S::ACCUMULATOR_COUNT / row_count {
        4.. => 4,
        2.. => 2,
        _ => 1,
    }
}

/// A vector of the right-hand matrix. Its type selects the precision of the matmul.
pub trait Operand: Pod + Send + Sync {
    /// The 32-bit element of the left-hand matrix that is broadcast to all lanes.
    type Scalar: Pod;
    /// Number of values in a lane. They are consecutive along the reduction dimension.
    const VALUES_PER_LANE: usize = 1;
    /// Whether the values are quantized to integers and accumulated as i32.
    const IS_QUANTIZED: bool = Self::VALUES_PER_LANE > 1;
    /// Whether the values are stored as int8.
    const IS_INT8: bool = false;

    /// Computes `sums + self * scalar`.
    fn multiply_add<S: Simd>(&self, simd: S, scalar: Self::Scalar, sums: S::F32) -> S::F32;
}

impl Operand for F32x16 {
    type Scalar = f32;

    #[inline(always)]
    fn multiply_add<S: Simd>(&self, simd: S, scalar: f32, sums: S::F32) -> S::F32 {
        simd.mul_add(simd.load(self), simd.splat(scalar), sums)
    }
}

/// Two i16 values per lane, which gives twice the multiply throughput of f32.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct I16x32(F32x16);

impl Operand for I16x32 {
    type Scalar = i32;
    const VALUES_PER_LANE: usize = 2;

    #[inline(always)]
    fn multiply_add<S: Simd>(&self, simd: S, scalar: i32, sums: S::F32) -> S::F32 {
        must_cast(simd.dot_i16(must_cast(sums), simd.load_int(self), scalar))
    }
}

/// An [`I16x32`] stored as int8 to halve its memory, and widened on load.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(32))]
pub struct I8x32([i8; 2 * LANES]);

impl Operand for I8x32 {
    type Scalar = i32;
    const VALUES_PER_LANE: usize = 2;
    const IS_INT8: bool = true;

    #[inline(always)]
    fn multiply_add<S: Simd>(&self, simd: S, scalar: i32, sums: S::F32) -> S::F32 {
        must_cast(simd.dot_i16(must_cast(sums), simd.widen_i8_to_i16(self.0), scalar))
    }
}

/// Computes `output (+)= left * right`. Each sum is accumulated in order along the reduction dimension (`depth`), so
/// the result is bitwise independent of `row_count`.
#[derive(Clone, Copy)]
pub struct Matmul<'a, V: Operand> {
    /// Number of rows in `left` and in the output.
    pub row_count: usize,
    /// Shape `[row_count, left_stride]`. Only the first `depth` columns are read.
    pub left: &'a [V::Scalar],
    pub left_stride: usize,
    /// Shape `[depth, width]`.
    pub right: &'a [V],
    /// Number of vectors in a row of `right`.
    pub width: usize,
    /// The output has shape `[row_count, output_stride]`. Only the first `width` vectors of a row are written.
    pub output_stride: usize,
    /// Whether to add to the output instead of overwriting it.
    pub accumulate: bool,
    /// The operand of a later matmul, which is prefetched during this one. It is about as long as `right`.
    pub prefetch: Option<&'a [V]>,
}

impl<'a, V: Operand> Matmul<'a, V> {
    /// Describes a matmul that overwrites a contiguous `[row_count, width]` output.
    pub fn new(row_count: usize, left: &'a [V::Scalar], left_stride: usize, right: &'a [V], width: usize) -> Self {
        Self { row_count, left, left_stride, right, width, output_stride: width, accumulate: false, prefetch: None }
    }

    pub fn compute_into<S: Simd>(mut self, simd: S, output: &mut [F32x16]) {
        for first_row in (0..self.row_count).step_by(MAX_TILE_ROWS) {
            let left = &self.left[first_row * self.left_stride..];
            let block = Self { left, prefetch: self.prefetch.take(), ..self };
            let output = &mut output[first_row * self.output_stride..];
            let row_count = MAX_TILE_ROWS.min(self.row_count - first_row);
            with_row_count!(row_count, MAX_TILE_ROWS, |ROWS| block.compute_rows::<S, ROWS>(simd, output));
        }
    }

    fn compute_rows<S: Simd, const ROWS: usize>(&self, simd: S, output: &mut [F32x16]) {
        kernel!(simd, {
            // Widened int8 operands occupy registers too. With few registers, they cost as much as one more row.
            let tile_width =
                const { get_tile_width::<S>(ROWS + (V::IS_INT8 && S::ACCUMULATOR_COUNT <= MAX_TILE_ROWS) as usize) };
            for tile in 0..self.width / tile_width {
                self.compute_tile::<S, ROWS>(simd, tile * tile_width, tile_width, output);
            }
            for column in self.width / tile_width * tile_width..self.width {
                self.compute_tile::<S, ROWS>(simd, column, 1, output);
            }
        });
    }

    /// Computes the vectors `column..column + width` of the first `ROWS` output rows.
    #[inline(always)]
    fn compute_tile<S: Simd, const ROWS: usize>(&self, simd: S, column: usize, width: usize, output: &mut [F32x16]) {
        let depth = self.right.len() / self.width;
        let mut left = [self.left; ROWS];
        let mut sums = [[simd.splat(0.0); 4]; ROWS];
        unroll!(ROWS, |row| {
            left[row] = &self.left[row * self.left_stride..][..depth];
            if self.accumulate {
                let output = &output[row * self.output_stride + column..][..width];
                for vector in 0..width {
                    sums[row][vector] = simd.load(&output[vector]);
                }
            }
        });

        let prefetch_start = self.prefetch.unwrap_or(self.right).as_ptr().wrapping_add(column * depth);
        for (step, right) in (0..depth).zip(self.right.chunks_exact(self.width)) {
            for vector in (0..width).step_by(size_of::<F32x16>() / size_of::<V>()) {
                simd.prefetch(prefetch_start.wrapping_add(step * width + vector).cast());
            }
            let right = &right[column..][..width];
            unroll!(ROWS, |row| {
                for vector in 0..width {
                    sums[row][vector] = right[vector].multiply_add(simd, left[row][step], sums[row][vector]);
                }
            });
        }

        unroll!(ROWS, |row| {
            let output = &mut output[row * self.output_stride + column..][..width];
            for vector in 0..width {
                output[vector] = must_cast(sums[row][vector]);
            }
        });
    }
}
