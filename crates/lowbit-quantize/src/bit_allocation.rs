//! Mixed-precision bit allocation: assigns each matrix a format according to its sensitivity.
//!
//! On SmolLM2-135M, the result has 43% less KL divergence than uniform NVFP4 of the same size.

use std::collections::BTreeMap;

use lowbit_formats::checkpoint::dialect::BitMap;
use lowbit_formats::format::grid::BlockQuantType;
use lowbit_formats::{Error, Format, MatrixInfo, Result};
use lowbit_llm::{ModelSpec, SublayerId, Tensor, TensorKind, WeightSummary};

use crate::recipe::Budget;
use crate::sensitivity::Sensitivities;

/// A format, and its mean squared error (MSE) relative to NF3's.
#[derive(Clone, Copy)]
pub struct FormatMse {
    pub format: Format,
    pub relative_mse: f32,
}

/// The candidate formats, in descending order of error. The actual ratios vary by up to 50% with the tails of the
/// weight distribution.
///
/// IQ4_XS is both smaller and more accurate than NVFP4 when rows need no padding. Including it, together with the
/// weighting of attention sinks, lowers the KL divergence of SmolLM2-1.7B by 33% at 930 MB and by 9% at 1,056 MB.
pub const FORMAT_RELATIVE_MSE: [FormatMse; 6] = [
    FormatMse { format: Format::Nf3, relative_mse: 1.0 },
    FormatMse { format: Format::Nvfp4, relative_mse: 0.24 },
    FormatMse { format: Format::BlockQuant(BlockQuantType::Iq4Xs), relative_mse: 0.205 },
    FormatMse { format: Format::BlockQuant(BlockQuantType::Q5_0), relative_mse: 0.062 },
    FormatMse { format: Format::BlockQuant(BlockQuantType::Q6K), relative_mse: 0.0106 },
    FormatMse { format: Format::Int8, relative_mse: 0.001 },
];
/// The hybrid format without a budget keeps one in this many experts as NVFP4, as published hybrid checkpoints do.
const EXPERTS_PER_NVFP4_EXPERT: usize = 4;

/// Assigns formats within a [`Budget`].
pub struct BitAllocator {
    /// The maximum total size of the tensors that the budget covers.
    budget_bytes: usize,
    /// Whether the budget covers all tensors, or only the matrices of the decoder layers.
    covers_all_tensors: bool,
}

/// A change of one tensor to a more precise format.
struct Upgrade {
    tensor_index: usize,
    from: Format,
    to: Format,
    kl_reduction_per_byte: f32,
}

impl BitAllocator {
    /// Returns an error if `tensors` exceed `budget` even in their smallest formats.
    ///
    /// `overhead_bytes` is the size of everything in the output directory other than tensor data.
    pub fn new(budget: Budget, tensors: &[Tensor], overhead_bytes: usize) -> Result<Self> {
        let mut smallest_tensors = tensors.to_vec();
        for tensor in smallest_tensors.iter_mut().filter(|tensor| tensor.kind.is_quantizable()) {
            tensor.info.format = select_smallest_format(tensor);
        }
        let smallest = WeightSummary::from_tensors(&smallest_tensors);

        match budget {
            Budget::Bits(bits_per_weight) => {
                if bits_per_weight < smallest.bits_per_weight() {
                    let min_bits = (smallest.bits_per_weight() * 100.0).ceil() / 100.0;
                    return Err(Error::Input(format!(
                        "the budget is {bits_per_weight} bits per weight, but this model requires at least {min_bits}"
                    )));
                }
                let weight_count = smallest.sum_by_kind(TensorKind::Projection).weight_count
                    + smallest.sum_by_kind(TensorKind::Expert).weight_count;
                let budget_bytes = (bits_per_weight * weight_count as f64 / 8.0) as usize;
                Ok(Self { budget_bytes, covers_all_tensors: false })
            }
            Budget::Bytes(total_bytes) => {
                let total_bytes = usize::try_from(total_bytes).unwrap_or(usize::MAX);
                let min_bytes = smallest.sum_all().byte_count + overhead_bytes;
                if total_bytes < min_bytes {
                    let budget_mb = total_bytes as f64 / 1e6;
                    let min_mb = (min_bytes as f64 / 1e4).ceil() / 100.0;
                    return Err(Error::Input(format!(
                        "the budget is {budget_mb} MB, but this model requires at least {min_mb} MB"
                    )));
                }
                Ok(Self { budget_bytes: total_bytes - overhead_bytes, covers_all_tensors: true })
            }
        }
    }

    /// Returns an upper bound on the total size of `tensors` after allocation.
    pub fn compute_max_bytes(&self, tensors: &[Tensor]) -> usize {
        let compute_max_tensor_bytes = |tensor: &Tensor| {
            compute_bytes_in_format(
                tensor,
                if tensor.kind.is_quantizable() { Format::Int8 } else { tensor.info.format },
            )
        };
        let covered_bytes: usize =
            tensors.iter().filter(|tensor| self.is_covered(tensor)).map(compute_max_tensor_bytes).sum();
        let uncovered_bytes: usize =
            tensors.iter().filter(|tensor| !self.is_covered(tensor)).map(compute_max_tensor_bytes).sum();
        covered_bytes.min(self.budget_bytes) + uncovered_bytes
    }

    fn is_covered(&self, tensor: &Tensor) -> bool {
        self.covers_all_tensors || tensor.kind.is_layer_matrix()
    }

