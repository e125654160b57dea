//! Reorders the columns of a gated delta layer's output projection in a GGUF file with a Hadamard transform.
//!
//! llama.cpp's converter tiles the value heads of every tensor, but it cannot reorder columns that a Hadamard transform
//! has mixed. They stay grouped by key head, so the input has to be reordered instead.

use lowbit_compute::ValueHeadOrder;
use lowbit_formats::Result;
use lowbit_formats::checkpoint::{HADAMARD_KEY_PREFIX, StoredMatrix};

use super::TensorList;
use crate::spec::{RecurrentSpec, TensorId};

impl TensorList<'_> {
    /// Returns `stored`, the output projection `id` of `spec`, with its columns in the layer's order of value heads.
    pub(super) fn match_value_head_order(
        &self,
        spec: &RecurrentSpec,
        id: TensorId,
        stored: StoredMatrix,
    ) -> Result<StoredMatrix> {
        let (RecurrentSpec::GatedDelta(delta), Some(gguf)) = (spec, &self.files.gguf) else { return Ok(stored) };
        let is_grouped = gguf.get::<bool>(&format!("{HADAMARD_KEY_PREFIX}gdn_v_grouped"))?.unwrap_or(false);
        if !is_grouped || delta.head_order != ValueHeadOrder::Tiled {
            return Ok(stored);
        }
        let folded_names: Vec<&str> = gguf.require(&format!("{HADAMARD_KEY_PREFIX}weight_names"))?;
        let module = self.table.get_gguf_name(id);
        if !folded_names.iter().any(|name| name.strip_suffix(".weight") == module.as_deref()) {
            return Ok(stored);
        }

        let head_dim = delta.shape.value_head_dim;
        let key_head_count = delta.shape.key_head_count;
        let group_size = delta.shape.value_head_count / key_head_count;
        let columns = (0..delta.shape.value_head_count).flat_map(|tiled_head| {
            let grouped_head = tiled_head % key_head_count * group_size + tiled_head / key_head_count;
            grouped_head * head_dim..(grouped_head + 1) * head_dim
        });
        Ok(stored.permute_columns(&Vec::from_iter(columns)))
    }
}
