//! Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers.

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;

use super::{qwen2, qwen3};
use crate::config::{DecoderConfig, Defaults, Family, GgufArchitecture, GgufExport, read_moe};
use crate::gguf::MetadataTranslator;
use crate::spec::Alias::{self, Stacked, StackedGateUp};
use crate::spec::MlpProjection::{Down, Gate, Up};
use crate::spec::{FeedForward, ModelSpec, MoeSpec, TensorName, TensorRole as Role, TensorTable, TokenMixer};

pub const FAMILY: Family = Family {
    model_type: "qwen3_moe",
    class_name: "Qwen3MoeForCausalLM",
    defaults: Defaults { kv_head_count: Some(4), ..qwen2::FAMILY.defaults },
    extra_keys: &[],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "qwen3moe",
        rope_style: RopeStyle::Neox,
        translate_metadata,
        export: Some(GgufExport::new(&[])),
    }],
    supports_nvfp4_export: true,
};

/// The layout that llama.cpp's converter writes with `--fuse-gate-up-exps`.
pub const GGUF_GATE_UP: &[Alias] = &[StackedGateUp("ffn_gate_up_exps")];

pub const ROUTER: TensorName = TensorName::new(Role::Router, "mlp.gate").with_gguf("ffn_gate_inp");
// The `switch_mlp` names are MLX's.
pub const EXPERT_GATE: TensorName = TensorName::new(Role::Expert(Gate), "mlp.experts.{expert}.gate_proj")
    .with_aliases(&[StackedGateUp("mlp.experts.gate_up_proj"), Stacked("mlp.switch_mlp.gate_proj")])
    .with_gguf("ffn_gate_exps")
    .with_gguf_aliases(GGUF_GATE_UP);
pub const EXPERT_UP: TensorName = TensorName::new(Role::Expert(Up), "mlp.experts.{expert}.up_proj")
    .with_aliases(&[StackedGateUp("mlp.experts.gate_up_proj"), Stacked("mlp.switch_mlp.up_proj")])
    .with_gguf("ffn_up_exps")
    .with_gguf_aliases(GGUF_GATE_UP);
pub const EXPERT_DOWN: TensorName = TensorName::new(Role::Expert(Down), "mlp.experts.{expert}.down_proj")
    .with_aliases(&[Stacked("mlp.experts.down_proj"), Stacked("mlp.switch_mlp.down_proj")])
    .with_gguf("ffn_down_exps");

pub const TENSORS: TensorTable =
    TensorTable { base: Some(&qwen3::TENSORS), rows: &[ROUTER, EXPERT_GATE, EXPERT_UP, EXPERT_DOWN] };

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let windows = config.read_uniform_windows(qwen2::read_enabled_window(config)?)?;
    let attention_layers = qwen3::read_attention_layers(config, &windows)?;

    let mut moe = read_moe(config, "moe_intermediate_size")?;
    moe.routing.normalizes_weights = config.reader.get_flag("norm_topk_prob")?;
    let layers = attention_layers.into_iter().zip(read_feed_forwards(config, &moe)?);
    config.build_model(layers.map(|(gqa, body)| config.build_layer(TokenMixer::Gqa(gqa), body)).collect())
}

/// Reads the feed-forward network of each layer: `moe`, or a dense MLP.
pub fn read_feed_forwards(config: &DecoderConfig, moe: &MoeSpec) -> Result<Vec<FeedForward>> {
    let mlp = config.read_mlp()?;
    let sparse_step = config.reader.get_size("decoder_sparse_step")?.unwrap_or(1);
    let dense_layers = config.reader.get::<Vec<usize>>("mlp_only_layers")?.unwrap_or_default();
    let select_feed_forward = |layer_index: usize| {
        let is_moe = (layer_index + 1).is_multiple_of(sparse_step) && !dense_layers.contains(&layer_index);
        if is_moe { FeedForward::Moe(moe.clone()) } else { FeedForward::Dense(mlp) }
    };
    Ok((0..config.layer_count).map(select_feed_forward).collect())
}

fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    translator.copy_key::<usize>("expert_feed_forward_length", "moe_intermediate_size")?;
    translator.set_config_value("norm_topk_prob", true);
    translator.translate_moe("qwen3_moe", "num_experts")
}
