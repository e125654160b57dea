//! The settings in a model directory's `config.json` that tensor shapes do not determine. The defaults are those of
//! all three published models.

use std::path::Path;

use lowbit_formats::files::read_optional_json;
use lowbit_formats::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::networks::matte::BACKBONE_STRIDE;
use crate::variant::Variant;

const MAX_IMAGE_SIZE: usize = 2048;
const MAX_OCTREE_DEPTH: usize = 16;

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default)]
pub struct Config {
    /// The variant that a quantized copy was made from. This key is lowbit's extension.
    pub variant: Option<Variant>,
    /// The side, in pixels, of the square image that the encoders take.
    pub image_size: usize,
    #[serde(rename = "max_voxel_level")]
    pub octree_depth: usize,
    pub denoiser: NetworkConfig<DenoiserConfig>,
    #[serde(rename = "decoder_gs")]
    pub gaussian_decoder: NetworkConfig<GaussianDecoderConfig>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct NetworkConfig<T> {
    #[serde(default)]
    pub args: T,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default)]
pub struct DenoiserConfig {
    #[serde(rename = "q_token_length")]
    pub latent_token_count: usize,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct GaussianDecoderConfig {
    #[serde(rename = "representation_config")]
    pub representation: RepresentationConfig,
}

/// The parameters of the activations that convert the decoder's raw values to Gaussians.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default)]
pub struct RepresentationConfig {
    #[serde(rename = "lr")]
    pub multipliers: AttributeMultipliers,
    /// Scales the offset of a Gaussian from its anchor.
    #[serde(rename = "perturbe_size")]
    pub perturbation_size: f32,
    /// The lower bound on a Gaussian's scale. It is added in quadrature.
    #[serde(rename = "3d_filter_kernel_size")]
    pub min_scale: f32,
    /// The scale that a raw value of zero gives.
    #[serde(rename = "scaling_bias")]
    pub initial_scale: f32,
    /// The opacity that a raw value of zero gives.
    #[serde(rename = "opacity_bias")]
    pub initial_opacity: f32,
}

/// The multiplier of each attribute's raw values, which is applied before its activation.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct AttributeMultipliers {
    #[serde(rename = "_xyz")]
    pub position: f32,
    #[serde(rename = "_features_dc")]
    pub color: f32,
    #[serde(rename = "_opacity")]
    pub opacity: f32,
    #[serde(rename = "_scaling")]
    pub scale: f32,
    #[serde(rename = "_rotation")]
    pub rotation: f32,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            variant: None,
            image_size: 1024,
            octree_depth: 8,
            denoiser: NetworkConfig::default(),
            gaussian_decoder: NetworkConfig::default(),
        }
    }
}

impl Default for DenoiserConfig {
    fn default() -> Self {
        Self { latent_token_count: 8192 }
    }
}

impl Default for RepresentationConfig {
    fn default() -> Self {
        Self {
            multipliers: AttributeMultipliers { position: 1.0, color: 1.0, opacity: 1.0, scale: 1.0, rotation: 0.1 },
            perturbation_size: 1.5,
            min_scale: 0.0009,
            initial_scale: 0.004,
            initial_opacity: 0.1,
        }
    }
}

impl Config {
    /// Reads and validates `path`. Returns the defaults if the file does not exist.
    pub fn from_file(path: &Path) -> Result<Self> {
        let config: Self = read_optional_json(path)?.unwrap_or_default();
        let Self { image_size, octree_depth, .. } = config;
        let RepresentationConfig { initial_scale, initial_opacity, .. } = config.gaussian_decoder.args.representation;

        let message = if !image_size.is_multiple_of(BACKBONE_STRIDE) || !(1..=MAX_IMAGE_SIZE).contains(&image_size) {
            format!("image_size must be a multiple of {BACKBONE_STRIDE} up to {MAX_IMAGE_SIZE}, not {image_size}")
        } else if !(1..=MAX_OCTREE_DEPTH).contains(&octree_depth) {
            format!("max_voxel_level must be from 1 to {MAX_OCTREE_DEPTH}, not {octree_depth}")
        } else if [initial_scale, initial_opacity].iter().any(|&bias| bias <= 0.0 || bias >= 1.0) {
            format!("scaling_bias and opacity_bias must be between 0 and 1, not {initial_scale} and {initial_opacity}")
        } else {
            return Ok(config);
        };
        Err(Error::file(path, message))
    }
}
