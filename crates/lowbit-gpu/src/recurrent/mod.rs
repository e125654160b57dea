//! Recurrent layers. A sequence's state is a page of a [`PagePool`](crate::page_pool::PagePool), so one launch covers a
//! whole batch.
//!
//! Both phases use the same kernels, whose arithmetic for a token does not depend on where a segment or a pass begins.

pub mod convolution;
mod metadata;
pub mod scan;

use lowbit_compute::RecurrentLayout;

/// Returns the size of each layer's convolution history, followed by that of each layer's state matrices.
pub fn list_layer_word_counts(layout: RecurrentLayout) -> Vec<usize> {
    let RecurrentLayout { layer_count, convolution, scan } = layout;
    let history_size = convolution.compute_history_length() * convolution.channel_count;
    let sizes = [history_size].into_iter().chain(scan.map(scan::compute_state_size));
    sizes.flat_map(|size| std::iter::repeat_n(size, layer_count)).collect()
}
