//! Attention in the latent space, for all heads of a token at once. A cache entry serves as both key and value.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::cache::CacheSection;
use super::step::{QueryToken, Scratch, Selection, write_query_column};
use crate::LatentAttention;
use crate::cpu::attention::MIN_TASKS_PER_THREAD;
use crate::cpu::attention::softmax::{OnlineSoftmaxState, compute_softmax_numerators};
use crate::cpu::buffer::{Buffer, grow_scratch};
use crate::cpu::disjoint::DisjointSlice;
use crate::cpu::matmul::Matmul;
use crate::cpu::page::CacheVector;
use crate::cpu::rope::apply_rope;
use crate::cpu::simd::{F32x16, LANES, Simd};
use crate::cpu::{Cpu, Workspace};

/// Number of keys in a KV split. It is fixed, so that results do not depend on the thread count or the batch.
const KV_SPLIT_KEYS: usize = 128;

pub struct AbsorbedAttention<'a> {
    pub layer: &'a LatentAttention<'a, Cpu>,
    /// See [`crate::LatentInputs::queries`]. Only the RoPE parts are read.
    pub queries: &'a Buffer,
    /// The non-RoPE parts of the queries, projected into the latent space. The rows are `[heads, tokens]`.
    pub absorbed_queries: &'a Buffer,
    pub tokens: &'a [QueryToken<'a>],
    pub selection: &'a Selection,
}

