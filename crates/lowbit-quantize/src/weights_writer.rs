//! Writes the safetensors file of a quantized model incrementally, as each tensor is quantized.

use std::path::Path;

use lowbit_formats::Result;
use lowbit_formats::checkpoint::{CheckpointEntry, CheckpointWriter, WEIGHTS_FILE};
use lowbit_llm::{Tensor, TensorKind};

/// A quantized matrix has up to three header entries: its codes, block scales and tensor scale.
const MAX_ENTRIES_PER_MATRIX: usize = 3;
/// An upper bound on the size of a header entry, excluding the tensor's name.
const MAX_ENTRY_BYTES: usize = 100;

pub struct WeightsWriter(CheckpointWriter);

impl WeightsWriter {
    /// Creates the file for `tensors` in `directory`, or reopens the one that an interrupted run left there.
    pub fn open(directory: &Path, tensors: &[Tensor]) -> Result<Self> {
        let entries = Vec::from_iter(tensors.iter().map(make_checkpoint_entry));
        CheckpointWriter::open(&directory.join(WEIGHTS_FILE), &entries).map(Self)
    }

    /// Writes `tensors`. Any that is not yet in its target format is quantized with round-to-nearest (RTN).
    pub fn write_tensors(&self, tensors: &[Tensor]) -> Result<()> {
        tensors.iter().try_for_each(|tensor| self.0.write_matrix(&make_checkpoint_entry(tensor), &tensor.open()?))
    }

    pub fn sync_to_disk(&self) -> Result<()> {
        self.0.sync()
    }
}

/// Returns an upper bound on the size of the safetensors header, for any assignment of formats to `tensors`.
pub fn compute_max_header_bytes(tensors: &[Tensor]) -> usize {
    let count_entries = |tensor: &Tensor| if tensor.kind.is_quantizable() { MAX_ENTRIES_PER_MATRIX } else { 1 };
    tensors.iter().map(|tensor| count_entries(tensor) * (tensor.name.len() + MAX_ENTRY_BYTES)).sum()
}

pub fn make_checkpoint_entry(tensor: &Tensor) -> CheckpointEntry {
    let shape = (tensor.kind == TensorKind::Vector).then(|| tensor.shape.clone());
    CheckpointEntry { name: tensor.name.clone(), info: tensor.info, shape }
}
