//! The sampler. For a given seed and logits, it returns the same token on every platform.

use std::cmp::Reverse;

use lowbit_formats::{Error, Result};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::entropy;
use super::params::SamplingParams;
use super::penalty::{TokenCounter, apply_repetition_penalty};

/// The weight of the most probable token. Weights are integers so that their sum is exact in any order.
const MAX_WEIGHT: f32 = (1u64 << 40) as f32;
/// The number of most probable tokens that the top-h filter considers, as in transformers.
const TOP_H_CANDIDATE_COUNT: usize = 100;

/// A token that has passed the filters applied so far.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub id: u32,
    logit: f32,
    /// The unnormalized probability in fixed point.
    pub weight: u64,
}

impl Candidate {
    /// Returns a key that sorts by descending probability, then by ascending token ID.
    pub fn get_sort_key(&self) -> (Reverse<u64>, u32) {
        (Reverse(self.weight), self.id)
    }
}

/// Samples tokens from logits. Its buffers are reused between calls.
///
/// The presence and frequency penalties and the penalty window need a [`RequestSampler`](crate::RequestSampler).
#[derive(Debug)]
pub struct Sampler {
    params: SamplingParams,
    rng: ChaCha8Rng,
    /// Kept in token ID order, so that the result does not depend on the standard library's selection algorithm.
    candidates: Vec<Candidate>,
    scratch: Vec<Candidate>,
    token_counter: TokenCounter,
}

impl Sampler {
    /// Validates `params` and seeds the random number generator.
    pub fn new(params: &SamplingParams) -> Result<Self> {
        params.validate()?;
        let rng = match params.seed {
            Some(seed) => ChaCha8Rng::seed_from_u64(seed),
            None => ChaCha8Rng::try_from_rng(&mut rand::rngs::SysRng)
                .map_err(|error| Error::Runtime(format!("cannot get a random seed from the system: {error}")))?,
        };
        Ok(Self {
            params: params.clone(),
            rng,
            candidates: Vec::new(),
            scratch: Vec::new(),
            token_counter: TokenCounter::default(),
        })
    }

    /// Samples the token that follows `previous_ids`, the prompt and the output so far.
    ///
    /// The repetition penalty modifies `logits` in place.
    pub fn sample(&mut self, logits: &mut [f32], previous_ids: &[u32]) -> Result<u32> {
        if self.params.repetition_penalty != 1.0 {
            apply_repetition_penalty(logits, previous_ids, self.params.repetition_penalty, &mut self.token_counter);
        }
        let max_logit = find_max_logit(logits)?;
        let SamplingParams { temperature, applies_temperature_last, .. } = self.params;
        if temperature == 0.0 {
            return Ok(find_first_index(logits, max_logit) as u32);
        }

        self.select_top_k(logits, self.get_initial_top_k());
        self.compute_weights(max_logit, if applies_temperature_last { 1.0 } else { temperature });
        self.apply_filters();
        if applies_temperature_last {
            let max_logit = self.candidates.iter().map(|candidate| candidate.logit).fold(f32::MIN, f32::max);
            self.compute_weights(max_logit, temperature);
        }
        Ok(self.sample_candidate())
    }

    /// Returns how many of the largest logits determine the sample, or `None` if all of them are needed.
    pub(super) fn count_required_logits(&self) -> Option<usize> {
        let count = if self.params.temperature == 0.0 { 1 } else { self.get_initial_top_k() };
        (count > 0 && self.params.repetition_penalty == 1.0).then_some(count)
    }

    /// Returns the number of candidates that the first filter takes, or 0 for all tokens.
    fn get_initial_top_k(&self) -> usize {
        if self.params.top_h.is_some() { TOP_H_CANDIDATE_COUNT } else { self.params.top_k }
    }

    fn apply_filters(&mut self) {
        let SamplingParams { top_h, top_k, typical_p, epsilon_cutoff, eta_cutoff, .. } = self.params;
        if let Some(top_h) = top_h {
            entropy::apply_top_h(&mut self.candidates, top_h);
            if (1..self.candidates.len()).contains(&top_k) {
                self.prune_candidates(top_k);
            }
        }
        self.apply_top_p();
        self.apply_min_p();
        if typical_p < 1.0 {
            entropy::apply_typical_p(&mut self.candidates, typical_p);
        }
        if epsilon_cutoff > 0.0 {
            entropy::apply_epsilon_cutoff(&mut self.candidates, epsilon_cutoff.into());
        }
        if eta_cutoff > 0.0 {
            entropy::apply_eta_cutoff(&mut self.candidates, eta_cutoff.into());
        }
    }

