//! The RoPE cosine and sine tables of a forward pass. Layers with equal RoPE parameters share a table.

use lowbit_compute::Device;

use crate::spec::Rope;

/// The distinct RoPEs of a model.
#[derive(Default)]
pub struct RopeSet {
    ropes: Vec<Rope>,
}

impl RopeSet {
    /// Adds `rope` unless an equal one is present, and returns the index of its table.
    pub fn insert(&mut self, rope: &Rope) -> usize {
        self.ropes.iter().position(|other| other == rope).unwrap_or_else(|| {
            self.ropes.push(rope.clone());
            self.ropes.len() - 1
        })
    }

    /// Sets `tables` to one `[positions, rotary_dim]` buffer for each RoPE.
    pub fn upload_tables<D: Device>(&self, device: &D, positions: &[usize], tables: &mut Vec<D::Buffer>) {
        tables.resize_with(self.ropes.len(), Default::default);
        for (rope, table) in self.ropes.iter().zip(tables) {
            let mut values = Vec::with_capacity(positions.len() * rope.get_rotary_dim());
            for &position in positions {
                rope.append_table_row(position, &mut values);
            }
            device.upload(&values, rope.get_rotary_dim(), table);
        }
    }
}
