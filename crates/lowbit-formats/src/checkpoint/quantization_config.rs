//! Reads and validates the `quantization_config` of each supported producer.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};

use super::dialect::{BitMap, FORMAT_VERSION, KQUANT_FILE, MODELOPT_FILE};
use super::integer::IntegerLayout;
use crate::files::{CONFIG_FILE, read_optional_json};
use crate::format::nvfp4;
use crate::{Error, InFile, Result};

const MODELOPT_ALGORITHMS: [&str; 8] =
    ["NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "MXFP4", "MIXED_PRECISION"];
/// A key that contains one of these substrings enables a transform that lowbit does not implement.
const UNSUPPORTED_KEY_PATTERNS: [&str; 7] =
    ["rotat", "hadamard", "transform_", "sparsity_config", "pre_quant_scale", "nf3_levels", "use_rms_norm"];
/// The JSON pointers of the settings in `config.json`. A multimodal model may have them in its text model's config.
const CONFIG_POINTERS: [&str; 3] = ["/text_config/quantization_config", "/quantization_config", "/quantization"];
const DEFAULT_FP8_BLOCK_SHAPE: BlockShape = BlockShape { height: 128, width: 128 };

/// The shape of a block of weights that share a scale.
#[derive(Clone, Copy, Debug)]
pub(super) struct BlockShape {
    /// The number of rows.
    pub height: usize,
    /// The number of columns.
    pub width: usize,
}

/// The settings of a checkpoint with packed integer weights.
#[derive(Clone, Copy, Debug)]
pub(super) struct IntegerScheme {
    pub layout: IntegerLayout,
    /// The declared number of columns that share a scale. A module may have another.
    pub group_size: Option<usize>,
    /// Whether every packed matrix must have a tensor of zero points.
    pub requires_zero_points: bool,
}

/// The quantization settings that cannot be inferred from a checkpoint's tensors.
#[derive(Debug)]
pub struct QuantizationConfig {
    /// The bit width of each expert. It is empty unless the checkpoint is an NVFP4/NF3 hybrid.
    pub bit_map: BitMap,
    /// The block shape of block-scaled FP8.
    pub(super) fp8_block_shape: BlockShape,
    /// For a BitNet checkpoint, whether weights are divided by `weight_scale` rather than multiplied by it.
    pub(super) bitnet_scale_is_divisor: Option<bool>,
    pub(super) integer_scheme: Option<IntegerScheme>,
}

impl Default for QuantizationConfig {
    fn default() -> Self {
        Self {
            bit_map: BitMap::new(),
            fp8_block_shape: DEFAULT_FP8_BLOCK_SHAPE,
            bitnet_scale_is_divisor: None,
            integer_scheme: None,
        }
    }
}

impl QuantizationConfig {
    /// Reads the config files in `model_directory`. A scheme that would be dequantized incorrectly is an error.
    pub fn read(model_directory: &Path) -> Result<Self> {
        let kquant_path = model_directory.join(KQUANT_FILE);
        if kquant_path.exists() {
            return Err(Error::file(kquant_path, "kquant's dialect of NF3 is not supported"));
        }

        let mut config = Self::default();
        config.merge_file(&model_directory.join(CONFIG_FILE), &CONFIG_POINTERS)?;
        config.merge_file(&model_directory.join(MODELOPT_FILE), &["/quantization"])?;
        Ok(config)
    }

    /// Merges the objects at `pointers` in the JSON file at `path`, if the file exists.
    fn merge_file(&mut self, path: &Path, pointers: &[&str]) -> Result<()> {
        let json = read_optional_json::<Value>(path)?.unwrap_or_default();
        for settings in
            pointers.iter().filter_map(|pointer| json.pointer(pointer)).filter(|settings| !settings.is_null())
        {
            self.merge_settings(settings).in_file(path)?;
        }
        Ok(())
    }

    fn merge_settings(&mut self, settings: &Value) -> Result<(), String> {
        let mut block_size = &settings["weight_block_size"];
        match settings["quant_method"].as_str() {
            Some("lowbit") if !matches!(settings["format_version"].as_u64(), Some(1..=FORMAT_VERSION)) => {
                let version = &settings["format_version"];
                return Err(format!("format_version is {version}, but this release reads up to {FORMAT_VERSION}"));
            }
            Some("lowbit" | "fp8" | "mxfp8" | "mxfp4") => {}
            Some("modelopt" | "modelopt_mixed") => check_modelopt_settings(settings)?,
            None if settings.get("quant_algo").is_some() => check_modelopt_settings(settings)?,
            // MLX writes no `quant_method`.
            None if settings.get("bits").is_some() => {
                get_choice(settings, "mode", "affine", &["nvfp4", "mxfp4", "mxfp8"])?;
            }
            Some("compressed-tensors") => {
                for group in iter_object_values(&settings["config_groups"]).filter(|group| !group["weights"].is_null())
                {
                    let scheme = &group["weights"];
                    let format = group["format"].as_str().or(settings["format"].as_str());
                    self.merge_compressed_tensors_scheme(scheme, format)
                        .map_err(|message| format!("weights' {message}"))?;
                    if !scheme["block_structure"].is_null() {
                        block_size = &scheme["block_structure"];
                    }
                }
            }
            Some("gptq") => self.integer_scheme = Some(read_gptq_scheme(settings)?),
            Some("awq") => self.integer_scheme = Some(read_awq_scheme(settings)?),
            Some("bitnet") => {
                get_choice(settings, "quantization_mode", "offline", &["offline"])?;
                let linear_class = get_choice(settings, "linear_class", "bitlinear", &["bitlinear", "autobitlinear"])?;
                self.bitnet_scale_is_divisor = Some(linear_class == "bitlinear");
            }
            _ => {
                return Err(format!(
                    "quant_method {} is not supported; the supported methods are modelopt, compressed-tensors, fp8, \
                     mxfp4, gptq, awq, bitnet, lowbit and MLX's float modes",
                    settings["quant_method"]
                ));
            }
        }
        reject_unsupported_transforms(settings)?;

        if !block_size.is_null() {
            self.fp8_block_shape = match <[usize; 2]>::deserialize(block_size) {
                Ok([height, width]) if height > 0 && width > 0 => BlockShape { height, width },
                _ => return Err(format!("the block size {block_size} must be two positive integers")),
            };
        }
        if let Some(bit_map) = settings.get("hybrid_bit_map") {
            self.bit_map =
                serde_json::from_value(bit_map.clone()).map_err(|error| format!("hybrid_bit_map: {error}"))?;
        }
        Ok(())
    }

    /// Merges the weight `scheme` of one config group, whose tensors are stored in `format`.
    fn merge_compressed_tensors_scheme(&mut self, scheme: &Value, format: Option<&str>) -> Result<(), String> {
        let supported_type = if format == Some("pack-quantized") { "int" } else { "float" };
        if get_choice(scheme, "type", "int", &[supported_type])? == "int" {
            let is_asymmetric = scheme["symmetric"] == false;
            let requires_zero_points =
                is_asymmetric && self.integer_scheme.is_none_or(|other| other.requires_zero_points);
            let integer_scheme = read_integer_scheme(scheme, IntegerLayout::CompressedTensors, "num_bits")?;
            self.integer_scheme = Some(IntegerScheme { requires_zero_points, ..integer_scheme });
        }
        Ok(())
    }
}

fn read_gptq_scheme(settings: &Value) -> Result<IntegerScheme, String> {
    let format_key = if settings["checkpoint_format"].is_null() { "format" } else { "checkpoint_format" };
    let layout = match get_choice(settings, format_key, "gptq", &["gptq", "gptq_v2"])? {
        "gptq" => IntegerLayout::GptqV1,
        _ => IntegerLayout::GptqV2,
    };
    read_integer_scheme(settings, layout, "bits")
}

fn read_awq_scheme(settings: &Value) -> Result<IntegerScheme, String> {
    for format_key in ["version", "format", "checkpoint_format"] {
        get_choice(settings, format_key, "gemm", &["gemm", "GEMM"])?;
    }
    read_integer_scheme(settings, IntegerLayout::Awq, "bits")
}

fn read_integer_scheme(settings: &Value, layout: IntegerLayout, bits_key: &str) -> Result<IntegerScheme, String> {
    let bits = &settings[bits_key];
    let supported = layout.list_bit_widths();
    if !bits.is_null() && !supported.iter().any(|&width| *bits == width) {
        return Err(format!("{bits_key} {bits} is not supported; it must be one of {supported:?}"));
    }
    // A size of -1 means one group per row.
    let group_size = settings["group_size"].as_u64().and_then(|size| usize::try_from(size).ok());
    Ok(IntegerScheme { layout, group_size: group_size.filter(|&size| size > 0), requires_zero_points: true })
}

fn reject_unsupported_transforms(settings: &Value) -> Result<(), String> {
    for (key, value) in settings.as_object().into_iter().flatten() {
        let is_transform = UNSUPPORTED_KEY_PATTERNS.iter().any(|pattern| key.contains(pattern));
        let is_disabled =
            [json!(null), json!(false), json!({}), json!([])].contains(value) || value["format"] == "dense";
        if is_transform && !is_disabled {
            return Err(format!("the quantization setting {key} is not supported"));
        }
    }
    Ok(())
}

/// Checks the top-level scheme and the per-layer schemes of a mixed-precision checkpoint.
fn check_modelopt_settings(settings: &Value) -> Result<(), String> {
    const NVFP4_GROUP_SIZE: usize = nvfp4::BLOCK.weight_count;
    for scheme in std::iter::once(settings).chain(iter_object_values(&settings["quantized_layers"])) {
        let algorithm = get_choice(scheme, "quant_algo", "null", &MODELOPT_ALGORITHMS)?;
        let group_size = &scheme["group_size"];
        if algorithm.ends_with("NVFP4") && !group_size.is_null() && group_size != NVFP4_GROUP_SIZE {
            return Err(format!("group_size {group_size} is not supported; NVFP4 requires {NVFP4_GROUP_SIZE}"));
        }
    }
    Ok(())
}

/// Returns the string `key`, or `default` if it is absent. Either must be one of `supported`.
fn get_choice<'a>(settings: &'a Value, key: &str, default: &'a str, supported: &[&str]) -> Result<&'a str, String> {
    let format_error = |value: &Value| format!("{key} {value} is not supported; it must be {}", supported.join(" or "));
    match &settings[key] {
        Value::Null if supported.contains(&default) => Ok(default),
        Value::Null => Err(format_error(&default.into())),
        value => value.as_str().filter(|value| supported.contains(value)).ok_or_else(|| format_error(value)),
    }
}

fn iter_object_values(object: &Value) -> impl Iterator<Item = &Value> {
    object.as_object().into_iter().flat_map(|object| object.values())
}
