//! `lowbit inspect`: describes a model, or lists the devices.

use std::collections::BTreeMap;

use clap::Args;
use lowbit_compute::BinaryOps;
use lowbit_llm::RecurrentSpec;
use serde_json::json;

use crate::cli::Report;
use crate::cli::arguments::ModelArguments;
use crate::cli::device::on_device;
use crate::model::resolve_model_files;
use crate::{
    Backend, Format, Isa, KvCachePrecision, LoadOptions, ModelSpec, Phase, Result, TensorKind, TensorTotals,
    TokenMixer, WeightSummary, bit1, fanout,
};

#[derive(Args)]
#[command(mut_arg("model", |model| model.required(false).default_value("").hide_default_value(true)))]
pub struct InspectCommand {
    #[command(flatten)]
    model: ModelArguments,
}

impl InspectCommand {
    pub fn run(self) -> Result<Report> {
        let arguments = self.model;
        if let Some(model) = arguments.open_splat()? {
            return Ok(crate::cli::splat::describe_model(&model));
        }
        match arguments.load_bit1()? {
            None if arguments.model.is_empty() => Ok(list_devices()),
            Some(model) => Ok(describe_bit1(&model)),
            None if fanout::is_model_file(&arguments.model) => {
                on_device!(arguments.device, |D| describe_fanout::<D>(&arguments))
            }
            None => on_device!(arguments.device, |D| describe_language_model::<D>(&arguments)),
        }
    }
}

fn list_cpu_isas() -> Vec<&'static str> {
    Isa::list_available().map(Isa::name).collect()
}

fn list_devices() -> Report {
    let cpu_isas = list_cpu_isas();
    #[cfg_attr(not(feature = "gpu"), expect(unused_mut))]
    let mut report =
        Report { text: format!("cpu    {}\n", cpu_isas.join(", ")), json: json!({ "available_isas": cpu_isas }) };
    #[cfg(feature = "gpu")]
    {
        let mut gpus = Vec::new();
        for (index, adapter) in crate::Adapter::all().enumerate() {
            let isas = Vec::from_iter(adapter.isas.iter().map(|isa| isa.name()));
            report.text += &format!("gpu {index}  {adapter}: {}\n", isas.join(", "));
            gpus.push(
                json!({ "name": adapter.name, "api": adapter.api, "software": adapter.is_software, "isas": isas }),
            );
        }
        report.text.extend(crate::Adapter::get_cuda_unavailable_reason().map(|reason| format!("{reason}\n")));
        report.json["gpus"] = gpus.into();
    }
    report
}

fn describe_language_model<D: Backend>(arguments: &ModelArguments) -> Result<Report> {
    let options = arguments.build_load_options()?;
    let device = D::open(&options)?;
    let files = resolve_model_files(&arguments.model, &LoadOptions { skip_tokenizer_check: true, ..options.clone() })?;
    let tensors = files.list_tensors(options.quant, device.is_precise())?;

    let summary = WeightSummary::from_tensors(&tensors);
    let totals = summary.sum_all();
    let bits_per_weight = summary.bits_per_weight();
    let kv_cache = describe_kv_cache(&device, &files.config, options.kv_cache)?;
    let fp8_tensor_count = tensors.iter().filter(|tensor| tensor.stored.is_fp8()).count();
    let recurrent_state_bytes = files.config.compute_recurrent_state_bytes(&device);
    let mtp_tensors = files.list_mtp_tensors(options.quant, device.is_precise());
    let mtp_bytes = WeightSummary::from_tensors(&mtp_tensors).sum_all().byte_count;
    let device_description = device.describe_device();

    let mut report = describe_architecture(&files.config);
    report.text += &format!(
        "{:.1} M weights in {:.1} MB; {bits_per_weight:.2} bits per weight in the decoder; {}\n\
         {}\n\npart        format  tensors        MB   bits  prefill, decode\n",
        totals.weight_count as f64 / 1e6,
        totals.byte_count as f64 / 1e6,
        kv_cache.text,
        device_description.text,
    );
    let mut tensor_groups = Vec::new();
    for (&(kind, format), group_totals) in &summary.0 {
        let row = describe_tensor_group(&device, kind, format, group_totals);
        report.text += &row.text;
        tensor_groups.push(row.json);
    }
    if recurrent_state_bytes > 0 {
        let megabytes = recurrent_state_bytes as f64 / 1e6;
        report.text += &format!("\nThe recurrent layers have {megabytes:.1} MB of state for each sequence.\n");
    }
    if mtp_bytes > 0 {
        report.text += &format!("\nThe multi-token prediction head has a further {:.1} MB.\n", mtp_bytes as f64 / 1e6);
    }
    if fp8_tensor_count > 0 {
        report.text += &format!("\n{fp8_tensor_count} of these tensors are stored as FP8, and converted on loading.\n");
    }

    report.extend_json(&json!({
        "weights": totals.weight_count,
        "bytes": totals.byte_count,
        "file_bytes": files.checkpoint.file_bytes(),
        "bits_per_weight": bits_per_weight,
        "fp8_tensors": fp8_tensor_count,
        "recurrent_state_bytes": recurrent_state_bytes,
        "mtp_bytes": mtp_bytes,
        "available_isas": list_cpu_isas(),
        "tensors": tensor_groups,
    }));
    report.extend_json(&kv_cache.json);
    report.extend_json(&device_description.json);
    Ok(report)
}

