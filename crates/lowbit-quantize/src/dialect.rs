//! The NVFP4 checkpoint layouts of other engines. The `export` module writes them.

use std::fmt;

use lowbit_formats::format::nvfp4;
use lowbit_formats::{Format, gguf};
use lowbit_llm::{ModelSpec, Tensor, TensorKind, TensorRole};

/// The families whose feed-forward tensor scales llama.cpp b9222 loads and then never applies.
const GGUF_MODEL_TYPES_WITHOUT_MLP_SCALES: [&str; 4] = ["granite", "granitemoe", "granitemoehybrid", "qwen2"];

/// Another engine's checkpoint layout for NVFP4.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// NVIDIA ModelOpt's safetensors layout, for TensorRT-LLM and vLLM.
    ModelOpt,
    /// llm-compressor's safetensors layout, for vLLM and transformers.
    CompressedTensors,
    /// A GGUF file, for llama.cpp.
    Gguf,
}

impl fmt::Display for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ModelOpt => "modelopt",
            Self::CompressedTensors => "compressed-tensors",
            Self::Gguf => "gguf",
        })
    }
}

impl Dialect {
    /// Whether an engine that reads this dialect silently ignores the tensor scale of `matrix`, which must then be 1.
    ///
    /// With a tensor scale of 1, the block scales of small weights are subnormal E4M3 values, which are less precise.
    /// Every other matrix therefore keeps its own tensor scale.
    pub fn requires_unit_tensor_scale(self, spec: &ModelSpec, matrix: &Tensor) -> bool {
        let is_expert = matrix.kind == TensorKind::Expert;
        match self {
            Self::ModelOpt => false,
            // transformers 5.27 does not pass `weight_global_scale` when it dequantizes routed experts.
            Self::CompressedTensors => is_expert,
            Self::Gguf => {
                let is_feed_forward = is_expert || matches!(matrix.id.role, TensorRole::Mlp(_));
                !spec.has_gguf_tensor_scale(matrix)
                    || (is_feed_forward && GGUF_MODEL_TYPES_WITHOUT_MLP_SCALES.contains(&&spec.model_type[..]))
            }
        }
    }

    /// Returns the reason why this dialect cannot store a matrix of `column_count` columns as NVFP4, if there is one.
    pub fn find_width_violation(self, column_count: usize) -> Option<&'static str> {
        match self {
            Self::Gguf => {
                (!gguf::is_writable(Format::Nvfp4, column_count)).then_some("its width is not a multiple of 64")
            }
            Self::ModelOpt | Self::CompressedTensors => {
                (!column_count.is_multiple_of(nvfp4::BLOCK.weight_count)).then_some("its width is not a multiple of 16")
            }
        }
    }
}
