//! The tensor names of Qwen4.

use crate::families::qwen3_5_moe;
use crate::spec::Alias::{self, Fused};
use crate::spec::HyperConnectionSite::{self, FeedForward, LmHead, TokenMixer};
use crate::spec::HyperConnectionTensor::{self, Down, Injection, Norm, Up};
use crate::spec::{Fusion, NgramTensor as Ngram, TensorName, TensorRole as Role, TensorTable};

const INDEXER_QUERY_KEY: &[Alias] = &[Fused("self_attn.indexer.index_qk_proj", Fusion::IndexerQueryKey)];
const GGUF_MIXER_DOWN: &[Alias] = &[Fused("hc_attn_down_inject", Fusion::HyperConnectionDownInjection)];
const GGUF_FEED_FORWARD_DOWN: &[Alias] = &[Fused("hc_ffn_down_inject", Fusion::HyperConnectionDownInjection)];

const fn build_connection_name(
    site: HyperConnectionSite,
    tensor: HyperConnectionTensor,
    name: &'static str,
    gguf_name: &'static str,
) -> TensorName {
    TensorName::new(Role::HyperConnection(site, tensor), name).with_gguf(gguf_name)
}

pub const TENSORS: TensorTable = TensorTable {
    base: Some(&qwen3_5_moe::TENSORS),
    rows: &[
        TensorName::new(Role::IndexerQuery, "self_attn.indexer.q_proj")
            .with_aliases(INDEXER_QUERY_KEY)
            .with_gguf("indexer.q_proj"),
        TensorName::new(Role::IndexerKey, "self_attn.indexer.k_proj")
            .with_aliases(INDEXER_QUERY_KEY)
            .with_gguf("indexer.k_proj"),
        TensorName::new(Role::IndexerQueryNorm, "self_attn.indexer.q_layernorm.weight")
            .with_gguf("indexer.q_norm.weight"),
        TensorName::new(Role::IndexerKeyNorm, "self_attn.indexer.k_layernorm.weight")
            .with_gguf("indexer.k_norm.weight"),
        build_connection_name(TokenMixer, Norm, "attn_hyper_connection.hc_norm.weight", "hc_attn_norm.weight"),
        build_connection_name(TokenMixer, Down, "attn_hyper_connection.input_mix_weight_down", "hc_attn_down")
            .with_gguf_aliases(GGUF_MIXER_DOWN),
        build_connection_name(TokenMixer, Up, "attn_hyper_connection.input_mix_weight_up", "hc_attn_up"),
        build_connection_name(TokenMixer, Injection, "attn_hyper_connection.block_inject_weight", "hc_attn_inject")
            .with_gguf_aliases(GGUF_MIXER_DOWN),
        build_connection_name(FeedForward, Norm, "mlp_hyper_connection.hc_norm.weight", "hc_ffn_norm.weight"),
        build_connection_name(FeedForward, Down, "mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down")
            .with_gguf_aliases(GGUF_FEED_FORWARD_DOWN),
        build_connection_name(FeedForward, Up, "mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up"),
        build_connection_name(FeedForward, Injection, "mlp_hyper_connection.block_inject_weight", "hc_ffn_inject")
            .with_gguf_aliases(GGUF_FEED_FORWARD_DOWN),
        build_connection_name(LmHead, Norm, "model.hyper_connection_mixer.hc_norm.weight", "output_hc_norm.weight"),
        build_connection_name(LmHead, Down, "model.hyper_connection_mixer.input_mix_weight_down", "output_hc_down"),
        build_connection_name(LmHead, Up, "model.hyper_connection_mixer.input_mix_weight_up", "output_hc_up"),
        TensorName::new(Role::Ngram(Ngram::Table), "ple.ple_embedding.ngram_embedding.shard_{expert}")
            .with_gguf("per_layer_token_embd"),
        TensorName::new(Role::Ngram(Ngram::Key), "ple.key_proj").with_gguf("ple_key"),
        TensorName::new(Role::Ngram(Ngram::Value), "ple.value_proj").with_gguf("ple_value"),
        TensorName::new(Role::Ngram(Ngram::KeyNorm), "ple.norm_key.weight").with_gguf("ple_norm_key.weight"),
        TensorName::new(Role::Ngram(Ngram::QueryNorm), "ple.norm_query.weight").with_gguf("ple_norm_query.weight"),
        TensorName::new(Role::Ngram(Ngram::ConvNorm), "ple.norm_conv.weight").with_gguf("ple_norm_conv.weight"),
        TensorName::new(Role::Ngram(Ngram::Conv), "ple.conv1d.weight").with_gguf("ple_conv1d.weight"),
        TensorName::new(Role::Ngram(Ngram::Multipliers), "ple.ple_embedding.layer_multipliers"),
        TensorName::new(Role::Ngram(Ngram::HeadSizes), "ple.ple_embedding.ngram_heads_vocab_sizes"),
        TensorName::new(Role::Ngram(Ngram::HeadOffsets), "ple.ple_embedding.ngram_heads_offsets"),
    ],
};
