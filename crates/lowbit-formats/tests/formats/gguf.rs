//! Tests the GGUF header parser on a file from the `gguf` Python package, synthetic headers, split models and
//! corrupted files.

use std::fs;
use std::path::Path;

use lowbit_formats::Result;
use lowbit_formats::gguf::{Gguf, TensorEntry};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::support::{assert_error_contains, get_fixture_path};

const U32: u32 = 4;
const STRING: u32 = 8;
const ARRAY: u32 = 9;
/// The parser does not interpret tensor types, so synthetic tensors use one that does not exist.
const UNKNOWN_TYPE_ID: u32 = 99;
/// The size of a synthetic file's data section.
const DATA_BYTES: usize = 128;
const BLOCKS_FIXTURE: &str = "gguf-blocks/blocks.gguf";

fn encode_string(text: impl AsRef<[u8]>) -> Vec<u8> {
    [&(text.as_ref().len() as u64).to_le_bytes(), text.as_ref()].concat()
}

fn encode_array(type_id: u32, element_count: u64, elements: &[u8]) -> Vec<u8> {
    [&type_id.to_le_bytes()[..], &element_count.to_le_bytes(), elements].concat()
}

fn encode_key(name: &str, type_id: u32, value: impl AsRef<[u8]>) -> Vec<u8> {
    [&encode_string(name)[..], &type_id.to_le_bytes(), value.as_ref()].concat()
}

fn encode_u32_key(name: &str, value: u32) -> Vec<u8> {
    encode_key(name, U32, value.to_le_bytes())
}

/// Encodes a tensor entry. `dimensions` are innermost first.
fn encode_tensor(name: &str, dimensions: &[u64], offset: u64) -> Vec<u8> {
    let rank = (dimensions.len() as u32).to_le_bytes();
    let dimensions: Vec<_> = dimensions.iter().flat_map(|size| size.to_le_bytes()).collect();
    [&encode_string(name)[..], &rank, &dimensions, &UNKNOWN_TYPE_ID.to_le_bytes(), &offset.to_le_bytes()].concat()
}

fn encode_file(keys: &[Vec<u8>], tensors: &[Vec<u8>]) -> Vec<u8> {
    let counts = [tensors, keys].map(|entries| (entries.len() as u64).to_le_bytes()).concat();
    let mut bytes = [b"GGUF\x03\0\0\0".to_vec(), counts, keys.concat(), tensors.concat()].concat();
    bytes.resize(bytes.len().next_multiple_of(32) + DATA_BYTES, 0);
    bytes
}

fn apply_patch(mut bytes: Vec<u8>, offset: usize, patch: &[u8]) -> Vec<u8> {
    bytes[offset..offset + patch.len()].copy_from_slice(patch);
    bytes
}

fn parse_file(bytes: &[u8]) -> Result<Gguf> {
    Gguf::read(Path::new("m.gguf"), bytes, bytes.len() as u64)
}

struct SyntheticFile {
    bytes: Vec<u8>,
    expected_metadata: Value,
}

/// Builds a valid file with two tensors and a key of every value type.
fn build_synthetic_file() -> SyntheticFile {
    let floats = [0.1, f32::NAN, f32::NEG_INFINITY].map(f32::to_le_bytes).concat();
    let strings = [encode_string("é"), encode_string(b"a\xff")].concat();
    let values = [
        (0, vec![255], json!(255)),
        (1, vec![255], json!(-1)),
        (2, vec![0, 255], json!(0xff00)),
        (3, vec![0, 255], json!(-256)),
        (U32, vec![255; 4], json!(u32::MAX)),
        (5, vec![255; 4], json!(-1)),
        (7, vec![1], json!(true)),
        (10, vec![255; 8], json!(u64::MAX)),
        (11, vec![255; 8], json!(-1)),
        (12, 0.1_f64.to_le_bytes().into(), json!(0.1)),
        (ARRAY, encode_array(6, 3, &floats), json!([f64::from(0.1_f32), "NaN", "-inf"])),
        (ARRAY, encode_array(STRING, 2, &strings), json!(["é", [97, 255]])),
        (ARRAY, encode_array(ARRAY, 1, &encode_array(0, 0, &[])), json!([[]])),
    ];

    let mut keys = Vec::new();
    let mut expected_metadata = json!({});
    for (index, (type_id, bytes, expected)) in values.into_iter().enumerate() {
        let name = format!("k{index}");
        keys.push(encode_key(&name, type_id, bytes));
        expected_metadata[name] = expected;
    }
    let tensors = [encode_tensor("a", &[3, 2], 64), encode_tensor("b", &[], 0)];
    SyntheticFile { bytes: encode_file(&keys, &tensors), expected_metadata }
}

