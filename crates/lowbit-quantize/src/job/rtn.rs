//! Round-to-nearest (RTN) quantization, which needs no calibration.

use lowbit_formats::{ProgressCallback, QuantizedView, Result, Stage};
use lowbit_llm::{ModelSpec, SublayerId, Tensor};
use lowbit_storage::resume::ResumeCheckpoint;

use crate::dialect::Dialect;
use crate::tensors::{find_tensor_mut, is_quantized_layer_matrix, select_tensor_scale};
use crate::weights_writer::WeightsWriter;

/// Quantizes and writes `tensors` in order. The resume checkpoint holds the number of tensors written.
pub fn quantize_model_rtn(
    tensors: &[Tensor],
    writer: &WeightsWriter,
    checkpoint: &mut ResumeCheckpoint,
    progress: &ProgressCallback,
) -> Result<()> {
    let written_count: usize = checkpoint.load_state()?.state;
    for (index, tensor) in tensors.iter().enumerate().skip(written_count) {
        writer.write_tensors(std::slice::from_ref(tensor))?;
        if checkpoint.is_save_due() {
            checkpoint.save_state_after_sync(|| writer.sync_to_disk(), &(index + 1), &[])?;
        }
        progress.report_progress(Stage::Quantizing, index + 1, tensors.len())?;
    }
    Ok(())
}

/// Gives one NVFP4 tensor scale to each group of matrices that share an input, since other engines fuse them.
pub fn share_tensor_scales(config: &ModelSpec, dialect: Dialect, tensors: &mut [Tensor]) -> Result<()> {
    for sublayer in SublayerId::list_for_model(config) {
        let sublayer_tensors = sublayer.select_tensors(config, tensors);
        for component in sublayer.list_components(config) {
            for group in component.group_by_input(&sublayer_tensors) {
                let matrices = sublayer_tensors
                    .iter()
                    .filter(|tensor| group.matrix_names.contains(&tensor.name) && is_quantized_layer_matrix(tensor));
                let tensor_scale = select_tensor_scale(config, Some(dialect), matrices.clone())?;
                for Tensor { name, stored, .. } in matrices {
                    let view = QuantizedView::new_nvfp4(stored.clone(), tensor_scale);
                    find_tensor_mut(tensors, name).stored = stored.with_weights(view);
                }
            }
        }
    }
    Ok(())
}
