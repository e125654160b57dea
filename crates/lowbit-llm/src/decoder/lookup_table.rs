//! An embedding table that stays in its file. A token needs a few of its rows, and it may be larger than memory.

use lowbit_formats::{QuantizedView, Result, WeightSource};
use rayon::prelude::*;

use crate::weights::Tensor;

/// The minimum number of rows that one thread reads. The rows of one decode token are read on the calling thread.
const MIN_TASK_ROWS: usize = 16;

/// One or more matrices with the same number of columns, whose rows are numbered consecutively.
pub struct LookupTable {
    shards: Vec<QuantizedView>,
    /// The index of the first row of each shard.
    first_rows: Vec<usize>,
    column_count: usize,
}

impl LookupTable {
    /// Opens `shards`, of which there is at least one.
    pub fn open(shards: &[&Tensor]) -> Result<Self> {
        let mut first_rows = Vec::with_capacity(shards.len());
        let mut row_count = 0;
        for shard in shards {
            first_rows.push(row_count);
            row_count += shard.info.row_count;
        }
        Ok(Self {
            shards: shards.iter().map(|shard| shard.open()).collect::<Result<_>>()?,
            first_rows,
            column_count: shards[0].info.column_count,
        })
    }

    pub fn column_count(&self) -> usize {
        self.column_count
    }

    /// Returns the dequantized rows `row_indices`, concatenated. Parallel reads hide the latency of the disk.
    pub fn read_rows(&self, row_indices: &[usize]) -> Result<Vec<f32>> {
        let mut values = vec![0.0; row_indices.len() * self.column_count];
        let rows = values.par_chunks_mut(self.column_count).zip(row_indices).with_min_len(MIN_TASK_ROWS);
        rows.try_for_each(|(output, &row_index)| -> Result<()> {
            let shard_index = self.first_rows.partition_point(|&first_row| first_row <= row_index) - 1;
            let shard_row = row_index - self.first_rows[shard_index];
            output.copy_from_slice(&self.shards[shard_index].read_rows(shard_row..shard_row + 1)?.dequantize());
            Ok(())
        })?;
        Ok(values)
    }
}
