//! The `lowbit splat` command.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::time::Instant;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use lowbit_storage::resume::ResumeCheckpoint;
use serde_json::{Value, json};

use crate::cli::arguments::{QuantFormat, ReplacementArguments};
use crate::cli::device::{BackendArguments, on_device};
use crate::cli::{Report, terminal};
use crate::splat::{
    Camera, FileFormat, Model, Options, PREVIEW_FILE_KIND, Photo, RESUME_FILE_KIND, Variant, VisionOps,
};
use crate::{Backend, Error, OutputFile, Progress, Result};

#[derive(Args)]
pub struct SplatCommand {
    /// JPEG, PNG or WebP photos of one object each; without an alpha channel, the background is removed automatically
    #[arg(required = true, value_name = "PHOTO")]
    photo_paths: Vec<PathBuf>,
    /// A .ply, .splat or .spz file, or an existing directory; after an interruption, the same command resumes
    #[arg(short = 'o', long = "output", value_name = "OUT")]
    output_path: PathBuf,
    #[command(flatten)]
    replacement: ReplacementArguments,
    /// The file format, if the output is a directory [default: ply]
    #[arg(long, ignore_case = true, value_parser = PossibleValuesParser::new(FileFormat::ALL.map(FileFormat::extension)))]
    format: Option<String>,
    /// Do not write NAME.preview.png, which shows four views
    #[arg(long)]
    no_preview: bool,
    /// idol-turbo, idol, triposplat or a model directory
    #[arg(long, default_value = Variant::default().name(), help_heading = "Model")]
    model: String,
    /// The variant to run a model directory as [default: idol-turbo if it has the LoRA]
    #[arg(long, ignore_case = true, help_heading = "Model")]
    #[arg(value_parser = PossibleValuesParser::new(Variant::ALL.map(Variant::name)).try_map(|name| Variant::from_name(&name).ok_or(name)))]
    variant: Option<Variant>,
    /// Quantize the transformer blocks while loading them [default: int8, or no quantization with --precise]
    #[arg(long, value_name = "FORMAT", ignore_case = true, help_heading = "Model")]
    quant: Option<QuantFormat>,
    /// The number of sampling steps [default: 5 for idol-turbo, 50 for idol, 20 for triposplat]
    #[arg(long = "steps", value_name = "N", help_heading = "Generation")]
    step_count: Option<usize>,
    /// The number of Gaussians, up to 1048576, rounded to a multiple of 32 [default: 262144]
    #[arg(long = "gaussians", value_name = "N", help_heading = "Generation")]
    gaussian_count: Option<usize>,
    /// The ratio of the crop's size to the subject's size; Idol's authors recommend 1.7 for photographs
    #[arg(long, value_name = "X", default_value_t = Options::default().margin, help_heading = "Generation")]
    margin: f64,
    /// The seed of the random inputs
    #[arg(long, value_name = "N", default_value_t = Options::default().seed, help_heading = "Generation")]
    seed: u64,
    /// A safetensors file that supplies the random inputs instead of a seed
    #[arg(long = "noise", value_name = "FILE", conflicts_with = "seed", help_heading = "Generation")]
    noise_path: Option<PathBuf>,
    #[command(flatten)]
    backend: BackendArguments,
}

/// The input and output files of one photo.
struct PhotoJob {
    photo_path: PathBuf,
    format: FileFormat,
    output: OutputFile,
    preview: Option<OutputFile>,
    resume_path: PathBuf,
}

impl SplatCommand {
    pub fn run(self) -> Result<Report> {
        on_device!(self.backend.device, |D| self.run_on_device::<D>())
    }

