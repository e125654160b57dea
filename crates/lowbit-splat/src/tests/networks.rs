//! Tests each network against the reference implementation, on every available instruction set.

use std::f32::consts::TAU;

use lowbit_compute::{Cpu, CpuOptions, Device, Isa};
use lowbit_formats::Result;
use lowbit_formats::checkpoint::SafetensorsFile;

use super::support::{ReferenceCase, TOLERANCE, assert_all_close, get_fixture_path, open_model};
use crate::component::Component;
use crate::networks::decoders::gaussians;
use crate::networks::decoders::octree::OctreeDecoder;
use crate::networks::denoiser::{Block, Denoiser, ImageFeatures, JOINT_STACK, Lora, Sample};
use crate::networks::embeddings::{PointEmbedding, embed_scalar, generate_sobol_points};
use crate::networks::layers::{download_rows, upload_rows};
use crate::networks::transformer::{BlockModulation, MODULATION_VECTOR_COUNT, Scratch, SequenceLayout};
use crate::networks::{dino, matte, vae};
use crate::sampler::{Sampler, SamplerState};
use crate::{Model, Variant};

/// The minimum cosine similarity between the outputs of the quantized path and the precise path.
const MIN_COSINE_SIMILARITY: f64 = 0.999;

fn ignore_progress(_fraction: f32) -> Result<()> {
    Ok(())
}

fn compute_dot_product(left: &[f32], right: &[f32]) -> f64 {
    left.iter().zip(right).map(|(&left, &right)| f64::from(left) * f64::from(right)).sum()
}

/// Asserts that `run_network` returns `expected` on a precise device, and a nearly parallel vector on a quantizing one.
#[track_caller]
fn assert_matches_reference(expected: &[f32], run_network: impl Fn(&Model, &Cpu) -> Result<Vec<f32>>) {
    for isa in Isa::list_available() {
        let run_on_cpu = |precise| {
            let cpu = Cpu::new(CpuOptions { threads: Some(2), isa: Some(isa), precise }).unwrap();
            run_network(&open_model(), &cpu).unwrap()
        };
        let precise = run_on_cpu(true);
        assert_all_close(&precise, expected, TOLERANCE);

        let quantized = run_on_cpu(false);
        let squared_norms = compute_dot_product(&precise, &precise) * compute_dot_product(&quantized, &quantized);
        let similarity = compute_dot_product(&precise, &quantized) / squared_norms.sqrt();
        println!("{isa}: cosine similarity {similarity}");
        assert!(similarity > MIN_COSINE_SIMILARITY, "{isa}: cosine similarity {similarity}");
        assert!(quantized != precise, "{isa}: the quantized path gave the precise output");
    }
}

fn read_image_features(case: &ReferenceCase) -> ImageFeatures {
    ImageFeatures { dino: case.read_tokens("in.feature1"), vae: case.read_tokens("in.feature2") }
}

fn read_sample(case: &ReferenceCase, prefix: &str) -> Sample {
    Sample {
        latent: case.read_floats(&format!("{prefix}.latent")),
        camera: case.read_floats(&format!("{prefix}.camera")),
    }
}

fn flatten_sample(sample: Sample) -> Vec<f32> {
    [sample.latent, sample.camera].concat()
}

