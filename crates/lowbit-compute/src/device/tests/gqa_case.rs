//! A test case of [`Device::apply_attention`]: its options, its random inputs, and how a device runs it.

use std::sync::Arc;

use super::*;

pub const NORM_EPSILON: f32 = 1e-6;
pub const INDEXER_HEAD_COUNT: usize = 7;
pub const INDEXER_HEAD_DIM: usize = 22;

/// The shape and options of one attention layer over one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub token_count: usize,
    pub head_count: usize,
    pub cache: GqaCacheShape,
    pub sliding_window: Option<usize>,
    /// With [`KvSource::Shared`], the inputs have keys and values, which another layer caches first.
    pub kv_source: KvSource,
    pub has_qk_norm: bool,
    pub qk_norm_scope: QkNormScope,
    pub has_value_norm: bool,
    /// Zero for a layer without RoPE.
    pub rotary_dim: usize,
    pub rope_style: RopeStyle,
    pub query_scaling: Option<QueryScaling>,
    pub has_sinks: bool,
    pub output_gate: Option<OutputGate>,
    pub index_top_k: Option<usize>,
    /// Maximum number of trailing tokens of a step that get an output.
    pub max_output_count: usize,
}

pub struct AttentionInputs {
    pub qkv: Vec<f32>,
    pub rope_table: Vec<f32>,
    pub query_norm_weight: Vec<f32>,
    pub key_norm_weight: Vec<f32>,
    pub value_norm_weight: Vec<f32>,
    pub sinks: Vec<f32>,
    pub indexer_query_norm_weight: Vec<f32>,
    pub indexer_key_norm_weight: Vec<f32>,
}

/// The number of columns in each part of a row of [`AttentionInputs::qkv`], in order.
pub struct PartSizes {
    pub queries: usize,
    pub keys: usize,
    pub values: usize,
    pub gates: usize,
    pub indexer: usize,
}

impl Case {
    /// Creates a case with RoPE on whole heads, and without other options.
    pub fn new(token_count: usize, head_count: usize, kv_head_count: usize, head_dim: usize) -> Self {
        Self {
            token_count,
            head_count,
            cache: GqaCacheShape::new(2, kv_head_count, head_dim),
            sliding_window: None,
            kv_source: KvSource::Projected,
            has_qk_norm: false,
            qk_norm_scope: QkNormScope::Head,
            has_value_norm: false,
            rotary_dim: head_dim,
            rope_style: RopeStyle::Neox,
            query_scaling: None,
            has_sinks: false,
            output_gate: None,
            index_top_k: None,
            max_output_count: usize::MAX,
        }
    }

    pub fn with_int8_cache(self) -> Self {
        Self { cache: GqaCacheShape { allows_int8: true, ..self.cache }, ..self }
    }

    pub fn with_indexer(self, block_size: usize, top_k: usize) -> Self {
        let indexer = Some(BlockIndexerShape { head_dim: INDEXER_HEAD_DIM, block_size });
        Self { cache: GqaCacheShape { indexer, ..self.cache }, index_top_k: Some(top_k), ..self }
    }

    pub fn get_output_size(&self) -> usize {
        self.head_count * self.cache.head_dim
    }

    pub fn get_part_sizes(&self) -> PartSizes {
        let kv_size = self.cache.kv_head_count * self.cache.head_dim;
        PartSizes {
            queries: self.get_output_size() * if self.output_gate == Some(OutputGate::Interleaved) { 2 } else { 1 },
            keys: kv_size,
            values: if self.kv_source == KvSource::KeysAsValues { 0 } else { kv_size },
            gates: match self.output_gate {
                Some(OutputGate::PerChannel) => self.get_output_size(),
                Some(OutputGate::PerHead) => self.head_count,
                Some(OutputGate::Interleaved) | None => 0,
            },
            indexer: self.index_top_k.map_or(0, |_| (INDEXER_HEAD_COUNT + 1) * INDEXER_HEAD_DIM),
        }
    }

    pub fn get_input_size(&self) -> usize {
        let PartSizes { queries, keys, values, gates, indexer } = self.get_part_sizes();
        queries + keys + values + gates + indexer
    }

    pub fn generate_inputs(&self, rng: &mut impl RngExt) -> AttentionInputs {
        let GqaCacheShape { kv_head_count, head_dim, .. } = self.cache;
        let get_norm_size = |head_count: usize| match self.qk_norm_scope {
            QkNormScope::Head => head_dim,
            QkNormScope::AllHeads => head_count * head_dim,
        };
        let qkv = generate_values(rng, self.token_count * self.get_input_size());
        AttentionInputs {
            qkv: qkv.iter().map(|value| 2.0 * value).collect(),
            rope_table: generate_values(rng, self.token_count * self.rotary_dim),
            query_norm_weight: generate_values(rng, get_norm_size(self.head_count)),
            key_norm_weight: generate_values(rng, get_norm_size(kv_head_count)),
            value_norm_weight: generate_values(rng, head_dim),
            sinks: generate_values(rng, self.head_count).iter().map(|value| 4.0 * value).collect(),
            indexer_query_norm_weight: generate_values(rng, INDEXER_HEAD_DIM),
            indexer_key_norm_weight: generate_values(rng, INDEXER_HEAD_DIM),
        }
    }

