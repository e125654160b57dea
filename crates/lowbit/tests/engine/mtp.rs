//! Checkpoints with a multi-token prediction head, with a malformed one, and without the one that they declare.

use lowbit::{LoadOptions, Model, Quant};

use crate::fixtures::{Tensor, TestDirectory, get_fixture_path};
use crate::support::{FAST, assert_logits_match_fixture, load_model, make_load_options, quantize_rtn};

const FIXTURE: &str = "qwen3-5-mtp";

fn has_mtp_head(directory: &TestDirectory) -> bool {
    load_model(directory.path(), FAST).decoder().has_mtp_head()
}

#[test]
fn checkpoint_opens_without_a_head_that_is_absent_or_malformed() {
    let copy_fixture = || TestDirectory::from_fixture(FIXTURE);
    assert!(has_mtp_head(&copy_fixture()));

    let absent = copy_fixture().edit_tensors(|tensors| tensors.retain(|name, _| !name.starts_with("mtp.")));
    let incomplete = copy_fixture().edit_tensors(|tensors| {
        tensors.remove("mtp.layers.0.self_attn.k_proj.weight").unwrap();
    });
    let misshapen = copy_fixture().edit_tensors(|tensors| {
        tensors.insert("mtp.fc.weight".into(), Tensor::from_floats(&[1, 2], &[0.0; 2])).unwrap();
    });
    for directory in [absent, incomplete, misshapen] {
        assert!(!has_mtp_head(&directory));
        assert_logits_match_fixture(directory.path(), FIXTURE);
    }
}

#[test]
fn draft_model_replaces_the_head() {
    let directory = TestDirectory::from_fixture(FIXTURE);
    let options = LoadOptions { draft: Some(directory.path().into()), ..make_load_options(None, FAST) };
    assert!(!Model::load(directory.path(), &options).unwrap().decoder().has_mtp_head());
}

#[test]
fn quantized_model_keeps_the_head() {
    for (name, quant) in [(FIXTURE, Quant::Nvfp4), ("nemotron-h-mtp", Quant::Int8), ("deepseek-v3-mtp", Quant::Hybrid)]
    {
        let (output_directory, _) = quantize_rtn(&get_fixture_path(name), quant);
        assert!(has_mtp_head(&output_directory), "{name}");
    }
}
