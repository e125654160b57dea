//! Divides a memory budget among resident weights, activations, KV caches and routed experts.

use lowbit_compute::{AllocationKind, Device};
use lowbit_formats::{Error, Result};
use sysinfo::System;

use crate::spec::{FeedForward, LayerSpec, MlpProjection, ModelSpec, TokenMixer};
use crate::state::CachePlan;
use crate::weights::{Tensor, TensorKind, WeightSummary};

/// The minimum token count of a forward pass without an explicit budget. Shorter passes reload experts more often.
const MIN_DEFAULT_PASS_TOKENS: usize = 64;
/// `total_bytes / PROCESS_RESERVE_DIVISOR` bytes are reserved for the other allocations of the process.
const PROCESS_RESERVE_DIVISOR: usize = 32;
/// Activations use at most `1 / ACTIVATION_DIVISOR` of the memory that remains after the resident weights.
const ACTIVATION_DIVISOR: usize = 4;

pub struct MemoryBudget {
    total_bytes: usize,
    /// Whether the user set `total_bytes`. Otherwise it is an estimate of free memory, and exceeding it is allowed.
    is_explicit: bool,
    /// The bytes for resident weights, null pages, draft tokens' recurrent states, the activations of one pass and the rest of the process.
    fixed_bytes: usize,
    /// The minimum bytes for routed experts: one expert if they are evictable, or else all of them.
    min_expert_bytes: usize,
    pub expert_allocation_kind: AllocationKind,
    pub max_pass_tokens: usize,
}

impl MemoryBudget {
    pub fn new<D: Device>(
        device: &D,
        explicit_bytes: Option<usize>,
        spec: &ModelSpec,
        tensors: &[Tensor],
        cache_plan: &CachePlan,
    ) -> Result<Self> {
        let summary = WeightSummary::from_tensors(tensors);
        let expert_bytes = summary.sum_by_kind(TensorKind::Expert).byte_count;
        let lookup_bytes = summary.sum_by_kind(TensorKind::LookupTable).byte_count;
        let resident_bytes = summary.sum_all().byte_count - expert_bytes - lookup_bytes;
        let max_expert_bytes = find_max_expert_bytes(tensors);
        let free_device_bytes = device.get_free_device_bytes();
        if let Some(free_bytes) = free_device_bytes.filter(|&free_bytes| free_bytes < resident_bytes + max_expert_bytes)
        {
            return Err(Error::OutOfMemory(format!(
                "the model needs {:.0} MB, but the device has {:.0} MB free",
                to_megabytes(resident_bytes + max_expert_bytes),
                to_megabytes(free_bytes),
            )));
        }

        // Without experts nothing can be evicted, so free host memory does not affect any decision.
        let get_default_bytes = || if expert_bytes == 0 { usize::MAX } else { query_free_host_bytes() };
        let total_bytes = explicit_bytes.or(free_device_bytes).unwrap_or_else(get_default_bytes);
        let is_explicit = explicit_bytes.is_some();
        let base_bytes = resident_bytes + cache_plan.compute_fixed_bytes() + total_bytes / PROCESS_RESERVE_DIVISOR;
        let remaining_bytes = total_bytes.saturating_sub(base_bytes);

        let token_bytes = estimate_activation_bytes_per_token(spec);
        let min_pass_tokens = if is_explicit { 1 } else { MIN_DEFAULT_PASS_TOKENS };
        let max_pass_tokens =
            (remaining_bytes / ACTIVATION_DIVISOR / token_bytes).clamp(min_pass_tokens, D::MAX_BATCH_TOKENS);

        // Arena-allocated experts cannot be evicted for a growing KV cache. Under an explicit budget they must
        // therefore leave space for a sequence of the maximum length.
        let context_length = spec.max_context_length;
        let full_cache_bytes =
            cache_plan.compute_peak_bytes(context_length, context_length, cache_plan.get_max_snapshot_count());
        let required_bytes = expert_bytes.saturating_add(if is_explicit { full_cache_bytes } else { 0 });
        let keeps_all_experts = expert_bytes == 0 || required_bytes <= remaining_bytes / 2;

        let budget = Self {
            total_bytes,
            is_explicit,
            fixed_bytes: base_bytes + max_pass_tokens * token_bytes,
            min_expert_bytes: if keeps_all_experts { expert_bytes } else { max_expert_bytes },
            expert_allocation_kind: if keeps_all_experts { AllocationKind::Arena } else { AllocationKind::Evictable },
            max_pass_tokens,
        };
        budget.compute_expert_capacity(0)?;
        Ok(budget)
    }

    /// Returns whether this budget keeps the experts and the pass size of `other`, which is for fewer weights.
    pub fn has_same_limits(&self, other: &Self) -> bool {
        self.expert_allocation_kind == other.expert_allocation_kind && self.max_pass_tokens == other.max_pass_tokens
    }

    /// Returns half of the unreserved part of an explicit budget, or else half of the free memory. The other half is
    /// for experts, logits and other processes.
    pub fn compute_default_kv_budget(&self, device: &impl Device) -> usize {
        let available_bytes = match self.is_explicit {
            true => self.total_bytes.saturating_sub(self.fixed_bytes + self.min_expert_bytes),
            false => device.get_free_device_bytes().unwrap_or_else(query_free_host_bytes),
        };
        available_bytes / 2
    }