    fn run_on_device<D: Backend + VisionOps>(self) -> Result<Report> {
        let Self { step_count, gaussian_count, margin, seed, .. } = self;
        let noise_path = self.noise_path.clone();
        let options = Options { step_count, gaussian_count, margin, seed, noise_path, resume_path: None };

        // Every input is validated before the model is opened, which may download gigabytes.
        options.validate()?;
        let jobs = self.plan_jobs()?;
        let load_options = self.backend.build_load_options()?;
        let device = D::open(&load_options)?;
        let thread_pool = load_options.cpu.build_rayon_pool()?;
        jobs.iter().try_for_each(|job| Photo::open(&job.photo_path).map(drop))?;
        let model = open_model(&self.model, self.variant, self.quant)?;

        let mut text = String::new();
        let mut objects = Vec::new();
        let mut error_messages = Vec::new();
        for job in &jobs {
            match thread_pool.install(|| job.generate_object(&model, &device, &options)) {
                Ok(object) => {
                    text += &format!("{}: {} Gaussians\n", job.output.path().display(), object["gaussians"]);
                    objects.push(object);
                }
                // The remaining photos cannot succeed on a lost device.
                Err(error @ Error::DeviceLost(_)) => return Err(error),
                Err(error) if jobs.len() == 1 => return Err(error),
                Err(error) => error_messages.push(error.to_string()),
            }
        }
        if !error_messages.is_empty() {
            error_messages.dedup();
            let errors = error_messages.join("; ");
            return Err(Error::Input(format!("{} of {} objects were written: {errors}", objects.len(), jobs.len())));
        }

        // The checkpoints are deleted last, so that a run interrupted at a later photo does not resample earlier ones.
        jobs.iter().try_for_each(|job| ResumeCheckpoint::new(&job.resume_path).remove_file())?;
        Ok(Report { text, json: json!({ "variant": model.variant().name(), "objects": objects }) })
    }

    /// Returns the photos without the previews of earlier runs, which a pattern such as `*.png` also matches.
    fn list_photos(&self) -> Result<Vec<&PathBuf>> {
        let mut photo_paths = Vec::new();
        for path in &self.photo_paths {
            if PREVIEW_FILE_KIND.matches_file(path)? {
                terminal::print_note(format_args!("note: skipping {}, which is a preview", path.display()));
            } else {
                photo_paths.push(path);
            }
        }
        if photo_paths.is_empty() {
            return Err(Error::Input("every image is a preview that lowbit wrote, not a photo".into()));
        }
        Ok(photo_paths)
    }

    /// Derives the output paths of each photo. Rejects a path that is not writable, that collides with another output,
    /// or that would replace a protected file.
    fn plan_jobs(&self) -> Result<Vec<PhotoJob>> {
        let photo_paths = self.list_photos()?;
        let policy = self.replacement.build_output_policy().with_model(&self.model);
        // A directory is not a photo, and decoding reports that.
        let policy = policy.with_inputs(photo_paths.iter().filter(|path| !path.is_dir())).with_inputs(&self.noise_path);

        let has_trailing_separator = self.output_path.to_string_lossy().ends_with(std::path::is_separator);
        let is_directory = self.output_path.is_dir() || photo_paths.len() > 1 || has_trailing_separator;
        let extension = self.format.as_deref().unwrap_or(FileFormat::Ply.extension()).to_lowercase();
        if is_directory && !self.output_path.is_dir() {
            let message = "no such directory; several photos need an existing directory as the output";
            return Err(Error::file(&self.output_path, message));
        }
        if !is_directory && FileFormat::from_path(&self.output_path)?.extension() != extension && self.format.is_some()
        {
            return Err(Error::file(&self.output_path, format!("the extension does not match --format {extension}")));
        }

        let mut jobs = Vec::new();
        let mut photos_by_output = HashMap::new();
        for photo_path in photo_paths {
            let output_path = if is_directory {
                self.output_path.join(photo_path.file_name().unwrap_or("object".as_ref())).with_extension(&extension)
            } else {
                self.output_path.clone()
            };
            // The key is lowercase because some file systems are case-insensitive.
            if let Some(other) = photos_by_output.insert(output_path.to_string_lossy().to_lowercase(), photo_path) {
                let message = format!("both {} and {} would be written here", other.display(), photo_path.display());
                return Err(Error::file(output_path, message));
            }

            let format = FileFormat::from_path(&output_path)?;
            let output = policy.plan_file(&output_path, format.file_kind())?;
            let plan_preview = || policy.plan_side_file(output_path.with_extension("preview.png"), PREVIEW_FILE_KIND);
            let preview = (!self.no_preview).then(plan_preview).transpose()?;
            let resume_path = output_path.with_added_extension("resume");
            policy.plan_side_file(&resume_path, RESUME_FILE_KIND)?;
            jobs.push(PhotoJob { photo_path: photo_path.clone(), format, output, preview, resume_path });
        }
        Ok(jobs)
    }
}

