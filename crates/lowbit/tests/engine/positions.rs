//! RoPE and sliding windows, with each form that their config keys can take.

use lowbit::{Phase, Sequence};
use serde_json::json;

use crate::fixtures::{TestDirectory, get_fixture_path};
use crate::support::{
    PRECISE, TOLERANCE, assert_same_bits, compute_max_difference, compute_precise_logits, load_model,
    read_expected_logits,
};

#[test]
fn sliding_window_logits_do_not_depend_on_absolute_position() {
    const VOCAB_SIZE: usize = 64;
    // Through two layers with windows of 4, a token depends on the 6 preceding tokens and their relative positions.
    const RECEPTIVE_FIELD: usize = 6;
    let (token_ids, reference) = read_expected_logits("mistral-window", "logits");
    let directory =
        TestDirectory::from_fixture("mistral-window").with_config(json!({ "max_position_embeddings": 20_000 }));
    let model = load_model(directory.path(), PRECISE);

    for offset in [245, 15_990] {
        let mut sequence = Sequence::default();
        let shifted_ids = [vec![9; offset], token_ids.clone()].concat();
        model.decoder().run_sequence(&mut sequence, &shifted_ids, Phase::Prefill, token_ids.len()).unwrap();
        let start = RECEPTIVE_FIELD * VOCAB_SIZE;
        let difference = compute_max_difference(&sequence.logits()[start..], &reference[start..]);
        assert!(difference < TOLERANCE, "from position {offset}: {difference:e}");
    }
}

#[test]
fn every_form_of_rope_scaling_is_applied() {
    for name in ["llama-bf16", "llama-linear-odd", "qwen2-yarn"] {
        let (token_ids, _) = read_expected_logits(name, "logits");
        let compute_logits = |overrides| {
            compute_precise_logits(TestDirectory::from_fixture(name).with_config(overrides).path(), &token_ids).unwrap()
        };
        let reference = compute_precise_logits(&get_fixture_path(name), &token_ids).unwrap();

        let rope_parameters = TestDirectory::from_fixture(name).read_config()["rope_parameters"].take();
        let mut rope_scaling = rope_parameters.as_object().unwrap().clone();
        let theta = rope_scaling.remove("rope_theta").unwrap();
        let mut legacy_rope_scaling = rope_scaling.clone();
        let rope_type = legacy_rope_scaling.remove("rope_type").unwrap();
        legacy_rope_scaling.insert("type".into(), rope_type);
        for overrides in [
            json!({ "rope_parameters": null, "rope_theta": theta, "rope_scaling": rope_scaling }),
            json!({ "rope_parameters": null, "rope_theta": theta, "rope_scaling": legacy_rope_scaling }),
            json!({ "rope_parameters": { "full_attention": rope_parameters, "sliding_attention": rope_parameters } }),
        ] {
            assert_same_bits(&compute_logits(overrides.clone()), &reference, overrides);
        }

        let unscaled_logits = compute_logits(json!({ "rope_parameters": null, "rope_theta": theta }));
        assert!(compute_max_difference(&unscaled_logits, &reference) > 0.05, "{name}");
    }
}

#[test]
fn layer_types_take_precedence_over_max_window_layers() {
    let (token_ids, reference) = read_expected_logits("qwen2-yarn", "logits");
    for (overrides, should_match) in [
        (json!({ "layer_types": null }), true),
        (json!({ "max_window_layers": 0 }), true),
        (json!({ "layer_types": null, "max_window_layers": 0 }), false),
        (json!({ "layer_types": null, "use_sliding_window": false }), false),
        (json!({ "sliding_window": 7 }), false),
    ] {
        let directory = TestDirectory::from_fixture("qwen2-yarn").with_config(overrides.clone());
        let logits = compute_precise_logits(directory.path(), &token_ids).unwrap();
        assert_eq!(compute_max_difference(&logits, &reference) < TOLERANCE, should_match, "{overrides}");
    }
}
