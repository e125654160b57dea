//! The gated delta rule and Mamba-2, as one recurrence over the tokens of each sequence.
//!
//! The columns of a state matrix are independent, so a thread keeps one column in registers for all tokens, and the
//! recurrence needs no reduction across threads. A block stages its head's inputs in shared memory, a **tile** of tokens
//! at a time. A state in memory is `[value heads, padded key_head_dim, value_head_dim]`.

use cubecl::prelude::*;
use lowbit_compute::{L2_NORM_EPSILON, RecurrentStep, Scan, ScanInputs, ScanRule, ScanShape, ValueHeadOrder};
use lowbit_formats::Result;

use super::metadata::{NO_STATE, RecurrentMetadata, RecurrentMetadataArgs};
use crate::buffer::Buffer;
use crate::launch::{LaunchConfig, kernel_params};
use crate::math::{F32x4, compute_inverse_rms, create_zeroed_array, sigmoid, softplus};
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::page_pool::PageLayout;
use crate::ptx::wait_for_grid_dependency;
use crate::{Gpu, Workspace};

const BLOCK_DIM: usize = 64;
/// Key heads are padded with zeros to a multiple of this size, so that similar sizes share one compiled kernel.
const KEY_ALIGNMENT: usize = 16;
const MAX_TILE_TOKENS: usize = 8;
/// The shared memory for the keys of a tile, in floats. Its queries take as much again.
const MAX_TILE_KEY_CHANNELS: usize = 1024;

/// Returns the number of floats in one layer's state matrices.
pub fn compute_state_size(shape: ScanShape) -> usize {
    shape.key_head_dim.next_multiple_of(KEY_ALIGNMENT) * shape.compute_value_size()
}

