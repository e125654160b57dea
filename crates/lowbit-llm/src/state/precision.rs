//! The choice of the KV cache's precision.

use std::str::FromStr;

use lowbit_compute::Device;
use lowbit_formats::{Error, Result};

use crate::spec::{ModelSpec, TokenMixer};

/// The number of bits in which keys and values are cached. Precise mode uses float32, and accepts only `Auto`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvCachePrecision {
    /// 8 bits if their error, measured while the model loads, is small in every layer. Otherwise 16 bits.
    #[default]
    Auto,
    /// 8 bits, whatever the error. Only grouped-query attention on the CPU has such a cache.
    Bits8,
    /// 16 bits.
    Bits16,
}

impl FromStr for KvCachePrecision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "8bit" => Ok(Self::Bits8),
            "16bit" => Ok(Self::Bits16),
            _ => Err(Error::Input(format!("the KV cache precision must be auto, 8bit or 16bit, not {name}"))),
        }
    }
}

impl KvCachePrecision {
    /// Decides what can be decided without the weights. The result is `Auto` only if the error must be measured.
    pub fn resolve(self, spec: &ModelSpec, device: &impl Device) -> Result<Self> {
        if device.is_precise() && self != Self::Auto {
            return Err(Error::Input("precise mode has a float32 KV cache, so its precision cannot be chosen".into()));
        }

        let compute_bytes = |precision| spec.clone().with_kv_cache(precision).compute_kv_bytes_per_token(device);
        let has_8bit_cache = compute_bytes(Self::Bits8) < compute_bytes(Self::Bits16);
        match self {
            Self::Bits8 if !has_8bit_cache => {
                Err(Error::Input("an 8-bit KV cache needs a model with grouped-query attention on the CPU".into()))
            }
            Self::Auto if !has_8bit_cache || !can_measure_8bit_error(spec) => Ok(Self::Bits16),
            precision => Ok(precision),
        }
    }
}

/// Returns whether the probe supports `spec`, which it does for one residual stream, and is worth its time.
fn can_measure_8bit_error(spec: &ModelSpec) -> bool {
    spec.hyper_connection.is_none() && !spec.iter_token_mixers().any(has_learned_key_outliers)
}

/// Returns whether a bias or a norm weight acts directly on the keys. Either can give every key the same outlier
/// channels, which leave 8 bits too few for the channels that distinguish keys, so measuring is not worth its time.
fn has_learned_key_outliers(mixer: &TokenMixer) -> bool {
    matches!(mixer, TokenMixer::Gqa(gqa) if gqa.has_qkv_bias || gqa.qk_norm.is_some_and(|norm| norm.has_weight))
}
