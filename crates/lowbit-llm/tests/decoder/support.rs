//! Helpers that load fixtures and run requests.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use lowbit_compute::{Cpu, CpuOptions, PAGE_TOKENS};
use lowbit_formats::Result;
use lowbit_llm::{
    Decoder, DecoderOptions, Engine, EngineOptions, Event, EventReceiver, GeneratedToken, Generation, Logprobs,
    ModelFiles, Phase, RequestKvCache, Sequence, SpeculativeDecoder, Usage,
};
use lowbit_text::{GenerateOptions, Prompt, Tokenizer};
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

/// Each test uses one thread, because tests run in parallel.
pub const FAST: CpuOptions = CpuOptions { threads: Some(1), isa: None, precise: false };
pub const PRECISE: CpuOptions = CpuOptions { precise: true, ..FAST };
/// The maximum difference between precise logits and those of transformers.
pub const TOLERANCE: f32 = 2e-4;
const EVENT_TIMEOUT: Duration = Duration::from_secs(300);

pub fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// A copy of a fixture with a modified config.
pub struct Fixture(TempDir);

impl Fixture {
    /// Copies the fixture `name`, and applies `overrides` to its config. A null value removes a key.
    pub fn new(name: &str, overrides: Value) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let source = get_fixture_path(name);
        fs::copy(source.join("model.safetensors"), directory.path().join("model.safetensors")).unwrap();

        let mut config: Map<_, _> = serde_json::from_slice(&fs::read(source.join("config.json")).unwrap()).unwrap();
        for (key, value) in overrides.as_object().unwrap() {
            if value.is_null() {
                config.remove(key).unwrap();
            } else {
                config.insert(key.clone(), value.clone());
            }
        }
        fs::write(directory.path().join("config.json"), Value::Object(config).to_string()).unwrap();
        Self(directory)
    }

    /// Copies the fixture `name` with a context length that no test reaches.
    pub fn with_long_context(name: &str) -> Self {
        let mut config: Value =
            serde_json::from_slice(&fs::read(get_fixture_path(name).join("config.json")).unwrap()).unwrap();
        let text_config = if config.get("text_config").is_some() { &mut config["text_config"] } else { &mut config };
        text_config["max_position_embeddings"] = json!(1 << 20);
        Self::new(name, config)
    }

    /// Unties the LM head of a BF16 model, and sets the embedding of `token_id` to the largest finite value, which any
    /// embedding multiplier above 1 overflows.
    pub fn make_embedding_overflow(&self, token_id: u32) {
        const EMBEDDING_NAME: &str = "model.embed_tokens.weight";
        const MAX_BF16: [u8; 2] = [0x7F, 0x7F];
        let path = self.0.path().join("model.safetensors");
        let file = fs::read(&path).unwrap();
        let mut tensors = BTreeMap::from_iter(SafeTensors::deserialize(&file).unwrap().tensors());

        let original = tensors[EMBEDDING_NAME].clone();
        let row = MAX_BF16.repeat(original.shape()[1]);
        let mut bytes = original.data().to_vec();
        bytes[token_id as usize * row.len()..][..row.len()].copy_from_slice(&row);
        let modified = TensorView::new(original.dtype(), original.shape().to_vec(), &bytes).unwrap();
        tensors.insert(EMBEDDING_NAME.into(), modified);
        tensors.insert("lm_head.weight".into(), original);
        fs::write(&path, safetensors::serialize(tensors, None).unwrap()).unwrap();
    }

    pub fn open_files(&self) -> Result<ModelFiles> {
        ModelFiles::open(self.0.path())
    }

    pub fn load_with_options(&self, cpu: CpuOptions, options: DecoderOptions) -> Result<Decoder<Cpu>> {
        Decoder::load(Arc::new(Cpu::new(cpu)?), &self.open_files()?, options)
    }

    pub fn load_decoder(&self, cpu: CpuOptions) -> Decoder<Cpu> {
        self.load_with_options(cpu, DecoderOptions::default()).unwrap()
    }
}

/// A fixture's input, and the logits that transformers computed for it.
pub struct Reference {
    pub token_ids: Vec<u32>,
    pub logits: Vec<f32>,
}

