//! Qwen3.5-MoE and its successors: Qwen3.5 with routed experts and a gated shared expert in every layer.

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;
use serde_json::json;

use super::{qwen3_5, qwen3_moe};
use crate::config::{DecoderConfig, Defaults, Family, GgufArchitecture, GgufExport, Wrapper, read_moe};
use crate::gguf::MetadataTranslator;
use crate::spec::MlpProjection::{Down, Gate, Up};
use crate::spec::{FeedForward, ModelSpec, MoeSpec, TensorName, TensorRole as Role, TensorTable};

pub const FAMILY: Family = Family {
    model_type: "qwen3_5_moe_text",
    class_name: "Qwen3_5MoeForCausalLM",
    defaults: Defaults { kv_head_count: Some(2), ..qwen3_5::FAMILY.defaults },
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "qwen35moe",
        rope_style: RopeStyle::Neox,
        translate_metadata: |translator| {
            translator.translate_tiled_gated_delta()?;
            translate_experts(translator, "qwen3_5_moe_text")
        },
        export: Some(GgufExport::new(&[])),
    }],
    ..qwen3_5::FAMILY
};

pub const WRAPPER: Wrapper = Wrapper {
    model_type: "qwen3_5_moe",
    class_names: &["Qwen3_5MoeForConditionalGeneration"],
    text_families: &[&FAMILY],
    ..qwen3_5::WRAPPER
};

pub const TENSORS: TensorTable = TensorTable {
    base: Some(&qwen3_5::TENSORS),
    rows: &[
        qwen3_moe::ROUTER,
        qwen3_moe::EXPERT_GATE,
        qwen3_moe::EXPERT_UP,
        qwen3_moe::EXPERT_DOWN,
        TensorName::new(Role::SharedExpert(Gate), "mlp.shared_expert.gate_proj").with_gguf("ffn_gate_shexp"),
        TensorName::new(Role::SharedExpert(Up), "mlp.shared_expert.up_proj").with_gguf("ffn_up_shexp"),
        TensorName::new(Role::SharedExpert(Down), "mlp.shared_expert.down_proj").with_gguf("ffn_down_shexp"),
        TensorName::new(Role::SharedExpertGate, "mlp.shared_expert_gate").with_gguf("ffn_gate_inp_shexp"),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    // transformers ignores these keys for this family, whereas vLLM applies them.
    config.reader.require_default("norm_topk_prob", true)?;
    config.reader.require_default("mlp_only_layers", json!([]))?;
    config.reader.require_default("decoder_sparse_step", 1)?;
    qwen3_5::build_spec(config, vec![FeedForward::Moe(read_experts(config)?); config.layer_count])
}

/// Reads an MoE with normalized softmax routing and a gated shared expert.
pub fn read_experts(config: &DecoderConfig) -> Result<MoeSpec> {
    let shared_expert = config.read_mlp_with_size("shared_expert_intermediate_size")?;
    let moe = read_moe(config, "moe_intermediate_size")?;
    Ok(MoeSpec { shared_expert: Some(shared_expert), has_shared_expert_gate: true, ..moe })
}

/// Translates the metadata of the MoE that [`read_experts`] reads.
pub fn translate_experts(translator: &mut MetadataTranslator, model_type: &str) -> Result<()> {
    translator.copy_key::<usize>("expert_feed_forward_length", "moe_intermediate_size")?;
    translator.copy_key::<usize>("expert_shared_feed_forward_length", "shared_expert_intermediate_size")?;
    translator.translate_moe(model_type, "num_experts")
}
