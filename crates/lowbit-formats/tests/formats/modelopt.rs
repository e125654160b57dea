//! Compares NVFP4 checkpoints that ModelOpt wrote with the BF16 model that they were quantized from.

use lowbit_formats::format::{e4m3, nvfp4};
use lowbit_formats::{Checkpoint, Format, QuantizedRows, QuantizedView};

use crate::support::{compute_absmax, compute_squared_error, get_fixture_path, read_all_rows};

const PROJECTIONS: [&str; 7] = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
];
const SOURCE_FIXTURE: &str = "qwen3-bf16";

/// Reads a projection of the first layer of `fixture`, converted to `format`.
fn read_projection(fixture: &str, projection: &str, format: Format) -> QuantizedRows {
    let module = format!("model.layers.0.{projection}");
    let source = Checkpoint::open(&get_fixture_path(SOURCE_FIXTURE)).unwrap();
    let shape = source.get_weight_tensor(&module).unwrap().shape();

    let matrix = Checkpoint::open(&get_fixture_path(fixture)).unwrap().get_matrix(&module, shape[0], shape[1]).unwrap();
    read_all_rows(&QuantizedView::new(matrix, format).unwrap()).unwrap()
}

#[test]
fn modelopt_weights_dequantize_to_the_levels_nearest_to_the_source() {
    for fixture in ["qwen3-modelopt-nvfp4", "qwen3-modelopt-nvfp4-unshared"] {
        for projection in PROJECTIONS {
            let source = read_projection(SOURCE_FIXTURE, projection, Format::F32).dequantize();
            let rows = read_projection(fixture, projection, Format::Nvfp4);
            let dequantized = rows.dequantize();
            let tensor_scale = rows.info.tensor_scale;

            for ((source_block, block), &scale_byte) in source.chunks(16).zip(dequantized.chunks(16)).zip(&rows.scales)
            {
                assert_eq!(e4m3::encode(compute_absmax(source_block) / (6.0 * tensor_scale)), scale_byte);
                let scale = e4m3::decode(scale_byte) * tensor_scale;
                for (weight, actual) in source_block.iter().zip(block) {
                    let errors = nvfp4::LEVELS.map(|level| (level * scale - weight).abs());
                    let min_error = errors.into_iter().reduce(f32::min).unwrap();
                    assert!((actual - weight).abs() <= min_error + 1e-5 * scale, "{weight} became {actual}");
                }
            }
        }
    }
}

#[test]
fn scale_search_has_less_error_than_modelopt() {
    for projection in PROJECTIONS {
        let source = read_projection(SOURCE_FIXTURE, projection, Format::F32).dequantize();
        let compute_error =
            |fixture| compute_squared_error(&read_projection(fixture, projection, Format::Nvfp4).dequantize(), &source);
        let lowbit_error = compute_error(SOURCE_FIXTURE);
        let modelopt_error = compute_error("qwen3-modelopt-nvfp4-unshared");
        assert!(lowbit_error < 0.8 * modelopt_error, "{projection}: {lowbit_error} vs {modelopt_error}");
    }
}
