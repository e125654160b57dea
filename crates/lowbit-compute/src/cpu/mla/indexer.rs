//! The sparse-attention indexer, which selects the top-k positions for each token by a low-cost score.

use std::mem::take;

use bytemuck::cast_slice;

use super::cache::CacheSection;
use super::step::{QueryToken, Scratch, Selection, write_query_column};
use crate::cpu::attention::top_k::{ScoredPosition, select_top_k};
use crate::cpu::buffer::{copy_padded, grow_scratch};
use crate::cpu::matmul::Matmul;
use crate::cpu::page::CacheVector;
use crate::cpu::rope::apply_rope;
use crate::cpu::simd::{F32x16, LANES, Simd, kernel, math};
use crate::cpu::{Cpu, Workspace};
use crate::{Indexer, LatentAttention, LatentInputs, MlaCacheShape, PAGE_TOKENS};

/// Replaces the entries of `selection` for `tokens`.
pub fn update_selection<S: Simd, V: CacheVector>(
    simd: S,
    workspace: &mut Workspace,
    layer: &LatentAttention<Cpu>,
    indexer: &Indexer<Cpu>,
    inputs: &LatentInputs<Cpu>,
    tokens: &[QueryToken],
    selection: &mut Selection,
) {
    selection.0.resize(inputs.compressed.row_count(), Vec::new());
    let mut tasks = Vec::from_iter(tokens.iter().map(|token| (token, take(&mut selection.0[token.input_row]))));
    workspace.pool.for_each(&mut workspace.scratch, &mut tasks, |scratch, (token, positions)| {
        positions.clear();
        // A token with at most `top_k` visible positions attends to all of them, which an empty list denotes.
        if token.position >= indexer.top_k {
            score_positions::<S, V>(simd, layer, indexer, inputs, token, &mut scratch.mla);
            select_top_k(&mut scratch.mla.candidates, indexer.top_k, positions);
        }
    });
    for (token, positions) in tasks {
        selection.0[token.input_row] = positions;
    }
}

/// Sets `scratch.candidates` to the score `sum(head_weight * relu(query . key))` of every position visible to `token`.
fn score_positions<S: Simd, V: CacheVector>(
    simd: S,
    layer: &LatentAttention<Cpu>,
    indexer: &Indexer<Cpu>,
    inputs: &LatentInputs<Cpu>,
    token: &QueryToken,
    scratch: &mut Scratch,
) {
    let MlaCacheShape { qk_rope_head_dim, index_head_dim, .. } = layer.cache;
    let head_vector_count = indexer.head_count.div_ceil(LANES);
    let section = CacheSection::for_indexer(layer.cache, indexer.cache_index);

    // The indexer's queries and head weights are the last columns of their input rows.
    let query_row = inputs.queries.row(token.input_row);
    let query_heads = query_row[query_row.len() - indexer.head_count * index_head_dim..].chunks_exact(index_head_dim);
    let queries = grow_scratch(&mut scratch.queries, index_head_dim * head_vector_count);
    queries.fill(F32x16::default());
    for (head, query) in query_heads.enumerate() {
        let query = copy_padded(query, grow_scratch(&mut scratch.head, section.entry_vector_count));
        apply_rope(simd, &mut query[..qk_rope_head_dim], layer.rope_table.row(token.input_row), layer.rope_style, 1.0);
        write_query_column(queries, head, indexer.head_count, query);
    }
    let compressed_row = inputs.compressed.row(token.input_row);
    let head_weights = grow_scratch(&mut scratch.head_weights, head_vector_count);
    copy_padded(&compressed_row[compressed_row.len() - indexer.head_count..], head_weights);
    let head_weights = &*head_weights;

    scratch.candidates.clear();
    for first_position in (0..=token.position).step_by(PAGE_TOKENS) {
        let key_count = PAGE_TOKENS.min(token.position + 1 - first_position);
        let keys = grow_scratch(&mut scratch.keys, key_count * section.entry_vector_count);
        section.gather_entries::<S, V>(simd, token.pages, first_position..first_position + key_count, keys);

        // dots: [keys, heads]
        let dots = grow_scratch(&mut scratch.scores, key_count * head_vector_count);
        Matmul::new(key_count, cast_slice(keys), section.entry_vector_count * LANES, queries, head_vector_count)
            .compute_into(simd, dots);

        let candidates = &mut scratch.candidates;
        kernel!(simd, {
            for (dots, position) in dots.chunks_exact(head_vector_count).zip(first_position as u32..) {
                let mut sum = simd.splat(0.0);
                for (dot, weight) in dots.iter().zip(head_weights) {
                    sum = simd.mul_add(simd.max(simd.splat(0.0), simd.load(dot)), simd.load(weight), sum);
                }
                candidates.push(ScoredPosition { position, score: math::sum_lanes(simd, sum) });
            }
        });
    }
}
