//! Loads and runs hashed n-gram embeddings.

use std::collections::BTreeMap;

use lowbit_compute::{Activation, Columns, Device, Product, ProductSum, RmsNorm, SumAxis, UnaryFunction};
use lowbit_formats::Result;

use super::activations::Activations;
use super::convolution::ConvolutionWeights;
use super::hyper_connection::StreamBuffers;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::lookup_table::LookupTable;
use super::pass_state::MixerState;
use crate::spec::{NgramHash, NgramTensor, TensorId, TensorRole as Role};

/// The lower bound on the magnitude of a score, before its square root.
const MIN_SCORE_MAGNITUDE: f32 = 1e-6;

pub struct NgramEmbedding<D: Device> {
    layer_index: usize,
    hidden_size: usize,
    stream_count: usize,
    hash: NgramHash,
    table: LookupTable,
    key: D::Matrix,
    value: D::Matrix,
    key_norm: RmsNorm<D>,
    query_norm: RmsNorm<D>,
    conv_norm: RmsNorm<D>,
    convolution: ConvolutionWeights<D>,
}

/// The activations of n-gram embeddings.
#[derive(Default)]
pub struct NgramBuffers<B> {
    /// The concatenated table rows of each token, by layer index: `[tokens, embedding_size]`.
    pub embeddings: BTreeMap<usize, B>,
    /// The normalized keys, and then the output of the convolution: `[tokens, stream_count * hidden_size]`.
    keys: B,
    /// `[tokens, hidden_size]`.
    values: B,
    /// `[tokens, stream_count]`.
    scores: B,
}

/// The tokens that one sequence adds to a batch.
pub struct TokenSpan<'a> {
    pub previous_ids: &'a [u32],
    pub token_ids: &'a [u32],
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads a layer's n-gram embeddings, if it has them.
    pub fn load_ngram_embedding(&self, layer_index: usize) -> Result<Option<NgramEmbedding<D>>> {
        let Some(spec) = &self.get_layer(layer_index).ngram_embedding else { return Ok(None) };
        let make_id = |tensor| TensorId::in_layer(layer_index, Role::Ngram(tensor));
        let residual_size = self.spec.compute_residual_size();
        let load_norm = |tensor| self.load_norm(make_id(tensor), spec.norm, residual_size);
        let conv_id = make_id(NgramTensor::Conv);

        let shards = (0..spec.iter_shard_row_counts().count())
            .map(|index| self.find_tensor(TensorId { expert_index: Some(index), ..make_id(NgramTensor::Table) }));
        Ok(Some(NgramEmbedding {
            layer_index,
            hidden_size: self.spec.hidden_size,
            stream_count: residual_size / self.spec.hidden_size,
            hash: spec.hash.clone(),
            table: LookupTable::open(&shards.collect::<Result<Vec<_>>>()?)?,
            key: self.load_projections(&[make_id(NgramTensor::Key)], false)?,
            value: self.load_projections(&[make_id(NgramTensor::Value)], false)?,
            key_norm: load_norm(NgramTensor::KeyNorm)?,
            query_norm: load_norm(NgramTensor::QueryNorm)?,
            conv_norm: load_norm(NgramTensor::ConvNorm)?,
            convolution: self.load_convolution(conv_id, conv_id.to_bias(), &spec.convolution)?,
        }))
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Reads the table rows of each token of `spans`, for [`Self::apply_ngram_embedding`].
    pub fn upload_ngram_rows<'s>(
        &self,
        block: &NgramEmbedding<D>,
        spans: impl IntoIterator<Item = TokenSpan<'s>>,
        activations: &mut Activations<D>,
    ) -> Result<()> {
        let mut row_indices = Vec::new();
        for span in spans {
            block.hash.append_rows(span.previous_ids, span.token_ids, &mut row_indices);
        }
        let embedding_size = block.hash.head_sizes.len() * block.table.column_count();
        let embeddings = activations.ngram.embeddings.entry(block.layer_index).or_default();
        self.device.upload(&block.table.read_rows(&row_indices)?, embedding_size, embeddings);
        Ok(())
    }

    /// Adds the embeddings to the residual streams. `state` is that of the convolution.
    pub fn apply_ngram_embedding(
        &self,
        block: &NgramEmbedding<D>,
        state: MixerState<D>,
        activations: &mut Activations<D>,
    ) {
        let MixerState::Recurrent { layer_index, step, .. } = state else {
            unreachable!("a convolution has a recurrent slot")
        };
        let device = self.device;
        let NgramEmbedding { hidden_size, stream_count, .. } = *block;
        let StreamBuffers { streams, normalized, gates: projected, .. } = activations.streams.get_or_insert_default();
        let NgramBuffers { embeddings, keys, values, scores } = &mut activations.ngram;
        let embeddings = &embeddings[&block.layer_index];
        let add_to = |source: &D::Buffer, output: &mut D::Buffer| {
            let term = Product::new(Columns::new(source, 0..stream_count * hidden_size));
            device.apply_product(&Product { accumulates: true, ..term }, output);
        };

        // A stream's score is the signed square root of the scaled dot product of its key and its normalized self.
        device.apply_linear(&self.build_linear(None, &block.key), embeddings, projected);
        device.apply_rms_norm(&block.key_norm, hidden_size, projected, keys);
        device.apply_rms_norm(&block.query_norm, hidden_size, streams, normalized);
        let scale = (hidden_size as f32).sqrt().recip();
        let axis = SumAxis::WithinGroups;
        device.sum_products(
            &ProductSum { left: &*keys, right: &*normalized, group_size: hidden_size, axis, scale },
            scores,
        );
        device.apply_unary(UnaryFunction::SignedSqrt { min_magnitude: MIN_SCORE_MAGNITUDE }, scores);

        // streams += sigmoid(score) * value
        device.apply_linear(&self.build_linear(None, &block.value), embeddings, values);
        let gated_values = Product {
            activation: Some(Activation::Sigmoid),
            factor: Some(Columns::new(&*values, 0..hidden_size)),
            ..Product::new(Columns::new(&*scores, 0..stream_count).repeat_each(hidden_size))
        };
        device.apply_product(&gated_values, projected);
        add_to(projected, streams);

        // streams += silu(conv(norm(sigmoid(score) * value)))
        device.apply_rms_norm(&block.conv_norm, hidden_size, projected, normalized);
        device.apply_convolution(&block.convolution.build_operation(layer_index, 0), normalized, step, keys);
        add_to(keys, streams);
    }
}
