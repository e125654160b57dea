//! Granite 4: Granite with Mamba-2 in most layers, a shared MLP beside any experts, and usually no RoPE.

use lowbit_formats::{ConfigReader, Result};

use super::{granite, granitemoe, llama};
use crate::config::{
    DecoderConfig, FULL_ATTENTION, Family, GgufArchitecture, LINEAR_ATTENTION, Mamba2Keys, ScanKeys, SizeKey, read_moe,
};
use crate::gguf::MetadataTranslator;
use crate::spec::MlpProjection::{Down, Gate, Up};
use crate::spec::TensorRole::{Mlp, SharedExpert};
use crate::spec::{
    Alias, FeedForward, Fusion, MlpSpec, ModelSpec, MoeSpec, RecurrentSpec, RecurrentTensor, TensorName, TensorTable,
    TokenMixer,
};

/// A model without Mamba-2 layers has the GGUF architecture `granite` or `granitemoe`, but still has this key.
pub const MARKER_KEY: &str = "ssm.conv_kernel";
const LAYER_TYPES: [&str; 2] = [LINEAR_ATTENTION, FULL_ATTENTION];
const DEFAULT_EXPANSION: usize = 2;
const DEFAULT_SHARED_SIZE: usize = 1024;

const GGUF_ARCHITECTURE: GgufArchitecture = GgufArchitecture {
    name: "granitehybrid",
    translate_metadata,
    export: Some(granite::GGUF_EXPORT.with_limit(|spec| spec.is_attention_only().then_some("attention alone"))),
    ..granite::GGUF_ARCHITECTURE
};

pub const FAMILY: Family = Family {
    model_type: "granitemoehybrid",
    class_name: "GraniteMoeHybridForCausalLM",
    defaults: llama::DEFAULTS,
    extra_keys: granite::FAMILY.extra_keys,
    build_spec,
    tensors: &TENSORS,
    gguf_architectures: &[GGUF_ARCHITECTURE, granite::GGUF_ARCHITECTURE],
    supports_nvfp4_export: granitemoe::FAMILY.supports_nvfp4_export,
};

const GATE_UP: &[Alias] = &[Alias::Fused("shared_mlp.input_linear", Fusion::GateUp)];
const DOWN: &[Alias] = &[Alias::Published("shared_mlp.output_linear")];
const TENSORS: TensorTable = TensorTable {
    base: Some(&granitemoe::TENSORS),
    rows: &[
        RecurrentTensor::Input.with_mamba2_name("mamba.in_proj"),
        RecurrentTensor::Convolution.with_mamba2_name("mamba.conv1d.weight"),
        RecurrentTensor::ConvolutionBias.with_mamba2_name("mamba.conv1d.bias"),
        RecurrentTensor::LogDecayRates.with_mamba2_name("mamba.A_log"),
        RecurrentTensor::TimeStepBias.with_mamba2_name("mamba.dt_bias"),
        RecurrentTensor::SkipWeights.with_mamba2_name("mamba.D"),
        RecurrentTensor::Norm.with_mamba2_name("mamba.norm.weight"),
        RecurrentTensor::Output.with_mamba2_name("mamba.out_proj"),
        TensorName::new(Mlp(Gate), "mlp.gate_proj").with_gguf("ffn_gate").with_aliases(GATE_UP),
        TensorName::new(Mlp(Up), "mlp.up_proj").with_gguf("ffn_up").with_aliases(GATE_UP),
        TensorName::new(Mlp(Down), "mlp.down_proj").with_gguf("ffn_down").with_aliases(DOWN),
        TensorName::new(SharedExpert(Gate), "shared_mlp.gate_proj").with_gguf("ffn_gate_shexp").with_aliases(GATE_UP),
        TensorName::new(SharedExpert(Up), "shared_mlp.up_proj").with_gguf("ffn_up_shexp").with_aliases(GATE_UP),
        TensorName::new(SharedExpert(Down), "shared_mlp.output_linear").with_gguf("ffn_down_shexp"),
    ],
};

const MAMBA_KEYS: Mamba2Keys = Mamba2Keys {
    sizes: ScanKeys {
        key_head_count: SizeKey("mamba_n_groups", 1),
        key_head_dim: SizeKey("mamba_d_state", 256),
        value_head_count: SizeKey("mamba_n_heads", 128),
        value_head_dim: SizeKey("mamba_d_head", 0),
        convolution_width: SizeKey("mamba_d_conv", 4),
    },
    convolution_bias: "mamba_conv_bias",
    projection_bias: "mamba_proj_bias",
    time_step_limit: "time_step_limit",
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let layer_types = config.read_layer_types(config.select_key("layers_block_type", "layer_types"), &LAYER_TYPES)?;
    let has_rope = config.reader.get::<String>("position_embedding_type")?.is_some_and(|name| name == "rope");

    let mut values = config.reader.values.clone();
    values.remove("layer_types");
    if values.get("mamba_d_head").is_none_or(|head_dim| head_dim == "auto") {
        let inner_size = config.reader.get_size("mamba_expand")?.unwrap_or(DEFAULT_EXPANSION) * config.hidden_size;
        let head_count = config.read_recurrent_size(MAMBA_KEYS.sizes.value_head_count)?;
        values.insert("mamba_d_head".into(), (inner_size / head_count).into());
    }
    let config = DecoderConfig { reader: ConfigReader { values: &values, ..config.reader }, ..*config };

    let intermediate_size = config.reader.get_size("shared_intermediate_size")?.unwrap_or(DEFAULT_SHARED_SIZE);
    let mlp = MlpSpec { intermediate_size, ..config.read_mlp()? };
    let feed_forward = match config.reader.get::<usize>("num_local_experts")? {
        Some(0) => FeedForward::Dense(mlp),
        _ => FeedForward::Moe(MoeSpec { shared_expert: Some(mlp), ..read_moe(&config, "intermediate_size")? }),
    };
    let mamba = RecurrentSpec::Mamba2(config.read_mamba2(MAMBA_KEYS, config.read_activation()?)?);

    let mut spec = granite::build_spec(&config, feed_forward)?;
    spec.iter_gqa_layers_mut().filter(|_| !has_rope).for_each(|gqa| gqa.rope = None);
    for (layer_index, sublayer) in spec.layers.iter_mut().flat_map(|layer| &mut layer.token_mixer).enumerate() {
        if layer_types.as_ref().is_none_or(|layer_types| layer_types[layer_index] == LINEAR_ATTENTION) {
            sublayer.body = TokenMixer::Recurrent(mamba);
        }
    }
    Ok(spec)
}

pub fn translate_metadata(translator: &mut MetadataTranslator) -> Result<()> {
    translator.set_config_value("model_type", FAMILY.model_type);
    granite::translate_multipliers(translator)?;
    translator.translate_mamba2(&MAMBA_KEYS)?;
    let is_attention = translator.read_layer_presence("attention.head_count_kv")?;
    translator.set_layer_types("layer_types", LAYER_TYPES, &is_attention);
    let has_rope = translator.read_key("rope.scaling.finetuned")?.unwrap_or(true);
    translator.set_config_value("position_embedding_type", if has_rope { "rope" } else { "nope" });

    translator.copy_key::<usize>("expert_shared_feed_forward_length", "shared_intermediate_size")?;
    translator.copy_optional_key("expert_count", "num_local_experts", 0)?;
    translator.copy_optional_key("expert_used_count", "num_experts_per_tok", 0)
}
