//! GLM-4.7-Flash: DeepSeek-V3 with other defaults. Its GGUF files are read as DeepSeek-V3's.

use lowbit_formats::{ConfigReader, Result};

use super::{deepseek_v3, llama};
use crate::config::{DecoderConfig, Defaults, Family};
use crate::spec::ModelSpec;

const DEFAULT_ROUTED_SCALING_FACTOR: f64 = 1.8;
const DEFAULT_GROUP_COUNT: usize = 1;
const DENSE_LAYER_COUNT: usize = 1;

pub const FAMILY: Family = Family {
    model_type: "glm4_moe_lite",
    class_name: "Glm4MoeLiteForCausalLM",
    defaults: Defaults { max_position_embeddings: 202_752, norm_epsilon: 1e-5, ..llama::DEFAULTS },
    build_spec,
    ..deepseek_v3::FAMILY
};

fn build_spec(config: &DecoderConfig) -> Result<ModelSpec> {
    let mut values = config.reader.values.clone();
    values.entry("routed_scaling_factor").or_insert(DEFAULT_ROUTED_SCALING_FACTOR.into());
    values.entry("n_group").or_insert(DEFAULT_GROUP_COUNT.into());
    values.entry("topk_group").or_insert(DEFAULT_GROUP_COUNT.into());
    values.entry("first_k_dense_replace").or_insert(DENSE_LAYER_COUNT.into());
    let reader = ConfigReader { values: &values, ..config.reader };
    (deepseek_v3::FAMILY.build_spec)(&DecoderConfig { reader, ..*config })
}
