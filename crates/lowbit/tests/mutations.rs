//! Mutation tests of model loading. A corrupted model is either rejected or runs. It never causes a panic, or an
//! allocation that is out of proportion to its files.
//!
//! These tests are a separate binary, because they install a global allocator that tracks every allocation.

#[expect(dead_code)]
#[path = "engine/fixtures.rs"]
mod fixtures;
#[expect(dead_code)]
#[path = "engine/support.rs"]
mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::panic::catch_unwind;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use lowbit::{Model, Phase, Sequence};
use lowbit_formats::gguf::Gguf;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::fixtures::{CONFIG_FILE, TestDirectory, WEIGHTS_FILE, get_fixture_path, read_tensors};
use crate::support::{FAST, HYBRID_FIXTURE, PRECISE, make_load_options};

/// Fixtures that cover the model families and checkpoint dialects.
const SAFETENSORS_FIXTURES: [&str; 14] = [
    "bitnet-bitlinear",
    "deepseek-v3-plain-queries",
    "deepseek-v3-yarn-long",
    "granite-moe",
    "llama-ct-nvfp4",
    "lowbit-v1-hybrid",
    "lowbit-v1-nf3",
    "mistral-window",
    "mixtral",
    "qwen2-yarn",
    "qwen3-mlx-nvfp4",
    "qwen3-moe-modelopt-mixed",
    "qwen3-yarn-long",
    HYBRID_FIXTURE,
];
const GGUF_FIXTURES: [&str; 5] =
    ["bitnet-autobitlinear", "granite-moe", "mixtral", "qwen3-modelopt-nvfp4", "qwen3-moe-modelopt-mixed"];
/// The limit on a single allocation. It is far more than any of the fixtures needs.
const MAX_ALLOCATION_BYTES: usize = 32 << 20;
/// Each test must produce more than this many rejected models, and more than this many that run.
const MIN_OUTCOME_COUNT: usize = 50;

static LARGEST_ALLOCATION_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Records the size of the largest allocation.
struct TrackingAllocator;

#[global_allocator]
static ALLOCATOR: TrackingAllocator = TrackingAllocator;

#[allow(unsafe_code)]
// SAFETY: Every call is forwarded unchanged to the system allocator.
unsafe impl GlobalAlloc for TrackingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST_ALLOCATION_BYTES.fetch_max(layout.size(), Relaxed);
        // SAFETY: The caller upholds the contract of `GlobalAlloc::alloc` for `layout`.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` was returned by `System.alloc` for the same `layout`.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[derive(Debug, Default)]
struct OutcomeCounts {
    rejected_count: usize,
    accepted_count: usize,
}

impl OutcomeCounts {
    /// Loads a model and runs a prefill and a decode step, alternating between the fast and the precise kernels.
    fn run_model(&mut self, path: &str, case_name: &str) {
        let cpu_options = if self.accepted_count.is_multiple_of(2) { FAST } else { PRECISE };
        let outcome = catch_unwind(|| {
            let model = Model::load(path, &make_load_options(None, cpu_options))?;
            let mut sequence = Sequence::default();
            model.decoder().run_sequence(&mut sequence, &[3, 1, 4], Phase::Prefill, 1)?;
            model.decoder().run_sequence(&mut sequence, &[2], Phase::Decode, 1)
        });

        match outcome {
            Ok(Ok(_)) => self.accepted_count += 1,
            Ok(Err(_)) => self.rejected_count += 1,
            Err(_) => panic!("{case_name} panicked"),
        }
        assert!(LARGEST_ALLOCATION_BYTES.load(Relaxed) < MAX_ALLOCATION_BYTES, "{case_name}");
    }

    #[track_caller]
    fn assert_both_outcomes_occurred(self) {
        assert!(self.rejected_count.min(self.accepted_count) > MIN_OUTCOME_COUNT, "{self:?}");
    }
}

/// Returns the JSON pointer of each number in `value`, which is at `pointer`. Only an array's first item is visited.
fn list_number_pointers(value: &Value, pointer: &str) -> Vec<String> {
    match value {
        Value::Number(_) => vec![pointer.into()],
        Value::Array(items) => {
            items.first().map_or(Vec::new(), |item| list_number_pointers(item, &format!("{pointer}/0")))
        }
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, item)| list_number_pointers(item, &format!("{pointer}/{key}"))).collect()
        }
        _ => Vec::new(),
    }
}

/// Truncates `original` before the offset `end`, or overwrites one or two integers before `end` with edge-case values.
fn corrupt_bytes(original: &[u8], end: usize, rng: &mut ChaCha8Rng) -> Vec<u8> {
    let mut bytes = original.to_vec();
    if rng.random_ratio(1, 10) {
        bytes.truncate(rng.random_range(0..end));
        return bytes;
    }
    for _ in 0..rng.random_range(1..3) {
        let values = [0, u64::MAX, 1 << rng.random_range(0..64), rng.random_range(0..64), rng.random()];
        let patch = &values.choose(rng).unwrap().to_le_bytes()[..1 << rng.random_range(0..4)];
        bytes[rng.random_range(0..end - size_of::<u64>())..][..patch.len()].copy_from_slice(patch);
    }
    bytes
}

