//! Splits long operations across queue submissions. The driver watchdog of a phone or laptop resets a GPU that spends
//! two seconds on one submission.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use lowbit_formats::Result;

use crate::Gpu;

/// The tile size of every kernel along the split dimension divides this value.
const CHUNK_ALIGNMENT: usize = 128;

impl Gpu {
    /// Returns the number of multiply-accumulates (MACs) that the slowest GPU of this class executes in a third of a
    /// second. For a phone, that assumes 50 GMAC/s.
    pub(crate) fn get_default_submission_macs(&self) -> u64 {
        if self.has_tensor_cores() {
            1 << 40
        } else if self.adapter().is_discrete() {
            1 << 37
        } else {
            1 << 34
        }
    }

    /// Calls `launch_chunk` on consecutive chunks of `items`, and submits the queue whenever the pending work would
    /// exceed the limit. `macs_per_item` is the estimated cost of one item.
    pub(crate) fn split_into_submissions(
        &self,
        items: Range<usize>,
        macs_per_item: usize,
        mut launch_chunk: impl FnMut(Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let macs_per_item = (macs_per_item as u64).max(1);
        let max_item_count = (self.max_submission_macs / macs_per_item).clamp(1, u32::MAX.into()) as usize;
        let chunk_size = if max_item_count < CHUNK_ALIGNMENT {
            1 << max_item_count.ilog2()
        } else {
            max_item_count / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT
        };

        for start in items.clone().step_by(chunk_size) {
            let chunk = start..items.end.min(start + chunk_size);
            let chunk_macs = macs_per_item * chunk.len() as u64;
            if self.context.pending_macs.fetch_add(chunk_macs, Relaxed) + chunk_macs > self.max_submission_macs {
                self.driver().submit_pending();
                self.context.pending_macs.store(chunk_macs, Relaxed);
            }
            launch_chunk(chunk)?;
        }
        Ok(())
    }
}
