//! How a family is stored in GGUF files, and how much of that llama.cpp implements.

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;

use crate::gguf::MetadataTranslator;
use crate::spec::ModelSpec;

/// A value of `general.architecture` in GGUF files.
pub struct GgufArchitecture {
    pub name: &'static str,
    /// The RoPE layout of the stored query and key projections.
    pub rope_style: RopeStyle,
    /// Translates the metadata keys that are specific to this architecture.
    pub translate_metadata: fn(&mut MetadataTranslator) -> Result<()>,
    /// What an export may rely on, or `None` if upstream llama.cpp does not run this architecture.
    pub export: Option<GgufExport>,
}

/// What llama.cpp implements for an architecture.
#[derive(Clone, Copy)]
pub struct GgufExport {
    pub features: &'static [GgufFeature],
    /// Describes a setting of the model that llama.cpp cannot run, for limits that only this architecture has.
    pub find_unsupported_setting: fn(&ModelSpec) -> Option<&'static str>,
}

/// Something that llama.cpp implements only for some architectures, and otherwise ignores or rejects.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum GgufFeature {
    /// Biases, other than those of the query, key and value projections.
    Biases,
    /// Sliding-window attention in the layers that `attention.sliding_window_pattern` selects.
    SlidingWindows,
    /// The tensor of RoPE frequency divisors.
    RopeDivisors,
    /// YaRN's `beta_fast` and `beta_slow`.
    YarnBetas,
    /// YaRN's `mscale_all_dim`.
    YarnLogMultiplier,
    /// Mamba-2 layers whose inner size is not twice the hidden size.
    AnyMambaExpansion,
    /// `logit_scale` divides the logits instead of multiplying them.
    LogitDivisor,
    /// The QK-norms have weights although the model's have none, and those of the queries hold their scale.
    QueryScaleInNorm,
}

impl GgufExport {
    pub const fn new(features: &'static [GgufFeature]) -> Self {
        Self { features, find_unsupported_setting: |_| None }
    }

    pub const fn with_limit(self, find_unsupported_setting: fn(&ModelSpec) -> Option<&'static str>) -> Self {
        Self { find_unsupported_setting, ..self }
    }

    pub fn has_feature(self, feature: GgufFeature) -> bool {
        self.features.contains(&feature)
    }
}
