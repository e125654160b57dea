//! The sizes and options of a mixture of experts.

use lowbit_compute::{MlpActivation, Routing};

use super::layer::NormSpec;
use super::mlp::MlpSpec;

/// A mixture of experts (MoE): the weighted sum of the routed experts that a token selects, plus any shared expert.
#[derive(Clone, Debug, PartialEq)]
pub struct MoeSpec {
    /// The number of routed experts.
    pub expert_count: usize,
    /// The intermediate size of a routed expert.
    pub intermediate_size: usize,
    /// The activation of a routed expert.
    pub activation: MlpActivation,
    /// Whether the projections of a routed expert have biases.
    pub has_expert_bias: bool,
    /// How the router's logits select and weight experts.
    pub routing: Routing,
    /// Whether the router's logits have a bias.
    pub has_router_bias: bool,
    /// Whether a bias is added to the scores when selecting experts. It does not affect their weights.
    pub has_selection_bias: bool,
    /// Whether each expert's routing weight is multiplied by a learned scale.
    pub has_expert_scales: bool,
    /// The narrower space in which the routed experts run, if there is one.
    pub latent: Option<LatentExpertsSpec>,
    /// The expert that every token runs, if there is one.
    pub shared_expert: Option<MlpSpec>,
    /// Whether the shared expert is multiplied by the sigmoid of a projection of its input to one value. It must then
    /// have neither biases nor a sub-norm.
    pub has_shared_expert_gate: bool,
    /// If set, the routed experts and the shared expert are parallel branches, each between its own two norms of this
    /// kind. The sublayer's pre-norm is the shared expert's. The router also has its own norm, whose output is divided
    /// by the square root of the hidden size.
    pub branch_norm: Option<NormSpec>,
}

/// The projections to the inputs of the routed experts, and from the sum of their outputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LatentExpertsSpec {
    /// The input and output size of a routed expert.
    pub size: usize,
    /// Whether both projections have biases.
    pub has_bias: bool,
}

impl MoeSpec {
    /// Creates an MoE that has only a router and routed experts, without biases.
    pub fn new(expert_count: usize, intermediate_size: usize, activation: MlpActivation, routing: Routing) -> Self {
        Self {
            expert_count,
            intermediate_size,
            activation,
            has_expert_bias: false,
            routing,
            has_router_bias: false,
            has_selection_bias: false,
            has_expert_scales: false,
            latent: None,
            shared_expert: None,
            has_shared_expert_gate: false,
            branch_norm: None,
        }
    }

    /// Returns one routed expert as an MLP.
    pub fn to_expert_mlp(&self) -> MlpSpec {
        MlpSpec { has_bias: self.has_expert_bias, ..MlpSpec::new(self.intermediate_size, self.activation) }
    }

    /// Returns the input and output size of a routed expert, in a model of `hidden_size`.
    pub fn get_expert_input_size(&self, hidden_size: usize) -> usize {
        self.latent.map_or(hidden_size, |latent| latent.size)
    }

    /// Returns the expert IDs in load order. High-precision experts come first, so that experts of one format are
    /// contiguous. Group-limited routing depends on the IDs, so it keeps the original order.
    pub(crate) fn compute_load_order(&self, is_high_precision: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.expert_count);
        if self.routing.top_k_group_count == self.routing.group_count {
            order.sort_by_cached_key(|&expert_id| !is_high_precision(expert_id));
        }
        order
    }
}

#[cfg(test)]
mod tests {
    use lowbit_compute::Activation;
    use rand::{RngExt, SeedableRng};

    use super::*;

    #[test]
    fn load_order_puts_high_precision_experts_first_and_preserves_routing() {
        const EXPERT_COUNT: usize = 256;
        let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for (group_count, top_k_group_count) in [(1, 1), (4, 4), (4, 2)] {
            let routing = Routing {
                is_sigmoid: true,
                group_count,
                top_k_group_count,
                routed_scaling_factor: 2.5,
                ..Routing::new(8)
            };
            let moe = MoeSpec::new(EXPERT_COUNT, 1, MlpActivation::Gated(Activation::Silu), routing);
            let is_high_precision: [bool; EXPERT_COUNT] = std::array::from_fn(|_| rng.random_ratio(1, 4));
            let order = moe.compute_load_order(|id| is_high_precision[id]);
            assert_eq!(order.is_sorted_by_key(|&id| !is_high_precision[id]), top_k_group_count == group_count);

            let permute = |values: &[f32]| Vec::from_iter(order.iter().map(|&id| values[id]));
            for _ in 0..100 {
                let logits: [f32; EXPERT_COUNT] = std::array::from_fn(|_| rng.random_range(-3.0..3.0));
                let bias: [f32; EXPERT_COUNT] = std::array::from_fn(|_| rng.random_range(-0.2..0.2));
                let selected = routing.select_experts(&permute(&logits), Some(&permute(&bias)));
                let actual = Vec::from_iter(selected.into_iter().map(|(id, weight)| (order[id], weight)));
                assert_eq!(actual, routing.select_experts(&logits, Some(&bias)));
            }
        }
    }
}
