//! Evaluates fan-out, nearest-neighbor and MMR retrieval on the validation queries.

use std::collections::BTreeSet;

use lowbit_fanout::{Candidates, Hit, Index, MMR_POOL_SIZE, Method, Model, SearchConfig, Vectors};
use lowbit_formats::Result;

use super::example::Example;

/// Metrics are computed over this many results per query.
const TOP_K: usize = 10;
/// The MMR relevance weights to try.
const MMR_RELEVANCES: [f32; 8] = [0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95];

/// The quality of the top 10 results, averaged over queries. Ordered by `intent_coverage`, then by `precision`.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct RetrievalMetrics {
    /// The number of distinct query intents (meanings) that have a relevant result.
    pub intent_coverage: f64,
    /// The fraction of the results that are relevant.
    pub precision: f64,
}

/// The validation metrics of each retrieval method.
#[derive(Clone, Copy, Debug)]
pub struct MethodComparison {
    /// Fan-out search with the saved model.
    pub fanout: RetrievalMetrics,
    /// Nearest-neighbor search.
    pub nearest: RetrievalMetrics,
    /// MMR with `mmr_relevance`.
    pub mmr: RetrievalMetrics,
    /// The relevance weight with which MMR scored best.
    pub mmr_relevance: f32,
}

impl MethodComparison {
    /// Selects the method with the best metrics. Ties go to the simpler method: nearest, then MMR, then fan-out.
    pub fn select_search_config(&self) -> SearchConfig {
        let mut best_method = Method::Nearest;
        let mut best_metrics = self.nearest;
        for (method, metrics) in [(Method::Mmr, self.mmr), (Method::Fanout, self.fanout)] {
            if metrics > best_metrics {
                best_method = method;
                best_metrics = metrics;
            }
        }
        SearchConfig { method: best_method, mmr_relevance: self.mmr_relevance }
    }
}

/// One query's results by the two baseline methods.
struct BaselineHits {
    nearest: Vec<Hit>,
    /// One list for each of [`MMR_RELEVANCES`].
    mmr: [Vec<Hit>; MMR_RELEVANCES.len()],
}

pub struct RetrievalEvaluator {
    examples: Vec<Example>,
    queries: Vectors,
}

impl RetrievalEvaluator {
    pub fn new(examples: Vec<Example>) -> Result<Self> {
        let values = Vec::from_iter(examples.iter().flat_map(|example| example.query.iter().copied()));
        Ok(Self { queries: Vectors::new(values, examples[0].query.len())?, examples })
    }

    pub fn query_count(&self) -> usize {
        self.examples.len()
    }

    /// Evaluates nearest-neighbor search and MMR. The fan-out metrics of the result are zero.
    pub fn evaluate_baselines(&self, index: &Index) -> Result<MethodComparison> {
        let rank_candidates = |candidates: &Candidates| BaselineHits {
            nearest: candidates.merge_round_robin(TOP_K),
            mmr: MMR_RELEVANCES.map(|relevance| candidates.rerank_mmr(TOP_K, relevance)),
        };
        let results = index.search(&self.queries, 1, MMR_POOL_SIZE, rank_candidates)?;

        let mut comparison = MethodComparison {
            fanout: RetrievalMetrics::default(),
            nearest: self.compute_metrics(results.iter().map(|hits| &hits.nearest)),
            mmr: RetrievalMetrics::default(),
            mmr_relevance: 0.0,
        };
        for (relevance_index, relevance) in MMR_RELEVANCES.into_iter().enumerate() {
            let metrics = self.compute_metrics(results.iter().map(|hits| &hits.mmr[relevance_index]));
            if metrics >= comparison.mmr {
                comparison.mmr = metrics;
                comparison.mmr_relevance = relevance;
            }
        }
        Ok(comparison)
    }

    pub fn evaluate_model(&self, index: &Index, model: &Model) -> Result<RetrievalMetrics> {
        let directions = model.run(&self.queries)?;
        let direction_count = model.shape().direction_count;
        let results =
            index.search(&directions, direction_count, TOP_K, |candidates| candidates.merge_round_robin(TOP_K))?;
        Ok(self.compute_metrics(results.iter()))
    }

    /// `results` yields the hits of each validation query, in order.
    fn compute_metrics<'a>(&self, results: impl Iterator<Item = &'a Vec<Hit>>) -> RetrievalMetrics {
        let mut covered_intent_count = 0;
        let mut relevant_hit_count = 0;
        for (hits, example) in results.zip(&self.examples) {
            let intents = Vec::from_iter(hits.iter().filter_map(|hit| example.find_intent(hit.index as u32)));
            covered_intent_count += BTreeSet::from_iter(&intents).len();
            relevant_hit_count += intents.len();
        }

        let query_count = self.query_count() as f64;
        RetrievalMetrics {
            intent_coverage: covered_intent_count as f64 / query_count,
            precision: relevant_hit_count as f64 / (TOP_K as f64 * query_count),
        }
    }
}
