//! Compares each family's GGUF file from llama.cpp's converter with the logits of llama.cpp and of transformers.

use std::path::Path;

use crate::fixtures::{get_fixture_path, list_directory_names, read_tensors};
use crate::support::{TOLERANCE, compute_max_difference, compute_precise_logits, read_expected_logits};

const MIN_FILE_COUNT: usize = 31;

#[test]
fn converted_families_match_llama_cpp_and_transformers() {
    let mut file_names = list_directory_names("gguf-families");
    file_names.retain(|file_name| file_name.ends_with(".gguf"));
    assert!(file_names.len() >= MIN_FILE_COUNT, "fixtures are missing: {file_names:?}");

    for file_name in file_names {
        let path = get_fixture_path(&format!("gguf-families/{file_name}"));
        let (source_name, _) = file_name.split_once('.').unwrap();
        let (token_ids, transformers_logits) = read_expected_logits(source_name, "logits");
        let llama_cpp = read_tensors(Path::new(&path).with_extension("safetensors"));
        let logits = compute_precise_logits(&path, &token_ids).unwrap();

        let difference = compute_max_difference(&logits, &transformers_logits);
        assert!(difference < TOLERANCE, "{file_name} differs from transformers by {difference:e}");
        let difference = compute_max_difference(&logits, &llama_cpp["logits"].to_floats());
        let tolerance = llama_cpp["tolerance"].to_floats()[0];
        assert!(difference < tolerance, "{file_name} differs from llama.cpp by {difference:e}");
    }
}
