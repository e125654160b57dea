//! The choice between an 8-bit and a 16-bit KV cache.

use lowbit::{CpuOptions, KvCachePrecision, LoadOptions, Model, Phase, Result};
use serde_json::json;

use crate::fixtures::{Tensor, Tensors, TestDirectory, get_fixture_path};
use crate::support::{
    FAST, PRECISE, assert_error_contains, assert_same_bits, compute_mean_kl, compute_precise_logits,
    generate_token_ids, make_load_options,
};

const FIXTURE: &str = "llama-bf16";
const HEAD_DIM: usize = 32;
const HIDDEN_SIZE: usize = 128;
const VOCAB_SIZE: usize = 256;
/// The ratio of an outlier channel to the others.
const OUTLIER_SCALE: f32 = 128.0;

fn load_with_cache(path: &str, kv_cache: KvCachePrecision, cpu: CpuOptions) -> Result<Model> {
    Model::load(path, &LoadOptions { kv_cache, ..make_load_options(None, cpu) })
}

fn compute_logits(path: &str, kv_cache: KvCachePrecision) -> Vec<f32> {
    load_with_cache(path, kv_cache, FAST).unwrap().compute_logits(&generate_token_ids(0, 96), Phase::Prefill).unwrap()
}

/// Returns whether `index` is in the RoPE pair of a head that has the lowest frequency.
fn is_outlier_channel(index: usize) -> bool {
    index % (HEAD_DIM / 2) == HEAD_DIM / 2 - 1
}

/// Multiplies the weights of a BF16 projection of the last layer by `scale` where `is_scaled(row, column)`.
fn scale_weights(tensors: &mut Tensors, projection: &str, scale: f32, is_scaled: impl Fn(usize, usize) -> bool) {
    let tensor = tensors.get_mut(&format!("model.layers.1.self_attn.{projection}.weight")).unwrap();
    for (index, bytes) in tensor.bytes.as_chunks_mut::<2>().0.iter_mut().enumerate() {
        if is_scaled(index / HIDDEN_SIZE, index % HIDDEN_SIZE) {
            let weight = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16) * scale;
            *bytes = ((weight.to_bits() >> 16) as u16).to_le_bytes();
        }
    }
}

/// Asserts that the default is 16 bits, and that 8 bits would have multiplied the KL divergence.
#[track_caller]
fn assert_8bit_cache_is_avoided(directory: &TestDirectory) {
    let path = directory.path();
    let default_logits = compute_logits(path, KvCachePrecision::Auto);
    assert_same_bits(&default_logits, &compute_logits(path, KvCachePrecision::Bits16), "the default");

    let reference = compute_precise_logits(path, &generate_token_ids(0, 96)).unwrap();
    let default_kl = compute_mean_kl(&reference, &default_logits, VOCAB_SIZE);
    let forced_kl = compute_mean_kl(&reference, &compute_logits(path, KvCachePrecision::Bits8), VOCAB_SIZE);
    assert!(forced_kl > 10.0 * default_kl, "8 bits: {forced_kl}, default: {default_kl}");
}

#[test]
fn model_without_outliers_uses_8_bits() {
    for name in [FIXTURE, "granite-moe", "mistral-window"] {
        let path = get_fixture_path(name);
        let default_logits = compute_logits(&path, KvCachePrecision::Auto);
        assert_same_bits(&default_logits, &compute_logits(&path, KvCachePrecision::Bits8), name);
        assert_ne!(default_logits, compute_logits(&path, KvCachePrecision::Bits16), "{name}");
    }
}

#[test]
fn outlier_key_channels_select_16_bits() {
    // Scaling the queries inversely leaves the attention scores unchanged, so only the cache sees the outliers.
    assert_8bit_cache_is_avoided(&TestDirectory::from_fixture(FIXTURE).edit_tensors(|tensors| {
        scale_weights(tensors, "k_proj", OUTLIER_SCALE, |row, _| is_outlier_channel(row));
        scale_weights(tensors, "q_proj", OUTLIER_SCALE.recip(), |row, _| is_outlier_channel(row));
    }));
}

#[test]
fn outlier_value_channels_select_16_bits() {
    assert_8bit_cache_is_avoided(&TestDirectory::from_fixture(FIXTURE).edit_tensors(|tensors| {
        scale_weights(tensors, "v_proj", OUTLIER_SCALE, |row, _| is_outlier_channel(row));
        scale_weights(tensors, "o_proj", OUTLIER_SCALE.recip(), |_, column| is_outlier_channel(column));
    }));
}

#[test]
fn large_key_bias_selects_16_bits() {
    let directory = TestDirectory::from_fixture(FIXTURE).with_config(json!({"attention_bias": true}));
    assert_8bit_cache_is_avoided(&directory.edit_tensors(|tensors| {
        let projections = tensors.iter().filter(|(name, _)| name.contains("self_attn"));
        let biases = Vec::from_iter(projections.map(|(name, weight)| {
            let outlier = if name.contains("k_proj") { OUTLIER_SCALE } else { 0.0 };
            let bias = (0..weight.shape[0]).map(|row| if is_outlier_channel(row) { outlier } else { 0.0 });
            (name.replace(".weight", ".bias"), Tensor::from_floats(&weight.shape[..1], &Vec::from_iter(bias)))
        }));
        tensors.extend(biases);
    }));
}

#[test]
fn precision_that_does_not_exist_is_rejected() {
    let latent_attention = get_fixture_path("deepseek-v3-plain-queries");
    assert_error_contains(load_with_cache(&latent_attention, KvCachePrecision::Bits8, FAST), "grouped-query attention");
    assert!(load_with_cache(&latent_attention, KvCachePrecision::Bits16, FAST).is_ok());
    assert_error_contains(load_with_cache(&get_fixture_path(FIXTURE), KvCachePrecision::Bits16, PRECISE), "float32");
}
