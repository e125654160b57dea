//! The tensor names of Gemma 4.

use crate::families::qwen3;
use crate::families::qwen3_moe::GGUF_GATE_UP;
use crate::spec::Alias::{self, Stacked, StackedGateUp};
use crate::spec::MlpProjection::{Down, Gate, Up};
use crate::spec::{PerLayerTensor as PerLayer, TensorName, TensorRole as Role, TensorTable};

const STACKED_GATE_UP: &[Alias] = &[StackedGateUp("experts.gate_up_proj")];

const fn build_name(role: Role, name: &'static str, gguf_name: &'static str) -> TensorName {
    TensorName::new(role, name).with_gguf(gguf_name)
}

pub const TENSORS: TensorTable = TensorTable {
    base: Some(&qwen3::TENSORS),
    rows: &[
        build_name(Role::MixerPostNorm, "post_attention_layernorm.weight", "post_attention_norm.weight"),
        build_name(Role::FeedForwardPreNorm, "pre_feedforward_layernorm.weight", "ffn_norm.weight"),
        build_name(Role::FeedForwardPostNorm, "post_feedforward_layernorm.weight", "post_ffw_norm.weight"),
        build_name(Role::LayerOutputScale, "layer_scalar", "layer_output_scale.weight"),
        build_name(Role::PerLayer(PerLayer::Table), "model.embed_tokens_per_layer", "per_layer_token_embd"),
        build_name(
            Role::PerLayer(PerLayer::InputProjection),
            "model.per_layer_model_projection",
            "per_layer_model_proj",
        ),
        build_name(
            Role::PerLayer(PerLayer::InputNorm),
            "model.per_layer_projection_norm.weight",
            "per_layer_proj_norm.weight",
        ),
        build_name(Role::PerLayer(PerLayer::Gate), "per_layer_input_gate", "inp_gate"),
        build_name(Role::PerLayer(PerLayer::Output), "per_layer_projection", "proj"),
        build_name(Role::PerLayer(PerLayer::OutputNorm), "post_per_layer_input_norm.weight", "post_norm.weight"),
        // In a layer with experts, the dense MLP is the shared expert.
        build_name(Role::SharedExpert(Gate), "mlp.gate_proj", "ffn_gate"),
        build_name(Role::SharedExpert(Up), "mlp.up_proj", "ffn_up"),
        build_name(Role::SharedExpert(Down), "mlp.down_proj", "ffn_down"),
        build_name(Role::SharedExpertPostNorm, "post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"),
        build_name(Role::ExpertsPreNorm, "pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"),
        build_name(Role::ExpertsPostNorm, "post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"),
        build_name(Role::Router, "router.proj", "ffn_gate_inp"),
        build_name(Role::RouterNorm, "router.scale", "ffn_gate_inp.scale"),
        build_name(Role::ExpertScales, "router.per_expert_scale", "ffn_down_exps.scale"),
        build_name(Role::Expert(Gate), "experts.{expert}.gate_proj", "ffn_gate_exps")
            .with_aliases(STACKED_GATE_UP)
            .with_gguf_aliases(GGUF_GATE_UP),
        build_name(Role::Expert(Up), "experts.{expert}.up_proj", "ffn_up_exps")
            .with_aliases(STACKED_GATE_UP)
            .with_gguf_aliases(GGUF_GATE_UP),
        build_name(Role::Expert(Down), "experts.{expert}.down_proj", "ffn_down_exps")
            .with_aliases(&[Stacked("experts.down_proj")]),
    ],
};
