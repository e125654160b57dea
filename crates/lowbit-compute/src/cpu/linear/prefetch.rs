//! Software prefetch settings for the memory-bound kernels.

/// How weights are streamed from memory. A single stream without software prefetch does not saturate the memory
/// bandwidth, and the best remedy depends on the microarchitecture.
#[derive(Clone, Copy, Debug)]
pub struct PrefetchConfig {
    /// Number of tiles that a thread reads as interleaved streams. The GEMV kernel supports 1 to 4.
    pub stream_count: usize,
    /// Prefetch distance of each stream, in bytes.
    pub distance: usize,
}

impl PrefetchConfig {
    /// Chooses the settings from the CPU's vendor and family.
    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::__cpuid;
            const ZEN_3_AND_4_FAMILY: u32 = 0x19;

            let vendor_prefix = __cpuid(0).ebx.to_le_bytes();
            let signature = __cpuid(1).eax;
            let family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
            match &vendor_prefix {
                // Intel cores sustain few outstanding L1 misses and rely on their per-page stream prefetcher.
                b"Genu" => return Self { stream_count: 4, distance: 1024 },
                // On Zen 4, the hardware prefetcher outperforms a long software prefetch, provided that cache lines are
                // first accessed in order, which a distance of 0 ensures. That does not hold on Zen 3, which has the
                // same family number but no AVX-512.
                b"Auth" if family == ZEN_3_AND_4_FAMILY && is_x86_feature_detected!("avx512f") => {
                    return Self { stream_count: 1, distance: 0 };
                }
                _ => {}
            }
        }
        Self { stream_count: 1, distance: 4608 }
    }
}
