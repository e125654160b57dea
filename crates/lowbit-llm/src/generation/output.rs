//! The outputs of a generation: tokens, log-probabilities and token counts.

/// A token whose logit is this far below the maximum does not change the softmax denominator.
const NEGLIGIBLE_LOGIT_OFFSET: f32 = -24.0;

/// One sampled token.
#[derive(Clone, Debug)]
pub struct GeneratedToken {
    /// The token ID.
    pub id: u32,
    /// The text that became final with this token. It is empty while a character or a stop string is incomplete.
    pub text: String,
    /// Whether this is an EOS token that ends the output.
    pub is_eos: bool,
    /// The log-probabilities, if they were requested.
    pub logprobs: Option<Logprobs>,
}

/// Natural logarithms of the model's probabilities, before any penalty, temperature or grammar mask.
#[derive(Clone, Debug)]
pub struct Logprobs {
    /// The log-probability of the sampled token, or of the prompt's token.
    pub sampled: f32,
    /// The rank of that token, which is 1 if no token is more probable.
    pub rank: usize,
    /// The most probable token IDs with their log-probabilities, in descending order.
    pub top: Vec<(u32, f32)>,
}

/// The token counts of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The length of the prompt.
    pub prompt_token_count: usize,
    /// The number of prompt tokens that were already in the KV cache.
    pub cached_token_count: usize,
    /// The number of sampled tokens, including any EOS token.
    pub generated_token_count: usize,
    /// The number of draft tokens that were verified.
    pub draft_token_count: usize,
    /// The number of draft tokens that were accepted. Each saved one step.
    pub accepted_token_count: usize,
}

impl Logprobs {
    /// Computes the log-probabilities of `sampled_id` and of the `top_count` most probable tokens.
    pub(super) fn from_logits(logits: &[f32], sampled_id: u32, top_count: usize) -> Self {
        let max_logit = logits.iter().copied().fold(f32::MIN, f32::max);
        let mut denominator = 0.0;
        let mut top: Vec<(u32, f32)> = Vec::with_capacity(top_count + 1);
        for (id, logit) in (0..).zip(logits.iter().map(|logit| logit - max_logit)) {
            if logit > NEGLIGIBLE_LOGIT_OFFSET {
                denominator += f64::from(logit.exp());
            }
            if top.len() < top_count || top.last().is_some_and(|&(_, min_logit)| logit > min_logit) {
                top.insert(top.partition_point(|&(_, other_logit)| other_logit >= logit), (id, logit));
                top.truncate(top_count);
            }
        }

        let log_denominator = denominator.ln() as f32;
        top.iter_mut().for_each(|(_, logit)| *logit -= log_denominator);
        let sampled_logit = logits[sampled_id as usize];
        let rank = 1 + logits.iter().filter(|&&logit| logit > sampled_logit).count();
        Self { sampled: sampled_logit - max_logit - log_denominator, rank, top }
    }
}
