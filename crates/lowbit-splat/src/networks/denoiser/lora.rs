//! Idol Turbo's LoRA, which is merged into the denoiser's weights as they are loaded.

use lowbit_compute::VisionOps;
use lowbit_formats::Result;

use crate::networks::affine::Affine;
use crate::networks::loader::WeightLoader;

/// The LoRA's `alpha / rank`.
const LORA_SCALE: f32 = 4.0;

/// One of the two adapters in Idol Turbo's LoRA file.
pub struct Lora<'a, D> {
    pub loader: WeightLoader<'a, D>,
    /// `slow` or `fast`, the prefix of the adapter's `_A` and `_B` tensors.
    pub adapter_name: &'static str,
}

impl<D: VisionOps> Lora<'_, D> {
    /// Returns `base + LORA_SCALE * B A`, with the `A` and `B` matrices of `module`.
    pub fn merge_into(&self, module: &str, base: &Affine) -> Result<Affine> {
        let loader = self.loader.get_module(module);
        let a_name = format!("{}_A", self.adapter_name);
        let b_name = format!("{}_B", self.adapter_name);
        let rank = loader.get_axis_size(&a_name, 0)?;
        let input_size = base.input_size();
        let lora_a = loader.read_floats(&a_name, &[rank, input_size])?;
        let lora_b = loader.read_floats(&b_name, &[base.output_size(), rank])?;

        let mut weights = base.dequantize_weights()?;
        for (row, b_row) in weights.chunks_exact_mut(input_size).zip(lora_b.chunks_exact(rank)) {
            for (a_row, b) in lora_a.chunks_exact(input_size).zip(b_row) {
                row.iter_mut().zip(a_row).for_each(|(weight, a)| *weight += LORA_SCALE * b * a);
            }
        }
        Ok(base.with_parameters(&weights, base.bias.clone()))
    }
}
