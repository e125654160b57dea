//! Matrices with enough rows to select the largest block shapes of the matmul kernels. No fixture model is that large.

use lowbit::Gpu;
use lowbit_formats::Format;

use crate::list_gpu_options;
use crate::operations::linear::{assert_linear_matches_reference, run_linear};
use crate::operations::{create_seeded_rng, generate_matrix, generate_values, to_bit_patterns};

/// Gives more K tiles than the kernels have pipeline stages.
const COLUMN_COUNT: usize = 600;

#[derive(Debug)]
struct Case {
    format: Format,
    row_count: usize,
    token_count: usize,
    is_prefill: bool,
}

const CASES: [Case; 7] = [
    Case { format: Format::Nvfp4, row_count: 15_400, token_count: 130, is_prefill: true },
    Case { format: Format::Nf3, row_count: 8200, token_count: 130, is_prefill: true },
    Case { format: Format::Nvfp4, row_count: 8200, token_count: 70, is_prefill: true },
    Case { format: Format::Nvfp4, row_count: 4100, token_count: 70, is_prefill: true },
    Case { format: Format::Nvfp4, row_count: 4100, token_count: 40, is_prefill: true },
    Case { format: Format::Nf3, row_count: 4100, token_count: 5, is_prefill: false },
    Case { format: Format::Nvfp4, row_count: 8200, token_count: 19, is_prefill: false },
];

#[test]
fn every_block_shape_is_batch_invariant() {
    let rng = &mut create_seeded_rng();
    for case @ Case { format, row_count, token_count, is_prefill } in CASES {
        let weights = generate_matrix(rng, format, row_count, COLUMN_COUNT);
        let input = generate_values(rng, token_count * COLUMN_COUNT);

        for options in list_gpu_options(false) {
            let gpu = &Gpu::new(options).unwrap();
            assert_linear_matches_reference(gpu, &weights, &input[..COLUMN_COUNT], is_prefill.into());

            let batched = run_linear(gpu, &[&weights], &input, if is_prefill { token_count } else { 0 });
            for token in [token_count / 2, token_count - 1] {
                let token_input = &input[token * COLUMN_COUNT..][..COLUMN_COUNT];
                let expected = to_bit_patterns(&run_linear(gpu, &[&weights], token_input, is_prefill.into()));
                let actual = to_bit_patterns(&batched[token * row_count..][..row_count]);
                assert!(actual == expected, "{}, {case:?}, token {token}", gpu.isa());
            }
        }
    }
}
