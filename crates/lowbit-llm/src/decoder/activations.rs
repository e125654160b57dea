//! The activation buffers that sublayers read and write.

use lowbit_compute::Device;

use super::feed_forward::FeedForwardBuffers;
use super::hyper_connection::StreamBuffers;
use super::ngram_embedding::NgramBuffers;
use super::per_layer_embedding::PerLayerBuffers;
use crate::spec::ModelSpec;

/// Buffers that are reused across forward passes.
pub struct Activations<D: Device> {
    /// The residual stream: `[tokens, hidden_size]`.
    pub residual: D::Buffer,
    /// A copy of `residual`, while the last layers run for multi-token prediction.
    pub saved_residual: D::Buffer,
    /// `None` unless the model has hyper-connections.
    pub streams: Option<StreamBuffers<D::Buffer>>,
    pub ngram: NgramBuffers<D::Buffer>,
    /// `None` unless the model has per-layer embeddings.
    pub per_layer: Option<PerLayerBuffers<D::Buffer>>,
    /// The result of the token mixer's input projection, such as the queries, keys and values of attention.
    pub mixer_input: D::Buffer,
    /// MLA's query heads.
    pub mla_queries: D::Buffer,
    /// The intermediate results of a recurrent mixer.
    pub recurrent_scratch: D::Buffer,
    /// The positions that the latest indexer selected.
    pub selection: D::Selection,
    /// The input of the token mixer's output projection.
    pub mixer_output: D::Buffer,
    pub feed_forward: FeedForwardBuffers<D::Buffer>,
    /// The input of a post-norm: `[tokens, hidden_size]`.
    pub post_norm_input: D::Buffer,
    /// `[logit_rows, vocab_size]`.
    pub logits: D::Buffer,
    /// `[tokens, rotary_dim]` for each distinct RoPE.
    pub rope_tables: Vec<D::Buffer>,
}

impl<D: Device> Activations<D> {
    /// Creates empty buffers, including those of any hyper-connections in `spec`.
    pub fn for_model(spec: &ModelSpec) -> Self {
        Self { streams: spec.hyper_connection.map(|_| StreamBuffers::default()), ..Self::default() }
    }

    /// Returns the buffer that passes from one sublayer to the next: the streams of hyper-connections, or `residual`.
    pub fn get_streams(&self) -> &D::Buffer {
        self.streams.as_ref().map_or(&self.residual, |buffers| &buffers.streams)
    }

    /// Like [`Self::get_streams`], for writing.
    pub fn get_streams_mut(&mut self) -> &mut D::Buffer {
        self.streams.as_mut().map_or(&mut self.residual, |buffers| &mut buffers.streams)
    }

    /// Removes all rows except `rows` from the buffers that outlive the current token mixer.
    pub fn retain_rows(&mut self, device: &D, rows: &[usize]) {
        device.retain_rows(rows, &mut self.residual);
        if let Some(StreamBuffers { streams, sublayer_input, down_output, .. }) = &mut self.streams {
            for buffer in [streams, sublayer_input, down_output] {
                device.retain_rows(rows, buffer);
            }
        }
        if let Some(PerLayerBuffers { embeddings, table_rows, .. }) = &mut self.per_layer {
            device.retain_rows(rows, embeddings);
            device.retain_rows(rows, table_rows);
        }
    }
}

impl<D: Device> Default for Activations<D> {
    fn default() -> Self {
        Self {
            residual: Default::default(),
            saved_residual: Default::default(),
            streams: None,
            ngram: Default::default(),
            per_layer: None,
            mixer_input: Default::default(),
            mla_queries: Default::default(),
            recurrent_scratch: Default::default(),
            selection: Default::default(),
            mixer_output: Default::default(),
            feed_forward: Default::default(),
            post_norm_input: Default::default(),
            logits: Default::default(),
            rope_tables: Vec::new(),
        }
    }
}
