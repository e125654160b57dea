//! The tensor names and the `quantization_config` of each checkpoint dialect that lowbit writes.
//!
//! NVFP4 uses the layout of NVIDIA ModelOpt. lowbit's own checkpoints extend that convention to the other formats.

use std::collections::BTreeMap;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::Format;
use crate::format::nvfp4;

/// The checkpoint format version that this release writes. It reads this version and every earlier one.
pub const FORMAT_VERSION: u64 = 1;

/// The file in which ModelOpt duplicates its `quantization_config`.
pub const MODELOPT_FILE: &str = "hf_quant_config.json";
/// The file that identifies a kquant checkpoint, whose NF3 tensors resemble lowbit's but use other scales and levels.
pub const KQUANT_FILE: &str = "kquant_config.json";
/// The file that lists the matrices whose rows went through a Hadamard transform before they were quantized.
pub const HADAMARD_FILE: &str = "hadamard_packing.json";

// The suffixes that follow a module's name in its tensor names.
pub(super) const WEIGHT: &str = "weight";
pub(super) const WEIGHT_PACKED: &str = "weight_packed";
pub(super) const QWEIGHT: &str = "qweight";
pub(super) const WEIGHT_SCALE: &str = "weight_scale";
pub(super) const WEIGHT_SCALE_2: &str = "weight_scale_2";
pub(super) const WEIGHT_GLOBAL_SCALE: &str = "weight_global_scale";
pub(super) const INPUT_SCALE: &str = "input_scale";
pub(super) const INPUT_GLOBAL_SCALE: &str = "input_global_scale";

const NVFP4_GROUP_SIZE: usize = nvfp4::BLOCK.weight_count;

/// Returns the suffix of a quantized format's block scale tensor in a lowbit checkpoint.
pub(super) fn get_block_scale_suffix(format: Format) -> String {
    match format {
        Format::BlockQuant(_) => format!("{WEIGHT_SCALE}_{format}"),
        _ => WEIGHT_SCALE.into(),
    }
}

/// Returns the dtype of a quantized format's block scale tensor in a lowbit checkpoint.
pub(super) fn get_block_scale_dtype(format: Format) -> Dtype {
    match format {
        Format::Int8 => Dtype::F16,
        Format::BlockQuant(_) => Dtype::U8,
        _ => Dtype::F8_E4M3,
    }
}

/// Maps the index of each layer that has NF3 experts to its experts' bit widths: 4 for NVFP4 and 3 for NF3.
pub type BitMap = BTreeMap<usize, Vec<u8>>;

/// Builds the `quantization_config` of a lowbit checkpoint whose decoder is in `format`, except for any NF3 experts in
/// `bit_map`.
pub fn build_quantization_config(format: Format, bit_map: &BitMap) -> Value {
    // The method is not `modelopt`, because an engine that relied on that name would misread the Int8 embeddings.
    let mut config = json!({
        "quant_method": "lowbit",
        "format_version": FORMAT_VERSION,
        "quant_algo": format.to_string().to_uppercase(),
        "group_size": format.block_layout().weight_count,
        "producer": { "name": "lowbit", "version": env!("CARGO_PKG_VERSION") },
    });
    if !bit_map.is_empty() {
        config["hybrid_bit_map"] = json!(bit_map);
    }
    config
}

/// The tool whose naming convention a checkpoint's NVFP4 tensors follow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Producer {
    /// NVIDIA ModelOpt. lowbit's own checkpoints use the same names.
    #[default]
    ModelOpt,
    /// compressed-tensors, which stores the reciprocal of each tensor scale.
    CompressedTensors,
}

/// The way that a written checkpoint stores NVFP4. lowbit's own checkpoints use the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Nvfp4Scheme {
    /// The naming convention.
    pub producer: Producer,
    /// Whether each matrix has an input scale, which makes engines quantize its activations to NVFP4 too (W4A4).
    pub has_input_scales: bool,
}

/// A producer's tensor name suffixes for an NVFP4 matrix.
pub(super) struct Nvfp4TensorNames {
    pub codes: &'static str,
    pub tensor_scale: &'static str,
    pub input_scale: &'static str,
    /// The shape of the tensor scale and the input scale.
    pub scalar_shape: &'static [usize],
}

