//! Assigns each token mixer its slot in a sequence's KV cache or recurrent state, and bounds the memory of both.

use lowbit_compute::{Device, KvCacheLayout, PAGE_TOKENS, RecurrentLayout};

use super::cache_group::CacheGroup;
use super::snapshots::{MAX_SPECULATIVE_STATES, get_max_snapshot_count};
use crate::spec::TokenMixer;

/// Apart from snapshots, a step holds its initial recurrent state in case it fails, and the states that its current
/// forward pass reads and writes.
const STEP_STATE_COUNT: usize = 3;

/// The location of one token mixer's state.
#[derive(Clone, Copy, Debug)]
pub enum StateSlot {
    Attention(CacheSlot),
    Recurrent { group_index: usize, layer_index: usize },
}

/// The location of one layer's keys and values.
#[derive(Clone, Copy, Debug)]
pub struct CacheSlot {
    pub group_index: usize,
    /// The layout of the group's pages.
    pub layout: KvCacheLayout,
    /// The layer's index within its group.
    pub layer_index: usize,
    /// The number of earlier layers in the group that cache indexer keys.
    pub indexer_index: usize,
}

/// The cache groups and recurrent groups of a model, and the slot of each token mixer. Either kind may be absent.
pub struct CachePlan {
    pub groups: Vec<CacheGroup>,
    /// The layout of each group of recurrent layers with the same state shape.
    pub recurrent_layouts: Vec<RecurrentLayout>,
    /// The size of the state of all recurrent layers at one position.
    pub recurrent_state_bytes: usize,
    pub slots: Vec<StateSlot>,
}

/// A group while its layers are being counted.
struct GroupBuilder<'a> {
    first_mixer: &'a TokenMixer,
    layer_count: usize,
    indexer_count: usize,
}

impl CachePlan {
    /// Plans the state of `mixers`, which are in execution order, each with the index of its decoder layer. `is_int8`
    /// selects 8-bit keys and values.
    ///
    /// # Panics
    ///
    /// Panics if a mixer reads the KV cache of a layer that does not precede it in `mixers`.
    pub fn new<'a, D: Device>(
        device: &D,
        mixers: impl IntoIterator<Item = (usize, &'a TokenMixer)>,
        is_int8: bool,
    ) -> Self {
        let mut attention_builders = Vec::new();
        let mut recurrent_builders = Vec::new();
        let mut slots_by_layer: Vec<(usize, StateSlot)> = Vec::new();
        for (layer_index, mixer) in mixers {
            let slot = if let Some(source_index) = mixer.get_kv_source_layer() {
                let source = slots_by_layer.iter().rfind(|&&(index, _)| index == source_index);
                source.expect("a layer's KV source precedes it").1
            } else if mixer.is_recurrent() {
                let (group_index, builder) = find_or_add_group(&mut recurrent_builders, mixer);
                StateSlot::Recurrent { group_index, layer_index: builder.add_layer(mixer) }
            } else {
                let (group_index, builder) = find_or_add_group(&mut attention_builders, mixer);
                let indexer_index = builder.indexer_count;
                let layout = builder.build_cache_layout(is_int8);
                StateSlot::Attention(CacheSlot {
                    group_index,
                    layout,
                    layer_index: builder.add_layer(mixer),
                    indexer_index,
                })
            };
            slots_by_layer.push((layer_index, slot));
        }

        // A group's layout is final only after all of its layers have been counted.
        let groups =
            Vec::from_iter(attention_builders.iter().map(|builder| builder.build_cache_group(device, is_int8)));
        let slots = slots_by_layer.into_iter().map(|(_, slot)| match slot {
            StateSlot::Attention(slot) => {
                StateSlot::Attention(CacheSlot { layout: groups[slot.group_index].layout, ..slot })
            }
            StateSlot::Recurrent { .. } => slot,
        });
        let recurrent_layouts = Vec::from_iter(
            recurrent_builders
                .iter()
                .filter_map(|builder| builder.first_mixer.build_recurrent_layout(builder.layer_count)),
        );
        Self {
            slots: slots.collect(),
            groups,
            recurrent_state_bytes: recurrent_layouts
                .iter()
                .map(|&layout| device.get_recurrent_state_bytes(layout))
                .sum(),
            recurrent_layouts,
        }
    }

