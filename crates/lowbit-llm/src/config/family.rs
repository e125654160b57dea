//! The definition of a model family. Each file in `families` provides one.

use lowbit_formats::{ConfigReader, Result};

use super::decoder_config::{DecoderConfig, Defaults};
use super::dual_chunk::read_dual_chunk_context_limit;
use super::gguf_architecture::GgufArchitecture;
use super::rope_keys::reject_unimplemented_rope;
use crate::spec::{ModelSpec, TensorTable};

/// Keys that change the arithmetic unless they are null. Related architectures and remote-code models use them.
const NULL_ONLY_KEYS: [&str; 7] = [
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "clip_qkv",
    "attention_chunk_size",
    "llama_4_scaling",
    "no_rope_layers",
    "attention_multiplier",
];
/// Keys that change the arithmetic unless they are false.
const FALSE_ONLY_KEYS: [&str; 2] = ["rope_interleaved", "use_bidirectional_attention"];
/// Keys that change the arithmetic unless they are 1.
const UNIT_ONLY_KEYS: [&str; 5] =
    ["partial_rotary_factor", "logit_scale", "embedding_multiplier", "residual_multiplier", "logits_scaling"];

/// The config defaults, spec builder and tensor names of a model family.
pub struct Family {
    /// The `model_type` in `config.json`.
    pub model_type: &'static str,
    /// The transformers class that `architectures` must name.
    pub class_name: &'static str,
    /// The values that transformers uses for absent keys.
    pub defaults: Defaults,
    /// The keys that this family implements, among those that are otherwise rejected.
    pub extra_keys: &'static [&'static str],
    /// Maps a config to the model's architecture.
    pub build_spec: fn(&DecoderConfig) -> Result<ModelSpec>,
    pub tensors: &'static TensorTable,
    /// The GGUF architectures that store this family. Export uses the first one whose limits the model is within.
    pub gguf_architectures: &'static [GgufArchitecture],
    /// Whether the family can be exported for ModelOpt and compressed-tensors.
    pub supports_nvfp4_export: bool,
}

impl Family {
    /// Reads the architecture of a model of this family from its config.
    pub fn read_spec(&self, reader: ConfigReader) -> Result<ModelSpec> {
        self.reject_unsupported_keys(&reader)?;
        let mut spec = (self.build_spec)(&DecoderConfig::read(reader, self.defaults)?)?;
        if let Some(max_length) = read_dual_chunk_context_limit(reader)? {
            spec.max_context_length = spec.max_context_length.min(max_length);
        }
        Ok(spec)
    }

    fn reject_unsupported_keys(&self, reader: &ConfigReader) -> Result<()> {
        let class_names = reader.get::<Vec<String>>("architectures")?.unwrap_or_default();
        if class_names.iter().any(|class_name| class_name != self.class_name) {
            return Err(reader.make_unsupported_error("architectures"));
        }
        reject_unimplemented_rope(reader, self.extra_keys)?;
        reader.require_default("is_causal", true)?;

        let is_unimplemented = |key: &&str| !self.extra_keys.contains(key);
        FALSE_ONLY_KEYS.into_iter().filter(is_unimplemented).try_for_each(|key| reader.require_default(key, false))?;
        NULL_ONLY_KEYS.into_iter().filter(is_unimplemented).try_for_each(|key| reader.require_default(key, ()))?;
        UNIT_ONLY_KEYS.into_iter().filter(is_unimplemented).try_for_each(|key| reader.require_default(key, 1.0))
    }
}
