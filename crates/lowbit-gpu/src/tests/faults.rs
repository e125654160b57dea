//! Tests of how the errors of asynchronous operations are reported.

use super::step::TestDecoder;
use super::*;

const POSITION: usize = 316;

/// Makes the allocation after the next `skipped_count` fail.
fn inject_allocation_failure(driver: &MockDriver, skipped_count: usize) {
    *lock(&driver.failing_buffer_id) = Some(driver.next_buffer_id.load(Ordering::Relaxed) + skipped_count);
}

fn download_first_row(gpu: &Gpu, buffer: &Buffer) -> Result<()> {
    gpu.download(buffer, 0..1, &mut Vec::new())
}

#[track_caller]
fn assert_out_of_memory(result: Result<()>) {
    assert!(matches!(result, Err(Error::OutOfMemory(_))), "{result:?}");
}

#[test]
fn any_failed_allocation_fails_only_its_own_step() {
    let driver = MockDriver::default();
    let context = create_context(driver.clone());
    let mut expected_launch_count = None;
    let mut failure_count = 0;
    loop {
        let gpu = Gpu::from_context(context.clone(), GpuIsa::Portable, GpuOptions::default()).unwrap();
        let mut decoder = TestDecoder::new(&gpu);
        inject_allocation_failure(&driver, failure_count);
        let first_result = decoder.run_step(POSITION);

        *lock(&driver.failing_buffer_id) = None;
        lock(&driver.calls).launch_buffer_ids.clear();
        decoder.run_step(POSITION).unwrap();
        let launch_count = lock(&driver.calls).launch_buffer_ids.len();
        assert_eq!(launch_count, *expected_launch_count.get_or_insert(launch_count));

        if first_result.is_ok() {
            break;
        }
        assert_out_of_memory(first_result);
        failure_count += 1;
    }
    assert!(failure_count >= 8, "the step allocates only {failure_count} buffers");
}

#[test]
fn failed_allocation_is_reported_only_to_its_own_thread() {
    let driver = MockDriver::default();
    let gpu = create_gpu(driver.clone(), GpuIsa::Portable);
    let buffer = create_buffer(&gpu, 1, 8);
    inject_allocation_failure(&driver, 0);
    gpu.concat_columns(&buffer, &buffer, &mut Buffer::default());

    std::thread::scope(|scope| scope.spawn(|| download_first_row(&gpu, &buffer)).join().unwrap()).unwrap();
    assert_out_of_memory(download_first_row(&gpu, &buffer));
    download_first_row(&gpu, &buffer).unwrap();
}

#[test]
fn buffer_whose_upload_failed_is_never_read() {
    let driver = MockDriver::default();
    let gpu = create_gpu(driver.clone(), GpuIsa::Portable);
    let mut weights = Buffer::default();
    inject_allocation_failure(&driver, 0);
    std::thread::scope(|scope| scope.spawn(|| gpu.upload(&[0.0; 8], 8, &mut weights)).join().unwrap());

    let mut output = Buffer::default();
    gpu.concat_columns(&weights, &weights, &mut output);
    assert_out_of_memory(download_first_row(&gpu, &output));
    assert_out_of_memory(download_first_row(&gpu, &weights));
}

#[test]
fn driver_failure_is_sticky() {
    let gpu = create_gpu(MockDriver { fails_uploads: true, ..MockDriver::default() }, GpuIsa::Portable);
    let mut buffer = Buffer::default();
    gpu.upload(&[0.0; 8], 8, &mut buffer);
    for _ in 0..2 {
        let result = download_first_row(&gpu, &buffer);
        assert!(matches!(result, Err(Error::DeviceLost(_))), "{result:?}");
    }
}
