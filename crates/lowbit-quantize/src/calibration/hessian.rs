//! Accumulates the Hessian `Xᵀ X` of a matrix's inputs over tokens, using the device's int8 matmul.

use std::ops::Range;

use faer::{Mat, MatRef};
use lowbit_compute::{AllocationKind, Device, Epilogue, Linear, Projection};
use lowbit_formats::format::compute_absmax;
use lowbit_formats::{Error, Format, MatrixInfo, QuantizedRows, Result, WeightSource};
use rayon::prelude::*;

use crate::gptq::{Damping, HessianFactorization};

/// The maximum number of columns in a panel of `X`. `Xᵀ X` is symmetric, so only the panel pairs in its lower triangle
/// are multiplied.
const MAX_PANEL_WIDTH: usize = 1024;
const PANEL_ALIGNMENT: usize = 64;
/// The number of columns, and of tokens, in a tile of the transpose.
const TILE_SIZE: usize = 16;
/// Values per parallel task of the absmax reduction.
const ABSMAX_TASK_SIZE: usize = 1 << 16;
/// Int8 operands are rescaled to this absmax, which puts their F16 block scales near the top of the F16 range.
const OPERAND_ABSMAX: f32 = 1e6;

/// Accumulates `Xᵀ X` and `Eᵀ X`, where the inputs `X` and the errors `E` each have one row per token.
pub struct HessianAccumulator<'a, D: Device> {
    device: &'a D,
    column_count: usize,
    panel_width: usize,
    /// `sums[i]` holds the matmul of panel `i` with each of the panels `0..=i`, followed by its matmul with `E`.
    sums: Vec<Vec<D::Buffer>>,
    /// The sum over tokens of the energy, which is the squared RMS of the weighted input row.
    energy_sum: f64,
    squared_energy_sum: f64,
    input_absmax: f32,
    /// Scratch space for one transposed panel.
    host_panel: Vec<f32>,
    device_panel: D::Buffer,
}

impl<'a, D: Device> HessianAccumulator<'a, D> {
    pub fn new(device: &'a D) -> Self {
        Self {
            device,
            column_count: 0,
            panel_width: 0,
            sums: Vec::new(),
            energy_sum: 0.0,
            squared_energy_sum: 0.0,
            input_absmax: 0.0,
            host_panel: Vec::new(),
            device_panel: D::Buffer::default(),
        }
    }

    /// Adds a batch of tokens, scaling each row of `inputs` and `errors` by its element of `multipliers`.
    ///
    /// `weighted_rms` is the approximate RMS of each scaled input row, and only determines the effective token count.
    /// `errors` must be empty in every call or in none.
    pub fn add_batch(
        &mut self,
        inputs: &[f32],
        errors: &[f32],
        multipliers: &[f32],
        weighted_rms: &[f32],
    ) -> Result<()> {
        let device = self.device;
        let token_count = multipliers.len();
        self.column_count = inputs.len() / token_count;
        let panel_count = self.column_count.div_ceil(MAX_PANEL_WIDTH);
        self.panel_width = self.column_count.div_ceil(panel_count).next_multiple_of(PANEL_ALIGNMENT);

        self.input_absmax = self.input_absmax.max(compute_absmax(inputs));
        for rms in weighted_rms {
            let energy = f64::from(rms * rms);
            self.energy_sum += energy;
            self.squared_energy_sum += energy * energy;
        }

        let mut error_operand = None;
        if !errors.is_empty() {
            transpose_columns(errors, 0..errors.len() / token_count, multipliers, &mut self.host_panel);
            error_operand = Some(Int8Operand::load(device, &self.host_panel, token_count)?);
        }

        let mut panel_operands = Vec::new();
        for (panel_index, first_column) in (0..self.column_count).step_by(self.panel_width).enumerate() {
            let columns = first_column..self.column_count.min(first_column + self.panel_width);
            transpose_columns(inputs, columns.clone(), multipliers, &mut self.host_panel);
            panel_operands.push(Int8Operand::load(device, &self.host_panel, token_count)?);
            device.upload(&self.host_panel, token_count, &mut self.device_panel);

            let operands = panel_operands.iter().chain(&error_operand);
            let is_first_batch = panel_index >= self.sums.len();
            if is_first_batch {
                self.sums.push(operands.clone().map(|_| D::Buffer::default()).collect());
            }
            for (operand, sum) in operands.zip(&mut self.sums[panel_index]) {
                let linear = Linear {
                    epilogue: if is_first_batch { Epilogue::Store } else { Epilogue::Add { channel_scales: None } },
                    prefill_row_count: columns.len(),
                    output_scale: operand.scale,
                    ..Linear::new(&operand.matrix)
                };
                device.apply_linear(&linear, &self.device_panel, sum);
            }
        }
        Ok(())
    }

