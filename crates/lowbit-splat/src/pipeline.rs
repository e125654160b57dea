//! The whole pipeline, from a photo to Gaussians.

use std::any::type_name;
use std::ops::ControlFlow;

use lowbit_compute::VisionOps;
use lowbit_formats::{Progress, Result, Stage};

use crate::component::Component;
use crate::fingerprint::{RunInputs, compute_fingerprint};
use crate::model::Model;
use crate::networks::decoders::gaussians;
use crate::networks::decoders::octree::OctreeDecoder;
use crate::networks::denoiser::{self, ImageFeatures, Sample};
use crate::networks::host::TokenMatrix;
use crate::networks::{dino, matte, vae};
use crate::noise::{Distribution, NoiseSource};
use crate::options::{MAX_GAUSSIAN_COUNT, Options, check_range};
use crate::photo::Photo;
use crate::progress::ProgressTracker;
use crate::resume::{FeatureShape, RunCheckpoint, SavedRun};
use crate::sampler::{Sampler, SamplerState};
use crate::splats::{Camera, Gaussian, Splats};
use crate::variant::Variant;

const DEFAULT_GAUSSIAN_COUNT: usize = 1 << 18;
/// The cost of a step with classifier-free guidance, in conditional forward passes. The unconditional pass has a third
/// fewer tokens.
const GUIDED_STEP_COST: f32 = 1.5;

/// All the random inputs of a run.
struct RandomInputs {
    /// `[channels, height, width]`
    vae_noise: Vec<f32>,
    initial_sample: Sample,
    /// `[octree_depth, anchors]`
    octree_uniforms: Vec<f32>,
    /// The offset of each anchor within its leaf cell.
    anchor_jitter: Vec<[f32; 3]>,
}

impl Model {
    /// Reconstructs the object in `photo`. If `on_progress` breaks, the run ends with
    /// [`Error::Cancelled`](lowbit_formats::Error::Cancelled).
    pub fn generate<D: VisionOps>(
        &self,
        device: &D,
        photo: Photo,
        options: &Options,
        mut on_progress: impl FnMut(Progress) -> ControlFlow<()>,
    ) -> Result<Splats> {
        options.validate()?;
        let sampler = Sampler {
            denoiser_loader: self.create_loader(device, Component::Denoiser),
            lora_loader: (self.variant == Variant::IdolTurbo).then(|| self.create_loader(device, Component::Lora)),
            shape: self.read_denoiser_shape(device)?,
            step_count: options.step_count.unwrap_or(self.variant.default_step_count()),
            guidance_scale: self.variant.guidance_scale(),
        };
        let vae_shape =
            vae::LatentShape::from_weights(&self.create_loader(device, Component::Vae), self.image_extent())?;
        let feature_shape = self.read_feature_shape(device, vae_shape)?;
        let random_inputs = self.sample_random_inputs(device, options, vae_shape, sampler.shape)?;
        let photo = photo.resize_shorter_side(self.config.image_size);

        let step_cost = if sampler.has_guidance() { GUIDED_STEP_COST } else { 1.0 };
        let sampler_cost = sampler.step_count as f32 * step_cost;
        let anchor_count = random_inputs.anchor_jitter.len();
        let tracker = ProgressTracker::new(&mut on_progress, photo.is_opaque(), sampler_cost, anchor_count);

        let inputs = RunInputs {
            photo: &photo,
            step_count: sampler.step_count,
            margin: options.margin,
            is_precise: device.is_precise(),
            device_type: type_name::<D>(),
            vae_noise: &random_inputs.vae_noise,
            initial_sample: &random_inputs.initial_sample,
        };
        let checkpoint = match &options.resume_path {
            Some(path) => Some(RunCheckpoint::new(path, compute_fingerprint(self, &inputs)?)),
            None => None,
        };
        let load_checkpoint =
            || checkpoint.as_ref().map_or(Ok(None), |file| file.load_run(feature_shape, sampler.shape));
        let save_checkpoint = |features: &ImageFeatures, state: &SamplerState| {
            checkpoint.as_ref().map_or(Ok(()), |file| file.save_run(features, state))
        };

        let SavedRun { features, state } = match load_checkpoint()? {
            Some(saved_run) => saved_run,
            None => {
                let features = self.encode_photo(device, photo, options.margin, &random_inputs.vae_noise, &tracker)?;
                let state = SamplerState { completed_step_count: 0, sample: random_inputs.initial_sample.clone() };
                save_checkpoint(&features, &state)?;
                SavedRun { features, state }
            }
        };
        let on_step = |state: &SamplerState| save_checkpoint(&features, state);
        let Sample { latent, camera } =
            sampler.run_steps(&features, state, &on_step, &tracker.track_stage(Stage::Sampler))?;

        let latent = TokenMatrix { values: latent, channel_count: sampler.shape.latent_channel_count };
        Ok(Splats {
            gaussians: self.decode_latent(device, &latent, &random_inputs, &tracker)?,
            camera: camera.first_chunk().filter(|_| self.variant != Variant::TripoSplat).map(Camera::from_prediction),
        })
    }

