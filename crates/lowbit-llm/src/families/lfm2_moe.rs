//! LFM2-MoE: LFM2 with sigmoid-routed experts after its first layers.

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;

use super::{lfm2, qwen3_moe};
use crate::config::{DecoderConfig, Family, GgufArchitecture, GgufExport, SigmoidRoutingDefaults, read_sigmoid_moe};
use crate::gguf::MetadataTranslator;
use crate::spec::Alias::{Stacked, StackedGateUp};
use crate::spec::MlpProjection::{Down, Gate, Up};
use crate::spec::{FeedForward, ModelSpec, TensorName, TensorRole as Role, TensorTable};

const DEFAULT_DENSE_LAYER_COUNT: usize = 2;
/// Added to the sum that the selected experts' scores are divided by.
const NORMALIZATION_EPSILON: f32 = 1e-6;

pub const FAMILY: Family = Family {
    model_type: "lfm2_moe",
    class_name: "Lfm2MoeForCausalLM",
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "lfm2moe",
        rope_style: RopeStyle::Neox,
        translate_metadata,
        export: Some(GgufExport::new(&[])),
    }],
    ..lfm2::FAMILY
};

const TENSORS: TensorTable = TensorTable {
    base: Some(&lfm2::TENSORS),
    rows: &[
        TensorName::new(Role::Router, "feed_forward.gate").with_gguf("ffn_gate_inp"),
        TensorName::new(Role::RouterBias, "feed_forward.expert_bias").with_gguf("exp_probs_b.bias"),
        TensorName::new(Role::Expert(Gate), "feed_forward.experts.{expert}.w1")
            .with_gguf("ffn_gate_exps")
            .with_gguf_aliases(qwen3_moe::GGUF_GATE_UP)
            .with_aliases(&[StackedGateUp("feed_forward.experts.gate_up_proj")]),
        TensorName::new(Role::Expert(Up), "feed_forward.experts.{expert}.w3")
            .with_gguf("ffn_up_exps")
            .with_gguf_aliases(qwen3_moe::GGUF_GATE_UP)
            .with_aliases(&[StackedGateUp("feed_forward.experts.gate_up_proj")]),
        TensorName::new(Role::Expert(Down), "feed_forward.experts.{expert}.w2")
            .with_gguf("ffn_down_exps")
            .with_aliases(&[Stacked("feed_forward.experts.down_proj")]),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let reader = &config.reader;
    reader.require_default("n_group", 1)?;
    let mut moe = read_sigmoid_moe(config, SigmoidRoutingDefaults::UNGROUPED)?;
    moe.routing.normalization_epsilon = NORMALIZATION_EPSILON;
    moe.has_selection_bias = reader.get("use_expert_bias")?.unwrap_or(true);

    let mlp = config.read_mlp()?;
    let dense_layer_count = reader.get("num_dense_layers")?.unwrap_or(DEFAULT_DENSE_LAYER_COUNT);
    lfm2::build_model(config, |layer_index| match layer_index < dense_layer_count {
        true => FeedForward::Dense(mlp),
        false => FeedForward::Moe(moe.clone()),
    })
}

fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    lfm2::translate_metadata(translator)?;
    translator.translate_sigmoid_moe()?;
    translator.copy_optional_key("leading_dense_block_count", "num_dense_layers", 0)?;
    translator.copy_optional_key("expert_weights_norm", "norm_topk_prob", true)?;
    translator.set_config_value("use_expert_bias", translator.has_layer_tensor("exp_probs_b.bias"));
    Ok(())
}
