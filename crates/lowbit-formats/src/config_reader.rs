//! Typed access to a JSON object in `config.json`, with errors that name the key.

use std::fmt::Display;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::WithContext;
use crate::{Error, Result};

/// The upper bound on a size or count. It exceeds any real model's, and the product of two cannot overflow.
const MAX_SIZE: usize = 1 << 28;

/// Reads the values of one JSON object. Every getter treats `null` as an absent key.
#[derive(Clone, Copy)]
pub struct ConfigReader<'a> {
    /// The file that error messages name.
    pub path: &'a Path,
    /// The object's fields.
    pub values: &'a Map<String, Value>,
}

impl ConfigReader<'_> {
    /// Creates an error that names the config file.
    pub fn make_error(&self, message: impl Display) -> Error {
        Error::file(self.path, message)
    }

    /// Creates an error that reports the value of `key` as unsupported.
    pub fn make_unsupported_error(&self, key: &str) -> Error {
        self.make_error(format!("{key} {} is not supported", self.values.get(key).unwrap_or(&Value::Null)))
    }

    /// Deserializes the value of `key`, or returns `None` if the key is absent.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        Option::<T>::deserialize(value).with_context(self.path, key)
    }

    /// Returns the boolean `key`, or `false` if the key is absent.
    pub fn get_flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// Returns the size or count `key`, which must be from 1 to 2^28.
    pub fn get_size(&self, key: &str) -> Result<Option<usize>> {
        match self.get(key)? {
            Some(size) if !(1..=MAX_SIZE).contains(&size) => {
                Err(self.make_error(format!("{key} must be from 1 to {MAX_SIZE}, not {size}")))
            }
            size => Ok(size),
        }
    }

    /// Returns the number `key`, which must be greater than zero.
    pub fn get_positive_float(&self, key: &str) -> Result<Option<f64>> {
        match self.get(key)? {
            Some(value) if value <= 0.0 => Err(self.make_error(format!("{key} must be positive, not {value}"))),
            value => Ok(value),
        }
    }

    /// Reads `key` with `getter`, such as [`Self::get_size`], and returns an error if the key is absent.
    pub fn require<T>(&self, key: &str, getter: impl Fn(&Self, &str) -> Result<Option<T>>) -> Result<T> {
        getter(self, key)?.ok_or_else(|| self.make_error(format!("{key} is missing")))
    }

    /// Reads a list with one of the two `type_names` for each layer, and returns whether each is the second name.
    pub fn get_layer_types(&self, key: &str, type_names: [&str; 2], layer_count: usize) -> Result<Option<Vec<bool>>> {
        let Some(layer_types) = self.get::<Vec<String>>(key)? else { return Ok(None) };
        if layer_types.len() != layer_count {
            return Err(self.make_error(format!("{key} has {} entries for {layer_count} layers", layer_types.len())));
        }
        match layer_types.iter().find(|name| !type_names.contains(&name.as_str())) {
            Some(name) => Err(self.make_error(format!("{key} has {name:?}, which is not supported"))),
            None => Ok(Some(layer_types.iter().map(|name| name == type_names[1]).collect())),
        }
    }

    /// Returns an error unless `key` is absent or equals `default`.
    pub fn require_default(&self, key: &str, default: impl Into<Value>) -> Result<()> {
        let default = default.into();
        match self.values.get(key) {
            None | Some(Value::Null) => Ok(()),
            Some(value) if *value == default || value.as_f64().is_some_and(|number| default == number) => Ok(()),
            Some(_) => Err(self.make_unsupported_error(key)),
        }
    }
}
