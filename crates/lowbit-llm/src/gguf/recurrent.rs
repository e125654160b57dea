//! Translates the metadata of models that interleave recurrent layers and attention.

use lowbit_compute::ValueHeadOrder;
use lowbit_formats::Result;

use super::MetadataTranslator;
use crate::config::{GATED_DELTA_KEYS, GATED_DELTA_LAYER_TYPES, Mamba2Keys, ScanKeys};
use crate::spec::{ModelSpec, RecurrentSpec, TokenMixer};

impl MetadataTranslator<'_> {
    /// Translates layers whose value heads are in transformers' order.
    pub fn translate_gated_delta(&mut self) -> Result<()> {
        self.translate_scan(&GATED_DELTA_KEYS)?;
        let interval = self.read_key::<usize>("full_attention_interval")?;
        self.set_config_value("full_attention_interval", interval);
        if let Some(is_recurrent) = self.read_layer_values("attention.recurrent_layers")? {
            self.set_layer_types("layer_types", GATED_DELTA_LAYER_TYPES, &is_recurrent);
        }
        self.translate_partial_rope(1.0)
    }

    /// Translates layers in which value head `j` uses key head `j % key_head_count`, and whose RoPE is multimodal.
    pub fn translate_tiled_gated_delta(&mut self) -> Result<()> {
        // The sections assign frequencies to the axes of an image. Text has the same position on every axis.
        self.read_key::<Vec<i64>>("rope.dimension_sections")?;
        self.adjust_spec = Some(tile_value_heads);
        self.translate_gated_delta()
    }

    /// Translates Mamba-2 to the config keys that `keys` names.
    pub fn translate_mamba2(&mut self, keys: &Mamba2Keys) -> Result<()> {
        self.set_config_value(keys.convolution_bias, self.has_layer_tensor("ssm_conv1d.bias"));
        self.set_config_value(keys.projection_bias, self.has_layer_tensor("ssm_in.bias"));
        self.translate_scan(&keys.sizes)
    }

    /// Returns whether each layer has the block whose size is `key`. A layer without that block has a size of 0.
    pub fn read_layer_presence(&mut self, key: &str) -> Result<Vec<bool>> {
        let sizes = self.read_layer_values::<usize>(key)?.unwrap_or_default();
        match sizes.iter().max() {
            Some(&max_size) if sizes.iter().all(|&size| size == 0 || size == max_size) => {
                Ok(sizes.iter().map(|&size| size > 0).collect())
            }
            _ => Err(self.make_unsupported_error(key, "one size for the layers that have the block, and 0 for others")),
        }
    }

    fn translate_scan(&mut self, keys: &ScanKeys) -> Result<()> {
        self.copy_key::<usize>("ssm.conv_kernel", keys.convolution_width.0)?;
        self.copy_key::<usize>("ssm.state_size", keys.key_head_dim.0)?;
        self.copy_key::<usize>("ssm.group_count", keys.key_head_count.0)?;
        let value_head_count: usize = self.copy_key("ssm.time_step_rank", keys.value_head_count.0)?;
        let value_size: usize = self.require_key("ssm.inner_size")?;
        let Some(value_head_dim) =
            value_size.checked_div(value_head_count).filter(|_| value_size.is_multiple_of(value_head_count))
        else {
            return Err(self.make_unsupported_error("ssm.time_step_rank", "a count that divides ssm.inner_size"));
        };
        self.set_config_value(keys.value_head_dim.0, value_head_dim);
        Ok(())
    }
}

pub fn tile_value_heads(spec: &mut ModelSpec) {
    for sublayer in spec.layers.iter_mut().flat_map(|layer| &mut layer.token_mixer) {
        if let TokenMixer::Recurrent(RecurrentSpec::GatedDelta(delta)) = &mut sublayer.body {
            delta.head_order = ValueHeadOrder::Tiled;
        }
    }
}
