//! The scalar reference of [`Device::apply_attention`].

use super::gqa_case::{AttentionInputs, Case, INDEXER_HEAD_COUNT, INDEXER_HEAD_DIM, NORM_EPSILON};
use super::*;

/// Rounding to 16 bits may swap two blocks whose scores differ by less than this fraction of the best score. It is the
/// relative error of one F16 operand, and those of a dot product's terms mostly cancel.
const NEAR_TIE_FRACTION: f64 = 5e-4;

/// One token's heads, after their norms and RoPE. Each field is `[heads, channels]`.
struct TokenHeads {
    queries: Vec<Vec<f32>>,
    keys: Vec<Vec<f32>>,
    values: Vec<Vec<f32>>,
    /// One gate per channel, or nothing for a layer without gates.
    gates: Vec<Vec<f32>>,
    /// The indexer's queries and then its key, all as they are in the input.
    indexer_heads: Vec<Vec<f32>>,
}

pub struct Reference<'a> {
    case: Case,
    inputs: &'a AttentionInputs,
    tokens: Vec<TokenHeads>,
}

fn split_heads(values: &[f32], head_dim: usize) -> Vec<Vec<f32>> {
    values.chunks(head_dim).map(<[f32]>::to_vec).collect()
}

impl<'a> Reference<'a> {
    pub fn new(case: Case, inputs: &'a AttentionInputs) -> Self {
        let mut reference = Self { case, inputs, tokens: Vec::new() };
        reference.tokens = (0..case.token_count).map(|position| reference.prepare_token(position)).collect();
        reference
    }

    fn prepare_token(&self, position: usize) -> TokenHeads {
        let Self { case, inputs, .. } = *self;
        let head_dim = case.cache.head_dim;
        let sizes = case.get_part_sizes();
        let row = &inputs.qkv[position * case.get_input_size()..][..case.get_input_size()];
        let (queries, row) = row.split_at(sizes.queries);
        let (keys, row) = row.split_at(sizes.keys);
        let (values, row) = row.split_at(sizes.values);
        let (gates, indexer_heads) = row.split_at(sizes.gates);

        let query_parts = queries.chunks(sizes.queries / case.head_count);
        let gates = match case.output_gate {
            Some(OutputGate::Interleaved) => query_parts.clone().map(|part| part[head_dim..].to_vec()).collect(),
            Some(OutputGate::PerHead) => gates.iter().map(|&gate| vec![gate; head_dim]).collect(),
            Some(OutputGate::PerChannel) | None => split_heads(gates, head_dim),
        };
        let queries = Vec::from_iter(query_parts.flat_map(|part| &part[..head_dim]).copied());
        let values = if case.kv_source == KvSource::KeysAsValues { keys } else { values };

        // A norm covers as many channels as it has weights.
        let normalize = |values: &[f32], weight: &[f32], has_norm: bool| {
            let normalized = values.chunks(weight.len()).flat_map(|part| compute_rms_norm(part, weight, NORM_EPSILON));
            split_heads(&if has_norm { normalized.collect() } else { values.to_vec() }, head_dim)
        };
        let rotate = |heads: Vec<Vec<f32>>| Vec::from_iter(heads.iter().map(|head| self.apply_rope(head, position)));
        TokenHeads {
            queries: rotate(normalize(&queries, &inputs.query_norm_weight, case.has_qk_norm)),
            keys: rotate(normalize(keys, &inputs.key_norm_weight, case.has_qk_norm)),
            values: normalize(values, &inputs.value_norm_weight, case.has_value_norm),
            gates,
            indexer_heads: split_heads(indexer_heads, INDEXER_HEAD_DIM),
        }
    }

    fn apply_rope(&self, head: &[f32], position: usize) -> Vec<f32> {
        let rotary_dim = self.case.rotary_dim;
        let pair_count = rotary_dim / 2;
        let (cosines, sines) = self.inputs.rope_table[position * rotary_dim..][..rotary_dim].split_at(pair_count);
        let mut rotated = head.to_vec();
        for pair in 0..pair_count {
            let (first, second) = match self.case.rope_style {
                RopeStyle::Neox => (pair, pair + pair_count),
                RopeStyle::Interleaved => (2 * pair, 2 * pair + 1),
            };
            rotated[first] = head[first] * cosines[pair] - head[second] * sines[pair];
            rotated[second] = head[second] * cosines[pair] + head[first] * sines[pair];
        }
        rotated
    }

