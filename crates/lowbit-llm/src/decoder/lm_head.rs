//! Loads and runs the LM head, which turns the residual stream into logits.

use std::sync::Arc;

use lowbit_compute::{Device, Linear, RmsNorm, UnaryFunction};
use lowbit_formats::Result;

use super::activations::Activations;
use super::hyper_connection::HyperConnection;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use crate::spec::{HyperConnectionSite, TensorId, TensorRole as Role};

pub struct LmHead<D: Device> {
    pub hyper_connection: Option<HyperConnection<D>>,
    /// The final norm, unless `hyper_connection` replaces it.
    pub norm: Option<RmsNorm<D>>,
    pub matrix: Arc<D::Matrix>,
    logit_scale: f32,
    logit_soft_cap: Option<f32>,
}

impl<D: Device> LayerLoader<'_, D> {
    pub fn load_lm_head(&self) -> Result<LmHead<D>> {
        let spec = self.spec;
        let role = if self.is_lm_head_tied() { Role::Embedding } else { Role::LmHead };
        Ok(LmHead {
            hyper_connection: self.load_hyper_connection(None, HyperConnectionSite::LmHead)?,
            norm: self.load_optional_norm(
                TensorId::global(Role::FinalNorm),
                spec.get_final_norm(),
                spec.hidden_size,
            )?,
            matrix: Arc::new(self.load_projections(&[TensorId::global(role)], false)?),
            logit_scale: spec.logit_scale,
            logit_soft_cap: spec.logit_soft_cap,
        })
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Computes the logits of every row of the residual stream.
    pub fn compute_logits(&self, lm_head: &LmHead<D>, activations: &mut Activations<D>) {
        self.read_streams(lm_head.hyper_connection.as_ref(), activations);
        self.project_logits(lm_head, lm_head.norm.as_ref(), activations);
    }

    /// Applies `norm` and the matrix of `lm_head` to `residual`, and scales and caps the result.
    pub fn project_logits(&self, lm_head: &LmHead<D>, norm: Option<&RmsNorm<D>>, activations: &mut Activations<D>) {
        let linear = Linear { output_scale: lm_head.logit_scale, ..self.build_linear(norm, &lm_head.matrix) };
        self.device.apply_linear(&linear, &activations.residual, &mut activations.logits);
        if let Some(cap) = lm_head.logit_soft_cap {
            self.device.apply_unary(UnaryFunction::SoftCap(cap), &mut activations.logits);
        }
    }
}
