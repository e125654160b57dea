//! The kernels of recurrent layers. They compute in f32, and are the same for prefill and decode.

mod block;
mod convolution;
mod scan;
mod segments;
mod state;
mod state_tile;

pub(super) use block::Block;
pub(super) use convolution::apply_convolution;
pub(super) use scan::apply_scan;
pub use state::RecurrentState;
pub(super) use state::compute_state_bytes;
