//! Loads an encoder's tensors from its checkpoint, and records which ones were used.

use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use lowbit_compute::{EncoderOps, LayerNorm};
use lowbit_formats::checkpoint::StoredMatrix;
use lowbit_formats::{Checkpoint, Result, WeightSource};

use super::config::EncoderConfig;

pub struct TensorLoader<'a, D> {
    device: &'a D,
    config: &'a EncoderConfig,
    checkpoint: Checkpoint,
    used_tensors: Mutex<Vec<StoredMatrix>>,
}

impl<'a, D: EncoderOps> TensorLoader<'a, D> {
    pub fn open(device: &'a D, config: &'a EncoderConfig, model_directory: &Path) -> Result<Self> {
        Ok(Self { device, config, checkpoint: Checkpoint::open(model_directory)?, used_tensors: Mutex::default() })
    }

    fn lock_used_tensors(&self) -> MutexGuard<'_, Vec<StoredMatrix>> {
        self.used_tensors.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns a handle to the weight of `module`, without reading it.
    pub fn open_matrix(&self, module: &str, row_count: usize, column_count: usize) -> Result<StoredMatrix> {
        let matrix = self.checkpoint.get_matrix(module, row_count, column_count)?;
        self.lock_used_tensors().push(matrix.clone());
        Ok(matrix)
    }

    pub fn read_matrix(&self, module: &str, row_count: usize, column_count: usize) -> Result<Vec<f32>> {
        Ok(self.open_matrix(module, row_count, column_count)?.read_rows(0..row_count)?.dequantize())
    }

    fn read_vector(&self, name: &str, length: usize) -> Result<Vec<f32>> {
        let vector = self.checkpoint.get_vector(name, length)?;
        self.lock_used_tensors().push(vector.clone());
        Ok(vector.read_rows(0..1)?.dequantize())
    }

    pub fn load_layer_norm(&self, module: &str) -> Result<LayerNorm<D>> {
        let weight = self.read_vector(&format!("{module}.weight"), self.config.hidden_size)?;
        let bias = self.read_vector(&format!("{module}.bias"), self.config.hidden_size)?;
        Ok(LayerNorm::new(self.device, &weight, &bias, self.config.layer_norm_epsilon))
    }

    /// Loads `modules`, each `[output_size, input_size]` with a bias, as one fused linear layer.
    pub fn load_linear(&self, modules: &[String], output_size: usize, input_size: usize) -> Result<D::Matrix> {
        let mut weights = Vec::new();
        let mut biases = Vec::new();
        for module in modules {
            let matrix = self.open_matrix(module, output_size, input_size)?;
            weights.reserve(output_size * input_size);
            for rows in matrix.info().split_rows() {
                weights.extend(matrix.read_rows(rows)?.dequantize());
            }
            biases.extend(self.read_vector(&format!("{module}.bias"), output_size)?);
        }
        self.device.load_dense_matrix(&weights, &biases)
    }

    /// Fails if the checkpoint has a tensor that was not loaded, other than the pooler and the ID buffers, which
    /// sentence-transformers does not use either.
    pub fn reject_unused_tensors(&self) -> Result<()> {
        let is_ignored = |name: &str| name.starts_with("pooler.") || name.ends_with("_ids");
        self.checkpoint.reject_unused_tensors(self.lock_used_tensors().iter(), is_ignored)
    }
}