#[test]
fn sinusoidal_embeddings_match_reference_at_full_size() {
    const HIDDEN_SIZE: usize = 1024;
    const EMBEDDING_TOLERANCE: f32 = 5e-4;

    let case = ReferenceCase { file: SafetensorsFile::open(&get_fixture_path("full-constants.safetensors")).unwrap() };
    let positions = generate_sobol_points(8192);
    assert_eq!(positions, case.read_points("latent_positions"));

    let rows = case.file.get_tensor("latent_emb_rows").unwrap().read_values::<i32>(&[safetensors::Dtype::I32]).unwrap();
    let selected_positions = Vec::from_iter(rows.iter().map(|&row| positions[row as usize]));
    let latent_embeddings = PointEmbedding::for_latents(HIDDEN_SIZE).embed_points(&selected_positions);
    assert_all_close(&latent_embeddings, &case.read_floats("latent_emb"), EMBEDDING_TOLERANCE);

    let anchor_embeddings = PointEmbedding::for_anchors(HIDDEN_SIZE).embed_points(&case.read_points("points"));
    assert_all_close(&anchor_embeddings, &case.read_floats("point_emb"), EMBEDDING_TOLERANCE);

    let timesteps = case.read_floats("timesteps").into_iter().flat_map(|timestep| embed_scalar(timestep, 10_000.0));
    assert_all_close(&Vec::from_iter(timesteps), &case.read_floats("timestep_features"), EMBEDDING_TOLERANCE);

    let levels = (1..=8).flat_map(|level| embed_scalar(TAU * (1 << level) as f32, 1024.0));
    assert_all_close(&Vec::from_iter(levels), &case.read_floats("level_features"), EMBEDDING_TOLERANCE);
}

#[test]
fn birefnet_matches_reference() {
    let case = ReferenceCase::open("birefnet");
    let image = case.read_image("in.normalised");
    assert_matches_reference(&case.read_floats("out.alpha"), |model, cpu| {
        matte::segment_image(&model.create_loader(cpu, Component::Matte), &image, &ignore_progress)
    });
}

#[test]
fn dino_matches_reference() {
    let case = ReferenceCase::open("dinov3");
    let image = case.read_image("in.pixels");
    assert_matches_reference(&case.read_floats("out.feature1"), |model, cpu| {
        Ok(dino::encode_image(&model.create_loader(cpu, Component::Dino), &image, &ignore_progress)?.values)
    });
}

#[test]
fn vae_matches_reference_with_both_batch_norm_epsilons() {
    let case = ReferenceCase::open("vae");
    let image = case.read_image("in.pixels");
    let noise = case.read_floats("in.noise");
    for (variant, name) in [(Variant::Idol, "out.tokens_eps_1e-4"), (Variant::TripoSplat, "out.tokens_eps_1e-5")] {
        assert_matches_reference(&case.read_floats(name), |model, cpu| {
            let loader = model.create_loader(cpu, Component::Vae);
            Ok(vae::encode_image(&loader, &image, &noise, variant.posterior_sampling(), &ignore_progress)?.values)
        });
    }
}

#[test]
fn denoiser_matches_reference_conditionally_unconditionally_and_with_each_adapter() {
    let case = ReferenceCase::open("denoiser");
    let features = read_image_features(&case);
    let sample = read_sample(&case, "in");
    for (name, time) in [("base", 0.731), ("uncond", 0.731), ("slow", 0.731), ("fast", 0.2125)] {
        assert_matches_reference(&flatten_sample(read_sample(&case, &format!("out.{name}"))), |model, cpu| {
            let lora = matches!(name, "slow" | "fast")
                .then(|| Lora { loader: model.create_loader(cpu, Component::Lora), adapter_name: name });
            let loader = model.create_loader(cpu, Component::Denoiser);
            let denoiser = Denoiser::load(&loader, lora, model.read_denoiser_shape(cpu)?)?;

            let context = match name {
                "uncond" => denoiser.compute_unconditional_context(&features)?,
                _ => denoiser.compute_context(&features)?,
            };
            Ok(flatten_sample(denoiser.predict_velocities(&sample, time, &[context], &ignore_progress)?.remove(0)))
        });
    }
}

