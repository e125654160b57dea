//! Rotary position embedding (RoPE): frequencies, and the cosine and sine table that they give.

use std::fmt;
use std::sync::Arc;

use serde_json::{Map, Value};

/// The frequencies and scales of a rotary position embedding, after any RoPE scaling. Clones share the frequencies.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// The angle per position in radians, for each channel pair of a head.
    pub(crate) frequencies: Arc<[f64]>,
    /// The scale on cosines and sines, which is YaRN's attention factor.
    pub(crate) attention_factor: f64,
    /// The additional scale that MLA applies to attention scores under YaRN.
    pub(crate) mla_softmax_scale: f64,
    /// The context length that the RoPE scaling supports.
    pub(crate) max_context_length: usize,
    /// Each position is rounded down to a multiple of this.
    pub(crate) block_size: usize,
    /// The settings that the other fields were computed from.
    pub(crate) source: Arc<RopeSource>,
}

/// The config of a [`Rope`], which only exporters read. It is not compared or printed, because different configs can
/// describe the same RoPE.
pub struct RopeSource {
    pub rope_type: String,
    pub theta: f64,
    /// The context length before scaling.
    pub original_context_length: usize,
    /// The contents of `rope_parameters`.
    pub parameters: Map<String, Value>,
}

impl PartialEq for RopeSource {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for RopeSource {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RopeSource").finish_non_exhaustive()
    }
}

impl Rope {
    /// Returns the number of rotated channels in a head.
    pub fn get_rotary_dim(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Returns a RoPE that rotates each token as the first token of its block of `block_size` tokens.
    pub(crate) fn align_to_blocks(&self, block_size: usize) -> Self {
        Self { block_size, ..self.clone() }
    }

    /// Divides each frequency by the corresponding element of `divisors`.
    pub(crate) fn divide_frequencies(&mut self, divisors: &[f32]) {
        let pairs = self.frequencies.iter().zip(divisors);
        self.frequencies = pairs.map(|(frequency, &divisor)| frequency / f64::from(divisor)).collect();
    }

    /// Appends the row for `position` to `table`: the cosine of each pair's angle, followed by the sines.
    pub(crate) fn append_table_row(&self, position: usize, table: &mut Vec<f32>) {
        let position = position - position % self.block_size;
        let row_start = table.len();
        table.resize(row_start + self.get_rotary_dim(), 0.0);
        let (cosines, sines) = table[row_start..].split_at_mut(self.frequencies.len());
        for (pair_index, frequency) in self.frequencies.iter().enumerate() {
            let (sine, cosine) = (position as f64 * frequency).sin_cos();
            cosines[pair_index] = (cosine * self.attention_factor) as f32;
            sines[pair_index] = (sine * self.attention_factor) as f32;
        }
    }
}
