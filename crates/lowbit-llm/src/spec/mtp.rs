//! Multi-token prediction (MTP): a head that predicts the token after the next, for speculative decoding.
//!
//! The head is one more decoder layer between a projection and the model's LM head:
//!
//! ```text
//! input  = projection(concat(embedding_norm(embedding(next_token)), hidden_norm(hidden_state)))
//! logits = lm_head(final_norm(layer(input)))
//! ```
//!
//! `hidden_state` is the output of the model's own final norm, whose options all three norms share.

use super::{LayerSpec, ModelSpec, TensorName, TensorRole, TensorTable, TokenMixer};

/// A tensor of an MTP head outside its decoder layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MtpTensor {
    /// The norm on the next token's embedding.
    EmbeddingNorm,
    /// The norm on the hidden state.
    HiddenNorm,
    /// The projection from both to the input of the layer.
    Projection,
    /// The norm before the LM head.
    FinalNorm,
}

/// Where a family's checkpoints store the MTP head. A checkpoint may omit it. Of several heads, only the first is used.
#[derive(Clone, Copy, Debug)]
pub struct MtpSpec {
    /// The names of the [`MtpTensor`]s. The layer's tensors have the names of the family's table.
    pub tensors: &'static TensorTable,
    /// `None` if safetensors checkpoints store the head like a layer after the last one, as GGUF files always do.
    pub prefixes: Option<MtpPrefixes>,
}

/// The prefixes that replace the layer prefix in the names of the head's tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MtpPrefixes {
    /// The prefix of the projection and its two norms.
    pub input: &'static str,
    pub token_mixer: &'static str,
    pub feed_forward: &'static str,
    pub final_norm: &'static str,
}

// Tables have no equality, and the prefixes identify a layout.
impl PartialEq for MtpSpec {
    fn eq(&self, other: &Self) -> bool {
        self.prefixes == other.prefixes
    }
}

impl MtpTensor {
    /// Returns the table row of this tensor, given its name in safetensors. All GGUF architectures use the same name.
    pub(crate) const fn with_name(self, name: &'static str) -> TensorName {
        TensorName::new(TensorRole::Mtp(self), name).with_gguf(match self {
            Self::EmbeddingNorm => "nextn.enorm.weight",
            Self::HiddenNorm => "nextn.hnorm.weight",
            Self::Projection => "nextn.eh_proj",
            Self::FinalNorm => "nextn.shared_head_norm.weight",
        })
    }
}

impl ModelSpec {
    /// Declares that checkpoints of this model may have an MTP head. The model must have no per-layer embeddings or
    /// shared KV caches.
    pub(crate) fn with_mtp(self, mtp: MtpSpec) -> Self {
        Self { mtp: Some(mtp), ..self }
    }

    /// Returns the head's layer, which has the sizes of the last attention and of the last feed-forward network. It is
    /// `None` for a model without attention or with hyper-connections, whose head would have another structure.
    pub(crate) fn build_mtp_layer(&self) -> Option<LayerSpec> {
        if self.hyper_connection.is_some() {
            return None;
        }
        let mut mixers = self.layers.iter().filter_map(|layer| layer.token_mixer.as_ref());
        let mut token_mixer = mixers.rfind(|sublayer| !sublayer.body.is_recurrent())?.clone();
        // The head has no earlier layer whose selection it could share.
        if let TokenMixer::Mla(mla) = &mut token_mixer.body
            && let Some(indexer) = &mut mla.indexer
        {
            indexer.is_shared = false;
        }
        let feed_forward = self.layers.iter().rev().find_map(|layer| layer.feed_forward.clone());
        Some(LayerSpec { token_mixer: Some(token_mixer), feed_forward, ..LayerSpec::default() })
    }
}
