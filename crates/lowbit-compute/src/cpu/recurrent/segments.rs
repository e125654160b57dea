//! Divides a recurrent operation among threads. Its output channels are independent, so a task is a range of channels
//! of one sequence, and runs that sequence's segments in order.

use std::ops::Range;

use crate::RecurrentStep;
use crate::cpu::buffer::Buffer;
use crate::cpu::simd::F32x16;
use crate::cpu::{Cpu, ThreadScratch, Workspace};

/// Consecutive output channels, and the size of their state.
pub(super) struct Partition {
    pub channels: Range<usize>,
    pub state_vector_count: usize,
}

/// One partition of one segment.
pub(super) struct Segment<'a, 'b> {
    pub channels: Range<usize>,
    /// The batch row of the first token.
    pub first_row: usize,
    /// The state before the first token. `None` is the zero state.
    pub previous_state: Option<&'a [F32x16]>,
    /// Receives the state after the last token.
    pub state: &'a mut [F32x16],
    /// The output of each token.
    pub outputs: &'a mut [&'b mut [f32]],
}

/// What the tasks of one sequence have in common.
struct SequenceInfo<'a> {
    /// The initial state, from the first partition on.
    initial_state: Option<&'a [F32x16]>,
    rows: Range<usize>,
    /// The token count of each segment.
    token_counts: Vec<usize>,
}

struct Task<'a, 'b> {
    sequence: &'a SequenceInfo<'b>,
    channels: Range<usize>,
    initial_state: Option<&'b [F32x16]>,
    /// One element for each segment.
    states: &'a mut [&'b mut [F32x16]],
    /// One element for each token.
    outputs: &'a mut [&'b mut [f32]],
}

/// Shapes `output`, and calls `run_segment` for each partition of each segment of `step`.
///
/// `partitions` cover the output columns in order. Their states are consecutive, from vector `first_state_vector` on.
pub(super) fn for_each_segment(
    workspace: &mut Workspace,
    step: &mut RecurrentStep<Cpu>,
    first_state_vector: usize,
    partitions: &[Partition],
    output: &mut Buffer,
    run_segment: impl Fn(&mut ThreadScratch, Segment) + Sync,
) {
    let mut sequences = Vec::with_capacity(step.sequences.len());
    let mut states = Vec::new();
    let mut row_count = 0;
    for sequence in &mut step.sequences {
        let first_row = row_count;
        row_count += sequence.count_tokens();
        sequences.push(SequenceInfo {
            initial_state: sequence.initial_state.map(|state| &state.as_vectors()[first_state_vector..]),
            rows: first_row..row_count,
            token_counts: sequence.segments.iter().map(|segment| segment.token_count).collect(),
        });
        let segments = sequence.segments.iter_mut();
        states.extend(segments.map(|segment| &mut segment.state.as_vectors_mut()[first_state_vector..]));
    }
    output.reshape(row_count, partitions.iter().map(|partition| partition.channels.len()).sum());

    let mut state_pieces = split_each(states, partitions.iter().map(|partition| partition.state_vector_count));
    let mut output_pieces =
        split_each(output.rows_mut().collect(), partitions.iter().map(|partition| partition.channels.len()));
    let mut remaining_states = &mut state_pieces[..];
    let mut remaining_outputs = &mut output_pieces[..];

    // The sequence varies fastest, so that each thread's range of tasks has its share of any long prompt.
    let mut tasks = Vec::with_capacity(partitions.len() * sequences.len());
    let mut state_offset = 0;
    for Partition { channels, state_vector_count } in partitions {
        for sequence in &sequences {
            tasks.push(Task {
                sequence,
                channels: channels.clone(),
                initial_state: sequence.initial_state.map(|state| &state[state_offset..][..*state_vector_count]),
                states: take_front(&mut remaining_states, sequence.token_counts.len()),
                outputs: take_front(&mut remaining_outputs, sequence.rows.len()),
            });
        }
        state_offset += state_vector_count;
    }

    workspace.pool.for_each(&mut workspace.scratch, &mut tasks, |scratch, task| {
        let mut previous_state = task.initial_state;
        let mut token_index = 0;
        for (state, &token_count) in task.states.iter_mut().zip(&task.sequence.token_counts) {
            let segment = Segment {
                channels: task.channels.clone(),
                first_row: task.sequence.rows.start + token_index,
                previous_state,
                state,
                outputs: &mut task.outputs[token_index..][..token_count],
            };
            run_segment(scratch, segment);
            previous_state = Some(&**state);
            token_index += token_count;
        }
    });
}

/// Splits each of `slices` into pieces of `lengths`. The result is indexed by piece, and then by slice.
fn split_each<T>(mut slices: Vec<&mut [T]>, lengths: impl ExactSizeIterator<Item = usize>) -> Vec<&mut [T]> {
    let mut pieces = Vec::with_capacity(lengths.len() * slices.len());
    for length in lengths {
        for slice in &mut slices {
            pieces.push(take_front(slice, length));
        }
    }
    pieces
}

/// Removes the first `length` elements from `slice`, and returns them.
fn take_front<'a, T>(slice: &mut &'a mut [T], length: usize) -> &'a mut [T] {
    slice.split_off_mut(..length).expect("the partitions fit the state and the output")
}
