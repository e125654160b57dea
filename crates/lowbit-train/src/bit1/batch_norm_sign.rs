//! Batch normalization followed by the sign function. At inference the pair folds into one integer threshold.

use crate::autograd::Tensor;
use crate::kernels::{build_rows, get_row, reduce_rows};
use crate::parameter::Parameter;

/// The surrogate gradient falls to a quarter of its peak at `1 / SHARPNESS` standard deviations from the threshold.
const SHARPNESS: f32 = 1.2;
/// The surrogate gradient at the threshold. With this peak it integrates to about 2, the height of the sign function.
const PEAK_GRADIENT: f32 = 1.3 * SHARPNESS;
/// Lower bound on the variance of a channel's pre-activations, which are integers.
const MIN_VARIANCE: f32 = 1.0;

pub struct BatchNormSign {
    /// Each channel's threshold, in standard deviations above its mean.
    pub offsets: Parameter,
    /// Running mean of each channel's pre-activation.
    pub running_means: Vec<f32>,
    /// Running mean of each channel's squared pre-activation.
    pub running_mean_squares: Vec<f32>,
}

/// How a batch is weighted when it updates the running statistics.
#[derive(Clone, Copy)]
pub struct BatchStatisticsWeights<'a> {
    /// Each row's fraction of the tokens in the batch.
    pub row_weights: &'a [f32],
    /// The weight of this batch in the running averages.
    pub momentum: f32,
}

impl BatchNormSign {
    pub fn new(channel_count: usize) -> Self {
        Self {
            offsets: Parameter::new_zeroed(channel_count),
            running_means: vec![0.0; channel_count],
            running_mean_squares: vec![0.0; channel_count],
        }
    }

    fn compute_standard_deviations(&self) -> impl Iterator<Item = f32> {
        let moments = self.running_means.iter().zip(&self.running_mean_squares);
        moments.map(|(mean, mean_square)| (mean_square - mean * mean).max(MIN_VARIANCE).sqrt())
    }

    /// Returns each channel's threshold. The output is +1 if the pre-activation is at least the threshold.
    pub fn compute_thresholds(&self) -> Vec<f32> {
        let channels = self.running_means.iter().zip(&self.offsets.values).zip(self.compute_standard_deviations());
        channels.map(|((mean, offset), deviation)| mean + offset * deviation).collect()
    }

    /// Maps `[row_count, channel_count]` pre-activations to ±1. With `batch_weights` (training mode) it first updates
    /// the running statistics.
    pub fn forward(&mut self, input: &Tensor, batch_weights: Option<BatchStatisticsWeights>) -> Tensor {
        let row_count = input.row_count();
        let channel_count = input.column_count();
        let input_values = input.values();
        if let Some(batch_weights) = batch_weights {
            self.update_statistics(input_values, batch_weights);
        }

        let thresholds = self.compute_thresholds();
        let signs = build_rows(
            row_count,
            channel_count,
            #[inline(always)]
            |row_index, row| {
                let input_row = get_row(input_values, channel_count, row_index);
                for ((output, value), threshold) in row.iter_mut().zip(input_row).zip(&thresholds) {
                    *output = if value >= threshold { 1.0 } else { -1.0 };
                }
            },
        );

        let row_weights = batch_weights.map_or(vec![0.0; row_count], |weights| weights.row_weights.into());
        let surrogate = SurrogateGradient {
            means: self.running_means.clone(),
            inverse_deviations: self.compute_standard_deviations().map(f32::recip).collect(),
            offsets: self.offsets.values.clone(),
        };
        let saved_input = input.clone();
        Tensor::from_operation(signs, channel_count, [input, &self.offsets.create_leaf()], move |gradient| {
            surrogate.backward(saved_input.values(), gradient, &row_weights)
        })
    }

    fn update_statistics(&mut self, input: &[f32], batch_weights: BatchStatisticsWeights) {
        let BatchStatisticsWeights { row_weights, momentum } = batch_weights;
        let channel_count = self.running_means.len();

        // The means of all channels, followed by their mean squares.
        let batch_statistics = reduce_rows(
            row_weights.len(),
            2 * channel_count,
            #[inline(always)]
            |row_index, sums| {
                let (means, mean_squares) = sums.split_at_mut(channel_count);
                let weight = row_weights[row_index];
                let input_row = get_row(input, channel_count, row_index);
                for ((mean, mean_square), value) in means.iter_mut().zip(mean_squares).zip(input_row) {
                    *mean += weight * value;
                    *mean_square += weight * value * value;
                }
            },
        );

        let running_statistics = self.running_means.iter_mut().chain(&mut self.running_mean_squares);
        for (running_value, batch_value) in running_statistics.zip(batch_statistics) {
            *running_value += momentum * (batch_value - *running_value);
        }
    }
}

/// The backward pass, in which the derivative of a smooth step replaces that of the sign function.
struct SurrogateGradient {
    means: Vec<f32>,
    inverse_deviations: Vec<f32>,
    offsets: Vec<f32>,
}

impl SurrogateGradient {
    /// Yields each normalized pre-activation of one row, with the gradient with respect to it.
    #[inline(always)]
    fn differentiate_row(
        &self,
        input: &[f32],
        output_gradient: &[f32],
        row_index: usize,
    ) -> impl Iterator<Item = (f32, f32)> {
        let channel_count = self.means.len();
        let channels = get_row(input, channel_count, row_index).iter().zip(&self.means).zip(&self.inverse_deviations);
        channels.zip(&self.offsets).zip(get_row(output_gradient, channel_count, row_index)).map(
            move |((((value, mean), inverse_deviation), offset), gradient)| {
                let normalized = (value - mean) * inverse_deviation;
                let denominator = 1.0 + ((normalized - offset) * SHARPNESS).powi(2);
                (normalized, gradient * PEAK_GRADIENT / (denominator * denominator))
            },
        )
    }

    /// Returns the gradients of the input and of the offsets.
    fn backward(&self, input: &[f32], output_gradient: &[f32], row_weights: &[f32]) -> [Vec<f32>; 2] {
        let row_count = row_weights.len();
        let channel_count = self.means.len();
        let sums = reduce_rows(
            row_count,
            2 * channel_count,
            #[inline(always)]
            |row_index, sums| {
                let (shift_gradients, scale_gradients) = sums.split_at_mut(channel_count);
                let channels = shift_gradients.iter_mut().zip(scale_gradients);
                for ((shift_gradient, scale_gradient), (normalized, gradient)) in
                    channels.zip(self.differentiate_row(input, output_gradient, row_index))
                {
                    *shift_gradient += gradient;
                    *scale_gradient += gradient * normalized;
                }
            },
        );

        // Batch normalization is invariant to shifting or scaling a whole channel, so those components are removed.
        let (shift_gradients, scale_gradients) = sums.split_at(channel_count);
        let input_gradient = build_rows(
            row_count,
            channel_count,
            #[inline(always)]
            |row_index, row| {
                let weight = row_weights[row_index];
                let channels = shift_gradients.iter().zip(scale_gradients).zip(&self.inverse_deviations);
                for ((output, ((shift_gradient, scale_gradient), inverse_deviation)), (normalized, gradient)) in
                    row.iter_mut().zip(channels).zip(self.differentiate_row(input, output_gradient, row_index))
                {
                    *output = (gradient - weight * (shift_gradient + scale_gradient * normalized)) * inverse_deviation;
                }
            },
        );
        let offset_gradient = shift_gradients.iter().map(|gradient| -gradient).collect();
        [input_gradient, offset_gradient]
    }
}
