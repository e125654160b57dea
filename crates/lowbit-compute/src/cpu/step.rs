//! The attention metadata of a [`Step`]: the slots that new tokens are written to, and the tokens that need an output.

use std::ops::Range;
use std::sync::Arc;

use super::page::KvPage;
use crate::{Device, PAGE_TOKENS, Sequence, Step};

/// The CPU reads block tables directly from [`Sequence::pages`], so this holds only what is derived from the positions.
#[derive(Default)]
pub struct StepMetadata {
    /// Number of input rows.
    pub(super) token_count: usize,
    /// Number of output rows.
    pub(super) output_count: usize,
    /// One element for each page that receives new tokens, in order of input row.
    slot_mapping: Vec<SlotRange>,
    /// One element for each sequence.
    pub(super) queries: Vec<QueryRange>,
}

/// The slots of one page that receive new tokens.
struct SlotRange {
    slots: Range<usize>,
    /// Input row of the token that goes into the first slot.
    first_row: usize,
}

/// The tokens of one sequence that need an attention output.
pub(super) struct QueryRange {
    pub positions: Range<usize>,
    /// Input row of the first token.
    pub input_row: usize,
    /// Output row of the first token.
    pub output_row: usize,
}

/// Exclusive access to a page, and the slots of it that receive new tokens.
pub(super) struct PageWrite<'a> {
    pub page: &'a mut KvPage,
    pub slots: Range<usize>,
    /// Input row of the token that goes into the first slot.
    pub first_row: usize,
}

impl StepMetadata {
    /// Replaces the contents with the metadata of `sequences`.
    pub(super) fn map_sequences<D: Device>(&mut self, sequences: &[Sequence<D>]) {
        self.token_count = 0;
        self.output_count = 0;
        self.slot_mapping.clear();
        self.queries.clear();

        for sequence in sequences {
            assert!(sequence.output_count <= sequence.new_token_count);
            let start = sequence.cached_token_count;
            let end = start + sequence.new_token_count;
            for page_index in get_written_pages(sequence) {
                let page_start = page_index * PAGE_TOKENS;
                let slots = start.saturating_sub(page_start)..PAGE_TOKENS.min(end - page_start);
                let first_row = self.token_count;
                self.token_count += slots.len();
                self.slot_mapping.push(SlotRange { slots, first_row });
            }

            self.queries.push(QueryRange {
                positions: end - sequence.output_count..end,
                input_row: self.token_count - sequence.output_count,
                output_row: self.output_count,
            });
            self.output_count += sequence.output_count;
        }
    }
}

/// Returns the indices of the pages of `sequence` that receive new tokens.
fn get_written_pages<D: Device>(sequence: &Sequence<D>) -> Range<usize> {
    if sequence.new_token_count == 0 {
        return 0..0;
    }
    let end = sequence.cached_token_count + sequence.new_token_count;
    sequence.cached_token_count / PAGE_TOKENS..end.div_ceil(PAGE_TOKENS)
}

/// Borrows each page that receives new tokens in `step`.
pub(super) fn borrow_written_pages<'a, D>(step: &'a mut Step<D>) -> Vec<PageWrite<'a>>
where
    D: Device<Page = KvPage, StepMetadata = StepMetadata>,
{
    let pages = step.sequences.iter_mut().flat_map(|sequence| {
        let page_indices = get_written_pages(sequence);
        &mut sequence.pages[page_indices]
    });
    let writes = pages.zip(&step.metadata.slot_mapping).map(|(page, range)| PageWrite {
        page: Arc::get_mut(page).expect("a page that receives new tokens must not be shared"),
        slots: range.slots.clone(),
        first_row: range.first_row,
    });
    writes.collect()
}
