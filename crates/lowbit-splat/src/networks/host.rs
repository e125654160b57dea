//! Images and token matrices in host memory.

use lowbit_compute::Extent;

pub const RGB_CHANNEL_COUNT: usize = 3;

const IMAGENET_MEAN: [f32; RGB_CHANNEL_COUNT] = [0.485, 0.456, 0.406];
const IMAGENET_STD: [f32; RGB_CHANNEL_COUNT] = [0.229, 0.224, 0.225];

/// An RGB image of floats.
pub struct FloatImage {
    /// `[height, width, 3]`
    pub values: Vec<f32>,
    pub extent: Extent,
}

impl FloatImage {
    /// Normalizes colors in the range 0 to 1 with ImageNet's mean and standard deviation.
    pub fn to_imagenet_normalized(&self) -> Self {
        let statistics = IMAGENET_MEAN.iter().zip(&IMAGENET_STD).cycle();
        let values = self.values.iter().zip(statistics).map(|(value, (mean, std))| (value - mean) / std);
        Self { values: values.collect(), extent: self.extent }
    }
}

/// A row-major matrix with one row per token.
#[derive(Clone, Debug, Default)]
pub struct TokenMatrix {
    /// `[tokens, channel_count]`
    pub values: Vec<f32>,
    pub channel_count: usize,
}

impl TokenMatrix {
    pub fn token_count(&self) -> usize {
        self.values.len() / self.channel_count
    }
}

pub fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}
