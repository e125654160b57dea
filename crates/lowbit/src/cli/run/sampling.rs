//! The sampling flags of `lowbit run`.

use clap::Args;

use crate::GenerateOverrides;

#[derive(Args)]
#[command(next_help_heading = "Sampling (defaults come from the model's generation_config.json; BIT1 is greedy)")]
pub struct SamplingArguments {
    /// The softmax temperature; 0 is greedy decoding
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Keep the K most probable tokens; 0 disables the filter
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Keep the smallest set of tokens whose cumulative probability reaches P; 1 disables the filter
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Keep tokens with at least P times the highest probability; 0 disables the filter
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Values above 1 penalize tokens that have already appeared
    #[arg(long, value_name = "R", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,
    /// The random seed, for reproducible sampling
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

impl SamplingArguments {
    pub fn to_overrides(&self) -> GenerateOverrides {
        GenerateOverrides {
            temperature: self.temperature,
            top_k: self.top_k.map(i64::from),
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            seed: self.seed.map(i128::from),
            ..GenerateOverrides::default()
        }
    }
}
