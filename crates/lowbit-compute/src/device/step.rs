//! The step boundary: the attention metadata that is built once per forward pass and KV cache group.

use super::{Attention, Device, KvCacheLayout, LatentAttention, Sequence};

/// The properties that the attention layers of one KV cache group have in common, and that their metadata depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AttentionGroup {
    /// The layout of the group's pages.
    pub layout: KvCacheLayout,
    /// Number of query heads per layer.
    pub head_count: usize,
    /// The number of positions (MLA) or blocks (GQA) that sparse attention selects, or `None` for dense attention.
    pub index_top_k: Option<usize>,
}

impl AttentionGroup {
    /// Returns whether `layer` has this group's properties.
    pub fn contains_gqa_layer<D: Device>(&self, layer: &Attention<D>) -> bool {
        let index_top_k = layer.indexer.as_ref().map(|indexer| indexer.top_k);
        *self == Self { layout: KvCacheLayout::Gqa(layer.cache), head_count: layer.head_count, index_top_k }
    }

    /// Returns whether `layer`, which has `head_count` query heads, has this group's properties.
    pub fn contains_mla_layer<D: Device>(&self, layer: &LatentAttention<D>, head_count: usize) -> bool {
        self.layout == KvCacheLayout::Mla(layer.cache)
            && self.head_count == head_count
            && layer.indexer.as_ref().is_none_or(|indexer| self.index_top_k == Some(indexer.top_k))
    }
}

/// The batch of one forward pass, as the attention layers of one KV cache group see it.
///
/// A forward pass begins one step for each group before its first layer. The layers then build and upload no metadata.
/// The fields are public for backends, which may write the sequences' pages but must change nothing else.
#[non_exhaustive]
pub struct Step<'a, D: Device> {
    /// The layers that may use this step.
    pub group: AttentionGroup,
    /// The sequences, in the order of their rows in the batch.
    pub sequences: Vec<Sequence<'a, D>>,
    /// Derived from `group` and `sequences` by [`Device::prepare_step`].
    pub metadata: &'a mut D::StepMetadata,
}

impl<'a, D: Device> Step<'a, D> {
    /// Builds the metadata of `sequences`. The caller passes the same `metadata` in every step of a group, so that it
    /// keeps its device address.
    pub fn begin(
        device: &D,
        group: AttentionGroup,
        sequences: Vec<Sequence<'a, D>>,
        metadata: &'a mut D::StepMetadata,
    ) -> Self {
        device.prepare_step(group, &sequences, metadata);
        Self { group, sequences, metadata }
    }

    /// Sets each sequence's [`Sequence::output_count`] for the remaining layers. The metadata is rebuilt only if a
    /// count changes, as it does before the last layer of a prefill step.
    pub fn set_output_counts(&mut self, device: &D, output_counts: &[usize]) {
        assert_eq!(output_counts.len(), self.sequences.len());
        if self.sequences.iter().map(|sequence| &sequence.output_count).eq(output_counts) {
            return;
        }

        for (sequence, &output_count) in self.sequences.iter_mut().zip(output_counts) {
            sequence.output_count = output_count;
        }
        device.prepare_step(self.group, &self.sequences, self.metadata);
    }
}
