//! Granite MoE: Granite with a mixture of experts in every layer.

use lowbit_compute::RopeStyle;
use lowbit_formats::Result;

use super::{granite, granitemoehybrid, llama};
use crate::config::{DecoderConfig, Family, GgufArchitecture, read_moe};
use crate::gguf::MetadataTranslator;
use crate::spec::Alias::{Published, Stacked, StackedGateUp};
use crate::spec::MlpProjection::{Down, Gate, Up};
use crate::spec::{FeedForward, ModelSpec, TensorName, TensorRole as Role, TensorTable};

pub const FAMILY: Family = Family {
    model_type: "granitemoe",
    class_name: "GraniteMoeForCausalLM",
    defaults: llama::DEFAULTS,
    extra_keys: granite::FAMILY.extra_keys,
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GgufArchitecture {
        name: "granitemoe",
        rope_style: RopeStyle::Interleaved,
        translate_metadata,
        export: Some(granite::GGUF_EXPORT),
    }],
    // Published checkpoints stack the experts of a layer in one tensor, which has no standard NVFP4 layout.
    supports_nvfp4_export: false,
};

/// The `switch_mlp` names are MLX's.
pub const TENSORS: TensorTable = TensorTable {
    base: Some(&llama::TENSORS),
    rows: &[
        TensorName::new(Role::Router, "mlp.gate")
            .with_gguf("ffn_gate_inp")
            .with_aliases(&[Published("block_sparse_moe.router.layer")]),
        TensorName::new(Role::Expert(Gate), "mlp.experts.{expert}.gate_proj").with_gguf("ffn_gate_exps").with_aliases(
            &[Stacked("block_sparse_moe.switch_mlp.gate_proj"), StackedGateUp("block_sparse_moe.input_linear")],
        ),
        TensorName::new(Role::Expert(Up), "mlp.experts.{expert}.up_proj").with_gguf("ffn_up_exps").with_aliases(&[
            Stacked("block_sparse_moe.switch_mlp.up_proj"),
            StackedGateUp("block_sparse_moe.input_linear"),
        ]),
        TensorName::new(Role::Expert(Down), "mlp.experts.{expert}.down_proj").with_gguf("ffn_down_exps").with_aliases(
            &[Stacked("block_sparse_moe.switch_mlp.down_proj"), Stacked("block_sparse_moe.output_linear")],
        ),
    ],
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    granite::build_spec(config, FeedForward::Moe(read_moe(config, "intermediate_size")?))
}

fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    if translator.has_key(granitemoehybrid::MARKER_KEY) {
        return granitemoehybrid::translate_metadata(translator);
    }
    granite::translate_rope_model(translator)?;
    translator.translate_moe("granitemoe", "num_local_experts")
}
