//! The rows of each sequence of a [`RecurrentStep`], and the states that its tokens read and write.

use cubecl::prelude::*;
use lowbit_compute::{RecurrentSegment, RecurrentSequence, RecurrentStep};
use lowbit_formats::Result;

use crate::Gpu;
use crate::buffer::CachedIndexBuffer;
use crate::launch::kernel_params;
use crate::page_pool::{Page, PagePool};

/// Stands for the zero state at the start of a sequence, and for a state that is not stored.
pub const NO_STATE: usize = i32::MAX as usize;
const WORDS_PER_TOKEN: usize = 3;

kernel_params! {
    pub struct RecurrentMetadata / RecurrentMetadataArgs {
        /// A [`RecurrentToken`] for each row, then the first row of each sequence, then `row_count`.
        words: Box<[u32]>,
        row_count: usize,
    }
}

#[derive(CubeType)]
pub struct RecurrentToken {
    /// The row of the first new token of the sequence.
    pub first_row: usize,
    /// The page that holds the state before `first_row`, or [`NO_STATE`].
    pub initial_state: usize,
    /// The page that receives the state after this token, or [`NO_STATE`] unless the token ends a segment.
    pub output_state: usize,
}

impl<'a> RecurrentMetadataArgs<'a> {
    /// Uploads the metadata of `step`, unless `buffer` still holds it from the group's previous operation.
    pub fn upload_step(
        gpu: &'a Gpu,
        pool: &PagePool,
        step: &RecurrentStep<Gpu>,
        buffer: &'a mut CachedIndexBuffer,
    ) -> Result<Self> {
        let get_index = |state: &Page| {
            assert!(pool.contains_page(state));
            state.index()
        };
        let mut tokens = Vec::<[usize; WORDS_PER_TOKEN]>::new();
        let mut row_boundaries = vec![0];
        for RecurrentSequence { initial_state, cached_token_count: _, is_prefill: _, segments } in &step.sequences {
            let first_row = tokens.len();
            let initial_state = initial_state.map_or(NO_STATE, get_index);
            for RecurrentSegment { token_count, state } in segments {
                tokens.extend(std::iter::repeat_n([first_row, initial_state, NO_STATE], token_count - 1));
                tokens.push([first_row, initial_state, get_index(state)]);
            }
            assert!(tokens.len() > first_row);
            row_boundaries.push(tokens.len());
        }

        let words = Vec::from_iter(tokens.as_flattened().iter().chain(&row_boundaries).map(|&word| word as u32));
        Ok(Self { words: buffer.upload_indices(gpu, &words)?, row_count: tokens.len() })
    }
}

#[cube]
impl RecurrentMetadata {
    pub fn load_token(&self, row: usize) -> RecurrentToken {
        let offset = row * WORDS_PER_TOKEN;
        RecurrentToken {
            first_row: self.words[offset] as usize,
            initial_state: self.words[offset + 1] as usize,
            output_state: self.words[offset + 2] as usize,
        }
    }

    /// Returns the first row of `sequence`, or the row count for the index after the last sequence.
    pub fn load_first_row(&self, sequence: usize) -> usize {
        self.words[self.row_count * WORDS_PER_TOKEN + sequence] as usize
    }
}
