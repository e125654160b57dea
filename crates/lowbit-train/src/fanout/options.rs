//! The inputs and options of fan-out training.

use std::path::PathBuf;
use std::time::Duration;

use lowbit_compute::CpuOptions;
use lowbit_fanout::{Corpus, Shape, Vectors, is_zero};
use lowbit_formats::{Error, ProgressCallback, Result};

use crate::schedule::TrainingBudget;

const DIRECTION_COUNT: usize = 10;
const HEAD_DIM: usize = 32;
/// The ratio of the MLP's intermediate size to the hidden size.
const MLP_RATIO: usize = 2;
const MAX_HIDDEN_SIZE: usize = 2048;
const MAX_LAYER_COUNT: usize = 8;
const MIN_DOCUMENT_COUNT: usize = 50;

/// The documents to index, and the source of their vectors.
pub enum Documents {
    /// Texts that an encoder embeds.
    Texts {
        /// The texts.
        corpus: Corpus,
        /// The encoder's directory, or its name on the Hugging Face Hub.
        encoder_name: String,
    },
    /// Precomputed vectors.
    Vectors {
        /// Either one text for each vector, or empty.
        corpus: Corpus,
        /// One vector for each document. A zero vector marks an empty document.
        vectors: Vectors,
    },
}

impl Documents {
    pub(super) fn count(&self) -> usize {
        match self {
            Self::Texts { corpus, .. } => corpus.texts.len(),
            Self::Vectors { vectors, .. } => vectors.count(),
        }
    }

    /// Returns whether each document is empty: its precomputed vector is zero, or else its text is blank.
    pub(super) fn compute_empty_mask(&self) -> Vec<bool> {
        match self {
            Self::Texts { corpus, .. } => corpus.texts.iter().map(|text| text.trim().is_empty()).collect(),
            Self::Vectors { vectors, .. } => vectors.rows().map(is_zero).collect(),
        }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let (Self::Texts { corpus, .. } | Self::Vectors { corpus, .. }) = self;
        let text_count = corpus.texts.len();
        let document_count = self.count();
        if text_count != 0 && text_count != document_count {
            return Err(Error::Input(format!(
                "there are {document_count} vectors for {text_count} documents; each document needs one, and an empty \
                 document's is zero"
            )));
        }

        let non_empty_count = self.compute_empty_mask().iter().filter(|&&is_empty| !is_empty).count();
        if non_empty_count < MIN_DOCUMENT_COUNT {
            return Err(Error::Input(format!(
                "the corpus has {non_empty_count} documents, and training needs at least {MIN_DOCUMENT_COUNT} that are \
                 not empty"
            )));
        }
        Ok(())
    }
}

/// Options for [`train`](super::train).
#[derive(Clone)]
pub struct TrainOptions {
    /// A JSON or JSON Lines file of queries and their relevant results. Without it, queries are synthesized from the corpus.
    pub sets: Option<PathBuf>,
    /// The model's hidden size. It must be a multiple of 32.
    pub hidden_size: usize,
    /// The number of layers. Each has self-attention, cross-attention and an MLP of twice the hidden size.
    pub layer_count: usize,
    /// The total training time or step count, excluding embedding. The default is 5 minutes. A time budget also ends
    /// after 30 epochs.
    pub budget: TrainingBudget,
    /// Random seed for weight initialization and batch sampling.
    pub seed: u64,
    /// The thread count and instruction set.
    pub cpu: CpuOptions,
    /// Receives the progress of the encoder's download and of embedding, and can cancel either.
    pub progress: Option<ProgressCallback>,
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self {
            sets: None,
            hidden_size: 256,
            layer_count: 1,
            budget: TrainingBudget::Time(Duration::from_mins(5)),
            seed: 0,
            cpu: CpuOptions::default(),
            progress: None,
        }
    }
}

impl TrainOptions {
    pub(super) fn validate(&self) -> Result<()> {
        self.budget.validate()?;
        // The embedding size is not known until the encoder is loaded, and no other check depends on it.
        self.build_shape(1).map(drop)
    }

    pub(super) fn build_shape(&self, embedding_size: usize) -> Result<Shape> {
        let Self { hidden_size, layer_count, .. } = *self;
        if hidden_size > MAX_HIDDEN_SIZE || layer_count > MAX_LAYER_COUNT {
            return Err(Error::Input(format!(
                "training supports a hidden size of at most {MAX_HIDDEN_SIZE} and at most {MAX_LAYER_COUNT} layers, not \
                 {hidden_size} and {layer_count}"
            )));
        }

        let shape = Shape {
            hidden_size,
            embedding_size,
            layer_count,
            head_count: hidden_size / HEAD_DIM,
            intermediate_size: MLP_RATIO * hidden_size,
            direction_count: DIRECTION_COUNT,
        };
        shape.validate().map_err(Error::Input)?;
        Ok(shape)
    }
}
