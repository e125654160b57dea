//! The matmul epilogue: activation, gating, scaling and the residual addition, applied to sums that are in cache.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut, must_cast};

use super::task::RowSums;
use crate::Epilogue;
use crate::cpu::Cpu;
use crate::cpu::activation::{apply_activation_in_place, apply_clamped_swiglu};
use crate::cpu::buffer::Buffer;
use crate::cpu::disjoint::DisjointSlice;
use crate::cpu::simd::{LANES, Simd, kernel};

/// Prefetch distance in output rows. Each row is on a different page, and probably in another core's cache.
const PREFETCH_ROWS: usize = 16;

/// An output buffer that the tasks of a parallel matmul write concurrently.
pub struct OutputWriter<'a> {
    values: DisjointSlice<'a, f32>,
    /// Distance between consecutive rows, in floats.
    stride: usize,
    epilogue: Epilogue<'a, Cpu>,
}

/// The destination of one row of sums.
#[derive(Clone, Copy)]
pub struct RowTarget {
    /// Row of the output buffer.
    pub row: usize,
    /// Multiplies the sums before they are stored or added.
    pub scale: f32,
}

/// The region of the output that one task writes.
pub struct OutputRegion<F> {
    pub row_count: usize,
    /// Maps a row index within the task to its [`RowTarget`].
    pub get_target: F,
    pub columns: Range<usize>,
}

impl<'a> OutputWriter<'a> {
    pub fn new(buffer: &'a mut Buffer, epilogue: Epilogue<'a, Cpu>) -> Self {
        if let Epilogue::Add { channel_scales: Some(scales) } = epilogue {
            assert_eq!(scales.shape(), (1, buffer.column_count()));
        }
        let stride = buffer.stride() * LANES;
        Self { values: DisjointSlice::new(cast_slice_mut(buffer.vectors_mut())), stride, epilogue }
    }

    /// Prefetches the first rows of `region`.
    pub fn prefetch_region<S: Simd>(&self, simd: S, region: &OutputRegion<impl Fn(usize) -> RowTarget>) {
        for index in 0..region.row_count.min(PREFETCH_ROWS) {
            self.prefetch_row(simd, (region.get_target)(index).row, &region.columns);
        }
    }

    #[inline(always)]
    fn prefetch_row<S: Simd>(&self, simd: S, row: usize, columns: &Range<usize>) {
        for column in columns.clone().step_by(LANES) {
            simd.prefetch_for_write(self.values.get_address(row * self.stride + column));
        }
    }

    /// Applies the epilogue to `sums` and writes the result to `region`. It may overwrite `sums`. Only a gated
    /// epilogue reads `up_sums`.
    ///
    /// # Safety
    ///
    /// No other thread may access `region` during the call.
    #[allow(unsafe_code)]
    pub unsafe fn write_region<S: Simd>(
        &self,
        simd: S,
        sums: &mut [RowSums],
        up_sums: &[RowSums],
        region: &OutputRegion<impl Fn(usize) -> RowTarget>,
    ) {
        let column_count = region.columns.len();
        let vector_count = column_count.div_ceil(LANES);
        let accumulate = self.epilogue.accumulates();
        kernel!(simd, {
            for (index, sums) in sums[..region.row_count].iter_mut().enumerate() {
                let RowTarget { row, scale } = (region.get_target)(index);
                // SAFETY: the range lies within `region`, to which the caller guarantees exclusive access.
                let output = unsafe { self.values.get_mut(row * self.stride + region.columns.start, column_count) };
                if index + PREFETCH_ROWS < region.row_count {
                    self.prefetch_row(simd, (region.get_target)(index + PREFETCH_ROWS).row, &region.columns);
                }

                match self.epilogue {
                    Epilogue::Store | Epilogue::Add { channel_scales: None } => {}
                    Epilogue::Add { channel_scales: Some(scales) } => {
                        let scales = &scales.row(0)[region.columns.clone()];
                        for (sum, scale) in cast_slice_mut::<_, f32>(sums).iter_mut().zip(scales) {
                            *sum *= scale;
                        }
                    }
                    Epilogue::Activation(activation) | Epilogue::Gate(activation) => {
                        apply_activation_in_place(simd, activation, &mut sums[..vector_count]);
                        if let Epilogue::Gate(_) = self.epilogue {
                            for (gate, up) in sums[..vector_count].iter_mut().zip(&up_sums[index]) {
                                *gate = must_cast(simd.mul(simd.load(gate), simd.load(up)));
                            }
                        }
                    }
                    Epilogue::ClampedSwiglu(swiglu) => {
                        apply_clamped_swiglu(simd, swiglu, &mut sums[..vector_count], &up_sums[index]);
                    }
                }

                let (vectors, remainder) = output.as_chunks_mut::<LANES>();
                for (output, sum) in vectors.iter_mut().zip(&*sums) {
                    let sum = simd.mul(simd.load(sum), simd.splat(scale));
                    *output = must_cast(if accumulate { simd.add(simd.load(output), sum) } else { sum });
                }
                let remainder_sums = &cast_slice::<_, f32>(sums)[column_count / LANES * LANES..];
                for (output, sum) in remainder.iter_mut().zip(remainder_sums) {
                    *output = if accumulate { *output + sum * scale } else { sum * scale };
                }
            }
        });
    }
}
