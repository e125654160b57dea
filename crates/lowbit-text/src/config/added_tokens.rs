//! Merges the added and special tokens of the configuration files into those of `tokenizer.json`, as transformers does.

use std::collections::{BTreeMap, HashMap, HashSet};

use lowbit_formats::files::read_optional_json;
use lowbit_formats::{InFile, Result};
use serde::Deserialize;
use serde_json::Value;

use super::{JsonObject, TokenizerConfig, get_token_text};

const ADDED_TOKENS_FILE: &str = "added_tokens.json";

/// A serialized `AddedToken` of transformers.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ConfigToken {
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    /// By default, only tokens that are not special are matched after normalization.
    normalized: Option<bool>,
    special: bool,
}

impl ConfigToken {
    /// Writes the token's text and options to `entry`, an element of `added_tokens`.
    fn write_entry(&self, entry: &mut JsonObject) {
        let flags = [
            ("single_word", self.single_word),
            ("lstrip", self.lstrip),
            ("rstrip", self.rstrip),
            ("normalized", self.normalized.unwrap_or(!self.special)),
            ("special", self.special),
        ];
        entry.insert("content".into(), self.content.as_str().into());
        entry.extend(flags.map(|(name, is_set)| (name.into(), is_set.into())));
    }
}

/// The `added_tokens` of a `tokenizer.json`, indexed by their text.
struct AddedTokenList<'a> {
    entries: &'a mut Vec<JsonObject>,
    indices: HashMap<String, usize>,
}

impl<'a> AddedTokenList<'a> {
    fn new(entries: &'a mut Vec<JsonObject>) -> Self {
        let texts =
            entries.iter().enumerate().filter_map(|(index, entry)| Some((entry.get("content")?.as_str()?, index)));
        Self { indices: texts.map(|(text, index)| (text.into(), index)).collect(), entries }
    }

    fn find_entry(&mut self, text: &str) -> Option<&mut JsonObject> {
        self.indices.get(text).map(|&index| &mut self.entries[index])
    }

    fn push_token(&mut self, token: &ConfigToken) {
        // The tokenizer ignores this ID. It uses the one in its model's vocabulary, or else the next free one.
        let mut entry = JsonObject::from_iter([("id".into(), 0.into()), ("control".into(), false.into())]);
        token.write_entry(&mut entry);
        self.indices.insert(token.content.clone(), self.entries.len());
        self.entries.push(entry);
    }
}

impl TokenizerConfig {
    /// Updates `entries`, the `added_tokens` of `tokenizer.json`, and appends the tokens that it lacks.
    pub(super) fn merge_added_tokens(&self, entries: &mut Vec<JsonObject>) -> Result<()> {
        let mut list = AddedTokenList::new(entries);
        let named_tokens: HashSet<&str> = self.get_special_tokens().into_values().collect();

        for mut token in self.read_declared_tokens()?.into_values() {
            let is_named = named_tokens.contains(token.content.as_str());
            match list.find_entry(&token.content) {
                // `tokenizer.json` takes precedence over the legacy `added_tokens.json`.
                Some(_) if self.is_legacy() => {}
                Some(entry) => {
                    let previous_entry = entry.clone();
                    token.write_entry(entry);
                    if is_named && *entry != previous_entry {
                        entry["special"] = true.into();
                    }
                }
                None => {
                    token.normalized.get_or_insert(!token.special);
                    token.special |= is_named;
                    list.push_token(&token);
                }
            }
        }

        for value in self.list_special_token_values() {
            let Some(text) = get_token_text(value).filter(|text| !text.is_empty()) else { continue };
            if list.find_entry(text).is_none() {
                let token = if value.is_object() { self.parse_value(value)? } else { ConfigToken::default() };
                list.push_token(&ConfigToken { content: text.into(), special: true, ..token });
            }
        }
        Ok(())
    }

    /// Reads the text of each token that has a declared ID.
    pub fn read_declared_token_texts(&self) -> Result<BTreeMap<u32, String>> {
        Ok(self.read_declared_tokens()?.into_iter().map(|(id, token)| (id, token.content)).collect())
    }

    /// Reads the tokens of `added_tokens_decoder`, or else of `added_tokens.json`, by their declared IDs.
    fn read_declared_tokens(&self) -> Result<BTreeMap<u32, ConfigToken>> {
        if let Some(tokens) = self.settings.get("added_tokens_decoder") {
            return self.parse_value(tokens);
        }

        let special_tokens: HashSet<&str> = self.list_special_token_values().filter_map(get_token_text).collect();
        let ids: Option<BTreeMap<String, u32>> = read_optional_json(&self.model_directory.join(ADDED_TOKENS_FILE))?;
        let tokens = ids.into_iter().flatten().map(|(content, id)| {
            (id, ConfigToken { special: special_tokens.contains(content.as_str()), content, ..ConfigToken::default() })
        });
        Ok(tokens.collect())
    }

    fn parse_value<'a, T: Deserialize<'a>>(&self, value: &'a Value) -> Result<T> {
        let parsed = serde_path_to_error::deserialize(value).map_err(|error| format!("invalid added token: {error}"));
        parsed.in_file(&self.path)
    }
}