fn list_valid_files() -> [Vec<u8>; 2] {
    [fs::read(get_fixture_path(BLOCKS_FIXTURE)).unwrap(), build_synthetic_file().bytes]
}

#[test]
fn fixture_tensors_have_the_expected_types_shapes_and_sizes() {
    let path = get_fixture_path(BLOCKS_FIXTURE);
    let gguf = Gguf::open(&path).unwrap();
    assert_eq!(gguf.path, path);
    assert_eq!(gguf.files, [path.as_path()]);

    let reference_file = fs::read(path.with_file_name("expected.safetensors")).unwrap();
    let reference_tensors = safetensors::SafeTensors::deserialize(&reference_file).unwrap();
    let types = [
        ("nvfp4", 40, 64, 36),
        ("mxfp4", 39, 32, 17),
        ("q1_0", 41, 128, 18),
        ("tq1_0", 34, 256, 54),
        ("tq2_0", 35, 256, 66),
    ];
    assert_eq!(gguf.tensors.len(), types.len());
    for (name, type_id, block_size, block_bytes) in types {
        let tensor = gguf.tensors.iter().find(|tensor| tensor.name == name).unwrap();
        let shape = reference_tensors.tensor(name).unwrap().shape().to_vec();
        let padded_bytes = (shape.iter().product::<usize>() / block_size * block_bytes).next_multiple_of(32) as u64;
        assert_eq!(tensor.type_id, type_id, "{name}");
        assert_eq!(tensor.shape, shape, "{name}");
        assert_eq!(tensor.padded_bytes, padded_bytes, "{name}");
    }
}

#[test]
fn metadata_and_offsets_are_parsed_in_versions_2_and_3() {
    let file = build_synthetic_file();
    let data_offset = (file.bytes.len() - DATA_BYTES) as u64;
    let make_entry = |name: &str, shape, offset| TensorEntry {
        name: name.into(),
        file_index: 0,
        type_id: UNKNOWN_TYPE_ID,
        shape,
        offset,
        padded_bytes: 64,
        alignment: 32,
    };
    for version in [2, 3] {
        let gguf = parse_file(&apply_patch(file.bytes.clone(), 4, &[version])).unwrap();
        assert_eq!(Value::Object(gguf.metadata), file.expected_metadata);
        assert_eq!(gguf.tensors, [make_entry("a", vec![2, 3], data_offset + 64), make_entry("b", vec![], data_offset)]);
    }
}

#[test]
fn custom_alignment_applies_to_the_data_offset() {
    // This header has 90 bytes, so the default alignment would give an offset of 96.
    let bytes = encode_file(&[encode_u32_key("general.alignment", 128)], &[encode_tensor("a", &[1], 0)]);
    let tensor = &parse_file(&bytes).unwrap().tensors[0];
    assert_eq!(tensor.offset, 128);
    assert_eq!(tensor.alignment, 128);
}

