//! Loads a model, and validates inputs against it.

use std::path::Path;

use lowbit_compute::CpuOptions;
use lowbit_compute::binary::{BitMatrix, Kernels, Row};
use lowbit_formats::{Error, Result};

use crate::file::Reader;
use crate::layer::{Layer, Projections};
use crate::shape::Shape;

/// The largest vocabulary for which the first layer's projections are precomputed. For a larger one, the lookup table
/// could be far larger than the file.
const MAX_PRECOMPUTED_VOCAB_SIZE: usize = 256;

/// A loaded BIT1 model.
pub struct Model {
    pub(crate) shape: Shape,
    pub(crate) kernels: Kernels,
    pub(crate) thread_pool: rayon::ThreadPool,
    /// `[vocab_size, hidden words]`
    pub(crate) embeddings: Vec<u64>,
    pub(crate) layers: Vec<Layer>,
    /// A lookup table of the first layer's projections, which depend only on the token ID.
    pub(crate) first_layer_projections: Option<Projections>,
    pub(crate) lm_head: BitMatrix,
    pub(crate) logit_scale: i64,
    pub(crate) biases: Vec<i64>,
    file_bytes: u64,
}

impl Model {
    /// Loads a BIT1 file. `options` selects the instruction set, and the thread count for batches and scoring.
    pub fn load(path: impl AsRef<Path>, options: &CpuOptions) -> Result<Self> {
        Self::from_reader(Reader::open(path.as_ref())?, options)
    }

    /// Loads a model from the contents of a BIT1 file.
    pub fn from_bytes(bytes: &[u8], options: &CpuOptions) -> Result<Self> {
        Self::from_reader(Reader::new("the model".as_ref(), bytes.len() as u64, Box::new(bytes))?, options)
    }

    fn from_reader(mut reader: Reader, options: &CpuOptions) -> Result<Self> {
        let kernels = Kernels::new(options)?;
        let shape = reader.shape;
        let embeddings = reader.read_token_table()?;
        let layers = (0..shape.layer_count)
            .map(|_| Layer::load(&kernels, &shape, &reader.read_layer()?))
            .collect::<Result<Vec<_>>>()?;

        let lm_head_bits = reader.read_token_table()?;
        let lm_head_rows = lm_head_bits.chunks(shape.hidden_word_count()).map(|bits| Row { bits, offset: 0 });
        let lm_head = kernels.load_matrix(&[&Vec::from_iter(lm_head_rows)])?;
        let biases = reader.read_biases()?;

        let first_layer = layers.first().filter(|_| shape.vocab_size <= MAX_PRECOMPUTED_VOCAB_SIZE);
        let first_layer_projections = first_layer.map(|layer| {
            let mut projections = Projections::default();
            layer.compute_projections(&kernels, &embeddings, &mut projections);
            projections
        });

        Ok(Self {
            shape,
            kernels,
            thread_pool: options.build_rayon_pool()?,
            embeddings,
            layers,
            first_layer_projections,
            lm_head,
            logit_scale: reader.logit_scale,
            biases,
            file_bytes: reader.file_bytes,
        })
    }

    /// The model's dimensions.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// The size of the model's file in bytes.
    pub fn file_bytes(&self) -> u64 {
        self.file_bytes
    }

    /// The binary kernels that the model runs on.
    pub fn kernels(&self) -> &Kernels {
        &self.kernels
    }

    /// The number of threads that batches and scoring use.
    pub fn thread_count(&self) -> usize {
        self.thread_pool.current_num_threads()
    }

    /// The number of preceding bytes that can affect a prediction. It is `None`, or unbounded, unless every attention
    /// slope is positive.
    pub fn receptive_field(&self) -> Option<usize> {
        self.layers.iter().map(|layer| layer.heads.max_lookback()).sum()
    }

    /// The maximum sequence length. It is `None`, or unlimited, if the [receptive field](Self::receptive_field) is
    /// bounded.
    pub fn max_context_length(&self) -> Option<usize> {
        self.receptive_field().is_none().then_some(self.shape.max_sequence_length)
    }

    /// Counts the binary multiply-accumulates (XOR and popcount of one bit) in the matmuls of one token.
    pub fn count_macs_per_token(&self, includes_lm_head: bool) -> usize {
        let precomputed_layer_count = usize::from(self.first_layer_projections.is_some());
        let computed_layers = &self.layers[precomputed_layer_count..];
        let projection_macs: usize =
            computed_layers.iter().map(|layer| layer.fused.mac_count() + layer.down.mac_count()).sum();
        let output_macs: usize = self.layers.iter().map(|layer| layer.output.mac_count()).sum();
        let lm_head_macs = if includes_lm_head { self.lm_head.mac_count() } else { 0 };
        projection_macs + output_macs + lm_head_macs
    }

    /// Returns an error if appending `new_byte_count` bytes to a sequence of `length` bytes would exceed the context.
    pub fn check_length(&self, length: usize, new_byte_count: usize) -> Result<()> {
        match self.max_context_length() {
            Some(max_length) if length.saturating_add(new_byte_count) > max_length => Err(Error::Input(format!(
                "a sequence of {length} bytes plus {new_byte_count} new bytes exceeds the model's maximum sequence \
                 length of {max_length}; only a model whose attention slopes are all positive has no such limit"
            ))),
            _ => Ok(()),
        }
    }

    /// Returns an error if `text` is empty or has a byte outside the vocabulary. The message refers to it as `name`.
    pub(crate) fn check_text(&self, name: &str, text: &[u8]) -> Result<()> {
        let vocab_size = self.shape.vocab_size;
        match text.iter().position(|&byte| usize::from(byte) >= vocab_size) {
            Some(offset) => Err(Error::Input(format!(
                "the {name} has the byte {0} (0x{0:02X}) at offset {offset}, outside the model's vocabulary of \
                 {vocab_size} tokens",
                text[offset]
            ))),
            None if text.is_empty() => Err(Error::Input(format!("the {name} is empty"))),
            None => Ok(()),
        }
    }
}
