//! Compares multi-token prediction (MTP) heads with the reference of `scripts/model_fixtures/mtp.py`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use lowbit_compute::{Cpu, CpuOptions};
use safetensors::SafeTensors;

use super::latency::{SpeculationCosts, StepLatencyModel};
use super::mtp::{MtpAcceptance, MtpProposer};
use super::mtp_cache::MtpCache;
use crate::{Decoder, DecoderOptions, ModelFiles, Phase, Sequence};

const FIXTURES: [&str; 5] = ["qwen3-5-mtp", "qwen3-next-mtp", "nemotron-h-mtp", "deepseek-v3-mtp", "glm-moe-dsa-mtp"];
/// llama.cpp's converter omits DeepSeek-V3's head.
const GGUF_FIXTURES: [&str; 4] = ["qwen3-5-mtp", "qwen3-next-mtp", "nemotron-h-mtp", "glm-moe-dsa-mtp"];
/// The maximum difference between precise logits and those of transformers.
const TOLERANCE: f32 = 2e-4;

struct Reference {
    token_ids: Vec<u32>,
    /// One row for each token but the first.
    logits: Vec<f32>,
    /// The greedy tokens after `token_ids`, for which the head reads its own hidden states.
    draft_ids: Vec<u32>,
}

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

fn read_reference(name: &str) -> Reference {
    let file = std::fs::read(get_fixture_path(name).join("expected_mtp.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap();
    let get_bytes = |name| tensors.tensor(name).unwrap().data();
    let read_ids = |name| get_bytes(name).as_chunks().0.iter().map(|&id| i64::from_le_bytes(id) as u32).collect();
    Reference {
        token_ids: read_ids("input_ids"),
        logits: get_bytes("logits").as_chunks().0.iter().map(|&logit| f32::from_le_bytes(logit)).collect(),
        draft_ids: read_ids("draft_ids"),
    }
}

/// Loads each fixture's checkpoint and GGUF file in precise mode, together with its path and reference.
fn load_cases() -> impl Iterator<Item = (PathBuf, Decoder<Cpu>, Reference)> {
    let checkpoints = FIXTURES.map(|name| (name, get_fixture_path(name)));
    let gguf_files = GGUF_FIXTURES.map(|name| (name, get_fixture_path(&format!("gguf-families/{name}.gguf"))));
    checkpoints.into_iter().chain(gguf_files).map(|(name, path)| {
        let device = Arc::new(Cpu::new(CpuOptions { threads: Some(1), isa: None, precise: true }).unwrap());
        let decoder = Decoder::load(device, &ModelFiles::open(&path).unwrap(), DecoderOptions::default()).unwrap();
        assert!(decoder.has_mtp_head(), "{path:?}");
        (path, decoder, read_reference(name))
    })
}

/// Appends `token_ids` to `sequence`, and returns their hidden states.
fn compute_hidden_states(
    decoder: &Decoder<Cpu>,
    sequence: &mut Sequence<Cpu>,
    token_ids: &[u32],
    phase: Phase,
) -> Vec<f32> {
    sequence.needs_hidden_states = true;
    decoder.run_sequence(sequence, token_ids, phase, 1).unwrap();
    sequence.hidden_states.clone()
}

#[test]
fn draft_logits_match_the_reference_in_prefill_and_decode() {
    for (path, decoder, Reference { token_ids, logits, .. }) in load_cases() {
        for (phase, chunk_size) in [(Phase::Prefill, 67), (Phase::Decode, 1)] {
            let mut target = Sequence::default();
            let mut head = Sequence::default();
            let mut actual = Vec::<f32>::new();
            for (ids, next_ids) in
                token_ids[..token_ids.len() - 1].chunks(chunk_size).zip(token_ids[1..].chunks(chunk_size))
            {
                let hidden_states = compute_hidden_states(&decoder, &mut target, ids, phase);
                decoder.run_mtp_head(&mut head, next_ids, &hidden_states, next_ids.len()).unwrap();
                actual.extend(head.logits());
            }

            assert_eq!(actual.len(), logits.len());
            let differences = actual.iter().zip(&logits).map(|(actual, expected)| (actual - expected).abs());
            let max_difference = differences.max_by(f32::total_cmp).unwrap();
            assert!(max_difference < TOLERANCE, "{path:?}, {phase:?}: {max_difference:e}");
        }
    }
}

#[test]
fn proposer_drafts_the_reference_tokens_after_earlier_proposals() {
    const FREE: SpeculationCosts = SpeculationCosts { verify_row: 0.0, draft_step: 0.0 };
    for (path, decoder, Reference { token_ids, draft_ids, .. }) in load_cases() {
        let mut target = Sequence::default();
        let mut cache = MtpCache::default();
        let mut proposal = None;
        // The first chunk is long enough for the cache to run its pending rows.
        for end in [80, 83, token_ids.len() - 1] {
            let start = target.token_ids().len();
            let hidden_states = compute_hidden_states(&decoder, &mut target, &token_ids[start..end], Phase::Prefill);
            cache.append_hidden_states(&decoder, &token_ids[..=end], start, &hidden_states).unwrap();

            let latency_model = &mut StepLatencyModel::default();
            let acceptance = &mut MtpAcceptance::default();
            let mut proposer = MtpProposer { model: &decoder, costs: FREE, latency_model, acceptance };
            proposal = proposer.propose_tokens(&mut cache, &token_ids[..=end], draft_ids.len()).unwrap();
        }
        assert_eq!(proposal, Some(draft_ids), "{path:?}");
    }
}
