//! A model that is loaded on a device.

use std::sync::{Arc, Mutex};

use lowbit_compute::Device;

use super::activations::Activations;
use super::budget::MemoryBudget;
use super::embedding::TokenEmbedding;
use super::expert_cache::{ExpertCache, ExpertCacheStats};
use super::layer::LayerWeights;
use super::lm_head::LmHead;
use super::mtp::MtpHead;
use super::pass_state::PassMetadata;
use super::rope_tables::RopeSet;
use crate::spec::ModelSpec;
use crate::state::{CachePlan, Sequence};
use crate::weights::WeightSummary;

/// A loaded model. Steps from different threads are serialized.
pub struct Decoder<D: Device> {
    pub(super) device: Arc<D>,
    pub(super) spec: ModelSpec,
    pub(super) summary: WeightSummary,
    pub(super) embedding: TokenEmbedding<D>,
    pub(super) layers: Vec<LayerWeights<D>>,
    pub(super) lm_head: LmHead<D>,
    pub(super) ropes: RopeSet,
    pub(super) expert_cache: ExpertCache<D>,
    pub(super) budget: MemoryBudget,
    pub(super) activations: Mutex<Activations<D>>,
    pub(super) pass_metadata: Mutex<PassMetadata<D>>,
    pub(crate) cache_plan: CachePlan,
    /// An empty sequence that is bound to this model, which new sequences clone.
    pub(crate) empty_sequence: Sequence<D>,
    pub(crate) mtp_head: Option<MtpHead<D>>,
}

impl<D: Device> Decoder<D> {
    /// Returns the model's architecture.
    pub fn spec(&self) -> &ModelSpec {
        &self.spec
    }

    /// Returns the formats and sizes of the loaded weights, without any multi-token prediction head.
    pub fn summary(&self) -> &WeightSummary {
        &self.summary
    }

    /// Returns the device that the model runs on.
    pub fn device(&self) -> &D {
        &self.device
    }

    /// Returns the statistics of the cache of routed experts.
    pub fn get_expert_cache_stats(&self) -> ExpertCacheStats {
        self.expert_cache.get_stats()
    }

    /// Returns the default memory budget for the KV caches of all sequences.
    pub(crate) fn compute_default_kv_budget(&self) -> usize {
        self.budget.compute_default_kv_budget(self.device())
    }
}
