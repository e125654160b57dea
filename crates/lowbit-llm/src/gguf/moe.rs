//! Translates the metadata of a mixture of experts (MoE).

use lowbit_formats::Result;

use super::MetadataTranslator;

/// The value of `expert_gating_func` for softmax routing.
pub const SOFTMAX_GATING: u32 = 1;
/// The value of `expert_gating_func` for sigmoid routing.
pub const SIGMOID_GATING: u32 = 2;

impl MetadataTranslator<'_> {
    pub fn has_experts(&mut self) -> Result<bool> {
        Ok(self.read_nonzero_key("expert_count")?.is_some())
    }

    /// Translates an MoE with normalized softmax routing, and sets the family to `model_type`.
    pub fn translate_moe(&mut self, model_type: &str, expert_count_key: &str) -> Result<()> {
        self.set_config_value("model_type", model_type);
        self.copy_key::<usize>("expert_count", expert_count_key)?;
        self.copy_key::<usize>("expert_used_count", "num_experts_per_tok")?;
        self.require_default("expert_gating_func", SOFTMAX_GATING)?;
        self.require_default("expert_weights_norm", true)
    }

    /// Translates an MoE with group-limited sigmoid routing and shared experts to DeepSeek-V3's config keys.
    pub fn translate_sigmoid_moe(&mut self) -> Result<()> {
        // The converter omits the key if the config does. Only sigmoid routing has a selection bias.
        let default_gating = if self.has_layer_tensor("exp_probs_b.bias") { SIGMOID_GATING } else { SOFTMAX_GATING };
        if self.read_key("expert_gating_func")?.unwrap_or(default_gating) != SIGMOID_GATING {
            return Err(self.make_unsupported_error("expert_gating_func", "2, which is sigmoid routing"));
        }
        self.copy_key::<usize>("expert_count", "n_routed_experts")?;
        self.copy_key::<usize>("expert_used_count", "num_experts_per_tok")?;
        self.copy_key::<usize>("expert_feed_forward_length", "moe_intermediate_size")?;
        self.copy_optional_key("expert_shared_count", "n_shared_experts", 0)?;
        self.copy_optional_key("leading_dense_block_count", "first_k_dense_replace", 0)?;
        self.copy_optional_key("expert_weights_norm", "norm_topk_prob", false)?;

        for (key, config_key) in [("expert_group_count", "n_group"), ("expert_group_used_count", "topk_group")] {
            let count = self.read_key::<usize>(key)?.unwrap_or(0).max(1);
            self.set_config_value(config_key, count);
        }
        let scaling_factor = self.read_nonzero_key("expert_weights_scale")?.unwrap_or(1.0);
        self.set_config_value("routed_scaling_factor", scaling_factor);
        Ok(())
    }
}
