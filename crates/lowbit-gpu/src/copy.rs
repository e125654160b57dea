//! Device-to-device copies: contiguous ranges, and row gathers.

use std::ops::Range;

use cubecl::prelude::*;
use lowbit_formats::Result;

use crate::Gpu;
use crate::buffer::{Buffer, CachedIndexBuffer};
use crate::driver::DeviceMemory;
use crate::launch::{DEFAULT_BLOCK_DIM, LaunchConfig, kernel_params};
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

/// Longer copies use a grid-stride loop.
const MAX_COPY_THREADS: usize = 1 << 20;

kernel_params! {
    struct CopyParams / CopyArgs {
        source: Box<[u32]>,
        source_offset: usize,
        destination: Box<[u32]>,
        destination_offset: usize,
        word_count: usize,
    }
}

/// Copies the words `source_range` of `source` to `destination_offset`. The two ranges must not overlap.
pub fn copy_words(
    gpu: &Gpu,
    source: &DeviceMemory,
    source_range: Range<usize>,
    destination: &DeviceMemory,
    destination_offset: usize,
) -> Result<()> {
    let word_count = source_range.len();
    assert!(source_range.end <= source.word_count && destination_offset + word_count <= destination.word_count);

    let config = LaunchConfig::from_matrix_shape(1, word_count.min(MAX_COPY_THREADS));
    let args = CopyArgs { source, source_offset: source_range.start, destination, destination_offset, word_count };
    gpu.launch_kernel(copy_words_kernel::expand, (), config, args)
}

#[cube]
fn copy_words_kernel(mut params: CopyParams, #[comptime] _variant: ()) {
    wait_for_grid_dependency();
    for index in range_stepped(ABSOLUTE_POS_X as usize, params.word_count, CUBE_COUNT_X as usize * DEFAULT_BLOCK_DIM) {
        params.destination[params.destination_offset + index] = params.source[params.source_offset + index];
    }
}

kernel_params! {
    struct GatherParams / GatherArgs {
        input: MatrixView / MatrixViewArgs,
        /// Rows of `input`. The index `input.row_count` selects a row of zeros.
        row_indices: Box<[u32]>,
        output: MatrixView / MatrixViewArgs,
    }
}

/// Gathers the rows `row_indices` of `input`, where `None` selects zeros. Each row of `output` is the concatenation of
/// `indices_per_row` gathered rows.
pub fn gather_rows(
    gpu: &Gpu,
    index_buffer: &mut CachedIndexBuffer,
    input: &Buffer,
    row_indices: impl Iterator<Item = Option<usize>>,
    indices_per_row: usize,
    output: &mut Buffer,
) -> Result<()> {
    let row_indices = Vec::from_iter(row_indices.map(|row| {
        assert!(row.is_none_or(|row| row < input.row_count));
        row.unwrap_or(input.row_count) as u32
    }));
    output.set_shape(gpu, row_indices.len() / indices_per_row, indices_per_row * input.column_count)?;

    let args = GatherArgs {
        input: input.as_view(gpu),
        row_indices: index_buffer.upload_indices(gpu, &row_indices)?,
        output: output.as_view(gpu),
    };
    gpu.launch_kernel(gather_rows_kernel::expand, (), args.output.get_elementwise_config(), args)
}

#[cube]
fn gather_rows_kernel(mut params: GatherParams, #[comptime] _variant: ()) {
    let (row, column) = params.output.get_thread_coordinates();
    wait_for_grid_dependency();

    if row < params.output.row_count {
        let input_row =
            params.row_indices[(row * params.output.column_count + column) / params.input.column_count] as usize;
        let mut value = 0f32;
        if input_row < params.input.row_count {
            value = params.input.get(input_row, column % params.input.column_count);
        }
        params.output.set(row, column, value);
    }
}
