//! Lists every GGUF key that could describe a model. Each architecture reads only some of them.

use serde_json::{Value, json};

use super::rope;
use crate::config::{GgufExport, GgufFeature};
use crate::gguf::{LAYER_NORM_EPSILON_KEY, RMS_EPSILON_KEY, SIGMOID_GATING};
use crate::spec::{FeedForward, GqaSpec, LayerSpec, MlaSpec, ModelSpec, MoeSpec, RecurrentSpec, TokenMixer};

/// Metadata entries whose keys omit the architecture prefix.
pub type MetadataEntries = Vec<(&'static str, Value)>;

pub fn list_entries(spec: &ModelSpec, export: GgufExport) -> MetadataEntries {
    let mut entries = list_model_entries(spec, export);
    entries.extend(rope::list_entries(spec, export));
    entries.extend(list_feed_forward_entries(spec));

    // The keys without a suffix describe a full-attention layer, if there is one.
    let attention_layers = spec.iter_token_mixers().filter(|mixer| !mixer.is_recurrent());
    match attention_layers.min_by_key(|mixer| mixer.get_sliding_window().is_some()) {
        Some(TokenMixer::Gqa(gqa)) => entries.extend(list_gqa_entries(spec, gqa, export)),
        Some(TokenMixer::Mla(mla)) => entries.extend(list_mla_entries(spec, mla)),
        Some(TokenMixer::Recurrent(_)) | None => {}
    }
    if let Some(TokenMixer::Recurrent(recurrent)) = spec.iter_token_mixers().find(|mixer| mixer.is_recurrent()) {
        entries.extend(list_recurrent_entries(spec, recurrent));
    }
    entries
}

/// Returns an array with a value for each layer.
fn map_layers<T: Into<Value>>(spec: &ModelSpec, get_value: impl Fn(&LayerSpec) -> T) -> Value {
    spec.layers.iter().map(get_value).collect()
}

/// Returns the size that all layers have, or else an array with each layer's.
fn map_layer_sizes(spec: &ModelSpec, get_size: impl Fn(&LayerSpec) -> usize) -> Value {
    let first_size = get_size(&spec.layers[0]);
    if spec.layers.iter().all(|layer| get_size(layer) == first_size) {
        json!(first_size)
    } else {
        map_layers(spec, get_size)
    }
}

fn get_gqa(layer: &LayerSpec) -> Option<&GqaSpec> {
    match layer.get_token_mixer()? {
        TokenMixer::Gqa(gqa) => Some(gqa),
        TokenMixer::Mla(_) | TokenMixer::Recurrent(_) => None,
    }
}

fn list_model_entries(spec: &ModelSpec, export: GgufExport) -> MetadataEntries {
    let logit_scale =
        if export.has_feature(GgufFeature::LogitDivisor) { spec.logit_scale.recip() } else { spec.logit_scale };
    let mut mixers = spec.layers.iter().flat_map(|layer| &layer.token_mixer);
    let mut entries = vec![
        ("vocab_size", json!(spec.vocab_size)),
        ("block_count", json!(spec.layers.len())),
        ("context_length", json!(spec.max_context_length)),
        ("embedding_length", json!(spec.hidden_size)),
        ("embedding_length_per_layer_input", json!(spec.per_layer_embedding.map_or(0, |embedding| embedding.size))),
        (RMS_EPSILON_KEY, json!(spec.final_norm.epsilon)),
        (LAYER_NORM_EPSILON_KEY, json!(spec.final_norm.epsilon)),
        ("embedding_scale", json!(spec.embedding_multiplier)),
        ("residual_scale", json!(mixers.next().map_or(1.0, |sublayer| sublayer.residual_multiplier))),
        ("logit_scale", json!(logit_scale)),
    ];
    entries.extend(spec.logit_soft_cap.map(|cap| ("final_logit_softcapping", json!(cap))));
    if let Some(connection) = spec.hyper_connection {
        entries.push(("hyper_connection.count", json!(connection.stream_count)));
        entries.push(("hyper_connection.low_rank", json!(connection.rank)));
    }
    entries
}

fn list_gqa_entries(spec: &ModelSpec, gqa: &GqaSpec, export: GgufExport) -> MetadataEntries {
    // A KV head count of 0 marks a layer without attention, except beside the gated delta rule.
    let get_kv_head_count = |layer: &LayerSpec| match layer.get_token_mixer() {
        Some(TokenMixer::Recurrent(RecurrentSpec::GatedDelta(_))) => gqa.kv_head_count,
        _ => get_gqa(layer).map_or(0, |gqa| gqa.kv_head_count),
    };
    let layers = spec.layers.iter().filter_map(get_gqa);
    let mut entries = vec![
        ("attention.head_count", json!(gqa.head_count)),
        ("attention.head_count_kv", map_layer_sizes(spec, get_kv_head_count)),
        ("attention.key_length", json!(gqa.head_dim)),
        ("attention.value_length", json!(gqa.head_dim)),
        ("attention.scale", json!(gqa.softmax_scale)),
        ("attention.shared_kv_layers", json!(layers.clone().filter(|gqa| gqa.kv_source_layer.is_some()).count())),
    ];
    if let Some(scaling) = gqa.query_scaling {
        entries.push(("attention.temperature_scale", json!(scaling.beta)));
    }
    if let Some(indexer) = gqa.indexer {
        entries.extend([
            ("attention.indexer.head_count", json!(indexer.head_count)),
            ("attention.indexer.key_length", json!(indexer.head_dim)),
            ("attention.indexer.top_k", json!(indexer.top_k * indexer.block_size)),
            ("attention.compress_ratios", map_layers(spec, |layer| get_gqa(layer).map_or(0, |_| indexer.block_size))),
        ]);
    }

    let sliding_layer = layers.clone().find(|gqa| gqa.sliding_window.is_some());
    if let Some(sliding) = sliding_layer.filter(|_| export.has_feature(GgufFeature::SlidingWindows)) {
        let is_sliding = |layer: &LayerSpec| get_gqa(layer).is_some_and(|gqa| gqa.sliding_window.is_some());
        entries.extend([
            ("attention.sliding_window", json!(sliding.sliding_window)),
            ("attention.sliding_window_pattern", map_layers(spec, is_sliding)),
            ("attention.key_length_swa", json!(sliding.head_dim)),
            ("attention.value_length_swa", json!(sliding.head_dim)),
        ]);
    }
    entries
}

/// llama.cpp runs latent attention as multi-query attention whose key is the latent followed by the RoPE key.
fn list_mla_entries(spec: &ModelSpec, mla: &MlaSpec) -> MetadataEntries {
    let mut entries = vec![
        ("attention.head_count", json!(mla.head_count)),
        ("attention.head_count_kv", json!(1)),
        ("attention.q_lora_rank", json!(mla.q_lora_rank.unwrap_or(0))),
        ("attention.kv_lora_rank", json!(mla.kv_lora_rank)),
        ("attention.key_length", json!(mla.kv_lora_rank + mla.qk_rope_head_dim)),
        ("attention.value_length", json!(mla.kv_lora_rank)),
        ("attention.key_length_mla", json!(mla.qk_nope_head_dim + mla.qk_rope_head_dim)),
        ("attention.value_length_mla", json!(mla.v_head_dim)),
    ];
    if let Some(indexer) = mla.indexer {
        let has_indexer = |layer: &LayerSpec| matches!(layer.get_token_mixer(), Some(TokenMixer::Mla(mla)) if mla.get_own_indexer().is_some());
        entries.extend([
            ("attention.indexer.head_count", json!(indexer.head_count)),
            ("attention.indexer.key_length", json!(indexer.head_dim)),
            ("attention.indexer.top_k", json!(indexer.top_k)),
            ("attention.indexer.types", map_layers(spec, has_indexer)),
        ]);
    }
    entries
}

fn list_recurrent_entries(spec: &ModelSpec, recurrent: &RecurrentSpec) -> MetadataEntries {
    let width = recurrent.get_convolution().shape.width;
    let Some(shape) = recurrent.get_scan_shape() else { return vec![("shortconv.l_cache", json!(width))] };
    let is_recurrent = |layer: &LayerSpec| layer.get_token_mixer().is_some_and(TokenMixer::is_recurrent);
    vec![
        ("ssm.conv_kernel", json!(width)),
        ("ssm.state_size", json!(shape.key_head_dim)),
        ("ssm.group_count", json!(shape.key_head_count)),
        ("ssm.time_step_rank", json!(shape.value_head_count)),
        ("ssm.inner_size", json!(shape.compute_value_size())),
        ("attention.recurrent_layers", map_layers(spec, is_recurrent)),
    ]
}

fn list_feed_forward_entries(spec: &ModelSpec) -> MetadataEntries {
    let dense_size = spec.iter_feed_forwards().find_map(|network| match network {
        FeedForward::Dense(mlp) => Some(mlp.intermediate_size),
        FeedForward::Moe(_) => None,
    });
    // The size of an expert stands in for that of the dense MLP, if the model has none.
    let get_size = |layer: &LayerSpec| match layer.get_feed_forward() {
        None => 0,
        Some(FeedForward::Dense(mlp)) => mlp.intermediate_size,
        Some(FeedForward::Moe(MoeSpec { branch_norm: Some(_), shared_expert: Some(mlp), .. })) => mlp.intermediate_size,
        Some(FeedForward::Moe(moe)) => dense_size.unwrap_or(moe.intermediate_size),
    };
    let mut entries = vec![("feed_forward_length", map_layer_sizes(spec, get_size))];
    match spec.find_moe() {
        Some(moe) => entries.extend(list_moe_entries(spec, moe)),
        // Granite 4 stores its dense MLP as a shared expert.
        None => entries.extend(dense_size.map(|size| ("expert_shared_feed_forward_length", json!(size)))),
    }
    entries
}

fn list_moe_entries(spec: &ModelSpec, moe: &MoeSpec) -> MetadataEntries {
    let routing = &moe.routing;
    let shared_size = moe.shared_expert.map_or(0, |mlp| mlp.intermediate_size);
    let mut entries = vec![
        ("expert_count", json!(moe.expert_count)),
        ("expert_used_count", json!(routing.experts_per_token)),
        ("expert_feed_forward_length", json!(moe.intermediate_size)),
    ];
    if shared_size > 0 {
        entries.push(("expert_shared_feed_forward_length", json!(shared_size)));
    }
    entries.extend(moe.latent.map(|latent| ("moe_latent_size", json!(latent.size))));
    if routing.is_sigmoid {
        let dense_layer_count = spec.iter_feed_forwards().take_while(|network| network.get_moe().is_none()).count();
        entries.extend([
            ("expert_gating_func", json!(SIGMOID_GATING)),
            ("expert_shared_count", json!(shared_size.div_ceil(moe.intermediate_size))),
            ("expert_weights_norm", json!(routing.normalizes_weights)),
            ("expert_weights_scale", json!(routing.routed_scaling_factor)),
            ("leading_dense_block_count", json!(dense_layer_count)),
        ]);
    }
    if routing.top_k_group_count < routing.group_count {
        entries.push(("expert_group_count", json!(routing.group_count)));
        entries.push(("expert_group_used_count", json!(routing.top_k_group_count)));
    }
    entries
}
