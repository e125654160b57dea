//! Scalar references of the convolution and the scan, for one whole sequence. They compute in f64.

use super::*;

/// The weights and options of a convolution, on the host.
pub struct ConvolutionCase {
    pub shape: ConvolutionShape,
    pub first_column: usize,
    /// `[width, channel_count]`
    pub weights: Vec<f32>,
    pub bias: Option<Vec<f32>>,
    pub has_silu: bool,
}

impl ConvolutionCase {
    pub fn count_input_columns(&self) -> usize {
        self.first_column + self.shape.channel_count
    }

    pub fn compute_reference(&self, input: &[f32]) -> Vec<f32> {
        let ConvolutionShape { channel_count, width, dilation } = self.shape;
        let rows = Vec::from_iter(input.chunks(self.count_input_columns()));
        let mut output = Vec::new();
        for position in 0..rows.len() {
            for channel in 0..channel_count {
                let mut sum = self.bias.as_ref().map_or(0.0, |bias| f64::from(bias[channel]));
                for lag in (0..width).filter(|lag| lag * dilation <= position) {
                    let weight = self.weights[(width - 1 - lag) * channel_count + channel];
                    sum += f64::from(weight) * f64::from(rows[position - lag * dilation][self.first_column + channel]);
                }
                output.push((if self.has_silu { sum * compute_sigmoid(sum) } else { sum }) as f32);
            }
        }
        output
    }
}

/// The weights and options of a scan, on the host. An input row is `[values, keys, queries, time steps, betas]`.
pub struct ScanCase {
    pub shape: ScanShape,
    pub head_order: ValueHeadOrder,
    pub decay_rates: Vec<f32>,
    pub time_step_bias: Vec<f32>,
    /// `Some` selects Mamba-2, and `None` the gated delta rule.
    pub skip_weights: Option<Vec<f32>>,
    pub time_step_limit: [f32; 2],
}

impl ScanCase {
    pub fn count_input_columns(&self) -> usize {
        self.shape.compute_qkv_size() + 2 * self.shape.value_head_count
    }

    pub fn compute_reference(&self, input: &[f32]) -> Vec<f32> {
        let ScanShape { key_head_count, key_head_dim, value_head_count, value_head_dim } = self.shape;
        // One column of a head's state matrix for each output channel.
        let mut columns = vec![vec![0.0; key_head_dim]; value_head_count * value_head_dim];
        let mut output = Vec::new();
        for row in input.chunks(self.count_input_columns()) {
            let row = Vec::from_iter(row.iter().copied().map(f64::from));
            let (values, rest) = row.split_at(self.shape.compute_value_size());
            let (keys, rest) = rest.split_at(self.shape.compute_key_size());
            let (queries, gates) = rest.split_at(self.shape.compute_key_size());
            for head in 0..value_head_count {
                let key_head = match self.head_order {
                    ValueHeadOrder::Grouped => head * key_head_count / value_head_count,
                    ValueHeadOrder::Tiled => head % key_head_count,
                };
                let mut key = keys[key_head * key_head_dim..][..key_head_dim].to_vec();
                let mut query = queries[key_head * key_head_dim..][..key_head_dim].to_vec();
                let mut time_step = (gates[head] + f64::from(self.time_step_bias[head])).exp().ln_1p();
                if self.skip_weights.is_some() {
                    time_step = time_step.clamp(self.time_step_limit[0].into(), self.time_step_limit[1].into());
                } else {
                    normalize_l2(&mut key, 1.0);
                    normalize_l2(&mut query, (key_head_dim as f64).sqrt());
                }
                let decay = (f64::from(self.decay_rates[head]) * time_step).exp();
                let beta = compute_sigmoid(gates[value_head_count + head]);

                for channel in head * value_head_dim..(head + 1) * value_head_dim {
                    let column = &mut columns[channel];
                    let value = values[channel];
                    column.iter_mut().for_each(|element| *element *= decay);
                    let (update, skip) = match &self.skip_weights {
                        Some(skip_weights) => (time_step * value, f64::from(skip_weights[head]) * value),
                        None => (beta * (value - compute_f64_dot(column, &key)), 0.0),
                    };
                    column.iter_mut().zip(&key).for_each(|(element, key)| *element += key * update);
                    output.push((compute_f64_dot(column, &query) + skip) as f32);
                }
            }
        }
        output
    }
}

fn compute_sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn compute_f64_dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// Divides `values` by their L2 norm and by `divisor`.
fn normalize_l2(values: &mut [f64], divisor: f64) {
    let norm = (compute_f64_dot(values, values) + 1e-6).sqrt();
    values.iter_mut().for_each(|value| *value /= norm * divisor);
}
