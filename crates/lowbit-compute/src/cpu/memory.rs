//! Anonymous memory mappings for weights and KV caches. They use transparent huge pages where available, because
//! streaming through 4 KB pages incurs a TLB miss and restarts the hardware prefetcher on every page.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use lowbit_formats::{Error, Result};
use memmap2::{MmapMut, MmapRaw};

use super::simd::CACHE_LINE_BYTES;

const HUGE_PAGE_BYTES: usize = 2 << 20;
/// Minimum size of an arena's mapping. It only reserves address space: pages are committed on first write.
const SLAB_BYTES: usize = 256 << 20;

/// A bump allocator over large mappings, so that small matrices share huge pages.
#[derive(Default)]
pub struct Arena {
    /// The unallocated remainder of the newest slab.
    free_region: Option<Region>,
}

impl Arena {
    /// Allocates at least `len` zeroed bytes.
    pub fn allocate(&mut self, len: usize) -> Result<Region> {
        let len = len.next_multiple_of(CACHE_LINE_BYTES);
        let free_region = match &mut self.free_region {
            Some(region) if region.range.len() >= len => region,
            slot => slot.insert(Region::new(len.max(SLAB_BYTES))?),
        };
        let start = free_region.range.start;
        free_region.range.start += len;
        Ok(Region { slab: free_region.slab.clone(), range: start..start + len })
    }
}

/// A zero-initialized, cache-line-aligned range of a slab. The slab is unmapped when its last region is dropped.
pub struct Region {
    slab: Arc<MmapRaw>,
    /// Byte range within `slab`. It overlaps no other region.
    range: Range<usize>,
}

impl Region {
    /// Maps a dedicated slab, aligned to a huge page.
    pub fn new(len: usize) -> Result<Self> {
        Self::with_alignment(len, HUGE_PAGE_BYTES)
    }

    /// Maps a dedicated slab without alignment padding. The kernel can merge adjacent mappings of this kind, which
    /// keeps the process below `vm.max_map_count`.
    pub fn without_padding(len: usize) -> Result<Self> {
        Self::with_alignment(len, 1)
    }

    fn with_alignment(len: usize, alignment: usize) -> Result<Self> {
        let slab = MmapMut::map_anon(len + alignment - 1).map_err(|error| {
            Error::OutOfMemory(format!("cannot allocate {} MB of memory: {error}", len / 1_000_000))
        })?;
        let start = slab.as_ptr().addr().wrapping_neg() % alignment;

        // The advice only affects speed, and a kernel without transparent huge pages rejects it.
        #[cfg(target_os = "linux")]
        if let Err(error) = slab.advise_range(memmap2::Advice::HugePage, start, len) {
            tracing::trace!(%error, len, "madvise(MADV_HUGEPAGE) failed");
        }
        Ok(Self { slab: Arc::new(slab.into()), range: start..start + len })
    }
}

impl Deref for Region {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range stays mapped while `slab` is alive, and no other region overlaps it.
        unsafe { std::slice::from_raw_parts(self.slab.as_ptr().add(self.range.start), self.range.len()) }
    }
}

impl DerefMut for Region {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is borrowed mutably.
        unsafe { std::slice::from_raw_parts_mut(self.slab.as_mut_ptr().add(self.range.start), self.range.len()) }
    }
}
