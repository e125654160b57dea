//! Static activation scales for engines that quantize activations to NVFP4 (W4A4).

use lowbit_formats::format::{Codebook, e4m3, nvfp4};
use lowbit_formats::{Error, Format, Result};
use lowbit_llm::Tensor;

use crate::tensors::InputAbsmaxMap;

/// Returns the tensor scale that maps the input absmax of `matrix` to the largest level times the largest block scale.
///
/// Returns `None` if `matrix` is not NVFP4, or if there is no `input_absmax` because the export is weight-only.
pub fn compute_input_scale(matrix: &Tensor, input_absmax: Option<&InputAbsmaxMap>) -> Result<Option<f32>> {
    let Some(input_absmax) = input_absmax.filter(|_| matrix.info.format == Format::Nvfp4) else {
        return Ok(None);
    };
    match input_absmax.get(&matrix.name).filter(|&&absmax| absmax > 0.0 && absmax.is_finite()) {
        Some(absmax) => Ok(Some((absmax / (nvfp4::E2m1::MAX_LEVEL * e4m3::MAX)).max(f32::MIN_POSITIVE))),
        None => Err(Error::Input(format!("calibration recorded no valid input absmax for {}", matrix.name))),
    }
}
