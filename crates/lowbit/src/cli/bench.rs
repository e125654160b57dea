//! `lowbit bench`: measures a model's throughput and compares it with the roofline.

use clap::Args;
use clap::builder::RangedU64ValueParser;
use lowbit_compute::{BinaryOps, VisionOps};
use serde_json::json;

use crate::cli::Report;
use crate::cli::arguments::{ModelArguments, reject_flags};
use crate::cli::device::{DeviceKind, create_count_parser, on_device};
use crate::{Backend, BenchOptions, Calibration, Result, Throughput, bit1, fanout, splat};

const DEFAULT_PREFILL_LENGTH: usize = 512;
const DEFAULT_DECODE_LENGTH: usize = 64;

#[derive(Args)]
pub struct BenchCommand {
    /// The prompt length of the prefill test; 0 skips it [default: 512, or less to fit a BIT1 model's context]
    #[arg(long, value_name = "N")]
    prompt: Option<usize>,
    /// The number of steps in the decode test; 0 skips it [default: 64, or less to fit a BIT1 model's context]
    #[arg(long, value_name = "N")]
    generate: Option<usize>,
    /// The number of tokens already in the KV cache; BIT1 starts from at least one
    #[arg(long, value_name = "N", default_value_t = 0)]
    depth: usize,
    /// The batch size, in sequences, or in queries for a B1FO model
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = RangedU64ValueParser::<usize>::from(1..=1024))]
    batch: usize,
    /// The number of timed runs, of which the median is reported
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = create_count_parser())]
    repeat: usize,
    #[command(flatten)]
    model: ModelArguments,
}

impl BenchCommand {
    pub fn run(self) -> Result<Report> {
        if let Some(model) = self.model.load_bit1()? {
            return self.benchmark_bit1(&model);
        }
        on_device!(self.model.device, |D| match self.model.open_splat()? {
            Some(model) => self.benchmark_splat::<D>(&model),
            None if fanout::is_model_file(&self.model.model) => self.benchmark_fanout::<D>(),
            None => self.benchmark_language_model::<D>(),
        })
    }

    fn benchmark_language_model<D: Backend>(&self) -> Result<Report> {
        let mut options = self.model.build_load_options()?;
        options.skip_tokenizer_check = true;
        // Calibration does not affect speed.
        options.calibration.get_or_insert(Calibration::None);
        let model = self.model.load_with::<D>(&options)?;
        let result = model.run_benchmark(&self.build_bench_options(usize::MAX))?;

        let device = model.decoder().device().describe_device();
        let dtype = model.decoder().device().get_compute_dtype();
        let gbps = result.peak.bytes_per_second / 1e9;
        let gmacs = result.peak.macs_per_second / 1e9;
        let text = format!("{}: memory {gbps:.1} GB/s, {dtype} {gmacs:.0} GMAC/s\n", device.text);
        let mut report = Report { text, json: device.json };
        report.extend_json(&json!({ "memory_gbps": gbps, format!("{dtype}_gmacs"): gmacs }));
        append_throughput(&mut report, "prompt", result.prefill);
        append_throughput(&mut report, "generate", result.decode);
        Ok(report)
    }

    fn benchmark_bit1(&self, model: &bit1::Model) -> Result<Report> {
        let max_length =
            model.max_context_length().map_or(usize::MAX, |length| length.saturating_sub(self.depth.max(1)).max(1));
        let result = bit1::run_benchmark(model, &self.build_bench_options(max_length))?;

        let isa = model.kernels().isa();
        let thread_count = result.thread_count;
        let gbits = result.peak_macs_per_second / 1e9;
        let mut report = Report {
            text: format!("{isa} on {thread_count} threads: XOR and popcount {gbits:.0} Gbit/s\n"),
            json: json!({ "isa": isa.name(), "threads": thread_count, "popcount_gbits": gbits }),
        };
        append_throughput(&mut report, "prompt", result.prefill);
        append_throughput(&mut report, "generate", result.decode);
        Ok(report)
    }

    fn benchmark_splat<D: Backend + VisionOps>(&self, model: &splat::Model) -> Result<Report> {
        self.reject_length_flags("splat")?;
        reject_flags("splat", &[("--batch", self.batch > 1)])?;
        let device = D::open(&self.model.build_load_options()?)?;
        let description = device.describe_device();
        let dtype = device.get_compute_dtype();

        let mut report = Report { text: format!("{}\n", description.text), json: description.json };
        for timing in splat::run_benchmark(model, &device, self.repeat)? {
            let splat::LayerTiming { name, token_count, seconds, roofline_seconds } = timing;
            let milliseconds = 1e3 * seconds;
            let percentage = 100.0 * roofline_seconds / seconds;
            report.text += &format!(
                "{name:<15}{token_count:6} tokens{milliseconds:8.1} ms, {percentage:.0}% of the {dtype} roofline\n"
            );
            report.json[name] = json!({ "tokens": token_count, "seconds": seconds, "limit_seconds": roofline_seconds });
        }
        Ok(report)
    }

    fn benchmark_fanout<D: Backend + BinaryOps>(&self) -> Result<Report> {
        self.reject_length_flags("B1FO")?;
        let mut options = self.model.build_unquantized_options("B1FO")?;
        let thread_count = options.cpu.resolve_thread_count()?.min(self.batch);
        options.cpu.threads = Some(thread_count);
        let device = D::open(&options)?.describe_device();
        let model = fanout::Model::load_on(&self.model.model, D::open_crew(&options)?)?;

        let queries_per_second = fanout::measure_throughput(&model, self.batch, self.repeat)?;
        let microseconds = 1e6 / queries_per_second;
        let text = format!("{}: {microseconds:.1} microseconds per query", device.text);
        let mut report = Report { text, json: device.json };
        report
            .extend_json(&json!({ "microseconds_per_query": microseconds, "queries_per_second": queries_per_second }));
        if self.model.device.kind() == DeviceKind::Cpu {
            let roofline = thread_count as f64 * fanout::measure_roofline(model.shape(), &options.cpu)?;
            report.text += &format!(", {:.0}% of the popcount roofline", 100.0 * queries_per_second / roofline);
            report.json["limit_queries_per_second"] = roofline.into();
        }
        report.text.push('\n');
        Ok(report)
    }

    fn reject_length_flags(&self, model_kind: &str) -> Result<()> {
        let flags =
            [("--prompt", self.prompt.is_some()), ("--generate", self.generate.is_some()), ("--depth", self.depth > 0)];
        reject_flags(model_kind, &flags)
    }

    /// `max_default_length` caps the lengths that the user did not give.
    fn build_bench_options(&self, max_default_length: usize) -> BenchOptions {
        BenchOptions {
            prefill_length: self.prompt.unwrap_or(DEFAULT_PREFILL_LENGTH.min(max_default_length)),
            decode_length: self.generate.unwrap_or(DEFAULT_DECODE_LENGTH.min(max_default_length)),
            depth: self.depth,
            batch_size: self.batch,
            run_count: self.repeat,
        }
    }
}

/// Adds the result of one test to `report`, unless it was skipped. `test_name` is also the prefix of its JSON keys.
fn append_throughput(report: &mut Report, test_name: &str, throughput: Option<Throughput>) {
    let Some(Throughput { measured, roofline }) = throughput else { return };
    let percentage = 100.0 * measured / roofline;
    report.text +=
        &format!("{test_name:<9}{measured:8.1} tokens/s, {percentage:.0}% of the roofline of {roofline:.1}\n");
    report.json[format!("{test_name}_tps")] = measured.into();
    report.json[format!("{test_name}_limit_tps")] = roofline.into();
}
