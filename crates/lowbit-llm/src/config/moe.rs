//! Reads the config keys that all mixture-of-experts (MoE) families share.

use lowbit_compute::{MlpActivation, Routing};
use lowbit_formats::{ConfigReader, Result};

use super::decoder_config::DecoderConfig;
use crate::spec::MoeSpec;

/// Reads gated experts with normalized softmax routing and no shared expert. `size_key` gives an expert's intermediate
/// size.
pub fn read_moe(config: &DecoderConfig, size_key: &str) -> Result<MoeSpec> {
    let reader = &config.reader;
    let expert_count = match reader.get_size("n_routed_experts")?.or(reader.get_size("num_experts")?) {
        Some(expert_count) => expert_count,
        None => config.require_size("num_local_experts")?,
    };
    let routing = Routing::new(config.require_size("num_experts_per_tok")?);
    validate_routing(reader, &routing, expert_count)?;

    let activation = MlpActivation::Gated(config.read_activation()?);
    Ok(MoeSpec::new(expert_count, config.require_size(size_key)?, activation, routing))
}

/// The values that a family's config class uses for the absent keys of sigmoid routing.
#[derive(Clone, Copy)]
pub struct SigmoidRoutingDefaults {
    pub group_count: usize,
    pub top_k_group_count: usize,
    pub routed_scaling_factor: f64,
}

impl SigmoidRoutingDefaults {
    pub const UNGROUPED: Self = Self { group_count: 1, top_k_group_count: 1, routed_scaling_factor: 1.0 };
}

/// Reads gated experts with DeepSeek-V3's routing: sigmoid scores, a selection bias and groups of experts.
pub fn read_sigmoid_moe(config: &DecoderConfig, defaults: SigmoidRoutingDefaults) -> Result<MoeSpec> {
    let reader = &config.reader;
    reader.require_default("scoring_func", "sigmoid")?;
    reader.require_default("topk_method", "noaux_tc")?;

    let moe = read_moe(config, "moe_intermediate_size")?;
    let scaling_factor = reader.get_positive_float("routed_scaling_factor")?.unwrap_or(defaults.routed_scaling_factor);
    let routing = Routing {
        is_sigmoid: true,
        group_count: reader.get_size("n_group")?.unwrap_or(defaults.group_count),
        top_k_group_count: reader.get_size("topk_group")?.unwrap_or(defaults.top_k_group_count),
        normalizes_weights: reader.get("norm_topk_prob")?.unwrap_or(true),
        routed_scaling_factor: scaling_factor as f32,
        ..moe.routing
    };
    validate_routing(reader, &routing, moe.expert_count)?;
    Ok(MoeSpec { routing, has_selection_bias: true, ..moe })
}

/// Checks that `routing` can select its experts from `expert_count` experts.
fn validate_routing(reader: &ConfigReader, routing: &Routing, expert_count: usize) -> Result<()> {
    let &Routing { experts_per_token, group_count, top_k_group_count, .. } = routing;
    if !expert_count.is_multiple_of(group_count) || top_k_group_count > group_count {
        return Err(reader.make_error(format!(
            "n_group {group_count} must divide the {expert_count} experts and be at least topk_group \
             {top_k_group_count}"
        )));
    }
    let candidate_count = expert_count / group_count * top_k_group_count;
    if candidate_count < experts_per_token {
        let message = format!("num_experts_per_tok is {experts_per_token}, but only {candidate_count} can be selected");
        return Err(reader.make_error(message));
    }
    Ok(())
}
