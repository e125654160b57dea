//! Selects the kernel for bidirectional attention.

use lowbit_compute::{BidirectionalAttention, SequenceBatch};
use lowbit_formats::Result;

use super::{bidirectional_f32, bidirectional_mma};
use crate::buffer::Buffer;
use crate::{Gpu, Workspace};

/// Implements [`EncoderOps::apply_bidirectional_attention`](lowbit_compute::EncoderOps::apply_bidirectional_attention).
pub fn apply_attention(
    gpu: &Gpu,
    workspace: &mut Workspace,
    layer: &BidirectionalAttention<Gpu>,
    output: &mut Buffer,
) -> Result<()> {
    let BidirectionalAttention { queries, keys, values, .. } = layer;
    assert!(queries.head_dim == keys.head_dim && layer.count_output_rows() <= queries.buffer.row_count);
    assert_eq!(keys.buffer.row_count, values.buffer.row_count);

    match &layer.sequences {
        SequenceBatch::Varlen { lengths, bias } => {
            let index_buffer = &mut workspace.index_buffer;
            bidirectional_f32::apply_varlen_attention(gpu, index_buffer, layer, lengths, bias.as_ref(), output)
        }
        SequenceBatch::Single { .. } => {
            assert!(keys.buffer.row_count > 0);
            if bidirectional_mma::supports_layer(gpu, layer) {
                bidirectional_mma::apply_attention(gpu, &mut workspace.attention, layer, output)
            } else {
                bidirectional_f32::apply_attention(gpu, layer, output)
            }
        }
    }
}