impl Nvfp4Scheme {
    pub(super) fn get_tensor_names(self) -> Nvfp4TensorNames {
        match self.producer {
            Producer::ModelOpt => Nvfp4TensorNames {
                codes: WEIGHT,
                tensor_scale: WEIGHT_SCALE_2,
                input_scale: INPUT_SCALE,
                scalar_shape: &[],
            },
            Producer::CompressedTensors => Nvfp4TensorNames {
                codes: WEIGHT_PACKED,
                tensor_scale: WEIGHT_GLOBAL_SCALE,
                input_scale: INPUT_GLOBAL_SCALE,
                scalar_shape: &[1],
            },
        }
    }

    /// Returns the bytes that the producer stores for the per-tensor multiplier `scale`.
    pub(super) fn encode_scale(self, scale: f32) -> [u8; 4] {
        let stored_value = if self.producer == Producer::CompressedTensors { scale.recip() } else { scale };
        stored_value.to_le_bytes()
    }

    /// Builds the `quantization_config` that the producer writes if it leaves `ignored_modules` unquantized.
    pub fn build_quantization_config(self, ignored_modules: &[&str]) -> Value {
        match self.producer {
            Producer::ModelOpt => self.build_modelopt_section(ignored_modules),
            Producer::CompressedTensors => self.build_compressed_tensors_section(ignored_modules),
        }
    }

    /// Builds the contents of [`MODELOPT_FILE`], or returns `None` if the producer does not write that file.
    pub fn build_modelopt_config(self, ignored_modules: &[&str]) -> Option<Value> {
        if self.producer != Producer::ModelOpt {
            return None;
        }
        let config = self.build_modelopt_section(ignored_modules);
        let quantization = json!({
            "quant_algo": config["quant_algo"], "kv_cache_quant_algo": null,
            "group_size": config["group_size"], "exclude_modules": ignored_modules,
        });
        Some(json!({"producer": config["producer"], "quantization": quantization}))
    }

    fn build_modelopt_section(self, ignored_modules: &[&str]) -> Value {
        let quantization_args =
            json!({"dynamic": false, "num_bits": 4, "type": "float", "group_size": NVFP4_GROUP_SIZE});
        let mut group = json!({"weights": quantization_args, "targets": ["Linear"]});
        if self.has_input_scales {
            group["input_activations"] = quantization_args;
        }
        json!({
            "quant_method": "modelopt",
            "quant_algo": if self.has_input_scales { "NVFP4" } else { "W4A16_NVFP4" },
            "group_size": NVFP4_GROUP_SIZE,
            "config_groups": {"group_0": group},
            "ignore": ignored_modules,
            // The version is the ModelOpt release whose output this matches, with a suffix that identifies lowbit.
            "producer": {"name": "modelopt", "version": concat!("0.49.0+lowbit.", env!("CARGO_PKG_VERSION"))},
        })
    }

    fn build_compressed_tensors_section(self, ignored_modules: &[&str]) -> Value {
        const FORMAT_NAME: &str = "nvfp4-pack-quantized";
        let build_quantization_args = |dynamic: Value, observer: &str| {
            json!({
                "num_bits": 4, "type": "float", "symmetric": true, "strategy": "tensor_group",
                "group_size": NVFP4_GROUP_SIZE, "scale_dtype": "torch.float8_e4m3fn",
                "dynamic": dynamic, "observer": observer,
            })
        };
        let input_args = self.has_input_scales.then(|| build_quantization_args("local".into(), "static_minmax"));
        let group = json!({
            "format": FORMAT_NAME,
            "targets": ["Linear"],
            "weights": build_quantization_args(false.into(), "memoryless_minmax"),
            "input_activations": input_args,
            "output_activations": null,
        });
        json!({
            "quant_method": "compressed-tensors", "version": "0.20.1", "quantization_status": "compressed",
            "format": FORMAT_NAME, "config_groups": {"group_0": group}, "ignore": ignored_modules,
            "kv_cache_scheme": null, "global_compression_ratio": null,
            "sparsity_config": {}, "moe_sparsity_config": null, "transform_config": {},
        })
    }
}
