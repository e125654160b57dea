//! Sinusoidal embeddings of scalars and 3D points, and the Sobol points that position the latent tokens.

use rayon::prelude::*;

/// The length of the result of [`embed_scalar`].
pub const SCALAR_EMBEDDING_SIZE: usize = 256;
/// The maximum `count` of [`generate_sobol_points`].
pub const MAX_SOBOL_POINT_COUNT: usize = 1 << 13;

/// Each frequency of a point embedding yields a sine and a cosine for each of three axes.
const CHANNELS_PER_FREQUENCY: usize = 6;

/// Returns the cosines and then the sines of `value`, at frequencies that decay from 1 toward `1 / max_period`.
pub fn embed_scalar(value: f32, max_period: f32) -> Vec<f32> {
    const FREQUENCY_COUNT: usize = SCALAR_EMBEDDING_SIZE / 2;

    let angles =
        (0..FREQUENCY_COUNT).map(|index| value * (-max_period.ln() * index as f32 / FREQUENCY_COUNT as f32).exp());
    angles.clone().map(f32::cos).chain(angles.map(f32::sin)).collect()
}

/// Fourier features of 3D points: for each axis, the sines and then the cosines.
///
/// Angles reach 383,000 radians, where one rounding error changes the result. The operations must therefore keep the
/// reference implementation's order and precision.
pub struct PointEmbedding {
    frequencies: Vec<f32>,
    /// Converts `coordinate * frequency` to radians.
    angle_scale: f32,
    embedding_size: usize,
}

impl PointEmbedding {
    /// The denoiser's embedding. Its first 16 frequencies are octaves, and the rest divide the same range evenly on a
    /// logarithmic scale.
    pub fn for_latents(embedding_size: usize) -> Self {
        const OCTAVE_COUNT: usize = 16;

        let remaining_count = (embedding_size / CHANNELS_PER_FREQUENCY).saturating_sub(OCTAVE_COUNT) as f32;
        Self::new(embedding_size, std::f32::consts::TAU, |index| match index.checked_sub(OCTAVE_COUNT) {
            None => index as f32,
            Some(offset) => offset as f32 / remaining_count * OCTAVE_COUNT as f32,
        })
    }

    /// The decoders' embedding. Its frequencies divide 10 octaves evenly on a logarithmic scale. As in
    /// `torch.linspace`, each exponent is computed from the nearer end of the range.
    pub fn for_anchors(embedding_size: usize) -> Self {
        const MAX_EXPONENT: f64 = 10.0;

        let frequency_count = embedding_size / CHANNELS_PER_FREQUENCY;
        let step = f64::from((MAX_EXPONENT / (frequency_count as f64 - 1.0)) as f32);
        Self::new(embedding_size, std::f32::consts::PI, |index| {
            if index < frequency_count / 2 {
                (step * index as f64) as f32
            } else {
                (MAX_EXPONENT - step * (frequency_count - 1 - index) as f64) as f32
            }
        })
    }

    fn new(embedding_size: usize, angle_scale: f32, get_exponent: impl Fn(usize) -> f32) -> Self {
        let exponents = (0..embedding_size / CHANNELS_PER_FREQUENCY).map(get_exponent);
        let frequencies = exponents.map(|exponent| f64::from(exponent).exp2() as f32).collect();
        Self { frequencies, angle_scale, embedding_size }
    }

    /// Returns `[points, embedding_size]`. Channels after the last whole frequency are zero.
    pub fn embed_points(&self, points: &[[f32; 3]]) -> Vec<f32> {
        let frequency_count = self.frequencies.len();
        let mut embeddings = vec![0.0; points.len() * self.embedding_size];
        embeddings.par_chunks_mut(self.embedding_size).zip(points).for_each(|(row, point)| {
            for (axis_channels, coordinate) in row.chunks_exact_mut(2 * frequency_count).zip(point) {
                let (sines, cosines) = axis_channels.split_at_mut(frequency_count);
                for (index, frequency) in self.frequencies.iter().enumerate() {
                    let (sine, cosine) = f64::from(coordinate * frequency * self.angle_scale).sin_cos();
                    sines[index] = sine as f32;
                    cosines[index] = cosine as f32;
                }
            }
        });
        embeddings
    }
}

/// Returns the first `count` points of PyTorch's scrambled Sobol sequence with seed 123, which TripoSplat was trained
/// with.
pub fn generate_sobol_points(count: usize) -> Vec<[f32; 3]> {
    const FRACTION_BITS: u32 = 30;
    const DIGITAL_SHIFT: [u32; 3] = [96906626, 623962702, 437811466];
    const DIRECTION_NUMBERS: [[u32; 3]; MAX_SOBOL_POINT_COUNT.ilog2() as usize] = [
        [881784071, 720611329, 853573731],
        [432322164, 1052949533, 711412213],
        [158602359, 556160749, 293788962],
        [132908316, 827032918, 880084048],
        [46523641, 672277382, 540041995],
        [19268227, 1036040556, 477776231],
        [13621687, 595239289, 810737800],
        [5109695, 848616780, 722525734],
        [3566457, 718482005, 318405134],
        [1153818, 1056198859, 909074104],
        [662889, 554696051, 566718585],
        [305300, 829614104, 525026526],
        [221947, 674287209, 854880649],
    ];

    let compute_coordinate = |gray_code: usize, axis: usize| {
        let directions = DIRECTION_NUMBERS.iter().enumerate().filter(|(bit, _)| gray_code >> bit & 1 == 1);
        let fixed_point = directions.fold(DIGITAL_SHIFT[axis], |bits, (_, direction)| bits ^ direction[axis]);
        fixed_point as f32 / (1 << FRACTION_BITS) as f32
    };
    (0..count).map(|index| std::array::from_fn(|axis| compute_coordinate(index ^ index >> 1, axis))).collect()
}