pub fn read_reference(name: &str) -> Reference {
    let file = fs::read(get_fixture_path(name).join("expected.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap();
    let get_bytes = |name| tensors.tensor(name).unwrap().data();
    Reference {
        token_ids: get_bytes("input_ids").as_chunks().0.iter().map(|&id| i64::from_le_bytes(id) as u32).collect(),
        logits: get_bytes("logits").as_chunks().0.iter().map(|&logit| f32::from_le_bytes(logit)).collect(),
    }
}

/// Returns pseudorandom token IDs from 8 to 31.
pub fn generate_token_ids(seed: u32, count: usize) -> Vec<u32> {
    let states = std::iter::successors(Some(seed), |state| Some(state.wrapping_mul(1_664_525).wrapping_add(12_345)));
    states.skip(3).take(count).map(|state| 8 + (state >> 16) % 24).collect()
}

/// Appends `token_ids` to `sequence`, and returns the logits of all of them.
pub fn compute_logits(
    decoder: &Decoder<Cpu>,
    sequence: &mut Sequence<Cpu>,
    token_ids: &[u32],
    phase: Phase,
) -> Vec<f32> {
    decoder.run_sequence(sequence, token_ids, phase, token_ids.len()).unwrap();
    sequence.logits().to_vec()
}

/// Returns the maximum absolute difference, or NaN if any difference is NaN.
pub fn compute_max_difference(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs()).max_by(f32::total_cmp).unwrap()
}

/// Returns the size of one KV cache page for every layer.
pub fn compute_page_bytes(decoder: &Decoder<Cpu>) -> usize {
    PAGE_TOKENS * decoder.spec().compute_kv_bytes_per_token(decoder.device())
}

#[track_caller]
pub fn assert_error_contains<T>(result: Result<T>, expected: &str) {
    let Err(error) = result else { panic!("expected an error containing: {expected}") };
    assert!(error.to_string().contains(expected), "{error}\ndoes not contain: {expected}");
}

/// Returns options for exactly `token_count` greedy tokens with log-probabilities.
pub fn make_options(token_count: usize) -> GenerateOptions {
    GenerateOptions { max_tokens: Some(token_count), ignore_eos: true, logprobs: Some(0), ..GenerateOptions::default() }
}

/// The result of a request.
#[derive(Default)]
pub struct Completion {
    pub token_ids: Vec<u32>,
    /// The bit pattern of each token's log-probability.
    pub logprob_bits: Vec<u32>,
    pub prompt_logprobs: Vec<Logprobs>,
    pub usage: Usage,
}

impl Completion {
    fn push_token(&mut self, token: GeneratedToken) {
        self.token_ids.push(token.id);
        self.logprob_bits.push(token.logprobs.unwrap().sampled.to_bits());
    }

    #[track_caller]
    pub fn assert_same_output(&self, expected: &Self) {
        assert_eq!(self.token_ids, expected.token_ids);
        assert_eq!(self.logprob_bits, expected.logprob_bits);
    }
}

fn load_tokenizer() -> Tokenizer {
    Tokenizer::open(&get_fixture_path("tokenizer")).unwrap()
}

/// Runs one request on the calling thread, as a session does.
pub fn generate_unbatched(
    decoder: &SpeculativeDecoder<Cpu>,
    cache: &mut RequestKvCache<Cpu>,
    prompt_ids: &[u32],
    options: &GenerateOptions,
) -> Completion {
    let prompt = Prompt::Chat(prompt_ids.to_vec());
    let mut generation = Generation::new(decoder, &load_tokenizer(), cache, &prompt, options).unwrap();
    let mut completion = Completion::default();
    while let Some(token) = generation.next_token() {
        completion.push_token(token.unwrap());
    }
    Completion { usage: generation.usage(), ..completion }
}

pub fn start_engine(decoder: &Arc<SpeculativeDecoder<Cpu>>, cache_bytes: usize) -> Engine {
    let options = EngineOptions { cache_bytes: Some(cache_bytes), ..EngineOptions::default() };
    Engine::start(decoder.clone(), &load_tokenizer(), options).unwrap()
}

pub fn submit_request(engine: &Engine, prompt_ids: &[u32], options: &GenerateOptions) -> EventReceiver {
    engine.submit(&Prompt::Chat(prompt_ids.to_vec()), options).unwrap()
}

pub fn wait_for_completion(receiver: &EventReceiver) -> Completion {
    let mut completion = Completion::default();
    loop {
        match receiver.recv_timeout(EVENT_TIMEOUT).unwrap().unwrap() {
            Event::PromptLogprobs(logprobs) => completion.prompt_logprobs.push(logprobs),
            Event::Token(token) => completion.push_token(token),
            Event::Finished(_, usage) => return Completion { usage, ..completion },
        }
    }
}

/// Returns the maximum difference between the logits of `fixture` and the reference logits of the fixture `name`.
pub fn measure_error(fixture: &Fixture, name: &str) -> f32 {
    let reference = read_reference(name);
    let decoder = fixture.load_decoder(PRECISE);
    let logits = compute_logits(&decoder, &mut Sequence::default(), &reference.token_ids, Phase::Prefill);
    compute_max_difference(&logits, &reference.logits)
}
