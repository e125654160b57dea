//! A layer's experts, stacked in a few allocations. Not every GPU API lets a kernel follow pointers, so a kernel finds
//! an expert by its offset in an allocation.

use std::sync::Arc;

use lowbit_compute::{Expert, ExpertProjections, ExpertStore, Projection};
use lowbit_formats::Result;

use crate::Gpu;
use crate::driver::DeviceMemory;
use crate::linear::expert_dispatch::NOT_IN_GROUP;
use crate::linear::expert_matmul::ExpertGroupWeights;
use crate::weights::upload::upload_segments;
use crate::weights::{Matrix, Segment};

pub struct StackedExperts {
    experts: Vec<Arc<Expert<Gpu>>>,
    gate_up_groups: Vec<ExpertGroup>,
    down_groups: Vec<ExpertGroup>,
}

/// The experts whose weights for one matmul share an allocation, and therefore a format.
struct ExpertGroup {
    /// The ID of the expert at the start of the allocation.
    first_expert_id: usize,
    /// For each expert of the layer, the index of its first tile, or [`NOT_IN_GROUP`].
    tile_offsets: DeviceMemory,
}

impl ExpertGroup {
    /// `first_matrix` belongs to the expert `first_expert_id`.
    fn to_group_weights<'a>(&'a self, first_matrix: &'a Matrix) -> ExpertGroupWeights<'a> {
        ExpertGroupWeights { first_segment: &first_matrix.segments[0], tile_offsets: &self.tile_offsets }
    }
}

/// One matrix of every expert.
struct StackedMatrices {
    /// Indexed by expert ID.
    matrices: Vec<Matrix>,
    groups: Vec<ExpertGroup>,
}

impl StackedExperts {
    /// Uploads each expert's gate, up and down projections. Returns `None` if an expert's gate and up projections have
    /// different formats, since one launch must multiply both.
    pub(crate) fn upload_experts(gpu: &Gpu, experts: &[ExpertProjections]) -> Result<Option<Self>> {
        let has_mixed_formats = |ExpertProjections { gate, up, .. }: &ExpertProjections| {
            gate.is_some_and(|gate| gate.weights.info().format != up.weights.info().format)
        };
        if experts.iter().any(has_mixed_formats) {
            return Ok(None);
        }

        let gate_up_sources = Vec::from_iter(experts.iter().map(ExpertProjections::list_gate_up));
        let down_sources = Vec::from_iter(experts.iter().map(|expert| vec![expert.down]));
        let gate_up = upload_stacked_matrices(gpu, &gate_up_sources)?;
        let down = upload_stacked_matrices(gpu, &down_sources)?;

        let matrices = gate_up.matrices.into_iter().zip(down.matrices);
        let experts = matrices.map(|(gate_up, down)| Arc::new(Expert { gate_up, down })).collect();
        Ok(Some(Self { experts, gate_up_groups: gate_up.groups, down_groups: down.groups }))
    }

    pub(crate) fn get_first_expert(&self) -> &Expert<Gpu> {
        &self.experts[0]
    }

    pub(crate) fn list_gate_up_groups(&self) -> Vec<ExpertGroupWeights<'_>> {
        let groups = self.gate_up_groups.iter();
        groups.map(|group| group.to_group_weights(&self.experts[group.first_expert_id].gate_up)).collect()
    }

    pub(crate) fn list_down_groups(&self) -> Vec<ExpertGroupWeights<'_>> {
        let groups = self.down_groups.iter();
        groups.map(|group| group.to_group_weights(&self.experts[group.first_expert_id].down)).collect()
    }
}

impl ExpertStore<Gpu> for StackedExperts {
    fn fetch_experts(&self, expert_ids: &[usize]) -> Result<Vec<Arc<Expert<Gpu>>>> {
        Ok(expert_ids.iter().map(|&expert_id| self.experts[expert_id].clone()).collect())
    }
}

struct ExpertSegment {
    expert_id: usize,
    segment: Segment,
}

/// `sources` holds, for each expert, the projections of one matrix.
fn upload_stacked_matrices(gpu: &Gpu, sources: &[Vec<Projection>]) -> Result<StackedMatrices> {
    let expert_count = sources.len();
    let get_info = |expert_id: usize| sources[expert_id][0].weights.info();
    let mut expert_ids = Vec::from_iter(0..expert_count);
    expert_ids.sort_by_cached_key(|&expert_id| get_info(expert_id).format.to_string());

    let mut entries = Vec::new();
    for same_format_ids in expert_ids.chunk_by(|&a, &b| get_info(a).format == get_info(b).format) {
        let same_format_sources =
            Vec::from_iter(same_format_ids.iter().map(|&expert_id| sources[expert_id].as_slice()));
        let segments = upload_segments(gpu, &same_format_sources)?;
        entries.extend(
            same_format_ids.iter().zip(segments).map(|(&expert_id, segment)| ExpertSegment { expert_id, segment }),
        );
    }

    let mut groups = Vec::new();
    for members in entries.chunk_by(|a, b| Arc::ptr_eq(&a.segment.storage, &b.segment.storage)) {
        let mut offsets = vec![NOT_IN_GROUP; expert_count];
        for member in members {
            offsets[member.expert_id] = member.segment.first_tile as u32;
        }
        let tile_offsets = gpu.upload_to_new_memory(&offsets)?;
        groups.push(ExpertGroup { first_expert_id: members[0].expert_id, tile_offsets });
    }

    entries.sort_by_key(|entry| entry.expert_id);
    let matrices = Vec::from_iter(entries.into_iter().map(|ExpertSegment { expert_id, segment }| Matrix {
        projection_count: sources[expert_id].len(),
        row_count: segment.row_count,
        column_count: get_info(expert_id).column_count,
        segments: vec![segment],
        input_transform: None,
    }));
    Ok(StackedMatrices { matrices, groups })
}
