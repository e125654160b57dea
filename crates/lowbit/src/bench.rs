//! Measures prefill and decode throughput as `llama-bench` does, and compares each with the roofline.

use std::time::Instant;

use lowbit_compute::PeakThroughput;
use lowbit_formats::{Error, Result};
use lowbit_llm::{BatchEntry, Phase, Sequence, TensorKind, TokenMixer};

use crate::{Backend, Model};

const MAX_SEQUENCE_LENGTH: usize = 1 << 24;
/// A prime multiplier that spreads the synthetic token IDs over the vocabulary.
pub(crate) const TOKEN_STRIDE: usize = 7919;

/// The workload of a benchmark.
#[derive(Clone, Copy, Debug)]
pub struct BenchOptions {
    /// The prompt length of the prefill test, which computes logits for the last token only. 0 skips the test.
    pub prefill_length: usize,
    /// The number of steps in the decode test. 0 skips the test.
    pub decode_length: usize,
    /// The number of tokens in each sequence's KV cache when either test starts.
    pub depth: usize,
    /// The number of sequences in each step.
    pub batch_size: usize,
    /// The number of timed runs, which follow one warm-up run.
    pub run_count: usize,
}

impl BenchOptions {
    /// Returns the length of each sequence at the end of the longer test.
    fn get_final_length(&self) -> usize {
        self.depth.saturating_add(self.prefill_length.max(self.decode_length))
    }

    pub(crate) fn validate(&self) -> Result<()> {
        if self.batch_size == 0 || self.run_count == 0 || self.prefill_length.max(self.decode_length) == 0 {
            return Err(Error::Input("a benchmark needs at least one token, one sequence and one run".into()));
        }
        if self.get_final_length() > MAX_SEQUENCE_LENGTH {
            return Err(Error::Input(format!("a benchmark's sequences may have at most {MAX_SEQUENCE_LENGTH} tokens")));
        }
        Ok(())
    }
}

/// A throughput in tokens per second, summed over the batch.
#[derive(Clone, Copy, Debug)]
pub struct Throughput {
    /// The median of the timed runs.
    pub measured: f64,
    /// The lower of the memory-bound and the compute-bound throughput.
    pub roofline: f64,
}

/// The result of [`Model::run_benchmark`].
#[derive(Clone, Copy, Debug)]
pub struct BenchmarkResult {
    /// The prefill throughput, unless that test was skipped.
    pub prefill: Option<Throughput>,
    /// The decode throughput, unless that test was skipped.
    pub decode: Option<Throughput>,
    /// The device's median memory bandwidth and arithmetic throughput.
    pub peak: PeakThroughput,
}

/// One run of a test: `step_count` steps, each of which adds `tokens_per_step` tokens to every sequence.
#[derive(Clone, Copy)]
struct Workload {
    phase: Phase,
    step_count: usize,
    tokens_per_step: usize,
}

impl<D: Backend> Model<D> {
    /// Times the model on synthetic tokens, and measures the roofline after each run. The roofline benchmark takes
    /// 1 GiB of device memory beyond the model.
    pub fn run_benchmark(&self, options: &BenchOptions) -> Result<BenchmarkResult> {
        let max_context_length = self.decoder().spec().max_context_length;
        if options.get_final_length() > max_context_length {
            return Err(Error::ContextExceeded { token_count: options.get_final_length(), max_context_length });
        }
        options.validate()?;

        let mut contexts = vec![Sequence::default(); options.batch_size];
        self.run_synthetic_step(&mut contexts, options.depth, Phase::Prefill)?;
        let measure_peak_throughput = self.decoder().device().create_roofline_benchmark()?;
        let mut peaks = Vec::new();

        let mut measure_workload = |workload: Workload| -> Result<Option<Throughput>> {
            let token_count = options.batch_size * workload.step_count * workload.tokens_per_step;
            if token_count == 0 {
                return Ok(None);
            }
            self.time_workload(&mut contexts, workload)?;

            let mut measurements = Vec::new();
            let mut rooflines = Vec::new();
            for _ in 0..options.run_count {
                let expert_bytes_before = self.decoder().get_expert_cache_stats().used_bytes;
                measurements.push(token_count as f64 / self.time_workload(&mut contexts, workload)?);
                let expert_bytes = self.decoder().get_expert_cache_stats().used_bytes - expert_bytes_before;

                let peak = measure_peak_throughput()?;
                rooflines.push(self.compute_roofline(&peak, options, workload, expert_bytes / workload.step_count));
                peaks.push(peak);
            }
            Ok(Some(Throughput { measured: compute_median(measurements), roofline: compute_median(rooflines) }))
        };
        let prefill = measure_workload(Workload {
            phase: Phase::Prefill,
            step_count: 1,
            tokens_per_step: options.prefill_length,
        })?;
        let decode =
            measure_workload(Workload { phase: Phase::Decode, step_count: options.decode_length, tokens_per_step: 1 })?;

        let peak = PeakThroughput {
            bytes_per_second: compute_median(peaks.iter().map(|peak| peak.bytes_per_second).collect()),
            macs_per_second: compute_median(peaks.iter().map(|peak| peak.macs_per_second).collect()),
        };
        Ok(BenchmarkResult { prefill, decode, peak })
    }

