//! Finds a setting in which the spec of an exported file differs from that of its source.
//!
//! The specs are compared in their `Debug` form, so that a field that is added to them later cannot be overlooked.

use lowbit_compute::{RopeStyle, ValueHeadOrder};

use crate::config::{GgufExport, GgufFeature};
use crate::spec::{FeedForward, ModelSpec, RecurrentSpec, TokenMixer};

/// GGUF stores floats in 32 bits, and the import derives some settings from them.
const RELATIVE_TOLERANCE: f64 = 1e-6;
/// A RoPE frequency below this is as good as 0.
const ABSOLUTE_TOLERANCE: f64 = 1e-25;

/// The fields of a spec whose settings have a better description, in order of precedence.
const FIELD_DESCRIPTIONS: [(&str, &str); 7] = [
    ("sliding_window", "a sliding_window shorter than the context; lower max_position_embeddings to the window"),
    ("rope", "this model's RoPE scaling, or its layers without RoPE"),
    ("rope_style", "this model's rope_interleave"),
    ("softmax_scale", "this model's scale on attention scores"),
    ("activation", "this model's hidden_act"),
    ("normalizes_weights", "an MoE without norm_topk_prob"),
    ("ngram_embedding", "an exported model with n-gram embeddings (ple_layer_ids)"),
];

/// Describes the first setting of `source` that `file` does not have.
pub fn find_changed_setting(source: &ModelSpec, file: &ModelSpec, export: GgufExport) -> Option<String> {
    let source_text = format!("{:#?}", normalize_spec(source, export));
    let file_text = format!("{:#?}", normalize_spec(file, export));

    // The names of the enclosing fields and variants, with one element for each level of indentation.
    let mut path = Vec::new();
    for (source_line, file_line) in source_text.lines().zip(file_text.lines()) {
        let source_value = source_line.trim_start();
        path.truncate((source_line.len() - source_value.len()) / 4);
        path.push(source_value);
        if !are_lines_equal(source_line, file_line) {
            return Some(describe_setting(&path));
        }
    }
    None
}

fn are_lines_equal(left: &str, right: &str) -> bool {
    let parse_float = |line: &str| {
        let number = line.rsplit(' ').next()?.trim_end_matches(',');
        number.parse::<f64>().ok().filter(|_| number.parse::<u64>().is_err())
    };
    let is_close =
        |(left, right): (f64, f64)| (left - right).abs() <= RELATIVE_TOLERANCE * left.abs() + ABSOLUTE_TOLERANCE;
    left == right || parse_float(left).zip(parse_float(right)).is_some_and(is_close)
}

/// `path` has the line that differs, after the lines that enclose it.
fn describe_setting(path: &[&str]) -> String {
    let has_name = |name| path.iter().flat_map(|line| line.split([':', ' ', '('])).any(|word| word == name);
    if let Some((_, description)) = FIELD_DESCRIPTIONS.into_iter().find(|&(name, _)| has_name(name)) {
        return description.into();
    }
    let field = path.iter().rev().find_map(|line| line.split_once(':'));
    match field {
        Some(("body", _)) => "this model's order of dense layers and MoE layers".into(),
        Some((name, _)) => format!("this model's {name}"),
        None => "this model's layers".into(),
    }
}

/// Removes the differences that do not change the logits, or that the exported tensors make up for.
fn normalize_spec(spec: &ModelSpec, export: GgufExport) -> ModelSpec {
    let mut spec = ModelSpec {
        model_type: String::new(),
        has_tied_embeddings: false,
        mtp_layer_count: 0,
        mtp: None,
        max_context_length: 0,
        ..spec.clone()
    };
    for layer in &mut spec.layers {
        if let Some(sublayer) = &mut layer.token_mixer {
            normalize_token_mixer(&mut sublayer.body, export);
        }
        if let Some(sublayer) = &mut layer.feed_forward
            && let FeedForward::Moe(moe) = &mut sublayer.body
            && moe.routing.top_k_group_count == moe.routing.group_count
        {
            moe.routing.group_count = 1;
            moe.routing.top_k_group_count = 1;
        }
    }
    spec
}

fn normalize_token_mixer(mixer: &mut TokenMixer, export: GgufExport) {
    match mixer {
        TokenMixer::Gqa(gqa) => {
            gqa.rope_style = RopeStyle::Neox;
            gqa.rope.iter_mut().for_each(|rope| rope.max_context_length = 0);
            if export.has_feature(GgufFeature::QueryScaleInNorm) {
                gqa.softmax_scale = 1.0;
                gqa.qk_norm = gqa.qk_norm.map(|norm| norm.to_unweighted());
            }
        }
        TokenMixer::Mla(mla) => mla.rope.max_context_length = 0,
        TokenMixer::Recurrent(RecurrentSpec::GatedDelta(delta)) => delta.head_order = ValueHeadOrder::Grouped,
        TokenMixer::Recurrent(_) => {}
    }
}
