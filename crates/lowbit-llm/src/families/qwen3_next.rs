//! Qwen3-Next: the layers of Qwen3.5-MoE, with the gated delta rule's projections fused and grouped by key head.

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;

use super::{qwen3_5, qwen3_5_moe, qwen3_moe};
use crate::config::{DecoderConfig, Family, GgufArchitecture, GgufExport};
use crate::spec::Alias::{self, Fused};
use crate::spec::{Fusion, ModelSpec, RecurrentTensor as Delta, TensorName, TensorRole as Role, TensorTable};

pub const FAMILY: Family = Family {
    model_type: "qwen3_next",
    class_name: "Qwen3NextForCausalLM",
    extra_keys: &["partial_rotary_factor"],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "qwen3next",
        rope_style: RopeStyle::Neox,
        translate_metadata: |translator| {
            translator.translate_gated_delta()?;
            qwen3_5_moe::translate_experts(translator, "qwen3_next")
        },
        export: Some(GgufExport::new(&[])),
    }],
    ..qwen3_5_moe::FAMILY
};

const fn build_qkvz_name(tensor: Delta, name: &'static str, gguf_name: &'static str) -> TensorName {
    const QKVZ: &[Alias] = &[Fused("linear_attn.in_proj_qkvz", Fusion::DeltaInputGateByKeyHead)];
    // Only the earliest GGUF files keep this matrix fused.
    const GGUF_QKVZ: &[Alias] = &[Fused("ssm_in", Fusion::DeltaInputGateByKeyHead)];
    TensorName::new(Role::Recurrent(tensor), name).with_aliases(QKVZ).with_gguf(gguf_name).with_gguf_aliases(GGUF_QKVZ)
}

const fn build_ba_name(tensor: Delta, name: &'static str) -> TensorName {
    const BA: &[Alias] = &[Fused("linear_attn.in_proj_ba", Fusion::DeltaBetaTimeStepByKeyHead)];
    const GGUF_BA: &[Alias] = &[Fused("ssm_ba", Fusion::DeltaBetaTimeStepByKeyHead)];
    TensorName::new(Role::Recurrent(tensor), name).with_aliases(BA).with_gguf_aliases(GGUF_BA)
}

const TENSORS: TensorTable = TensorTable {
    base: Some(&qwen3_5_moe::TENSORS),
    rows: &[
        build_qkvz_name(Delta::Input, "linear_attn.in_proj_qkv", "attn_qkv"),
        build_qkvz_name(Delta::Gate, "linear_attn.in_proj_z", "attn_gate"),
        build_ba_name(Delta::Beta, "linear_attn.in_proj_b"),
        build_ba_name(Delta::TimeStep, "linear_attn.in_proj_a"),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let mut moe = qwen3_5_moe::read_experts(config)?;
    moe.routing.normalizes_weights = config.reader.get("norm_topk_prob")?.unwrap_or(true);
    qwen3_5::build_spec(config, qwen3_moe::read_feed_forwards(config, &moe)?)
}
