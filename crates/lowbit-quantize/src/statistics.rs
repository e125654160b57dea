//! Robust statistics for calibration, where a few outliers would dominate a mean.

/// Returns the median of `values` (the upper one for an even count), or 0 if there are none.
pub fn compute_median(values: impl Iterator<Item = f32>) -> f32 {
    let mut values = Vec::from_iter(values);
    if values.is_empty() {
        return 0.0;
    }
    let middle_index = values.len() / 2;
    let (_, median, _) = values.select_nth_unstable_by(middle_index, f32::total_cmp);
    *median
}
