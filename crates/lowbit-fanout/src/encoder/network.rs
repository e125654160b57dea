//! The weights and forward pass of BERT and MPNet, over variable-length sequences that are packed without padding.

use std::path::Path;

use lowbit_compute::{
    Activation, AttentionBias, BidirectionalAttention, EncoderOps, Epilogue, LayerNorm, Linear, SequenceBatch,
};
use lowbit_formats::checkpoint::StoredMatrix;
use lowbit_formats::{Result, WeightSource};
use rayon::prelude::*;

use super::config::{Architecture, EncoderConfig, RELATIVE_BUCKET_COUNT};
use super::loader::TensorLoader;

/// Each distance below this has its own relative position bucket.
const EXACT_BUCKET_COUNT: usize = 8;
/// MPNet's padding token. Its position ID equals its token ID, and it does not advance the position counter.
const MPNET_PAD_TOKEN_ID: u32 = 1;

pub struct Network<D: EncoderOps> {
    pub config: EncoderConfig,
    /// Rows are read from the file on demand: this table is most of a small model, and a text uses few of its rows.
    word_embeddings: StoredMatrix,
    /// `[max_position_embeddings, hidden_size]`. For BERT it includes the embedding of token type 0.
    position_embeddings: Vec<f32>,
    embedding_norm: LayerNorm<D>,
    /// MPNet's `[head_count, 2 * max_sequence_length + 1]` attention bias, indexed by relative position.
    relative_bias: Option<D::Buffer>,
    layers: Vec<Layer<D>>,
}

struct Layer<D: EncoderOps> {
    qkv: D::Matrix,
    attention_output: D::Matrix,
    attention_norm: LayerNorm<D>,
    up: D::Matrix,
    down: D::Matrix,
    output_norm: LayerNorm<D>,
}

/// The scratch buffers of one forward pass.
#[derive(Default)]
pub struct Activations<B> {
    /// `[token_count, hidden_size]`
    hidden_states: B,
    /// The output of the QKV projection or of the up projection.
    projected: B,
    /// `[token_count, hidden_size]`
    attention_output: B,
}

impl<D: EncoderOps> Layer<D> {
    fn load(loader: &TensorLoader<D>, config: &EncoderConfig, layer_index: usize) -> Result<Self> {
        let EncoderConfig { hidden_size, intermediate_size, .. } = *config;
        let [query, key, value, output, norm] = match config.architecture {
            Architecture::Bert => ["self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"],
            Architecture::Mpnet => ["attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm"],
        }
        .map(|module| format!("encoder.layer.{layer_index}.attention.{module}"));
        let qualify_name = |module: &str| format!("encoder.layer.{layer_index}.{module}");
        Ok(Self {
            qkv: loader.load_linear(&[query, key, value], hidden_size, hidden_size)?,
            attention_output: loader.load_linear(&[output], hidden_size, hidden_size)?,
            attention_norm: loader.load_layer_norm(&norm)?,
            up: loader.load_linear(&[qualify_name("intermediate.dense")], intermediate_size, hidden_size)?,
            down: loader.load_linear(&[qualify_name("output.dense")], hidden_size, intermediate_size)?,
            output_norm: loader.load_layer_norm(&qualify_name("output.LayerNorm"))?,
        })
    }
}

impl<D: EncoderOps> Network<D> {
    pub fn load(device: &D, model_directory: &Path) -> Result<Self> {
        let config = EncoderConfig::read(model_directory)?;
        let EncoderConfig { hidden_size, head_count, max_sequence_length, .. } = config;
        let loader = TensorLoader::open(device, &config, model_directory)?;
        let load_layer = |layer_index| Layer::load(&loader, &config, layer_index);
        let layers = (0..config.layer_count).into_par_iter().map(load_layer).collect::<Result<_>>()?;

        let mut position_embeddings =
            loader.read_matrix("embeddings.position_embeddings", config.max_position_embeddings, hidden_size)?;
        let mut relative_bias = None;
        match config.architecture {
            Architecture::Bert => {
                let type_embeddings =
                    loader.read_matrix("embeddings.token_type_embeddings", config.type_vocab_size, hidden_size)?;
                let first_type = type_embeddings[..hidden_size].iter().cycle();
                position_embeddings.iter_mut().zip(first_type).for_each(|(sum, value)| *sum += value);
            }
            Architecture::Mpnet => {
                let table =
                    &loader.read_matrix("encoder.relative_attention_bias", RELATIVE_BUCKET_COUNT, head_count)?;
                let max_distance = max_sequence_length as isize;
                let expand_head = |head: usize| {
                    let buckets = (-max_distance..=max_distance).map(compute_relative_position_bucket);
                    buckets.map(move |bucket| table[bucket * head_count + head])
                };
                let biases = Vec::from_iter((0..head_count).flat_map(expand_head));
                device.upload(&biases, 2 * max_sequence_length + 1, relative_bias.insert(Default::default()));
            }
        }

        let word_embeddings = loader.open_matrix("embeddings.word_embeddings", config.vocab_size, hidden_size)?;
        let embedding_norm = loader.load_layer_norm("embeddings.LayerNorm")?;
        loader.reject_unused_tensors()?;
        Ok(Self { config, word_embeddings, position_embeddings, embedding_norm, relative_bias, layers })
    }

