//! Runs `lowbit inspect` on published configs, with sparse weight files that have the real tensor names and shapes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use super::{CommandExt, build_command};
use crate::fixtures::{CONFIG_FILE, TestDirectory, WEIGHTS_FILE, get_fixture_path, list_directory_names};

const MIN_CONFIG_COUNT: usize = 21;
const BF16_ONE: [u8; 2] = [0x80, 0x3F];

/// Expands each set of indices in `pattern`, such as `{0-2,4}`.
fn expand_pattern(pattern: &str) -> Vec<String> {
    let Some((prefix, remainder)) = pattern.split_once('{') else { return vec![pattern.into()] };
    let (ranges, suffix) = remainder.split_once('}').unwrap();
    let indices = ranges.split(',').flat_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse::<usize>().unwrap()..=last.parse().unwrap()
    });
    let suffixes = expand_pattern(suffix);
    indices.flat_map(|index| suffixes.iter().map(move |suffix| format!("{prefix}{index}{suffix}"))).collect()
}

/// Writes a sparse BF16 safetensors file with the tensors that `shapes` lists by pattern.
fn write_sparse_weights(path: &str, shapes: &BTreeMap<String, Vec<u64>>) {
    let mut entries = Vec::new();
    let mut data_bytes = 0;
    let mut lm_head_offset = None;
    for (pattern, shape) in shapes {
        if pattern.ends_with("lm_head.weight") {
            lm_head_offset = Some(data_bytes);
        }
        let tensor_bytes = shape.iter().product::<u64>() * BF16_ONE.len() as u64;
        for name in expand_pattern(pattern) {
            let offsets = [data_bytes, data_bytes + tensor_bytes];
            entries.push(format!(r#""{name}":{{"dtype":"BF16","shape":{shape:?},"data_offsets":{offsets:?}}}"#));
            data_bytes += tensor_bytes;
        }
    }

    let header = format!("{{{}}}", entries.join(",")).into_bytes();
    let prefix = [&(header.len() as u64).to_le_bytes()[..], &header].concat();
    let data_start = prefix.len() as u64;
    let file = File::create(path).unwrap();
    file.set_len(data_start + data_bytes).unwrap();
    file.write_all_at(&prefix, 0).unwrap();
    // An LM head that equals the embeddings would be read whole, to find out whether they are tied.
    if let Some(offset) = lm_head_offset {
        file.write_all_at(&BF16_ONE, data_start + offset).unwrap();
    }
}

/// `inspect` fails for a setting that is not supported, and for a tensor that is missing, unused or of another shape.
#[test]
fn published_configs_pass_inspect() {
    let names = list_directory_names("published-configs");
    assert!(names.len() >= MIN_CONFIG_COUNT, "fixtures are missing: {names:?}");
    for name in names {
        let read_file =
            |file_name| fs::read(get_fixture_path(&format!("published-configs/{name}/{file_name}"))).unwrap();
        let directory = TestDirectory::empty().with_file(CONFIG_FILE, read_file(CONFIG_FILE));
        write_sparse_weights(
            &directory.join(WEIGHTS_FILE),
            &serde_json::from_slice(&read_file("tensors.json")).unwrap(),
        );

        println!("inspecting {name}");
        let report = build_command("inspect @", &[directory.path()]).read_json();
        let config = directory.read_config();
        assert_eq!(report["hidden"], config.get("text_config").unwrap_or(&config)["hidden_size"], "{name}");
    }
}