    /// Returns the shape of the image features, after checking that the VAE yields one token per DINOv3 patch.
    fn read_feature_shape<D: VisionOps>(&self, device: &D, vae_shape: vae::LatentShape) -> Result<FeatureShape> {
        let dino_shape = dino::Shape::from_weights(&self.create_loader(device, Component::Dino))?;
        let expected_extent = dino_shape.compute_patch_grid(self.image_extent()).map(|length| vae::PATCH_SIZE * length);
        if vae_shape.extent.pixel_count() == 0 || vae_shape.extent != expected_extent {
            let vae_loader = self.create_loader(device, Component::Vae);
            return Err(vae_loader.make_error("do not yield one token per DINOv3 patch"));
        }

        Ok(FeatureShape {
            token_count: dino_shape.count_tokens(self.image_extent()),
            dino_channel_count: dino_shape.hidden_size,
            vae_channel_count: vae::PIXELS_PER_TOKEN * vae_shape.channel_count,
        })
    }

    /// The tensors share one generator, so their order determines the result of a seed.
    fn sample_random_inputs<D: VisionOps>(
        &self,
        device: &D,
        options: &Options,
        vae_shape: vae::LatentShape,
        denoiser_shape: denoiser::Shape,
    ) -> Result<RandomInputs> {
        let mut noise = NoiseSource::new(options.seed, options.noise_path.as_deref())?;
        let anchor_count = self.resolve_anchor_count(device, options.gaussian_count, &noise)?;
        let vae::LatentShape { channel_count, extent } = vae_shape;
        let denoiser::Shape { latent_token_count, latent_channel_count, camera_channel_count, .. } = denoiser_shape;

        let mut sample_normal = |name, shape: &[usize]| noise.sample_tensor(name, shape, Distribution::StandardNormal);
        let vae_noise = sample_normal("vae_noise", &[channel_count, extent.height, extent.width])?;
        let latent = sample_normal("latent_noise", &[latent_token_count, latent_channel_count])?;
        let camera = sample_normal("camera_noise", &[camera_channel_count])?;

        let mut sample_uniform = |name, shape: &[usize]| noise.sample_tensor(name, shape, Distribution::Uniform);
        let octree_uniforms = sample_uniform("uniforms", &[self.config.octree_depth, anchor_count])?;
        let anchor_jitter = sample_uniform("jitter", &[anchor_count, 3])?.as_chunks().0.to_vec();

        Ok(RandomInputs { vae_noise, initial_sample: Sample { latent, camera }, octree_uniforms, anchor_jitter })
    }

    fn resolve_anchor_count<D: VisionOps>(
        &self,
        device: &D,
        requested_gaussian_count: Option<usize>,
        noise: &NoiseSource,
    ) -> Result<usize> {
        let per_anchor = gaussians::get_gaussians_per_anchor(&self.create_loader(device, Component::GaussianDecoder))?;
        let gaussian_count = requested_gaussian_count
            .or(noise.get_anchor_count()?.map(|anchor_count| anchor_count * per_anchor))
            .unwrap_or(DEFAULT_GAUSSIAN_COUNT);
        check_range("Gaussian count", Some(gaussian_count), per_anchor..=MAX_GAUSSIAN_COUNT)?;

        Ok(match self.variant {
            Variant::TripoSplat => (gaussian_count as f64 / per_anchor as f64).round_ties_even() as usize,
            Variant::IdolTurbo | Variant::Idol => gaussian_count / per_anchor,
        })
    }

    /// Removes the background of an opaque `photo`, crops it to the subject, and runs both encoders.
    fn encode_photo<D: VisionOps>(
        &self,
        device: &D,
        mut photo: Photo,
        margin: f64,
        vae_noise: &[f32],
        tracker: &ProgressTracker,
    ) -> Result<ImageFeatures> {
        let image_size = self.config.image_size;
        if photo.is_opaque() {
            let loader = self.create_loader(device, Component::Matte);
            let alpha =
                matte::predict_alpha(&loader, &photo.to_float_image(), image_size, &tracker.track_stage(Stage::Matte))?;
            photo.set_alpha(&alpha);
        }
        let image = photo.crop_to_subject(margin, image_size)?.to_float_image();

        let dino_loader = self.create_loader(device, Component::Dino);
        let dino = dino::encode_image(&dino_loader, &image, &tracker.track_stage(Stage::Dino))?;

        let vae_loader = self.create_loader(device, Component::Vae);
        let sampling = self.variant.posterior_sampling();
        let mut vae = vae::encode_image(&vae_loader, &image, vae_noise, sampling, &tracker.track_stage(Stage::Vae))?;
        // Zero rows align the VAE's tokens with DINOv3's, which start with the class and register tokens.
        let prefix_token_count = dino.token_count() - vae.token_count();
        vae.values.splice(..0, vec![0.0; prefix_token_count * vae.channel_count]);

        Ok(ImageFeatures { dino, vae })
    }

    fn decode_latent<D: VisionOps>(
        &self,
        device: &D,
        latent: &TokenMatrix,
        random_inputs: &RandomInputs,
        tracker: &ProgressTracker,
    ) -> Result<Vec<Gaussian>> {
        let anchors = OctreeDecoder::load(&self.create_loader(device, Component::OctreeDecoder), latent)?
            .sample_anchors(
                &random_inputs.octree_uniforms,
                &random_inputs.anchor_jitter,
                &tracker.track_stage(Stage::Octree),
            )?;

        let loader = self.create_loader(device, Component::GaussianDecoder);
        let report_progress = tracker.track_stage(Stage::Gaussians);
        let raw_values = gaussians::predict_raw_values(&loader, latent, &anchors, &report_progress)?;
        let representation = &self.config.gaussian_decoder.args.representation;
        let gaussians = gaussians::build_gaussians(&loader, representation, &raw_values, &anchors)?;
        report_progress(1.0)?;
        Ok(gaussians)
    }
}
