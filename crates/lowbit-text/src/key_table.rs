//! What lowbit does with each key of a configuration file.

use lowbit_formats::{ConfigReader, Result};
use serde_json::{Map, Value};

/// Classifies every key that transformers reads from one kind of file. Keys that it does not read have no effect.
pub struct KeyTable {
    /// The keys that lowbit implements.
    pub applied: &'static [&'static str],
    /// The keys that change the output unless they are null or have their neutral value. Any other value is an error.
    pub unsupported: &'static [UnsupportedKey],
    /// The keys that cannot change the output.
    pub inert: &'static [&'static str],
}

/// A setting that lowbit does not implement.
pub struct UnsupportedKey {
    name: &'static str,
    /// The JSON value that disables the setting.
    neutral_json: &'static str,
    /// What the setting enables, for the error message.
    feature: &'static str,
}

impl UnsupportedKey {
    pub const fn new(name: &'static str, neutral_json: &'static str, feature: &'static str) -> Self {
        Self { name, neutral_json, feature }
    }
}

impl KeyTable {
    /// Returns an error that names the first unsupported setting that `reader` enables.
    pub fn reject_unsupported_keys(&self, reader: ConfigReader) -> Result<()> {
        for UnsupportedKey { name, neutral_json, feature } in self.unsupported {
            let neutral_value: Value = neutral_json.parse().expect("the table's values are valid JSON");
            if reader.require_default(name, neutral_value).is_err() {
                let value = &reader.values[*name];
                let message = format!("{name} {value} is not supported, because lowbit does not implement {feature}");
                return Err(reader.make_error(message));
            }
        }
        Ok(())
    }

    /// Returns the entries of `values` that are applied and not null.
    pub fn select_applied_entries(&self, values: &Map<String, Value>) -> Map<String, Value> {
        let entries = values.iter().filter(|(name, value)| self.applied.contains(&name.as_str()) && !value.is_null());
        entries.map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    /// Logs the names of the keys of `reader` that the table does not list.
    pub fn log_unknown_keys(&self, reader: ConfigReader) {
        for name in reader.values.keys().filter(|name| !self.contains_key(name)) {
            tracing::debug!(path = %reader.path.display(), name, "ignoring a key that is not a known setting");
        }
    }

    fn contains_key(&self, name: &str) -> bool {
        self.applied.contains(&name)
            || self.inert.contains(&name)
            || self.unsupported.iter().any(|key| key.name == name)
    }
}

#[test]
fn tables_classify_every_key_that_transformers_reads() {
    let path = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures/text/setting_keys.json");
    let fixture: std::collections::BTreeMap<String, Vec<String>> = lowbit_formats::files::read_json(&path).unwrap();
    let tables = [
        ("generation_config.json", &crate::generation_config::GENERATION_KEYS),
        ("tokenizer_config.json", &crate::config::TOKENIZER_KEYS),
    ];

    for (file_name, table) in tables {
        let missing_names = Vec::from_iter(fixture[file_name].iter().filter(|name| !table.contains_key(name)));
        assert!(!fixture[file_name].is_empty() && missing_names.is_empty(), "{file_name}: {missing_names:?}");
    }
}
