//! The forward pass, in integer arithmetic.

use lowbit_compute::binary::{Cache, WORD_BITS};

use crate::layer::Projections;
use crate::model::Model;

/// The number of prompt tokens in one forward pass. They share each load of the weights.
const PREFILL_CHUNK_TOKENS: usize = 64;

/// The KV caches of one sequence, indexed by layer.
pub type KvCaches = Vec<Cache>;

/// The activation buffers of one thread.
#[derive(Default)]
pub struct Workspace {
    /// `[tokens, hidden words]`
    pub hidden_states: Vec<u64>,
    projections: Projections,
    /// The value vector that each attention head selected: `[tokens, hidden words]`.
    selected_values: Vec<u64>,
    /// `[tokens, hidden words]`
    attention_output: Vec<u64>,
    /// The Hamming distance from each hidden state to each row of the LM head.
    distances: Vec<i32>,
}

impl Model {
    pub(crate) fn create_kv_caches(&self) -> KvCaches {
        vec![Cache::default(); self.shape.layer_count]
    }

    /// Runs `token_ids` through the layers, and leaves the result in `workspace.hidden_states`. `token_ids` holds the
    /// same number of consecutive tokens for each of `sequences`.
    pub(crate) fn forward(&self, token_ids: &[u32], sequences: &mut [KvCaches], workspace: &mut Workspace) {
        let Workspace { hidden_states, projections, selected_values, attention_output, .. } = workspace;
        let word_count = self.shape.hidden_word_count();
        let tokens_per_sequence = token_ids.len() / sequences.len();
        gather_rows(&self.embeddings, word_count, token_ids, hidden_states);
        selected_values.resize(hidden_states.len(), 0);

        for (layer_index, layer) in self.layers.iter().enumerate() {
            let fused_word_count = layer.fused.output_word_count();
            match &self.first_layer_projections {
                Some(table) if layer_index == 0 => {
                    gather_rows(&table.fused, fused_word_count, token_ids, &mut projections.fused);
                    gather_rows(&table.mlp_output, word_count, token_ids, &mut projections.mlp_output);
                }
                _ => layer.compute_projections(&self.kernels, hidden_states, projections),
            }

            for (sequence_index, caches) in sequences.iter_mut().enumerate() {
                for row in sequence_index * tokens_per_sequence..(sequence_index + 1) * tokens_per_sequence {
                    let qkv = &projections.fused[row * fused_word_count..];
                    let values = &mut selected_values[row * word_count..][..word_count];
                    self.kernels.apply_attention(&layer.heads, &mut caches[layer_index], qkv, values);
                }
            }
            self.kernels.compute_signs(&layer.output, selected_values, attention_output);

            // The residual connection is the bitwise majority of the hidden state and the two sublayer outputs.
            let sublayer_outputs = attention_output.iter().zip(&projections.mlp_output);
            for (hidden, (attention, mlp)) in hidden_states.iter_mut().zip(sublayer_outputs) {
                *hidden = *hidden & (attention | mlp) | attention & mlp;
            }
        }
    }

    /// Computes the logits of each row of `workspace.hidden_states`.
    pub(crate) fn compute_logits<'a>(
        &'a self,
        workspace: &'a mut Workspace,
    ) -> impl Iterator<Item = impl Iterator<Item = i64> + Clone + 'a> + 'a {
        self.kernels.compute_sums(&self.lm_head, &workspace.hidden_states, &mut workspace.distances);

        let hidden_size = self.shape.hidden_size as i32;
        let scale = self.logit_scale;
        let to_logit = move |(&distance, &bias): (&i32, &i64)| i64::from(hidden_size - 2 * distance) * scale + bias;
        let rows = workspace.distances.chunks(self.lm_head.output_word_count() * WORD_BITS);
        rows.map(move |distances| distances.iter().zip(&self.biases).map(to_logit))
    }

    /// Appends `text` to one sequence in chunks, and calls `on_chunk` after the forward pass of each chunk.
    pub(crate) fn prefill(
        &self,
        text: &[u8],
        caches: &mut KvCaches,
        workspace: &mut Workspace,
        mut on_chunk: impl FnMut(&mut Workspace),
    ) {
        for chunk in text.chunks(PREFILL_CHUNK_TOKENS) {
            let token_ids = Vec::from_iter(chunk.iter().copied().map(u32::from));
            self.forward(&token_ids, std::slice::from_mut(caches), workspace);
            on_chunk(workspace);
        }
    }
}

/// Sets `output` to the rows of `table` that `token_ids` index. Each row has `word_count` words.
fn gather_rows(table: &[u64], word_count: usize, token_ids: &[u32], output: &mut Vec<u64>) {
    output.clear();
    for &id in token_ids {
        output.extend_from_slice(&table[id as usize * word_count..][..word_count]);
    }
}