    /// Returns the final hidden states of `sequences`, concatenated as `[token_count, hidden_size]`.
    pub fn forward(
        &self,
        device: &D,
        sequences: &[Vec<u32>],
        activations: &mut Activations<D::Buffer>,
    ) -> Result<Vec<f32>> {
        let Activations { hidden_states, projected, attention_output } = activations;
        let sequence_lengths = Vec::from_iter(sequences.iter().map(Vec::len));
        let token_count = sequence_lengths.iter().sum();
        let head_count = self.config.head_count;
        let head_dim = self.config.hidden_size / head_count;
        let build_linear =
            |matrix, epilogue| Linear { epilogue, prefill_row_count: token_count, ..Linear::new(matrix) };
        let residual_add = Epilogue::Add { channel_scales: None };

        let mut host_states = Vec::new();
        for token_ids in sequences {
            self.append_embeddings(token_ids, &mut host_states)?;
        }
        device.upload(&host_states, self.config.hidden_size, hidden_states);
        device.apply_layer_norm(&self.embedding_norm, hidden_states);

        for layer in &self.layers {
            device.apply_linear(&build_linear(&layer.qkv, Epilogue::Store), hidden_states, projected);
            let bias = self.relative_bias.as_ref().map(AttentionBias::Relative);
            let batch = SequenceBatch::Varlen { lengths: &sequence_lengths, bias };
            let attention = BidirectionalAttention::from_qkv(&*projected, head_count, head_dim, batch);
            device.apply_bidirectional_attention(&attention, attention_output);
            device.apply_linear(&build_linear(&layer.attention_output, residual_add), attention_output, hidden_states);
            device.apply_layer_norm(&layer.attention_norm, hidden_states);

            let up = build_linear(&layer.up, Epilogue::Activation(Activation::Gelu));
            device.apply_linear(&up, hidden_states, projected);
            device.apply_linear(&build_linear(&layer.down, residual_add), projected, hidden_states);
            device.apply_layer_norm(&layer.output_norm, hidden_states);
        }

        host_states.clear();
        device.download(hidden_states, 0..token_count, &mut host_states)?;
        Ok(host_states)
    }

    /// Appends to `output` the sum of the word embedding and the position embedding of each token of one sequence.
    fn append_embeddings(&self, token_ids: &[u32], output: &mut Vec<f32>) -> Result<()> {
        let EncoderConfig { architecture, hidden_size, vocab_size, .. } = self.config;
        let mut next_position = architecture.position_offset();
        for &token_id in token_ids {
            let row = token_id as usize;
            if row >= vocab_size {
                return Err(self.word_embeddings.make_error(format!("has no row for token ID {token_id}")));
            }
            let is_padding = architecture == Architecture::Mpnet && token_id == MPNET_PAD_TOKEN_ID;
            let position = if is_padding { row } else { next_position };
            next_position += usize::from(!is_padding);

            let word_embedding = self.word_embeddings.read_rows(row..row + 1)?.dequantize();
            let position_embedding = &self.position_embeddings[position * hidden_size..];
            output.extend(word_embedding.iter().zip(position_embedding).map(|(word, position)| word + position));
        }
        Ok(())
    }
}

/// Returns the T5-style bucket of `key_position - query_position`. Beyond [`EXACT_BUCKET_COUNT`], each bucket starts at
/// √2 times the distance of the previous one.
fn compute_relative_position_bucket(relative_position: isize) -> usize {
    const BUCKETS_PER_SIDE: usize = RELATIVE_BUCKET_COUNT / 2;
    let distance = relative_position.unsigned_abs();
    let bucket = if distance < EXACT_BUCKET_COUNT {
        distance
    } else {
        EXACT_BUCKET_COUNT + (distance.pow(2) / EXACT_BUCKET_COUNT.pow(2)).ilog2() as usize
    };
    bucket.min(BUCKETS_PER_SIDE - 1) + if relative_position > 0 { BUCKETS_PER_SIDE } else { 0 }
}
