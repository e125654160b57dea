//! Converts the measured error of each matrix to a KL divergence, at the rates that the probes measured.

use std::collections::BTreeMap;

use super::state::{MatrixError, MatrixGroup, Sensitivities};
use crate::statistics::compute_median;

/// The weight with which each expert's error is blended with its layer's mean, since other text selects other experts.
const EXPERT_SMOOTHING: f32 = 0.1;

/// The KL divergence per unit of relative MSE that one probe measured.
pub struct ProbeRate<'a> {
    pub group: &'a MatrixGroup,
    pub kl_per_mse: f32,
}

/// Blends each of `errors` with the mean of its group, and multiplies it by the group's interpolated rate.
pub fn convert_errors_to_kl(errors: &[MatrixError], rates: &[ProbeRate]) -> Sensitivities {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for error in errors {
        groups.entry(&error.group).or_default().push(error);
    }

    let mut sensitivities = Sensitivities::new();
    for (group, errors) in groups {
        let kl_per_mse = interpolate_rate(group, rates);
        let mse_sum: f32 = errors.iter().map(|error| error.relative_mse).sum();
        for error in &errors {
            let smoothed_mse =
                (1.0 - EXPERT_SMOOTHING) * error.relative_mse + EXPERT_SMOOTHING * mse_sum / errors.len() as f32;
            // A table of per-layer embeddings has an error in every layer.
            *sensitivities.entry(error.matrix_name.clone()).or_default() += smoothed_mse * kl_per_mse;
        }
    }
    sensitivities
}

/// Interpolates geometrically between the nearest probes of the same kind as `group`. If that kind has no probe,
/// returns the median of all `rates`.
fn interpolate_rate(group: &MatrixGroup, rates: &[ProbeRate]) -> f32 {
    let same_kind = rates.iter().filter(|rate| rate.group.kind == group.kind);
    let previous = same_kind.clone().rfind(|rate| rate.group.layer_index <= group.layer_index);
    let next = same_kind.clone().find(|rate| rate.group.layer_index > group.layer_index);
    match (previous, next) {
        (Some(previous), Some(next)) => {
            let start = previous.group.layer_index;
            let fraction = (group.layer_index - start) as f32 / (next.group.layer_index - start) as f32;
            previous.kl_per_mse.powf(1.0 - fraction) * next.kl_per_mse.powf(fraction)
        }
        (Some(nearest), None) | (None, Some(nearest)) => nearest.kl_per_mse,
        (None, None) => compute_median(rates.iter().map(|rate| rate.kl_per_mse)),
    }
}
