//! The ways in which a checkpoint may store a tensor, other than as it is and under its own name.

use std::ops::Range;

use lowbit_compute::ScanShape;

use super::hyper_connection::HyperConnectionTensor;
use super::layer::LayerSpec;
use super::model::ModelSpec;
use super::recurrent::{RecurrentSpec, RecurrentTensor};
use super::tensor_table::{MlpProjection, TensorRole as Role};
use super::token_mixer::TokenMixer;

/// An alternative name and layout under which a checkpoint may store a matrix and its bias.
#[derive(Clone, Copy, Debug)]
pub enum Alias {
    /// The name in the family's published checkpoints, which exporters also write.
    Published(&'static str),
    /// Some rows of a matrix that also holds other projections of the same input.
    Fused(&'static str, Fusion),
    /// One tensor for all experts of a layer: `[experts, rows, columns]`.
    Stacked(&'static str),
    /// Like `Stacked`, with each expert's gate rows before its up rows: `[experts, 2 * rows, columns]`.
    StackedGateUp(&'static str),
    /// Like `Stacked`, but float weights are stored as `[experts, columns, rows]`.
    InputMajor(&'static str),
    /// Like `InputMajor`, with each expert's gate and up rows alternating.
    InputMajorGateUp(&'static str),
}

/// The order of the rows of a matrix that holds several projections.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fusion {
    /// The gate rows of an MLP, then its up rows.
    GateUp,
    /// Alternating gate and up rows.
    InterleavedGateUp,
    /// The query rows of grouped-query attention, then its key rows, then its value rows.
    Qkv,
    /// The gated delta rule's query, key, value and output gate rows.
    DeltaInputGate,
    /// Like `DeltaInputGate`, for each key head in turn.
    DeltaInputGateByKeyHead,
    /// The gated delta rule's `beta` rows, then its time step rows.
    DeltaBetaTimeStep,
    /// Like `DeltaBetaTimeStep`, for each key head in turn.
    DeltaBetaTimeStepByKeyHead,
    /// The query rows of a block indexer, then its key rows.
    IndexerQueryKey,
    /// The down projection of a hyper-connection, then its injection rows.
    HyperConnectionDownInjection,
}

/// How the experts of a layer are stored in one tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stacking {
    /// `[experts, rows, columns]`.
    OutputMajor,
    /// `[experts, columns, rows]` for float weights.
    InputMajor,
}

/// An [`Alias`] as its independent properties.
#[derive(Clone, Copy, Debug)]
pub struct StorageLayout {
    /// The name, in the form of a [`TensorName`](super::TensorName)'s.
    pub pattern: &'static str,
    pub fusion: Option<Fusion>,
    pub stacking: Option<Stacking>,
}

/// The rows that one projection has in a fused matrix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FusedRows {
    /// The number of rows of the fused matrix.
    pub total_row_count: usize,
    /// The number of groups, which repeat the same order of projections.
    group_count: usize,
    /// The rows within each group, for each consecutive part of the projection.
    group_ranges: Vec<Range<usize>>,
}

/// A function that llama.cpp's converter applies to each element of a vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GgufTransform {
    /// `1 + weight`, for a norm that has a unit offset.
    UnitOffset,
    /// `-exp(A_log)`, the decay rate of a recurrent layer.
    NegatedExp,
}

impl Alias {
    pub(crate) fn to_layout(self) -> StorageLayout {
        let build_layout = |pattern, fusion, stacking| StorageLayout { pattern, fusion, stacking };
        match self {
            Self::Published(pattern) => build_layout(pattern, None, None),
            Self::Fused(pattern, fusion) => build_layout(pattern, Some(fusion), None),
            Self::Stacked(pattern) => build_layout(pattern, None, Some(Stacking::OutputMajor)),
            Self::StackedGateUp(pattern) => build_layout(pattern, Some(Fusion::GateUp), Some(Stacking::OutputMajor)),
            Self::InputMajor(pattern) => build_layout(pattern, None, Some(Stacking::InputMajor)),
            Self::InputMajorGateUp(pattern) => {
                build_layout(pattern, Some(Fusion::InterleavedGateUp), Some(Stacking::InputMajor))
            }
        }
    }
}

impl Fusion {
    /// Locates the `row_count` rows of the projection `role` of `layer`. Returns `None` if this fusion does not apply
    /// to such a layer.
    pub(crate) fn locate_rows(
        self,
        spec: &ModelSpec,
        layer: &LayerSpec,
        role: Role,
        row_count: usize,
    ) -> Option<FusedRows> {
        match (self, layer.get_token_mixer()) {
            (Self::GateUp, _) => FusedRows::locate(&list_gate_up_parts(role, row_count)?, role, 1),
            (Self::InterleavedGateUp, _) => FusedRows::locate(&list_gate_up_parts(role, row_count)?, role, row_count),
            (Self::Qkv, Some(TokenMixer::Gqa(gqa))) => {
                let parts = gqa.list_input_projections().into_iter().map(|part| (part.role, part.row_count));
                let parts = parts.filter(|(role, _)| matches!(role, Role::Query | Role::Key | Role::Value));
                FusedRows::locate(&Vec::from_iter(parts), role, 1)
            }
            (Self::IndexerQueryKey, Some(TokenMixer::Gqa(gqa))) => {
                let indexer = gqa.indexer?;
                let query_size = indexer.head_count * indexer.head_dim;
                FusedRows::locate(&[(Role::IndexerQuery, query_size), (Role::IndexerKey, indexer.head_dim)], role, 1)
            }
            (Self::HyperConnectionDownInjection, _) => {
                let Role::HyperConnection(site, _) = role else { return None };
                let connection = spec.hyper_connection?;
                let down = (Role::HyperConnection(site, HyperConnectionTensor::Down), connection.rank);
                let injection =
                    (Role::HyperConnection(site, HyperConnectionTensor::Injection), connection.stream_count);
                FusedRows::locate(&[down, injection], role, 1)
            }
            (_, Some(TokenMixer::Recurrent(RecurrentSpec::GatedDelta(delta)))) => {
                self.locate_delta_rows(delta.shape, role)
            }
            _ => None,
        }
    }

    fn locate_delta_rows(self, shape: ScanShape, role: Role) -> Option<FusedRows> {
        use RecurrentTensor::{Beta, Gate, Input, TimeStep};
        let key_size = shape.key_head_count * shape.key_head_dim;
        let value_size = shape.compute_value_size();
        let locate = |parts: &[(RecurrentTensor, usize)], group_count| {
            let parts = parts.iter().map(|&(tensor, row_count)| (Role::Recurrent(tensor), row_count));
            FusedRows::locate(&Vec::from_iter(parts), role, group_count)
        };
        let beta_time_step = [(Beta, shape.value_head_count), (TimeStep, shape.value_head_count)];
        match self {
            Self::DeltaInputGate => locate(&[(Input, shape.compute_qkv_size()), (Gate, value_size)], 1),
            Self::DeltaInputGateByKeyHead => {
                let parts = [(Input, key_size), (Input, key_size), (Input, value_size), (Gate, value_size)];
                locate(&parts, shape.key_head_count)
            }
            Self::DeltaBetaTimeStep => locate(&beta_time_step, 1),
            Self::DeltaBetaTimeStepByKeyHead => locate(&beta_time_step, shape.key_head_count),
            _ => None,
        }
    }
}

/// Returns the gate and up projections of the MLP that has the projection `role`, each with `row_count` rows.
fn list_gate_up_parts(role: Role, row_count: usize) -> Option<[(Role, usize); 2]> {
    let get_role = match role {
        Role::Mlp(_) => Role::Mlp,
        Role::SharedExpert(_) => Role::SharedExpert,
        Role::Expert(_) => Role::Expert,
        _ => return None,
    };
    Some([MlpProjection::Gate, MlpProjection::Up].map(|projection| (get_role(projection), row_count)))
}

impl FusedRows {
    /// Locates `role` among `parts`, which are roles and their row counts in the order that each group has them.
    fn locate(parts: &[(Role, usize)], role: Role, group_count: usize) -> Option<Self> {
        let sum_rows = |parts: &[(Role, usize)]| parts.iter().map(|(_, row_count)| row_count).sum::<usize>();
        let part_indices = (0..parts.len()).filter(|&index| parts[index].0 == role);
        let group_ranges = Vec::from_iter(
            part_indices.map(|index| sum_rows(&parts[..index]) / group_count..sum_rows(&parts[..=index]) / group_count),
        );
        (!group_ranges.is_empty()).then(|| Self { total_row_count: sum_rows(parts), group_count, group_ranges })
    }

    /// Returns the projection's rows in the fused matrix, if they are consecutive.
    pub fn to_range(&self) -> Option<Range<usize>> {
        (self.group_count == 1 && self.group_ranges.len() == 1).then(|| self.group_ranges[0].clone())
    }

    /// Iterates over the indices of the projection's rows in the fused matrix.
    pub fn iter_indices(&self) -> impl Iterator<Item = usize> {
        let group_starts = (0..self.total_row_count).step_by(self.total_row_count / self.group_count);
        self.group_ranges.iter().flat_map(move |rows| {
            group_starts.clone().flat_map(|group_start| group_start + rows.start..group_start + rows.end)
        })
    }
}

impl GgufTransform {
    /// Converts a value in transformers to the value in GGUF.
    pub fn apply(self, value: f32) -> f32 {
        match self {
            Self::UnitOffset => value + 1.0,
            Self::NegatedExp => -value.exp(),
        }
    }

    /// Converts a value in GGUF to the value in transformers. The result is not finite if there is none.
    pub fn invert(self, value: f32) -> f32 {
        match self {
            Self::UnitOffset => value - 1.0,
            Self::NegatedExp => (-value).ln(),
        }
    }
}
