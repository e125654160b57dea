//! The measurements of sensitivity estimation, as its resume checkpoint stores them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// For each matrix, by module name, the KL divergence that quantizing only that matrix to NF3 would add.
pub type Sensitivities = BTreeMap<String, f32>;

#[derive(Default, Serialize, Deserialize)]
pub struct SensitivityState {
    #[serde(rename = "layers")]
    pub completed_layer_count: usize,
    pub errors: Vec<MatrixError>,
    /// The origin of the error in each probe's hidden states.
    pub probes: Vec<MatrixGroup>,
    /// The final result. Once it is set, the other fields are empty.
    #[serde(rename = "harms")]
    pub sensitivities: Option<Sensitivities>,
}

/// The error that quantizing one matrix adds to the residual stream. It is serialized as a three-element array.
#[derive(Clone, Serialize, Deserialize)]
#[serde(from = "StoredMatrixError", into = "StoredMatrixError")]
pub struct MatrixError {
    pub matrix_name: String,
    pub group: MatrixGroup,
    /// The mean squared error, relative to the mean square of the hidden states.
    pub relative_mse: f32,
}

type StoredMatrixError = (String, MatrixGroup, f32);

impl From<StoredMatrixError> for MatrixError {
    fn from((matrix_name, group, relative_mse): StoredMatrixError) -> Self {
        Self { matrix_name, group, relative_mse }
    }
}

impl From<MatrixError> for StoredMatrixError {
    fn from(error: MatrixError) -> Self {
        (error.matrix_name, error.group, error.relative_mse)
    }
}

/// The matrices of one kind in one layer: a single matrix, or the same projection of every routed expert.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct MatrixGroup {
    #[serde(rename = "layer")]
    pub layer_index: usize,
    /// The module name without its layer and expert indices.
    pub kind: String,
}

impl MatrixGroup {
    pub fn new(layer_index: usize, matrix_name: &str) -> Self {
        Self { layer_index, kind: matrix_name.replace(char::is_numeric, "") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn state_round_trips_in_the_stored_format() {
        let stored = concat!(
            r#"{"layers":2,"errors":[["a.1.b",{"layer":1,"kind":"a..b"},0.5]],"#,
            r#""probes":[{"layer":1,"kind":"a..b"}],"harms":{"a.1.b":0.25}}"#
        );
        let state: SensitivityState = serde_json::from_str(stored).unwrap();
        assert!(state.errors[0].group == MatrixGroup::new(1, "a.1.b"));
        assert_eq!(serde_json::to_string(&state).unwrap(), stored);
    }
}
