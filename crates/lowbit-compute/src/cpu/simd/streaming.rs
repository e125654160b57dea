//! Non-temporal stores, for data that will have left the caches before it is read. An ordinary store first reads its
//! cache line from memory, which doubles the traffic of a write.

#![allow(unsafe_code)]

use std::slice::IterMut;

use super::{F32x16, Simd};

/// Overwrites a slice from its start with non-temporal stores. It must be dropped, and not leaked.
pub struct StreamingWriter<'a, S: Simd> {
    simd: S,
    remaining: IterMut<'a, F32x16>,
}

impl<'a, S: Simd> StreamingWriter<'a, S> {
    pub fn new(simd: S, destination: &'a mut [F32x16]) -> Self {
        Self { simd, remaining: destination.iter_mut() }
    }

    /// Writes the next vector.
    #[inline(always)]
    pub fn push(&mut self, value: S::F32) {
        let destination = self.remaining.next().expect("the destination has space for the vector");
        // SAFETY: `self` borrows the destination and accesses it no more, and `drop` runs the fence.
        unsafe { self.simd.store_non_temporal(destination, value) }
    }
}

impl<S: Simd> Drop for StreamingWriter<'_, S> {
    fn drop(&mut self) {
        self.simd.fence_stores();
    }
}