/// With inputs of small magnitude, a wrong norm epsilon changes the output measurably.
#[test]
fn denoiser_block_matches_reference_on_small_inputs() {
    const HIDDEN_SIZE: usize = 128;
    const TOKEN_COUNT: usize = 7;

    let case = ReferenceCase::open("denoiser");
    assert_matches_reference(&case.read_floats("out.quiet_block0"), |model, cpu| {
        let loader = model.create_loader(cpu, Component::Denoiser);
        let offsets = loader.read_floats("blocks.0.shift_table", &[MODULATION_VECTOR_COUNT * HIDDEN_SIZE])?;
        let vectors = case.read_floats("mid.t_mod").into_iter().zip(offsets).map(|(shared, offset)| shared + offset);
        let modulation = BlockModulation::from_adaln(cpu, &Vec::from_iter(vectors));

        let mut hidden_states = upload_rows(cpu, &case.read_floats("in.quiet"), HIDDEN_SIZE);
        let block = Block::load(&loader, JOINT_STACK, 0, None, HIDDEN_SIZE)?;
        block.forward(&modulation, SequenceLayout::new(TOKEN_COUNT), &mut hidden_states, &mut Scratch::default());
        download_rows(cpu, &hidden_states, TOKEN_COUNT)
    });
}

#[test]
fn sampler_matches_reference_for_each_variant() {
    let case = ReferenceCase::open("sampler");
    let features = read_image_features(&case);
    let state = SamplerState { completed_step_count: 0, sample: read_sample(&case, "in") };
    for (name, variant, step_count) in
        [("guided", Variant::TripoSplat, 4), ("idol_guided", Variant::Idol, 4), ("turbo", Variant::IdolTurbo, 5)]
    {
        assert_matches_reference(&flatten_sample(read_sample(&case, &format!("out.{name}"))), |model, cpu| {
            let sampler = Sampler {
                denoiser_loader: model.create_loader(cpu, Component::Denoiser),
                lora_loader: (variant == Variant::IdolTurbo).then(|| model.create_loader(cpu, Component::Lora)),
                shape: model.read_denoiser_shape(cpu)?,
                step_count,
                guidance_scale: variant.guidance_scale(),
            };
            sampler.run_steps(&features, state.clone(), &|_| Ok(()), &ignore_progress).map(flatten_sample)
        });
    }
}

#[test]
fn octree_logits_and_anchors_match_reference() {
    struct Query {
        centers: Vec<[f32; 3]>,
        child_resolution: u32,
    }

    let case = ReferenceCase::open("octree");
    let mut queries = Vec::new();
    let mut expected_logits = Vec::new();
    for level in 1..=8 {
        let centers = case.read_points(&format!("mid.level{level}.centres"));
        queries.push(Query { centers, child_resolution: 1 << level });
        expected_logits.extend(case.read_floats(&format!("mid.level{level}.logits")));
    }
    queries.push(Query { centers: case.read_points("in.probe_points"), child_resolution: 32 });
    expected_logits.extend(case.read_floats("out.probe_logits"));

    assert_matches_reference(&expected_logits, |model, cpu| {
        let loader = model.create_loader(cpu, Component::OctreeDecoder);
        let decoder = OctreeDecoder::load(&loader, &case.read_tokens("in.latent"))?;
        if cpu.is_precise() {
            let uniforms = case.read_floats("in.uniforms");
            let anchors = decoder.sample_anchors(&uniforms, &case.read_points("in.jitter"), &ignore_progress)?;
            assert_eq!(anchors, case.read_points("out.anchors"));
        }

        let mut logits = Vec::new();
        for query in &queries {
            logits.extend(decoder.compute_child_logits(&query.centers, query.child_resolution)?);
        }
        Ok(logits)
    });
}

#[test]
fn gaussian_decoder_matches_reference() {
    let case = ReferenceCase::open("gaussians");
    let latent = case.read_tokens("in.latent");
    let anchors = case.read_points("in.anchors");
    assert_matches_reference(&case.read_floats("mid.features"), |model, cpu| {
        let loader = model.create_loader(cpu, Component::GaussianDecoder);
        Ok(gaussians::predict_raw_values(&loader, &latent, &anchors, &ignore_progress)?.values)
    });
}
