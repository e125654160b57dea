//! Translates the metadata of multi-head latent attention.

use lowbit_formats::Result;
use serde_json::json;

use super::MetadataTranslator;

/// The factor by which llama.cpp's converter multiplies YaRN's `mscale_all_dim`.
pub const YARN_LOG_MULTIPLIER_SCALE: f64 = 0.1;

impl MetadataTranslator<'_> {
    pub fn translate_mla(&mut self) -> Result<()> {
        // The plain keys give the sizes of the cached latent, unless the file is too old to have the `_mla` keys.
        let value_length: usize = self.require_key("attention.value_length")?;
        let qk_head_dim = self.read_key("attention.key_length_mla")?.unwrap_or(self.head_dim);
        let v_head_dim = self.read_key("attention.value_length_mla")?.unwrap_or(value_length);
        let qk_rope_head_dim: usize = self.copy_key("rope.dimension_count", "qk_rope_head_dim")?;
        if qk_rope_head_dim >= qk_head_dim {
            return Err(self.make_unsupported_error("rope.dimension_count", format!("fewer than {qk_head_dim}")));
        }
        let q_lora_rank = self.read_key::<usize>("attention.q_lora_rank")?.filter(|&rank| rank != 0);

        self.copy_key::<usize>("attention.kv_lora_rank", "kv_lora_rank")?;
        self.set_config_value("q_lora_rank", q_lora_rank);
        self.set_config_value("qk_nope_head_dim", qk_head_dim - qk_rope_head_dim);
        self.set_config_value("v_head_dim", v_head_dim);

        // GGUF has no key for `mscale`, which equals `mscale_all_dim` in every published model.
        let log_multiplier = self.read_nonzero_key("rope.scaling.yarn_log_multiplier")?;
        let parameters = self.get_rope_parameters_mut();
        if let Some(log_multiplier) = log_multiplier.filter(|_| parameters["rope_type"] == "yarn") {
            for key in ["mscale", "mscale_all_dim"] {
                parameters[key] = json!(log_multiplier / YARN_LOG_MULTIPLIER_SCALE);
            }
        }
        Ok(())
    }
}
