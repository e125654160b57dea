//! Translates the keys that all architectures share.

use lowbit_formats::Result;
use serde_json::json;

use super::{MetadataTranslator, UnusualKey};
use crate::spec::{TensorId, TensorRole, TensorTable};

const DEFAULT_ROPE_THETA: f64 = 10_000.0;
pub const RMS_EPSILON_KEY: &str = "attention.layer_norm_rms_epsilon";
pub const LAYER_NORM_EPSILON_KEY: &str = "attention.layer_norm_epsilon";
/// The keys that describe a mixture of experts.
const EXPERT_KEYS: [&str; 5] = [
    "expert_count",
    "expert_used_count",
    "expert_group_count",
    "expert_group_used_count",
    "expert_shared_feed_forward_length",
];
/// The upper bound on `block_count`, which is the length of each per-layer list.
const MAX_BLOCK_COUNT: usize = 4096;

impl MetadataTranslator<'_> {
    /// `tensors` names the tensors that imply further settings.
    pub(super) fn translate_common_keys(&mut self, tensors: &TensorTable) -> Result<()> {
        self.translate_layer_count()?;
        self.translate_sizes(tensors)?;
        self.translate_attention()?;
        self.translate_rope()?;

        // Some converters write these keys as 0 for models that lack the feature.
        for key in EXPERT_KEYS {
            self.expect_default(key, 0)?;
        }
        Ok(())
    }

    fn translate_layer_count(&mut self) -> Result<()> {
        let block_count: usize = self.require_key("block_count")?;
        if !(1..=MAX_BLOCK_COUNT).contains(&block_count) {
            return Err(self.make_unsupported_error("block_count", format!("a count from 1 to {MAX_BLOCK_COUNT}")));
        }
        let mtp_layer_count = self.read_key("nextn_predict_layers")?.unwrap_or(0);
        if mtp_layer_count >= block_count {
            return Err(self.make_unsupported_error("nextn_predict_layers", "fewer than block_count"));
        }
        if mtp_layer_count > 0 {
            self.set_config_value("num_nextn_predict_layers", mtp_layer_count);
        }
        self.layer_count = block_count - mtp_layer_count;
        self.set_config_value("num_hidden_layers", self.layer_count);
        Ok(())
    }

    fn translate_sizes(&mut self, tensors: &TensorTable) -> Result<()> {
        let gguf = self.gguf;
        let get_name = |role| tensors.get_gguf_name(TensorId::global(role)).expect("a GGUF family names this tensor");
        let find_tensor = |name: &str| gguf.tensors.iter().find(|tensor| tensor.name == name);
        let embedding_name = get_name(TensorRole::Embedding) + ".weight";
        let lm_head_name = get_name(TensorRole::LmHead) + ".weight";

        let embedding_row_count = find_tensor(&embedding_name).and_then(|tensor| tensor.shape.first().copied());
        let Some(vocab_size) = self.read_key("vocab_size")?.or(embedding_row_count) else {
            return Err(gguf.make_error(format!("tensor {embedding_name} is missing")));
        };
        let has_attention_bias = self.has_layer_tensor("attn_q.bias") || self.has_layer_tensor("attn_qkv.bias");
        self.set_config_value("vocab_size", vocab_size);
        self.set_config_value("tie_word_embeddings", find_tensor(&lm_head_name).is_none());
        self.set_config_value("attention_bias", has_attention_bias);
        self.set_config_value("mlp_bias", self.has_layer_tensor("ffn_up.bias"));
        self.set_config_value("hidden_act", "silu");

        if let Some(intermediate_size) = self.read_common_size("feed_forward_length")? {
            self.set_config_value("intermediate_size", intermediate_size);
        }
        self.copy_key::<usize>("context_length", "max_position_embeddings")?;
        // Some converters store an RMSNorm's epsilon under LayerNorm's key, which the architecture must then read.
        if self.has_key(RMS_EPSILON_KEY) || !self.has_key(LAYER_NORM_EPSILON_KEY) {
            self.copy_key::<f64>(RMS_EPSILON_KEY, "rms_norm_eps")?;
        }
        self.require_default("pooling_type", 0)
    }

    fn translate_attention(&mut self) -> Result<()> {
        let hidden_size: usize = self.copy_key("embedding_length", "hidden_size")?;
        let head_count = self.read_common_size("attention.head_count")?.unwrap_or(0);
        let Some(default_head_dim) = hidden_size.checked_div(head_count) else {
            return Err(self.make_unsupported_error("attention.head_count", "a positive count"));
        };
        let kv_head_count = self.read_common_size("attention.head_count_kv")?.unwrap_or(head_count);
        self.head_dim = self.read_key("attention.key_length")?.unwrap_or(default_head_dim);

        self.set_config_value("num_attention_heads", head_count);
        self.set_config_value("num_key_value_heads", kv_head_count);
        self.set_config_value("head_dim", self.head_dim);
        self.expect_default("attention.value_length", self.head_dim)?;
        self.expect_default("rope.dimension_count", self.head_dim)?;
        self.require_default("attention.causal", true)
    }

    /// Returns the largest value of a size that may be given for each layer. Unequal values are unusual.
    fn read_common_size(&mut self, key: &'static str) -> Result<Option<usize>> {
        let sizes = self.read_layer_values::<usize>(key)?.unwrap_or_default();
        if sizes.iter().any(|&size| size != sizes[0]) {
            self.unusual_keys.push(UnusualKey { key, expected: "the same value for every layer".into() });
        }
        Ok(sizes.into_iter().max())
    }

    /// Llama 3's RoPE scaling has no keys. It is stored as a tensor of frequency divisors.
    fn translate_rope(&mut self) -> Result<()> {
        let theta = self.read_key("rope.freq_base")?.unwrap_or(DEFAULT_ROPE_THETA);
        let mut parameters = json!({"rope_type": "default", "rope_theta": theta});
        let factor = self.read_nonzero_key("rope.scaling.factor")?.or(self.read_nonzero_key("rope.scale_linear")?);
        let original_length =
            self.read_key::<usize>("rope.scaling.original_context_length")?.filter(|&length| length != 0);
        let yarn_parameters = [
            ("original_max_position_embeddings", json!(original_length)),
            ("beta_fast", json!(self.read_nonzero_key("rope.scaling.yarn_beta_fast")?)),
            ("beta_slow", json!(self.read_nonzero_key("rope.scaling.yarn_beta_slow")?)),
            ("truncate", json!(self.read_key::<bool>("rope.scaling.yarn_truncate")?)),
        ];

        // A factor without a type is linear scaling, and a type without a factor has no effect.
        let scaling_type = self.read_key("rope.scaling.type")?.unwrap_or(String::from("linear"));
        match (scaling_type.as_str(), factor) {
            ("none", _) | ("linear" | "yarn", None) => {}
            ("linear" | "yarn", Some(factor)) => {
                parameters["rope_type"] = json!(scaling_type);
                parameters["factor"] = json!(factor);
                for (key, value) in yarn_parameters {
                    if scaling_type == "yarn" && !value.is_null() {
                        parameters[key] = value;
                    }
                }
            }
            _ => {
                self.unusual_keys.push(UnusualKey { key: "rope.scaling.type", expected: "none, linear or yarn".into() })
            }
        }
        // Under YaRN, llama.cpp replaces this factor with one that it derives from the scaling factor.
        if parameters["rope_type"] == "yarn" {
            self.read_key::<f64>("rope.scaling.yarn_attn_factor")?;
        } else {
            self.require_default("rope.scaling.yarn_attn_factor", 1.0)?;
        }
        self.set_config_value("rope_parameters", parameters);

        // Most architectures treat this key as informational, so only its type is checked here.
        self.read_key::<bool>("rope.scaling.finetuned")?;
        self.expect_default("rope.scaling.attn_factor", 1.0)?;
        self.require_default("rope.scaling.yarn_ext_factor", 1.0)
    }
}
