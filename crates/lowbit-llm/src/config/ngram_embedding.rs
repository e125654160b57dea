//! Reads the config keys of hashed n-gram embeddings, and derives their hash constants as transformers does.

use lowbit_compute::{Activation, ConvolutionShape};
use lowbit_formats::{ConfigReader, Result};

use super::decoder_config::DecoderConfig;
use crate::spec::{ConvolutionSpec, NgramEmbeddingSpec, NgramHash};

/// The keys through which a GGUF file gives the constants of its one layer, instead of the seed that they come from.
pub const NGRAM_MULTIPLIERS_KEY: &str = "ple_layer_multipliers";
pub const NGRAM_HEAD_SIZES_KEY: &str = "ple_head_vocab_sizes";
pub const NGRAM_ROW_COUNT_KEY: &str = "ple_row_count";

const DEFAULT_NGRAM_SIZE: usize = 3;
const DEFAULT_HEADS_PER_NGRAM: usize = 8;
const DEFAULT_CONV_KERNEL_SIZE: usize = 4;
const DEFAULT_MIN_HEAD_SIZE: usize = 20_000_000;
const DEFAULT_ROW_ALIGNMENT: usize = 128;
const DEFAULT_SHARD_COUNT: usize = 512;
const DEFAULT_SEED: u64 = 1234;

const MAX_NGRAM_SIZE: usize = 8;
const MAX_CONV_KERNEL_SIZE: usize = 8;
/// The upper bound on the heads of all layers. Each requires a search for a prime.
const MAX_TOTAL_HEAD_COUNT: usize = 1024;
/// The difference between the seeds of consecutive layers.
const LAYER_SEED_STRIDE: u64 = 10_007;

