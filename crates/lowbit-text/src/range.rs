//! Range validation for numeric generation parameters.

use std::ops::RangeInclusive;

use lowbit_formats::{Error, Result};

/// Returns an error that names the parameter unless `value` is in `range`. An end of `f32::MAX` means no upper bound.
pub fn validate_range(name: &str, value: f32, range: RangeInclusive<f32>) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }

    let bounds = if *range.end() == f32::MAX {
        format!("of {} or more", range.start())
    } else {
        format!("from {} to {}", range.start(), range.end())
    };
    Err(Error::Input(format!("{name} must be a number {bounds}, not {value}")))
}
