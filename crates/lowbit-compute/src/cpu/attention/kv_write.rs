//! Appends the new tokens of a GQA layer to the KV cache.

use std::ops::Range;

use super::inputs::HeadReader;
use super::kv_layout::KvHeadMut;
use crate::cpu::buffer::grow_scratch;
use crate::cpu::matmul::Operand;
use crate::cpu::rope::apply_rope;
use crate::cpu::simd::{LANES, Simd};
use crate::cpu::step::{PageWrite, borrow_written_pages};
use crate::cpu::{Cpu, Workspace};
use crate::{Attention, Step};

/// The new tokens of one KV head in one page.
struct KvWriteTask<'a, V> {
    kv_head: usize,
    destination: KvHeadMut<'a, V>,
    slots: Range<usize>,
    /// Input row of the token in the first slot.
    first_row: usize,
}

/// Applies RoPE to the new tokens' `keys`, and writes them and `values` to their pages.
pub fn write_kv_cache<S: Simd, V: Operand>(
    simd: S,
    workspace: &mut Workspace,
    layer: &Attention<Cpu>,
    keys: &HeadReader,
    values: &HeadReader,
    step: &mut Step<Cpu>,
) {
    let mut tasks = Vec::new();
    for PageWrite { page, slots, first_row } in borrow_written_pages(step) {
        let heads = KvHeadMut::<V>::split_layer(page.as_vectors_mut(), layer.cache, layer.layer_index);
        for (kv_head, destination) in heads.enumerate() {
            tasks.push(KvWriteTask { kv_head, destination, slots: slots.clone(), first_row });
        }
    }
    // Query blocks are also ordered by KV head, so a thread tends to read the entries that it wrote.
    tasks.sort_by_key(|task| task.kv_head);

    let vector_count = layer.cache.head_dim.div_ceil(LANES);
    workspace.pool.for_each(&mut workspace.scratch, &mut tasks, |scratch, task| {
        let (key, value) = grow_scratch(&mut scratch.attention.heads, 2 * vector_count).split_at_mut(vector_count);
        for (slot, row) in task.slots.clone().zip(task.first_row..) {
            let key_channels = keys.read_head(simd, row, task.kv_head, key);
            if let Some(table) = layer.rope_table {
                apply_rope(simd, key_channels, table.row(row), layer.rope_style, 1.0);
            }
            values.read_head(simd, row, task.kv_head, value);
            task.destination.write_token(simd, slot, key, value);
        }
    });
}