/// Describes the size of the KV cache. If its precision is decided only by loading the model, both sizes are given.
fn describe_kv_cache(device: &impl Backend, spec: &ModelSpec, requested: KvCachePrecision) -> Result<Report> {
    let compute_bytes = |precision| spec.clone().with_kv_cache(precision).compute_kv_bytes_per_token(device);
    let precision = requested.resolve(spec, device)?;
    let max_bytes = compute_bytes(precision);
    let mut min_bytes = max_bytes;
    let mut text = format!("KV cache {:.1} kB per token", max_bytes as f64 / 1e3);
    if precision == KvCachePrecision::Auto {
        min_bytes = compute_bytes(KvCachePrecision::Bits8);
        text += &format!(", or {:.1} kB if 8 bits prove accurate", min_bytes as f64 / 1e3);
    }
    Ok(Report { text, json: json!({ "kv_bytes_per_token": max_bytes, "min_kv_bytes_per_token": min_bytes }) })
}

/// Describes the tensors of one `kind` and `format` as a table row, with their prefill and decode kernels.
fn describe_tensor_group(device: &impl Backend, kind: TensorKind, format: Format, totals: &TensorTotals) -> Report {
    let prefill_kernel = device.get_kernel_name(format, Phase::Prefill);
    let decode_kernel = device.get_kernel_name(format, Phase::Decode);
    let (part, kernels) = match kind {
        TensorKind::Projection => ("decoder", vec![prefill_kernel, decode_kernel]),
        TensorKind::Expert => ("experts", vec![prefill_kernel, decode_kernel]),
        TensorKind::Router => ("routers", vec![prefill_kernel, decode_kernel]),
        TensorKind::LmHead => ("head", vec![decode_kernel, decode_kernel]),
        TensorKind::Embedding => ("embeddings", vec![]),
        TensorKind::LookupTable => ("tables", vec![]),
        TensorKind::Vector => ("vectors", vec![]),
    };

    let tensor_count = totals.tensor_count;
    let megabytes = totals.byte_count as f64 / 1e6;
    let bits_per_weight = totals.bits_per_weight();
    let row =
        format!("{part:<12}{format:<8}{tensor_count:7}{megabytes:10.1}{bits_per_weight:7.2}  {}", kernels.join(", "));
    Report {
        text: format!("{}\n", row.trim_end()),
        json: json!({
            "part": part,
            "format": format.to_string(),
            "tensors": tensor_count,
            "weights": totals.weight_count,
            "bytes": totals.byte_count,
            "bits_per_weight": bits_per_weight,
            "kernels": kernels,
        }),
    }
}

fn describe_architecture(spec: &ModelSpec) -> Report {
    let ModelSpec { model_type, vocab_size, max_context_length, hidden_size, .. } = spec;
    let layer_count = spec.count_layers();
    let first_mixer =
        spec.iter_token_mixers().min_by_key(|mixer| mixer.is_recurrent()).expect("a model has a token mixer");
    let head_count = first_mixer.get_head_count();
    let mut text = format!("{model_type}: {layer_count} layers, hidden size {hidden_size}, {head_count} heads, ");
    let mut json = json!({
        "model_type": model_type,
        "layers": layer_count,
        "hidden": hidden_size,
        "heads": head_count,
        "vocabulary": vocab_size,
        "context": max_context_length,
    });

    match first_mixer {
        TokenMixer::Gqa(gqa) => {
            text += &format!("{} KV heads, ", gqa.kv_head_count);
            json["kv_heads"] = gqa.kv_head_count.into();
        }
        TokenMixer::Mla(mla) => {
            text += &format!("KV latent rank {}, ", mla.kv_lora_rank);
            json["latent"] = mla.kv_lora_rank.into();
        }
        TokenMixer::Recurrent(_) => {}
    }
    if let Some(moe) = spec.find_moe() {
        text += &format!("{} of {} experts, ", moe.routing.experts_per_token, moe.expert_count);
        json["experts"] = moe.expert_count.into();
        json["experts_per_token"] = moe.routing.experts_per_token.into();
    }
    text += &format!("vocabulary {vocab_size}, context {max_context_length}\n");

    let mut mixer_counts = BTreeMap::<_, usize>::new();
    spec.iter_token_mixers().for_each(|mixer| *mixer_counts.entry(get_mixer_name(mixer)).or_default() += 1);
    if mixer_counts.len() > 1 {
        let counts = Vec::from_iter(mixer_counts.iter().map(|(name, count)| format!("{count} {name}")));
        text += &format!("token mixers: {}\n", counts.join(", "));
    }
    json["token_mixers"] = json!(mixer_counts);
    Report { text, json }
}

