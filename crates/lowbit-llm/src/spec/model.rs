//! The sizes and options of a whole model.

use lowbit_compute::Device;

use super::{
    FeedForward, HyperConnectionSpec, LayerSpec, MoeSpec, MtpSpec, NormSpec, PerLayerEmbeddingSpec, TokenMixer,
};
use crate::state::{CachePlan, KvCachePrecision};

/// The architecture of a decoder-only language model.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelSpec {
    /// The family, as `model_type` names it in `config.json`.
    pub model_type: String,
    /// The number of token IDs.
    pub vocab_size: usize,
    /// The maximum number of tokens in a sequence.
    pub max_context_length: usize,
    /// The size of the input and the output of a sublayer.
    pub hidden_size: usize,
    /// The decoder layers, in execution order. At least one has a token mixer.
    pub layers: Vec<LayerSpec>,
    /// The hyper-connections around every sublayer. `None` is a single residual stream.
    pub hyper_connection: Option<HyperConnectionSpec>,
    /// The embeddings that every layer adds to the residual stream, if there are any.
    pub per_layer_embedding: Option<PerLayerEmbeddingSpec>,
    /// Whether the residual stream is multiplied by a learned scale after each layer.
    pub(crate) has_layer_output_scales: bool,
    /// The scale on token embeddings.
    pub(crate) embedding_multiplier: f32,
    /// The norm on the scaled token embeddings, if there is one. It never has a weight.
    pub(crate) embedding_norm: Option<NormSpec>,
    /// The norm before the LM head, unless a hyper-connection replaces it.
    pub(crate) final_norm: NormSpec,
    /// The scale on logits.
    pub(crate) logit_scale: f32,
    /// The bound `cap` that each scaled logit is limited to by `cap * tanh(logit / cap)`, if there is one.
    pub(crate) logit_soft_cap: Option<f32>,
    /// Whether the checkpoint may omit the LM head, which then equals the token embeddings.
    pub(crate) has_tied_embeddings: bool,
    /// The number of multi-token prediction layers that the checkpoint stores after `layers`.
    pub(crate) mtp_layer_count: usize,
    /// The tensor names of the multi-token prediction head, if lowbit implements the family's.
    pub(crate) mtp: Option<MtpSpec>,
    /// Whether keys and values are cached in 8 bits. It is false until a [`Decoder`](crate::Decoder) decides.
    pub(crate) has_int8_kv_cache: bool,
}

impl ModelSpec {
    /// Returns the number of decoder layers.
    pub fn count_layers(&self) -> usize {
        self.layers.len()
    }

    /// Returns whether no token mixer is recurrent.
    pub(crate) fn is_attention_only(&self) -> bool {
        !self.iter_token_mixers().any(TokenMixer::is_recurrent)
    }

    /// Returns the total size of all residual streams.
    pub fn compute_residual_size(&self) -> usize {
        self.hidden_size * self.hyper_connection.map_or(1, |connection| connection.stream_count)
    }

    /// Returns the norm before the LM head, if there is one.
    pub(crate) fn get_final_norm(&self) -> Option<NormSpec> {
        self.hyper_connection.is_none().then_some(self.final_norm)
    }

    /// Returns the elements per token of each buffer of hyper-connections, per-layer and n-gram embeddings.
    pub(crate) fn list_residual_buffer_sizes(&self) -> Vec<usize> {
        let mut sizes = Vec::new();
        if let Some(HyperConnectionSpec { stream_count, rank, .. }) = self.hyper_connection {
            // The streams and two temporaries of their shape.
            sizes.extend([self.compute_residual_size(); 3]);
            sizes.extend([self.hidden_size, rank + stream_count, rank]);
        }
        if let Some(PerLayerEmbeddingSpec { size, .. }) = self.per_layer_embedding {
            // The table's rows are on the host and on the device.
            sizes.extend([self.count_layers() * size; 2]);
            sizes.extend([self.hidden_size, size, size, size]);
        }
        for ngram_embedding in self.layers.iter().flat_map(|layer| &layer.ngram_embedding) {
            sizes.extend([ngram_embedding.compute_embedding_size(); 2]);
            sizes.extend([self.compute_residual_size(), self.hidden_size]);
        }
        sizes
    }

