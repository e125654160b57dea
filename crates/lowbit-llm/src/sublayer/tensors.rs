//! Assigns tensors to sublayers, and groups a sublayer's matrices by their input.

use super::SublayerId;
use crate::spec::{
    HyperConnectionSite, MlpProjection, ModelSpec, NgramTensor, PerLayerTensor, RecurrentTensor, TensorId,
    TensorRole as Role,
};
use crate::weights::{Tensor, TensorKind};

/// The activation that a matrix takes as input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActivationSource {
    /// The rows of an n-gram table.
    NgramEmbeddings,
    /// The residual stream, after any hyper-connection, pre-norm and projection to the latent space of experts.
    Residual,
    /// MLA's compressed query.
    CompressedQuery,
    /// MLA's latent.
    CompressedKv,
    /// The input of the sublayer's last projection, such as the down projection of an MLP.
    OutputProjection,
}

/// Matrices that take the same input.
#[derive(Clone, Debug)]
pub struct SharedInputGroup {
    /// The shared input.
    pub source: ActivationSource,
    /// The [`Tensor::name`] of each quantizable matrix in the group.
    pub matrix_names: Vec<String>,
}

impl SublayerId {
    /// Returns the smallest sublayer that owns `tensor`. No sublayer owns a table that is only indexed by tokens, or a
    /// tensor that the per-layer embeddings of all layers share.
    pub fn find_owner(tensor: &Tensor) -> Option<Self> {
        let TensorId { role, layer_index, expert_index, .. } = tensor.id;
        Some(match role {
            Role::Embedding if tensor.kind != TensorKind::LmHead => return None,
            Role::Embedding | Role::FinalNorm | Role::LmHead => Self::LmHead,
            Role::Ngram(NgramTensor::Table) | Role::Mtp(_) => return None,
            Role::Ngram(_) => Self::NgramEmbedding(layer_index?),
            Role::PerLayer(_) | Role::LayerOutputScale => Self::LayerOutput(layer_index?),
            Role::MixerPreNorm
            | Role::MixerPostNorm
            | Role::Query
            | Role::Key
            | Role::Value
            | Role::QueryNorm
            | Role::KeyNorm
            | Role::AttentionGate
            | Role::AttentionSinks
            | Role::IndexerQueryNorm
            | Role::AttentionSubNorm
            | Role::AttentionOutput
            | Role::QueryDown
            | Role::CompressedQueryNorm
            | Role::QueryUp
            | Role::KvDown
            | Role::CompressedKvNorm
            | Role::KvUp
            | Role::TransposedKeyUp
            | Role::ValueUp
            | Role::IndexerQuery
            | Role::IndexerKey
            | Role::IndexerHeadWeights
            | Role::IndexerKeyNorm
            | Role::IndexerKeyNormBias
            | Role::Recurrent(_) => Self::TokenMixer(layer_index?),
            Role::FeedForwardPreNorm
            | Role::FeedForwardPostNorm
            | Role::Router
            | Role::RouterBias
            | Role::RouterNorm
            | Role::ExpertScales
            | Role::ExpertsPreNorm
            | Role::ExpertsPostNorm
            | Role::LatentDown
            | Role::LatentUp => Self::FeedForward(layer_index?),
            Role::HyperConnection(HyperConnectionSite::TokenMixer, _) => Self::TokenMixer(layer_index?),
            Role::HyperConnection(HyperConnectionSite::FeedForward, _) => Self::FeedForward(layer_index?),
            Role::HyperConnection(HyperConnectionSite::LmHead, _) => Self::LmHead,
            Role::Mlp(_)
            | Role::MlpSubNorm
            | Role::SharedExpert(_)
            | Role::SharedExpertGate
            | Role::SharedExpertPostNorm => Self::DenseMlp(layer_index?),
            Role::Expert(_) => Self::Expert(layer_index?, expert_index?),
        })
    }

    /// Returns whether this sublayer or one of its components owns `tensor`.
    pub fn owns_tensor(self, tensor: &Tensor) -> bool {
        match (self, Self::find_owner(tensor)) {
            (Self::FeedForward(index), Some(Self::DenseMlp(owner_index) | Self::Expert(owner_index, _))) => {
                index == owner_index
            }
            (_, owner) => owner == Some(self),
        }
    }

    /// Returns the elements of `tensors` that the sublayer may read: its own, and those that it shares.
    pub fn select_tensors(self, spec: &ModelSpec, tensors: &[Tensor]) -> Vec<Tensor> {
        let kv_source = self.find_kv_source_layer(spec).map(Self::TokenMixer);
        let is_shared = |tensor: &Tensor| match self {
            Self::NgramEmbedding(layer_index) => {
                tensor.id.role == Role::Ngram(NgramTensor::Table) && tensor.id.layer_index == Some(layer_index)
            }
            Self::TokenMixer(_) => kv_source.is_some_and(|source| source.owns_tensor(tensor)),
            Self::DenseMlp(layer_index) | Self::Expert(layer_index, _) => {
                Self::find_owner(tensor) == Some(Self::FeedForward(layer_index))
            }
            Self::LayerOutput(_) => {
                let is_input = matches!(tensor.id.role, Role::Embedding | Role::PerLayer(_));
                spec.per_layer_embedding.is_some() && is_input && tensor.id.layer_index.is_none()
            }
            Self::FeedForward(_) | Self::LmHead => false,
        };
        tensors.iter().filter(|tensor| self.owns_tensor(tensor) || is_shared(tensor)).cloned().collect()
    }

    /// Groups the quantizable matrices of `tensors` that this component owns by their input, in execution order.
    pub fn group_by_input(self, tensors: &[Tensor]) -> Vec<SharedInputGroup> {
        use ActivationSource::{CompressedKv, CompressedQuery, NgramEmbeddings, OutputProjection, Residual};
        let groups = [NgramEmbeddings, Residual, CompressedQuery, CompressedKv, OutputProjection].map(|source| {
            let matrices = tensors.iter().filter(|tensor| tensor.kind.is_quantizable() && self.owns_tensor(tensor));
            let matrices = matrices.filter(|tensor| get_activation_source(tensor.id.role) == source);
            SharedInputGroup { source, matrix_names: matrices.map(|tensor| tensor.name.clone()).collect() }
        });
        groups.into_iter().filter(|group| !group.matrix_names.is_empty()).collect()
    }
}

fn get_activation_source(role: Role) -> ActivationSource {
    match role {
        Role::Ngram(_) => ActivationSource::NgramEmbeddings,
        Role::QueryUp => ActivationSource::CompressedQuery,
        Role::KvUp | Role::ValueUp => ActivationSource::CompressedKv,
        Role::AttentionOutput
        | Role::Recurrent(RecurrentTensor::Output)
        | Role::PerLayer(PerLayerTensor::Output)
        | Role::Mlp(MlpProjection::Down)
        | Role::SharedExpert(MlpProjection::Down)
        | Role::Expert(MlpProjection::Down) => ActivationSource::OutputProjection,
        _ => ActivationSource::Residual,
    }
}
