//! Reads the config keys of grouped-query attention (GQA).

use lowbit_compute::{PAGE_TOKENS, QkNormScope, RopeStyle};
use lowbit_formats::Result;

use super::decoder_config::{DecoderConfig, FULL_ATTENTION, MAX_HEAD_DIM, SLIDING_ATTENTION};
use crate::spec::{BlockIndexerSpec, GqaSpec, Rope};

const KV_HEADS_KEY: &str = "num_key_value_heads";

const DEFAULT_INDEXER_HEAD_COUNT: usize = 16;
const DEFAULT_INDEXER_HEAD_DIM: usize = 256;
const DEFAULT_INDEXER_TOKEN_BUDGET: usize = 2048;
const DEFAULT_INDEXER_BLOCK_SIZE: usize = 4;

impl DecoderConfig<'_> {
    /// Reads grouped-query attention for each element of `windows`. `attention_bias` is not read.
    pub fn read_gqa_layers(&self, windows: &[Option<usize>]) -> Result<Vec<GqaSpec>> {
        let mut layers: Vec<GqaSpec> = Vec::with_capacity(windows.len());
        for &window in windows {
            // Cloning an equal layer shares its RoPE frequencies.
            let equal_layer = layers.iter().find(|layer| layer.sliding_window == window).cloned();
            layers.push(equal_layer.map_or_else(|| self.read_gqa(window), Ok)?);
        }
        Ok(layers)
    }

    /// Calls [`Self::read_gqa_layers`], and enables the biases of all four projections if `attention_bias` is set.
    pub fn read_gqa_layers_with_bias(&self, windows: &[Option<usize>]) -> Result<Vec<GqaSpec>> {
        let has_bias = self.reader.get_flag("attention_bias")?;
        let layers = self.read_gqa_layers(windows)?.into_iter();
        Ok(layers.map(|gqa| GqaSpec { has_qkv_bias: has_bias, has_output_bias: has_bias, ..gqa }).collect())
    }

    fn read_gqa(&self, sliding_window: Option<usize>) -> Result<GqaSpec> {
        let head_count = self.head_count;
        // An absent key takes the family's default, whereas null means multi-head attention.
        let kv_head_count = match self.reader.values.contains_key(KV_HEADS_KEY) {
            true => self.reader.get_size(KV_HEADS_KEY)?,
            false => self.defaults.kv_head_count,
        };
        let kv_head_count = kv_head_count.unwrap_or(head_count);
        let head_dim = self.reader.get_size("head_dim")?.or(self.defaults.head_dim);
        let head_dim = head_dim.unwrap_or(self.hidden_size / head_count);
        self.read_gqa_with_heads(sliding_window, kv_head_count, head_dim)
    }

    /// Reads one layer without any option, for a family whose `kv_head_count` or `head_dim` differs between layers.
    pub fn read_gqa_with_heads(
        &self,
        sliding_window: Option<usize>,
        kv_head_count: usize,
        head_dim: usize,
    ) -> Result<GqaSpec> {
        let head_count = self.head_count;
        if !head_count.is_multiple_of(kv_head_count) {
            let message = format!("{KV_HEADS_KEY} {kv_head_count} does not divide num_attention_heads {head_count}");
            return Err(self.reader.make_error(message));
        }

        let layer_type = if sliding_window.is_some() { SLIDING_ATTENTION } else { FULL_ATTENTION };
        Ok(GqaSpec {
            head_count,
            kv_head_count,
            head_dim,
            sliding_window,
            rope: Some(self.read_rope(layer_type, "head_dim", head_dim)?),
            rope_style: RopeStyle::Neox,
            softmax_scale: (head_dim as f64).sqrt().recip() as f32,
            query_scaling: None,
            kv_source_layer: None,
            has_keys_as_values: false,
            has_qkv_bias: false,
            has_output_bias: false,
            qk_norm: None,
            qk_norm_scope: QkNormScope::Head,
            value_norm: None,
            has_sinks: false,
            output_gate: None,
            indexer: None,
            sub_norm: None,
        })
    }

    /// Returns whether each layer has RoPE, from the list `key` with each layer's theta, or 0 for a layer without RoPE.
    /// transformers applies `rope_theta` whatever that list says, so a different theta is rejected.
    pub fn read_layer_rope_flags(&self, key: &str, has_rope_by_default: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
        let Some(thetas) = self.reader.get::<Vec<f64>>(key)? else {
            return Ok((0..self.layer_count).map(has_rope_by_default).collect());
        };
        let rope_theta = self.read_rope_config(FULL_ATTENTION)?.theta;
        if thetas.len() != self.layer_count || thetas.iter().any(|&theta| theta != 0.0 && theta != rope_theta) {
            let message = format!("{key} must have 0 or {rope_theta} for each of {} layers", self.layer_count);
            return Err(self.reader.make_error(message));
        }
        Ok(thetas.into_iter().map(|theta| theta != 0.0).collect())
    }

    /// Reads the indexer of Qwen4's block-sparse attention for the layer `gqa`. Its norms are like `self.norm`.
    pub fn read_block_indexer(&self, gqa: &GqaSpec) -> Result<BlockIndexerSpec> {
        let reader = &self.reader;
        reader.require_default("indexer_kv_heads", 1)?;
        let head_count = reader.get_size("indexer_n_heads")?.unwrap_or(DEFAULT_INDEXER_HEAD_COUNT);
        let head_dim = reader.get_size("indexer_head_dim")?.unwrap_or(DEFAULT_INDEXER_HEAD_DIM);
        let token_budget = reader.get_size("indexer_budget")?.unwrap_or(DEFAULT_INDEXER_TOKEN_BUDGET);
        let block_size = reader.get_size("indexer_compress_ratio")?.unwrap_or(DEFAULT_INDEXER_BLOCK_SIZE);

        let rotary_dim = gqa.rope.as_ref().map_or(1, Rope::get_rotary_dim);
        if !(rotary_dim..=MAX_HEAD_DIM).contains(&head_dim) {
            let message = format!("indexer_head_dim must be from {rotary_dim} to {MAX_HEAD_DIM}, not {head_dim}");
            return Err(reader.make_error(message));
        }
        if !block_size.is_multiple_of(2) || !PAGE_TOKENS.is_multiple_of(block_size) {
            let message = format!("indexer_compress_ratio must be even and divide {PAGE_TOKENS}, not {block_size}");
            return Err(reader.make_error(message));
        }
        if !token_budget.is_multiple_of(block_size) {
            let message = format!("indexer_compress_ratio {block_size} does not divide indexer_budget {token_budget}");
            return Err(reader.make_error(message));
        }
        Ok(BlockIndexerSpec { head_count, head_dim, block_size, top_k: token_budget / block_size, norm: self.norm })
    }
}