fn get_mixer_name(mixer: &TokenMixer) -> &'static str {
    match mixer {
        TokenMixer::Gqa(gqa) if gqa.sliding_window.is_some() => "sliding_attention",
        TokenMixer::Gqa(_) | TokenMixer::Mla(_) if mixer.get_index_top_k().is_some() => "sparse_attention",
        TokenMixer::Gqa(_) | TokenMixer::Mla(_) => "full_attention",
        TokenMixer::Recurrent(RecurrentSpec::GatedDelta(_)) => "gated_delta",
        TokenMixer::Recurrent(RecurrentSpec::Mamba2(_)) => "mamba2",
        TokenMixer::Recurrent(RecurrentSpec::ShortConv(_)) => "short_convolution",
    }
}

fn describe_fanout<D: Backend + BinaryOps>(arguments: &ModelArguments) -> Result<Report> {
    let options = arguments.build_unquantized_options("B1FO")?;
    let device = D::open(&options)?;
    let shape = fanout::Model::load_on(&arguments.model, D::open_crew(&options)?)?.shape();

    let fanout::Shape { hidden_size, embedding_size, layer_count, head_count, intermediate_size, direction_count } =
        shape;
    let weight_count = shape.parameter_count();
    let file_bytes = shape.file_bytes();
    let device_description = device.describe_device();
    let projection_kernel = device.get_kernel_name(Format::Int8, Phase::Decode);
    let text = format!(
        "b1fo: {layer_count} layers, hidden size {hidden_size}, {head_count} heads, intermediate size \
         {intermediate_size}; {direction_count} directions of dimension {embedding_size}\n\
         {weight_count} weights in {file_bytes} bytes\n\
         {}: XOR and popcount, with {projection_kernel} input and output projections\n",
        device_description.text,
    );
    let mut report = Report { text, json: json!(shape) };
    report.extend_json(&json!({ "model_type": "b1fo", "weights": weight_count, "file_bytes": file_bytes }));
    report.extend_json(&device_description.json);
    Ok(report)
}

fn describe_bit1(model: &bit1::Model) -> Report {
    let shape = model.shape();
    let bit1::Shape { vocab_size, hidden_size, layer_count, head_count, intermediate_size, max_sequence_length } =
        shape;
    let weight_count = shape.weight_count();
    let file_bytes = model.file_bytes();
    let bits_per_weight = 8.0 * file_bytes as f64 / weight_count as f64;
    let isa = model.kernels().isa();
    let thread_count = model.thread_count();
    let length_note = match model.receptive_field() {
        Some(byte_count) => {
            format!("every slope is positive, so text can be of any length; the receptive field is {byte_count} bytes")
        }
        None => "some slope is not positive, so text ends at the maximum sequence length".into(),
    };

    Report {
        text: format!(
            "bit1: {layer_count} layers, hidden size {hidden_size}, {head_count} heads, intermediate size \
             {intermediate_size}, vocabulary {vocab_size}, maximum sequence length {max_sequence_length}\n\
             {length_note}\n\
             {weight_count} weights in {file_bytes} bytes; {bits_per_weight:.2} bits per weight\n\
             XOR and popcount, {isa} on {thread_count} threads\n"
        ),
        json: json!({
            "model_type": "bit1",
            "layers": layer_count,
            "hidden": hidden_size,
            "heads": head_count,
            "feed_forward": intermediate_size,
            "vocabulary": vocab_size,
            "context": max_sequence_length,
            "reach": model.receptive_field(),
            "weights": weight_count,
            "file_bytes": file_bytes,
            "bits_per_weight": bits_per_weight,
            "isa": isa.name(),
            "available_isas": list_cpu_isas(),
            "threads": thread_count,
        }),
    }
}