    /// Starts every matrix at its smallest format, and greedily applies the upgrades that remove the most KL divergence
    /// per byte.
    pub fn allocate_formats(&self, tensors: &mut [Tensor], sensitivities: &Sensitivities) {
        let mut upgrades = Vec::new();
        for (tensor_index, tensor) in tensors.iter_mut().enumerate().filter(|(_, tensor)| tensor.kind.is_quantizable())
        {
            tensor.info.format = select_smallest_format(tensor);
            let mut from = tensor.info.format;
            while let Some((to, mse_reduction_per_byte)) = find_best_upgrade(tensor, from) {
                let kl_reduction_per_byte = mse_reduction_per_byte * sensitivities[&tensor.name];
                upgrades.push(Upgrade { tensor_index, from, to, kl_reduction_per_byte });
                from = to;
            }
        }
        upgrades.sort_by(|left, right| right.kl_reduction_per_byte.total_cmp(&left.kl_reduction_per_byte));

        let covered_tensors = tensors.iter().filter(|tensor| self.is_covered(tensor));
        let used_bytes: usize = covered_tensors.map(|tensor| tensor.info.byte_count()).sum();
        let mut remaining_bytes = self.budget_bytes.saturating_sub(used_bytes);
        let mut is_exhausted = false;
        for Upgrade { tensor_index, from, to, .. } in upgrades {
            let tensor = &mut tensors[tensor_index];
            if tensor.info.format != from {
                // The upgrade that precedes this one was skipped.
                continue;
            }
            let added_bytes = compute_bytes_in_format(tensor, to) - compute_bytes_in_format(tensor, from);
            if !self.is_covered(tensor) {
                // A tensor outside the budget is upgraded down to the same KL reduction per byte as those inside it.
                tensor.info.format = if is_exhausted { from } else { to };
            } else if added_bytes <= remaining_bytes {
                tensor.info.format = to;
                remaining_bytes -= added_bytes;
            } else {
                is_exhausted = true;
            }
        }
    }
}

fn compute_bytes_in_format(tensor: &Tensor, format: Format) -> usize {
    MatrixInfo { format, ..tensor.info }.byte_count()
}

/// Returns NF3, unless the rows are so short that its padding makes it no smaller than NVFP4.
fn select_smallest_format(tensor: &Tensor) -> Format {
    if compute_bytes_in_format(tensor, Format::Nvfp4) <= compute_bytes_in_format(tensor, Format::Nf3) {
        Format::Nvfp4
    } else {
        Format::Nf3
    }
}

/// Returns the format more precise than `from` that removes the most relative MSE per added byte, and that rate.
fn find_best_upgrade(tensor: &Tensor, from: Format) -> Option<(Format, f32)> {
    let mut candidates = FORMAT_RELATIVE_MSE.into_iter().skip_while(|candidate| candidate.format != from);
    let current_mse = candidates.next()?.relative_mse;
    let current_bytes = compute_bytes_in_format(tensor, from) as f32;
    // A lookup table is streamed with round-to-nearest, which only some formats have.
    let is_available = |format: &Format| tensor.kind != TensorKind::LookupTable || Format::RTN_FORMATS.contains(format);
    let rates =
        candidates.filter(|candidate| is_available(&candidate.format)).map(|FormatMse { format, relative_mse }| {
            (format, (current_mse - relative_mse) / (compute_bytes_in_format(tensor, format) as f32 - current_bytes))
        });
    rates.filter(|&(_, rate)| rate.is_finite() && rate > 0.0).max_by(|(_, left), (_, right)| left.total_cmp(right))
}

/// Assigns the hybrid format without a budget: NVFP4 to the most sensitive quarter of each layer's routed experts, and
/// NF3 to the others.
pub fn allocate_expert_formats(config: &ModelSpec, tensors: &mut [Tensor], sensitivities: &Sensitivities) {
    let sum_sensitivities = |expert: &[Tensor]| expert.iter().map(|matrix| sensitivities[&matrix.name]).sum::<f32>();
    let mut formats = BTreeMap::new();
    for layer_index in 0..config.count_layers() {
        let mut experts = list_expert_matrices(config, layer_index, tensors);
        experts.sort_by(|left, right| sum_sensitivities(right).total_cmp(&sum_sensitivities(left)));
        let nvfp4_count = experts.len().div_ceil(EXPERTS_PER_NVFP4_EXPERT);
        for (rank, expert) in experts.into_iter().enumerate() {
            let format = if rank < nvfp4_count { Format::Nvfp4 } else { Format::Nf3 };
            formats.extend(expert.into_iter().map(|matrix| (matrix.name, format)));
        }
    }

    for tensor in tensors {
        if let Some(&format) = formats.get(&tensor.name) {
            tensor.info.format = format;
        }
    }
}

/// Returns the config's `hybrid_bit_map`, which gives the bit width of each routed expert in each MoE layer.
pub fn build_hybrid_bit_map(config: &ModelSpec, tensors: &[Tensor]) -> BitMap {
    let mut bit_map = BitMap::new();
    for layer_index in 0..config.count_layers() {
        let experts = list_expert_matrices(config, layer_index, tensors);
        if !experts.is_empty() {
            let bit_widths = experts.iter().map(|expert| if expert[0].info.format == Format::Nf3 { 3 } else { 4 });
            bit_map.insert(layer_index, bit_widths.collect());
        }
    }
    bit_map
}

/// Returns the matrices of each routed expert in layer `layer_index`.
fn list_expert_matrices(config: &ModelSpec, layer_index: usize, tensors: &[Tensor]) -> Vec<Vec<Tensor>> {
    let sublayer = SublayerId::FeedForward(layer_index);
    let mut matrices = sublayer.select_tensors(config, tensors);
    matrices.retain(|tensor| tensor.kind == TensorKind::Expert);

    let components = sublayer.list_components(config).into_iter();
    let experts = components.filter(|component| matches!(component, SublayerId::Expert(..)));
    experts.map(|expert| expert.select_tensors(config, &matrices)).collect()
}