    /// Runs `workload` from the state of `sequences`, restores that state, and returns the elapsed seconds.
    fn time_workload(&self, sequences: &mut [Sequence<D>], workload: Workload) -> Result<f64> {
        let depth = sequences[0].token_ids().len();
        sequences.iter_mut().for_each(|sequence| sequence.add_snapshot(depth));
        let start = Instant::now();
        for _ in 0..workload.step_count {
            self.run_synthetic_step(sequences, workload.tokens_per_step, workload.phase)?;
        }
        let seconds = start.elapsed().as_secs_f64();
        for sequence in sequences {
            sequence.restore(depth);
        }
        Ok(seconds)
    }

    /// Appends `token_count` synthetic tokens to every sequence in one step.
    fn run_synthetic_step(&self, sequences: &mut [Sequence<D>], token_count: usize, phase: Phase) -> Result<()> {
        let vocab_size = self.decoder().spec().vocab_size;
        let positions = (sequences[0].token_ids().len()..).take(token_count);
        let token_ids = &Vec::from_iter(positions.map(|position| (position * TOKEN_STRIDE % vocab_size) as u32));
        let logit_row_count = token_count.min(1);
        let batch = sequences.iter_mut().map(|sequence| BatchEntry { sequence, token_ids, phase, logit_row_count });
        self.decoder().step(&mut Vec::from_iter(batch))
    }

    /// Returns the tokens per second at which `peak` would run `workload`. `expert_bytes_per_step` is the measured size
    /// of the routed experts that a step uses, or 0 if the device does not report it.
    fn compute_roofline(
        &self,
        peak: &PeakThroughput,
        options: &BenchOptions,
        workload: Workload,
        expert_bytes_per_step: usize,
    ) -> f64 {
        let spec = self.decoder().spec();
        let summary = self.decoder().summary();
        let dense = summary.sum_by_kind(TensorKind::Projection);
        let routers = summary.sum_by_kind(TensorKind::Router);
        let experts = summary.sum_by_kind(TensorKind::Expert);
        let lm_head = summary.sum_by_kind(TensorKind::LmHead);
        let scale_to_active_experts =
            |total: usize| spec.find_moe().map_or(0, |moe| total / moe.expert_count * moe.routing.experts_per_token);

        let mean_depth = options.depth + workload.step_count / 2;
        let kv_bytes = spec.compute_attended_kv_bytes(self.decoder().device(), mean_depth);
        // A step reads and writes each recurrent state once.
        let state_bytes = kv_bytes + 2 * spec.compute_recurrent_state_bytes(self.decoder().device());
        let expert_bytes =
            if expert_bytes_per_step > 0 { expert_bytes_per_step } else { scale_to_active_experts(experts.byte_count) };
        let weight_bytes = dense.byte_count + routers.byte_count + expert_bytes + lm_head.byte_count;
        let memory_seconds = (weight_bytes + options.batch_size * state_bytes) as f64 / peak.bytes_per_second;

        // After the last QKV projection that updates the KV cache, only the final token of each sequence is computed.
        let qkv_width = match spec.iter_token_mixers().next_back().expect("a model has a token mixer") {
            TokenMixer::Gqa(gqa) => (gqa.head_count + 2 * gqa.kv_head_count) * gqa.head_dim,
            TokenMixer::Recurrent(recurrent) => recurrent.compute_input_size(),
            TokenMixer::Mla(mla) => mla.kv_lora_rank + mla.qk_rope_head_dim,
        };
        let active_weight_count = dense.weight_count + scale_to_active_experts(experts.weight_count);
        let last_layer_macs = (active_weight_count / spec.count_layers()).saturating_sub(spec.hidden_size * qkv_width);
        let final_token_macs = (last_layer_macs + spec.count_kv_shared_weights()).min(active_weight_count);
        let sequence_macs = workload.tokens_per_step * (active_weight_count - final_token_macs)
            + final_token_macs
            + lm_head.weight_count;
        let compute_seconds = (options.batch_size * sequence_macs) as f64 / peak.macs_per_second;

        (options.batch_size * workload.tokens_per_step) as f64 / memory_seconds.max(compute_seconds)
    }
}

pub(crate) fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
}
