//! Lists the tensors of a mixture of experts.

use lowbit_formats::checkpoint::StoredMatrix;
use lowbit_formats::{Error, Format, MatrixInfo, QuantizedRows, Result, WeightSource};

use super::{MatrixShape, TensorList};
use crate::spec::{LatentExpertsSpec, MlpProjection, MoeSpec, TensorId, TensorRole as Role};
use crate::weights::{Quant, TensorKind};

/// Without calibration data to rank experts, the hybrid format uses NVFP4 for each expert whose index is a
/// multiple of this interval.
const HYBRID_NVFP4_INTERVAL: usize = 4;

impl TensorList<'_> {
    pub(super) fn add_moe(&mut self, moe: &MoeSpec) -> Result<()> {
        let hidden_size = self.files.config.hidden_size;
        let expert_count = moe.expert_count;
        self.add_matrix(Role::Router, TensorKind::Router, MatrixShape::new(expert_count, hidden_size))?;
        if moe.has_router_bias {
            self.add_vector_by_id(self.make_id(Role::Router).to_bias(), expert_count)?;
        }
        if moe.has_selection_bias {
            self.add_vector(Role::RouterBias, expert_count)?;
        }
        if moe.has_expert_scales {
            self.add_expert_scales(moe)?;
        }
        for role in [Role::RouterNorm, Role::ExpertsPreNorm, Role::ExpertsPostNorm] {
            self.add_norm(role, moe.branch_norm, hidden_size)?;
        }
        if let Some(latent) = moe.latent {
            self.add_latent_projections(latent)?;
        }
        if let Some(shared_expert) = &moe.shared_expert {
            self.add_mlp(shared_expert, Role::SharedExpert)?;
            self.add_norm(Role::SharedExpertPostNorm, moe.branch_norm, hidden_size)?;
        }
        if moe.has_shared_expert_gate {
            self.add_matrix(Role::SharedExpertGate, TensorKind::Router, MatrixShape::new(1, hidden_size))?;
        }
        self.add_routed_experts(moe)
    }

    /// In GGUF, the tensor of these scales is also that of the tensor scales of NVFP4 and FP8 down projections. Such
    /// matrices already include it, so the scales are then 1.
    fn add_expert_scales(&mut self, moe: &MoeSpec) -> Result<()> {
        let id = self.make_id(Role::ExpertScales);
        let mut scales = self.find_vector(id, &[moe.expert_count])?;
        if self.files.is_gguf() {
            let down_id = TensorId { expert_index: Some(0), ..self.make_id(Role::Expert(MlpProjection::Down)) };
            let shape = MatrixShape::new(self.files.config.hidden_size, moe.intermediate_size);
            let down = self.find_expert_matrix(down_id, shape, moe.expert_count)?;
            if down.is_fp8() || down.info().format == Format::Nvfp4 {
                let info = MatrixInfo { format: Format::F32, ..scales.info() };
                scales = scales.with_weights(QuantizedRows::quantize(info, &vec![1.0; moe.expert_count]));
            }
        }
        self.tensors.push(self.build_tensor(id, TensorKind::Vector, scales.info(), scales));
        Ok(())
    }

    /// Adds the projections around latent experts. They are not quantized, because their error reaches every expert.
    fn add_latent_projections(&mut self, latent: LatentExpertsSpec) -> Result<()> {
        let hidden_size = self.files.config.hidden_size;
        let projections = [
            (Role::LatentDown, MatrixShape::new(latent.size, hidden_size)),
            (Role::LatentUp, MatrixShape::new(hidden_size, latent.size)),
        ];
        for (role, shape) in projections {
            self.add_matrix(role, TensorKind::Router, shape)?;
            if latent.has_bias {
                self.add_vector_by_id(self.make_id(role).to_bias(), shape.row_count)?;
            }
        }
        Ok(())
    }

    fn add_routed_experts(&mut self, moe: &MoeSpec) -> Result<()> {
        let input_size = moe.get_expert_input_size(self.files.config.hidden_size);
        let expert_count = moe.expert_count;
        let layer_index = self.layer_index.expect("an MoE is inside a layer");
        let bit_widths = self.files.checkpoint.quantization_config().bit_map.get(&layer_index);
        if let Some(entry_count) = bit_widths.map(Vec::len).filter(|&entry_count| entry_count != expert_count) {
            let message = format!(
                "hybrid_bit_map has {entry_count} entries for the {expert_count} experts of layer {layer_index}"
            );
            return Err(Error::file(&self.files.path, message));
        }

        for expert_index in 0..expert_count {
            let is_nf3 = self.quant == Some(Quant::Hybrid) && !expert_index.is_multiple_of(HYBRID_NVFP4_INTERVAL);
            let quant = if is_nf3 { Some(Quant::Nf3) } else { self.quant };
            for &projection in moe.to_expert_mlp().get_projections() {
                let id = TensorId::in_expert(layer_index, expert_index, projection);
                let shape = MatrixShape::from_mlp_projection(projection, input_size, moe.intermediate_size);
                let stored = self.find_expert_matrix(id, shape, expert_count)?;
                if let Some(bit_widths) = bit_widths {
                    check_bit_width(&stored, bit_widths[expert_index])?;
                }
                self.push_tensor(id, TensorKind::Expert, stored, quant)?;
                if moe.has_expert_bias {
                    let bias = self.find_expert_bias(id.to_bias(), shape.row_count, expert_count)?;
                    self.tensors.push(self.build_tensor(id.to_bias(), TensorKind::Vector, bias.info(), bias));
                }
            }
        }
        Ok(())
    }
}

/// Checks the format of an expert matrix against its entry in `hybrid_bit_map`.
fn check_bit_width(stored: &StoredMatrix, declared_bits: u8) -> Result<()> {
    let format = stored.info().format;
    let actual_bits = if format == Format::Nf3 { 3 } else { 4 };
    if declared_bits != actual_bits {
        return Err(stored.make_error(format!("is {format}, but hybrid_bit_map gives it {declared_bits} bits")));
    }
    Ok(())
}
