//! The memory of one KV cache page. Each attention variant defines its own layout within it.

use bytemuck::{Pod, cast_slice, cast_slice_mut, must_cast};
use lowbit_formats::Result;

use super::memory::Region;
use super::simd::{F32x16, LANES, Simd};

/// The KV cache entries of [`PAGE_TOKENS`](crate::PAGE_TOKENS) consecutive tokens, for every layer.
pub struct KvPage(Region);

impl KvPage {
    /// Allocates a page that is zeroed, or a copy of `source`.
    pub(super) fn new(byte_count: usize, source: Option<&Self>) -> Result<Self> {
        let mut region = Region::new(byte_count)?;
        if let Some(source) = source {
            region.copy_from_slice(&source.0);
        }
        Ok(Self(region))
    }

    pub(super) fn as_vectors<V: Pod>(&self) -> &[V] {
        cast_slice(&self.0)
    }

    pub(super) fn as_vectors_mut<V: Pod>(&mut self) -> &mut [V] {
        cast_slice_mut(&mut self.0)
    }
}

/// Sixteen floats in the cache's storage type.
pub trait CacheVector: Pod + Send + Sync {
    fn to_f32<S: Simd>(self, simd: S) -> S::F32;
    fn from_f32<S: Simd>(simd: S, values: S::F32) -> Self;
}

impl CacheVector for F32x16 {
    #[inline(always)]
    fn to_f32<S: Simd>(self, simd: S) -> S::F32 {
        simd.load(&self)
    }

    #[inline(always)]
    fn from_f32<S: Simd>(_: S, values: S::F32) -> Self {
        must_cast(values)
    }
}

/// The bits of sixteen F16 values.
pub type F16x16 = [u16; LANES];

impl CacheVector for F16x16 {
    #[inline(always)]
    fn to_f32<S: Simd>(self, simd: S) -> S::F32 {
        simd.widen_f16(self)
    }

    #[inline(always)]
    fn from_f32<S: Simd>(simd: S, values: S::F32) -> Self {
        simd.narrow_f16(values)
    }
}
