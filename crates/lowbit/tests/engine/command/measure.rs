//! `lowbit eval`, `inspect` and `bench`

use lowbit::{Isa, Model, Phase, Quant};
use serde_json::{Value, json};

use super::{CommandExt, build_command};
use crate::fixtures::{TestDirectory, WEIGHTS_FILE, get_fixture_path};
use crate::support::{FAST, PRECISE, compute_mean_kl, load_model, log_softmax, make_load_options};

/// Creates a model directory with a `text.txt` of two full evaluation chunks and part of a third.
fn create_model_with_text() -> (TestDirectory, String) {
    let text: String = (0..1100u32).map(|index| char::from(b'0' + (index.pow(2) / 7 % 10) as u8)).collect();
    (TestDirectory::from_fixture("llama-bf16").with_file("text.txt", &text), text)
}

#[track_caller]
fn assert_near(reported: &Value, expected: f64) {
    assert!((reported.as_f64().unwrap() / expected - 1.0).abs() < 1e-6, "{reported}, not {expected}");
}

#[test]
fn eval_scores_the_second_half_of_each_chunk() {
    let (directory, text) = create_model_with_text();
    let quantized = Model::load(directory.path(), &make_load_options(Some(Quant::Nvfp4), FAST)).unwrap();
    let reference = load_model(directory.path(), PRECISE);
    let ids = reference.tokenizer().unwrap().encode(&text).unwrap();
    // Every chunk begins with the BOS token.
    let chunks = [0, 512].map(|start| [&[1], &ids[start + 1..start + 512]].concat());
    let compute_scored_logits = |model: &Model, chunks: &[Vec<u32>], phase| -> Vec<f32> {
        chunks.iter().flat_map(|ids| model.compute_logits(ids, phase).unwrap()[256 * 256..511 * 256].to_vec()).collect()
    };
    for (arguments, chunks, phase) in
        [("", &chunks[..], Phase::Prefill), ("--windows 1 --stepwise", &chunks[..1], Phase::Decode)]
    {
        let actual = compute_scored_logits(&quantized, chunks, phase);
        let expected = compute_scored_logits(&reference, chunks, Phase::Prefill);
        let next = chunks.iter().flat_map(|ids| &ids[257..]);
        let position_count = 255.0 * chunks.len() as f64;
        let loss: f64 = actual.chunks(256).zip(next).map(|(logits, &next)| -log_softmax(logits)[next as usize]).sum();
        let find_argmax = |logits: &[f32]| (0..256).max_by(|&a, &b| logits[a].total_cmp(&logits[b]));
        let agreement_count =
            actual.chunks(256).zip(expected.chunks(256)).filter(|(a, b)| find_argmax(a) == find_argmax(b)).count();

        let paths = [directory.path(), &directory.join("text.txt"), directory.path()];
        let report =
            build_command(&format!("eval @ --text @ --reference @ --quant nvfp4 {arguments}"), &paths).read_json();
        assert_eq!(report["windows"], chunks.len());
        assert_near(&report["perplexity"], (loss / position_count).exp());
        assert_near(&report["kl"], compute_mean_kl(&expected, &actual, 256));
        assert_near(&report["top1"], agreement_count as f64 / position_count);
    }
}

#[test]
fn eval_rejects_short_text_and_incompatible_references() {
    let (directory, _) = create_model_with_text();
    let tokenizer = std::fs::read(get_fixture_path("tokenizer-sentencepiece/tokenizer.json")).unwrap();
    let other_tokenizer = TestDirectory::from_fixture("llama-bf16").with_file("tokenizer.json", tokenizer);
    let smaller = TestDirectory::from_fixture("qwen2-yarn");
    for (arguments, reference, expected_message) in [
        ("--windows 3", &directory, "text.txt: the text has 1101 tokens, and needs 1536"),
        ("--windows 18446744073709551615", &directory, "text.txt: the text has 1101 tokens"),
        ("", &other_tokenizer, "the reference's tokenizer differs"),
        ("", &smaller, "a vocabulary of 256, but the reference has 64"),
    ] {
        let paths = [directory.path(), &directory.join("text.txt"), reference.path()];
        build_command(&format!("eval @ --text @ --reference @ {arguments}"), &paths)
            .assert_fails_with(expected_message);
    }
}

#[test]
fn inspect_reports_exact_sizes_and_the_instruction_set() {
    // In each of two layers, keys and values are 128 x 128, and the other five matrices twice that.
    let model = get_fixture_path("qwen3-bf16");
    let weight_count = 2 * (5 * 256 * 128 + 2 * 128 * 128);
    for (arguments, format, bytes, head_format) in [
        ("", "bf16", weight_count * 2, "bf16"),
        ("--quant int8", "int8", weight_count * 34 / 32, "int8"),
        ("--quant NVFP4", "nvfp4", weight_count * 9 / 16 + 14 * 4, "int8"),
        ("--quant nf3", "nf3", weight_count * 13 / 32, "int8"),
    ] {
        let report = build_command(&format!("inspect @ --isa portable {arguments}"), &[&model]).read_json();
        let decoder = &report["tensors"][0];
        let head = &report["tensors"][2];
        let actual = json!([decoder["format"], decoder["weights"], decoder["bytes"], head["format"], report["isa"]]);
        assert_eq!(actual, json!([format, weight_count, bytes, head_format, "portable"]));
        assert_near(&report["bits_per_weight"], 8.0 * f64::from(bytes) / f64::from(weight_count));
    }
    let text =
        build_command("inspect @ --threads 3", &[&get_fixture_path(&format!("qwen3-modelopt-nvfp4/{WEIGHTS_FILE}"))])
            .read_stdout();
    let machine = format!("{} on 3 threads", Isa::list_available().next().unwrap());
    assert!(["qwen3: 2 layers", "4.50 bits per weight", &machine].iter().all(|part| text.contains(part)), "{text}");
}

#[test]
fn bench_reports_throughput_and_roofline() {
    let arguments = "bench @ --quant nvfp4 --prompt 4 --generate 2 --depth 3 --batch 2 --repeat 1";
    let report = build_command(arguments, &[&get_fixture_path("mistral-window")]).read_json();
    for key in ["prompt_tps", "prompt_limit_tps", "generate_tps", "generate_limit_tps", "memory_gbps", "int8_gmacs"] {
        assert!(report[key].as_f64().is_some_and(|value| value > 0.0), "{key}: {report}");
    }
}

#[test]
fn bench_rejects_empty_and_oversized_workloads() {
    for (arguments, expected_message) in [
        ("", "the input has 512 tokens, but the model's context length is 128"),
        ("--prompt 1 --generate 29 --depth 100", "the input has 129 tokens"),
        ("--depth 18446744073709551615", "the model's context length is 128"),
        ("--prompt 0 --generate 0", "at least one token"),
    ] {
        build_command(&format!("bench @ {arguments}"), &[&get_fixture_path("mistral-window")])
            .assert_fails_with(expected_message);
    }
}