#[test]
fn invalid_headers_are_rejected_with_a_specific_message() {
    let patch_header = |offset, patch: &[u8]| apply_patch(encode_file(&[], &[]), offset, patch);
    let encode_key_file = |key| encode_file(&[key], &[]);
    let encode_tensor_file = |dimensions: &[u64], offset| encode_file(&[], &[encode_tensor("t", dimensions, offset)]);
    let nested_arrays = (0..4).fold(encode_array(0, 0, &[]), |inner, _| encode_array(ARRAY, 1, &inner));
    for (bytes, expected) in [
        (vec![], "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n".into(), "Git LFS pointer"),
        (patch_header(0, b"ggjt"), "not a GGUF file"),
        (patch_header(4, &[1]), "version 1 is not supported"),
        (patch_header(4, &[0, 0, 0, 3]), "big-endian"),
        (patch_header(8, &[255; 8]), "tensors exceed the limit"),
        (patch_header(16, &[255; 8]), "keys exceed the limit"),
        (encode_key_file(encode_u32_key("general.alignment", 0)), "general.alignment must be"),
        (encode_key_file(encode_u32_key("general.alignment", 24)), "general.alignment must be"),
        (encode_key_file(encode_key("general.alignment", STRING, encode_string("32"))), "general.alignment must be"),
        (
            encode_key_file(encode_key("k", STRING, (1_u64 << 63).to_le_bytes())),
            "k: 9223372036854775808 bytes in a string",
        ),
        (encode_key_file(encode_key("k", STRING, (1_u64 << 27).to_le_bytes())), "k: the file is truncated"),
        (encode_key_file(encode_key("k", ARRAY, encode_array(0, 1 << 22, &[]))), "k: the file is truncated"),
        (encode_key_file(encode_key("k", ARRAY, nested_arrays)), "k: arrays are nested"),
        (encode_key_file(encode_key("k", 13, [])), "k: value type 13"),
        (apply_patch(encode_key_file(encode_u32_key("k", 1)), 32, &[255]), "is not UTF-8"),
        (encode_file(&[encode_u32_key("k", 1), encode_u32_key("k", 1)], &[]), "the key k appears twice"),
        (encode_tensor_file(&[1, 0], 0), "tensor t: its shape [0, 1] is empty"),
        (encode_tensor_file(&[1 << 32, 1 << 32], 0), "overflows"),
        (encode_tensor_file(&[1 << 63], 0), "overflows"),
        (encode_tensor_file(&[1; 5], 0), "its rank is 5"),
        (encode_file(&[], &[[encode_string("t"), vec![255; 4]].concat()]), "its rank is 4294967295"),
        (encode_tensor_file(&[1], 8), "not a multiple of the alignment"),
        (encode_tensor_file(&[1], DATA_BYTES as u64), "tensor t: the file is truncated"),
        (encode_tensor_file(&[1], u64::MAX - 31), "tensor t: the file is truncated"),
        (encode_file(&[], &[encode_tensor("t", &[1], 0), encode_tensor("u", &[1], 0)]), "the same offset"),
        (encode_file(&[], &[encode_tensor("t", &[1], 0), encode_tensor("t", &[1], 32)]), "tensor t appears twice"),
    ] {
        let message = parse_file(&bytes).unwrap_err().to_string();
        assert!(message.starts_with("m.gguf: ") && message.contains(expected), "{expected}: {message}");
    }
}

#[test]
fn header_limits_apply_regardless_of_file_size() {
    let large_array = encode_array(ARRAY, 1, &encode_array(0, 1 << 22, &[]));
    for (key, expected) in [
        (encode_key("k", ARRAY, large_array), "limit of 4194304 array elements"),
        (encode_key("k", STRING, (1_u64 << 28).to_le_bytes()), "limit of 256 MiB"),
    ] {
        assert_error_contains(Gguf::read(Path::new("m.gguf"), &encode_file(&[key], &[])[..], u64::MAX), expected);
    }
}

#[test]
fn truncation_at_any_byte_is_rejected_or_shrinks_the_last_tensor() {
    let get_last_tensor = |gguf: Gguf| gguf.tensors.into_iter().max_by_key(|tensor| tensor.offset).unwrap();
    for bytes in list_valid_files() {
        let last_offset = get_last_tensor(parse_file(&bytes).unwrap()).offset;
        for length in 1..bytes.len() {
            match parse_file(&bytes[..length]) {
                Ok(gguf) => assert_eq!(last_offset + get_last_tensor(gguf).padded_bytes, length as u64),
                Err(error) => {
                    assert!(length as u64 <= last_offset && error.to_string().contains("truncated"), "{error}")
                }
            }
        }
    }
}