    /// Returns the number of attention and dense MLP weights in the layers that read another layer's KV cache. In
    /// prefill, only the tokens that need logits are multiplied by them.
    pub fn count_kv_shared_weights(&self) -> usize {
        let count_weights = |layer: &LayerSpec| match layer.get_token_mixer() {
            Some(TokenMixer::Gqa(gqa)) if gqa.kv_source_layer.is_some() => {
                let mlp = layer.get_feed_forward().and_then(FeedForward::get_dense_mlp);
                let mlp_size = mlp.map_or(0, |mlp| mlp.get_projections().len() * mlp.intermediate_size);
                self.hidden_size * (gqa.compute_input_size() + gqa.head_count * gqa.head_dim + mlp_size)
            }
            _ => 0,
        };
        self.layers.iter().map(count_weights).sum()
    }

    /// Returns the first mixture of experts in `layers`, or `None` for a dense model.
    pub fn find_moe(&self) -> Option<&MoeSpec> {
        self.iter_feed_forwards().find_map(FeedForward::get_moe)
    }

    /// Returns this architecture with a KV cache of `precision`. `Auto` gives 16 bits, since nothing has been measured.
    pub fn with_kv_cache(self, precision: KvCachePrecision) -> Self {
        Self { has_int8_kv_cache: precision == KvCachePrecision::Bits8, ..self }
    }

    /// Returns the KV cache bytes of a token that is inside every sliding window.
    pub fn compute_kv_bytes_per_token(&self, device: &impl Device) -> usize {
        self.compute_attended_kv_bytes(device, 1)
    }

    /// Returns the KV cache bytes inside each layer's attention window, for a sequence of `token_count` tokens.
    pub fn compute_attended_kv_bytes(&self, device: &impl Device, token_count: usize) -> usize {
        let groups = self.plan_kv_cache(device).groups;
        let group_bytes = groups.iter().map(|group| {
            token_count.min(group.sliding_window.unwrap_or(usize::MAX)) * device.get_kv_bytes_per_token(group.layout)
        });
        group_bytes.sum()
    }

    /// Returns the size of a sequence's state in all recurrent layers, which is the same for any length.
    pub fn compute_recurrent_state_bytes(&self, device: &impl Device) -> usize {
        self.plan_kv_cache(device).recurrent_state_bytes
    }

    /// Returns the maximum sequence length for a [`SublayerRunner`](crate::SublayerRunner). In a longer sequence,
    /// sparse attention would depend on the indexer of another layer.
    pub fn get_max_sublayer_tokens(&self) -> usize {
        let top_k_counts = self
            .iter_token_mixers()
            .filter(|mixer| matches!(mixer, TokenMixer::Mla(_)))
            .filter_map(TokenMixer::get_index_top_k);
        top_k_counts.fold(self.max_context_length, usize::min)
    }

    /// Partitions the layers into cache groups.
    pub(crate) fn plan_kv_cache(&self, device: &impl Device) -> CachePlan {
        let mut plan = CachePlan::new(device, self.iter_indexed_mixers(), self.has_int8_kv_cache);
        // The slot of a layer's n-gram embeddings precedes that of its token mixer. Inserting the last one first keeps
        // the earlier positions valid.
        for (layer_index, layer) in self.layers.iter().enumerate().rev() {
            if let Some(ngram_embedding) = &layer.ngram_embedding {
                let position = self.iter_indexed_mixers().take_while(|&(index, _)| index < layer_index).count();
                plan.insert_recurrent_group(device, position, ngram_embedding.build_recurrent_layout());
            }
        }
        plan
    }

    /// Iterates over the token mixers in execution order, each with its layer's index.
    pub(crate) fn iter_indexed_mixers(&self) -> impl Iterator<Item = (usize, &TokenMixer)> {
        self.layers.iter().enumerate().filter_map(|(index, layer)| Some((index, layer.get_token_mixer()?)))
    }

    /// Iterates over the token mixers of the layers that have one.
    pub fn iter_token_mixers(&self) -> impl DoubleEndedIterator<Item = &TokenMixer> + Clone {
        self.layers.iter().filter_map(LayerSpec::get_token_mixer)
    }

    /// Iterates over the feed-forward networks of the layers that have one.
    pub fn iter_feed_forwards(&self) -> impl Iterator<Item = &FeedForward> + Clone {
        self.layers.iter().filter_map(LayerSpec::get_feed_forward)
    }
}