    /// Fills `candidates` with the `top_k` most probable tokens, or with all tokens if it is 0.
    ///
    /// The list is pruned each time it doubles, so most tokens cost one comparison with an increasing threshold.
    fn select_top_k(&mut self, logits: &[f32], top_k: usize) {
        let top_k = if top_k == 0 { logits.len() } else { top_k.min(logits.len()) };
        let mut threshold = f32::MIN;
        let mut capacity = 2 * top_k;

        self.candidates.clear();
        for (id, &logit) in logits.iter().enumerate() {
            if logit >= threshold {
                self.candidates.push(Candidate { id: id as u32, logit, weight: 0 });
                if self.candidates.len() == capacity {
                    threshold = self.prune_candidates(top_k);
                    capacity = 2 * self.candidates.len();
                }
            }
        }

        if self.candidates.len() > top_k {
            self.prune_candidates(top_k);
        }
    }

    /// Removes the candidates below the `top_k`-th largest logit, and returns that logit.
    fn prune_candidates(&mut self, top_k: usize) -> f32 {
        self.scratch.clone_from(&self.candidates);
        let (_, pivot, _) = self.scratch.select_nth_unstable_by(top_k - 1, |a, b| b.logit.total_cmp(&a.logit));
        let threshold = pivot.logit;

        self.candidates.retain(|candidate| candidate.logit >= threshold);
        threshold
    }

    /// Sets each candidate's weight to its softmax numerator at `temperature`.
    fn compute_weights(&mut self, max_logit: f32, temperature: f32) {
        for candidate in &mut self.candidates {
            // The standard library's `exp` rounds differently on different platforms.
            let relative_probability = libm::expf((candidate.logit - max_logit) / temperature);
            candidate.weight = (relative_probability * MAX_WEIGHT) as u64;
        }
    }

    /// Keeps the top-p nucleus. Quickselect finds its last token in linear time, without sorting.
    fn apply_top_p(&mut self) {
        if self.params.top_p == 1.0 {
            return;
        }

        let mut remaining_weight = (sum_weights(&self.candidates) as f64 * f64::from(self.params.top_p)).ceil() as u64;
        self.scratch.clone_from(&self.candidates);
        let mut search_range = &mut self.scratch[..];
        while search_range.len() > 1 {
            let middle = search_range.len() / 2;
            search_range.select_nth_unstable_by_key(middle, Candidate::get_sort_key);
            let (more_probable, less_probable) = search_range.split_at_mut(middle);
            let weight = sum_weights(more_probable);
            if weight >= remaining_weight {
                search_range = more_probable;
            } else {
                search_range = less_probable;
                remaining_weight -= weight;
            }
        }

        let last_key = search_range[0].get_sort_key();
        self.candidates.retain(|candidate| candidate.get_sort_key() <= last_key);
    }

    fn apply_min_p(&mut self) {
        let min_weight = (self.params.min_p * MAX_WEIGHT) as u64;
        self.candidates.retain(|candidate| candidate.weight >= min_weight);
    }

    /// Samples a candidate with probability proportional to its weight, by inverting the cumulative distribution.
    fn sample_candidate(&mut self) -> u32 {
        let total_weight = sum_weights(&self.candidates);
        let target_weight = ((u128::from(self.rng.next_u64()) * u128::from(total_weight)) >> 64) as u64;

        let mut cumulative_weight = 0;
        let sampled = self.candidates.iter().find(|candidate| {
            cumulative_weight += candidate.weight;
            cumulative_weight > target_weight
        });
        sampled.expect("every filter keeps a candidate with a nonzero weight").id
    }
}

pub(super) fn sum_weights(candidates: &[Candidate]) -> u64 {
    candidates.iter().map(|candidate| candidate.weight).sum()
}

/// Returns the maximum logit, or an error if it is infinite or any logit is NaN.
///
/// The comparison uses integers, because a floating-point maximum does not vectorize.
fn find_max_logit(logits: &[f32]) -> Result<f32> {
    // Maps a float's bits to an integer with the same ordering. The mapping is its own inverse.
    let map_to_ordered = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let mut max_ordered = i32::MIN;
    let mut has_nan = false;
    for logit in logits {
        max_ordered = max_ordered.max(map_to_ordered(logit.to_bits() as i32));
        has_nan |= logit.is_nan();
    }

    let max_logit = f32::from_bits(map_to_ordered(max_ordered) as u32);
    if has_nan || !max_logit.is_finite() {
        let message = "the model's arithmetic overflowed and its logits are not finite; try precise mode";
        return Err(Error::Runtime(message.into()));
    }
    Ok(max_logit)
}

/// Returns the index of the first logit equal to `value`.
///
/// It first skips whole blocks, because a loop that can exit at any element does not vectorize.
fn find_first_index(logits: &[f32], value: f32) -> usize {
    const BLOCK_SIZE: usize = 64;
    let has_no_match =
        |block: &&[f32; BLOCK_SIZE]| block.iter().fold(true, |all_differ, &logit| all_differ & (logit != value));

    let (blocks, _) = logits.as_chunks();
    let skipped_count = blocks.iter().take_while(has_no_match).count() * BLOCK_SIZE;
    skipped_count + logits[skipped_count..].iter().take_while(|&&logit| logit != value).count()
}

#[cfg(test)]
mod tests;
