//! Loads and runs the routed experts of a mixture of experts.

use lowbit_compute::{Device, Epilogue, Experts, Linear, MlpActivation, RmsNorm};
use lowbit_formats::{Format, Result};

use super::expert_cache::ExpertCache;
use super::layer_loader::LayerLoader;
use super::layer_ops::LayerOps;
use super::matrix_loader::{ExpertProjectionSource, ExpertSource};
use super::mlp::{Mlp, MlpBuffers};
use super::output_projection::OutputProjection;
use super::router::RouterWeights;
use crate::spec::{FeedForward, MlpProjection, MoeSpec, Sublayer, TensorId, TensorRole as Role};

pub struct RoutedExperts<D: Device> {
    /// If set, it replaces the sublayer's pre-norm.
    pub pre_norm: Option<RmsNorm<D>>,
    pub connection: ExpertConnection<D>,
    /// The input and output size of an expert.
    input_size: usize,
    experts: ExpertSet<D>,
}

enum ExpertSet<D: Device> {
    All {
        router: RouterWeights<D>,
        activation: MlpActivation,
        /// The index of the layer's first expert in the expert cache.
        first_expert_index: usize,
        /// All of the layer's experts, if the device holds them itself and does not use the expert cache.
        stacked_experts: Option<D::StackedExperts>,
    },
    /// One expert that every token runs with a weight of 1, for calibration.
    Isolated(Mlp<D>),
}

/// What an [`ExpertSet`] reads, and the scale on its result. An input of `None` is the output before the operation.
struct ExpertOperands<'a, D: Device> {
    router_input: Option<&'a D::Buffer>,
    /// The sublayer's pre-norm.
    router_norm: Option<&'a RmsNorm<D>>,
    input: Option<&'a D::Buffer>,
    norm: Option<&'a RmsNorm<D>>,
    output_scale: f32,
}

/// What lies between the routed experts and the buffers that their sublayer reads and adds to.
pub enum ExpertConnection<D: Device> {
    /// Each expert's output is added directly.
    Direct { multiplier: f32 },
    /// The experts' sum is normalized before it is added.
    PostNorm { norm: RmsNorm<D>, multiplier: f32 },
    /// The experts' input is projected by `down`, and their sum by `up`.
    Latent { down: D::Matrix, up: OutputProjection<D> },
}

/// The activations of routed experts, other than those inside the device's MoE operation.
#[derive(Default)]
pub struct ExpertBuffers<B> {
    /// `[tokens, latent size]`.
    pub latent_input: B,
    /// The weighted sum of the experts: `[tokens, input_size]`.
    sum: B,
    /// The input of a post-norm that follows the latent up projection: `[tokens, hidden_size]`.
    projected_sum: B,
    pub isolated_expert: MlpBuffers<B>,
}

impl<D: Device> LayerLoader<'_, D> {
    /// Loads everything but the experts' matrices, which it appends to `expert_sources`.
    pub fn load_routed_experts(
        &self,
        layer_index: usize,
        sublayer: &Sublayer<FeedForward>,
        spec: &MoeSpec,
        expert_sources: &mut Vec<ExpertSource>,
    ) -> Result<RoutedExperts<D>> {
        let make_up_id = |expert_index| TensorId::in_expert(layer_index, expert_index, MlpProjection::Up);
        let ups = (0..spec.expert_count).map(|expert_index| self.find_tensor(make_up_id(expert_index)));
        let ups = ups.collect::<Result<Vec<_>>>()?;
        let load_order = spec.compute_load_order(|expert_index| ups[expert_index].info.format != Format::Nf3);

        let first_expert_index = expert_sources.len();
        for &expert_index in &load_order {
            expert_sources.push(self.find_expert_source(layer_index, expert_index, spec)?);
        }
        let stacked_experts = match self.stacks_experts {
            true => self.matrix_loader.load_stacked_experts(&expert_sources[first_expert_index..])?,
            false => None,
        };

        let router = self.load_router(layer_index, spec, &load_order)?;
        let experts = ExpertSet::All { router, activation: spec.activation, first_expert_index, stacked_experts };
        let post_norm = self.load_residual_norm(layer_index, Role::ExpertsPostNorm, spec.branch_norm)?;
        self.connect_experts(layer_index, spec, experts, post_norm, sublayer.get_branch_multiplier())
    }

    /// Loads one expert to run in place of all routed experts, without a post-norm. Returns `None` for a dense layer.
    pub fn load_isolated_expert(&self, layer_index: usize, expert_index: usize) -> Result<Option<RoutedExperts<D>>> {
        let Some(sublayer) = &self.get_layer(layer_index).feed_forward else { return Ok(None) };
        let Some(spec) = sublayer.body.get_moe() else { return Ok(None) };
        let make_id = |projection| TensorId::in_expert(layer_index, expert_index, projection);
        let expert = ExpertSet::Isolated(self.load_mlp(layer_index, &spec.to_expert_mlp(), make_id)?);
        self.connect_experts(layer_index, spec, expert, None, sublayer.get_branch_multiplier()).map(Some)
    }

    fn find_expert_source(&self, layer_index: usize, expert_index: usize, spec: &MoeSpec) -> Result<ExpertSource> {
        let find_projection = |projection| -> Result<ExpertProjectionSource> {
            let id = TensorId::in_expert(layer_index, expert_index, projection);
            let bias = spec.has_expert_bias.then(|| self.find_tensor(id.to_bias())).transpose()?;
            Ok(ExpertProjectionSource { weight: self.find_tensor(id)?.clone(), bias: bias.cloned().map(Box::new) })
        };
        Ok(ExpertSource {
            gate: spec.activation.is_gated().then(|| find_projection(MlpProjection::Gate)).transpose()?,
            up: find_projection(MlpProjection::Up)?,
            down: find_projection(MlpProjection::Down)?,
        })
    }

    /// Loads what surrounds `experts`, whose result goes through `post_norm` and is scaled by `multiplier`.
    fn connect_experts(
        &self,
        layer_index: usize,
        spec: &MoeSpec,
        experts: ExpertSet<D>,
        post_norm: Option<RmsNorm<D>>,
        multiplier: f32,
    ) -> Result<RoutedExperts<D>> {
        let connection = match (spec.latent, post_norm) {
            (None, None) => ExpertConnection::Direct { multiplier },
            (None, Some(norm)) => ExpertConnection::PostNorm { norm, multiplier },
            (Some(latent), post_norm) => {
                let load_matrix =
                    |role| self.load_projections(&[TensorId::in_layer(layer_index, role)], latent.has_bias);
                let down = load_matrix(Role::LatentDown)?;
                let matrix = load_matrix(Role::LatentUp)?;
                let up = OutputProjection { sub_norm: None, matrix, post_norm, residual_multiplier: multiplier };
                ExpertConnection::Latent { down, up }
            }
        };
        Ok(RoutedExperts {
            pre_norm: self.load_residual_norm(layer_index, Role::ExpertsPreNorm, spec.branch_norm)?,
            connection,
            input_size: spec.get_expert_input_size(self.spec.hidden_size),
            experts,
        })
    }
}