impl PhotoJob {
    /// Reconstructs the object and writes its files. Returns its entry in the JSON report.
    fn generate_object(&self, model: &Model, device: &impl VisionOps, options: &Options) -> Result<Value> {
        let start = Instant::now();
        let options = Options { resume_path: Some(self.resume_path.clone()), ..options.clone() };

        let mut display = terminal::ProgressDisplay::new().with_label(self.photo_path.display()).with_stage_lines();
        let mut stage_seconds = BTreeMap::new();
        let mut previous_report = None;
        let on_progress = |progress: Progress| {
            if let Some((previous_stage, previous_time)) = previous_report.replace((progress.stage, Instant::now())) {
                *stage_seconds.entry(previous_stage).or_insert(0.0) += previous_time.elapsed().as_secs_f64();
            }
            display.show_progress(&progress)
        };
        let splats = model.generate(device, Photo::open(&self.photo_path)?, &options, on_progress)?;

        self.output.write(|file| splats.write(self.format, file))?;
        if let Some(preview) = &self.preview {
            preview.write(|file| splats.write_preview(file))?;
        }

        let camera = splats.camera.map(|Camera { yaw, pitch, distance, field_of_view }| {
            json!({ "yaw": yaw, "pitch": pitch, "distance": distance, "field_of_view": field_of_view })
        });
        Ok(json!({
            "photo": self.photo_path.to_string_lossy(),
            "output": self.output.path().to_string_lossy(),
            "preview": self.preview.as_ref().map(|preview| preview.path().to_string_lossy()),
            "gaussians": splats.gaussians.len(),
            "camera": camera,
            "seconds": start.elapsed().as_secs_f64(),
            "stage_seconds": Value::from_iter(stage_seconds.into_iter().map(|(stage, seconds)| (stage.name(), seconds))),
        }))
    }
}

/// Opens `model`. If it names a published model, its licenses are printed before anything is downloaded.
pub fn open_model(model: &str, variant: Option<Variant>, quant: Option<QuantFormat>) -> Result<Model> {
    if let Some(QuantFormat::Hybrid) = quant {
        return Err(Error::Input("a splat model can be quantized to int8, nvfp4 or nf3, not hybrid".into()));
    }
    for license in Model::resolve_published_name(model).into_iter().flat_map(Variant::list_licenses) {
        terminal::print_note(format_args!("license of {license}"));
    }

    let model = Model::open(model, variant, terminal::create_progress_callback())?;
    if let Some(QuantFormat::Nvfp4 | QuantFormat::Nf3) = quant {
        terminal::print_note(
            "note: quantizing DINOv3 to 4 bits is reported to change the result markedly; int8 is recommended",
        );
    }
    match quant {
        Some(quant) => model.with_quant(quant.to_quant().format()),
        None => Ok(model),
    }
}

/// Reports the variant and the file sizes of `model`.
pub fn describe_model(model: &Model) -> Report {
    let file_sizes = model.get_file_sizes();
    let mut text = format!("{}: image to 3D Gaussian splats\n", model.variant());
    for (path, &file_bytes) in &file_sizes {
        text += &format!("{:8.1} MB  {}\n", file_bytes as f64 / 1e6, path.display());
    }

    let json = json!({
        "variant": model.variant().name(),
        "file_bytes": file_sizes.values().sum::<u64>(),
        "files": Value::from_iter(file_sizes.iter().map(|(path, &file_bytes)| (path.to_string_lossy(), file_bytes))),
    });
    Report { text, json }
}
