//! Binary matmuls of ±1 weights and ±1 activations, by XOR and popcount.

use cubecl::prelude::*;
use lowbit_compute::{Epilogue, SignThreshold};
use lowbit_formats::Result;

use crate::Gpu;
use crate::buffer::Buffer;
use crate::driver::DeviceMemory;
use crate::launch::{DEFAULT_BLOCK_DIM, LaunchConfig, get_linear_block_index, kernel_params};
use crate::math::bits_to_f32;
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

const BITS_PER_WORD: usize = 32;
/// Each thread computes one output channel for this many tokens.
const TOKENS_PER_THREAD: usize = 8;
/// The cost of one popcount in MACs, for sizing submissions.
const MACS_PER_POPCOUNT: usize = 4;

/// Rows of signs. Each element of the inner buffer is a word of 32 sign bits.
#[derive(Default)]
pub struct SignBuffer(Buffer);

pub struct SignMatrix {
    /// `[words_per_row + 2, output_count]`: the transposed weights, then each output's [`SignThreshold::threshold`],
    /// then the bits of its [`SignThreshold::base`].
    memory: DeviceMemory,
    output_count: usize,
    words_per_row: usize,
    slope: f32,
}

kernel_params! {
    struct PackSignsParams / PackSignsArgs {
        input: MatrixView / MatrixViewArgs,
        output: MatrixView / MatrixViewArgs,
        /// The memory of `output` as integers, because a GPU may change the bits of a NaN that is stored as a float.
        output_words: Box<[u32]>,
    }
}

impl SignBuffer {
    /// Replaces the contents with the signs of `input`. Zero counts as positive.
    pub(crate) fn pack_signs(&mut self, gpu: &Gpu, input: &Buffer) -> Result<()> {
        assert!(input.column_count.is_multiple_of(BITS_PER_WORD));
        self.0.set_shape(gpu, input.row_count, input.column_count / BITS_PER_WORD)?;

        let output = self.0.as_view(gpu);
        let args = PackSignsArgs { input: input.as_view(gpu), output, output_words: output.values };
        gpu.launch_kernel(pack_signs_kernel::expand, (), output.get_elementwise_config(), args)
    }
}

#[cube]
fn pack_signs_kernel(mut params: PackSignsParams, #[comptime] _variant: ()) {
    let (row, column) = params.output.get_thread_coordinates();
    wait_for_grid_dependency();

    if row < params.output.row_count {
        let mut word = 0u32;
        #[unroll]
        for bit in 0..BITS_PER_WORD {
            word |= u32::cast_from(params.input.get(row, column * BITS_PER_WORD + bit) >= 0.0f32) << bit as u32;
        }
        params.output_words[row * params.output.row_stride + column] = word;
    }
}

kernel_params! {
    struct BinaryMatmulParams / BinaryMatmulArgs {
        weights: Box<[u32]>,
        output_count: usize,
        words_per_row: usize,
        slope: f32,
        input: Box<[u32]>,
        input_offset: usize,
        input_stride: usize,
        output: MatrixView / MatrixViewArgs,
        /// The memory of `output` as integers, for the variant that stores signs.
        output_words: Box<[u32]>,
    }
}

/// How the binary matmul kernel writes its results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum OutputMode {
    /// Stores only their signs, bit-packed.
    Signs,
    Store,
    Add,
}

impl SignMatrix {
    /// `weights` is `[outputs, inputs / 32]`, and `biases` is `[outputs]`.
    pub(crate) fn upload_weights(gpu: &Gpu, weights: &[u32], biases: &[f32]) -> Result<Self> {
        let output_count = biases.len();
        assert!(output_count.is_multiple_of(BITS_PER_WORD) && weights.len().is_multiple_of(output_count));
        let words_per_row = weights.len() / output_count;
        let input_count = BITS_PER_WORD * words_per_row;
        let thresholds = Vec::from_iter(biases.iter().map(|&bias| SignThreshold::new(input_count, bias)));

        let transposed = (0..words_per_row).flat_map(|word| weights[word..].iter().step_by(words_per_row).copied());
        let mut words = Vec::from_iter(transposed);
        words.extend(thresholds.iter().map(|output| output.threshold));
        words.extend(thresholds.iter().map(|output| output.base.to_bits()));

        let memory = gpu.upload_to_new_memory(&words)?;
        Ok(Self { memory, output_count, words_per_row, slope: thresholds[0].slope })
    }

    pub(crate) fn multiply_to_signs(&self, gpu: &Gpu, input: &SignBuffer, output: &mut SignBuffer) -> Result<()> {
        output.0.set_shape(gpu, input.0.row_count, self.output_count / BITS_PER_WORD)?;
        self.launch_matmul(gpu, &input.0, OutputMode::Signs, &output.0)
    }

