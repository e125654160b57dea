//! Mixture-of-experts (MoE) layers and their routing.

use std::sync::Arc;

use lowbit_formats::Result;

use super::{Device, MlpActivation, Projection, RmsNorm};

/// DeepSeek-V3's value. It has no effect on a sum of softmax scores.
const DEFAULT_NORMALIZATION_EPSILON: f32 = 1e-20;

/// An MoE layer, which routes each token to a few of its experts.
pub struct Experts<'a, D: Device> {
    /// Selects and weights the experts of each token.
    pub router: Router<'a, D>,
    /// The input of the experts, which has the shape of the output. `None` is the output before the operation.
    pub input: Option<&'a D::Buffer>,
    /// Applied to the input of the experts.
    pub norm: Option<&'a RmsNorm<D>>,
    /// Provides the experts' weights.
    pub store: &'a dyn ExpertStore<D>,
    /// If set, it is used instead of `store`, with identical results.
    pub stacked_experts: Option<&'a D::StackedExperts>,
    /// The activation of each expert.
    pub activation: MlpActivation,
    /// See [`Linear::prefill_row_count`](super::Linear::prefill_row_count).
    pub prefill_row_count: usize,
    /// Multiplies the layer's result before it is added to the output.
    pub output_scale: f32,
}

/// The router of an MoE layer.
pub struct Router<'a, D: Device> {
    /// The input, which has as many rows as the layer's output. `None` is that output before the operation.
    pub input: Option<&'a D::Buffer>,
    /// Applied to the input.
    pub norm: Option<&'a RmsNorm<D>>,
    /// Computes one logit per expert. It may have a bias.
    pub matrix: &'a D::Matrix,
    /// Shape `[1, experts]`. It is added to the scores when selecting experts, but does not affect their weights.
    pub selection_bias: Option<&'a D::Buffer>,
    /// Shape `[1, experts]`. It multiplies the final weights, but does not affect the selection.
    pub expert_scales: Option<&'a D::Buffer>,
    /// How experts are selected from the logits.
    pub routing: &'a Routing,
}

/// The weights and any biases of one expert, which is an MLP.
pub struct Expert<D: Device> {
    /// The fused gate and up projections, or only the up projection of an ungated expert.
    pub gate_up: D::Matrix,
    /// The down projection.
    pub down: D::Matrix,
}

/// The weights of one expert, before they are loaded.
#[derive(Clone, Copy)]
pub struct ExpertProjections<'a> {
    /// The gate projection, unless the expert is ungated.
    pub gate: Option<Projection<'a>>,
    /// The up projection.
    pub up: Projection<'a>,
    /// The down projection.
    pub down: Projection<'a>,
}

impl<'a> ExpertProjections<'a> {
    /// Lists the projections that [`Expert::gate_up`] fuses.
    pub fn list_gate_up(&self) -> Vec<Projection<'a>> {
        self.gate.into_iter().chain([self.up]).collect()
    }
}

/// The experts of one layer, which need not all be resident in memory.
pub trait ExpertStore<D: Device>: Sync {
    /// Returns the experts for a non-empty prefix of `ids`: as many as fit in memory. The caller drops them before it
    /// calls this again.
    fn fetch_experts(&self, ids: &[usize]) -> Result<Vec<Arc<Expert<D>>>>;
}

/// The top-k routing rule, which selects and weights a token's experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Routing {
    /// Number of experts to select.
    pub experts_per_token: usize,
    /// Whether the scores are the sigmoids of the logits instead of their softmax.
    pub is_sigmoid: bool,
    /// Number of equal groups that the experts form. A group's score is the sum of its two highest expert scores.
    pub group_count: usize,
    /// Experts are selected only from this number of highest-scoring groups.
    pub top_k_group_count: usize,
    /// Whether the selected scores are divided by their sum.
    pub normalizes_weights: bool,
    /// Added to that sum before dividing by it.
    pub normalization_epsilon: f32,
    /// Multiplies the final weights.
    pub routed_scaling_factor: f32,
}

/// An expert or a group of experts, and the score by which it is selected.
#[derive(Clone, Copy)]
struct Candidate {
    id: usize,
    score: f32,
}

impl Routing {
    /// Creates a rule that weights the `experts_per_token` largest logits by their softmax.
    pub const fn new(experts_per_token: usize) -> Self {
        Self {
            experts_per_token,
            is_sigmoid: false,
            group_count: 1,
            top_k_group_count: 1,
            normalizes_weights: true,
            normalization_epsilon: DEFAULT_NORMALIZATION_EPSILON,
            routed_scaling_factor: 1.0,
        }
    }

    /// Returns the `(expert ID, weight)` pairs of one token, in descending order of biased score. A tie goes to the
    /// lower ID.
    pub fn select_experts(&self, logits: &[f32], bias: Option<&[f32]>) -> Vec<(usize, f32)> {
        let max_logit = logits.iter().copied().fold(f32::MIN, f32::max);
        let compute_score =
            |logit: &f32| if self.is_sigmoid { (1.0 + (-logit).exp()).recip() } else { (logit - max_logit).exp() };
        let scores = Vec::from_iter(logits.iter().map(compute_score));
        let mut candidates = Vec::from_iter(
            scores
                .iter()
                .enumerate()
                .map(|(id, score)| Candidate { id, score: score + bias.map_or(0.0, |bias| bias[id]) }),
        );

        if self.top_k_group_count < self.group_count {
            let group_size = logits.len() / self.group_count;
            let groups = candidates.chunks(group_size).enumerate().map(|(id, members)| {
                let top_two = select_top_k(members.to_vec(), 2.min(group_size));
                Candidate { id, score: top_two.iter().map(|member| member.score).sum() }
            });
            let selected_groups = select_top_k(groups.collect(), self.top_k_group_count);
            candidates.retain(|expert| selected_groups.iter().any(|group| group.id == expert.id / group_size));
        }

        let selected = select_top_k(candidates, self.experts_per_token);
        let denominator = if self.normalizes_weights {
            selected.iter().map(|expert| scores[expert.id]).sum::<f32>() + self.normalization_epsilon
        } else if self.is_sigmoid {
            1.0
        } else {
            scores.iter().sum()
        };
        selected
            .iter()
            .map(|expert| (expert.id, scores[expert.id] / denominator * self.routed_scaling_factor))
            .collect()
    }
}

/// Returns the `k` highest-scoring `candidates` in descending order. A tie goes to the lower ID.
fn select_top_k(mut candidates: Vec<Candidate>, k: usize) -> Vec<Candidate> {
    let compare = |a: &Candidate, b: &Candidate| b.score.total_cmp(&a.score).then(a.id.cmp(&b.id));
    candidates.select_nth_unstable_by(k - 1, compare);
    candidates.truncate(k);
    candidates.sort_unstable_by(compare);
    candidates
}
