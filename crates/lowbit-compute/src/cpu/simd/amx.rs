//! Intel AMX (Sapphire Rapids and later), in inline assembly because its intrinsics are unstable.
//!
//! A tile register has 16 rows of 64 bytes. Four tiles hold a 32 x 32 accumulator block, and four hold the operands.

#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;
use std::marker::PhantomData;
use std::sync::LazyLock;

use super::avx512::Avx512;
use super::{F32x16, LANES};

/// Number of rows, and of columns, in an accumulator block.
pub const BLOCK_SIZE: usize = 2 * LANES;
/// Size of one row of a tile.
pub const TILE_ROW_BYTES: usize = size_of::<F32x16>();

/// An accumulator block in memory.
pub type AccumulatorBlock = [[F32x16; 2]; BLOCK_SIZE];

/// Proof that the CPU supports AMX and that the operating system has permitted its use.
#[derive(Clone, Copy)]
pub struct Amx {
    pub simd: Avx512<true>,
}

impl Amx {
    /// Returns `None` if AMX cannot be used. The first call requests permission from the operating system.
    pub fn detect() -> Option<Self> {
        /// The CPUID bits of AMX-BF16, AMX-TILE and AMX-INT8.
        const REQUIRED_FEATURES: u32 = 1 << 22 | 1 << 24 | 1 << 25;
        static DETECTED: LazyLock<Option<Amx>> = LazyLock::new(|| {
            let simd = Avx512::detect()?;
            let is_supported = __cpuid_count(7, 0).edx & REQUIRED_FEATURES == REQUIRED_FEATURES;
            (is_supported && request_permission()).then_some(Amx { simd })
        });
        *DETECTED
    }

    /// Configures the calling thread's tile registers. No other [`TileRegisters`] may be alive on this thread.
    #[inline(always)]
    pub fn configure_tiles(self) -> TileRegisters {
        const ROW_BYTES_OFFSET: usize = 16;
        const ROW_COUNT_OFFSET: usize = 48;

        // The `ldtilecfg` operand: the palette ID, then each tile's bytes per row (u16), then its row count (u8).
        let mut config = [0u8; 64];
        config[0] = 1;
        for tile in 0..8 {
            config[ROW_BYTES_OFFSET + 2 * tile] = TILE_ROW_BYTES as u8;
            config[ROW_COUNT_OFFSET + tile] = LANES as u8;
        }
        // SAFETY: `self` exists, so AMX is usable. The instruction reads only the 64 bytes of `config`.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &config, options(readonly, nostack, preserves_flags)) };
        TileRegisters(PhantomData)
    }

    /// Computes `2^x` to a relative error of 0.18%, which matches the precision of BF16.
    #[inline(always)]
    pub fn exp2_approx(self, x: __m512) -> __m512 {
        // SAFETY: `self.simd` exists, so the CPU supports these instructions.
        unsafe {
            let fraction = _mm512_reduce_ps::<{ _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC }>(x);
            let polynomial = _mm512_fmadd_ps(fraction, _mm512_set1_ps(0.337_189_4), _mm512_set1_ps(0.657_636_3));
            _mm512_scalef_ps(_mm512_fmadd_ps(polynomial, fraction, _mm512_set1_ps(1.001_724_7)), x)
        }
    }
}

/// Asks Linux to save tile state on context switches, which it requires before a process uses AMX.
#[cfg(target_os = "linux")]
fn request_permission() -> bool {
    const ARCH_REQ_XCOMP_PERM: usize = 0x1023;
    const XFEATURE_XTILEDATA: usize = 18;
    // SAFETY: this system call accesses no memory.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn request_permission() -> bool {
    false
}

/// The memory layout of a matmul operand, which is loaded two tiles at a time. Strides are in bytes.
#[derive(Clone, Copy)]
pub struct TileOperand<'a, T> {
    /// Begins with the first row of the first tile.
    pub data: &'a [T],
    /// Distance between consecutive rows of a tile.
    pub row_stride: usize,
    /// Distance from the first tile to the second.
    pub tile_stride: usize,
    /// Distance between consecutive steps along the reduction dimension.
    pub step_stride: usize,
}

impl<T> TileOperand<'_, T> {
    /// Returns the address of the first tile of `step`, after checking that both tiles are in bounds.
    #[inline(always)]
    fn get_address(&self, step: usize) -> *const u8 {
        let offset = step * self.step_stride;
        assert!(offset + self.tile_stride + (LANES - 1) * self.row_stride + TILE_ROW_BYTES <= size_of_val(self.data));
        self.data.as_ptr().cast::<u8>().wrapping_add(offset)
    }
}

