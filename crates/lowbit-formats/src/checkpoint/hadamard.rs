//! Reads the declaration of matrices that were quantized after a Hadamard transform of their rows, as Bonsai 2's are.
//!
//! A GGUF file declares them in its `prism.hadamard.*` keys, and a model directory in [`HADAMARD_FILE`]. Either may
//! list the embeddings separately, but their rows are transformed in the same way.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;

use super::dialect::HADAMARD_FILE;
use crate::files::read_optional_json;
use crate::gguf::Gguf;
use crate::{InFile, InputTransform, Result};

/// The prefix of the GGUF keys that declare a Hadamard transform.
pub const HADAMARD_KEY_PREFIX: &str = "prism.hadamard.";
const GGUF_KEYS: [&str; 11] = [
    "version",
    "block_size",
    "transform",
    "axis",
    "sign_mode",
    "sign_widths",
    "sign_values",
    "weight_names",
    "inverse_weight_names",
    // Tied embeddings need no special case.
    "tied_output",
    // This concerns the order of a gated delta layer's heads, so its family reads it.
    "gdn_v_grouped",
];

/// The matrices whose rows are stored transformed.
pub(super) struct HadamardDeclaration {
    pub tensor_names: BTreeSet<String>,
    block_size: usize,
    /// The transform for each row length, if the signs are explicit.
    signed_transforms: Option<HashMap<usize, Arc<InputTransform>>>,
}

#[derive(Deserialize)]
struct Manifest {
    schema_version: u32,
    kind: String,
    transform: ManifestTransform,
    #[serde(default)]
    signs: HashMap<String, Vec<i8>>,
    tensors: Vec<ManifestTensor>,
}

#[derive(Deserialize)]
struct ManifestTransform {
    name: String,
    block_size: usize,
    sign_mode: String,
}

#[derive(Deserialize)]
struct ManifestTensor {
    name: String,
    axis: i32,
    role: Option<String>,
}

impl HadamardDeclaration {
    pub fn from_gguf(gguf: &Gguf) -> Result<Option<Self>> {
        let keys = Vec::from_iter(gguf.metadata.keys().filter_map(|key| key.strip_prefix(HADAMARD_KEY_PREFIX)));
        if keys.is_empty() {
            return Ok(None);
        }
        if let Some(key) = keys.into_iter().find(|key| !GGUF_KEYS.contains(key)) {
            return Err(gguf.make_error(format!("the key {HADAMARD_KEY_PREFIX}{key} is not supported")));
        }

        let add_prefix = |key: &str| format!("{HADAMARD_KEY_PREFIX}{key}");
        let version: u32 = gguf.require(&add_prefix("version"))?;
        check_choice(&add_prefix("version"), version, &[1, 2]).in_file(&gguf.path)?;
        for (key, expected) in [("transform", "normalized-sylvester-walsh-hadamard"), ("axis", "input-last-dimension")]
        {
            let value: &str = gguf.require(&add_prefix(key))?;
            check_choice(&add_prefix(key), value, &[expected]).in_file(&gguf.path)?;
        }

        let mut tensor_names: BTreeSet<String> = gguf.require(&add_prefix("weight_names"))?;
        tensor_names.extend(gguf.get::<Vec<String>>(&add_prefix("inverse_weight_names"))?.unwrap_or_default());

        let sign_widths: Vec<u32> = gguf.get(&add_prefix("sign_widths"))?.unwrap_or_default();
        let sign_values: Vec<i8> = gguf.get(&add_prefix("sign_values"))?.unwrap_or_default();
        if sign_widths.iter().map(|&width| u64::from(width)).sum::<u64>() != sign_values.len() as u64 {
            return Err(gguf.make_error(add_prefix("sign_widths must add up to the length of sign_values")));
        }
        let mut signs = sign_values.into_iter();
        let sign_vectors = sign_widths.iter().map(|&width| signs.by_ref().take(width as usize).collect()).collect();

        let block_size = gguf.require(&add_prefix("block_size"))?;
        let sign_mode = gguf.require(&add_prefix("sign_mode"))?;
        Self::new(tensor_names, block_size, sign_mode, sign_vectors).map(Some).in_file(&gguf.path)
    }

    pub fn from_directory(model_directory: &Path) -> Result<Option<Self>> {
        let path = model_directory.join(HADAMARD_FILE);
        read_optional_json::<Manifest>(&path)?.map(Self::from_manifest).transpose().in_file(&path)
    }

    fn from_manifest(manifest: Manifest) -> Result<Self, String> {
        let Manifest { schema_version, kind, transform, signs, tensors } = manifest;
        check_choice("schema_version", schema_version, &[1, 2, 3])?;
        check_choice("kind", kind.as_str(), &["hadamard-weight-fold"])?;
        check_choice("the transform", transform.name.as_str(), &["normalized-signed-sylvester-walsh-hadamard"])?;
        for tensor in &tensors {
            check_choice("axis", tensor.axis, &[-1])?;
            if let Some(role) = &tensor.role {
                check_choice("role", role.as_str(), &["fold-before-matmul", "inverse-after-lookup"])?;
            }
        }
        let tensor_names = tensors.into_iter().map(|tensor| tensor.name).collect();
        Self::new(tensor_names, transform.block_size, &transform.sign_mode, signs.into_values().collect())
    }

    fn new(
        tensor_names: BTreeSet<String>,
        block_size: usize,
        sign_mode: &str,
        sign_vectors: Vec<Vec<i8>>,
    ) -> Result<Self, String> {
        check_choice("the Hadamard sign_mode", sign_mode, &["identity", "explicit"])?;
        if !block_size.is_power_of_two() {
            return Err(format!("the Hadamard block_size must be a power of two, not {block_size}"));
        }

        let mut transforms = HashMap::new();
        for signs in sign_vectors {
            let width = signs.len();
            if !width.is_multiple_of(block_size) || signs.iter().any(|sign| sign.unsigned_abs() != 1) {
                return Err(format!("the {width} Hadamard signs must each be 1 or -1, in blocks of {block_size}"));
            }
            if transforms.insert(width, Arc::new(InputTransform::from_hadamard(&signs, block_size))).is_some() {
                return Err(format!("there are several vectors of {width} Hadamard signs"));
            }
        }
        Ok(Self { tensor_names, block_size, signed_transforms: (sign_mode == "explicit").then_some(transforms) })
    }

    /// Returns the transform of a declared matrix. An error message follows the name of its tensor.
    pub fn get_transform(&self, column_count: usize) -> Result<Arc<InputTransform>, String> {
        let block_size = self.block_size;
        match &self.signed_transforms {
            _ if !column_count.is_multiple_of(block_size) => Err(format!(
                "has {column_count} columns, which is not a multiple of the Hadamard block_size {block_size}"
            )),
            Some(transforms) => transforms.get(&column_count).cloned().ok_or_else(|| {
                format!("has {column_count} columns, but no Hadamard signs of that length are declared")
            }),
            None => Ok(Arc::new(InputTransform::from_hadamard(&vec![1; column_count], block_size))),
        }
    }
}

fn check_choice<T: PartialEq + std::fmt::Debug>(key: &str, value: T, supported: &[T]) -> Result<(), String> {
    match supported.contains(&value) {
        true => Ok(()),
        false => Err(format!("{key} {value:?} is not supported; it must be one of {supported:?}")),
    }
}
