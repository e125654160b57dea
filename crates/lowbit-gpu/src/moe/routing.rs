//! The device version of [`Routing::select_experts`], with one block per token.

use cubecl::prelude::*;
use lowbit_compute::{Router, Routing};
use lowbit_formats::Result;

use crate::Gpu;
use crate::buffer::{Buffer, get_optional_view};
use crate::driver::DeviceMemory;
use crate::launch::{DEFAULT_BLOCK_DIM, LaunchConfig, get_linear_block_index, kernel_params};
use crate::math::{sigmoid, to_sort_key};
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

/// An assignment is an expert ID followed by the bits of its routing weight.
pub const WORDS_PER_ASSIGNMENT: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct RoutingVariant {
    expert_count: usize,
    experts_per_token: usize,
    group_count: usize,
    top_k_group_count: usize,
    is_sigmoid: bool,
    normalizes_weights: bool,
    has_bias: bool,
}

kernel_params! {
    struct RoutingParams / RoutingArgs {
        logits: MatrixView / MatrixViewArgs,
        bias: MatrixView / MatrixViewArgs,
        /// Has no rows if the router has no scales.
        expert_scales: MatrixView / MatrixViewArgs,
        normalization_epsilon: f32,
        weight_scale: f32,
        /// `[tokens, experts_per_token, WORDS_PER_ASSIGNMENT]`, highest-ranked expert first.
        assignments: Box<[u32]>,
    }
}

/// Writes the `assignments` of each row of `logits`. The routing weights include `output_scale`.
pub fn route_tokens(
    gpu: &Gpu,
    router: &Router<Gpu>,
    output_scale: f32,
    logits: &Buffer,
    assignments: &DeviceMemory,
) -> Result<()> {
    let &Router { input: _, norm: _, matrix: _, selection_bias, expert_scales, routing } = router;
    let &Routing {
        experts_per_token,
        is_sigmoid,
        group_count,
        top_k_group_count,
        normalizes_weights,
        normalization_epsilon,
        routed_scaling_factor,
    } = routing;
    let expert_count = logits.column_count;
    assert!(experts_per_token <= expert_count);
    assert!(selection_bias.into_iter().chain(expert_scales).all(|vector| vector.column_count == expert_count));

    let variant = RoutingVariant {
        expert_count,
        experts_per_token,
        group_count,
        top_k_group_count,
        is_sigmoid,
        normalizes_weights,
        has_bias: selection_bias.is_some(),
    };
    let args = RoutingArgs {
        logits: logits.as_view(gpu),
        bias: get_optional_view(gpu, selection_bias),
        expert_scales: get_optional_view(gpu, expert_scales),
        normalization_epsilon,
        weight_scale: routed_scaling_factor * output_scale,
        assignments,
    };
    let config = LaunchConfig::from_block_count(logits.row_count, DEFAULT_BLOCK_DIM);
    gpu.launch_kernel(route_tokens_kernel::expand, variant, config, args)
}

/// Returns the position of `sort_keys[index]` in descending order. Ties go to the lower index.
#[cube]
fn compute_rank(sort_keys: &Shared<[u32]>, index: usize, #[comptime] key_count: usize) -> usize {
    let sort_key = sort_keys[index];
    let mut rank = 0usize;
    for other in 0..key_count {
        rank += usize::cast_from(sort_keys[other] > sort_key || (sort_keys[other] == sort_key && other < index));
    }
    rank
}

/// Returns the score by which `expert` is selected. The bias affects the selection, but not the routing weight.
#[cube]
fn get_biased_score(
    params: &RoutingParams,
    scores: &Shared<[f32]>,
    expert: usize,
    #[comptime] variant: RoutingVariant,
) -> f32 {
    if comptime!(variant.has_bias) { scores[expert] + params.bias.get(0usize, expert) } else { scores[expert] }
}

#[cube]
fn route_tokens_kernel(mut params: RoutingParams, #[comptime] variant: RoutingVariant) {
    let token = min(get_linear_block_index(), params.logits.row_count - 1);
    let thread = UNIT_POS_X as usize;
    let expert_count = comptime!(variant.expert_count);
    let experts_per_token = comptime!(variant.experts_per_token);
    let group_count = comptime!(variant.group_count);
    let mut scores = Shared::<[f32]>::new_slice(expert_count);
    let mut sort_keys = Shared::<[u32]>::new_slice(expert_count);
    wait_for_grid_dependency();

    // Score each expert by its sigmoid, or by its softmax numerator.
    let mut max_logit = f32::MIN.runtime();
    if comptime!(!variant.is_sigmoid) {
        for expert in 0..expert_count {
            max_logit = max(max_logit, params.logits.get(token, expert));
        }
    }
    for expert in range_stepped(thread, expert_count, DEFAULT_BLOCK_DIM) {
        let logit = params.logits.get(token, expert);
        scores[expert] = if comptime!(variant.is_sigmoid) { sigmoid(logit) } else { (logit - max_logit).exp() };
        sort_keys[expert] = to_sort_key(get_biased_score(&params, &scores, expert, variant));
    }
    sync_cube();

    // Group-limited routing ranks the groups by the sum of their two best scores, and masks all but the top groups.
    if comptime!(variant.top_k_group_count < variant.group_count) {
        let mut group_sort_keys = Shared::<[u32]>::new_slice(group_count);
        let group_size = comptime!(variant.expert_count / variant.group_count);
        for group in range_stepped(thread, group_count, DEFAULT_BLOCK_DIM) {
            let mut best_score = f32::MIN.runtime();
            let mut second_score = f32::MIN.runtime();
            for member in 0..group_size {
                let score = get_biased_score(&params, &scores, group * group_size + member, variant);
                second_score = max(second_score, min(best_score, score));
                best_score = max(best_score, score);
            }
            group_sort_keys[group] =
                to_sort_key(if comptime!(group_size > 1) { best_score + second_score } else { best_score });
        }
        sync_cube();

        for expert in range_stepped(thread, expert_count, DEFAULT_BLOCK_DIM) {
            if compute_rank(&group_sort_keys, expert / group_size, group_count) >= comptime!(variant.top_k_group_count)
            {
                sort_keys[expert] = 0;
            }
        }
        sync_cube();
    }

    let mut selected_experts = Shared::<[usize]>::new_slice(experts_per_token);
    for expert in range_stepped(thread, expert_count, DEFAULT_BLOCK_DIM) {
        let rank = compute_rank(&sort_keys, expert, expert_count);
        if rank < experts_per_token {
            selected_experts[rank] = expert;
        }
    }
    sync_cube();

    for rank in range_stepped(thread, experts_per_token, DEFAULT_BLOCK_DIM) {
        let mut denominator = comptime!(if variant.is_sigmoid { 1f32 } else { 0f32 }).runtime();
        if comptime!(variant.normalizes_weights) {
            denominator = params.normalization_epsilon;
            for other_rank in 0..experts_per_token {
                denominator += scores[selected_experts[other_rank]];
            }
        } else if comptime!(!variant.is_sigmoid) {
            for expert in 0..expert_count {
                denominator += scores[expert];
            }
        }

        let selected_expert = selected_experts[rank];
        let mut weight = scores[selected_expert] / denominator * params.weight_scale;
        if params.expert_scales.row_count > 0 {
            weight *= params.expert_scales.get(0usize, selected_expert);
        }
        let offset = WORDS_PER_ASSIGNMENT * (token * experts_per_token + rank);
        params.assignments[offset] = selected_expert as u32;
        params.assignments[offset + 1] = u32::reinterpret(weight);
    }
}
