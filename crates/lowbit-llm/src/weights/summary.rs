//! Totals of a model's tensors by kind and format.

use std::collections::BTreeMap;
use std::ops::Add;

use lowbit_formats::Format;

use super::tensor::{Tensor, TensorKind};

/// The total size of a set of tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TensorTotals {
    /// The number of tensors.
    pub tensor_count: usize,
    /// The number of weights.
    pub weight_count: usize,
    /// The number of bytes, including scales and padding.
    pub byte_count: usize,
}

impl TensorTotals {
    /// Returns the mean bits per weight, including scales and padding.
    pub fn bits_per_weight(&self) -> f64 {
        8.0 * self.byte_count as f64 / self.weight_count as f64
    }
}

impl Add for TensorTotals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            tensor_count: self.tensor_count + other.tensor_count,
            weight_count: self.weight_count + other.weight_count,
            byte_count: self.byte_count + other.byte_count,
        }
    }
}

/// The totals of a model's tensors for each combination of kind and format.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightSummary(pub BTreeMap<(TensorKind, Format), TensorTotals>);

impl WeightSummary {
    /// Computes the totals of `tensors`.
    pub fn from_tensors(tensors: &[Tensor]) -> Self {
        let mut groups = BTreeMap::<_, TensorTotals>::new();
        for Tensor { kind, info, .. } in tensors {
            let totals = groups.entry((*kind, info.format)).or_default();
            totals.tensor_count += 1;
            totals.weight_count += info.row_count * info.column_count;
            totals.byte_count += info.byte_count();
        }
        Self(groups)
    }

    /// Returns the totals of all tensors of one kind.
    pub fn sum_by_kind(&self, kind: TensorKind) -> TensorTotals {
        let groups = self.0.iter().filter(|((group_kind, _), _)| *group_kind == kind);
        groups.map(|(_, &totals)| totals).fold(TensorTotals::default(), Add::add)
    }

    /// Returns the totals of all tensors.
    pub fn sum_all(&self) -> TensorTotals {
        self.0.values().copied().fold(TensorTotals::default(), Add::add)
    }

    /// Returns the mean bits per weight of the layer matrices, including experts and scales.
    pub fn bits_per_weight(&self) -> f64 {
        (self.sum_by_kind(TensorKind::Projection) + self.sum_by_kind(TensorKind::Expert)).bits_per_weight()
    }
}
