//! A fused sequence of linear layers over thousands of rows.
//!
//! All weights are prepacked first. Each thread then runs a block of rows through every layer, and quantizes one
//! layer's outputs for the next layer while they are in cache.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice_mut, must_cast};

use crate::cpu::activation::{apply_activation_in_place, apply_clamped_swiglu};
use crate::cpu::buffer::{Buffer, grow_scratch};
use crate::cpu::isa::Isa;
use crate::cpu::layout::ActivationStrip;
use crate::cpu::linear::panel::Panel;
use crate::cpu::linear::prepacked::{F32Panel, PrepackedBlock};
use crate::cpu::linear::task::{GemmOperands, MAX_TASK_TILES, RowSums, add_bias};
use crate::cpu::projection::PackedProjection;
use crate::cpu::simd::{F32x16, LANES, Simd, kernel};
use crate::cpu::{Cpu, Workspace};
use crate::{Epilogue, LayerInput, MlpLayer};

/// Number of 64-column output strips that are computed before they are written or quantized together.
const STRIPS_PER_BATCH: usize = 8;
/// The number of rows in a block is a multiple of this, which is the height of an AMX accumulator block.
const ROW_ALIGNMENT: usize = 32;
/// Target number of rows in a block, so that its activations stay in L2.
const BLOCK_ROWS: usize = 384;
/// If a layer has more inputs than this, blocks have half as many rows.
const MAX_INPUT_SIZE_FOR_FULL_BLOCK: usize = 2048;
/// Prefetch distance for output rows.
const PREFETCH_ROWS: usize = 2;

/// The prepacked weight blocks, in the order in which they are read.
#[derive(Default)]
pub struct PrepackedWeights {
    int8: Vec<Panel>,
    f32: Vec<F32Panel>,
}

/// Per-thread scratch memory.
#[derive(Default)]
pub struct Scratch {
    activations: ActivationStorage,
    input_row: Vec<ActivationStrip>,
    /// Shape `[STRIPS_PER_BATCH, rows]`.
    sums: Vec<RowSums>,
    /// One strip of a gated layer's up projection, with shape `[rows]`.
    up_sums: Vec<RowSums>,
}

#[derive(Default)]
pub struct ActivationStorage {
    int8: DoubleBuffer<<Panel as PrepackedBlock>::Activations>,
    f32: DoubleBuffer<<F32Panel as PrepackedBlock>::Activations>,
}

/// The packed inputs of two consecutive layers, each with shape `[blocks of strips, rows]`.
pub struct DoubleBuffer<T> {
    current: Vec<T>,
    next: Vec<T>,
}

impl<T> Default for DoubleBuffer<T> {
    fn default() -> Self {
        Self { current: Vec::new(), next: Vec::new() }
    }
}

/// Selects the scratch memory for one type of weight block.
pub trait BlockStorage: PrepackedBlock {
    fn select_weights(weights: &mut PrepackedWeights) -> &mut Vec<Self>;
    fn select_activations(storage: &mut ActivationStorage) -> &mut DoubleBuffer<Self::Activations>;
}

impl BlockStorage for Panel {
    fn select_weights(weights: &mut PrepackedWeights) -> &mut Vec<Self> {
        &mut weights.int8
    }

    fn select_activations(storage: &mut ActivationStorage) -> &mut DoubleBuffer<Self::Activations> {
        &mut storage.int8
    }
}

impl BlockStorage for F32Panel {
    fn select_weights(weights: &mut PrepackedWeights) -> &mut Vec<Self> {
        &mut weights.f32
    }

    fn select_activations(storage: &mut ActivationStorage) -> &mut DoubleBuffer<Self::Activations> {
        &mut storage.f32
    }
}

/// The part of a projection that one prepacked block holds.
struct BlockSource<'a> {
    projection: &'a PackedProjection,
    tiles: Range<usize>,
    strips: Range<usize>,
}

/// The output rows of one task.
struct OutputBlock<'a> {
    first_row: usize,
    /// Shape `[rows, stride]`.
    vectors: &'a mut [F32x16],
    stride: usize,
}

/// The operands of [`crate::VisionOps::apply_fused_mlp`].
pub struct FusedMlp<'a> {
    pub isa: Isa,
    pub input: LayerInput<'a, Cpu>,
    pub layers: &'a [MlpLayer<'a, Cpu>],
}

