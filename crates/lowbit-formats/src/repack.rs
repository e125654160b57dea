//! Repacks rows from a checkpoint's own block layout into the layout of [`crate::format::grid`].

use crate::format::grid::BlockQuantType;
use crate::{MatrixInfo, QuantizedRows};

/// The bytes of 1.0 as an F16, which is the block scale of a type that has only a tensor scale.
pub(crate) const F16_ONE: [u8; 2] = half::f16::ONE.to_le_bytes();

/// The scale bytes of one row, by section. Each section is in column order.
#[derive(Default)]
pub(crate) struct RowScales {
    pub block_scales: Vec<u8>,
    pub block_offsets: Vec<u8>,
    pub group_scales: Vec<u8>,
    pub group_offsets: Vec<u8>,
}

/// Builds rows of `quant_type`.
///
/// `unpack_row` receives a row index, a zeroed buffer with one byte per code, and empty scale sections, and fills them.
#[inline(always)]
pub(crate) fn repack_rows(
    quant_type: BlockQuantType,
    info: MatrixInfo,
    mut unpack_row: impl FnMut(usize, &mut [u8], &mut RowScales),
) -> QuantizedRows {
    let spec = quant_type.spec();
    let layout = spec.scale_layout();
    let block_count = info.blocks_per_row();
    let mut rows = QuantizedRows::zeroed(info);
    let mut codes = vec![0; block_count * spec.storage_layout().weight_count];
    let mut row_scales = RowScales::default();

    let code_rows = rows.codes.chunks_exact_mut(info.row_code_bytes());
    let scale_rows = rows.scales.chunks_exact_mut(info.row_scale_bytes());
    for (row_index, (planes, scales)) in code_rows.zip(scale_rows).enumerate() {
        codes.fill(0);
        unpack_row(row_index, &mut codes, &mut row_scales);
        spec.pack_codes(&codes, planes);

        // Each storage block receives its slice of every section.
        let mut start = 0;
        for (section, end) in [
            (&mut row_scales.block_scales, layout.block_offsets_start),
            (&mut row_scales.block_offsets, layout.group_scales_start),
            (&mut row_scales.group_scales, layout.group_offsets_start),
            (&mut row_scales.group_offsets, layout.byte_count),
        ] {
            let section_bytes = end - start;
            section.resize(block_count * section_bytes, 0);
            for (block_index, block) in scales.chunks_exact_mut(layout.byte_count).enumerate() {
                block[start..end].copy_from_slice(&section[block_index * section_bytes..][..section_bytes]);
            }
            section.clear();
            start = end;
        }
    }
    rows
}
