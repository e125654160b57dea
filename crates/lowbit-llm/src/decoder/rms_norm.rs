//! RMSNorm on the host, for calibration.

/// Returns the mean of the squares of `values`.
pub fn compute_mean_square(values: &[f32]) -> f32 {
    // Independent accumulators let the loop vectorize.
    const LANE_COUNT: usize = 16;
    let mut sums = [0.0; LANE_COUNT];
    let (chunks, remainder) = values.as_chunks::<LANE_COUNT>();
    for chunk in chunks {
        sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += value * value);
    }
    sums.into_iter().chain(remainder.iter().map(|value| value * value)).sum::<f32>() / values.len() as f32
}

/// Applies RMSNorm in place to each row of `rows`. A row has the length of `weight`.
pub fn normalize_rows(rows: &mut [f32], weight: &[f32], epsilon: f32) {
    for row in rows.chunks_exact_mut(weight.len()) {
        let scale = (compute_mean_square(row) + epsilon).sqrt().recip();
        row.iter_mut().zip(weight).for_each(|(value, weight)| *value *= scale * weight);
    }
}
