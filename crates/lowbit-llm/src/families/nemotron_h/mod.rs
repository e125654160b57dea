//! Nemotron 3 and Nemotron-H: each layer is one of Mamba-2, attention without RoPE, an ungated MLP and ungated experts.

mod gguf;
mod tensors;

use lowbit_compute::{Activation, MlpActivation};
use lowbit_formats::Result;

use super::llama;
use crate::config::{
    DecoderConfig, Defaults, FULL_ATTENTION, Family, LINEAR_ATTENTION, MLP_LAYER, Mamba2Keys, ScanKeys,
    SigmoidRoutingDefaults, SizeKey, read_sigmoid_moe,
};
use crate::spec::{
    FeedForward, GqaSpec, LatentExpertsSpec, LayerSpec, MlpSpec, ModelSpec, MoeSpec, RecurrentSpec, TokenMixer,
};

pub const FAMILY: Family = Family {
    model_type: "nemotron_h",
    class_name: "NemotronHForCausalLM",
    defaults: Defaults {
        kv_head_count: Some(8),
        head_dim: Some(128),
        max_position_embeddings: 4096,
        norm_epsilon: 1e-5,
        activation_key: "mlp_hidden_act",
        activation: Activation::SquaredRelu,
        ..llama::DEFAULTS
    },
    extra_keys: &[],
    build_spec,
    tensors: &tensors::TENSORS,
    gguf_architectures: &[gguf::DENSE_ARCHITECTURE, gguf::MOE_ARCHITECTURE],
    supports_nvfp4_export: true,
};

const MAMBA_KEYS: Mamba2Keys = Mamba2Keys {
    sizes: ScanKeys {
        key_head_count: SizeKey("n_groups", 8),
        key_head_dim: SizeKey("ssm_state_size", 128),
        value_head_count: SizeKey("mamba_num_heads", 128),
        value_head_dim: SizeKey("mamba_head_dim", 64),
        convolution_width: SizeKey("conv_kernel", 4),
    },
    convolution_bias: "use_conv_bias",
    projection_bias: "use_bias",
    time_step_limit: "time_step_limit",
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let config = config.with_norm_epsilon("layer_norm_epsilon")?;
    config.reader.require_default("sliding_window", ())?;
    let mamba = read_mamba(&config)?;
    let gqa = GqaSpec { rope: None, ..config.read_gqa_layers_with_bias(&[None])?.remove(0) };

    let wrap_mixer = |mixer| LayerSpec { token_mixer: Some(config.build_sublayer(mixer)), ..LayerSpec::default() };
    let wrap_network =
        |network| LayerSpec { feed_forward: Some(config.build_sublayer(network)), ..LayerSpec::default() };
    let layers = config.read_block_types()?.into_iter().map(|layer_type| {
        Ok(match layer_type {
            LINEAR_ATTENTION => wrap_mixer(TokenMixer::Recurrent(mamba)),
            FULL_ATTENTION => wrap_mixer(TokenMixer::Gqa(gqa.clone())),
            MLP_LAYER => wrap_network(FeedForward::Dense(read_mlp(&config, "intermediate_size")?)),
            _ => wrap_network(FeedForward::Moe(read_experts(&config)?)),
        })
    });
    let spec = config.build_model(layers.collect::<Result<_>>()?)?;

    // A head for multi-token prediction is used only if it has the usual blocks.
    let mtp_pattern = config.reader.get::<String>("mtp_hybrid_override_pattern")?;
    let has_usual_mtp = spec.find_moe().is_some() && mtp_pattern.is_none_or(|pattern| pattern == "*E");
    Ok(if has_usual_mtp { spec.with_mtp(tensors::MTP) } else { spec })
}

/// Older configs have other names for four keys.
fn read_mamba(config: &DecoderConfig) -> Result<RecurrentSpec> {
    config.reader.require_default("mamba_hidden_act", "silu")?;
    let mut keys = MAMBA_KEYS;
    for (alias, key) in [
        ("mamba_n_groups", &mut keys.sizes.key_head_count.0),
        ("mamba_d_conv", &mut keys.sizes.convolution_width.0),
        ("mamba_conv_bias", &mut keys.convolution_bias),
        ("mamba_dt_limit", &mut keys.time_step_limit),
    ] {
        *key = config.select_key(alias, key);
    }
    config.read_mamba2(keys, Activation::Silu).map(RecurrentSpec::Mamba2)
}

fn read_mlp(config: &DecoderConfig, size_key: &str) -> Result<MlpSpec> {
    let mlp = MlpSpec::new(config.require_size(size_key)?, MlpActivation::Ungated(config.read_activation()?));
    Ok(MlpSpec { has_bias: config.reader.get_flag("mlp_bias")?, ..mlp })
}

fn read_experts(config: &DecoderConfig) -> Result<MoeSpec> {
    let shared_expert = read_mlp(config, "moe_shared_expert_intermediate_size")?;
    let latent_size = config.reader.get_size("moe_latent_size")?;
    Ok(MoeSpec {
        activation: shared_expert.activation,
        latent: latent_size.map(|size| LatentExpertsSpec { size, has_bias: shared_expert.has_bias }),
        shared_expert: Some(shared_expert),
        ..read_sigmoid_moe(config, SigmoidRoutingDefaults::UNGROUPED)?
    })
}
