//! Reconstructs 3D Gaussian splats from one photograph.
//!
//! ```no_run
//! use std::ops::ControlFlow;
//!
//! use lowbit::splat::{Model, Options, Photo};
//! use lowbit::{Cpu, CpuOptions};
//!
//! let model = Model::open("idol-turbo", None, None)?;
//! let cpu = Cpu::new(CpuOptions::default())?;
//! let splats = model.generate(&cpu, Photo::open("photo.jpg")?, &Options::default(), |progress| {
//!     eprintln!("{}: {:.0}%", progress.stage, 100.0 * progress.done);
//!     ControlFlow::Continue(())
//! })?;
//! splats.save("object.ply")?;
//! # Ok::<(), lowbit::Error>(())
//! ```

use std::path::Path;
use std::time::Instant;

pub use lowbit_compute::VisionOps;
pub use lowbit_splat::*;
use lowbit_storage::{check_output_directory, write_directory_atomically};

use crate::bench::compute_median;
use crate::{Backend, Error, Result};

/// Writes a quantized copy of `model` to the new `output_directory` atomically, and opens the copy.
///
/// The format is that of [`Model::with_quant`], or else int8.
pub fn quantize_model(model: &Model, output_directory: &Path) -> Result<Model> {
    check_output_directory(output_directory)?;
    write_directory_atomically(output_directory, |staging_directory| model.write_quantized(staging_directory))?;
    Model::open_directory(output_directory, None)
}

/// The measured time of one [`Workload`].
#[derive(Clone, Copy, Debug)]
pub struct LayerTiming {
    /// The [name](Workload::name) of the workload.
    pub name: &'static str,
    /// The number of tokens in one forward pass.
    pub token_count: usize,
    /// The median time of one forward pass.
    pub seconds: f64,
    /// The time that the layer's matmuls would take at the device's [peak throughput](crate::PeakThroughput).
    pub roofline_seconds: f64,
}

/// Times a block of the denoiser and a layer of DINOv3. Each runs `run_count` times, after one warm-up run.
pub fn run_benchmark<D: Backend + VisionOps>(model: &Model, device: &D, run_count: usize) -> Result<Vec<LayerTiming>> {
    if run_count == 0 {
        return Err(Error::Input("a benchmark needs at least one run".into()));
    }

    let measure_peak_throughput = device.create_roofline_benchmark()?;
    let mut timings = Vec::new();
    for Workload { name, token_count, mac_count, mut run_once } in model.create_workloads(device)? {
        run_once()?;
        let mut durations = Vec::new();
        for _ in 0..run_count {
            let start = Instant::now();
            run_once()?;
            durations.push(start.elapsed().as_secs_f64());
        }

        let roofline_seconds = mac_count as f64 / measure_peak_throughput()?.macs_per_second;
        timings.push(LayerTiming { name, token_count, seconds: compute_median(durations), roofline_seconds });
    }
    Ok(timings)
}
