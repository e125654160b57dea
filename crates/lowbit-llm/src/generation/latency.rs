//! Estimates the cost of speculative decoding from measured step latencies.
//!
//! The cost depends on the hardware: an extra row increases step latency by a third on two CPU cores, and negligibly on
//! a GPU. In a mixture of experts (MoE) it also depends on how many experts consecutive tokens share.

use crate::state::{MAX_SPECULATIVE_STATES, ROLLBACK_TOKENS};

/// The maximum number of rows in a decode step that is still memory-bound. Each request uses one row, and draft tokens
/// may use the rest.
pub const MAX_VERIFY_ROWS: usize = 8;
// Rejecting draft tokens must never require pages that a sliding window has freed, or a recurrent state that
// was not kept.
const _: () = assert!(MAX_VERIFY_ROWS <= ROLLBACK_TOKENS && MAX_VERIFY_ROWS <= MAX_SPECULATIVE_STATES);

/// The decay of a measurement's weight with each later step.
const STEP_DECAY: f32 = 0.97;
/// The weight of a new measurement in the moving average of the draft model's latency.
const DRAFT_SMOOTHING: f32 = 0.1;
/// The factor on the draft latency after a step that skipped drafting. One slow measurement therefore cannot
/// disable drafting for good.
const SKIPPED_DRAFT_DECAY: f32 = 0.998;
/// The fraction of a step that an accepted token saves. It is below 1 because speculation already lowers the mean
/// time per token.
const ACCEPTED_TOKEN_SAVING: f32 = 0.8;
/// With this lower bound on the row cost, an improbable draft token is never verified.
const MIN_ROW_COST: f32 = 0.1;
/// With this upper bound on the row cost, a probable draft token is always verified, so that measurements continue. An
/// MoE has no bound, because a row that reads other experts can cost more than it saves.
const MAX_DENSE_ROW_COST: f32 = 0.6;
/// Below this sum of squared deviations, the row counts have varied too little to fit a slope.
const MIN_ROW_SUM_OF_SQUARES: f32 = 2.0;
/// The costs that are assumed until a slope can be fitted.
const INITIAL_COSTS: SpeculationCosts = SpeculationCosts { verify_row: 0.25, draft_step: 0.1 };
/// The row cost that is assumed for an MoE. While nothing is drafted, the variance of the row count decays until this
/// cost applies again, and one probable proposal renews the measurement.
const INITIAL_MOE_ROW_COST: f32 = 0.5;

/// The costs of speculative decoding, as fractions of the time that one accepted draft token saves.
#[derive(Clone, Copy, Debug)]
pub struct SpeculationCosts {
    /// The cost of verifying one draft token.
    pub verify_row: f32,
    /// The cost of one step of the draft model.
    pub draft_step: f32,
}

/// An exponentially weighted linear regression of decode step latency on row count.
#[derive(Default)]
pub struct StepLatencyModel {
    /// If set, these costs replace the estimate.
    fixed_costs: Option<SpeculationCosts>,
    is_moe: bool,
    total_weight: f32,
    mean_row_count: f32,
    mean_seconds: f32,
    /// The weighted sum of squared deviations of the row count.
    row_sum_of_squares: f32,
    /// The weighted sum of products of the deviations of row count and latency.
    sum_of_products: f32,
    mean_draft_seconds: f32,
}

impl StepLatencyModel {
    pub fn new(is_moe: bool) -> Self {
        Self { is_moe, ..Self::default() }
    }

    pub fn with_fixed_costs(costs: SpeculationCosts) -> Self {
        Self { fixed_costs: Some(costs), ..Self::default() }
    }

