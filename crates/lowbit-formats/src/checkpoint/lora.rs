//! Merges a LoRA adapter into a checkpoint's matrices as their rows are read.
//!
//! The adapter's tensors join the checkpoint's under the base model's module names, so one that the model does not use
//! is reported like any other tensor.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use fearless_simd::{Level, dispatch};

use super::dialect::{QWEIGHT, WEIGHT, WEIGHT_PACKED};
use super::matrix_module::{MatrixModule, find_codes};
use super::tensor::Tensor;
use super::{Checkpoint, is_media_tensor};
use crate::Result;

// The suffixes of PEFT's tensors. An embedding's factors are those of its transpose.
const LORA_A: &str = "lora_A.weight";
const LORA_B: &str = "lora_B.weight";
const EMBEDDING_A: &str = "lora_embedding_A";
const EMBEDDING_B: &str = "lora_embedding_B";
const MAGNITUDES: &str = "lora_magnitude_vector";
const UPDATE_SUFFIXES: [&str; 5] = [LORA_A, LORA_B, EMBEDDING_A, EMBEDDING_B, MAGNITUDES];
/// The suffixes of a tensor that replaces one of the base model, with the suffix of that tensor.
const REPLACEMENT_SUFFIXES: [[&str; 2]; 4] =
    [["base_layer.weight", WEIGHT], ["base_layer.bias", "bias"], [WEIGHT, WEIGHT], ["bias", "bias"]];
/// The prefix that PEFT adds to the base model's module names.
const PEFT_PREFIX: &str = "base_model.model.";
/// Modules that only wrap the decoder. Their nesting in a checkpoint may differ from that in transformers.
const WRAPPER_MODULES: [&str; 3] = ["model", "language_model", "backbone"];

/// The update `weights += scale * row_factors * column_factors` of one matrix.
#[derive(Clone)]
pub(super) struct LoraUpdate {
    /// Shape `[rows, rank]`.
    row_factors: Arc<Tensor>,
    /// Shape `[rank, columns]`.
    column_factors: Arc<Tensor>,
    /// Whether both factors are stored transposed.
    is_transposed: bool,
    /// DoRA's L2 norm of each merged row.
    magnitudes: Option<Arc<Tensor>>,
    rank: usize,
    scale: f32,
}

impl LoraUpdate {
    pub fn list_tensors(&self) -> Vec<&Arc<Tensor>> {
        [&self.row_factors, &self.column_factors].into_iter().chain(&self.magnitudes).collect()
    }

    /// Returns the update with its `column_factors` in memory, since every range of rows needs all of them.
    pub fn buffer_column_factors(&self) -> Result<Self> {
        Ok(Self { column_factors: self.column_factors.read_into_memory()?, ..self.clone() })
    }

    /// Applies the update to `weights`, which are `rows` of the matrix.
    pub fn merge_into(&self, rows: &Range<usize>, column_count: usize, weights: &mut [f32]) -> Result<()> {
        let read_factors = |tensor: &Tensor, rows: &Range<usize>, width: usize| match self.is_transposed {
            true => tensor.read_float_columns(rows),
            false => tensor.read_floats(&(rows.start * width..rows.end * width)),
        };
        let row_factors = read_factors(&self.row_factors, rows, self.rank)?;
        let column_factors = read_factors(&self.column_factors, &(0..self.rank), column_count)?;
        dispatch!(Level::new(), _ => {
            for (row, factors) in weights.chunks_mut(column_count).zip(row_factors.chunks(self.rank)) {
                for (factor, direction) in factors.iter().zip(column_factors.chunks(column_count)) {
                    let coefficient = factor * self.scale;
                    for (weight, component) in row.iter_mut().zip(direction) {
                        *weight += coefficient * component;
                    }
                }
            }
        });

        let Some(magnitudes) = &self.magnitudes else { return Ok(()) };
        for (row, magnitude) in weights.chunks_mut(column_count).zip(magnitudes.read_floats(rows)?) {
            let norm = row.iter().map(|&weight| f64::from(weight).powi(2)).sum::<f64>().sqrt() as f32;
            row.iter_mut().for_each(|weight| *weight *= magnitude / norm);
        }
        Ok(())
    }
}

impl MatrixModule<'_> {
    /// Locates and validates the factors of the module's update.
    pub fn open_lora_update(&self, scale: f32) -> Result<LoraUpdate> {
        let Self { row_count, column_count, .. } = *self;
        let is_transposed = self.find_tensor(EMBEDDING_A).is_some();
        let lora_a = self.require_tensor(if is_transposed { EMBEDDING_A } else { LORA_A })?;
        let lora_b = self.require_tensor(if is_transposed { EMBEDDING_B } else { LORA_B })?;
        lora_a.require_float_format()?;
        lora_b.require_float_format()?;
        if self.stack.is_some() {
            return Err(lora_a.make_error("adapts a stack of experts, which is not supported"));
        }
        let rank = get_rank(lora_a);
        self.check_shape(lora_a, rank, if is_transposed { row_count } else { column_count })?;
        self.check_shape(lora_b, if is_transposed { column_count } else { row_count }, rank)?;

        let magnitudes = self.find_tensor(MAGNITUDES).cloned();
        if let Some(magnitudes) = &magnitudes {
            magnitudes.require_float_format()?;
            if is_transposed {
                return Err(magnitudes.make_error("applies DoRA to an embedding table, which is not supported"));
            }
            if magnitudes.shape != [row_count] {
                return Err(magnitudes.make_shape_error(&[row_count]));
            }
        }
        let row_factors = Arc::clone(if is_transposed { lora_a } else { lora_b });
        let column_factors = Arc::clone(if is_transposed { lora_b } else { lora_a });
        Ok(LoraUpdate { row_factors, column_factors, is_transposed, magnitudes, rank, scale })
    }
}

