//! Loads a whole model onto a device.

use std::sync::Arc;

use lowbit_compute::{AllocationKind, Device};
use lowbit_formats::{Error, Format, Result};

use super::budget::MemoryBudget;
use super::expert_cache::ExpertCache;
use super::layer_loader::LayerLoader;
use super::matrix_loader::MatrixLoader;
use super::model::Decoder;
use super::rope_tables::RopeSet;
use crate::state::{KvCachePrecision, Sequence};
use crate::weights::{ModelFiles, Quant, Tensor, WeightSummary};

/// Options for [`Decoder::load`].
#[derive(Clone, Copy, Debug, Default)]
pub struct DecoderOptions {
    /// Quantizes a float model with round-to-nearest while loading.
    pub quant: Option<Quant>,
    /// Quantizes the inputs of each NVFP4 matrix to NVFP4 with its `input_scale`, as Blackwell GPUs do. This is slow.
    pub quantizes_activations: bool,
    /// The maximum bytes for weights, activations and the KV caches of a step. The default is the free memory.
    pub memory_budget: Option<usize>,
    /// The precision of the KV cache.
    pub kv_cache: KvCachePrecision,
    /// Does not load the multi-token prediction head, which only drafts tokens.
    pub skips_mtp_head: bool,
}

impl<D: Device> Decoder<D> {
    /// Loads a model onto `device`, using the current rayon pool. Routed experts are loaded on first use, unless the
    /// device stacks them.
    ///
    /// Models that run alternately should share a device. Otherwise the idle threads of one spin while the other runs.
    pub fn load(device: Arc<D>, files: &ModelFiles, options: DecoderOptions) -> Result<Self> {
        let DecoderOptions { quant, quantizes_activations, memory_budget, kv_cache, skips_mtp_head } = options;
        let kv_cache = kv_cache.resolve(&files.config, &*device)?;
        let spec = files.config.clone().with_kv_cache(kv_cache);
        let tensors = files.list_tensors(quant, device.is_precise())?;
        // An invalid scale counts as present. Loading its matrix reports the error.
        let has_input_scale = |tensor: &Tensor| !matches!(tensor.stored.read_input_scale(), Ok(None));
        if quantizes_activations && !tensors.iter().any(has_input_scale) {
            let message = "no NVFP4 matrix has an input_scale, so activations cannot be quantized";
            return Err(Error::file(&files.path, message));
        }

        let cache_plan = spec.plan_kv_cache(&*device);
        let plan_budget = |tensors: &[Tensor]| MemoryBudget::new(&*device, memory_budget, &spec, tensors, &cache_plan);
        let mut budget = plan_budget(&tensors)?;
        let mut mtp_tensors = if skips_mtp_head { Vec::new() } else { list_draft_tensors(files, quant, &*device) };
        if !mtp_tensors.is_empty() {
            match plan_budget(&[&tensors[..], &mtp_tensors].concat()) {
                Ok(mtp_budget) if mtp_budget.has_same_limits(&budget) => budget = mtp_budget,
                Ok(_) | Err(Error::OutOfMemory(_)) => {
                    tracing::info!("memory is short, so the multi-token prediction head is not loaded");
                    mtp_tensors.clear();
                }
                Err(error) => return Err(error),
            }
        }
        let stacks_experts = D::SUPPORTS_STACKED_EXPERTS
            && budget.expert_allocation_kind == AllocationKind::Arena
            && !quantizes_activations;
        let matrix_loader =
            MatrixLoader { device: &*device, quantizes_activations, allocation_kind: AllocationKind::Arena };
        let loader = LayerLoader::new(matrix_loader, &spec, &tensors, stacks_experts);

        // Weights are loaded in execution order, so that a step reads the arena sequentially.
        let mut ropes = RopeSet::default();
        let mut expert_sources = Vec::new();
        let mut layers = Vec::with_capacity(spec.layers.len());
        for layer_index in 0..spec.count_layers() {
            layers.push(loader.load_layer(layer_index, &mut ropes, &mut expert_sources)?);
        }
        let lm_head = loader.load_lm_head()?;
        let embedding = loader.load_token_embedding(&lm_head)?;

        let mut mtp_head = None;
        if !mtp_tensors.is_empty() {
            let mut mtp_spec = spec.clone();
            mtp_spec.layers.extend(spec.build_mtp_layer());
            let loader = LayerLoader::new(loader.matrix_loader, &mtp_spec, &mtp_tensors, stacks_experts);
            match loader.load_mtp_head(&mut expert_sources) {
                Ok(head) => mtp_head = Some(head),
                Err(error) => tracing::warn!(%error, "skipping the checkpoint's multi-token prediction head"),
            }
        }

        let mut decoder = Self {
            summary: WeightSummary::from_tensors(&tensors),
            expert_cache: ExpertCache::new(expert_sources, quantizes_activations, budget.expert_allocation_kind)?,
            empty_sequence: Sequence::from_plan(&*device, &cache_plan)?,
            activations: Default::default(),
            pass_metadata: Default::default(),
            device,
            spec,
            embedding,
            layers,
            lm_head,
            ropes,
            budget,
            cache_plan,
            mtp_head,
        };
        if kv_cache == KvCachePrecision::Auto {
            decoder.select_kv_cache_by_measurement()?;
        }
        Ok(decoder)
    }
}

/// Lists the tensors of the multi-token prediction head. Quantized checkpoints often leave its matrices in floating
/// point. They only affect draft tokens, so they load as Int8 unless `device` is precise.
fn list_draft_tensors(files: &ModelFiles, quant: Option<Quant>, device: &impl Device) -> Vec<Tensor> {
    let mut tensors = files.list_mtp_tensors(quant, device.is_precise());
    for Tensor { kind, info, .. } in &mut tensors {
        if kind.is_layer_matrix() && info.format.is_float() && !device.is_precise() {
            info.format = Format::Int8;
        }
    }
    tensors
}
