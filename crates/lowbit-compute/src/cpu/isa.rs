//! The list of instruction sets, and run-time dispatch from an [`Isa`] to a [`Simd`](super::simd::Simd) value.

use std::fmt;
use std::str::FromStr;

/// An instruction set that the kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// [`Isa::Avx512Vbmi`] plus Intel AMX. It is only available on Linux.
    Amx,
    /// AVX-512 with VNNI, VBMI and VPOPCNTDQ.
    Avx512Vbmi,
    /// AVX-512 with VNNI.
    Avx512,
    /// AVX2 with AVX-VNNI.
    AvxVnni,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// NEON with the dot-product extension.
    Neon,
    /// Scalar Rust, for any CPU.
    Portable,
}

/// Evaluates `Some($body)` with `$simd` bound to the instruction set `$isa`, or `None` if the CPU does not support it.
macro_rules! try_with_isa {
    ($isa:expr, |$simd:ident| $body:expr) => {{
        use $crate::cpu::isa::Isa;
        use $crate::cpu::simd;
        match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Amx if simd::amx::Amx::detect().is_none() => None,
            #[cfg(target_arch = "x86_64")]
            Isa::Amx | Isa::Avx512Vbmi => simd::avx512::Avx512::<true>::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => simd::avx512::Avx512::<false>::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni => simd::avx2::Avx2::<true>::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => simd::avx2::Avx2::<false>::detect().map(|$simd| $body),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => simd::neon::Neon::detect().map(|$simd| $body),
            Isa::Portable => simd::portable::Portable::detect().map(|$simd| $body),
            _ => None,
        }
    }};
}

/// [`try_with_isa`] for an instruction set that is known to be supported.
macro_rules! with_isa {
    ($isa:expr, |$simd:ident| $body:expr) => {
        $crate::cpu::isa::try_with_isa!($isa, |$simd| $body).expect("the ISA was checked when the device was created")
    };
}

/// [`with_isa`] for f32 kernels, which gain nothing from AVX-VNNI or VBMI. It binds `$simd` to the
/// [base](super::simd::Simd::Base) instruction set, so `$body` is instantiated three times on x86 instead of five.
macro_rules! with_base_isa {
    ($isa:expr, |$simd:ident| $body:expr) => {{
        use $crate::cpu::isa::Isa;
        use $crate::cpu::simd;
        let result = match $isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Amx | Isa::Avx512Vbmi | Isa::Avx512 => simd::avx512::Avx512::<false>::detect().map(|$simd| $body),
            #[cfg(target_arch = "x86_64")]
            Isa::AvxVnni | Isa::Avx2 => simd::avx2::Avx2::<false>::detect().map(|$simd| $body),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => simd::neon::Neon::detect().map(|$simd| $body),
            Isa::Portable => simd::portable::Portable::detect().map(|$simd| $body),
            _ => None,
        };
        result.expect("the ISA was checked when the device was created")
    }};
}
pub(crate) use {try_with_isa, with_base_isa, with_isa};

impl Isa {
    /// Every instruction set, fastest first.
    pub const ALL: [Self; 7] =
        [Self::Amx, Self::Avx512Vbmi, Self::Avx512, Self::AvxVnni, Self::Avx2, Self::Neon, Self::Portable];

    /// Returns the instruction sets that this CPU supports, fastest first.
    pub fn list_available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|&isa| try_with_isa!(isa, |_simd| ()).is_some())
    }

    /// Returns the name that [`Isa::from_str`] parses.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amx => "amx",
            Self::Avx512Vbmi => "avx512-vbmi",
            Self::Avx512 => "avx512",
            Self::AvxVnni => "avx-vnni",
            Self::Avx2 => "avx2",
            Self::Neon => "neon",
            Self::Portable => "portable",
        }
    }

    /// Returns the AMX handle if `self` is [`Isa::Amx`] and AMX is usable.
    #[cfg(target_arch = "x86_64")]
    pub(super) fn detect_amx(self) -> Option<super::simd::amx::Amx> {
        if self == Self::Amx { super::simd::amx::Amx::detect() } else { None }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|isa| isa.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            format!("unknown instruction set {name:?}; expected one of {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}
