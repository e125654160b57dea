//! The token mixers' view of the sequences in one forward pass.

use lowbit_compute::{Device, RecurrentStep, Sequence as AttentionSequence, Step};
use lowbit_formats::Result;

use super::batch::{BatchEntry, Phase};
use super::layer::OutputRows;
use crate::spec::TokenMixer;
use crate::state::{CachePlan, CacheSlot, Sequence, StateSlot};

/// The attention metadata of each cache group, whose memory is reused across forward passes.
pub type PassMetadata<D> = Vec<<D as Device>::StepMetadata>;

/// One step for each cache group, and one for each recurrent group.
pub struct PassState<'a, D: Device> {
    attention_steps: Vec<Step<'a, D>>,
    recurrent_steps: Vec<RecurrentStep<'a, D>>,
    /// The rows that token mixers must output, or `None` for all rows.
    output_rows: Option<Vec<usize>>,
}

/// The part of a [`PassState`] that one token mixer uses.
pub enum MixerState<'s, 'a, D: Device> {
    Attention {
        slot: CacheSlot,
        step: &'s mut Step<'a, D>,
    },
    Recurrent {
        /// The layer's index within its group.
        layer_index: usize,
        step: &'s mut RecurrentStep<'a, D>,
        /// The rows that the mixer must output, or `None` for all rows.
        output_rows: Option<&'s [usize]>,
    },
}

impl<'a, D: Device> PassState<'a, D> {
    /// Begins the steps of `batch`, whose sequences have their memory reserved. The layers of a cache group share one
    /// upload of its attention metadata.
    pub fn begin(
        device: &D,
        plan: &CachePlan,
        batch: &'a mut [BatchEntry<D>],
        metadata: &'a mut PassMetadata<D>,
    ) -> Self {
        let mut sequences_by_group = Vec::from_iter(plan.groups.iter().map(|_| Vec::with_capacity(batch.len())));
        let create_step = |&layout| RecurrentStep { layout, sequences: Vec::with_capacity(batch.len()) };
        let mut recurrent_steps = Vec::from_iter(plan.recurrent_layouts.iter().map(create_step));

        for BatchEntry { sequence, token_ids, phase, .. } in batch {
            let cached_token_count = sequence.token_ids.len();
            let is_prefill = *phase == Phase::Prefill;
            for (page_table, sequences) in sequence.page_tables.iter_mut().zip(&mut sequences_by_group) {
                sequences.push(AttentionSequence {
                    pages: page_table.pages_mut(),
                    cached_token_count,
                    new_token_count: token_ids.len(),
                    output_count: token_ids.len(),
                    is_prefill,
                });
            }
            if let Some(history) = &mut sequence.recurrent_history {
                let views = history.build_pass_views(cached_token_count, is_prefill);
                recurrent_steps.iter_mut().zip(views).for_each(|(step, view)| step.sequences.push(view));
            }
        }

        metadata.resize_with(plan.groups.len(), Default::default);
        let mut attention_steps = Vec::with_capacity(plan.groups.len());
        for ((group, sequences), metadata) in plan.groups.iter().zip(sequences_by_group).zip(metadata) {
            attention_steps.push(Step::begin(device, group.to_attention_group(), sequences, metadata));
        }
        Self { attention_steps, recurrent_steps, output_rows: None }
    }

    /// Makes the remaining token mixers output only `rows`.
    pub fn set_output_rows(&mut self, device: &D, rows: &OutputRows) {
        self.attention_steps.iter_mut().for_each(|step| step.set_output_counts(device, &rows.counts));
        self.output_rows = Some(rows.indices.clone());
    }

    pub fn get_mixer_state(&mut self, slot: StateSlot) -> MixerState<'_, 'a, D> {
        match slot {
            StateSlot::Attention(slot) => {
                MixerState::Attention { slot, step: &mut self.attention_steps[slot.group_index] }
            }
            StateSlot::Recurrent { group_index, layer_index } => MixerState::Recurrent {
                layer_index,
                step: &mut self.recurrent_steps[group_index],
                output_rows: self.output_rows.as_deref(),
            },
        }
    }
}

/// The state of some token mixers outside a decoder's step, for prompts that start at position 0.
pub struct IsolatedState<D: Device> {
    plan: CachePlan,
    sequence: Sequence<D>,
    metadata: PassMetadata<D>,
}

impl<D: Device> IsolatedState<D> {
    /// Takes the arguments of [`CachePlan::new`].
    pub fn new<'a>(
        device: &D,
        mixers: impl IntoIterator<Item = (usize, &'a TokenMixer)>,
        is_int8: bool,
    ) -> Result<Self> {
        Self::from_plan(device, CachePlan::new(device, mixers, is_int8))
    }

    pub fn from_plan(device: &D, plan: CachePlan) -> Result<Self> {
        Ok(Self { sequence: Sequence::from_plan(device, &plan)?, plan, metadata: Vec::new() })
    }

    /// Calls `run` with the state of a prefill pass of `token_count` tokens, and with the slot of each mixer.
    pub fn run_pass<T>(
        &mut self,
        device: &D,
        token_count: usize,
        run: impl FnOnce(&mut PassState<D>, &[StateSlot]) -> Result<T>,
    ) -> Result<T> {
        let Self { plan, sequence, metadata } = self;
        sequence.restore(0);
        sequence.reserve_memory(device, token_count)?;
        let batch =
            &mut [BatchEntry { sequence, token_ids: &vec![0; token_count], phase: Phase::Prefill, logit_row_count: 0 }];
        run(&mut PassState::begin(device, plan, batch, metadata), &plan.slots)
    }
}
