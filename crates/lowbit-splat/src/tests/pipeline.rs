//! End-to-end tests of the pipeline, including cancellation and resuming.

use std::any::type_name;
use std::ops::ControlFlow;

use image::RgbImage;
use lowbit_compute::Cpu;
use lowbit_formats::{Error, Format, Progress, Result, Stage};

use super::support::{assert_ply_matches_reference, create_cpu, get_fixture_path, open_input_photo, open_model};
use crate::config::Config;
use crate::fingerprint::{RunInputs, serialize_settings};
use crate::networks::denoiser::Sample;
use crate::{Model, Options, Splats, Variant};

fn generate_splats(model: &Model, precise: bool, options: &Options) -> Splats {
    model.generate(&create_cpu(precise), open_input_photo(), options, |_| ControlFlow::Continue(())).unwrap()
}

#[test]
fn precise_pipeline_matches_reference() {
    for (name, variant, step_count, margin) in
        [("pipeline_guided", Variant::TripoSplat, Some(4), 1.2), ("pipeline_turbo", Variant::IdolTurbo, None, 1.7)]
    {
        let model = Model::open_directory(&get_fixture_path("model"), Some(variant)).unwrap();
        let noise_path = Some(get_fixture_path(&format!("cases/{name}.safetensors")));
        let options = Options { step_count, margin, noise_path, ..Options::default() };
        assert_ply_matches_reference(&generate_splats(&model, true, &options), name);
    }
}

/// Returns the peak signal-to-noise ratio of `actual` against `reference`, in decibels.
fn compute_psnr(actual: &RgbImage, reference: &RgbImage) -> f64 {
    let channels = actual.iter().zip(reference.iter());
    let squared_error: f64 = channels.map(|(actual, reference)| f64::from(actual.abs_diff(*reference)).powi(2)).sum();
    10.0 * (255.0 * 255.0 * actual.len() as f64 / squared_error).log10()
}

/// A random model yields scattered Gaussians, and any change to the octree's logits resamples their positions. The
/// previews are therefore compared after downsampling, which removes that high-frequency noise.
#[test]
fn quantization_changes_preview_less_than_seed_does() {
    let render_thumbnail = |precise, seed| {
        let options = Options { gaussian_count: Some(65_536), seed, ..Options::default() };
        image::imageops::thumbnail(&generate_splats(&open_model(), precise, &options).render_preview(), 32, 32)
    };
    let reference = render_thumbnail(true, 1);
    let quantized_psnr = compute_psnr(&render_thumbnail(false, 1), &reference);
    let other_seed_psnr = compute_psnr(&render_thumbnail(true, 2), &reference);

    println!("PSNR: {quantized_psnr} dB quantized, {other_seed_psnr} dB with another seed");
    assert!(quantized_psnr > 25.0, "{quantized_psnr} dB");
    assert!(quantized_psnr > other_seed_psnr, "{quantized_psnr} dB and {other_seed_psnr} dB");
}

struct ObservedRun {
    result: Result<Splats>,
    first_progress: Progress,
}

/// Runs the pipeline, cancelling it once its progress exceeds `cancel_fraction`. Asserts that progress is monotonic.
fn observe_run(model: &Model, options: &Options, cancel_fraction: Option<f32>) -> ObservedRun {
    let mut reports = Vec::new();
    let result = model.generate(&create_cpu(false), open_input_photo(), options, |progress| {
        let is_cancelled = cancel_fraction.is_some_and(|fraction| progress.done > fraction);
        reports.push(progress);
        if is_cancelled { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    assert!(reports.is_sorted_by_key(|progress| (progress.stage, progress.done)));
    ObservedRun { result, first_progress: reports.remove(0) }
}

#[test]
fn cancelled_run_resumes_only_with_same_inputs() {
    let directory = tempfile::tempdir().unwrap();
    let model = open_model();
    let options_without_resume = Options { gaussian_count: Some(640), ..Options::default() };
    let options = Options { resume_path: Some(directory.path().join("checkpoint")), ..options_without_resume.clone() };

    let error = observe_run(&model, &options, Some(0.6)).result.unwrap_err();
    assert!(matches!(error, Error::Cancelled(_)));
    assert_eq!(error.to_string(), "cancelled while sampling the latent");

    let resumed = observe_run(&model, &options, None);
    assert_eq!(resumed.first_progress.stage, Stage::Sampler);
    assert!(resumed.first_progress.done > 0.4);
    assert!(resumed.result.unwrap() == observe_run(&model, &options_without_resume, None).result.unwrap());

    let other_seed = observe_run(&model, &Options { seed: 1, ..options }, None);
    assert_eq!(other_seed.first_progress.stage, Stage::Dino);
}

/// Existing resume checkpoints hold a hash of this text.
#[test]
fn fingerprint_settings_keep_their_stored_serialization() {
    let mut model = open_model().with_quant(Format::Nvfp4).unwrap();
    model.config = Config { variant: Some(Variant::Idol), ..Config::default() };
    let inputs = RunInputs {
        photo: &open_input_photo(),
        step_count: 5,
        margin: 2.0,
        is_precise: false,
        device_type: type_name::<Cpu>(),
        vae_noise: &[],
        initial_sample: &Sample { latent: Vec::new(), camera: Vec::new() },
    };

    let expected = "(IdolTurbo, Config { variant: Some(Idol), image_size: 1024, levels: 8, denoiser: Network { args: \
        DenoiserArguments { latent_tokens: 8192 } }, decoder_gs: Network { args: DecoderArguments { representation: \
        Representation { rates: Rates { position: 1.0, colour: 1.0, opacity: 1.0, scale: 1.0, rotation: 0.1 }, \
        spread: 1.5, least_scale: 0.0009, typical_scale: 0.004, typical_opacity: 0.1 } } } }, Some(Nvfp4), \
        (5, 2.0, false, \"lowbit_compute::cpu::Cpu\"))";
    assert_eq!(serialize_settings(&model, &inputs), expected);
}
