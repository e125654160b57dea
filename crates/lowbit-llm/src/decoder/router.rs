//! Loads the router of a mixture of experts.

use lowbit_compute::{Device, Projection, RmsNorm, Router, Routing, UnaryFunction};
use lowbit_formats::Result;

use super::layer_loader::LayerLoader;
use crate::spec::{MoeSpec, TensorId, TensorRole as Role};

pub struct RouterWeights<D: Device> {
    /// If set, it replaces the sublayer's pre-norm.
    norm: Option<RmsNorm<D>>,
    matrix: D::Matrix,
    selection_bias: Option<D::Buffer>,
    expert_scales: Option<D::Buffer>,
    routing: Routing,
}

impl<D: Device> RouterWeights<D> {
    /// Returns the operands that route the rows of `input`, in a sublayer that has `pre_norm`.
    pub fn to_router<'a>(&'a self, pre_norm: Option<&'a RmsNorm<D>>, input: Option<&'a D::Buffer>) -> Router<'a, D> {
        Router {
            input,
            norm: self.norm.as_ref().or(pre_norm),
            matrix: &self.matrix,
            selection_bias: self.selection_bias.as_ref(),
            expert_scales: self.expert_scales.as_ref(),
            routing: &self.routing,
        }
    }
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads a layer's router, whose output `i` is that of the checkpoint's expert `order[i]`.
    pub fn load_router(&self, layer_index: usize, spec: &MoeSpec, order: &[usize]) -> Result<RouterWeights<D>> {
        let device = self.matrix_loader.device;
        let make_id = |role| TensorId::in_layer(layer_index, role);
        let read_permuted = |id: TensorId, is_present: bool| -> Result<Option<Vec<f32>>> {
            let values = is_present.then(|| self.read_vector(id)).transpose()?;
            Ok(values.map(|values| order.iter().map(|&expert_index| values[expert_index]).collect()))
        };
        let upload_vector = |values: Vec<f32>| self.matrix_loader.upload_vector(&values);

        let mut norm = self.load_residual_norm(layer_index, Role::RouterNorm, spec.branch_norm)?;
        if let Some(norm) = &mut norm {
            device.apply_unary(UnaryFunction::Scale((self.spec.hidden_size as f32).sqrt().recip()), &mut norm.weight);
        }

        let weights = self.read_matrix(make_id(Role::Router))?.select_rows(order);
        let bias = read_permuted(make_id(Role::Router).to_bias(), spec.has_router_bias)?;
        let projection = Projection { bias: bias.as_deref(), ..Projection::new(&weights) };
        Ok(RouterWeights {
            norm,
            matrix: device.load_matrix(&[projection], self.matrix_loader.allocation_kind)?,
            selection_bias: read_permuted(make_id(Role::RouterBias), spec.has_selection_bias)?.map(upload_vector),
            expert_scales: read_permuted(make_id(Role::ExpertScales), spec.has_expert_scales)?.map(upload_vector),
            routing: spec.routing,
        })
    }
}