/// The configured tile registers of one thread.
pub struct TileRegisters(PhantomData<*const ()>);

/// Defines a method that runs one reduction step of a matmul. A tile row of `left` is a matrix row. A tile row of
/// `right` is in VNNI layout: each 32-bit lane holds consecutive values along the reduction dimension.
macro_rules! define_matmul_step {
    ($(#[$doc:meta])* $name:ident, $instruction:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub fn $name<L, R>(&mut self, left: &TileOperand<L>, right: &TileOperand<R>, step: usize) {
            let left_address = left.get_address(step);
            let right_address = right.get_address(step);
            // SAFETY: the tiles are configured, and `get_address` has bounds-checked every load.
            unsafe {
                asm!(
                    "tileloadd tmm4, [{left0} + {left_stride}]",
                    "tileloadd tmm6, [{right0} + {right_stride}]",
                    concat!($instruction, " tmm0, tmm4, tmm6"),
                    "tileloadd tmm7, [{right1} + {right_stride}]",
                    concat!($instruction, " tmm1, tmm4, tmm7"),
                    "tileloadd tmm5, [{left1} + {left_stride}]",
                    concat!($instruction, " tmm2, tmm5, tmm6"),
                    concat!($instruction, " tmm3, tmm5, tmm7"),
                    left0 = in(reg) left_address,
                    left1 = in(reg) left_address.wrapping_add(left.tile_stride),
                    left_stride = in(reg) left.row_stride,
                    right0 = in(reg) right_address,
                    right1 = in(reg) right_address.wrapping_add(right.tile_stride),
                    right_stride = in(reg) right.row_stride,
                    options(readonly, nostack, preserves_flags),
                );
            }
        }
    };
}

impl TileRegisters {
    define_matmul_step!(
        /// Adds 64 products of signed `left` bytes and unsigned `right` bytes to each i32 accumulator.
        accumulate_i8,
        "tdpbsud"
    );
    define_matmul_step!(
        /// Adds 32 products of BF16 values to each f32 accumulator.
        accumulate_bf16,
        "tdpbf16ps"
    );

    /// Issues the multiplications of [`TileRegisters::accumulate_i8`] without its loads, to measure peak throughput.
    #[inline(always)]
    pub fn accumulate_i8_without_loads(&mut self) {
        // SAFETY: the tiles are configured.
        unsafe {
            asm!(
                "tdpbsud tmm0, tmm4, tmm6",
                "tdpbsud tmm1, tmm4, tmm7",
                "tdpbsud tmm2, tmm5, tmm6",
                "tdpbsud tmm3, tmm5, tmm7",
                options(nomem, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    pub fn zero_accumulators(&mut self) {
        // SAFETY: the tiles are configured.
        unsafe {
            asm!(
                "tilezero tmm0",
                "tilezero tmm1",
                "tilezero tmm2",
                "tilezero tmm3",
                options(nomem, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    pub fn load_accumulators(&mut self, block: &AccumulatorBlock) {
        // SAFETY: the tiles are configured, and the four loads cover exactly `block`.
        unsafe {
            asm!(
                "tileloadd tmm0, [{0} + {1}]",
                "tileloadd tmm1, [{0} + {1} + 64]",
                "tileloadd tmm2, [{0} + {1} + 2048]",
                "tileloadd tmm3, [{0} + {1} + 2112]",
                in(reg) block,
                in(reg) size_of::<[F32x16; 2]>(),
                options(readonly, nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    pub fn store_accumulators(&mut self, block: &mut AccumulatorBlock) {
        // SAFETY: the tiles are configured, and the four stores cover exactly `block`.
        unsafe {
            asm!(
                "tilestored [{0} + {1}], tmm0",
                "tilestored [{0} + {1} + 64], tmm1",
                "tilestored [{0} + {1} + 2048], tmm2",
                "tilestored [{0} + {1} + 2112], tmm3",
                in(reg) block,
                in(reg) size_of::<[F32x16; 2]>(),
                options(nostack, preserves_flags),
            );
        }
    }
}

impl Drop for TileRegisters {
    /// Releases the tiles, so that a context switch need not save their 8 KB of state.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: `self` exists, so AMX is usable.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }
}