    /// Returns the bytes left for experts in a step whose KV caches and logits take `step_bytes`. It fails if the step
    /// would exceed an explicit budget.
    pub fn compute_expert_capacity(&self, step_bytes: usize) -> Result<usize> {
        let required_bytes = self.fixed_bytes + self.min_expert_bytes + step_bytes;
        if self.is_explicit && required_bytes > self.total_bytes {
            let mut message = format!(
                "the memory budget is {:.1} MB, but the model needs at least {:.1} MB",
                to_megabytes(self.total_bytes),
                to_megabytes(required_bytes),
            );
            if step_bytes > 0 {
                message += &format!(", with {:.1} MB of KV cache and logits", to_megabytes(step_bytes));
            }
            return Err(Error::OutOfMemory(message));
        }
        Ok(self.total_bytes.saturating_sub(self.fixed_bytes + step_bytes))
    }
}

pub fn to_megabytes(byte_count: usize) -> f64 {
    byte_count as f64 / 1e6
}

/// Returns the size of the largest routed expert. The projections of an expert are adjacent in `tensors`.
fn find_max_expert_bytes(tensors: &[Tensor]) -> usize {
    let expert_tensors = tensors.iter().filter(|tensor| tensor.kind == TensorKind::Expert);
    let byte_counts = Vec::from_iter(expert_tensors.map(|tensor| tensor.info.byte_count()));
    byte_counts.chunks(MlpProjection::ALL.len()).map(|expert| expert.iter().sum()).max().unwrap_or(0)
}

/// Returns the free host memory within any cgroup limit, or `usize::MAX` if the system does not report it.
fn query_free_host_bytes() -> usize {
    let mut system = match System::new() {
        Ok(system) => system,
        Err(error) => {
            tracing::warn!(%error, "cannot query free memory; assuming no limit");
            return usize::MAX;
        }
    };
    system.refresh_memory();
    let cgroup_bytes = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
    usize::try_from(system.available_memory().min(cgroup_bytes)).unwrap_or(usize::MAX)
}

/// Returns an upper bound on the activation memory of one token: every buffer at its largest size in any layer, plus a
/// copy of the largest buffer as a quantized matmul input.
fn estimate_activation_bytes_per_token(spec: &ModelSpec) -> usize {
    let find_max_size = |get_size: &dyn Fn(&LayerSpec) -> usize| spec.layers.iter().map(get_size).max().unwrap_or(0);

    // The residual stream, its normalized copy, the input of a post-norm, and the feed-forward buffers.
    let mut buffer_sizes = vec![
        spec.hidden_size,
        spec.hidden_size,
        find_max_size(&|layer| if layer.has_post_norm() { spec.hidden_size } else { 0 }),
        find_max_size(&|layer| {
            layer.get_feed_forward().and_then(FeedForward::get_dense_mlp).map_or(0, |mlp| mlp.intermediate_size)
        }),
    ];
    let moe_sizes = spec.layers.iter().filter_map(|layer| list_moe_buffer_sizes(spec, layer));
    buffer_sizes.extend(moe_sizes.max_by_key(|sizes| sizes.iter().sum::<usize>()).unwrap_or_default());
    buffer_sizes.extend(spec.list_residual_buffer_sizes());
    let attention_sizes = spec.iter_token_mixers().map(|mixer| list_attention_buffer_sizes(spec, mixer));
    buffer_sizes.extend(attention_sizes.max_by_key(|sizes| sizes.iter().sum::<usize>()).unwrap_or_default());

    size_of::<f32>() * (buffer_sizes.iter().sum::<usize>() + buffer_sizes.iter().max().unwrap_or(&0))
}

/// Returns the elements per token of each buffer that the MoE of `layer` uses, or `None` if it has none.
fn list_moe_buffer_sizes(spec: &ModelSpec, layer: &LayerSpec) -> Option<Vec<usize>> {
    let moe = layer.get_feed_forward()?.get_moe()?;
    let mut sizes = vec![moe.routing.experts_per_token * moe.intermediate_size];
    // The shared expert's intermediate values before its gate.
    sizes.extend(moe.shared_expert.filter(|_| moe.has_shared_expert_gate).map(|mlp| mlp.intermediate_size));
    // The input and the sum of the routed experts, and the sum of both branches.
    sizes.extend(moe.latent.map(|latent| 2 * latent.size));
    sizes.extend(moe.branch_norm.map(|_| spec.hidden_size));
    sizes.extend(layer.has_post_norm().then_some(spec.hidden_size));
    Some(sizes)
}

/// Returns the elements per token of each buffer that `mixer` uses.
fn list_attention_buffer_sizes(spec: &ModelSpec, mixer: &TokenMixer) -> Vec<usize> {
    match mixer {
        TokenMixer::Gqa(gqa) => vec![gqa.compute_input_size(), gqa.head_count * gqa.head_dim],
        TokenMixer::Recurrent(recurrent) => {
            let scratch_size = recurrent.get_convolution().shape.channel_count;
            vec![recurrent.compute_input_size(), scratch_size, recurrent.compute_output_size()]
        }
        TokenMixer::Mla(mla) => {
            let indexer_query_size = mla.indexer.map_or(0, |indexer| indexer.head_count * indexer.head_dim);
            let query_size = mla.head_count * (mla.qk_nope_head_dim + mla.qk_rope_head_dim) + indexer_query_size;
            let output_size = mla.head_count * mla.v_head_dim;
            let selection_size = mla.indexer.map_or(0, |indexer| indexer.top_k.min(spec.max_context_length));
            // The compressed inputs are estimated by the hidden size. The absorbed queries and the attention outputs
            // are both in the latent space.
            let latent_size = mla.head_count * mla.kv_lora_rank;
            vec![query_size, output_size, selection_size, spec.hidden_size, latent_size, latent_size]
        }
    }
}
