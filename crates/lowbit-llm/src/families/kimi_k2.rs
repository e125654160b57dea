//! Kimi K2, which is DeepSeek-V3 under another `model_type`, and its multimodal releases from K2.5 on.

use super::deepseek_v3;
use crate::config::{Family, Wrapper};

pub const FAMILY: Family = Family { model_type: "kimi_k2", ..deepseek_v3::FAMILY };

pub const WRAPPER: Wrapper = Wrapper {
    model_type: "kimi_k25",
    class_names: &["KimiK25ForConditionalGeneration", "Kimi_K25ForConditionalGeneration"],
    text_families: &[&deepseek_v3::FAMILY, &FAMILY],
    default_sizes: &[],
    has_tied_embeddings: true,
};
