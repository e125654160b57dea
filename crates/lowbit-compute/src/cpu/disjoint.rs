//! Shared mutable access to disjoint ranges of one slice, for the tasks of a parallel job.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;

/// A mutable slice that several threads may write at once, provided that their ranges do not overlap.
pub struct DisjointSlice<'a, T> {
    start: NonNull<T>,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: sharing it only gives `&mut T` to other threads, and `get_mut` requires that no two of them alias.
unsafe impl<T: Send> Sync for DisjointSlice<'_, T> {}

impl<'a, T> DisjointSlice<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { len: slice.len(), start: NonNull::from(slice).cast(), borrow: PhantomData }
    }

    /// Returns the elements `start..start + len`.
    ///
    /// # Safety
    ///
    /// No other reference to any of these elements may exist while the result is alive.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn get_mut(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: the range is within the borrowed slice, and the caller guarantees exclusive access.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start).as_ptr(), len) }
    }

    /// Returns the address of element `index`, for prefetching. `index` may be out of bounds.
    #[inline(always)]
    pub fn get_address(&self, index: usize) -> *const u8 {
        self.start.as_ptr().wrapping_add(index).cast()
    }
}
