//! Wrong kernels, failed allocations, and an engine's health after its GPU fails.

use std::time::{Duration, Instant};

use lowbit::{Device, Engine, EngineOptions, Error, GenerateOptions, Gpu, LoadOptions, Model, Phase, Prompt};
use lowbit_formats::Format;

use crate::fixtures::{TestDirectory, get_fixture_path};
use crate::operations::{create_seeded_rng, generate_matrix, load_projections};
use crate::support::{FAST, assert_error_contains, assert_same_bits, generate_token_ids, make_load_options};
use crate::{get_precise_options, list_gpu_options};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Queues an operation with an output of the given shape, and does not wait for it.
fn enqueue_embedding(gpu: &Gpu, row_count: usize, column_count: usize) {
    let table = generate_matrix(&mut create_seeded_rng(), Format::F32, 1, column_count);
    gpu.embed_tokens(&load_projections(gpu, &[&table]), &vec![0; row_count], 1.0, &mut Default::default());
}

/// Launches a kernel with more blocks than a grid can have, after which every download fails.
fn cause_sticky_error(gpu: &Gpu) {
    enqueue_embedding(gpu, 1 << 16, 2);
}

#[test]
fn kernels_of_every_isa_pass_verification() {
    list_gpu_options(false).for_each(|options| Gpu::new(options).unwrap().verify_kernels().unwrap());
}

#[test]
fn failed_allocation_fails_one_request_and_the_next_succeeds() {
    let options = LoadOptions { gpu: get_precise_options(), ..make_load_options(None, FAST) };
    let model = Model::<Gpu>::load_on(&get_fixture_path("llama-bf16"), &options).unwrap();
    let run_request = || model.compute_logits(&generate_token_ids(0, 9), Phase::Prefill);
    let expected = run_request().unwrap();

    enqueue_embedding(model.decoder().device(), 1 << 21, 1 << 12);
    assert_error_contains(run_request(), "cannot allocate 34359.7 MB on the GPU");
    assert_same_bits(&run_request().unwrap(), &expected, "after a failed allocation");
}

fn start_engine_on_failed_gpu() -> Engine {
    let directory = TestDirectory::from_fixture("llama-bf16");
    let options = LoadOptions { gpu: get_precise_options(), ..make_load_options(None, FAST) };
    let model = Model::<Gpu>::load_on(directory.path(), &options).unwrap();
    let engine = model.engine(EngineOptions::default()).unwrap();
    cause_sticky_error(model.decoder().device());
    engine
}

#[test]
fn failed_step_makes_the_engine_unhealthy() {
    let engine = start_engine_on_failed_gpu();
    let submit_request = || engine.submit(&Prompt::Text(vec![5]), &GenerateOptions::default());

    assert!(submit_request().unwrap().recv_timeout(TIMEOUT).unwrap().is_err());
    assert!(matches!(engine.check_health(), Err(Error::DeviceLost(_))));
    assert!(matches!(submit_request(), Err(Error::DeviceLost(_))));
}

#[test]
fn health_check_detects_a_failure_while_the_engine_is_idle() {
    let engine = start_engine_on_failed_gpu();
    let deadline = Instant::now() + TIMEOUT;
    while engine.check_health().is_ok() {
        assert!(Instant::now() < deadline, "the failure was not detected within {TIMEOUT:?}");
        std::thread::sleep(Duration::from_millis(1));
    }
    assert!(matches!(engine.check_health(), Err(Error::DeviceLost(_))));
}
