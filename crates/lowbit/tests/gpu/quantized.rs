//! The checkpoints whose matrices transform their inputs, compared with their reference logits.

use lowbit::{Gpu, LoadOptions, Model};

use crate::fixtures::get_fixture_path;
use crate::get_precise_options;
use crate::support::{PHASES, PRECISE, TOLERANCE, compute_max_difference, make_load_options, read_expected_logits};

#[test]
fn transformed_matrices_match_reference() {
    let options = LoadOptions { gpu: get_precise_options(), ..make_load_options(None, PRECISE) };
    for (name, file_name) in [("quantized/gptq-act-order-symmetric", ""), ("quantized/hadamard", "model.gguf")] {
        let model = Model::<Gpu>::load_on(&get_fixture_path(&format!("{name}/{file_name}")), &options).unwrap();
        let (token_ids, expected) = read_expected_logits(name, "logits");
        for phase in PHASES {
            let difference = compute_max_difference(&model.compute_logits(&token_ids, phase).unwrap(), &expected);
            assert!(difference < TOLERANCE, "{name}, {phase:?}: {difference:e}");
        }
    }
}
