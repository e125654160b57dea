//! Rotary position embedding (RoPE) of one head.

use super::simd::{Simd, kernel};
use crate::RopeStyle;

/// Rotates the first `cos_sin.len()` channels of `head` in place, and multiplies all channels by `scale`. `cos_sin`
/// holds the cosines of all pairs, then their sines.
pub fn apply_rope<S: Simd>(simd: S, head: &mut [f32], cos_sin: &[f32], style: RopeStyle, scale: f32) {
    kernel!(simd, {
        let (head, unrotated) = head.split_at_mut(cos_sin.len());
        unrotated.iter_mut().for_each(|value| *value *= scale);
        let (cosines, sines) = cos_sin.split_at(head.len() / 2);
        let rotate_pair =
            |x: f32, y: f32, cos: f32, sin: f32| [(x * cos - y * sin) * scale, (y * cos + x * sin) * scale];
        match style {
            RopeStyle::Neox => {
                let (first_half, second_half) = head.split_at_mut(cosines.len());
                for (((x, y), cos), sin) in first_half.iter_mut().zip(second_half).zip(cosines).zip(sines) {
                    [*x, *y] = rotate_pair(*x, *y, *cos, *sin);
                }
            }
            RopeStyle::Interleaved => {
                for ((pair, cos), sin) in head.as_chunks_mut().0.iter_mut().zip(cosines).zip(sines) {
                    *pair = rotate_pair(pair[0], pair[1], *cos, *sin);
                }
            }
        }
    });
}
