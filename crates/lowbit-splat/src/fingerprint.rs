//! The fingerprint that decides whether a resume checkpoint belongs to the current run.

use lowbit_formats::{Format, InFile, Result};
use lowbit_storage::resume::StableHasher;

use crate::config::{AttributeMultipliers, Config, RepresentationConfig};
use crate::model::Model;
use crate::networks::denoiser::Sample;
use crate::photo::Photo;
use crate::variant::Variant;

/// The inputs of a run that determine the latent, other than the model.
pub struct RunInputs<'a> {
    pub photo: &'a Photo,
    pub step_count: usize,
    pub margin: f64,
    pub is_precise: bool,
    /// The [`std::any::type_name`] of the device.
    pub device_type: &'static str,
    pub vae_noise: &'a [f32],
    pub initial_sample: &'a Sample,
}

/// Hashes `inputs`, the model's settings, and the size and modification time of each of its files.
pub fn compute_fingerprint(model: &Model, inputs: &RunInputs) -> Result<String> {
    let mut hasher = StableHasher::default();
    hasher.write_str(env!("CARGO_PKG_VERSION"));
    hasher.write_str(&serialize_settings(model, inputs));
    let pixels = inputs.photo.pixels();
    hasher.write_u64(pixels.width().into());
    hasher.write_bytes(pixels.as_raw());

    let Sample { latent, camera } = inputs.initial_sample;
    for value in inputs.vae_noise.iter().chain(latent).chain(camera) {
        hasher.write_u64(value.to_bits().into());
    }

    for file in model.files.values() {
        hasher.write_u64(file.checkpoint.file_bytes());
        hasher.write_modified_time(file.path.metadata().in_file(&file.path)?.modified().ok());
    }
    Ok(hasher.finish_hex())
}

/// Serializes the settings for hashing.
///
/// This text is a stored format, so its labels do not follow the names of Rust items: changing it would invalidate
/// every existing resume checkpoint.
pub fn serialize_settings(model: &Model, inputs: &RunInputs) -> String {
    let RunInputs { step_count, margin, is_precise, device_type, .. } = inputs;
    let Config { variant: config_variant, image_size, octree_depth, denoiser, gaussian_decoder } = model.config;
    let latent_token_count = denoiser.args.latent_token_count;
    let RepresentationConfig { multipliers, perturbation_size, min_scale, initial_scale, initial_opacity } =
        gaussian_decoder.args.representation;
    let AttributeMultipliers { position, color, opacity, scale, rotation } = multipliers;

    let variant = get_variant_label(model.variant);
    let config_variant = serialize_option(config_variant.map(get_variant_label));
    let quant = serialize_option(model.quant.map(get_format_label));
    format!(
        "({variant}, Config {{ variant: {config_variant}, image_size: {image_size}, levels: {octree_depth}, \
         denoiser: Network {{ args: DenoiserArguments {{ latent_tokens: {latent_token_count} }} }}, \
         decoder_gs: Network {{ args: DecoderArguments {{ representation: Representation {{ \
         rates: Rates {{ position: {position:?}, colour: {color:?}, opacity: {opacity:?}, scale: {scale:?}, \
         rotation: {rotation:?} }}, spread: {perturbation_size:?}, least_scale: {min_scale:?}, \
         typical_scale: {initial_scale:?}, typical_opacity: {initial_opacity:?} }} }} }} }}, \
         {quant}, ({step_count}, {margin:?}, {is_precise}, {device_type:?}))"
    )
}

fn serialize_option(label: Option<&str>) -> String {
    label.map_or("None".into(), |label| format!("Some({label})"))
}

fn get_variant_label(variant: Variant) -> &'static str {
    match variant {
        Variant::IdolTurbo => "IdolTurbo",
        Variant::Idol => "Idol",
        Variant::TripoSplat => "TripoSplat",
    }
}

fn get_format_label(format: Format) -> &'static str {
    match format {
        Format::Int8 => "Int8",
        Format::Nvfp4 => "Nvfp4",
        Format::Nf3 => "Nf3",
        _ => unreachable!("Model::with_quant rejects {format}"),
    }
}
