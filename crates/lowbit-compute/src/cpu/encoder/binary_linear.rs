//! Binary linear layers with f32 inputs and outputs, on top of the [XOR-popcount kernels](crate::binary).

use bytemuck::{cast_slice, cast_slice_mut, must_cast};
use lowbit_formats::Result;

use crate::cpu::Cpu;
use crate::cpu::binary::{BitMatrix, Row, WORD_BITS};
use crate::cpu::buffer::Buffer;
use crate::cpu::memory::Arena;
use crate::cpu::norm::apply_layer_norm;
use crate::cpu::simd::{F32x16, LANES, Simd, kernel, unroll};
use crate::{Epilogue, LayerNorm, SignThreshold};

pub struct SignMatrix {
    /// A row's sum is `distance - threshold`, which is negative exactly when its output is non-negative.
    pub bits: BitMatrix,
    /// An output equals `base + slope * sum`.
    bases: Vec<F32x16>,
    slope: f32,
}

impl SignMatrix {
    /// See [`crate::BinaryOps::load_sign_matrix`].
    pub fn new(weights: &[u32], biases: &[f32], arena: &mut Arena) -> Result<Self> {
        assert!(biases.len().is_multiple_of(32) && weights.len().is_multiple_of(biases.len()));
        let half_word_count = weights.len() / biases.len();
        let word_count = half_word_count.div_ceil(2);
        let input_size = 32 * half_word_count;

        let mut padded = vec![0u64; biases.len() * word_count];
        for (padded_row, row) in padded.chunks_mut(word_count).zip(weights.chunks(half_word_count)) {
            cast_slice_mut(padded_row)[..half_word_count].copy_from_slice(row);
        }

        let mut rows = Vec::new();
        let mut bases = vec![F32x16::default(); biases.len() / LANES];
        for ((bits, &bias), base) in padded.chunks(word_count).zip(biases).zip(cast_slice_mut::<_, f32>(&mut bases)) {
            let output = SignThreshold::new(input_size, bias);
            rows.push(Row { bits, offset: -output.threshold.cast_signed() });
            *base = output.base;
        }
        Ok(Self { bits: BitMatrix::new(&[&rows], arena)?, bases, slope: SignThreshold::new(input_size, 0.0).slope })
    }

    /// Computes the f32 outputs for the packed signs `inputs`.
    pub fn apply_linear<S: Simd>(&self, simd: S, inputs: &[u64], epilogue: Epilogue<Cpu>, output: &mut Buffer) {
        let token_count = self.bits.count_tokens(inputs);
        let output_size = self.bases.len() * LANES;
        let accumulate = match epilogue {
            Epilogue::Store => false,
            Epilogue::Add { channel_scales: None } => true,
            Epilogue::Add { channel_scales: Some(_) }
            | Epilogue::Activation(_)
            | Epilogue::Gate(_)
            | Epilogue::ClampedSwiglu(_) => {
                panic!("the epilogue of a binary layer must be Store, or Add without channel_scales")
            }
        };
        assert!(!accumulate || output.shape() == (token_count, output_size));
        output.reshape(token_count, output_size);

        let stride = output.stride();
        let vectors = output.vectors_mut();
        let bases = &self.bases[..];
        let slope = self.slope;
        self.bits.compute_with_epilogue(
            simd,
            inputs,
            #[inline(always)]
            move |token, block, sums| {
                unroll!(4, |vector| if let Some(base) = bases.get(4 * block + vector) {
                    let result = simd.mul_add(simd.int_to_f32(sums[vector]), simd.splat(slope), simd.load(base));
                    let output = &mut vectors[token * stride + 4 * block + vector];
                    *output = must_cast(if accumulate { simd.add(simd.load(output), result) } else { result });
                });
            },
        );
    }
}

/// Sets `output`, with shape `[rows, words]`, to a bit per value of `norm(input)`: 1 if it is non-negative. Padding
/// bits are 0.
pub fn binarize_rows<S: Simd>(simd: S, norm: Option<&LayerNorm<Cpu>>, input: &Buffer, output: &mut Vec<u64>) {
    assert!(input.column_count().is_multiple_of(LANES));
    let word_count = input.column_count().div_ceil(WORD_BITS);
    let mut normalized = vec![F32x16::default(); input.column_count() / LANES];
    output.clear();
    output.resize(input.row_count() * word_count, 0);

    for (index, words) in output.chunks_mut(word_count).enumerate() {
        let mut row: &[F32x16] = cast_slice(input.row(index));
        if let Some(norm) = norm {
            normalized.copy_from_slice(row);
            apply_layer_norm(simd, norm, cast_slice_mut(&mut normalized));
            row = &normalized;
        }
        kernel!(simd, {
            for (bits, vector) in cast_slice_mut::<_, u16>(words).iter_mut().zip(row) {
                // Adding 0.0 turns -0.0 into +0.0.
                *bits = !simd.extract_sign_bits(must_cast(simd.add(simd.load(vector), simd.splat(0.0))));
            }
        });
    }
}