    /// Uploads the RoPE table of `positions`, unless the layer has no RoPE.
    fn upload_rope_table(
        &self,
        device: &TestDevice,
        inputs: &AttentionInputs,
        positions: impl Iterator<Item = usize>,
    ) -> Option<Buffer> {
        let rows = positions.flat_map(|position| &inputs.rope_table[position * self.rotary_dim..][..self.rotary_dim]);
        (self.rotary_dim > 0).then(|| upload_buffer(device, &Vec::from_iter(rows.copied()), self.rotary_dim))
    }

    /// Runs the sequence in steps of `chunk_size` tokens, on pages that a previous sequence has filled with NaN.
    pub fn run_attention(
        &self,
        device: &TestDevice,
        inputs: &AttentionInputs,
        chunk_size: usize,
        is_prefill: bool,
    ) -> Vec<f32> {
        let input_size = self.get_input_size();
        let layout = KvCacheLayout::Gqa(self.cache);
        let allocate_page = |_| Arc::new(device.allocate_kv_page(layout, None).unwrap());
        let pages = &mut Vec::from_iter((0..self.token_count.div_ceil(PAGE_TOKENS)).map(allocate_page));
        let load_norm =
            |weight: &[f32]| RmsNorm { weight: upload_buffer(device, weight, weight.len()), epsilon: NORM_EPSILON };
        let query_norm = load_norm(&inputs.query_norm_weight);
        let key_norm = load_norm(&inputs.key_norm_weight);
        let value_norm = load_norm(&inputs.value_norm_weight);
        let indexer_query_norm = load_norm(&inputs.indexer_query_norm_weight);
        let indexer_key_norm = load_norm(&inputs.indexer_key_norm_weight);
        let sinks = upload_buffer(device, &inputs.sinks, self.head_count);
        let block_size = self.cache.indexer.map_or(1, |shape| shape.block_size);

        let group = AttentionGroup { layout, head_count: self.head_count, index_top_k: self.index_top_k };
        let mut metadata = Default::default();
        let mut run_step = |cached_token_count: usize, qkv: &[f32]| {
            let new_token_count = qkv.len() / input_size;
            let output_count = new_token_count.min(self.max_output_count);
            let positions = cached_token_count..cached_token_count + new_token_count;
            let rope_table = self.upload_rope_table(device, inputs, positions.clone());
            let block_starts = positions.map(|position| position / block_size * block_size);
            let block_rope_table = self.upload_rope_table(device, inputs, block_starts);
            let is_shared = self.kv_source == KvSource::Shared;
            let mut layer = Attention {
                sliding_window: self.sliding_window,
                kv_source: if is_shared { KvSource::Projected } else { self.kv_source },
                query_norm: self.has_qk_norm.then_some(&query_norm),
                key_norm: self.has_qk_norm.then_some(&key_norm),
                qk_norm_scope: self.qk_norm_scope,
                value_norm: self.has_value_norm.then_some(&value_norm),
                rope_table: rope_table.as_ref(),
                rope_style: self.rope_style,
                scale: (self.cache.head_dim as f32).sqrt().recip(),
                query_scaling: self.query_scaling,
                sinks: self.has_sinks.then_some(&sinks),
                output_gate: self.output_gate,
                indexer: self.index_top_k.map(|top_k| BlockIndexer {
                    head_count: INDEXER_HEAD_COUNT,
                    top_k,
                    query_norm: &indexer_query_norm,
                    key_norm: &indexer_key_norm,
                    block_rope_table: block_rope_table.as_ref(),
                }),
                ..Attention::new(self.cache, 1, self.head_count)
            };
            let sequence = Sequence { pages, cached_token_count, new_token_count, output_count, is_prefill };
            let mut step = Step::begin(device, group, vec![sequence], &mut metadata);
            let mut output = Buffer::default();
            device.apply_attention(&layer, &upload_buffer(device, qkv, input_size), &mut step, &mut output);

            if is_shared {
                let query_size = self.get_part_sizes().queries;
                let output_rows = qkv.chunks(input_size).skip(new_token_count - output_count);
                let queries = Vec::from_iter(output_rows.flat_map(|row| &row[..query_size]).copied());
                layer.kv_source = KvSource::Shared;
                layer.key_norm = None;
                output = Buffer::default();
                device.apply_attention(&layer, &upload_buffer(device, &queries, query_size), &mut step, &mut output);
            }
            download_buffer(device, &output)
        };
        run_step(0, &vec![f32::NAN; inputs.qkv.len()]);
        let chunks = inputs.qkv.chunks(chunk_size * input_size);
        chunks.enumerate().flat_map(|(index, qkv)| run_step(index * chunk_size, qkv)).collect()
    }
}
