//! Python bindings for reconstructing 3D Gaussian splats from a photo.

use std::collections::BTreeMap;
use std::path::PathBuf;

use lowbit::splat::{Gaussian, Model, Options, Photo, Variant};
use lowbit::{Backend, Cpu, Gpu, OutputPolicy};
use pyo3::prelude::*;

use crate::convert::{DeviceKind, FloatArray, build_load_options, to_model_name, to_numpy};
use crate::error::to_python_error;
use crate::worker::run_interruptible;

/// The 3D Gaussians of a reconstructed object. Up is +z.
#[pyclass(frozen, module = "lowbit")]
pub struct Splats {
    splats: lowbit::splat::Splats,
    /// Protects the photo and the model.
    output_policy: OutputPolicy,
}

#[pymethods]
impl Splats {
    /// Returns the arrays `position`, `scale`, `rotation` (x, y, z, w), `colour` and `opacity`, with one row per
    /// Gaussian.
    fn arrays<'py>(&self, py: Python<'py>) -> PyResult<BTreeMap<&str, FloatArray<'py>>> {
        let gaussians = &self.splats.gaussians;
        let gaussian_count = gaussians.len();
        let positions = gaussians.iter().flat_map(|gaussian| gaussian.position).collect();
        let scales = gaussians.iter().flat_map(|gaussian| gaussian.scale).collect();
        let rotations = gaussians.iter().flat_map(|gaussian| gaussian.rotation).collect();
        let colors = gaussians.iter().flat_map(Gaussian::color).collect();
        let opacities = gaussians.iter().map(|gaussian| gaussian.opacity).collect();

        Ok(BTreeMap::from([
            ("position", to_numpy(py, positions, &[gaussian_count, 3])?),
            ("scale", to_numpy(py, scales, &[gaussian_count, 3])?),
            ("rotation", to_numpy(py, rotations, &[gaussian_count, 4])?),
            ("colour", to_numpy(py, colors, &[gaussian_count, 3])?),
            ("opacity", to_numpy(py, opacities, &[gaussian_count])?),
        ]))
    }

    /// Writes a `.ply`, `.splat` or `.spz` file to `path`. An existing file of another kind is replaced only with
    /// `force`, and the photo and the model never are.
    #[pyo3(signature = (path, *, force=false))]
    fn save(&self, py: Python, path: PathBuf, force: bool) -> PyResult<()> {
        let policy = self.output_policy.clone().with_force(force);
        py.detach(|| self.splats.save_with_policy(&path, &policy)).map_err(to_python_error)
    }

    /// Writes a PNG file with four orthographic views to `path`. An existing file that is not a preview is replaced only
    /// with `force`, and the photo and the model never are.
    #[pyo3(signature = (path, *, force=false))]
    fn save_preview(&self, py: Python, path: PathBuf, force: bool) -> PyResult<()> {
        let policy = self.output_policy.clone().with_force(force);
        py.detach(|| self.splats.save_preview_with_policy(&path, &policy)).map_err(to_python_error)
    }
}

/// Reconstructs the object in the image file `photo`. `model` is `idol-turbo`, `idol`, `triposplat` or a model
/// directory.
#[pyfunction]
#[pyo3(signature = (photo, *, model=Variant::default().name().into(), steps=None, gaussians=None, margin=None, seed=None, device="cpu", threads=None, precise=false))]
#[expect(clippy::too_many_arguments)]
pub fn splat(
    py: Python,
    photo: PathBuf,
    model: PathBuf,
    steps: Option<usize>,
    gaussians: Option<usize>,
    margin: Option<f64>,
    seed: Option<u64>,
    device: &str,
    threads: Option<usize>,
    precise: bool,
) -> PyResult<Splats> {
    let model_name = to_model_name(model)?;
    let output_policy = OutputPolicy::default().with_inputs([&photo]).with_model(&model_name);
    let device = DeviceKind::from_name(device)?;
    let load_options = build_load_options(threads, precise);
    let defaults = Options::default();
    let options = Options {
        step_count: steps,
        gaussian_count: gaussians,
        margin: margin.unwrap_or(defaults.margin),
        seed: seed.unwrap_or(defaults.seed),
        ..defaults
    };

    run_interruptible(py, move |token| {
        options.validate()?;
        let photo = Photo::open(photo)?;

        let progress = token.into_progress_callback();
        let open_model = || Model::open(&model_name, None, Some(progress.clone()));
        let generate_splats =
            || match device {
                DeviceKind::Cpu => Cpu::open(&load_options)
                    .and_then(|cpu| open_model()?.generate(&cpu, photo, &options, progress.as_fn())),
                DeviceKind::Gpu => Gpu::open(&load_options)
                    .and_then(|gpu| open_model()?.generate(&gpu, photo, &options, progress.as_fn())),
            };
        load_options.cpu.build_rayon_pool()?.install(generate_splats).map(|splats| Splats { splats, output_policy })
    })
}
