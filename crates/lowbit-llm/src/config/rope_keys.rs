//! The forms of a config's RoPE keys that differ between families.

use lowbit_formats::{ConfigReader, Result};
use serde_json::{Map, Value, json};

use super::decoder_config::{FULL_ATTENTION, SLIDING_ATTENTION};
use super::rope::{
    LONGROPE_TYPE, MROPE_KEY, PARTIAL_ROTARY_KEY, PROPORTIONAL_TYPE, make_rope_type_error, read_rope_type,
};

/// Rejects the RoPE parameters that only some families implement, unless `extra_keys` names them:
/// `partial_rotary_factor`, `mrope_section` and the type `longrope`.
pub fn reject_unimplemented_rope(model_reader: &ConfigReader, extra_keys: &[&str]) -> Result<()> {
    let objects = ["rope_parameters", "rope_scaling"].into_iter().filter_map(|key| model_reader.values.get(key));
    let objects = objects.filter_map(Value::as_object);
    let layer_type_objects = objects.clone().flat_map(Map::values).filter_map(Value::as_object);

    for values in objects.chain(layer_type_objects) {
        let reader = ConfigReader { values, ..*model_reader };
        let rope_type = read_rope_type(&reader)?;
        if rope_type == LONGROPE_TYPE && !extra_keys.contains(&LONGROPE_TYPE) {
            return Err(make_rope_type_error(&reader, &rope_type));
        }
        if values.contains_key(MROPE_KEY) && !extra_keys.contains(&MROPE_KEY) {
            return Err(reader.make_error(format!("{MROPE_KEY} is not supported with this model_type")));
        }
        if rope_type != PROPORTIONAL_TYPE && !extra_keys.contains(&PARTIAL_ROTARY_KEY) {
            reader.require_default(PARTIAL_ROTARY_KEY, 1.0)?;
        }
    }
    Ok(())
}

/// Returns the config with `rope_parameters` set for both layer types. In older configs, `rope_scaling` applies only
/// to full attention. `sliding_theta` is the default theta of sliding-window layers, if it is not `rope_theta`.
pub fn split_rope_by_layer_type(reader: &ConfigReader, sliding_theta: Option<f64>) -> Result<Map<String, Value>> {
    let parameters = reader.get::<Map<_, _>>("rope_parameters")?.unwrap_or_default();
    if parameters.keys().any(|key| key != FULL_ATTENTION && key != SLIDING_ATTENTION) {
        return Err(reader.make_unsupported_error("rope_parameters"));
    }
    let parameters = ConfigReader { values: &parameters, ..*reader };

    let mut full = parameters.get::<Map<_, _>>(FULL_ATTENTION)?.unwrap_or_default();
    full.extend(reader.get::<Map<_, _>>("rope_scaling")?.unwrap_or_default());
    let mut sliding = parameters.get::<Map<_, _>>(SLIDING_ATTENTION)?.unwrap_or_default();
    if let Some(theta) = sliding_theta {
        sliding.entry("rope_theta").or_insert(json!(theta));
    }
    Ok(replace_rope_parameters(reader, json!({ FULL_ATTENTION: full, SLIDING_ATTENTION: sliding })))
}

/// Reads `rope_scaling` if it has any keys, or else `rope_parameters`.
pub fn read_rope_parameters(reader: &ConfigReader) -> Result<Option<Map<String, Value>>> {
    let rope_scaling = reader.get::<Map<_, _>>("rope_scaling")?.filter(|values| !values.is_empty());
    Ok(rope_scaling.or(reader.get("rope_parameters")?))
}

/// Returns the config with `parameters` instead of its `rope_parameters` and `rope_scaling`.
pub fn replace_rope_parameters(reader: &ConfigReader, parameters: Value) -> Map<String, Value> {
    let mut values = reader.values.clone();
    values.remove("rope_scaling");
    values.insert("rope_parameters".into(), parameters);
    values
}
