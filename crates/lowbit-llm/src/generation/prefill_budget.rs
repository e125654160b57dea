//! Divides a step's prefill budget among requests, so that a step takes a bounded time and no submission starves.
//!
//! The unit of the budget is the cost of one token at the start of a prompt.

/// Per token, the linear layers take about `12 * hidden_size²` multiply-accumulates in each layer, and attention takes
/// `2 * hidden_size` per position at a lower rate. They take equal time near this multiple of `hidden_size`.
const BREAK_EVEN_POSITION_FACTOR: usize = 4;
/// The upper bound on the cost of a token without logits, which keeps chunks large enough for the prefill kernels.
const MAX_TOKEN_COST: usize = 4;
/// The cost of a token that needs logits, which also bounds the memory for a step's logits.
const LOGITS_TOKEN_COST: usize = 8;

/// The tokens that one request has left to prefill.
#[derive(Clone, Copy)]
pub struct PrefillDemand {
    pub submission_id: u64,
    pub token_count: usize,
    pub token_cost: usize,
}

/// Returns the cost of prefilling a token at `position`.
pub fn estimate_token_cost(position: usize, hidden_size: usize, needs_logits: bool) -> usize {
    if needs_logits {
        LOGITS_TOKEN_COST
    } else {
        MAX_TOKEN_COST.min(1 + position / (BREAK_EVEN_POSITION_FACTOR * hidden_size))
    }
}

/// Returns the chunk size for each of `demands`, which are in order of admission.
///
/// `budget` is divided among submissions, and each spends its share on its requests in order.
pub fn allocate_prefill_budget(demands: &[PrefillDemand], budget: usize) -> Vec<usize> {
    // A submission's total is kept at the index of its first request that has tokens to prefill.
    let find_leader_index = |submission_id: u64| {
        demands.iter().position(|demand| demand.submission_id == submission_id && demand.token_count > 0)
    };
    let mut total_costs = vec![0; demands.len()];
    let mut leader_indices = Vec::new();
    for (index, demand) in demands.iter().enumerate() {
        let leader_index = find_leader_index(demand.submission_id).unwrap_or(index);
        total_costs[leader_index] += demand.token_count * demand.token_cost;
        leader_indices.push(leader_index);
    }

    let mut shares = divide_budget(&total_costs, budget);
    let chunk_sizes = demands.iter().zip(leader_indices).map(|(demand, leader_index)| {
        let chunk_size = demand.token_count.min(shares[leader_index] / demand.token_cost);
        shares[leader_index] -= chunk_size * demand.token_cost;
        chunk_size
    });
    chunk_sizes.collect()
}

/// Returns the share of `budget` for each of `costs`. Lower costs have priority, but half of the budget is reserved for
/// the first nonzero cost to prevent starvation.
fn divide_budget(costs: &[usize], mut budget: usize) -> Vec<usize> {
    let mut shares = vec![0; costs.len()];
    if let Some(oldest_index) = costs.iter().position(|&cost| cost > 0) {
        shares[oldest_index] = costs[oldest_index].min(budget / 2);
        budget -= shares[oldest_index];
    }

    let mut indices_by_cost = Vec::from_iter(0..costs.len());
    indices_by_cost.sort_by_key(|&index| costs[index]);
    for index in indices_by_cost {
        let added_share = (costs[index] - shares[index]).min(budget);
        shares[index] += added_share;
        budget -= added_share;
    }
    shares
}

#[cfg(test)]
mod tests {
    use super::*;

    fn allocate_to_separate_submissions(token_counts: &[usize], budget: usize) -> Vec<usize> {
        let make_demand = |(submission_id, &token_count)| PrefillDemand { submission_id, token_count, token_cost: 1 };
        allocate_prefill_budget(&Vec::from_iter((0..).zip(token_counts).map(make_demand)), budget)
    }

    #[test]
    fn prefill_budget_favors_short_prompts_without_starving_the_oldest() {
        assert_eq!(allocate_to_separate_submissions(&[0, 5000, 100, 20, 30], 128), [0, 64, 14, 20, 30]);
        assert_eq!(allocate_to_separate_submissions(&[5000, 20], 128), [108, 20]);
        assert_eq!(allocate_to_separate_submissions(&[3, 0, 9], usize::MAX), [3, 0, 9]);
    }

    #[test]
    fn submission_with_many_short_prompts_gets_one_share() {
        let mut demands = vec![PrefillDemand { submission_id: 0, token_count: 30, token_cost: 1 }; 5];
        demands.push(PrefillDemand { submission_id: 1, token_count: 60, token_cost: 1 });
        assert_eq!(allocate_prefill_budget(&demands, 128), [30, 30, 8, 0, 0, 60]);
    }

    #[test]
    fn chunks_shrink_with_position_and_for_tokens_that_need_logits() {
        let compute_chunk_size = |position, needs_logits| {
            let token_cost = estimate_token_cost(position, 512, needs_logits);
            allocate_prefill_budget(&[PrefillDemand { submission_id: 0, token_count: 1000, token_cost }], 128)[0]
        };
        assert_eq!([0, 2048, 6144, 1 << 20].map(|position| compute_chunk_size(position, false)), [128, 64, 32, 32]);
        assert_eq!(compute_chunk_size(0, true), 16);
    }
}