#[test]
fn mutated_header_is_rejected_or_keeps_tensors_in_bounds() {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    for original in list_valid_files() {
        let tensors = parse_file(&original).unwrap().tensors;
        let header_bytes = tensors.iter().map(|tensor| tensor.offset as usize).min().unwrap();
        let mut accepted_count = 0;
        for _ in 0..10_000 {
            let mut bytes = original.clone();
            for _ in 0..rng.random_range(1..4) {
                let value = [0, 1 << rng.random_range(0..64), u64::MAX, rng.random()][rng.random_range(0..4)];
                let patch = &value.to_le_bytes()[..1 << rng.random_range(0..4)];
                bytes = apply_patch(bytes, rng.random_range(0..header_bytes), patch);
            }

            let Ok(gguf) = parse_file(&bytes) else { continue };
            accepted_count += 1;
            for tensor in gguf.tensors {
                assert!(tensor.padded_bytes > 0 && tensor.offset + tensor.padded_bytes <= bytes.len() as u64);
                assert!(tensor.offset.is_multiple_of(tensor.alignment) && tensor.shape.iter().product::<usize>() > 0);
            }
        }
        assert!(accepted_count > 100, "only {accepted_count} mutated files were accepted");
    }
}

#[test]
fn split_model_opens_from_any_part_if_the_parts_are_consistent() {
    let directory = tempfile::tempdir().unwrap();
    let paths = [1, 2, 3].map(|part_number| directory.path().join(format!("m-0000{part_number}-of-00003.gguf")));
    let write_part = |part_index: usize, declared_index: u32, tensor_names: &[&str]| {
        let keys = [
            encode_u32_key("split.no", declared_index),
            encode_u32_key("split.count", 3),
            encode_u32_key("split.tensors.count", 3),
        ];
        let tensors: Vec<_> =
            (0..).zip(tensor_names).map(|(index, name)| encode_tensor(name, &[1], 32 * index)).collect();
        fs::write(&paths[part_index], encode_file(&keys, &tensors)).unwrap();
    };

    write_part(0, 0, &[]);
    write_part(2, 2, &["c"]);
    assert_error_contains(Gguf::open(&paths[2]), "m-00002-of-00003.gguf: part 2 of 3 is missing");
    for (declared_index, tensor_names, expected) in [
        (2, &["a", "b"][..], "part 3 of 3, but the file name specifies part 2 of 3"),
        (1, &["a"], "split.tensors.count is 3, but the parts contain 2"),
        (1, &["a", "c"], "m-00003-of-00003.gguf: tensor c appears twice"),
    ] {
        write_part(1, declared_index, tensor_names);
        assert_error_contains(Gguf::open(&paths[0]), expected);
    }

    write_part(1, 1, &["a", "b"]);
    for path in &paths {
        let gguf = Gguf::open(path).unwrap();
        assert_eq!(gguf.path, paths[0]);
        assert_eq!(gguf.files, paths);
        assert_eq!(gguf.metadata["split.no"], 0);
        let locations =
            gguf.tensors.iter().map(|tensor| (tensor.name.as_str(), tensor.file_index, tensor.padded_bytes));
        assert_eq!(Vec::from_iter(locations), [("a", 1, 32), ("b", 1, 96), ("c", 2, 128)]);
    }

    let renamed_path = directory.path().join("m.gguf");
    fs::rename(&paths[0], &renamed_path).unwrap();
    assert_error_contains(Gguf::open(&renamed_path), "part 1 of 3, but the file name specifies part 1 of 1");

    let merged_keys = [encode_u32_key("split.no", 0), encode_u32_key("split.count", 0)];
    fs::write(&renamed_path, encode_file(&merged_keys, &[])).unwrap();
    assert_eq!(Gguf::open(&renamed_path).unwrap().files, [renamed_path]);
}
