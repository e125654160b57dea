//! Definitions that every block-quantized format shares.

/// The sizes of one stored block of a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockLayout {
    /// The number of weights in the block.
    pub weight_count: usize,
    /// The size of the block's codes, in bytes.
    pub code_bytes: usize,
    /// The size of the block's scales, in bytes.
    pub scale_bytes: usize,
}

/// Returns the maximum absolute value. The result is not finite if any of `values` is not.
#[inline]
pub fn compute_absmax(values: &[f32]) -> f32 {
    // Non-negative floats have the same order as their bit patterns, and an integer maximum vectorizes.
    f32::from_bits(values.iter().fold(0, |max_bits, value| max_bits.max(value.abs().to_bits())))
}