#[test]
fn mutated_config_is_rejected_or_runs() {
    let mut outcomes = OutcomeCounts::default();
    for fixture in SAFETENSORS_FIXTURES {
        let mut directory = TestDirectory::from_fixture(fixture);
        let original_config = directory.read_config();
        for pointer in list_number_pointers(&original_config, "") {
            for value in [json!(0), json!(1), json!(1 << 28), json!(u64::MAX), json!(-1), json!(1e-300), json!("2")] {
                let case_name = format!("{fixture}: {pointer} = {value}");
                let mut config = original_config.clone();
                *config.pointer_mut(&pointer).unwrap() = value;
                directory = directory.with_file(CONFIG_FILE, config.to_string());
                outcomes.run_model(directory.path(), &case_name);
            }
        }
    }
    outcomes.assert_both_outcomes_occurred();
}

#[derive(Clone, Copy, Debug)]
enum SafetensorsMutation {
    /// Corrupts arbitrary bytes of the file. The other mutations keep the header valid, so that they reach the format
    /// detection code.
    FileBytes,
    TensorDtype,
    TensorShape,
    TensorValues,
    TensorName,
}

#[test]
fn mutated_safetensors_file_is_rejected_or_runs() {
    use Dtype::*;
    use SafetensorsMutation::*;
    let mutations = [FileBytes, TensorDtype, TensorShape, TensorValues, TensorName];
    let mut outcomes = OutcomeCounts::default();
    let rng = &mut ChaCha8Rng::seed_from_u64(0);

    for fixture in SAFETENSORS_FIXTURES {
        let mut directory = TestDirectory::from_fixture(fixture);
        let original_bytes = directory.read_file(WEIGHTS_FILE);
        let original_tensors = read_tensors(directory.join(WEIGHTS_FILE));
        for (iteration, mutation) in (0..100).zip(mutations.into_iter().cycle()) {
            let case_name = format!("{fixture}, iteration {iteration}, {mutation:?}");
            let mut tensors = original_tensors.clone();
            let (name, tensor) = tensors.iter_mut().choose(rng).unwrap();
            let name = name.clone();

            match mutation {
                FileBytes => {
                    directory =
                        directory.with_file(WEIGHTS_FILE, corrupt_bytes(&original_bytes, original_bytes.len(), rng));
                    outcomes.run_model(directory.path(), &case_name);
                    continue;
                }
                TensorDtype => {
                    tensor.dtype = *[U8, I8, U32, F8_E4M3, F8_E8M0, F16, BF16, F32, I64].choose(rng).unwrap()
                }
                TensorShape => {
                    let row_count = *tensor.shape.first().unwrap_or(&2);
                    let shapes = [&[][..], &[1], &[0, 0], &[1 << 40, 0], &[1, 1, 1, 1], &[row_count]];
                    tensor.shape = shapes.choose(rng).unwrap().to_vec();
                }
                TensorValues => tensor.bytes.fill(*[0, 0x7B, 0x7E, 0x80, 0xFC].choose(rng).unwrap()),
                TensorName => {
                    let suffixes = ["weight", "weight_packed", "weight_scale", "weight_scale_2", "scales", "scale"];
                    let (module, _) = name.rsplit_once('.').unwrap();
                    let tensor = tensors.remove(&name).unwrap();
                    tensors.insert(format!("{module}.{}", suffixes.choose(rng).unwrap()), tensor);
                }
            }
            if let Some(tensor) = tensors.get_mut(&name) {
                tensor.bytes.resize(tensor.shape.iter().product::<usize>() * tensor.dtype.bitsize() / 8, 0x30);
            }

            directory = directory.with_tensors(WEIGHTS_FILE, &tensors);
            outcomes.run_model(directory.path(), &format!("{case_name} of {name}"));
        }
    }
    outcomes.assert_both_outcomes_occurred();
}

#[test]
fn mutated_gguf_file_is_rejected_or_runs() {
    let mut outcomes = OutcomeCounts::default();
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    for fixture in GGUF_FIXTURES {
        let path = get_fixture_path(&format!("gguf-models/{fixture}.gguf"));
        let original = std::fs::read(&path).unwrap();
        let gguf = Gguf::open(path.as_ref()).unwrap();

        // Three quarters of the random mutations are confined to the header.
        let header_bytes = gguf.tensors.iter().map(|tensor| tensor.offset as usize).min().unwrap();
        let random_mutations = (0..300).map(|iteration| {
            let end = if iteration % 4 == 0 { original.len() } else { header_bytes };
            corrupt_bytes(&original, end, rng)
        });

        // A hyperparameter's 32-bit value follows its key and its 32-bit type ID.
        let hyperparameters =
            gguf.metadata.iter().filter(|(key, value)| value.is_number() && !key.starts_with("general"));
        let hyperparameter_mutations = hyperparameters.flat_map(|(key, _)| {
            let key_offset = original.windows(key.len()).position(|bytes| bytes == key.as_bytes()).unwrap();
            let value_offset = key_offset + key.len() + size_of::<u32>();
            [0, 1, 1 << 28, u32::MAX].map(|value| {
                [&original[..value_offset], &value.to_le_bytes(), &original[value_offset + size_of::<u32>()..]].concat()
            })
        });

        let mut directory = TestDirectory::empty();
        for (iteration, bytes) in random_mutations.chain(hyperparameter_mutations).enumerate() {
            directory = directory.with_file("m.gguf", bytes);
            outcomes.run_model(&directory.join("m.gguf"), &format!("{fixture}, iteration {iteration}"));
        }
    }
    outcomes.assert_both_outcomes_occurred();
}