impl AbsorbedAttention<'_> {
    /// Sets `output` to the attention-weighted latents. Its rows are `[heads, tokens]`.
    pub fn compute_into<S: Simd, V: CacheVector>(&self, simd: S, workspace: &mut Workspace, output: &mut Buffer) {
        let Workspace { pool, scratch, split_states, .. } = workspace;
        let token_count = self.tokens.len();
        let kv_lora_rank = self.layer.cache.kv_lora_rank;
        output.reshape(self.head_count() * token_count, kv_lora_rank);
        let stride = output.stride() * LANES;
        let output = DisjointSlice::new(cast_slice_mut(output.vectors_mut()));
        #[allow(unsafe_code)]
        let write_token = |token: usize, state: &OnlineSoftmaxState| {
            for head in 0..self.head_count() {
                // SAFETY: the row belongs to `token`, and each token is written once.
                let row = unsafe { output.get_mut((head * token_count + token) * stride, kv_lora_rank) };
                state.write_normalized(simd, head, row);
            }
        };
        let count_splits = |token: usize| self.count_keys(token).div_ceil(KV_SPLIT_KEYS);

        let min_task_count = MIN_TASKS_PER_THREAD * pool.thread_count();
        if token_count >= min_task_count {
            return pool.run_tasks(scratch, token_count, |scratch, token| {
                self.compute_splits::<S, V>(
                    simd,
                    token,
                    0..count_splits(token),
                    &mut scratch.mla,
                    &mut scratch.softmax,
                );
                write_token(token, &scratch.softmax);
            });
        }

        // With few tokens, parallelize over one token's KV splits, in rounds of at most `split_states.len()`.
        split_states.resize_with(split_states.len().max(min_task_count), OnlineSoftmaxState::default);
        for token in 0..token_count {
            scratch[0].softmax.reset(self.head_count(), self.get_cache_section().entry_vector_count);
            for first_split in (0..count_splits(token)).step_by(split_states.len()) {
                let mut tasks = Vec::from_iter((first_split..count_splits(token)).zip(&mut *split_states));
                pool.for_each(scratch, &mut tasks, |scratch, (split, state)| {
                    self.compute_splits::<S, V>(simd, token, *split..*split + 1, &mut scratch.mla, state);
                });
                tasks.iter().for_each(|(_, state)| scratch[0].softmax.merge(simd, 0, state));
            }
            write_token(token, &scratch[0].softmax);
        }
    }

    fn head_count(&self) -> usize {
        self.layer.key_projection.projections().len()
    }

    fn get_cache_section(&self) -> CacheSection {
        CacheSection::for_layer(self.layer.cache, self.layer.layer_index)
    }

    /// Returns the positions that `token` attends to, or `None` if it attends to all visible positions.
    fn get_selected_positions(&self, token: usize) -> Option<&Vec<u32>> {
        self.selection.0.get(self.tokens[token].input_row).filter(|positions| !positions.is_empty())
    }

    fn count_keys(&self, token: usize) -> usize {
        self.get_selected_positions(token).map_or(self.tokens[token].position + 1, Vec::len)
    }

    /// Sets `scratch.queries` to the transposed queries of `token`: the absorbed part, then the rotated RoPE part.
    fn load_queries<S: Simd>(&self, simd: S, token: usize, scratch: &mut Scratch) {
        let layer = self.layer;
        let input_row = self.tokens[token].input_row;
        let kv_lora_rank = layer.cache.kv_lora_rank;
        let rope_dim = layer.cache.qk_rope_head_dim;
        let nope_dim = layer.key_projection.projections()[0].info.column_count;

        let queries = grow_scratch(&mut scratch.queries, (kv_lora_rank + rope_dim) * self.head_count().div_ceil(LANES));
        let query = grow_scratch(&mut scratch.head, self.get_cache_section().entry_vector_count);
        let query: &mut [f32] = &mut cast_slice_mut(query)[..kv_lora_rank + rope_dim];
        for head in 0..self.head_count() {
            let (absorbed, q_rope) = query.split_at_mut(kv_lora_rank);
            absorbed.copy_from_slice(self.absorbed_queries.row(head * self.tokens.len() + token));
            q_rope.copy_from_slice(&self.queries.row(input_row)[head * (nope_dim + rope_dim) + nope_dim..][..rope_dim]);
            apply_rope(simd, q_rope, layer.rope_table.row(input_row), layer.rope_style, 1.0);
            write_query_column(queries, head, self.head_count(), query);
        }
    }

    /// Sets `state` to the attention of `token` over its KV splits `splits`.
    #[inline(never)]
    fn compute_splits<S: Simd, V: CacheVector>(
        &self,
        simd: S,
        token: usize,
        splits: Range<usize>,
        scratch: &mut Scratch,
        state: &mut OnlineSoftmaxState,
    ) {
        let head_count = self.head_count();
        let head_vector_count = head_count.div_ceil(LANES);
        let section = self.get_cache_section();
        let entry_vector_count = section.entry_vector_count;
        let selected_positions = self.get_selected_positions(token);
        self.load_queries(simd, token, scratch);
        let channel_count = self.layer.cache.kv_lora_rank + self.layer.cache.qk_rope_head_dim;
        let queries = &scratch.queries[..channel_count * head_vector_count];

        state.reset(head_count, entry_vector_count);
        for split in splits {
            let indices = split * KV_SPLIT_KEYS..self.count_keys(token).min((split + 1) * KV_SPLIT_KEYS);
            let key_count = indices.len();
            let key_vector_count = key_count.div_ceil(LANES);
            let positions = indices.map(|index| selected_positions.map_or(index, |selected| selected[index] as usize));
            let keys = grow_scratch(&mut scratch.keys, key_count * entry_vector_count);
            section.gather_entries::<S, V>(simd, self.tokens[token].pages, positions, keys);

            // scores: [keys, heads]
            let scores = grow_scratch(&mut scratch.scores, key_count * head_vector_count);
            Matmul::new(key_count, cast_slice(keys), entry_vector_count * LANES, queries, head_vector_count)
                .compute_into(simd, scores);

            // numerators: [heads, keys]
            let numerators = grow_scratch(&mut scratch.numerators, head_count * key_vector_count);
            numerators.fill(F32x16([f32::NEG_INFINITY; LANES]));
            for (key, scores) in cast_slice::<_, f32>(scores).chunks_exact(head_vector_count * LANES).enumerate() {
                for (row, score) in numerators.chunks_exact_mut(key_vector_count).zip(scores) {
                    row[key / LANES].0[key % LANES] = score * self.layer.scale;
                }
            }
            scratch.split_state.reset(head_count, entry_vector_count);
            compute_softmax_numerators(simd, numerators, key_vector_count, &mut scratch.split_state.statistics);

            // accumulators: [heads, channels]
            Matmul::new(head_count, cast_slice(numerators), key_vector_count * LANES, keys, entry_vector_count)
                .compute_into(simd, &mut scratch.split_state.accumulators);
            state.merge(simd, 0, &scratch.split_state);
        }
    }
}
