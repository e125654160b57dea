//! Prometheus metrics: response counts, token latencies and the engine's statistics.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use axum::http::StatusCode;
use lowbit_llm::EngineStats;
use prometheus_client::encoding::text::{encode_eof, encode_registry};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

const METRIC_PREFIX: &str = "lowbit";

/// Each latency bucket's upper bound is this multiple of the previous one.
const BUCKET_GROWTH_FACTOR: f64 = 2.0;
/// The first bucket's upper bound. It suits a small model on a GPU.
const FIRST_BUCKET_SECONDS: f64 = 0.001;
/// The last finite bucket ends at about 9 minutes, which covers a long prefill on a CPU.
const TIME_TO_FIRST_TOKEN_BUCKET_COUNT: u16 = 20;
/// The last finite bucket ends at about 16 seconds.
const INTER_TOKEN_LATENCY_BUCKET_COUNT: u16 = 15;

type StatusLabels = [(&'static str, u16); 1];

/// The metrics that the server records itself.
pub struct Metrics {
    registry: Registry,
    response_counts: Family<StatusLabels, Counter>,
    time_to_first_token: Histogram,
    inter_token_latency: Histogram,
}

impl Metrics {
    pub fn new() -> Self {
        let create_histogram = |bucket_count| {
            Histogram::new(exponential_buckets(FIRST_BUCKET_SECONDS, BUCKET_GROWTH_FACTOR, bucket_count))
        };
        let response_counts = Family::default();
        let time_to_first_token = create_histogram(TIME_TO_FIRST_TOKEN_BUCKET_COUNT);
        let inter_token_latency = create_histogram(INTER_TOKEN_LATENCY_BUCKET_COUNT);

        // The encoder appends `_total` to the name of each counter, and a period to each description.
        let mut registry = Registry::with_prefix(METRIC_PREFIX);
        registry.register("responses", "HTTP responses by status code", response_counts.clone());
        registry.register(
            "time_to_first_token_seconds",
            "Time from receiving a request to the first token of each of its sequences",
            time_to_first_token.clone(),
        );
        registry.register(
            "inter_token_latency_seconds",
            "Time between consecutive tokens of a sequence",
            inter_token_latency.clone(),
        );

        Self { registry, response_counts, time_to_first_token, inter_token_latency }
    }

    pub fn record_response(&self, status: StatusCode) {
        self.response_counts.get_or_create(&[("status", status.as_u16())]).inc();
    }

    /// Creates the latency recorder for one sequence of a request that was received at `arrival_time`.
    pub fn create_latency_recorder(&self, arrival_time: Instant) -> TokenLatencyRecorder {
        TokenLatencyRecorder {
            time_to_first_token: self.time_to_first_token.clone(),
            inter_token_latency: self.inter_token_latency.clone(),
            arrival_time,
            previous_token_time: None,
        }
    }

    /// Encodes these metrics and `engine_stats` in the OpenMetrics text format.
    pub fn encode_text(&self, engine_stats: Option<&EngineStats>) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        encode_registry(&mut text, &self.registry)?;
        if let Some(stats) = engine_stats {
            encode_registry(&mut text, &snapshot_engine_stats(stats))?;
        }
        encode_eof(&mut text)?;
        Ok(text)
    }
}

/// Records the time to first token and the inter-token latencies of one sequence.
#[derive(Clone)]
pub struct TokenLatencyRecorder {
    time_to_first_token: Histogram,
    inter_token_latency: Histogram,
    arrival_time: Instant,
    previous_token_time: Option<Instant>,
}

impl TokenLatencyRecorder {
    /// Records a token that the server received from the engine at `token_time`.
    pub fn record_token(&mut self, token_time: Instant) {
        match self.previous_token_time.replace(token_time) {
            None => self.time_to_first_token.observe((token_time - self.arrival_time).as_secs_f64()),
            Some(previous_time) => self.inter_token_latency.observe((token_time - previous_time).as_secs_f64()),
        }
    }
}

/// Copies the current values of `stats` into a registry.
fn snapshot_engine_stats(stats: &EngineStats) -> Registry {
    let gauges = [
        ("running", &stats.running_count, "Sequences in the running batch"),
        (
            "waiting",
            &stats.waiting_count,
            "Sequences that are waiting for a batch slot, for KV cache memory or for a slow client",
        ),
        ("cache_bytes", &stats.cache_bytes, "KV cache memory in use when a sequence last finished"),
    ];
    let counters = [
        ("steps", &stats.step_count, "Forward steps"),
        ("prompt_tokens", &stats.prompt_token_count, "Prompt tokens, including cached tokens"),
        ("cached_tokens", &stats.cached_token_count, "Prompt tokens that were found in the prefix cache"),
        ("generated_tokens", &stats.generated_token_count, "Generated tokens"),
        ("guessed_tokens", &stats.draft_token_count, "Draft tokens that speculative decoding verified"),
        ("accepted_tokens", &stats.accepted_token_count, "Draft tokens that speculative decoding accepted"),
        ("cancelled", &stats.cancelled_count, "Sequences that were cancelled because the client disconnected"),
        ("preempted", &stats.preemption_count, "Times that an unfinished sequence was moved back to the queue"),
    ];

    let load_value = |value: &AtomicUsize| value.load(Ordering::Relaxed);
    let mut registry = Registry::with_prefix(METRIC_PREFIX);
    for (name, value, description) in gauges {
        registry.register(name, description, ConstGauge::new(load_value(value) as i64));
    }
    for (name, value, description) in counters {
        registry.register(name, description, ConstCounter::new(load_value(value) as u64));
    }
    registry
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn assert_has_lines(text: &str, expected_lines: &[&str]) {
        for expected in expected_lines {
            assert!(text.lines().any(|line| line == *expected), "missing line {expected:?} in:\n{text}");
        }
    }

    #[test]
    fn counters_and_gauges_have_their_documented_names() {
        let metrics = Metrics::new();
        for status in [StatusCode::OK, StatusCode::OK, StatusCode::TOO_MANY_REQUESTS] {
            metrics.record_response(status);
        }
        let stats = EngineStats::default();
        stats.running_count.store(3, Ordering::Relaxed);
        stats.draft_token_count.store(7, Ordering::Relaxed);

        let text = metrics.encode_text(Some(&stats)).unwrap();
        assert_has_lines(
            &text,
            &[
                "lowbit_responses_total{status=\"200\"} 2",
                "lowbit_responses_total{status=\"429\"} 1",
                "lowbit_running 3",
                "lowbit_waiting 0",
                "lowbit_cache_bytes 0",
                "lowbit_steps_total 0",
                "lowbit_prompt_tokens_total 0",
                "lowbit_cached_tokens_total 0",
                "lowbit_generated_tokens_total 0",
                "lowbit_guessed_tokens_total 7",
                "lowbit_accepted_tokens_total 0",
                "lowbit_cancelled_total 0",
                "lowbit_preempted_total 0",
            ],
        );
        assert_eq!(text.find("# EOF\n"), Some(text.len() - "# EOF\n".len()));
    }

    #[test]
    fn first_token_and_later_tokens_use_separate_histograms() {
        let metrics = Metrics::new();
        let arrival_time = Instant::now();
        let mut recorder = metrics.create_latency_recorder(arrival_time);
        for milliseconds in [1500, 1750, 2250] {
            recorder.record_token(arrival_time + Duration::from_millis(milliseconds));
        }

        assert_has_lines(
            &metrics.encode_text(None).unwrap(),
            &[
                "lowbit_time_to_first_token_seconds_count 1",
                "lowbit_time_to_first_token_seconds_sum 1.5",
                "lowbit_time_to_first_token_seconds_bucket{le=\"1.024\"} 0",
                "lowbit_time_to_first_token_seconds_bucket{le=\"2.048\"} 1",
                "lowbit_inter_token_latency_seconds_count 2",
                "lowbit_inter_token_latency_seconds_sum 0.75",
                "lowbit_inter_token_latency_seconds_bucket{le=\"0.256\"} 1",
            ],
        );
    }
}
