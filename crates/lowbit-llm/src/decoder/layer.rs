//! Loads and runs whole decoder layers.

use lowbit_compute::Device;
use lowbit_formats::Result;

use super::activations::Activations;
use super::expert_cache::ExpertCache;
use super::feed_forward::FeedForwardBlock;
use super::hyper_connection::HyperConnection;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::layer_output::LayerOutput;
use super::matrix_loader::ExpertSource;
use super::ngram_embedding::NgramEmbedding;
use super::pass_state::PassState;
use super::rope_tables::RopeSet;
use super::token_mixer::TokenMixerBlock;
use crate::spec::HyperConnectionSite;
use crate::state::StateSlot;

pub struct LayerWeights<D: Device> {
    pub ngram_embedding: Option<NgramEmbedding<D>>,
    pub mixer_connection: Option<HyperConnection<D>>,
    pub token_mixer: Option<TokenMixerBlock<D>>,
    pub feed_forward_connection: Option<HyperConnection<D>>,
    pub feed_forward: Option<FeedForwardBlock<D>>,
    pub output: LayerOutput<D>,
}

/// The rows of a batch whose final hidden states are needed.
pub struct OutputRows {
    /// The index of each row in the batch, in ascending order.
    pub indices: Vec<usize>,
    /// The number of rows of each sequence. They are its last rows.
    pub counts: Vec<usize>,
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads a layer, adds its RoPE to `ropes`, and appends any routed experts to `expert_sources`.
    pub fn load_layer(
        &self,
        layer_index: usize,
        ropes: &mut RopeSet,
        expert_sources: &mut Vec<ExpertSource>,
    ) -> Result<LayerWeights<D>> {
        Ok(LayerWeights {
            ngram_embedding: self.load_ngram_embedding(layer_index)?,
            mixer_connection: self.load_hyper_connection(Some(layer_index), HyperConnectionSite::TokenMixer)?,
            token_mixer: self.load_token_mixer(layer_index, ropes)?,
            feed_forward_connection: self.load_hyper_connection(Some(layer_index), HyperConnectionSite::FeedForward)?,
            feed_forward: self.load_feed_forward(layer_index, expert_sources)?,
            output: self.load_layer_output(layer_index)?,
        })
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Runs `layers` on the residual stream, which afterwards has only `output_rows`, or all rows if that is `None`.
    ///
    /// `slots` has an element for each layer's n-gram embeddings and token mixer, in execution order.
    pub fn run_layers(
        &mut self,
        layers: &[LayerWeights<D>],
        slots: &[StateSlot],
        state: &mut PassState<D>,
        output_rows: Option<&OutputRows>,
        expert_cache: &ExpertCache<D>,
        activations: &mut Activations<D>,
    ) -> Result<()> {
        let last_writer_index =
            layers.iter().rposition(|layer| layer.token_mixer.as_ref().is_some_and(TokenMixerBlock::writes_state));
        let mut slots = slots.iter();
        for (layer_index, layer) in layers.iter().enumerate() {
            if let Some(block) = &layer.ngram_embedding {
                let slot = *slots.next().expect("n-gram embeddings have a slot");
                self.apply_ngram_embedding(block, state.get_mixer_state(slot), activations);
            }
            if let Some(block) = &layer.token_mixer {
                let slot = *slots.next().expect("each token mixer has a slot");
                self.read_streams(layer.mixer_connection.as_ref(), activations);
                self.project_mixer_inputs(block, activations);

                // After the last update of any state, only the output rows affect the result. There are usually few of
                // them, so they all use the decode kernels.
                if let Some(output_rows) = output_rows.filter(|_| Some(layer_index) == last_writer_index) {
                    state.set_output_rows(self.device, output_rows);
                    activations.retain_rows(self.device, &output_rows.indices);
                    self.prefill_row_count = 0;
                }
                self.apply_token_mixer(block, state.get_mixer_state(slot), activations);
                self.write_streams(layer.mixer_connection.as_ref(), activations);
            }
            if let Some(block) = &layer.feed_forward {
                self.read_streams(layer.feed_forward_connection.as_ref(), activations);
                self.apply_feed_forward(block, expert_cache, activations)?;
                self.write_streams(layer.feed_forward_connection.as_ref(), activations);
            }
            self.apply_layer_output(&layer.output, activations);
        }
        Ok(())
    }
}
