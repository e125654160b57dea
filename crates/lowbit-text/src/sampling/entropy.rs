//! The sampling filters that depend on the entropy or the normalized probabilities of the candidates.
//!
//! Each keeps at least one candidate with a nonzero weight. They use `libm`, whose rounding is platform-independent.

use super::sampler::{Candidate, sum_weights};

/// The distribution that the weights of a list of candidates define.
#[derive(Clone, Copy)]
struct Distribution {
    total_weight: f64,
}

impl Distribution {
    fn new(candidates: &[Candidate]) -> Self {
        Self { total_weight: sum_weights(candidates) as f64 }
    }

    fn compute_probability(self, candidate: &Candidate) -> f64 {
        candidate.weight as f64 / self.total_weight
    }

    fn compute_surprisal(self, candidate: &Candidate) -> f64 {
        -libm::log(self.compute_probability(candidate))
    }

    fn compute_entropy_term(self, candidate: &Candidate) -> f64 {
        if candidate.weight == 0 {
            0.0
        } else {
            self.compute_probability(candidate) * self.compute_surprisal(candidate)
        }
    }

    fn compute_entropy(self, candidates: &[Candidate]) -> f64 {
        candidates.iter().map(|candidate| self.compute_entropy_term(candidate)).sum()
    }
}

/// Keeps the most probable candidates while the sum of their entropy terms is at most `top_h` times the entropy.
pub fn apply_top_h(candidates: &mut Vec<Candidate>, top_h: f32) {
    candidates.sort_unstable_by_key(Candidate::get_sort_key);
    let distribution = Distribution::new(candidates);
    let max_entropy = f64::from(top_h) * distribution.compute_entropy(candidates);

    let mut cumulative_entropy = 0.0;
    let kept_candidates = candidates.iter().take_while(|candidate| {
        cumulative_entropy += distribution.compute_entropy_term(candidate);
        cumulative_entropy <= max_entropy
    });
    let kept_count = kept_candidates.count().max(1);
    candidates.truncate(kept_count);
    candidates.sort_unstable_by_key(|candidate| candidate.id);
}

/// Keeps the candidates whose surprisal is closest to the entropy, until their probability reaches `typical_p`.
pub fn apply_typical_p(candidates: &mut Vec<Candidate>, typical_p: f32) {
    candidates.retain(|candidate| candidate.weight > 0);
    let distribution = Distribution::new(candidates);
    let entropy = distribution.compute_entropy(candidates);
    let compute_deviation = |candidate: &Candidate| (distribution.compute_surprisal(candidate) - entropy).abs();

    // Non-negative floats have the same order as their bits.
    let mut sorted = Vec::from_iter(candidates.iter());
    sorted.sort_by_cached_key(|candidate| compute_deviation(candidate).to_bits());
    let mut cumulative_weight = 0;
    let last_kept = sorted.into_iter().find(|candidate| {
        cumulative_weight += candidate.weight;
        cumulative_weight as f64 >= f64::from(typical_p) * distribution.total_weight
    });

    let max_deviation = last_kept.map_or(f64::INFINITY, compute_deviation);
    candidates.retain(|candidate| compute_deviation(candidate) <= max_deviation);
}

/// Keeps the candidates with a probability of at least `min_probability`, and the most probable ones.
pub fn apply_epsilon_cutoff(candidates: &mut Vec<Candidate>, min_probability: f64) {
    let distribution = Distribution::new(candidates);
    let max_weight = candidates.iter().map(|candidate| candidate.weight).max();
    candidates.retain(|candidate| {
        distribution.compute_probability(candidate) >= min_probability || Some(candidate.weight) == max_weight
    });
}

/// Applies an epsilon cutoff of at most `eta`, which decreases as the entropy increases.
pub fn apply_eta_cutoff(candidates: &mut Vec<Candidate>, eta: f64) {
    let entropy = Distribution::new(candidates).compute_entropy(candidates);
    apply_epsilon_cutoff(candidates, eta.min(eta.sqrt() * libm::exp(-entropy)));
}
