//! Finds and loads tensors by role. The file of each block adds the methods that load it.
//!
//! A tensor that the spec requires and that is absent is an error.

use std::collections::HashMap;

use lowbit_compute::{AllocationKind, Device, RmsNorm};
use lowbit_formats::{Error, QuantizedRows, Result, WeightSource};

use super::matrix_loader::{MatrixLoader, ProjectionSource};
use crate::spec::{LayerSpec, ModelSpec, NormSpec, TensorId, TensorRole as Role};
use crate::weights::{Tensor, TensorKind};

pub struct LayerLoader<'a, D> {
    pub matrix_loader: MatrixLoader<'a, D>,
    pub spec: &'a ModelSpec,
    tensors: HashMap<TensorId, &'a Tensor>,
    /// Whether routed experts are loaded immediately and stacked, instead of on demand by the expert cache.
    pub stacks_experts: bool,
}

impl<'a, D: Device> LayerLoader<'a, D> {
    pub fn new(
        matrix_loader: MatrixLoader<'a, D>,
        spec: &'a ModelSpec,
        tensors: &'a [Tensor],
        stacks_experts: bool,
    ) -> Self {
        Self {
            matrix_loader,
            spec,
            tensors: tensors.iter().map(|tensor| (tensor.id, tensor)).collect(),
            stacks_experts,
        }
    }

    /// Creates a loader for temporary weights, whose memory must be freed when they are dropped.
    pub fn new_temporary(device: &'a D, spec: &'a ModelSpec, tensors: &'a [Tensor]) -> Self {
        let allocation_kind = AllocationKind::Evictable;
        Self::new(MatrixLoader { device, quantizes_activations: false, allocation_kind }, spec, tensors, false)
    }

    pub fn get_layer(&self, layer_index: usize) -> &'a LayerSpec {
        &self.spec.layers[layer_index]
    }

    /// Returns whether the token embeddings also serve as the LM head.
    pub fn is_lm_head_tied(&self) -> bool {
        self.tensors.get(&TensorId::global(Role::Embedding)).is_some_and(|tensor| tensor.kind == TensorKind::LmHead)
    }

    /// Loads the projections `ids` as one fused matrix.
    pub fn load_projections(&self, ids: &[TensorId], has_bias: bool) -> Result<D::Matrix> {
        let sources = ids.iter().map(|&id| self.find_projection(id, has_bias)).collect::<Result<Vec<_>>>()?;
        self.matrix_loader.load_fused(&sources)
    }

    /// Loads a norm over `channel_count` channels. `id` is not read if the norm has no weight.
    pub fn load_norm(&self, id: TensorId, spec: NormSpec, channel_count: usize) -> Result<RmsNorm<D>> {
        let mut weight = if spec.has_weight { self.read_vector(id)? } else { vec![1.0; channel_count] };
        if spec.has_unit_offset {
            weight.iter_mut().for_each(|value| *value += 1.0);
        }
        Ok(RmsNorm { weight: self.matrix_loader.upload_vector(&weight), epsilon: spec.epsilon })
    }

    pub fn load_optional_norm(
        &self,
        id: TensorId,
        spec: Option<NormSpec>,
        channel_count: usize,
    ) -> Result<Option<RmsNorm<D>>> {
        spec.map(|spec| self.load_norm(id, spec, channel_count)).transpose()
    }

    /// Loads a norm of a layer over the hidden size, if `spec` is set.
    pub fn load_residual_norm(
        &self,
        layer_index: usize,
        role: Role,
        spec: Option<NormSpec>,
    ) -> Result<Option<RmsNorm<D>>> {
        self.load_optional_norm(TensorId::in_layer(layer_index, role), spec, self.spec.hidden_size)
    }

    pub fn find_projection(&self, id: TensorId, has_bias: bool) -> Result<ProjectionSource<'a>> {
        let weight = self.find_tensor(id)?;
        Ok(ProjectionSource { weight, bias: has_bias.then(|| self.read_vector(id.to_bias())).transpose()? })
    }

    pub fn read_vector(&self, id: TensorId) -> Result<Vec<f32>> {
        Ok(self.read_matrix(id)?.dequantize())
    }

    pub fn read_matrix(&self, id: TensorId) -> Result<QuantizedRows> {
        let tensor = self.find_tensor(id)?;
        tensor.open()?.read_rows(0..tensor.info.row_count)
    }

    pub fn has_tensor(&self, id: TensorId) -> bool {
        self.tensors.contains_key(&id)
    }

    pub fn find_tensor(&self, id: TensorId) -> Result<&'a Tensor> {
        self.tensors.get(&id).copied().ok_or_else(|| {
            let name = self.spec.get_tensor_name(id);
            Error::Input(format!("tensor {name} is missing from the list of tensors to load"))
        })
    }
}
