//! `lowbit.Encoder`, `lowbit.Search` and `lowbit.Fanout`: text embedding and fan-out search.

use std::ffi::CString;
use std::path::PathBuf;
use std::sync::Arc;

use lowbit::fanout::{self, Embeddings, Vectors};
use lowbit::{Backend, Cpu, Gpu};
use numpy::{AllowTypeChange, PyArrayLike1, PyArrayLike2};
use pyo3::exceptions::PyUserWarning;
use pyo3::prelude::*;

use crate::convert::{
    DeviceKind, FloatArray, build_cpu_options, build_load_options, deserialize_value, to_model_name, to_numpy,
};
use crate::error::to_python_error;
use crate::worker::run_interruptible;

/// A sentence-transformers model of the BERT or MPNet family.
#[pyclass(frozen, module = "lowbit")]
pub struct Encoder(Arc<fanout::Encoder>);

#[pymethods]
impl Encoder {
    #[new]
    #[pyo3(signature = (model=fanout::DEFAULT_ENCODER.into(), *, device="cpu", threads=None, precise=false))]
    fn new(py: Python, model: PathBuf, device: &str, threads: Option<usize>, precise: bool) -> PyResult<Self> {
        let name = to_model_name(model)?;
        let device = DeviceKind::from_name(device)?;
        let options = build_load_options(threads, precise);
        let encoder = run_interruptible(py, move |token| {
            let progress = Some(token.into_progress_callback());
            match device {
                DeviceKind::Cpu => fanout::Encoder::load_on(&name, Cpu::open_crew(&options)?, progress),
                DeviceKind::Gpu => fanout::Encoder::load_on(&name, Gpu::open_crew(&options)?, progress),
            }
        })?;
        Ok(Self(encoder.into()))
    }

    /// Returns embeddings of shape `[text_count, dimension]`, with zeros for a blank text. It warns if any text is
    /// truncated.
    fn embed<'py>(&self, py: Python<'py>, texts: Vec<String>) -> PyResult<FloatArray<'py>> {
        let encoder = self.0.clone();
        let shape = [texts.len(), encoder.dimension()];
        let Embeddings { vectors, truncated_count, .. } = run_interruptible(py, move |token| {
            encoder.embed_documents(&texts, token.into_progress_callback().as_fn())
        })?;
        if truncated_count > 0 {
            let message = format!(
                "{truncated_count} of the texts were truncated to the encoder's limit of {} tokens",
                self.0.max_sequence_length()
            );
            PyErr::warn(py, &py.get_type::<PyUserWarning>(), &CString::new(message)?, 1)?;
        }
        to_numpy(py, vectors.values().to_vec(), &shape)
    }
}

/// A search index and its fan-out model, from a directory that `lowbit fanout train` wrote.
#[pyclass(frozen, module = "lowbit")]
pub struct Search {
    search: fanout::Search,
    encoder: Option<fanout::Encoder>,
}

#[derive(FromPyObject)]
enum Query<'py> {
    Text(String),
    Vector(PyArrayLike1<'py, f32, AllowTypeChange>),
}

#[pymethods]
impl Search {
    #[new]
    #[pyo3(signature = (folder, *, threads=None, precise=false))]
    fn new(py: Python, folder: PathBuf, threads: Option<usize>, precise: bool) -> PyResult<Self> {
        let options = build_cpu_options(threads, precise);
        run_interruptible(py, move |token| {
            let search = fanout::Search::open(folder, &options)?;
            let encoder = search.index().load_optional_encoder(&options, Some(token.into_progress_callback()))?;
            Ok(Self { search, encoder })
        })
    }

    /// Returns up to `k` documents that cover the meanings of a text or a vector, in order of rank.
    #[pyo3(signature = (query, k=10, method=None))]
    fn search<'py>(
        &self,
        py: Python<'py>,
        query: Query,
        k: usize,
        method: Option<&Bound<PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let method = method.map(deserialize_value).transpose()?.unwrap_or(self.search.best_method());
        let query = match query {
            Query::Text(text) => py.detach(|| fanout::embed_query(self.encoder.as_ref(), &text)),
            Query::Vector(values) => Vectors::new(values.as_array().to_vec(), values.as_array().len()),
        };
        let results = py.detach(|| self.search.index().resolve_hits(&self.search.find(&query?, k, method)?[0]));
        Ok(pythonize::pythonize(py, &results.map_err(to_python_error)?)?)
    }
}

/// A B1FO model, which maps a query embedding to several search directions.
#[pyclass(frozen, module = "lowbit")]
pub struct Fanout(Arc<fanout::Model>);

#[pymethods]
impl Fanout {
    #[new]
    #[pyo3(signature = (path, *, seed=0, device="cpu", threads=None, precise=false))]
    fn new(
        py: Python,
        path: PathBuf,
        seed: u64,
        device: &str,
        threads: Option<usize>,
        precise: bool,
    ) -> PyResult<Self> {
        let device = DeviceKind::from_name(device)?;
        let options = build_load_options(threads, precise);
        let model = run_interruptible(py, move |_| match device {
            DeviceKind::Cpu => fanout::Model::load_on(path, Cpu::open_crew(&options)?)?.with_seed(seed),
            DeviceKind::Gpu => fanout::Model::load_on(path, Gpu::open_crew(&options)?)?.with_seed(seed),
        })?;
        Ok(Self(model.into()))
    }

    /// Maps `queries` of shape `[query_count, dimension]` to `[query_count, direction_count, dimension]`.
    fn run<'py>(&self, py: Python<'py>, queries: PyArrayLike2<f32, AllowTypeChange>) -> PyResult<FloatArray<'py>> {
        let model = self.0.clone();
        let (query_count, dimension) = queries.as_array().dim();
        let shape = [query_count, model.shape().direction_count, dimension];
        let values = queries.as_array().iter().copied().collect();
        let directions = run_interruptible(py, move |_| model.run(&Vectors::new(values, dimension)?))?;
        to_numpy(py, directions.values().into(), &shape)
    }
}
