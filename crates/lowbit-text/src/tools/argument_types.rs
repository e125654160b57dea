//! Finds the types that a schema allows for an argument, for formats in which a string has no quotes.

use std::collections::HashSet;

use serde_json::Value;

use crate::format::JsonType;

/// Returns the types that the schema `parameters` allows for the argument `key`, or all types if it names none.
pub fn find_argument_types(parameters: &Value, key: &str) -> Vec<JsonType> {
    let objects = list_alternatives(vec![parameters], parameters);
    let properties =
        objects.iter().filter_map(|object| object["properties"].get(key).or(object.get("additionalProperties")));

    let mut types = Vec::new();
    for schema in list_alternatives(properties.collect(), parameters) {
        let names = schema["type"].as_array().into_iter().flatten().chain([&schema["type"]]);
        types.extend(names.filter_map(|name| JsonType::from_schema_name(name.as_str()?)));
        let constants = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
        types.extend(constants.map(JsonType::from_value));
    }
    JsonType::ALL.into_iter().filter(|json_type| types.is_empty() || types.contains(json_type)).collect()
}

/// Returns `schemas` and every subschema that they compose or reference. Each reference into `root` is followed once.
fn list_alternatives<'a>(mut schemas: Vec<&'a Value>, root: &'a Value) -> Vec<&'a Value> {
    let mut visited_references = HashSet::new();
    let mut index = 0;
    while let Some(&schema) = schemas.get(index) {
        schemas.extend(["allOf", "anyOf", "oneOf"].iter().filter_map(|keyword| schema[keyword].as_array()).flatten());
        let reference = schema["$ref"].as_str().filter(|&reference| visited_references.insert(reference));
        schemas.extend(reference.and_then(|reference| root.pointer(reference.strip_prefix('#')?)));
        index += 1;
    }
    schemas
}
