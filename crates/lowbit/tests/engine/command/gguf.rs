//! Commands that are given a GGUF file.

use super::{CommandExt, build_command};
use crate::fixtures::{TestDirectory, get_fixture_path};

const SPLIT_SET: &str = "gguf-models/llama-ct-nvfp4-00001-of-00003.gguf";

#[test]
fn run_uses_the_embedded_tokenizer_and_chat_template() {
    let file = get_fixture_path(SPLIT_SET);
    let source = TestDirectory::from_fixture("llama-ct-nvfp4");
    for arguments in ["-p Héllo --system Brief", "-p Héllo --raw"] {
        let [actual, expected] = [&file, source.path()].map(|model| {
            build_command(&format!("run @ -n 12 --temperature 0 --precise {arguments}"), &[model]).read_json()
        });
        assert!(
            actual["text"] == expected["text"]
                && actual["prompt_tokens"] == expected["prompt_tokens"]
                && actual["generated_tokens"] == 12,
            "{actual}\n{expected}"
        );
    }
}

#[test]
fn missing_tokenizer_and_requantization_are_rejected() {
    build_command("run @ -p Hi --raw", &[&get_fixture_path("gguf-models/mixtral.gguf")])
        .assert_fails_with("tokenizer.ggml.model");
    let output_directory = TestDirectory::empty();
    build_command("quantize @ -o @", &[&get_fixture_path(SPLIT_SET), output_directory.path()])
        .assert_fails_with("a GGUF file cannot be quantized");
}