impl Checkpoint {
    /// Merges the PEFT adapter in the safetensors file `path` into every matrix that is opened afterwards.
    ///
    /// `compute_scale` returns the multiplier of an update, given the adapter's name for its module and its rank. A
    /// whole tensor in the adapter replaces that of the base model.
    pub fn merge_adapter(&mut self, path: &Path, compute_scale: impl Fn(&str, usize) -> f32) -> Result<()> {
        let adapter = Self::open_file(path)?;
        if adapter.tensors.is_empty() {
            return Err(adapter.make_error("the adapter has no tensors"));
        }
        let base_modules = self.tensor_names().filter_map(|name| {
            [WEIGHT, WEIGHT_PACKED, QWEIGHT].into_iter().find_map(|suffix| strip_suffix_component(name, suffix))
        });
        let base_modules: HashMap<String, String> =
            base_modules.map(|module| (remove_wrapper_modules(module), module.to_owned())).collect();

        for tensor in adapter.tensors.values() {
            let name = tensor.name.strip_prefix(PEFT_PREFIX).unwrap_or(&tensor.name);
            if is_media_tensor(name) {
                continue;
            }
            let mut suffixes = UPDATE_SUFFIXES.map(|suffix| [suffix; 2]).into_iter().chain(REPLACEMENT_SUFFIXES);
            let target = suffixes.find_map(|[adapter_suffix, suffix]| {
                let adapter_module = strip_suffix_component(name, adapter_suffix)?;
                Some((adapter_module, base_modules.get(&remove_wrapper_modules(adapter_module))?, suffix))
            });
            let Some((adapter_module, module, suffix)) = target else {
                return Err(tensor.make_error("is not a LoRA factor or a weight of any module of the base model"));
            };

            if suffix == LORA_A || suffix == EMBEDDING_A {
                self.lora_scales.insert(module.clone(), compute_scale(adapter_module, get_rank(tensor)));
            } else if suffix == WEIGHT {
                // This also removes the scales of a quantized matrix.
                let is_replaced = |name: &str| {
                    let suffix = name.strip_prefix(module.as_str()).and_then(|name| name.strip_prefix('.'));
                    suffix
                        .is_some_and(|suffix| !suffix.contains('.') && suffix != "bias" && !suffix.starts_with("lora_"))
                };
                self.tensors.retain(|name, _| !is_replaced(name));
                self.hadamard.iter_mut().for_each(|hadamard| hadamard.tensor_names.retain(|name| !is_replaced(name)));
            }
            self.insert_tensor(tensor.rename(format!("{module}.{suffix}")));
        }
        self.file_bytes += adapter.file_bytes;
        Ok(())
    }

    /// Gives the module `target` the tensors of the module `source`, unless it has a matrix. This unties an LM head
    /// from the embeddings, so that an adapter can change either of them alone.
    pub fn copy_missing_module(&mut self, source: &str, target: &str) {
        if find_codes(&self.tensors, target).is_some() {
            return;
        }
        let prefix = format!("{source}.");
        let copies = Vec::from_iter(self.tensors.iter().filter_map(|(name, tensor)| {
            name.strip_prefix(&prefix).map(|suffix| tensor.rename(format!("{target}.{suffix}")))
        }));
        if let Some(hadamard) = &mut self.hadamard
            && hadamard.tensor_names.contains(&format!("{source}.{WEIGHT}"))
        {
            hadamard.tensor_names.insert(format!("{target}.{WEIGHT}"));
        }
        copies.into_iter().for_each(|tensor| self.insert_tensor(tensor));
    }

    fn insert_tensor(&mut self, tensor: Tensor) {
        self.tensors.insert(tensor.name.clone(), Arc::new(tensor));
    }
}

/// Returns the rank that the shape of `lora_a` implies. An invalid shape gives a rank that it does not match.
fn get_rank(lora_a: &Tensor) -> usize {
    lora_a.shape.first().map_or(1, |&rank| rank.max(1))
}

fn strip_suffix_component<'a>(name: &'a str, suffix: &str) -> Option<&'a str> {
    name.strip_suffix(suffix)?.strip_suffix('.')
}

fn remove_wrapper_modules(module: &str) -> String {
    Vec::from_iter(module.split('.').skip_while(|component| WRAPPER_MODULES.contains(component))).join(".")
}