impl DecoderConfig<'_> {
    /// Returns the n-gram embeddings of each layer, for the layers that `ple_layer_ids` lists.
    /// `residual_size` is the total size of all residual streams.
    pub fn read_ngram_embeddings(&self, residual_size: usize) -> Result<Vec<Option<NgramEmbeddingSpec>>> {
        let layer_numbers: Vec<usize> = self.reader.get("ple_layer_ids")?.unwrap_or_default();
        if let Some(number) = layer_numbers.iter().find(|number| !(1..=self.layer_count).contains(number)) {
            let message = format!("ple_layer_ids has {number}; expected numbers from 1 to {}", self.layer_count);
            return Err(self.reader.make_error(message));
        }

        let mut layers = vec![None; self.layer_count];
        let selected_layers = (1..).zip(&mut layers).filter(|(number, _)| layer_numbers.contains(number));
        for (ordinal, (_, layer)) in selected_layers.enumerate() {
            *layer = Some(self.read_ngram_embedding(ordinal, residual_size)?);
        }
        Ok(layers)
    }

    /// Reads the embeddings of the layer that `ordinal` others with n-gram embeddings precede.
    fn read_ngram_embedding(&self, ordinal: usize, residual_size: usize) -> Result<NgramEmbeddingSpec> {
        let reader = &self.reader;
        let hash = self.read_ngram_hash(ordinal)?;
        let head_count = hash.head_sizes.len();
        let embedding_size = reader.get_size("ple_embed_dim")?.unwrap_or(self.hidden_size);
        if !embedding_size.is_multiple_of(head_count) {
            return Err(reader
                .make_error(format!("ple_embed_dim {embedding_size} is not a multiple of the {head_count} heads")));
        }
        let conv_kernel_size = reader.get_size("ple_conv_kernel_size")?.unwrap_or(DEFAULT_CONV_KERNEL_SIZE);
        if conv_kernel_size > MAX_CONV_KERNEL_SIZE {
            return Err(reader.make_error(format!(
                "ple_conv_kernel_size must be at most {MAX_CONV_KERNEL_SIZE}, not {conv_kernel_size}"
            )));
        }

        let used_row_count: usize = hash.head_sizes.iter().sum();
        let alignment = reader.get_size("make_ngram_vocab_size_divisible_by")?.unwrap_or(DEFAULT_ROW_ALIGNMENT);
        let row_count = reader.get(NGRAM_ROW_COUNT_KEY)?.unwrap_or(used_row_count.next_multiple_of(alignment));
        if row_count < used_row_count {
            return Err(reader
                .make_error(format!("the n-gram table has {row_count} rows, but its heads need {used_row_count}")));
        }
        let shape =
            ConvolutionShape { channel_count: residual_size, width: conv_kernel_size, dilation: hash.get_ngram_size() };
        Ok(NgramEmbeddingSpec {
            hash,
            head_dim: embedding_size / head_count,
            row_count,
            shard_count: reader.get_size("split_ngram_parts")?.unwrap_or(DEFAULT_SHARD_COUNT),
            convolution: ConvolutionSpec { shape, has_bias: false, activation: Some(Activation::Silu) },
            norm: self.norm,
        })
    }

    fn read_ngram_hash(&self, ordinal: usize) -> Result<NgramHash> {
        let reader = &self.reader;
        let ngram_size = reader.get_size("ngram_size")?.unwrap_or(DEFAULT_NGRAM_SIZE);
        if !(2..=MAX_NGRAM_SIZE).contains(&ngram_size) {
            return Err(reader.make_error(format!("ngram_size must be from 2 to {MAX_NGRAM_SIZE}, not {ngram_size}")));
        }
        let head_count = (ngram_size - 1) * reader.get_size("heads_per_ngram")?.unwrap_or(DEFAULT_HEADS_PER_NGRAM);
        if (ordinal + 1) * head_count > MAX_TOTAL_HEAD_COUNT {
            return Err(reader
                .make_error(format!("heads_per_ngram gives more than {MAX_TOTAL_HEAD_COUNT} heads in all layers")));
        }

        let seed = reader.get("seed")?.unwrap_or(DEFAULT_SEED).wrapping_add(LAYER_SEED_STRIDE * ordinal as u64);
        let vocab_size = self.require_size("vocab_size")?;
        let multipliers =
            reader.get(NGRAM_MULTIPLIERS_KEY)?.unwrap_or_else(|| generate_multipliers(seed, ngram_size, vocab_size));

        // Every head of every layer has a different prime size.
        let min_head_size = reader.get_size("ngram_vocab_size_base")?.unwrap_or(DEFAULT_MIN_HEAD_SIZE);
        let head_sizes: Vec<usize> = match reader.get::<Vec<u32>>(NGRAM_HEAD_SIZES_KEY)? {
            Some(sizes) => sizes.into_iter().map(|size| size as usize).collect(),
            None => {
                (min_head_size..).filter(|&size| is_prime(size)).skip(ordinal * head_count).take(head_count).collect()
            }
        };
        if multipliers.len() != ngram_size || head_sizes.len() != head_count || head_sizes.contains(&0) {
            let message =
                format!("the n-gram hash needs {ngram_size} multipliers and {head_count} positive head sizes");
            return Err(reader.make_error(message));
        }
        Ok(NgramHash { multipliers, head_sizes, eos_token_id: read_first_eos_token_id(reader)? })
    }
}

fn read_first_eos_token_id(reader: &ConfigReader) -> Result<u32> {
    const KEY: &str = "eos_token_id";
    if !reader.values.get(KEY).is_some_and(|value| value.is_array()) {
        return reader.require(KEY, ConfigReader::get);
    }
    let ids: Vec<u32> = reader.require(KEY, ConfigReader::get)?;
    ids.first().copied().ok_or_else(|| reader.make_unsupported_error(KEY))
}

/// Returns `count` odd multipliers from SplitMix64, whose products with a token ID fit in an `i64`.
fn generate_multipliers(seed: u64, count: usize, vocab_size: usize) -> Vec<u64> {
    const GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;
    let half_bound = i64::MAX as u64 / vocab_size as u64 / 2;
    let generate = |index: u64| {
        // The sequence starts at the generator's second output.
        let mut value = seed.wrapping_add(GAMMA.wrapping_mul(index + 2));
        value = (value ^ (value >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        value = (value ^ (value >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        2 * ((value ^ (value >> 31)) % half_bound) + 1
    };
    (0..count as u64).map(generate).collect()
}

fn is_prime(number: usize) -> bool {
    number >= 2 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}
