//! Loads and runs one MLP: a dense feed-forward network, a shared expert, or a routed expert in isolation.

use lowbit_compute::{Activation, Columns, Device, Linear, MlpActivation, Product, RmsNorm};
use lowbit_formats::Result;

use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::output_projection::OutputProjection;
use crate::spec::{FeedForward, MlpProjection, MlpSpec, TensorId, TensorRole as Role};

pub struct Mlp<D: Device> {
    /// The fused gate and up projections, or only the up projection of an ungated MLP.
    gate_up: D::Matrix,
    activation: MlpActivation,
    intermediate_size: usize,
    /// The projection to one logit, whose sigmoid multiplies the output.
    output_gate: Option<D::Matrix>,
    pub down: OutputProjection<D>,
}

/// The activations of an MLP.
#[derive(Default)]
pub struct MlpBuffers<B> {
    /// The input of the down projection: `[tokens, intermediate_size]`.
    pub intermediate: B,
    /// `intermediate` before any output gate.
    ungated_intermediate: B,
    /// The logit of any output gate: `[tokens, 1]`.
    gate_logits: B,
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads a layer's dense MLP or shared expert, if it has one.
    pub fn load_dense_mlp(&self, layer_index: usize) -> Result<Option<Mlp<D>>> {
        let Some(sublayer) = &self.get_layer(layer_index).feed_forward else { return Ok(None) };
        let Some(spec) = sublayer.body.get_dense_mlp() else { return Ok(None) };
        let make_id = |role| TensorId::in_layer(layer_index, role);

        let mut mlp;
        match &sublayer.body {
            FeedForward::Dense(_) => {
                mlp = self.load_mlp(layer_index, spec, |projection| make_id(Role::Mlp(projection)))?;
                mlp.down.post_norm =
                    self.load_residual_norm(layer_index, Role::FeedForwardPostNorm, sublayer.post_norm)?;
                mlp.down.residual_multiplier = sublayer.residual_multiplier;
            }
            FeedForward::Moe(moe) => {
                mlp = self.load_mlp(layer_index, spec, |projection| make_id(Role::SharedExpert(projection)))?;
                mlp.down.post_norm =
                    self.load_residual_norm(layer_index, Role::SharedExpertPostNorm, moe.branch_norm)?;
                mlp.down.residual_multiplier = sublayer.get_branch_multiplier();
                if moe.has_shared_expert_gate {
                    // The gate is applied before the down projection, which is equivalent only if that is linear.
                    assert!(!spec.has_bias && spec.sub_norm.is_none());
                    mlp.output_gate = Some(self.load_projections(&[make_id(Role::SharedExpertGate)], false)?);
                }
            }
        }
        Ok(Some(mlp))
    }

    /// Loads the projections that `make_id` identifies, for an output that is added without a norm or scaling.
    pub fn load_mlp(
        &self,
        layer_index: usize,
        spec: &MlpSpec,
        make_id: impl Fn(MlpProjection) -> TensorId,
    ) -> Result<Mlp<D>> {
        let ids = Vec::from_iter(spec.get_projections().iter().map(|&projection| make_id(projection)));
        let (gate_up_ids, down_id) = ids.split_at(ids.len() - 1);
        let sub_norm_id = TensorId::in_layer(layer_index, Role::MlpSubNorm);
        Ok(Mlp {
            gate_up: self.load_projections(gate_up_ids, spec.has_bias)?,
            activation: spec.activation,
            intermediate_size: spec.intermediate_size,
            output_gate: None,
            down: OutputProjection {
                sub_norm: self.load_optional_norm(sub_norm_id, spec.sub_norm, spec.intermediate_size)?,
                ..OutputProjection::new(self.load_projections(down_id, spec.has_bias)?)
            },
        })
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Sets `buffers.intermediate` to the input of the down projection.
    pub fn project_mlp_up(
        &self,
        mlp: &Mlp<D>,
        pre_norm: Option<&RmsNorm<D>>,
        input: &D::Buffer,
        buffers: &mut MlpBuffers<D::Buffer>,
    ) {
        let MlpBuffers { intermediate, ungated_intermediate, gate_logits } = buffers;
        let gate_up = Linear { epilogue: mlp.activation.to_epilogue(), ..self.build_linear(pre_norm, &mlp.gate_up) };
        let Some(output_gate) = &mlp.output_gate else {
            return self.device.apply_linear(&gate_up, input, intermediate);
        };

        self.device.apply_linear(&gate_up, input, ungated_intermediate);
        self.device.apply_linear(&self.build_linear(pre_norm, output_gate), input, gate_logits);
        let gated = Product {
            activation: Some(Activation::Sigmoid),
            factor: Some(Columns::new(&*ungated_intermediate, 0..mlp.intermediate_size)),
            ..Product::new(Columns::new(&*gate_logits, 0..1).repeat_each(mlp.intermediate_size))
        };
        self.device.apply_product(&gated, intermediate);
    }
}
