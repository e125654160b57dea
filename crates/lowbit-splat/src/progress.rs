//! Combines the progress of the stages of a run. Progress is reported about once per layer.

use std::cell::RefCell;
use std::ops::ControlFlow;

use lowbit_formats::{Progress, Result, Stage};

/// The stages of a run, in execution order.
const STAGES: [Stage; 6] = [Stage::Matte, Stage::Dino, Stage::Vae, Stage::Sampler, Stage::Octree, Stage::Gaussians];
/// The anchor count at which the decoders' costs were measured.
const REFERENCE_ANCHOR_COUNT: f32 = 8192.0;

/// Receives the completed fraction of one stage, from 0 to 1. It cancels the stage by returning an error.
pub type FractionReporter<'a> = &'a dyn Fn(f32) -> Result<()>;

/// Converts the progress of each stage to that of the whole run.
pub struct ProgressTracker<'a> {
    on_progress: RefCell<&'a mut dyn FnMut(Progress) -> ControlFlow<()>>,
    /// The estimated cost of each of [`STAGES`] at the published model sizes, in forward passes of the denoiser.
    stage_costs: [f32; STAGES.len()],
}

impl<'a> ProgressTracker<'a> {
    /// `sampler_cost` is in forward passes of the denoiser.
    pub fn new(
        on_progress: &'a mut dyn FnMut(Progress) -> ControlFlow<()>,
        needs_matte: bool,
        sampler_cost: f32,
        anchor_count: usize,
    ) -> Self {
        let relative_anchor_count = anchor_count as f32 / REFERENCE_ANCHOR_COUNT;
        let matte_cost = if needs_matte { 0.25 } else { 0.0 };
        let dino_cost = 0.4;
        let vae_cost = 0.3;
        let octree_cost = 0.15 * relative_anchor_count;
        // Self-attention makes the Gaussian decoder's cost quadratic in the anchor count.
        let gaussians_cost = (0.3 + 0.2 * relative_anchor_count) * relative_anchor_count;
        Self {
            on_progress: on_progress.into(),
            stage_costs: [matte_cost, dino_cost, vae_cost, sampler_cost, octree_cost, gaussians_cost],
        }
    }

    /// Returns the [`FractionReporter`] of `stage`. It returns `Error::Cancelled` if `on_progress` breaks.
    pub fn track_stage(&self, stage: Stage) -> impl Fn(f32) -> Result<()> {
        let stage_index = STAGES.iter().position(|&other| other == stage).expect("the stage belongs to a splat run");
        move |stage_fraction| {
            let total_cost: f32 = self.stage_costs.iter().sum();
            let earlier_cost: f32 = self.stage_costs[..stage_index].iter().sum();
            let fraction = (earlier_cost + stage_fraction * self.stage_costs[stage_index]) / total_cost;
            Progress::from_fraction(stage, fraction).report_to(&mut *self.on_progress.borrow_mut())
        }
    }
}
