//! Selects a superset of each row's top-k logits, so that the host samples from about a hundred candidates instead of
//! the whole vocabulary.
//!
//! Each thread finds the maximum of a strided subset of the row. The k-th largest of those maxima is a threshold that
//! at least k logits reach, and usually not many more.

use cubecl::prelude::*;
use lowbit_compute::TopKLogits;
use lowbit_formats::Result;

use crate::Gpu;
use crate::buffer::Buffer;
use crate::launch::{DEFAULT_BLOCK_DIM, LaunchConfig, get_linear_block_index, kernel_params};
use crate::matrix_view::{MatrixView, MatrixViewArgs};
use crate::ptx::wait_for_grid_dependency;

/// If any thread finds more candidates than this, the host downloads the whole row instead.
const MAX_THREAD_CANDIDATES: usize = 5;
/// A thread's record holds its candidate count, and then the token ID and logit bits of each candidate.
const WORDS_PER_RECORD: usize = 1 + 2 * MAX_THREAD_CANDIDATES;
/// All of these bits are set in an infinity or a NaN.
const F32_EXPONENT_MASK: u32 = 0x7F80_0000;

kernel_params! {
    struct TopKParams / TopKArgs {
        logits: MatrixView / MatrixViewArgs,
        top_k: usize,
        /// `[rows, DEFAULT_BLOCK_DIM, WORDS_PER_RECORD]`
        records: Box<[u32]>,
    }
}

/// Returns the candidates of each row of `logits`.
pub fn select_top_k(gpu: &Gpu, logits: &Buffer, top_k: usize, scratch: &mut Buffer) -> Result<Vec<TopKLogits>> {
    let mut words = vec![0; logits.row_count * DEFAULT_BLOCK_DIM * WORDS_PER_RECORD];
    if words.is_empty() {
        return Ok(Vec::new());
    }

    scratch.set_shape(gpu, 1, words.len())?;
    let args = TopKArgs { logits: logits.as_view(gpu), top_k, records: scratch.get_memory(gpu) };
    let config = LaunchConfig::from_block_count(logits.row_count, DEFAULT_BLOCK_DIM);
    gpu.launch_kernel(select_top_k_kernel::expand, (), config, args)?;
    gpu.driver().download_words(args.records, 0, &mut words)?;

    let row_records = words.as_chunks().0.chunks(DEFAULT_BLOCK_DIM);
    row_records.enumerate().map(|(row, records)| collect_candidates(gpu, logits, row, records)).collect()
}

fn collect_candidates(
    gpu: &Gpu,
    logits: &Buffer,
    row: usize,
    records: &[[u32; WORDS_PER_RECORD]],
) -> Result<TopKLogits> {
    let mut candidates = Vec::new();
    for [candidate_count, entries @ ..] in records {
        let Some(entries) = entries.as_chunks::<2>().0.get(..*candidate_count as usize) else {
            let mut whole_row = TopKLogits { ids: (0..logits.column_count as u32).collect(), logits: Vec::new() };
            logits.download_rows(gpu, row..row + 1, &mut whole_row.logits)?;
            return Ok(whole_row);
        };
        candidates.extend_from_slice(entries);
    }

    candidates.sort_unstable();
    let (ids, logits) = candidates.into_iter().map(|[token_id, bits]| (token_id, f32::from_bits(bits))).unzip();
    Ok(TopKLogits { ids, logits })
}

/// Each block handles one row. Non-finite logits are always candidates, so that the host detects them.
#[cube]
fn select_top_k_kernel(mut params: TopKParams, #[comptime] _variant: ()) {
    let row = min(get_linear_block_index(), params.logits.row_count - 1);
    let thread = UNIT_POS_X as usize;
    wait_for_grid_dependency();

    let mut thread_max = f32::MIN.runtime();
    for token_id in range_stepped(thread, params.logits.column_count, DEFAULT_BLOCK_DIM) {
        thread_max = max(thread_max, params.logits.get(row, token_id));
    }
    let mut thread_maxima = Shared::<[f32]>::new_slice(DEFAULT_BLOCK_DIM);
    let mut thresholds = Shared::<[f32]>::new_slice(DEFAULT_BLOCK_DIM);
    thread_maxima[thread] = thread_max;
    sync_cube();

    // A thread's maximum is a valid threshold if at least `top_k` maxima reach it. The largest valid one is used.
    let mut match_count = 0usize;
    for other_thread in 0..DEFAULT_BLOCK_DIM {
        match_count += usize::cast_from(thread_maxima[other_thread] >= thread_max);
    }
    thresholds[thread] = select(match_count >= params.top_k, thread_max, f32::MIN);
    sync_cube();
    let mut threshold = f32::MIN.runtime();
    for other_thread in 0..DEFAULT_BLOCK_DIM {
        threshold = max(threshold, thresholds[other_thread]);
    }

    let record_offset = (row * DEFAULT_BLOCK_DIM + thread) * WORDS_PER_RECORD;
    let mut candidate_count = 0usize;
    for token_id in range_stepped(thread, params.logits.column_count, DEFAULT_BLOCK_DIM) {
        let logit = params.logits.get(row, token_id);
        let bits = u32::reinterpret(logit);
        if logit >= threshold || bits & F32_EXPONENT_MASK == F32_EXPONENT_MASK {
            if candidate_count < MAX_THREAD_CANDIDATES {
                params.records[record_offset + 1 + 2 * candidate_count] = token_id as u32;
                params.records[record_offset + 2 + 2 * candidate_count] = bits;
            }
            candidate_count += 1;
        }
    }
    params.records[record_offset] = candidate_count as u32;
}
