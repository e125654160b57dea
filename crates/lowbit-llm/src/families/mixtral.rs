//! Mixtral: Mistral with a mixture of experts in every layer.

use lowbit_formats::Result;

use super::{llama, mistral};
use crate::config::{DecoderConfig, Defaults, Family, read_moe};
use crate::spec::Alias::{Published, Stacked};
use crate::spec::MlpProjection::{Down, Gate, Up};
use crate::spec::{FeedForward, ModelSpec, TensorName, TensorRole as Role, TensorTable};

pub const FAMILY: Family = Family {
    model_type: "mixtral",
    class_name: "MixtralForCausalLM",
    defaults: Defaults { rope_theta: 1e6, norm_epsilon: 1e-5, ..mistral::FAMILY.defaults },
    extra_keys: &[],
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: llama::FAMILY.gguf_architectures,
    supports_nvfp4_export: true,
};

/// The `switch_mlp` names are MLX's.
pub const TENSORS: TensorTable = TensorTable {
    base: Some(&llama::TENSORS),
    rows: &[
        TensorName::new(Role::Router, "mlp.gate")
            .with_gguf("ffn_gate_inp")
            .with_aliases(&[Published("block_sparse_moe.gate")]),
        TensorName::new(Role::Expert(Gate), "mlp.experts.{expert}.gate_proj").with_gguf("ffn_gate_exps").with_aliases(
            &[Stacked("block_sparse_moe.switch_mlp.gate_proj"), Published("block_sparse_moe.experts.{expert}.w1")],
        ),
        TensorName::new(Role::Expert(Up), "mlp.experts.{expert}.up_proj").with_gguf("ffn_up_exps").with_aliases(&[
            Stacked("block_sparse_moe.switch_mlp.up_proj"),
            Published("block_sparse_moe.experts.{expert}.w3"),
        ]),
        TensorName::new(Role::Expert(Down), "mlp.experts.{expert}.down_proj").with_gguf("ffn_down_exps").with_aliases(
            &[Stacked("block_sparse_moe.switch_mlp.down_proj"), Published("block_sparse_moe.experts.{expert}.w2")],
        ),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let windows = config.read_uniform_windows(config.reader.get_size("sliding_window")?)?;
    let moe = read_moe(config, "intermediate_size")?;
    config.build_gqa_model(config.read_gqa_layers(&windows)?, FeedForward::Moe(moe))
}
