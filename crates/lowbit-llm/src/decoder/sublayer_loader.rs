//! Loads one sublayer as a decoder layer that lacks all others, so that the decoder's own forward pass can run it.

use lowbit_compute::{AllocationKind, Device};
use lowbit_formats::{Error, Result};

use super::expert_cache::ExpertCache;
use super::feed_forward::FeedForwardBlock;
use super::layer::LayerWeights;
use super::layer_loader::LayerLoader;
use super::layer_output::LayerOutput;
use super::lookup_table::LookupTable;
use super::matrix_loader::ExpertSource;
use super::pass_state::IsolatedState;
use super::rope_tables::RopeSet;
use crate::spec::{HyperConnectionSite, TensorId, TensorRole as Role};
use crate::state::CachePlan;
use crate::sublayer::SublayerId;

/// A sublayer other than the LM head, and what a decoder would provide for it.
pub struct PartialLayer<D: Device> {
    pub weights: LayerWeights<D>,
    pub kv_source: Option<KvSourceLayer<D>>,
    pub per_layer_tables: Option<PerLayerTables>,
    pub ropes: RopeSet,
    /// It has a slot for any `kv_source`, and then for any state of `weights`.
    pub state: IsolatedState<D>,
    pub expert_cache: ExpertCache<D>,
}

/// The token mixer that must run first, to fill the KV cache that the sublayer reads.
pub struct KvSourceLayer<D: Device> {
    pub layer_index: usize,
    pub weights: LayerWeights<D>,
}

/// The tables that per-layer embeddings index by token.
pub struct PerLayerTables {
    pub token_embeddings: LookupTable,
    pub per_layer_embeddings: LookupTable,
}

impl<D: Device> LayerLoader<'_, D> {
    pub fn load_partial_layer(&self, id: SublayerId) -> Result<PartialLayer<D>> {
        let mut ropes = RopeSet::default();
        let mut expert_sources = Vec::new();
        let mut load_weights = |id| self.load_sublayer_weights(id, &mut ropes, &mut expert_sources);
        let weights = load_weights(id)?;
        let mut kv_source = None;
        if let Some(layer_index) = id.find_kv_source_layer(self.spec) {
            kv_source =
                Some(KvSourceLayer { layer_index, weights: load_weights(SublayerId::TokenMixer(layer_index))? });
        }

        let mut per_layer_tables = None;
        if let SublayerId::LayerOutput(_) = id
            && let Some(per_layer_embeddings) = self.open_per_layer_table()?
        {
            let token_embeddings = LookupTable::open(&[self.find_tensor(TensorId::global(Role::Embedding))?])?;
            per_layer_tables = Some(PerLayerTables { token_embeddings, per_layer_embeddings });
        }

        Ok(PartialLayer {
            weights,
            kv_source,
            per_layer_tables,
            ropes,
            state: IsolatedState::from_plan(self.matrix_loader.device, self.plan_sublayer_state(id))?,
            expert_cache: ExpertCache::new(expert_sources, false, AllocationKind::Evictable)?,
        })
    }

    fn load_sublayer_weights(
        &self,
        id: SublayerId,
        ropes: &mut RopeSet,
        expert_sources: &mut Vec<ExpertSource>,
    ) -> Result<LayerWeights<D>> {
        let make_absent_error = || Error::Input(format!("the model's layers have no sublayer {id:?}"));
        let empty = LayerWeights {
            ngram_embedding: None,
            mixer_connection: None,
            token_mixer: None,
            feed_forward_connection: None,
            feed_forward: None,
            output: LayerOutput::IDENTITY,
        };

        let (layer_index, block) = match id {
            SublayerId::NgramEmbedding(layer_index) => {
                let block = self.load_ngram_embedding(layer_index)?.ok_or_else(make_absent_error)?;
                return Ok(LayerWeights { ngram_embedding: Some(block), ..empty });
            }
            SublayerId::TokenMixer(layer_index) => {
                let block = self.load_token_mixer(layer_index, ropes)?.ok_or_else(make_absent_error)?;
                let mixer_connection =
                    self.load_hyper_connection(Some(layer_index), HyperConnectionSite::TokenMixer)?;
                return Ok(LayerWeights { mixer_connection, token_mixer: Some(block), ..empty });
            }
            SublayerId::LayerOutput(layer_index) => {
                return Ok(LayerWeights { output: self.load_layer_output(layer_index)?, ..empty });
            }
            SublayerId::LmHead => return Err(make_absent_error()),
            SublayerId::FeedForward(layer_index) => {
                (layer_index, self.load_feed_forward(layer_index, expert_sources)?.ok_or_else(make_absent_error)?)
            }
            SublayerId::DenseMlp(layer_index) => {
                let mlp = self.load_dense_mlp(layer_index)?.ok_or_else(make_absent_error)?;
                (layer_index, FeedForwardBlock::new(self.load_feed_forward_norm(layer_index)?, None, Some(mlp)))
            }
            SublayerId::Expert(layer_index, expert_index) => {
                let expert = self.load_isolated_expert(layer_index, expert_index)?.ok_or_else(make_absent_error)?;
                (layer_index, FeedForwardBlock::new(self.load_feed_forward_norm(layer_index)?, Some(expert), None))
            }
        };
        let feed_forward_connection =
            self.load_hyper_connection(Some(layer_index), HyperConnectionSite::FeedForward)?;
        Ok(LayerWeights { feed_forward_connection, feed_forward: Some(block), ..empty })
    }

    fn plan_sublayer_state(&self, id: SublayerId) -> CachePlan {
        let device = self.matrix_loader.device;
        let kv_source_layer = id.find_kv_source_layer(self.spec);
        let is_used = |index: usize| id == SublayerId::TokenMixer(index) || Some(index) == kv_source_layer;
        let mixers = self.spec.iter_indexed_mixers().filter(|&(layer_index, _)| is_used(layer_index));
        let mut plan = CachePlan::new(device, mixers, self.spec.has_int8_kv_cache);
        if let SublayerId::NgramEmbedding(layer_index) = id
            && let Some(ngram_embedding) = &self.get_layer(layer_index).ngram_embedding
        {
            plan.insert_recurrent_group(device, 0, ngram_embedding.build_recurrent_layout());
        }
        plan
    }
}
