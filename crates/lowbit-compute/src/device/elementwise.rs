//! The operands of element-wise operations, from which a block can be built without a kernel of its own.

use std::ops::Range;

use super::{Activation, Device};

/// A function of one value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UnaryFunction {
    /// `scale * x`
    Scale(f32),
    /// `cap * tanh(x / cap)`
    SoftCap(f32),
    /// `sign(x) * sqrt(max(|x|, min_magnitude))`, which is 0 at 0.
    SignedSqrt {
        /// The lower bound on the argument of the square root.
        min_magnitude: f32,
    },
}

/// Columns of a buffer, broadcast to the width of an output.
///
/// Output column `c` reads column `start + (c / repeat_count) % count`. So fewer columns than the output has are tiled,
/// and a `repeat_count` of `head_dim` gives each head one value.
pub struct Columns<'a, D: Device> {
    /// The source, which has as many rows as the output.
    pub buffer: &'a D::Buffer,
    /// The first column.
    pub start: usize,
    /// Number of columns.
    pub count: usize,
    /// Number of consecutive output columns that read the same column.
    pub repeat_count: usize,
}

impl<'a, D: Device> Columns<'a, D> {
    /// Selects `range` of each row of `buffer`.
    pub fn new(buffer: &'a D::Buffer, range: Range<usize>) -> Self {
        Self { buffer, start: range.start, count: range.len(), repeat_count: 1 }
    }

    /// Repeats each column `repeat_count` times.
    pub fn repeat_each(self, repeat_count: usize) -> Self {
        Self { repeat_count, ..self }
    }
}

/// The element-wise product `scale * activation(input) * factor`. Its special cases are a copy of some columns, a scaled
/// addition and a gate.
pub struct Product<'a, D: Device> {
    /// The first operand.
    pub input: Columns<'a, D>,
    /// Applied to `input`.
    pub activation: Option<Activation>,
    /// The second operand. `None` is 1.
    pub factor: Option<Columns<'a, D>>,
    /// Multiplies the result.
    pub scale: f32,
    /// Number of columns in the output.
    pub column_count: usize,
    /// Whether the result is added to the output, which must then already have its shape.
    pub accumulates: bool,
}

impl<'a, D: Device> Product<'a, D> {
    /// Creates a product that stores a copy of `input`.
    pub fn new(input: Columns<'a, D>) -> Self {
        let column_count = input.count * input.repeat_count;
        Self { input, activation: None, factor: None, scale: 1.0, column_count, accumulates: false }
    }
}

/// Scaled sums of the element-wise product of two buffers of shape `[rows, groups * group_size]`.
pub struct ProductSum<'a, D: Device> {
    /// The first operand.
    pub left: &'a D::Buffer,
    /// The second operand.
    pub right: &'a D::Buffer,
    /// Number of consecutive columns in a group.
    pub group_size: usize,
    /// The products that are summed.
    pub axis: SumAxis,
    /// Multiplies each sum.
    pub scale: f32,
}

/// The axis of a [`ProductSum`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SumAxis {
    /// The products of each group, which is a dot product. The output is `[rows, groups]`.
    WithinGroups,
    /// The products at the same offset in all groups. The output is `[rows, group_size]`.
    AcrossGroups,
}