impl<D: Device> LayerOps<'_, D> {
    /// Adds the routed experts' result for `input` to `output`. If `input` is `None`, it is `output` itself.
    pub fn add_routed_experts(
        &self,
        moe: &RoutedExperts<D>,
        pre_norm: Option<&RmsNorm<D>>,
        expert_cache: &ExpertCache<D>,
        input: Option<&D::Buffer>,
        buffers: &mut ExpertBuffers<D::Buffer>,
        output: &mut D::Buffer,
    ) -> Result<()> {
        let ExpertBuffers { latent_input, sum, projected_sum, isolated_expert } = buffers;
        let norm = moe.pre_norm.as_ref().or(pre_norm);
        let operands = ExpertOperands { router_input: input, router_norm: pre_norm, input, norm, output_scale: 1.0 };

        match &moe.connection {
            ExpertConnection::Direct { multiplier } => {
                let operands = ExpertOperands { output_scale: *multiplier, ..operands };
                self.add_experts(&moe.experts, expert_cache, operands, isolated_expert, output)?;
            }
            ExpertConnection::PostNorm { norm, multiplier } => {
                let input = input.unwrap_or(&*output);
                self.fill_zeros_like(input, moe.input_size, sum);
                let operands = ExpertOperands { router_input: Some(input), input: Some(input), ..operands };
                self.add_experts(&moe.experts, expert_cache, operands, isolated_expert, sum)?;
                self.device.add_rms_norm(norm, sum, *multiplier, output);
            }
            ExpertConnection::Latent { down, up } => {
                let input = input.unwrap_or(&*output);
                self.device.apply_linear(&self.build_linear(norm, down), input, latent_input);
                self.fill_zeros_like(latent_input, moe.input_size, sum);
                let operands =
                    ExpertOperands { router_input: Some(input), input: Some(&*latent_input), norm: None, ..operands };
                self.add_experts(&moe.experts, expert_cache, operands, isolated_expert, sum)?;
                self.add_to_residual(up, sum, projected_sum, output);
            }
        }
        Ok(())
    }

    fn add_experts(
        &self,
        experts: &ExpertSet<D>,
        expert_cache: &ExpertCache<D>,
        operands: ExpertOperands<D>,
        isolated_buffers: &mut MlpBuffers<D::Buffer>,
        output: &mut D::Buffer,
    ) -> Result<()> {
        let ExpertOperands { router_input, router_norm, input, norm, output_scale } = operands;
        match experts {
            ExpertSet::All { router, activation, first_expert_index, stacked_experts } => {
                let layer = Experts {
                    router: router.to_router(router_norm, router_input),
                    input,
                    norm,
                    store: &expert_cache.get_layer_store(self.device, *first_expert_index),
                    stacked_experts: stacked_experts.as_ref(),
                    activation: *activation,
                    prefill_row_count: self.prefill_row_count,
                    output_scale,
                };
                self.device.apply_moe(&layer, output)
            }
            ExpertSet::Isolated(mlp) => {
                self.project_mlp_up(mlp, norm, input.unwrap_or(&*output), isolated_buffers);
                let epilogue = Epilogue::Add { channel_scales: None };
                let down = Linear { epilogue, output_scale, ..self.build_linear(None, &mlp.down.matrix) };
                self.device.apply_linear(&down, &isolated_buffers.intermediate, output);
                Ok(())
            }
        }
    }
}
