//! The device version of an [`InputTransform`]: a gather, sign flips and a blockwise Hadamard transform.

use bytemuck::cast_slice;
use cubecl::prelude::*;
use lowbit_formats::{Error, InputTransform, Result};

use crate::Gpu;
use crate::driver::DeviceMemory;
use crate::launch::{DEFAULT_BLOCK_DIM, LaunchConfig, get_linear_block_index, kernel_params};
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

/// A Hadamard block must fit in the 16 KiB of shared memory that every GPU has.
const MAX_HADAMARD_SIZE: usize = 4096;
/// Gives each thread at least one butterfly per stage.
const MIN_CHUNK_SIZE: usize = 2 * DEFAULT_BLOCK_DIM;

pub struct DeviceTransform {
    source_columns: DeviceMemory,
    factors: DeviceMemory,
    column_count: usize,
    hadamard_size: usize,
}

impl DeviceTransform {
    pub fn upload_transform(gpu: &Gpu, transform: &InputTransform) -> Result<Self> {
        let hadamard_size = transform.hadamard_size();
        if hadamard_size > MAX_HADAMARD_SIZE {
            return Err(Error::Input(format!(
                "the Hadamard transform has blocks of {hadamard_size} columns, and the GPU's maximum is {MAX_HADAMARD_SIZE}"
            )));
        }
        Ok(Self {
            source_columns: gpu.upload_to_new_memory(transform.source_columns())?,
            factors: gpu.upload_to_new_memory(cast_slice(transform.factors()))?,
            column_count: transform.factors().len(),
            hadamard_size,
        })
    }

    /// Sets each row of `output` to the transform of that row of `input`, which must not alias it.
    pub fn transform_rows(&self, gpu: &Gpu, input: MatrixViewArgs, output: MatrixViewArgs) -> Result<()> {
        self.launch_transform(gpu, input, output, false)
    }

    /// The inverse of [`DeviceTransform::transform_rows`].
    pub fn restore_rows(&self, gpu: &Gpu, input: MatrixViewArgs, output: MatrixViewArgs) -> Result<()> {
        self.launch_transform(gpu, input, output, true)
    }

    fn launch_transform(
        &self,
        gpu: &Gpu,
        input: MatrixViewArgs,
        output: MatrixViewArgs,
        is_inverse: bool,
    ) -> Result<()> {
        let &Self { ref source_columns, ref factors, column_count, hadamard_size } = self;
        assert!(input.row_count == output.row_count);
        assert!(input.column_count == column_count && output.column_count == column_count);

        let chunk_size = hadamard_size.max(MIN_CHUNK_SIZE);
        let chunks_per_row = column_count.div_ceil(chunk_size);
        let stage_count = hadamard_size.ilog2() as usize;
        let args = TransformArgs { input, source_columns, factors, chunks_per_row, stage_count, output };
        let config = LaunchConfig::from_block_count(input.row_count * chunks_per_row, DEFAULT_BLOCK_DIM);
        gpu.launch_kernel(transform_rows_kernel::expand, TransformVariant { chunk_size, is_inverse }, config, args)
    }
}

kernel_params! {
    struct TransformParams / TransformArgs {
        input: MatrixView / MatrixViewArgs,
        source_columns: Box<[u32]>,
        factors: Box<[f32]>,
        chunks_per_row: usize,
        /// The base-2 logarithm of the Hadamard size.
        stage_count: usize,
        output: MatrixView / MatrixViewArgs,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct TransformVariant {
    /// The columns that one block transforms, which are a whole number of Hadamard blocks.
    chunk_size: usize,
    is_inverse: bool,
}

#[cube]
fn transform_rows_kernel(mut params: TransformParams, #[comptime] variant: TransformVariant) {
    let chunk_size = comptime!(variant.chunk_size);
    let thread = UNIT_POS_X as usize;
    let row = min(get_linear_block_index() / params.chunks_per_row, params.input.row_count - 1);
    let first_column = get_linear_block_index() % params.chunks_per_row * chunk_size;
    let column_count = min(chunk_size, params.input.column_count - first_column);
    let mut values = Shared::<[f32]>::new_slice(chunk_size);
    wait_for_grid_dependency();

    for offset in range_stepped(thread, column_count, DEFAULT_BLOCK_DIM) {
        let column = first_column + offset;
        if comptime!(variant.is_inverse) {
            values[offset] = params.input.get(row, column);
        } else {
            values[offset] = params.input.get(row, params.source_columns[column] as usize) * params.factors[column];
        }
    }
    sync_cube();

    let mut distance = 1usize;
    for _ in 0..params.stage_count {
        for butterfly in range_stepped(thread, column_count / 2, DEFAULT_BLOCK_DIM) {
            let index = 2 * butterfly - butterfly % distance;
            let low = values[index];
            let high = values[index + distance];
            values[index] = low + high;
            values[index + distance] = low - high;
        }
        distance *= 2;
        sync_cube();
    }

    for offset in range_stepped(thread, column_count, DEFAULT_BLOCK_DIM) {
        let column = first_column + offset;
        if comptime!(variant.is_inverse) {
            let source_column = params.source_columns[column] as usize;
            let value = values[offset] * params.factors[column];
            params.output.set(row, source_column, value);
        } else {
            params.output.set(row, column, values[offset]);
        }
    }
}
