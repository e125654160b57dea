//! Reads the config keys of multi-head latent attention (MLA).

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;

use super::decoder_config::{DecoderConfig, FULL_ATTENTION};
use crate::spec::{MlaSpec, NormSpec};

/// In transformers, the norms inside MLA and its indexer use this epsilon and ignore `rms_norm_eps`.
const LATENT_NORM_EPSILON: f32 = 1e-6;

/// Reads MLA without an indexer.
pub fn read_mla(config: &DecoderConfig) -> Result<MlaSpec> {
    let qk_nope_head_dim = config.require_size("qk_nope_head_dim")?;
    let qk_rope_head_dim = config.require_size("qk_rope_head_dim")?;
    let rope = config.read_rope(FULL_ATTENTION, "qk_rope_head_dim", qk_rope_head_dim)?;
    let softmax_scale = rope.mla_softmax_scale / ((qk_nope_head_dim + qk_rope_head_dim) as f64).sqrt();
    let is_interleaved = config.reader.get("rope_interleave")?.unwrap_or(true);

    Ok(MlaSpec {
        head_count: config.head_count,
        q_lora_rank: config.reader.get_size("q_lora_rank")?,
        kv_lora_rank: config.require_size("kv_lora_rank")?,
        qk_nope_head_dim,
        qk_rope_head_dim,
        v_head_dim: config.require_size("v_head_dim")?,
        rope,
        rope_style: if is_interleaved { RopeStyle::Interleaved } else { RopeStyle::Neox },
        softmax_scale: softmax_scale as f32,
        has_bias: config.reader.get_flag("attention_bias")?,
        latent_norm: NormSpec { epsilon: LATENT_NORM_EPSILON, ..config.norm },
        indexer: None,
    })
}
