//! Sequential calibration: the float model and the quantized model process the same text, one sublayer at a time.
//!
//! Channels are not rescaled, reordered or rotated beforehand, because none of those helps consistently on top of GPTQ
//! with error correction. Measured on SmolLM2-135M in NVFP4 and on six layers of SmolLM2-1.7B in NF3, the KL divergence
//! changes by -3% to +12% with AWQ-style scaling through the norms, and by -1% to +5% with scaling of the value and
//! feed-forward channels. On the former, it changes by 0% to +7% with reordered feed-forward channels, and by -1% with
//! rotated value heads. A rotation of the residual stream would require an untied LM head.

mod activations;
mod collect;
mod hessian;
mod sink_tokens;
mod sublayer;

use std::borrow::Cow;

use lowbit_compute::Device;
use lowbit_formats::{Format, MatrixInfo, ProgressCallback, Result, Stage};
use lowbit_llm::{HiddenStates, SublayerId, Tensor, TensorKind};
use lowbit_storage::resume::{ResumeCheckpoint, SavedState};
use serde::{Deserialize, Serialize};

use crate::dialect::Dialect;
use crate::gptq::{ErrorCorrection, HessianFactorization, quantize_gptq};
use crate::runner::ChunkRunner;
use crate::tensors::{InputAbsmaxMap, compute_shared_tensor_scale};
use crate::weights_writer::WeightsWriter;
pub use activations::{Activations, assign_tokens};
pub use sublayer::{CorrectionMode, quantize_sublayer};

/// The state in the resume checkpoint. Its buffers are the float and then the quantized model's hidden states.
#[derive(Default, Serialize, Deserialize)]
struct CalibrationState {
    #[serde(rename = "layers")]
    completed_layer_count: usize,
    #[serde(rename = "peaks")]
    input_absmax: InputAbsmaxMap,
}

/// Quantizes `tensors` to their target formats with GPTQ, calibrated on `token_ids`, and writes them to `writer`.
pub fn quantize_model_gptq<D: Device>(
    runner: &ChunkRunner<D>,
    tensors: &[Tensor],
    dialect: Option<Dialect>,
    token_ids: &[u32],
    writer: &WeightsWriter,
    checkpoint: &mut ResumeCheckpoint,
    progress: &ProgressCallback,
) -> Result<InputAbsmaxMap> {
    let config = runner.config;
    let SavedState::<CalibrationState> { mut state, buffers } = checkpoint.load_state()?;
    let mut buffers = buffers.into_iter();
    let mut restore_states =
        || HiddenStates::from_buffers(config, state.completed_layer_count, token_ids, &mut buffers);
    let mut float_states = restore_states().map_or_else(|| runner.embed_tokens(tensors, token_ids), Ok)?;
    let mut quantized_states = restore_states().unwrap_or_else(|| float_states.clone());

    for layer_index in state.completed_layer_count..config.count_layers() {
        progress.report_progress(Stage::Quantizing, layer_index, config.count_layers())?;
        for sublayer in SublayerId::list_for_layer(config, layer_index) {
            let float_tensors = sublayer.select_tensors(config, tensors);
            let float_output = runner.run_sublayer(sublayer, &float_tensors, &float_states)?;
            let activations = Activations {
                quantized_input: Cow::Borrowed(&quantized_states),
                float_input: Cow::Borrowed(&float_states),
                target_output: (&float_output).into(),
            };
            let mut quantized =
                quantize_sublayer(runner, sublayer, &float_tensors, &activations, CorrectionMode::Enabled, dialect)?;

            let quantized_output = runner.run_sublayer(sublayer, &quantized.tensors, &quantized_states)?;
            float_states.apply_output(config, sublayer, float_output);
            quantized_states.apply_output(config, sublayer, quantized_output);
            quantized.tensors.retain(|tensor| sublayer.owns_tensor(tensor));
            writer.write_tensors(&quantized.tensors)?;
            state.input_absmax.extend(quantized.input_absmax);
        }

        state.completed_layer_count = layer_index + 1;
        if checkpoint.is_save_due() {
            let buffers = Vec::from_iter(float_states.iter_buffers().chain(quantized_states.iter_buffers()));
            checkpoint.save_state_after_sync(|| writer.sync_to_disk(), &state, &buffers)?;
        }
    }

    writer.write_tensors(&quantize_lm_head(runner, tensors, &quantized_states)?)?;
    // A lookup table other than the token embeddings may be larger than memory, so the writer streams it with RTN.
    for tensor in tensors.iter().filter(|tensor| SublayerId::find_owner(tensor).is_none()) {
        let tensor = if tensor.kind == TensorKind::Embedding { quantize_embedding(tensor)? } else { tensor.clone() };
        writer.write_tensors(&[tensor])?;
    }
    progress.report_progress(Stage::Quantizing, config.count_layers(), config.count_layers())?;
    Ok(state.input_absmax)
}

/// Returns the final norm and the LM head, which is quantized with GPTQ if its target format is below 8 bits.
///
/// The LM head may be tied to the embeddings, so it gets no error correction.
fn quantize_lm_head<D: Device>(
    runner: &ChunkRunner<D>,
    tensors: &[Tensor],
    hidden_states: &HiddenStates,
) -> Result<Vec<Tensor>> {
    let head_tensors = SublayerId::LmHead.select_tensors(runner.config, tensors);
    if !head_tensors.iter().any(|tensor| tensor.kind == TensorKind::LmHead && is_below_8_bits(tensor)) {
        return Ok(head_tensors);
    }
    let activations = Activations::without_error(hidden_states, &hidden_states.residual);
    Ok(quantize_sublayer(runner, SublayerId::LmHead, &head_tensors, &activations, CorrectionMode::Disabled, None)?
        .tensors)
}

/// Quantizes an untied `embedding` whose target format is below 8 bits. A lookup table has no Hessian, so only the
/// scale search applies.
fn quantize_embedding(embedding: &Tensor) -> Result<Tensor> {
    let mut embedding = embedding.clone();
    if is_below_8_bits(&embedding) {
        let info = MatrixInfo { tensor_scale: compute_shared_tensor_scale([&embedding])?, ..embedding.info };
        let hessian = HessianFactorization::identity(info.column_count);
        let quantized = quantize_gptq(&embedding.stored, info, &hessian, &ErrorCorrection::None)?;
        embedding.stored = embedding.stored.with_weights(quantized);
    }
    Ok(embedding)
}

/// At 8 bits and above, the writer's round-to-nearest (RTN) is accurate enough for the embeddings and the LM head.
fn is_below_8_bits(tensor: &Tensor) -> bool {
    tensor.info.format != Format::Int8 && !tensor.info.format.is_float()
}
