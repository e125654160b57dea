//! Opens the checkpoints of a model.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use lowbit_compute::{Extent, VisionOps};
use lowbit_formats::files::CONFIG_FILE;
use lowbit_formats::{Checkpoint, Error, Format, ProgressCallback, Result};

use crate::component::Component;
use crate::config::Config;
use crate::networks::denoiser;
use crate::networks::loader::WeightLoader;
use crate::variant::Variant;

/// The open checkpoint of one component.
pub(crate) struct ComponentFile {
    pub path: PathBuf,
    pub checkpoint: Checkpoint,
}

/// An image-to-3D model. It holds open checkpoints, and keeps no weights in memory between runs.
pub struct Model {
    pub(crate) variant: Variant,
    pub(crate) config: Config,
    pub(crate) files: BTreeMap<Component, ComponentFile>,
    /// The format that [`Self::with_quant`] requested.
    pub(crate) quant: Option<Format>,
}

impl Model {
    /// Returns whether `model` is the name of a published model, or a directory that contains a denoiser.
    pub fn is_splat_model(model: &str) -> bool {
        Variant::from_name(model).is_some() || has_denoiser(model)
    }

    /// Returns the published model that `model` names. A model directory with the same name takes precedence.
    pub fn resolve_published_name(model: &str) -> Option<Variant> {
        Variant::from_name(model).filter(|_| !has_denoiser(model))
    }

    /// Opens a model directory, or a published model by its [name](Variant::name), downloading it if necessary.
    pub fn open(model: &str, variant: Option<Variant>, progress: Option<ProgressCallback>) -> Result<Self> {
        match (Self::resolve_published_name(model), variant) {
            (Some(published), Some(requested)) if published != requested => Err(Error::Input(format!(
                "{published} cannot run as {requested}; a variant can be chosen only for a model directory"
            ))),
            (Some(published), _) => Self::new(published, Config::default(), |component| {
                component.download_file(published, progress.clone())
            }),
            (None, _) => Self::open_directory(Path::new(model), variant),
        }
    }

    /// Opens a model directory.
    ///
    /// If neither `variant` nor `config.json` gives the variant, a directory with the LoRA is Idol Turbo, one whose
    /// decoders share a file is TripoSplat, and any other is Idol.
    pub fn open_directory(directory: &Path, variant: Option<Variant>) -> Result<Self> {
        if !directory.is_dir() {
            let message = "no such directory; expected idol-turbo, idol, triposplat or a model directory";
            return Err(Error::file(directory, message));
        }

        let config = Config::from_file(&directory.join(CONFIG_FILE))?;
        let has_shared_decoder_file =
            Component::OctreeDecoder.find_file(directory)? == Component::GaussianDecoder.find_file(directory)?;
        let detected = if Component::Lora.find_file(directory).is_ok() {
            Variant::IdolTurbo
        } else if has_shared_decoder_file {
            Variant::TripoSplat
        } else {
            Variant::Idol
        };
        Self::new(variant.or(config.variant).unwrap_or(detected), config, |component| component.find_file(directory))
    }

    fn new(variant: Variant, config: Config, resolve_path: impl Fn(Component) -> Result<PathBuf>) -> Result<Self> {
        let mut files = BTreeMap::new();
        for component in Component::list_required(variant) {
            let path = resolve_path(component)?;
            files.insert(component, ComponentFile { checkpoint: Checkpoint::open_file(&path)?, path });
        }
        let model = Self { variant, config, files, quant: None };

        // The Gaussian decoder falls back to the octree decoder's file, which may not contain it.
        let decoder_path = &model.files[&Component::GaussianDecoder].path;
        let is_shared = *decoder_path == model.files[&Component::OctreeDecoder].path;
        if is_shared && model.get_tensor_prefix(Component::GaussianDecoder).is_none() {
            let missing_path = decoder_path.with_file_name(Component::GaussianDecoder.file_name());
            return Err(Error::file(missing_path, "this file is missing"));
        }
        Ok(model)
    }

    /// Quantizes the transformer blocks' float matrices to `format` as they are loaded, instead of to int8.
    pub fn with_quant(self, format: Format) -> Result<Self> {
        match format {
            Format::Int8 | Format::Nvfp4 | Format::Nf3 => Ok(Self { quant: Some(format), ..self }),
            _ => Err(Error::Input(format!("a splat model can be quantized to int8, nvfp4 or nf3, not {format}"))),
        }
    }

    /// The variant that the model runs as.
    pub fn variant(&self) -> Variant {
        self.variant
    }

    /// Returns the size in bytes of each checkpoint file.
    pub fn get_file_sizes(&self) -> BTreeMap<&Path, u64> {
        self.files.values().map(|file| (file.path.as_path(), file.checkpoint.file_bytes())).collect()
    }

    /// Returns the prefix of `component`'s tensor names, without the dot, if its file holds both decoders.
    pub(crate) fn get_tensor_prefix(&self, component: Component) -> Option<&'static str> {
        let checkpoint = &self.files[&component].checkpoint;
        component.shared_file_prefix().filter(|prefix| checkpoint.has_matrix(&format!("{prefix}.in_proj")))
    }

    pub(crate) fn create_loader<'a, D: VisionOps>(
        &'a self,
        device: &'a D,
        component: Component,
    ) -> WeightLoader<'a, D> {
        let loader = WeightLoader::new(device, &self.files[&component].checkpoint, self.quant);
        match self.get_tensor_prefix(component) {
            Some(prefix) => loader.get_module(prefix),
            None => loader,
        }
    }

    /// The size of the encoders' input image.
    pub(crate) fn image_extent(&self) -> Extent {
        Extent { height: self.config.image_size, width: self.config.image_size }
    }

    pub(crate) fn read_denoiser_shape<D: VisionOps>(&self, device: &D) -> Result<denoiser::Shape> {
        let loader = self.create_loader(device, Component::Denoiser);
        denoiser::Shape::from_weights(&loader, self.config.denoiser.args.latent_token_count)
    }
}

fn has_denoiser(directory: &str) -> bool {
    Component::Denoiser.find_file(Path::new(directory)).is_ok()
}
