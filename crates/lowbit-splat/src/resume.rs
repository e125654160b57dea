//! The checkpoint from which an interrupted run resumes. It holds the image features and the sampler's state.

use std::path::Path;

use lowbit_formats::Result;
use lowbit_storage::FileKind;
use lowbit_storage::resume::{Fingerprint, LoadOutcome, ResumeCheckpoint};

use crate::networks::denoiser::{ImageFeatures, Sample, Shape};
use crate::networks::host::TokenMatrix;
use crate::sampler::SamplerState;

const STEP_COUNT_KEY: &str = "steps_done";
const DINO_FEATURES_TENSOR: &str = "feature1";
const VAE_FEATURES_TENSOR: &str = "feature2";
const LATENT_TENSOR: &str = "latent";
const CAMERA_TENSOR: &str = "camera";

/// The checkpoints at [`Options::resume_path`](crate::Options::resume_path), whose header has the fingerprint's key.
pub const RESUME_FILE_KIND: FileKind = FileKind {
    description: "a resume checkpoint",
    matches_prefix: |prefix| {
        String::from_utf8_lossy(prefix).contains(&format!("\"{}\":", RunFingerprint::METADATA_KEY))
    },
};

/// The dimensions of [`ImageFeatures`].
#[derive(Clone, Copy)]
pub struct FeatureShape {
    pub token_count: usize,
    pub dino_channel_count: usize,
    pub vae_channel_count: usize,
}

/// The contents of a checkpoint.
pub struct SavedRun {
    pub features: ImageFeatures,
    pub state: SamplerState,
}

/// A hash of every input that determines the latent.
struct RunFingerprint(String);

impl Fingerprint for RunFingerprint {
    const METADATA_KEY: &str = "lowbit_splat_job";

    fn to_metadata(&self) -> serde_json::Result<String> {
        Ok(self.0.clone())
    }
}

/// The checkpoint of one run.
pub struct RunCheckpoint<'a> {
    path: &'a Path,
    fingerprint: RunFingerprint,
}

impl<'a> RunCheckpoint<'a> {
    pub fn new(path: &'a Path, fingerprint: String) -> Self {
        Self { path, fingerprint: RunFingerprint(fingerprint) }
    }

    pub fn save_run(&self, features: &ImageFeatures, state: &SamplerState) -> Result<()> {
        let ImageFeatures { dino, vae } = features;
        let Sample { latent, camera } = &state.sample;
        let tensors = [
            (DINO_FEATURES_TENSOR, vec![dino.token_count(), dino.channel_count], &dino.values[..]),
            (VAE_FEATURES_TENSOR, vec![vae.token_count(), vae.channel_count], &vae.values[..]),
            (LATENT_TENSOR, vec![latent.len()], &latent[..]),
            (CAMERA_TENSOR, vec![camera.len()], &camera[..]),
        ];
        let metadata = [(STEP_COUNT_KEY.into(), state.completed_step_count.to_string())];
        ResumeCheckpoint::new(self.path).save_tensors(&self.fingerprint, metadata.into(), tensors)
    }

    /// Returns the saved run, or `None` if there is no file or its fingerprint differs, in which case the next save
    /// replaces it. A file that is not a valid checkpoint is an error, so that it is never overwritten.
    pub fn load_run(&self, feature_shape: FeatureShape, denoiser_shape: Shape) -> Result<Option<SavedRun>> {
        let checkpoint = ResumeCheckpoint::new(self.path);
        let LoadOutcome::Match(saved) = checkpoint.load_tensors(&self.fingerprint)? else { return Ok(None) };
        let completed_step_count = saved.parse_metadata(STEP_COUNT_KEY)?;

        let read_features = |name, channel_count| {
            saved
                .read_tensor(name, &[feature_shape.token_count, channel_count])
                .map(|values| TokenMatrix { values, channel_count })
        };
        let features = ImageFeatures {
            dino: read_features(DINO_FEATURES_TENSOR, feature_shape.dino_channel_count)?,
            vae: read_features(VAE_FEATURES_TENSOR, feature_shape.vae_channel_count)?,
        };
        let Shape { latent_token_count, latent_channel_count, camera_channel_count, .. } = denoiser_shape;
        let sample = Sample {
            latent: saved.read_tensor(LATENT_TENSOR, &[latent_token_count * latent_channel_count])?,
            camera: saved.read_tensor(CAMERA_TENSOR, &[camera_channel_count])?,
        };
        Ok(Some(SavedRun { features, state: SamplerState { completed_step_count, sample } }))
    }
}