    /// Adds a recurrent group with one layer that is not a token mixer, whose slot is at `position` in `slots`.
    pub fn insert_recurrent_group(&mut self, device: &impl Device, position: usize, layout: RecurrentLayout) {
        self.slots.insert(position, StateSlot::Recurrent { group_index: self.recurrent_layouts.len(), layer_index: 0 });
        self.recurrent_layouts.push(layout);
        self.recurrent_state_bytes += device.get_recurrent_state_bytes(layout);
    }

    pub fn is_recurrent(&self) -> bool {
        !self.recurrent_layouts.is_empty()
    }

    pub fn get_max_snapshot_count(&self) -> usize {
        get_max_snapshot_count(self.is_recurrent())
    }

    /// Returns an upper bound on the bytes of a sequence with `snapshot_count` snapshots, during a step that adds
    /// `new_token_count` tokens and ends with `token_count`. It excludes the states of draft tokens.
    pub fn compute_peak_bytes(&self, token_count: usize, new_token_count: usize, snapshot_count: usize) -> usize {
        let group_bytes = self.groups.iter().map(|group| {
            let page_limit = group.compute_page_limit(new_token_count, snapshot_count);
            token_count.div_ceil(PAGE_TOKENS).min(page_limit).saturating_mul(group.page_bytes)
        });
        let state_bytes = (snapshot_count + STEP_STATE_COUNT).saturating_mul(self.recurrent_state_bytes);
        group_bytes.fold(state_bytes, usize::saturating_add)
    }

    /// Returns the size of the recurrent states that a step writes before it frees any: one for each of its
    /// `sequence_count` sequences, and one for each draft token. Between steps, they stay allocated for reuse.
    pub fn compute_scratch_bytes(&self, sequence_count: usize) -> usize {
        (sequence_count + MAX_SPECULATIVE_STATES - 1).saturating_mul(self.recurrent_state_bytes)
    }

    /// Returns the memory that belongs to no sequence: the null page of each sliding-window group, and the recurrent
    /// states of draft tokens.
    pub fn compute_fixed_bytes(&self) -> usize {
        let null_pages = self.groups.iter().filter(|group| group.sliding_window.is_some());
        null_pages.map(|group| group.page_bytes).fold(self.compute_scratch_bytes(0), usize::saturating_add)
    }
}

/// Returns the index and the builder of the group that `mixer` belongs to.
fn find_or_add_group<'a, 'b>(
    builders: &'b mut Vec<GroupBuilder<'a>>,
    mixer: &'a TokenMixer,
) -> (usize, &'b mut GroupBuilder<'a>) {
    let existing_index = builders.iter().position(|builder| can_share_group(builder.first_mixer, mixer));
    let index = existing_index.unwrap_or_else(|| {
        builders.push(GroupBuilder { first_mixer: mixer, layer_count: 0, indexer_count: 0 });
        builders.len() - 1
    });
    (index, &mut builders[index])
}

/// Compares two attention layers, or two recurrent layers.
fn can_share_group(first: &TokenMixer, second: &TokenMixer) -> bool {
    if first.is_recurrent() {
        return first.build_recurrent_layout(1) == second.build_recurrent_layout(1);
    }
    first.build_cache_layout(1, 0, false) == second.build_cache_layout(1, 0, false)
        && first.get_sliding_window() == second.get_sliding_window()
        && first.get_head_count() == second.get_head_count()
        && first.get_index_top_k() == second.get_index_top_k()
}

impl GroupBuilder<'_> {
    /// Returns the new layer's index within the group.
    fn add_layer(&mut self, mixer: &TokenMixer) -> usize {
        self.indexer_count += usize::from(mixer.has_own_indexer());
        self.layer_count += 1;
        self.layer_count - 1
    }

    fn build_cache_layout(&self, is_int8: bool) -> KvCacheLayout {
        self.first_mixer.build_cache_layout(self.layer_count, self.indexer_count, is_int8)
    }

    fn build_cache_group<D: Device>(&self, device: &D, is_int8: bool) -> CacheGroup {
        let layout = self.build_cache_layout(is_int8);
        CacheGroup {
            layout,
            sliding_window: self.first_mixer.get_sliding_window(),
            head_count: self.first_mixer.get_head_count(),
            index_top_k: self.first_mixer.get_index_top_k(),
            page_bytes: PAGE_TOKENS * device.get_kv_bytes_per_token(layout),
            max_pass_page_count: D::MAX_BATCH_TOKENS.div_ceil(PAGE_TOKENS),
        }
    }
}
