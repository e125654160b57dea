//! Fan-out search: vector search whose results cover the different intents of an ambiguous query.
//!
//! ```no_run
//! use lowbit::CpuOptions;
//! use lowbit::fanout::Search;
//!
//! let search = Search::open("trained", &CpuOptions::default())?;
//! let encoder = search.index().encoder(&CpuOptions::default(), None)?;
//! let queries = encoder.embed(&["crane"])?.vectors;
//! for hit in &search.find(&queries, 10, search.best_method())?[0] {
//!     println!("{} {:?}", hit.direction, search.index().text(hit.index)?);
//! }
//! # Ok::<(), lowbit::Error>(())
//! ```

use std::time::{Duration, Instant};

use lowbit_compute::CpuOptions;
use lowbit_compute::binary::Kernels;
pub use lowbit_fanout::*;
#[cfg(feature = "train")]
pub use lowbit_train::fanout::*;

use crate::bench::compute_median;
use crate::{Error, Result};

/// A batch takes microseconds, so each timed run repeats it for at least this long.
const MIN_RUN_DURATION: Duration = Duration::from_millis(200);

/// Measures the throughput of `model` in queries per second, on batches of `batch_size` synthetic queries. The result is
/// the median of `run_count` runs, after one warm-up run.
pub fn measure_throughput(model: &Model, batch_size: usize, run_count: usize) -> Result<f64> {
    if batch_size == 0 || run_count == 0 {
        return Err(Error::Input("a benchmark needs at least one query and one run".into()));
    }
    let embedding_size = model.shape().embedding_size;
    let values = (0..batch_size * embedding_size).map(|index| (index as f32 + 1.0).powi(2).sin());
    let queries = Vectors::new(values.collect(), embedding_size)?;

    let measure_run = || {
        let start = Instant::now();
        let mut query_count = 0;
        while start.elapsed() < MIN_RUN_DURATION {
            model.run(&queries)?;
            query_count += batch_size;
        }
        Ok::<_, Error>(query_count as f64 / start.elapsed().as_secs_f64())
    };
    measure_run()?;
    Ok(compute_median((0..run_count).map(|_| measure_run()).collect::<Result<_>>()?))
}

/// Measures the popcount roofline of one CPU thread for a model of `shape`, in queries per second.
pub fn measure_roofline(shape: Shape, options: &CpuOptions) -> Result<f64> {
    Ok(Kernels::new(options)?.measure_macs_per_second() / shape.binary_mac_count() as f64)
}
