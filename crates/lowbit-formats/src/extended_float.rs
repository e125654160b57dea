//! Non-finite numbers in JSON, which has no syntax for them.
//!
//! Python writes the bare tokens `Infinity`, `-Infinity` and `NaN`, and transformers 5 writes `{"__float__": "NaN"}`.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer};

const NON_FINITE_TOKENS: [&str; 3] = ["Infinity", "-Infinity", "NaN"];

/// A number from [`read_json`](crate::files::read_json) that may be infinite or NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExtendedFloat(pub f64);

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number, Infinity, -Infinity or NaN")]
enum JsonFloat {
    Finite(f64),
    Tagged {
        #[serde(rename = "__float__")]
        value: NonFinite,
    },
}

#[derive(Deserialize)]
enum NonFinite {
    Infinity,
    #[serde(rename = "-Infinity")]
    NegativeInfinity,
    #[serde(rename = "NaN")]
    Nan,
}

impl<'de> Deserialize<'de> for ExtendedFloat {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self(match JsonFloat::deserialize(deserializer)? {
            JsonFloat::Finite(value) => value,
            JsonFloat::Tagged { value: NonFinite::Infinity } => f64::INFINITY,
            JsonFloat::Tagged { value: NonFinite::NegativeInfinity } => f64::NEG_INFINITY,
            JsonFloat::Tagged { value: NonFinite::Nan } => f64::NAN,
        }))
    }
}

/// Rewrites each of Python's bare tokens in `json`, outside strings, to transformers' tagged object.
pub(crate) fn tag_non_finite_floats(json: &str) -> Cow<'_, str> {
    if !NON_FINITE_TOKENS.iter().any(|token| json.contains(token)) {
        return json.into();
    }

    let mut output = String::with_capacity(json.len());
    let mut is_in_string = false;
    let mut is_escaped = false;
    let mut characters = json.chars();
    loop {
        let remainder = characters.as_str();
        if !is_in_string && let Some(token) = NON_FINITE_TOKENS.iter().find(|token| remainder.starts_with(**token)) {
            output.extend([r#"{"__float__":""#, *token, r#""}"#]);
            characters = remainder[token.len()..].chars();
            continue;
        }
        let Some(character) = characters.next() else { return output.into() };
        is_in_string ^= character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        output.push(character);
    }
}