impl FusedMlp<'_> {
    fn get_last_epilogue(&self) -> Epilogue<'_, Cpu> {
        self.layers.last().expect("an MLP has at least one layer").epilogue
    }

    pub fn compute_into<S: Simd, W: BlockStorage>(&self, simd: S, workspace: &mut Workspace, output: &mut Buffer) {
        let Workspace { pool, scratch, prepacked_weights, .. } = workspace;
        let sources = self.list_weight_blocks(W::STRIP_COUNT);
        let weights = grow_scratch(W::select_weights(prepacked_weights), sources.len());
        let mut output_blocks = self.split_output(pool.thread_count(), output);

        let mut packing_tasks = Vec::from_iter(weights.iter_mut().zip(sources));
        pool.for_each(scratch, &mut packing_tasks, |scratch, (block, BlockSource { projection, tiles, strips })| {
            block.pack_block(simd, projection, tiles.clone(), strips.clone(), scratch.linear.get_transform_buffer());
        });

        let weights = &*weights;
        pool.for_each(scratch, &mut output_blocks, |scratch, output| {
            self.compute_row_block(simd, weights, output, &mut scratch.mlp);
        });
    }

    /// Lists the weight blocks in the order in which [`Self::compute_row_block`] reads them.
    fn list_weight_blocks(&self, strips_per_block: usize) -> Vec<BlockSource<'_>> {
        let mut sources = Vec::new();
        for projections in self.layers.iter().map(|layer| layer.matrix.projections()) {
            for tiles in split_range(projections[0].tile_count(), MAX_TASK_TILES) {
                for projection in projections {
                    for strips in split_range(projection.strip_count(), strips_per_block) {
                        sources.push(BlockSource { projection, tiles: tiles.clone(), strips });
                    }
                }
            }
        }
        sources
    }

    /// Checks the layers' shapes, sets the shape of `output`, and splits its rows evenly among the threads.
    fn split_output<'a>(&self, thread_count: usize, output: &'a mut Buffer) -> Vec<OutputBlock<'a>> {
        let (row_count, mut column_count) = self.input.compute_shape();
        let mut max_input_size = 0;
        for (layer_index, layer) in self.layers.iter().enumerate() {
            let projections = layer.matrix.projections();
            let output_size = projections[0].info.row_count;
            assert_eq!(projections.len(), if layer.epilogue.is_gated() { 2 } else { 1 });
            assert!(!layer.epilogue.accumulates() || layer_index + 1 == self.layers.len());
            for projection in projections {
                assert!(projection.info.row_count == output_size && projection.info.column_count == column_count);
            }
            max_input_size = max_input_size.max(column_count);
            column_count = output_size;
        }
        if let Epilogue::Add { channel_scales } = self.get_last_epilogue() {
            assert_eq!(output.shape(), (row_count, column_count));
            assert!(channel_scales.is_none_or(|scales| scales.column_count() == column_count));
        }
        output.reshape(row_count, column_count);

        let target_rows = if max_input_size <= MAX_INPUT_SIZE_FOR_FULL_BLOCK { BLOCK_ROWS } else { BLOCK_ROWS / 2 };
        let block_count = row_count.div_ceil(target_rows).next_multiple_of(thread_count);
        let rows_per_block = row_count.div_ceil(block_count).next_multiple_of(ROW_ALIGNMENT);
        let stride = output.stride();
        let blocks = output.vectors_mut().chunks_mut(rows_per_block * stride).enumerate();
        blocks.map(|(index, vectors)| OutputBlock { first_row: index * rows_per_block, vectors, stride }).collect()
    }

    /// Runs the rows of `output` through every layer.
    fn compute_row_block<S: Simd, W: BlockStorage>(
        &self,
        simd: S,
        mut weights: &[W],
        output: &mut OutputBlock,
        scratch: &mut Scratch,
    ) {
        let base = simd.to_base();
        let row_count = output.vectors.len() / output.stride;
        let DoubleBuffer { current: inputs, next: next_inputs } = W::select_activations(&mut scratch.activations);
        // Packs `strips`, which start at strip `first_strip` of row `row`, into `packed`.
        let pack_strips =
            |strips: &mut [ActivationStrip], first_strip: usize, row: usize, packed: &mut [W::Activations]| {
                for (block, strips) in (first_strip / W::STRIP_COUNT..).zip(strips.chunks_mut(W::STRIP_COUNT)) {
                    W::pack_activations(simd, strips, &mut packed[block * row_count + row]);
                }
            };

        let first_projection = &self.layers[0].matrix.projections()[0];
        let input_row = grow_scratch(&mut scratch.input_row, first_projection.strip_count());
        let packed_inputs = grow_scratch(inputs, first_projection.strip_count().div_ceil(W::STRIP_COUNT) * row_count);
        for row in 0..row_count {
            let (values, padding) = cast_slice_mut(input_row).split_at_mut(first_projection.info.column_count);
            padding.fill(0.0);
            self.input.gather_row(base, output.first_row + row, values);
            pack_strips(input_row, 0, row, packed_inputs);
        }

        let sums = grow_scratch(&mut scratch.sums, STRIPS_PER_BATCH * row_count);
        let up_sums = grow_scratch(&mut scratch.up_sums, row_count);
        for (layer_index, layer) in self.layers.iter().enumerate() {
            let is_last_layer = layer_index + 1 == self.layers.len();
            let projection = &layer.matrix.projections()[0];
            let strip_count = projection.tile_count().div_ceil(MAX_TASK_TILES);
            let packed_output_len = if is_last_layer { 0 } else { strip_count.div_ceil(W::STRIP_COUNT) * row_count };
            let packed_outputs = grow_scratch(next_inputs, packed_output_len);

            for batch in split_range(strip_count, STRIPS_PER_BATCH) {
                for (strip, sums) in batch.clone().zip(sums.chunks_mut(row_count)) {
                    self.compute_output_strip(simd, projection, strip, &mut weights, inputs, sums);
                    match layer.epilogue {
                        // `write_output` applies these.
                        Epilogue::Store | Epilogue::Add { .. } => {}
                        Epilogue::Activation(activation) => {
                            apply_activation_in_place(base, activation, sums.as_flattened_mut());
                        }
                        Epilogue::Gate(activation) => {
                            apply_activation_in_place(base, activation, sums.as_flattened_mut());
                            let up_projection = &layer.matrix.projections()[1];
                            self.compute_output_strip(simd, up_projection, strip, &mut weights, inputs, up_sums);
                            multiply_elementwise(base, up_sums.as_flattened(), sums.as_flattened_mut());
                        }
                        Epilogue::ClampedSwiglu(swiglu) => {
                            let up_projection = &layer.matrix.projections()[1];
                            self.compute_output_strip(simd, up_projection, strip, &mut weights, inputs, up_sums);
                            apply_clamped_swiglu(base, swiglu, sums.as_flattened_mut(), up_sums.as_flattened());
                        }
                    }
                }

                if is_last_layer {
                    let tiles = batch.start * MAX_TASK_TILES..projection.tile_count().min(batch.end * MAX_TASK_TILES);
                    self.write_output(base, sums, tiles, output);
                } else {
                    let strips = &mut [ActivationStrip::zeroed(); STRIPS_PER_BATCH][..batch.len()];
                    for row in 0..row_count {
                        for (strip, sums) in strips.iter_mut().zip(sums[row..].iter().step_by(row_count)) {
                            *strip = *sums;
                        }
                        pack_strips(strips, batch.start, row, packed_outputs);
                    }
                }
            }
            std::mem::swap(inputs, next_inputs);
        }
    }

    /// Sets `sums` to the 64 output columns `output_strip` of `projection`, and advances `weights` past the blocks
    /// used.
    fn compute_output_strip<S: Simd, W: PrepackedBlock>(
        &self,
        simd: S,
        projection: &PackedProjection,
        output_strip: usize,
        weights: &mut &[W],
        inputs: &[W::Activations],
        sums: &mut [RowSums],
    ) {
        for (strips, inputs) in split_range(projection.strip_count(), W::STRIP_COUNT).zip(inputs.chunks(sums.len())) {
            let operands = GemmOperands {
                weights: &weights[0],
                strip_count: strips.len(),
                accumulate: strips.start > 0,
                next_weights: weights.get(1),
            };
            W::multiply_block(simd, self.isa, operands, inputs, sums);
            *weights = &weights[1..];
        }

        // Columns past the last tile become the zero padding of the next layer's input.
        let tiles = output_strip * MAX_TASK_TILES..projection.tile_count().min((output_strip + 1) * MAX_TASK_TILES);
        if tiles.len() < MAX_TASK_TILES {
            sums.iter_mut().for_each(|row_sums| row_sums[tiles.len()..].fill(F32x16::default()));
        }
        if let Some(bias) = &projection.bias {
            add_bias(simd.to_base(), &bias[tiles], sums);
        }
    }

    /// Stores or adds `sums`, of shape `[strips, rows]`, to the vectors `tiles` of each row of `output`.
    fn write_output<S: Simd>(&self, simd: S, sums: &[RowSums], tiles: Range<usize>, output: &mut OutputBlock) {
        let stride = output.stride;
        let row_count = output.vectors.len() / stride;
        let epilogue = self.get_last_epilogue();
        let accumulate = epilogue.accumulates();
        let mut scales = [F32x16([1.0; LANES]); STRIPS_PER_BATCH * MAX_TASK_TILES];
        if let Epilogue::Add { channel_scales: Some(all_scales) } = epilogue {
            let channel_scales =
                &all_scales.row(0)[tiles.start * LANES..all_scales.column_count().min(tiles.end * LANES)];
            cast_slice_mut(&mut scales)[..channel_scales.len()].copy_from_slice(channel_scales);
        }

        let scales = &scales;
        let rows = output.vectors.chunks_exact_mut(stride);
        kernel!(simd, {
            for (row, vectors) in rows.enumerate() {
                for (index, (output, scale)) in vectors[tiles.clone()].iter_mut().zip(scales).enumerate() {
                    simd.prefetch_for_write(std::ptr::from_ref(output).wrapping_add(PREFETCH_ROWS * stride).cast());
                    let sum = simd.load(&sums[index / MAX_TASK_TILES * row_count + row][index % MAX_TASK_TILES]);
                    *output = must_cast(if accumulate {
                        simd.mul_add(sum, simd.load(scale), simd.load(output))
                    } else {
                        sum
                    });
                }
            }
        });
    }
}

/// Splits `0..len` into consecutive ranges of at most `chunk_len`.
fn split_range(len: usize, chunk_len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(chunk_len).map(move |start| start..len.min(start + chunk_len))
}

fn multiply_elementwise<S: Simd>(simd: S, factors: &[F32x16], vectors: &mut [F32x16]) {
    kernel!(simd, {
        for (vector, factor) in vectors.iter_mut().zip(factors) {
            *vector = must_cast(simd.mul(simd.load(vector), simd.load(factor)));
        }
    });
}