    /// Downloads the sums from the device. Returns `None` if every input was zero.
    pub fn into_statistics(self) -> Result<Option<HessianStatistics>> {
        let Self { device, column_count, panel_width, energy_sum, squared_energy_sum, input_absmax, .. } = self;
        if energy_sum == 0.0 {
            return Ok(None);
        }

        let mut blocks = Vec::new();
        let mut cross_values = Vec::new();
        for (panel_index, panel_sums) in self.sums.into_iter().enumerate() {
            let rows = 0..panel_width.min(column_count - panel_index * panel_width);
            let mut block_row = vec![Vec::new(); panel_index + 1];
            for (operand_index, sum) in panel_sums.into_iter().enumerate() {
                // The operand after the last panel is `E`. Each download appends to its destination.
                device.download(&sum, rows.clone(), block_row.get_mut(operand_index).unwrap_or(&mut cross_values))?;
            }
            blocks.push(block_row);
        }

        let error_width = cross_values.len() / column_count;
        let cross_correlation = (error_width > 0)
            .then(|| MatRef::from_column_major_slice(&cross_values, error_width, column_count).to_owned());
        let columns_per_token = column_count as f32 * (squared_energy_sum / (energy_sum * energy_sum)) as f32;
        Ok(Some(HessianStatistics {
            column_count,
            panel_width,
            blocks,
            cross_correlation,
            columns_per_token,
            input_absmax,
        }))
    }
}

/// The result of a [`HessianAccumulator`], in host memory.
pub struct HessianStatistics {
    column_count: usize,
    panel_width: usize,
    /// `blocks[i][j]`, for `j <= i`, is the row-major block of `Xᵀ X` for panels `i` and `j`.
    blocks: Vec<Vec<Vec<f32>>>,
    /// `Eᵀ X`, if errors were accumulated.
    pub cross_correlation: Option<Mat<f32>>,
    /// The column count divided by the effective token count, `(Σ energy)² / Σ energy²`.
    pub columns_per_token: f32,
    /// The largest input magnitude, before weighting.
    pub input_absmax: f32,
}

impl HessianStatistics {
    pub fn factorize_hessian(&self, damping: Damping) -> Result<HessianFactorization> {
        let Self { column_count, panel_width, ref blocks, .. } = *self;
        // The table avoids two divisions per entry.
        let locations = Vec::from_iter((0..column_count).map(|column| (column / panel_width, column % panel_width)));
        HessianFactorization::new(column_count, damping, |row, column| {
            let (row_panel, row_offset) = locations[row.max(column)];
            let (column_panel, column_offset) = locations[row.min(column)];
            let block_width = panel_width.min(column_count - column_panel * panel_width);
            blocks[row_panel][column_panel][row_offset * block_width + column_offset]
        })
    }
}

/// Overwrites `output` with `columns` of `values`, transposed to `[columns, tokens]` and scaled by `multipliers`.
fn transpose_columns(values: &[f32], columns: Range<usize>, multipliers: &[f32], output: &mut Vec<f32>) {
    let token_count = multipliers.len();
    let row_length = values.len() / token_count;
    output.resize(columns.len() * token_count, 0.0);
    output.par_chunks_mut(TILE_SIZE * token_count).enumerate().for_each(|(task_index, output)| {
        let first_column = columns.start + task_index * TILE_SIZE;
        let tile_columns = first_column..first_column + output.len() / token_count;
        let mut tile = [[0.0; TILE_SIZE]; TILE_SIZE];
        let token_tiles = values.chunks(TILE_SIZE * row_length).zip(multipliers.chunks(TILE_SIZE));
        for (tile_index, (rows, multipliers)) in token_tiles.enumerate() {
            for (token_index, (row, multiplier)) in rows.chunks_exact(row_length).zip(multipliers).enumerate() {
                for (tile_row, value) in tile.iter_mut().zip(&row[tile_columns.clone()]) {
                    tile_row[token_index] = value * multiplier;
                }
            }
            for (output_row, tile_row) in output.chunks_exact_mut(token_count).zip(&tile) {
                output_row[tile_index * TILE_SIZE..][..multipliers.len()]
                    .copy_from_slice(&tile_row[..multipliers.len()]);
            }
        }
    });
}

