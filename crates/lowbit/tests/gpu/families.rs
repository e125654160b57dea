//! Text encoders, the fan-out model and splat models, compared with their reference outputs.

use std::ops::ControlFlow;

use lowbit::fanout::{self, Encoder, Vectors, read_documents};
use lowbit::splat::{self, FileFormat, Photo, Variant};
use lowbit::{CpuOptions, Crew, Gpu, GpuOptions};

use crate::fixtures::get_fixture_path;
use crate::support::{FAST, PRECISE, TOLERANCE, compute_max_difference, parse_ply_floats, read_vectors};
use crate::{get_precise_options, list_gpu_options};

/// The maximum difference between two f32 computations of an embedding.
const EMBEDDING_TOLERANCE: f32 = 1e-5;
const MIN_COSINE_SIMILARITY: f32 = 0.999;

fn read_fixture_vectors(name: &str) -> Vectors {
    read_vectors(&get_fixture_path(&format!("fanout/{name}.npy")))
}

fn create_crew(options: GpuOptions) -> Crew<Gpu> {
    Crew::sharing(Gpu::new(options).unwrap(), &CpuOptions { threads: Some(3), ..FAST }).unwrap()
}

#[test]
fn embeddings_match_sentence_transformers() {
    let texts = read_documents(get_fixture_path("fanout/texts.jsonl").as_ref(), None).unwrap().texts;
    for options in list_gpu_options(true).chain(list_gpu_options(false)) {
        for name in ["bert", "mpnet"] {
            let path = get_fixture_path(&format!("fanout/{name}"));
            let encoder = Encoder::load_on(&path, create_crew(options), None).unwrap();
            let actual = encoder.embed(&texts).unwrap().vectors;
            let expected = read_fixture_vectors(name);
            if options.precise {
                assert!(compute_max_difference(actual.values(), expected.values()) < EMBEDDING_TOLERANCE, "{name}");
            }

            let actual = actual.into_normalized();
            let expected = expected.into_normalized();
            for (actual_row, expected_row) in actual.rows().zip(expected.rows()) {
                assert!(fanout::dot_product(actual_row, expected_row) > MIN_COSINE_SIMILARITY, "{name}, {options:?}");
            }
        }
    }
}

#[test]
fn fanout_directions_match_cpu() {
    let path = get_fixture_path("fanout/model.bin");
    let queries = read_fixture_vectors("queries");
    let expected = fanout::Model::load(&path, &PRECISE).unwrap().run(&queries).unwrap();

    for submission_products in [None, Some(5000)] {
        let options = GpuOptions { submission_products, ..get_precise_options() };
        let actual = fanout::Model::load_on(&path, create_crew(options)).unwrap().run(&queries).unwrap();
        assert!(compute_max_difference(actual.values(), expected.values()) < EMBEDDING_TOLERANCE, "{options:?}");
    }
}

fn assert_splat_matches_reference(gpu: &Gpu, case_name: &str, variant: Variant, options: splat::Options) {
    let get_case_path = |extension: &str| get_fixture_path(&format!("splat/cases/{case_name}.{extension}"));
    let options = splat::Options { noise_path: Some(get_case_path("safetensors").into()), ..options };
    let model = splat::Model::open_directory(get_fixture_path("splat/model").as_ref(), Some(variant)).unwrap();
    let photo = Photo::open(get_fixture_path("splat/cases/input.png")).unwrap();

    let mut actual_ply = Vec::new();
    let object = model.generate(gpu, photo, &options, |_| ControlFlow::Continue(())).unwrap();
    object.write(FileFormat::Ply, &mut actual_ply).unwrap();

    let expected_ply = std::fs::read(get_case_path("ply")).unwrap();
    let difference = compute_max_difference(&parse_ply_floats(&actual_ply), &parse_ply_floats(&expected_ply));
    assert!(difference < TOLERANCE, "{case_name}: {difference:e}");
}

#[test]
fn splat_pipelines_match_reference() {
    let gpu = &Gpu::new(GpuOptions { submission_products: Some(1 << 21), ..get_precise_options() }).unwrap();

    let guided_options = splat::Options { step_count: Some(4), margin: 1.2, ..Default::default() };
    assert_splat_matches_reference(gpu, "pipeline_guided", Variant::TripoSplat, guided_options);

    let turbo_options = splat::Options { step_count: None, margin: 1.7, ..Default::default() };
    assert_splat_matches_reference(gpu, "pipeline_turbo", Variant::IdolTurbo, turbo_options);
}