    pub(crate) fn multiply_to_floats(
        &self,
        gpu: &Gpu,
        input: &SignBuffer,
        epilogue: Epilogue<Gpu>,
        output: &mut Buffer,
    ) -> Result<()> {
        let row_count = input.0.row_count;
        let has_output_shape = output.row_count == row_count && output.column_count == self.output_count;
        assert!(!epilogue.accumulates() || has_output_shape);
        let mode = match epilogue {
            Epilogue::Store => OutputMode::Store,
            Epilogue::Add { channel_scales: None } => OutputMode::Add,
            Epilogue::Add { channel_scales: Some(_) }
            | Epilogue::Activation(_)
            | Epilogue::Gate(_)
            | Epilogue::ClampedSwiglu(_) => {
                panic!("the epilogue of a binary layer must be Store, or Add without channel_scales")
            }
        };

        output.set_shape(gpu, row_count, self.output_count)?;
        self.launch_matmul(gpu, &input.0, mode, output)
    }

    fn launch_matmul(&self, gpu: &Gpu, input: &Buffer, mode: OutputMode, output: &Buffer) -> Result<()> {
        let &Self { output_count, words_per_row, slope, .. } = self;
        assert_eq!(input.column_count, words_per_row);

        gpu.split_into_submissions(0..input.row_count, output_count * words_per_row * MACS_PER_POPCOUNT, |rows| {
            let block_count = output_count.div_ceil(DEFAULT_BLOCK_DIM) * rows.len().div_ceil(TOKENS_PER_THREAD);
            let input = input.as_view(gpu).slice_rows(rows.clone());
            let output = output.as_view(gpu).slice_rows(rows);
            let args = BinaryMatmulArgs {
                weights: &self.memory,
                output_count,
                words_per_row,
                slope,
                input: input.values,
                input_offset: input.offset,
                input_stride: input.row_stride,
                output,
                output_words: output.values,
            };
            let config = LaunchConfig::from_block_count(block_count, DEFAULT_BLOCK_DIM);
            gpu.launch_kernel(binary_matmul_kernel::expand, mode, config, args)
        })
    }
}

#[cube]
fn binary_matmul_kernel(mut params: BinaryMatmulParams, #[comptime] mode: OutputMode) {
    let thread = UNIT_POS_X as usize;
    let blocks_per_row = params.output_count.div_ceil(DEFAULT_BLOCK_DIM);
    let first_token = get_linear_block_index() / blocks_per_row * TOKENS_PER_THREAD;
    let first_channel = get_linear_block_index() % blocks_per_row * DEFAULT_BLOCK_DIM;
    let channel = min(first_channel + thread, params.output_count - 1);

    let mut hamming_distances = Array::<u32>::new(TOKENS_PER_THREAD);
    #[unroll]
    for token in 0..TOKENS_PER_THREAD {
        hamming_distances[token] = 0;
    }

    wait_for_grid_dependency();
    for word in 0..params.words_per_row {
        let weight_bits = params.weights[word * params.output_count + channel];
        #[unroll]
        for token in 0..TOKENS_PER_THREAD {
            let row = min(first_token + token, params.output.row_count - 1);
            let input_bits = params.input[params.input_offset + row * params.input_stride + word];
            hamming_distances[token] += (weight_bits ^ input_bits).count_ones();
        }
    }

    let threshold = params.weights[params.words_per_row * params.output_count + channel];
    if comptime!(mode != OutputMode::Signs) {
        let base = bits_to_f32(params.weights[(params.words_per_row + 1) * params.output_count + channel]);
        #[unroll]
        for token in 0..TOKENS_PER_THREAD {
            if first_token + token < params.output.row_count && first_channel + thread < params.output_count {
                let mut value =
                    fma(f32::cast_from(hamming_distances[token]) - f32::cast_from(threshold), params.slope, base);
                if comptime!(mode == OutputMode::Add) {
                    value += params.output.get(first_token + token, channel);
                }
                params.output.set(first_token + token, channel, value);
            }
        }
    } else {
        // A bit transpose through shared memory: from one bit per token in each thread, to 32 channels per word.
        let mut shared = Shared::<[u32]>::new_slice(DEFAULT_BLOCK_DIM);
        let mut token_signs = 0u32;
        #[unroll]
        for token in 0..TOKENS_PER_THREAD {
            token_signs |= u32::cast_from(hamming_distances[token] < threshold) << token as u32;
        }
        shared[thread] = token_signs;
        sync_cube();

        let token = thread % TOKENS_PER_THREAD;
        let channel_offset = thread / TOKENS_PER_THREAD * BITS_PER_WORD;
        if channel_offset < DEFAULT_BLOCK_DIM
            && first_token + token < params.output.row_count
            && first_channel + channel_offset < params.output_count
        {
            let mut word = 0u32;
            for bit in 0..BITS_PER_WORD {
                word |= (shared[channel_offset + bit] >> token as u32 & 1) << bit as u32;
            }
            let row_offset = params.output.offset + (first_token + token) * params.output.row_stride;
            params.output_words[row_offset + (first_channel + channel_offset) / BITS_PER_WORD] = word;
        }
    }
}