/// A `[columns, tokens]` matmul operand that is quantized to Int8 on the device.
struct Int8Operand<D: Device> {
    matrix: D::Matrix,
    /// The multiplier on a matmul's output that undoes the rescaling to [`OPERAND_ABSMAX`].
    scale: f32,
}

impl<D: Device> Int8Operand<D> {
    fn load(device: &D, values: &[f32], token_count: usize) -> Result<Self> {
        let absmax = compute_absmax(&values.par_chunks(ABSMAX_TASK_SIZE).map(compute_absmax).collect::<Vec<_>>());
        if !(absmax * absmax * token_count as f32).is_finite() {
            return Err(Error::Runtime(format!(
                "the calibration Hessian overflows f32: the largest activation magnitude is {absmax:e}"
            )));
        }
        let scale = (absmax / OPERAND_ABSMAX).max(f32::MIN_POSITIVE);
        let source = ScaledInt8Source { values, token_count, multiplier: scale.recip() };
        Ok(Self { matrix: device.load_matrix(&[Projection::new(&source)], AllocationKind::Evictable)?, scale })
    }
}

/// `[columns, tokens]` values that are scaled by `multiplier` and quantized to Int8 as they are read.
struct ScaledInt8Source<'a> {
    values: &'a [f32],
    token_count: usize,
    multiplier: f32,
}

impl WeightSource for ScaledInt8Source<'_> {
    fn info(&self) -> MatrixInfo {
        let row_count = self.values.len() / self.token_count;
        MatrixInfo { format: Format::Int8, row_count, column_count: self.token_count, tensor_scale: 1.0 }
    }

    fn read_rows(&self, rows: Range<usize>) -> Result<QuantizedRows> {
        let values = &self.values[rows.start * self.token_count..rows.end * self.token_count];
        let scaled = Vec::from_iter(values.iter().map(|value| value * self.multiplier));
        Ok(QuantizedRows::quantize(MatrixInfo { row_count: rows.len(), ..self.info() }, &scaled))
    }
}

#[cfg(test)]
mod tests {
    use lowbit_compute::{Cpu, CpuOptions};
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn sums_over_several_panels_and_batches_match_a_float_matmul() {
        let token_count = 150;
        let column_count = 1100;
        let error_width = 5;
        let mut rng = ChaCha8Rng::seed_from_u64(0);
        let mut generate_rows = |width: usize, absmax: f32| {
            Vec::from_iter((0..token_count * width).map(|_| rng.random_range(-absmax..absmax)))
        };
        let inputs = generate_rows(column_count, 3.0);
        // Without rescaling, the block scales of these errors would underflow F16.
        let errors = generate_rows(error_width, 1e-9);
        let multipliers = generate_rows(1, 2.0);

        let device = Cpu::new(CpuOptions { threads: Some(1), ..CpuOptions::default() }).unwrap();
        let mut accumulator = HessianAccumulator::new(&device);
        for batch in [0..100, 100..token_count] {
            let batch_inputs = &inputs[batch.start * column_count..batch.end * column_count];
            let batch_errors = &errors[batch.start * error_width..batch.end * error_width];
            let weighted_rms = vec![1.0; batch.len()];
            accumulator.add_batch(batch_inputs, batch_errors, &multipliers[batch], &weighted_rms).unwrap();
        }
        let statistics = accumulator.into_statistics().unwrap().unwrap();
        assert_eq!(statistics.columns_per_token, column_count as f32 / token_count as f32);
        assert_eq!(statistics.input_absmax, compute_absmax(&inputs));

        let apply_multipliers = |values: &[f32], width: usize| {
            Mat::from_fn(token_count, width, |row, column| values[row * width + column] * multipliers[row])
        };
        let inputs = apply_multipliers(&inputs, column_count);
        let expected_cross = apply_multipliers(&errors, error_width).transpose() * &inputs;
        let tolerance = 0.02 * expected_cross.norm_l2();
        assert!((statistics.cross_correlation.as_ref().unwrap() - &expected_cross).norm_l2() < tolerance);

        // A diagonal fraction of 1 doubles the diagonal.
        let hessian = inputs.transpose() * &inputs;
        let damped = Mat::from_fn(column_count, column_count, |i, j| hessian[(i, j)] * if i == j { 2.0 } else { 1.0 });
        let damping = Damping { diagonal_fraction: 1.0, median_fraction: 1e-6 };
        let solution = statistics.factorize_hessian(damping).unwrap().solve_least_squares(expected_cross.clone());
        assert!((solution * damped - &expected_cross).norm_l2() < tolerance);
    }
}
