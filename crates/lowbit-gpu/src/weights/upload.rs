//! Allocates device memory for weights, and uploads them in parallel chunks.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice;
use lowbit_compute::Projection;
use lowbit_formats::{QuantizedRows, Result};
use rayon::prelude::*;

use super::layout::{PAIRS_PER_TILE, TILE_K, WeightLayout};
use super::repack::{TileRow, repack_codes, repack_scales};
use super::{Matrix, Segment, WeightStorage};
use crate::Gpu;
use crate::ptx::WARP_SIZE;

/// The number of weights that a host thread reads, repacks and uploads at a time.
const WEIGHTS_PER_CHUNK: usize = 1 << 20;
const ROWS_PER_TILE: usize = 2 * PAIRS_PER_TILE;

/// The number of words that one tile occupies in each buffer of a [`WeightStorage`].
struct TileWordCounts {
    codes: usize,
    scales: usize,
    scale_bias: usize,
}

impl TileWordCounts {
    fn new(layout: WeightLayout, k_tile_count: usize) -> Self {
        Self {
            codes: k_tile_count * layout.bits_per_code() * 2 * WARP_SIZE,
            scales: layout.count_scale_halfwords(k_tile_count) * PAIRS_PER_TILE,
            scale_bias: 2 * ROWS_PER_TILE,
        }
    }
}

/// Uploads `projections`, which must have the same column count.
pub fn upload_matrix(gpu: &Gpu, projections: &[Projection]) -> Result<Matrix> {
    let column_count = projections[0].weights.info().column_count;
    assert!(projections.iter().all(|projection| projection.weights.info().column_count == column_count));
    let can_share_segment = |a: &Projection, b: &Projection| {
        a.weights.info().format == b.weights.info().format && a.input_scale == b.input_scale
    };

    let mut row_count = 0;
    let mut segments = Vec::new();
    for segment_projections in projections.chunk_by(can_share_segment) {
        let segment = Segment { first_row: row_count, ..upload_segments(gpu, &[segment_projections])?.remove(0) };
        row_count += segment.row_count;
        segments.push(segment);
    }
    Ok(Matrix { segments, projection_count: projections.len(), row_count, column_count, input_transform: None })
}

/// Uploads one segment for each list of projections in `sources`, using as few allocations as the driver allows. The
/// segments must have the same format and shape.
pub fn upload_segments(gpu: &Gpu, sources: &[&[Projection]]) -> Result<Vec<Segment>> {
    let info = sources[0][0].weights.info();
    let input_scale = sources[0][0].input_scale;
    let layout = WeightLayout { format: info.format };
    let row_count = sources[0].iter().map(|projection| projection.weights.info().row_count).sum::<usize>();
    let k_tile_count = info.column_count.div_ceil(TILE_K);
    let tile_count = row_count.div_ceil(ROWS_PER_TILE);
    let words_per_tile = TileWordCounts::new(layout, k_tile_count);

    let segments_per_storage = (gpu.driver().get_max_allocation_words() / (tile_count * words_per_tile.codes)).max(1);
    let mut segments = Vec::new();
    for group in sources.chunks(segments_per_storage) {
        let total_tile_count = group.len() * tile_count;
        let storage = Arc::new(WeightStorage {
            codes: gpu.allocate_memory(total_tile_count * words_per_tile.codes)?,
            scales: gpu.allocate_memory(total_tile_count * words_per_tile.scales)?,
            scale_bias: gpu.allocate_memory(total_tile_count * words_per_tile.scale_bias)?,
        });
        segments.extend((0..group.len()).map(|index| Segment {
            layout,
            input_scale,
            first_row: 0,
            row_count,
            k_tile_count,
            storage: storage.clone(),
            first_tile: index * tile_count,
        }));
    }

    segments.par_iter().zip(sources).try_for_each(|(segment, projections)| upload_tiles(gpu, segment, projections))?;
    Ok(segments)
}

fn upload_tiles(gpu: &Gpu, segment: &Segment, projections: &[Projection]) -> Result<()> {
    let storage = &segment.storage;
    let pair_count = segment.pair_count();
    let tile_count = segment.tile_count();
    let words_per_tile = TileWordCounts::new(segment.layout, segment.k_tile_count);

    let scale_bias = interleave_scale_bias(projections, pair_count);
    gpu.driver().upload_words(
        cast_slice(&scale_bias),
        &storage.scale_bias,
        segment.first_tile * words_per_tile.scale_bias,
    )?;

    let tiles_per_chunk = WEIGHTS_PER_CHUNK.div_ceil(ROWS_PER_TILE * segment.k_tile_count * TILE_K);
    (0..tile_count).into_par_iter().step_by(tiles_per_chunk).try_for_each(|chunk_start| {
        let chunk_tile_count = tiles_per_chunk.min(tile_count - chunk_start);
        let pairs = chunk_start * PAIRS_PER_TILE..pair_count.min((chunk_start + chunk_tile_count) * PAIRS_PER_TILE);
        let mut codes = vec![0; chunk_tile_count * words_per_tile.codes];
        let mut scales = vec![0; chunk_tile_count * words_per_tile.scales];

        for half in 0..2 {
            let mut pair_in_chunk = 0;
            for rows in read_rows(projections, pairs.start + half * pair_count..pairs.end + half * pair_count) {
                let rows = rows?;
                for row in 0..rows.info.row_count {
                    let tile = pair_in_chunk / PAIRS_PER_TILE;
                    let target = TileRow { pair: pair_in_chunk % PAIRS_PER_TILE, half };
                    repack_codes(&rows, row, target, &mut codes[tile * words_per_tile.codes..][..words_per_tile.codes]);
                    repack_scales(
                        &rows,
                        row,
                        target,
                        &mut scales[tile * words_per_tile.scales..][..words_per_tile.scales],
                    );
                    pair_in_chunk += 1;
                }
            }
        }

        let first_tile = segment.first_tile + chunk_start;
        gpu.driver().upload_words(&codes, &storage.codes, first_tile * words_per_tile.codes)?;
        gpu.driver().upload_words(&scales, &storage.scales, first_tile * words_per_tile.scales)
    })
}

/// Returns `[pairs, 2 rows]` of a tensor scale and a bias. If the row count is odd, the last high row is zero.
fn interleave_scale_bias(projections: &[Projection], pair_count: usize) -> Vec<[[f32; 2]; 2]> {
    let rows = Vec::from_iter(projections.iter().flat_map(|projection| {
        let info = projection.weights.info();
        (0..info.row_count).map(move |row| [info.tensor_scale, projection.bias.map_or(0.0, |bias| bias[row])])
    }));
    Vec::from_iter((0..pair_count).map(|pair| [rows[pair], rows.get(pair + pair_count).copied().unwrap_or_default()]))
}

/// Reads `requested_rows` of the concatenation of `projections`, one projection at a time. Rows beyond the end are
/// omitted.
fn read_rows(projections: &[Projection], requested_rows: Range<usize>) -> impl Iterator<Item = Result<QuantizedRows>> {
    let mut end = 0;
    projections.iter().filter_map(move |projection| {
        let start = end;
        end += projection.weights.info().row_count;
        let rows = requested_rows.start.clamp(start, end) - start..requested_rows.end.clamp(start, end) - start;
        (!rows.is_empty()).then(|| projection.weights.read_rows(rows))
    })
}
