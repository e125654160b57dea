//! Options for BIT1 training.

use std::time::Duration;

use lowbit_bit1::Shape;
use lowbit_compute::CpuOptions;
use lowbit_formats::{Error, Result};
use serde::{Deserialize, Serialize};

use super::layer::HEAD_COUNT;
use crate::schedule::TrainingBudget;

/// Limit on the hidden size and on the intermediate size.
const MAX_WIDTH: usize = 4096;
const MAX_LAYER_COUNT: usize = 16;
/// Training needs about 40 bytes of memory per parameter.
const MAX_PARAMETER_COUNT: usize = 1 << 27;
/// The vocabulary size for a text that is not pure ASCII.
pub(super) const BYTE_VOCAB_SIZE: usize = 256;
/// Written to the file's header. It limits only the reference C program: a trained model's slopes are all positive, so
/// lowbit runs it at any length.
const MAX_SEQUENCE_LENGTH: usize = 2048;

/// The model dimensions that a user chooses. The defaults suit 1 MB of text and 30 minutes on two cores.
///
/// For a fixed training time, `hidden_size` lowers the loss most and `intermediate_size` least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelSize {
    /// Bits in the hidden state. It must be even.
    #[serde(rename = "width")]
    pub hidden_size: usize,
    /// The number of layers. The receptive field is `layer_count + 1` bytes.
    #[serde(rename = "layers")]
    pub layer_count: usize,
    /// Bits in the inner activation of each feed-forward block.
    #[serde(rename = "feed_forward")]
    pub intermediate_size: usize,
}

impl Default for ModelSize {
    fn default() -> Self {
        Self { hidden_size: 768, layer_count: 4, intermediate_size: 128 }
    }
}

impl ModelSize {
    pub(super) fn to_shape(self, vocab_size: usize) -> Shape {
        Shape {
            vocab_size,
            hidden_size: self.hidden_size,
            layer_count: self.layer_count,
            head_count: HEAD_COUNT,
            intermediate_size: self.intermediate_size,
            max_sequence_length: MAX_SEQUENCE_LENGTH,
        }
    }

    fn validate(self) -> Result<(), String> {
        let check_range = |name: &str, value: usize, max_value: usize| {
            if (1..=max_value).contains(&value) {
                return Ok(());
            }
            Err(format!("the {name} must be from 1 to {max_value}, not {value}"))
        };
        check_range("width", self.hidden_size, MAX_WIDTH)?;
        check_range("number of layers", self.layer_count, MAX_LAYER_COUNT)?;
        check_range("feed-forward width", self.intermediate_size, MAX_WIDTH)?;
        if !self.hidden_size.is_multiple_of(HEAD_COUNT) {
            return Err(format!("the width must be even, not {}", self.hidden_size));
        }

        let parameter_count = self.to_shape(BYTE_VOCAB_SIZE).weight_count();
        if parameter_count > MAX_PARAMETER_COUNT {
            return Err(format!(
                "the model would have {parameter_count} parameters, and the limit is {MAX_PARAMETER_COUNT}"
            ));
        }
        Ok(())
    }
}

/// Options for [`train`](super::train).
#[derive(Clone, Copy, Debug)]
pub struct TrainOptions {
    /// The dimensions of the model.
    pub model_size: ModelSize,
    /// The total training time or step count. The default is 30 minutes.
    pub budget: TrainingBudget,
    /// Random seed for weight initialization and batch sampling.
    pub seed: u64,
    /// The thread count and instruction set.
    pub cpu: CpuOptions,
}

impl Default for TrainOptions {
    fn default() -> Self {
        Self {
            model_size: ModelSize::default(),
            budget: TrainingBudget::Time(Duration::from_mins(30)),
            seed: 0,
            cpu: CpuOptions::default(),
        }
    }
}

impl TrainOptions {
    pub(super) fn validate(&self) -> Result<()> {
        self.model_size.validate().map_err(Error::Input)?;
        self.cpu.resolve_thread_count()?;
        self.budget.validate()
    }
}
