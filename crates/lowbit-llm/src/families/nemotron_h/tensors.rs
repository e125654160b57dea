//! The tensor names of Nemotron. Every kind of block is the module `mixer` of its layer.

use crate::families::llama::{self, GGUF_QKV};
use crate::spec::Alias::{Published, Stacked};
use crate::spec::MlpProjection::{Down, Up};
use crate::spec::{MtpPrefixes, MtpSpec, MtpTensor, RecurrentTensor, TensorName, TensorRole as Role, TensorTable};

pub const TENSORS: TensorTable = TensorTable {
    base: Some(&llama::TENSORS),
    rows: &[
        TensorName::new(Role::Embedding, "model.embeddings").with_gguf("token_embd"),
        TensorName::new(Role::FinalNorm, "model.norm_f.weight").with_gguf("output_norm.weight"),
        TensorName::new(Role::MixerPreNorm, "norm.weight").with_gguf("attn_norm.weight"),
        // In GGUF, the two layers of the MTP head are one block, in which the second norm has a name of its own.
        TensorName::new(Role::FeedForwardPreNorm, "norm.weight")
            .with_gguf("attn_norm.weight")
            .with_gguf_aliases(&[Published("post_attention_norm.weight")]),
        RecurrentTensor::Input.with_mamba2_name("mixer.in_proj"),
        RecurrentTensor::Convolution.with_mamba2_name("mixer.conv1d.weight"),
        RecurrentTensor::ConvolutionBias.with_mamba2_name("mixer.conv1d.bias"),
        RecurrentTensor::LogDecayRates.with_mamba2_name("mixer.A_log"),
        RecurrentTensor::TimeStepBias.with_mamba2_name("mixer.dt_bias"),
        RecurrentTensor::SkipWeights.with_mamba2_name("mixer.D"),
        RecurrentTensor::Norm.with_mamba2_name("mixer.norm.weight"),
        RecurrentTensor::Output.with_mamba2_name("mixer.out_proj"),
        TensorName::new(Role::Query, "mixer.q_proj").with_gguf("attn_q").with_gguf_aliases(GGUF_QKV),
        TensorName::new(Role::Key, "mixer.k_proj").with_gguf("attn_k").with_gguf_aliases(GGUF_QKV),
        TensorName::new(Role::Value, "mixer.v_proj").with_gguf("attn_v").with_gguf_aliases(GGUF_QKV),
        TensorName::new(Role::AttentionOutput, "mixer.o_proj").with_gguf("attn_output"),
        TensorName::new(Role::Mlp(Up), "mixer.up_proj").with_gguf("ffn_up"),
        TensorName::new(Role::Mlp(Down), "mixer.down_proj").with_gguf("ffn_down"),
        TensorName::new(Role::Router, "mixer.gate").with_gguf("ffn_gate_inp"),
        TensorName::new(Role::RouterBias, "mixer.gate.e_score_correction_bias").with_gguf("exp_probs_b.bias"),
        TensorName::new(Role::LatentDown, "mixer.fc1_latent_proj").with_gguf("ffn_latent_down"),
        TensorName::new(Role::LatentUp, "mixer.fc2_latent_proj").with_gguf("ffn_latent_up"),
        TensorName::new(Role::SharedExpert(Up), "mixer.shared_experts.up_proj").with_gguf("ffn_up_shexp"),
        TensorName::new(Role::SharedExpert(Down), "mixer.shared_experts.down_proj").with_gguf("ffn_down_shexp"),
        TensorName::new(Role::Expert(Up), "mixer.experts.{expert}.up_proj")
            .with_gguf("ffn_up_exps")
            .with_aliases(&[Stacked("mixer.experts.up_proj")]),
        TensorName::new(Role::Expert(Down), "mixer.experts.{expert}.down_proj")
            .with_gguf("ffn_down_exps")
            .with_aliases(&[Stacked("mixer.experts.down_proj")]),
    ],
};

/// The multi-token prediction head, which is an attention layer followed by a layer of experts.
pub const MTP: MtpSpec = MtpSpec {
    tensors: &TensorTable {
        base: None,
        rows: &[
            MtpTensor::EmbeddingNorm.with_name("enorm.weight"),
            MtpTensor::HiddenNorm.with_name("hnorm.weight"),
            MtpTensor::Projection.with_name("eh_proj"),
            MtpTensor::FinalNorm.with_name("final_layernorm.weight"),
        ],
    },
    prefixes: Some(MtpPrefixes {
        input: "mtp.layers.0.",
        token_mixer: "mtp.layers.0.",
        feed_forward: "mtp.layers.1.",
        final_norm: "mtp.layers.1.",
    }),
};
