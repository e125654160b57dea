//! Runs a sequence of linear layers on one chunk of rows at a time, so that neither the im2col matrix nor the hidden
//! activations are ever materialized in full.

use std::ops::Range;

use lowbit_compute::{LayerInput, Linear, MAX_GPU_BUFFER_ELEMENTS, MlpLayer};
use lowbit_formats::Result;

use super::resample::{self, FeatureMapArgs};
use crate::buffer::Buffer;
use crate::elementwise::ElementwiseOp;
use crate::linear::epilogue::apply_unfused_epilogue;
use crate::linear::{Matmul, get_output_width};
use crate::matrix_view::MatrixViewArgs;
use crate::norm::apply_layer_norm;
use crate::weights::layout::TILE_K;
use crate::{Gpu, TemporaryBuffers, Workspace};

/// Implements [`VisionOps::apply_fused_mlp`](lowbit_compute::VisionOps::apply_fused_mlp).
pub fn apply_fused_mlp(
    gpu: &Gpu,
    workspace: &mut Workspace,
    input: &LayerInput<Gpu>,
    layers: &[MlpLayer<Gpu>],
    output: &mut Buffer,
) -> Result<()> {
    let TemporaryBuffers { input: layer_input, intermediate: results, .. } = &mut workspace.temporaries;
    let row_count = get_input_row_count(input);
    let input_width = get_input_width(input);
    let (last_layer, hidden_layers) = layers.split_last().expect("an MLP has at least one layer");
    let output_width = get_output_width(last_layer.matrix, last_layer.epilogue);
    let accumulates = last_layer.epilogue.accumulates();
    assert!(!hidden_layers.iter().any(|layer| layer.epilogue.accumulates()));
    assert!(!accumulates || (output.row_count == row_count && output.column_count == output_width));
    output.set_shape(gpu, row_count, output_width)?;

    let padded_input_width = input_width.next_multiple_of(TILE_K);
    let max_width = layers.iter().map(|layer| layer.matrix.row_count).fold(padded_input_width, usize::max);
    let rows_per_chunk = 1 << (MAX_GPU_BUFFER_ELEMENTS / max_width).max(1).ilog2();

    for first_row in (0..row_count).step_by(rows_per_chunk) {
        let rows = first_row..row_count.min(first_row + rows_per_chunk);
        layer_input.set_shape(gpu, rows.len(), input_width)?;
        load_input_rows(gpu, input, rows.clone(), layer_input.as_view(gpu))?;

        for (layer_index, layer) in layers.iter().enumerate() {
            assert!(layer.matrix.column_count == layer_input.column_count);
            let linear = Linear { prefill_row_count: rows.len(), ..Linear::new(layer.matrix) };
            Matmul::new(&linear, layer_input).compute_output(gpu, &mut workspace.linear, results)?;

            let destination = if layer_index == hidden_layers.len() {
                output.as_view(gpu).slice_rows(rows.clone())
            } else {
                layer_input.set_shape(gpu, rows.len(), get_output_width(layer.matrix, layer.epilogue))?;
                layer_input.as_view(gpu)
            };
            apply_unfused_epilogue(gpu, layer.epilogue, None, results.as_view(gpu), destination)?;
        }
    }
    Ok(())
}

fn get_input_row_count(input: &LayerInput<Gpu>) -> usize {
    match *input {
        LayerInput::Rows { buffer, .. } => buffer.row_count,
        LayerInput::Patches { extent, window, .. } => window.compute_output_extent(extent).pixel_count(),
    }
}

fn get_input_width(input: &LayerInput<Gpu>) -> usize {
    match *input {
        LayerInput::Rows { buffer, .. } => buffer.column_count,
        LayerInput::Patches { feature_map, window, .. } => window.kernel_size.pow(2) * feature_map.column_count,
    }
}

/// Writes `rows` of the first layer's input to `output`.
fn load_input_rows(gpu: &Gpu, input: &LayerInput<Gpu>, rows: Range<usize>, output: MatrixViewArgs) -> Result<()> {
    match *input {
        LayerInput::Rows { buffer, norm: None } => {
            ElementwiseOp::default().apply_to_rows(gpu, buffer.as_view(gpu).slice_rows(rows), output)
        }
        LayerInput::Rows { buffer, norm: Some(norm) } => {
            apply_layer_norm(gpu, norm, buffer.as_view(gpu).slice_rows(rows), output)
        }
        LayerInput::Patches { feature_map, extent, window, deformation } => {
            let feature_map = FeatureMapArgs::new(gpu, feature_map, extent);
            resample::gather_patches(gpu, feature_map, window, deformation, rows.start, output)
        }
    }
}