    /// Returns the indexer's score of each block that is complete at `position`.
    fn score_blocks(&self, position: usize, block_size: usize) -> Vec<f64> {
        let prepare_head = |head: &[f32], weight: &[f32], position: usize| {
            self.apply_rope(&compute_rms_norm(head, weight, NORM_EPSILON), position)
        };
        let queries = self.tokens[position].indexer_heads[..INDEXER_HEAD_COUNT].iter();
        let queries =
            Vec::from_iter(queries.map(|q| prepare_head(q, &self.inputs.indexer_query_norm_weight, position)));

        let blocks = self.tokens[..=position].chunks_exact(block_size).enumerate();
        Vec::from_iter(blocks.map(|(block_index, tokens)| {
            let sum_channel = |channel: usize| -> f32 {
                tokens.iter().map(|token| token.indexer_heads[INDEXER_HEAD_COUNT][channel]).sum()
            };
            let mean = Vec::from_iter((0..INDEXER_HEAD_DIM).map(|channel| sum_channel(channel) / block_size as f32));
            let key = prepare_head(&mean, &self.inputs.indexer_key_norm_weight, block_index * block_size);
            queries.iter().fold(0.0, |sum, query| sum + compute_dot(query, &key).max(0.0))
        }))
    }

    /// Returns the positions that the token at `position` attends to, or `None` if they depend on a near tie.
    fn list_visible_positions(&self, position: usize) -> Option<Vec<usize>> {
        let Some((top_k, shape)) = self.case.index_top_k.zip(self.case.cache.indexer) else {
            let start = (position + 1).saturating_sub(self.case.sliding_window.unwrap_or(usize::MAX));
            return Some((start..=position).collect());
        };
        let scores = self.score_blocks(position, shape.block_size);
        let mut ranking = Vec::from_iter(0..scores.len());
        ranking.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        if let Some(&first_rejected) = ranking.get(top_k)
            && scores[ranking[top_k - 1]] - scores[first_rejected] < NEAR_TIE_FRACTION * scores[ranking[0]]
        {
            return None;
        }

        ranking.truncate(top_k);
        let selected = ranking.into_iter().flat_map(|block| block * shape.block_size..(block + 1) * shape.block_size);
        Some(selected.chain(scores.len() * shape.block_size..=position).collect())
    }

    /// Returns the output of the token at `position`, or `None` if it depends on a near tie between blocks.
    pub fn compute_output(&self, position: usize) -> Option<Vec<f32>> {
        let Self { case, inputs, .. } = *self;
        let GqaCacheShape { kv_head_count, head_dim, .. } = case.cache;
        let token = &self.tokens[position];
        let visible_positions = self.list_visible_positions(position)?;
        let position_scale = case.query_scaling.map_or(1.0, |QueryScaling { beta, interval }| {
            1.0 + f64::from(beta) * (1.0 + (position as f64 / interval as f64).floor()).ln()
        });

        let mut output = Vec::new();
        for (head_index, query) in token.queries.iter().enumerate() {
            let kv_head = head_index / (case.head_count / kv_head_count);
            let mut denominator = if case.has_sinks { f64::from(inputs.sinks[head_index]).exp() } else { 0.0 };
            let mut sums = vec![0.0_f64; head_dim];
            for visible in visible_positions.iter().map(|&position| &self.tokens[position]) {
                let score = compute_dot(query, &visible.keys[kv_head]) * position_scale / (head_dim as f64).sqrt();
                let numerator = score.exp();
                sums.iter_mut().zip(&visible.values[kv_head]).for_each(|(sum, &v)| *sum += numerator * f64::from(v));
                denominator += numerator;
            }
            for (sum, &gate) in sums.iter_mut().zip(token.gates.get(head_index).into_iter().flatten()) {
                *sum /= 1.0 + f64::from(-gate).exp();
            }
            output.extend(sums.iter().map(|sum| (sum / denominator) as f32));
        }
        Some(output)
    }
}
