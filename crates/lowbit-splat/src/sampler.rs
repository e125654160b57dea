//! The flow-matching Euler sampler, with classifier-free guidance or Idol Turbo's LoRA.

use lowbit_compute::VisionOps;
use lowbit_formats::Result;

use crate::networks::denoiser::{Denoiser, ImageFeatures, Lora, Sample, Shape};
use crate::networks::loader::WeightLoader;
use crate::progress::FractionReporter;

/// The timestep shift, which concentrates the steps at high noise levels.
const TIMESTEP_SHIFT: f64 = 3.0;
/// Idol Turbo switches from its `slow` adapter to its `fast` adapter below this time.
const ADAPTER_SWITCH_TIME: f64 = 0.5;

/// The state of the sampler between two steps.
#[derive(Clone)]
pub struct SamplerState {
    pub completed_step_count: usize,
    pub sample: Sample,
}

pub struct Sampler<'a, D> {
    pub denoiser_loader: WeightLoader<'a, D>,
    pub lora_loader: Option<WeightLoader<'a, D>>,
    pub shape: Shape,
    pub step_count: usize,
    /// The scale of classifier-free guidance. With a scale of 1, there is no unconditional pass.
    pub guidance_scale: f32,
}

impl<D: VisionOps> Sampler<'_, D> {
    pub fn has_guidance(&self) -> bool {
        self.guidance_scale > 1.0
    }

    /// Runs the steps that remain after `state`, and calls `on_step` after each one.
    pub fn run_steps(
        &self,
        features: &ImageFeatures,
        mut state: SamplerState,
        on_step: &dyn Fn(&SamplerState) -> Result<()>,
        report_progress: FractionReporter,
    ) -> Result<Sample> {
        // The LoRA is merged into the weights, so the denoiser is loaded once for each adapter.
        while state.completed_step_count < self.step_count {
            report_progress(state.completed_step_count as f32 / self.step_count as f32)?;
            let adapter = self.select_adapter(state.completed_step_count);
            let lora =
                self.lora_loader.clone().zip(adapter).map(|(loader, adapter_name)| Lora { loader, adapter_name });
            let denoiser = Denoiser::load(&self.denoiser_loader, lora, self.shape)?;

            let mut contexts = vec![denoiser.compute_context(features)?];
            if self.has_guidance() {
                contexts.push(denoiser.compute_unconditional_context(features)?);
            }

            let steps = state.completed_step_count..self.step_count;
            for step in steps.take_while(|&step| self.select_adapter(step) == adapter) {
                let report_step = |fraction: f32| report_progress((step as f32 + fraction) / self.step_count as f32);
                let velocities =
                    denoiser.predict_velocities(&state.sample, self.get_time(step), &contexts, &report_step)?;
                self.apply_euler_step(step, &velocities, &mut state.sample);
                state.completed_step_count += 1;
                on_step(&state)?;
            }
        }
        Ok(state.sample)
    }

    /// `velocities` holds the conditional velocity, followed by the unconditional one if there is guidance.
    fn apply_euler_step(&self, step: usize, velocities: &[Sample], sample: &mut Sample) {
        let step_size = (self.get_time(step) - self.get_time(step + 1)) as f32;
        for (velocity, weight) in velocities.iter().zip([self.guidance_scale, 1.0 - self.guidance_scale]) {
            let values = sample.latent.iter_mut().chain(&mut sample.camera);
            for (value, derivative) in values.zip(velocity.latent.iter().chain(&velocity.camera)) {
                *value -= step_size * weight * derivative;
            }
        }
    }

    /// Returns the shifted time at the start of `step`, from 1 to 0. Both operands of the division are integers, so a
    /// time of [`ADAPTER_SWITCH_TIME`] is exact.
    fn get_time(&self, step: usize) -> f64 {
        let remaining_step_count = (self.step_count - step) as f64;
        TIMESTEP_SHIFT * remaining_step_count / (self.step_count as f64 + (TIMESTEP_SHIFT - 1.0) * remaining_step_count)
    }

    fn select_adapter(&self, step: usize) -> Option<&'static str> {
        self.lora_loader.as_ref().map(|_| if self.get_time(step) < ADAPTER_SWITCH_TIME { "fast" } else { "slow" })
    }
}