kernel_params! {
    struct ScanParams / ScanArgs {
        metadata: RecurrentMetadata / RecurrentMetadataArgs,
        queries: MatrixView / MatrixViewArgs,
        keys: MatrixView / MatrixViewArgs,
        values: MatrixView / MatrixViewArgs,
        gates: MatrixView / MatrixViewArgs,
        time_step_column: usize,
        beta_column: usize,
        decay_rates: Box<[f32]>,
        time_step_bias: Box<[f32]>,
        skip_weights: Box<[f32]>,
        min_time_step: f32,
        max_time_step: f32,
        /// Value head `j` uses key head `j / value_heads_per_key % key_head_count`.
        value_heads_per_key: usize,
        key_head_count: usize,
        key_head_dim: usize,
        value_head_dim: usize,
        states: Box<[f32]>,
        output: MatrixView / MatrixViewArgs,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct ScanVariant {
    padded_key_dim: usize,
    is_gated_delta: bool,
}

impl ScanVariant {
    /// The [`F32x4`] vectors in a query or a key.
    fn vector_count(&self) -> usize {
        self.padded_key_dim / 4
    }

    fn tile_tokens(&self) -> usize {
        (MAX_TILE_KEY_CHANNELS / self.padded_key_dim).clamp(1, MAX_TILE_TOKENS)
    }
}

/// Implements [`Device::apply_scan`](lowbit_compute::Device::apply_scan).
pub fn apply_scan(
    gpu: &Gpu,
    workspace: &mut Workspace,
    layer: &Scan<Gpu>,
    inputs: &ScanInputs<Gpu>,
    step: &RecurrentStep<Gpu>,
    output: &mut Buffer,
) -> Result<()> {
    let &Scan { layer_index, ref rule, head_order, decay_rates, time_step_bias } = layer;
    let &ScanInputs { qkv, query_column, key_column, value_column, gates, time_step_column } = inputs;
    let shape = step.layout.scan.expect("the layout of a scan's group has its shape");
    let ScanShape { key_head_count, key_head_dim, value_head_count, value_head_dim } = shape;
    assert!(decay_rates.column_count == value_head_count && time_step_bias.column_count == value_head_count);
    let slice_qkv = |start: usize, size: usize| qkv.as_view(gpu).slice_columns(start..start + size);

    let pool = workspace.pools.get_pool(PageLayout::Recurrent(step.layout));
    let metadata = RecurrentMetadataArgs::upload_step(gpu, pool, step, &mut workspace.recurrent_metadata)?;
    assert!(qkv.row_count == metadata.row_count && gates.row_count == metadata.row_count);
    output.set_shape(gpu, qkv.row_count, shape.compute_value_size())?;

    let common_args = ScanArgs {
        metadata,
        queries: slice_qkv(query_column, shape.compute_key_size()),
        keys: slice_qkv(key_column, shape.compute_key_size()),
        values: slice_qkv(value_column, shape.compute_value_size()),
        gates: gates.as_view(gpu),
        time_step_column,
        beta_column: 0,
        decay_rates: decay_rates.get_memory(gpu),
        time_step_bias: time_step_bias.get_memory(gpu),
        skip_weights: &gpu.placeholder_buffer,
        min_time_step: 0.0,
        max_time_step: 0.0,
        value_heads_per_key: match head_order {
            ValueHeadOrder::Grouped => value_head_count / key_head_count,
            ValueHeadOrder::Tiled => 1,
        },
        key_head_count,
        key_head_dim,
        value_head_dim,
        states: pool.get_layer_memory(step.layout.layer_count + layer_index),
        output: output.as_view(gpu),
    };
    let args = match *rule {
        ScanRule::GatedDelta { beta_column } => ScanArgs { beta_column, ..common_args },
        ScanRule::Mamba2 { skip_weights, time_step_limit: [min_time_step, max_time_step] } => {
            assert_eq!(skip_weights.column_count, value_head_count);
            ScanArgs { skip_weights: skip_weights.get_memory(gpu), min_time_step, max_time_step, ..common_args }
        }
    };
    assert!(args.beta_column.max(time_step_column) + value_head_count <= gates.column_count);

    let variant = ScanVariant {
        padded_key_dim: key_head_dim.next_multiple_of(KEY_ALIGNMENT),
        is_gated_delta: matches!(rule, ScanRule::GatedDelta { .. }),
    };
    let grid_dim = [value_head_dim.div_ceil(BLOCK_DIM), value_head_count, step.sequences.len()];
    // The tokens of a sequence depend on one another, so the whole launch counts as one item.
    gpu.split_into_submissions(0..1, 3 * qkv.row_count * compute_state_size(shape), |_| {
        gpu.launch_kernel(scan_kernel::expand, variant, LaunchConfig { grid_dim, block_dim: BLOCK_DIM }, args)
    })
}

/// The inputs of one value head for a tile of tokens, in shared memory.
#[derive(CubeType)]
struct Tile {
    /// `[tokens, vector_count]`
    queries: Shared<[F32x4]>,
    /// `[tokens, vector_count]`
    keys: Shared<[F32x4]>,
    /// `[tokens, BLOCK_DIM]`
    values: Shared<[f32]>,
    /// For each token: the decay, the weight of the update, and the factors that normalize its key and its query.
    scalars: Shared<[F32x4]>,
}

#[cube]
fn scan_kernel(mut params: ScanParams, #[comptime] variant: ScanVariant) {
    let key_dim = comptime!(variant.padded_key_dim);
    let tile_tokens = comptime!(variant.tile_tokens());
    let head = CUBE_POS_Y as usize;
    let is_active = (ABSOLUTE_POS_X as usize) < params.value_head_dim;
    let channel = min(ABSOLUTE_POS_X as usize, params.value_head_dim - 1);
    let value_column = head * params.value_head_dim + channel;
    let first_row = params.metadata.load_first_row(CUBE_POS_Z as usize);
    let end_row = params.metadata.load_first_row(CUBE_POS_Z as usize + 1);
    let initial_state = params.metadata.load_token(first_row).initial_state;
    let state_size = key_dim * params.values.column_count;
    let offset_in_state = head * key_dim * params.value_head_dim + channel;

    let mut tile = Tile {
        queries: Shared::<[F32x4]>::new_slice(comptime!(tile_tokens * variant.vector_count())),
        keys: Shared::<[F32x4]>::new_slice(comptime!(tile_tokens * variant.vector_count())),
        values: Shared::<[f32]>::new_slice(comptime!(tile_tokens * BLOCK_DIM)),
        scalars: Shared::<[F32x4]>::new_slice(tile_tokens),
    };
    let mut state = create_zeroed_array(key_dim);
    wait_for_grid_dependency();
    if initial_state != NO_STATE {
        #[unroll]
        for index in 0..key_dim {
            state[index] = params.states[initial_state * state_size + offset_in_state + index * params.value_head_dim];
        }
    }

    for tile_row in range_stepped(first_row, end_row, tile_tokens) {
        let token_count = min(tile_tokens, end_row - tile_row);
        sync_cube();
        stage_inputs(&params, &mut tile, tile_row, token_count, value_column, variant);
        sync_cube();
        if (UNIT_POS_X as usize) < token_count {
            stage_scalars(&params, &mut tile, tile_row + UNIT_POS_X as usize, variant);
        }
        sync_cube();

        for token in 0..token_count {
            let output_state = params.metadata.load_token(tile_row + token).output_state;
            let mut result = advance_state(&tile, token, &mut state, variant);
            if comptime!(!variant.is_gated_delta) {
                result = fma(params.skip_weights[head], tile.values[token * BLOCK_DIM + UNIT_POS_X as usize], result);
            }
            if is_active {
                params.output.set(tile_row + token, value_column, result);
            }
            if is_active && output_state != NO_STATE {
                #[unroll]
                for index in 0..key_dim {
                    let state_index = output_state * state_size + offset_in_state + index * params.value_head_dim;
                    params.states[state_index] = state[index];
                }
            }
        }
    }
}

/// Copies the queries, keys and values of `token_count` tokens from `first_row` on to `tile`.
#[cube]
fn stage_inputs(
    params: &ScanParams,
    tile: &mut Tile,
    first_row: usize,
    token_count: usize,
    value_column: usize,
    #[comptime] variant: ScanVariant,
) {
    let thread = UNIT_POS_X as usize;
    let vector_count = comptime!(variant.vector_count());
    let key_head = CUBE_POS_Y as usize / params.value_heads_per_key % params.key_head_count;
    for index in range_stepped(thread, token_count * vector_count, BLOCK_DIM) {
        let row = first_row + index / vector_count;
        let mut query = F32x4::empty();
        let mut key = F32x4::empty();
        #[unroll]
        for lane in 0..4usize {
            let channel = 4 * (index % vector_count) + lane;
            let column = key_head * params.key_head_dim + min(channel, params.key_head_dim - 1);
            query.insert(lane, select(channel < params.key_head_dim, params.queries.get(row, column), 0f32));
            key.insert(lane, select(channel < params.key_head_dim, params.keys.get(row, column), 0f32));
        }
        tile.queries[index] = query;
        tile.keys[index] = key;
    }
    for token in 0..token_count {
        tile.values[token * BLOCK_DIM + thread] = params.values.get(first_row + token, value_column);
    }
}

/// Sets the calling thread's element of `tile.scalars`, whose token is in `row`.
#[cube]
fn stage_scalars(params: &ScanParams, tile: &mut Tile, row: usize, #[comptime] variant: ScanVariant) {
    let token = UNIT_POS_X as usize;
    let head = CUBE_POS_Y as usize;
    let mut time_step = softplus(params.gates.get(row, params.time_step_column + head) + params.time_step_bias[head]);
    let mut scalars = F32x4::empty();
    if comptime!(variant.is_gated_delta) {
        let query_factor = compute_inverse_norm(&tile.queries, token, variant);
        scalars.insert(1usize, sigmoid(params.gates.get(row, params.beta_column + head)));
        scalars.insert(2usize, compute_inverse_norm(&tile.keys, token, variant));
        scalars.insert(3usize, query_factor / f32::cast_from(params.key_head_dim).sqrt());
    } else {
        time_step = min(max(time_step, params.min_time_step), params.max_time_step);
        scalars.insert(1usize, time_step);
        scalars.insert(2usize, 1f32);
        scalars.insert(3usize, 1f32);
    }
    scalars.insert(0usize, (params.decay_rates[head] * time_step).exp());
    tile.scalars[token] = scalars;
}

#[cube]
fn compute_inverse_norm(vectors: &Shared<[F32x4]>, token: usize, #[comptime] variant: ScanVariant) -> f32 {
    let vector_count = comptime!(variant.vector_count());
    let mut square_sum = 0f32;
    for index in 0..vector_count {
        let vector = vectors[token * vector_count + index];
        #[unroll]
        for lane in 0..4usize {
            square_sum = fma(vector.extract(lane), vector.extract(lane), square_sum);
        }
    }
    compute_inverse_rms(square_sum + L2_NORM_EPSILON)
}

/// Applies `token` of `tile` to the thread's column of the state, and returns that column's product with the query.
/// Each dot product has four partial sums, so that its additions do not all wait for one another.
#[cube]
fn advance_state(tile: &Tile, token: usize, state: &mut Array<f32>, #[comptime] variant: ScanVariant) -> f32 {
    let vector_count = comptime!(variant.vector_count());
    let scalars = tile.scalars[token];
    let decay = scalars.extract(0usize);
    let update_weight = scalars.extract(1usize);
    let key_factor = scalars.extract(2usize);
    let query_factor = scalars.extract(3usize);

    let mut update = tile.values[token * BLOCK_DIM + UNIT_POS_X as usize];
    if comptime!(variant.is_gated_delta) {
        let mut key_sums = create_zeroed_array(4usize);
        #[unroll]
        for index in 0..vector_count {
            let key = tile.keys[token * vector_count + index];
            #[unroll]
            for lane in 0..4usize {
                key_sums[lane] = fma(state[4 * index + lane], key.extract(lane), key_sums[lane]);
            }
        }
        update -= add_partial_sums(&key_sums) * decay * key_factor;
    }
    update *= update_weight * key_factor;

    let mut query_sums = create_zeroed_array(4usize);
    #[unroll]
    for index in 0..vector_count {
        let key = tile.keys[token * vector_count + index];
        let query = tile.queries[token * vector_count + index];
        #[unroll]
        for lane in 0..4usize {
            let element = fma(key.extract(lane), update, state[4 * index + lane] * decay);
            state[4 * index + lane] = element;
            query_sums[lane] = fma(element, query.extract(lane), query_sums[lane]);
        }
    }
    add_partial_sums(&query_sums) * query_factor
}

#[cube]
fn add_partial_sums(sums: &Array<f32>) -> f32 {
    (sums[0] + sums[1]) + (sums[2] + sums[3])
}
