//! Reads the list of a hybrid model's layer types.

use lowbit_formats::{ConfigReader, Result};

use super::decoder_config::{DecoderConfig, FULL_ATTENTION};

/// The type of a layer with a scan: Mamba-2 or the gated delta rule.
pub const LINEAR_ATTENTION: &str = "linear_attention";
/// The type of a layer with a gated short convolution.
pub const SHORT_CONV: &str = "conv";
/// The type of a layer that is only a dense MLP.
pub const MLP_LAYER: &str = "mlp";
/// The type of a layer that is only a mixture of experts.
pub const MOE_LAYER: &str = "moe";

/// The types of layer that have a single block, each with its symbol in a pattern such as `M-M*E`.
const BLOCK_TYPES: [(char, &str); 4] =
    [('M', LINEAR_ATTENTION), ('*', FULL_ATTENTION), ('-', MLP_LAYER), ('E', MOE_LAYER)];
const BLOCK_TYPES_KEY: &str = "layers_block_type";

/// Reads `num_hidden_layers`, which a config may omit if it lists its blocks.
pub(super) fn read_layer_count(reader: &ConfigReader) -> Result<usize> {
    match reader.values.get(BLOCK_TYPES_KEY).and_then(|types| types.as_array()) {
        Some(types) if !types.is_empty() => Ok(reader.get_size("num_hidden_layers")?.unwrap_or(types.len())),
        _ => reader.require("num_hidden_layers", ConfigReader::get_size),
    }
}

impl DecoderConfig<'_> {
    /// Reads the list `key`, which has one of `type_names` for each layer. Older names map as they do in transformers.
    pub fn read_layer_types(&self, key: &str, type_names: &[&'static str]) -> Result<Option<Vec<&'static str>>> {
        let reader = &self.reader;
        let Some(names) = reader.get::<Vec<String>>(key)? else { return Ok(None) };
        if names.len() != self.layer_count {
            return Err(reader.make_error(format!(
                "{key} has {} entries for {} layers",
                names.len(),
                self.layer_count
            )));
        }

        let find_type = |name: &String| {
            let current_name = match name.as_str() {
                "mamba" => LINEAR_ATTENTION,
                "attention" => FULL_ATTENTION,
                name => name,
            };
            let layer_type = type_names.iter().copied().find(|&type_name| type_name == current_name);
            layer_type.ok_or_else(|| reader.make_error(format!("{key} has {name:?}, which is not supported")))
        };
        names.iter().map(find_type).collect::<Result<_>>().map(Some)
    }

    /// Reads the type of each layer of a model whose layers have a single block, from a list or else from a pattern.
    pub fn read_block_types(&self) -> Result<Vec<&'static str>> {
        const PATTERN_KEY: &str = "hybrid_override_pattern";
        let list_key = self.select_key("layer_types", BLOCK_TYPES_KEY);
        if let Some(layer_types) = self.read_layer_types(list_key, &BLOCK_TYPES.map(|(_, name)| name))? {
            return Ok(layer_types);
        }

        let pattern: String = self.reader.require(PATTERN_KEY, ConfigReader::get)?;
        let find_type = |symbol| BLOCK_TYPES.into_iter().find_map(|(known, name)| (known == symbol).then_some(name));
        let layer_types: Option<Vec<_>> = pattern.chars().map(find_type).collect();
        layer_types.filter(|layer_types| layer_types.len() == self.layer_count).ok_or_else(|| {
            let message =
                format!("{PATTERN_KEY} must have one of M, *, - and E for each of {} layers", self.layer_count);
            self.reader.make_error(message)
        })
    }
}