    /// Records a step of the target model that had only decode rows.
    pub fn record_step(&mut self, row_count: usize, seconds: f32) {
        let row_deviation = row_count as f32 - self.mean_row_count;
        self.total_weight = STEP_DECAY * self.total_weight + 1.0;
        self.mean_row_count += row_deviation / self.total_weight;
        self.mean_seconds += (seconds - self.mean_seconds) / self.total_weight;
        self.row_sum_of_squares =
            STEP_DECAY * self.row_sum_of_squares + row_deviation * (row_count as f32 - self.mean_row_count);
        self.sum_of_products = STEP_DECAY * self.sum_of_products + row_deviation * (seconds - self.mean_seconds);
    }

    /// Records a step of the draft model or MTP head that produced one draft token.
    pub fn record_draft_step(&mut self, seconds: f32) {
        self.mean_draft_seconds += DRAFT_SMOOTHING * (seconds - self.mean_draft_seconds);
    }

    /// Records that a draft step was not run, because its estimated cost exceeded its expected gain.
    pub fn record_skipped_draft_step(&mut self) {
        self.mean_draft_seconds *= SKIPPED_DRAFT_DECAY;
    }

    /// Estimates the costs in a step with `request_count` requests.
    pub fn estimate_costs(&self, request_count: usize) -> SpeculationCosts {
        if let Some(costs) = self.fixed_costs {
            return costs;
        }
        if self.row_sum_of_squares < MIN_ROW_SUM_OF_SQUARES {
            let verify_row = if self.is_moe { INITIAL_MOE_ROW_COST } else { INITIAL_COSTS.verify_row };
            return SpeculationCosts { verify_row, ..INITIAL_COSTS };
        }

        let request_count = request_count as f32;
        let row_seconds = self.sum_of_products / self.row_sum_of_squares;
        let fitted_step_seconds = self.mean_seconds + row_seconds * (request_count - self.mean_row_count);
        let step_seconds = fitted_step_seconds.max(self.mean_seconds / self.mean_row_count);
        let saved_seconds = (ACCEPTED_TOKEN_SAVING * step_seconds / request_count).max(f32::MIN_POSITIVE);
        let max_row_cost = if self.is_moe { f32::INFINITY } else { MAX_DENSE_ROW_COST };
        SpeculationCosts {
            verify_row: (row_seconds / saved_seconds).clamp(MIN_ROW_COST, max_row_cost),
            draft_step: self.mean_draft_seconds / saved_seconds,
        }
    }
}

#[test]
fn estimated_costs_track_recent_latencies() {
    let mut model = StepLatencyModel::default();
    for (step_seconds, row_seconds, expected_row_cost) in [(0.02, 0.008, 0.5), (0.1, 0.02, 0.25), (0.002, 0.0, 0.1)] {
        for row_count in (1..=4).cycle().take(600) {
            model.record_step(row_count, step_seconds + row_seconds * (row_count - 1) as f32);
            model.record_draft_step(step_seconds / 10.0);
        }
        let costs = model.estimate_costs(1);
        assert!((costs.verify_row - expected_row_cost).abs() < 0.01, "{costs:?}");
        assert!((costs.draft_step - 0.125).abs() < 0.01, "{costs:?}");
    }
}

#[test]
fn moe_drafts_only_while_the_measured_row_cost_pays() {
    const STEP_COUNT: usize = 2000;
    const ACCEPTANCE_RATE: f32 = 0.9;
    let mut model = StepLatencyModel::new(true);
    let mut compute_drafting_fraction = |relative_row_latency: f32| {
        let drafting_steps = (0..STEP_COUNT).filter(|step_index| {
            // A proposer has a probable token in two steps of three.
            let has_draft = step_index % 3 > 0 && model.estimate_costs(1).verify_row <= ACCEPTANCE_RATE;
            model.record_step(1 + usize::from(has_draft), 1.0 + f32::from(has_draft) * relative_row_latency);
            has_draft
        });
        drafting_steps.count() as f32 / STEP_COUNT as f32
    };
    assert!(compute_drafting_fraction(1.0) < 0.1);
    assert!(compute_drafting_fraction(0.4) > 0.6);
}
