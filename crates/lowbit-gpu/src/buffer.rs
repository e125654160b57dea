//! Reusable device buffers: scratch memory, activations, and index arrays uploaded by the host.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use lowbit_formats::Result;

use crate::Gpu;
use crate::driver::DeviceMemory;
use crate::matrix_view::MatrixViewArgs;

/// Device memory that is reallocated on demand. Reallocation discards its contents.
#[derive(Default)]
pub struct ScratchBuffer(Option<DeviceMemory>);

impl ScratchBuffer {
    /// Returns memory of at least `word_count` words.
    pub fn reserve(&mut self, gpu: &Gpu, word_count: usize) -> Result<&DeviceMemory> {
        let reusable = self.0.take().filter(|memory| memory.word_count >= word_count);
        Ok(self.0.insert(reusable.map_or_else(|| gpu.allocate_memory(word_count), Ok)?))
    }

    /// Returns the current allocation, or the placeholder buffer if there is none.
    pub fn get_memory<'a>(&'a self, gpu: &'a Gpu) -> &'a DeviceMemory {
        self.0.as_ref().unwrap_or(&gpu.placeholder_buffer)
    }
}

/// A row-major f32 matrix of activations. Rows are padded to an even length; the padding is unspecified.
#[derive(Default)]
pub struct Buffer {
    storage: ScratchBuffer,
    pub(crate) row_count: usize,
    pub(crate) column_count: usize,
}

impl Buffer {
    /// The number of rows.
    pub fn row_count(&self) -> usize {
        self.row_count
    }

    pub(crate) fn row_stride(&self) -> usize {
        self.column_count.next_multiple_of(2)
    }

    /// If [`Buffer::set_shape`] has failed, any launch with the returned memory fails too. A failed upload of weights
    /// may not be reported on the thread that later uses them.
    pub(crate) fn get_memory<'a>(&'a self, gpu: &'a Gpu) -> &'a DeviceMemory {
        if self.storage.0.is_none() && self.row_count > 0 {
            return DeviceMemory::get_unallocated();
        }
        self.storage.get_memory(gpu)
    }

    pub(crate) fn as_view<'a>(&'a self, gpu: &'a Gpu) -> MatrixViewArgs<'a> {
        MatrixViewArgs {
            values: self.get_memory(gpu),
            offset: 0,
            row_stride: self.row_stride(),
            row_count: self.row_count,
            column_count: self.column_count,
        }
    }

    /// Sets the shape. If the buffer has to grow, its contents become unspecified.
    pub(crate) fn set_shape(&mut self, gpu: &Gpu, row_count: usize, column_count: usize) -> Result<()> {
        self.row_count = row_count;
        self.column_count = column_count;
        self.storage.reserve(gpu, row_count * self.row_stride())?;
        Ok(())
    }

    /// Replaces the contents with `values`, as rows of `column_count` elements.
    pub(crate) fn upload_rows(&mut self, gpu: &Gpu, values: &[f32], column_count: usize) -> Result<()> {
        self.set_shape(gpu, values.len() / column_count, column_count)?;
        if column_count == self.row_stride() {
            return gpu.driver().upload_words(cast_slice(values), self.get_memory(gpu), 0);
        }

        let padded = Vec::from_iter(values.chunks(column_count).flat_map(|row| row.iter().copied().chain([0.0])));
        gpu.driver().upload_words(cast_slice(&padded), self.get_memory(gpu), 0)
    }

    /// Appends `rows`, without their padding, to `output`.
    pub(crate) fn download_rows(&self, gpu: &Gpu, rows: Range<usize>, output: &mut Vec<f32>) -> Result<()> {
        assert!(rows.end <= self.row_count);
        if rows.is_empty() {
            return Ok(());
        }

        self.get_memory(gpu).check_allocated()?;
        let start = output.len();
        let row_stride = self.row_stride();
        output.resize(start + rows.len() * row_stride, 0.0);
        let destination = cast_slice_mut(&mut output[start..]);
        gpu.driver().download_words(self.get_memory(gpu), rows.start * row_stride, destination)?;

        if row_stride > self.column_count {
            let padded = output.split_off(start);
            output.extend(padded.chunks(row_stride).flat_map(|row| &row[..self.column_count]));
        }
        Ok(())
    }
}

/// Returns a view of `buffer`, or a placeholder view if it is `None`.
pub fn get_optional_view<'a>(gpu: &'a Gpu, buffer: Option<&'a Buffer>) -> MatrixViewArgs<'a> {
    buffer.map_or(MatrixViewArgs::placeholder(gpu), |buffer| buffer.as_view(gpu))
}

/// Returns the memory of `buffer`, or the placeholder buffer if it is `None`.
pub fn get_optional_memory<'a>(gpu: &'a Gpu, buffer: Option<&'a Buffer>) -> &'a DeviceMemory {
    buffer.map_or(&gpu.placeholder_buffer, |buffer| buffer.get_memory(gpu))
}

/// An index array on the device, with a host copy that lets an identical upload be skipped. The layers of an encoder
/// all use the same indices.
#[derive(Default)]
pub struct CachedIndexBuffer {
    storage: ScratchBuffer,
    host_copy: Vec<u32>,
}

impl CachedIndexBuffer {
    /// Returns the device memory that holds the most recently uploaded indices.
    pub fn get_memory<'a>(&'a self, gpu: &'a Gpu) -> &'a DeviceMemory {
        self.storage.get_memory(gpu)
    }

    /// Returns device memory that holds `indices`.
    pub fn upload_indices<'a>(&'a mut self, gpu: &'a Gpu, indices: &[u32]) -> Result<&'a DeviceMemory> {
        if self.host_copy != indices {
            // Invalidate first, since a failed upload may leave neither the old nor the new indices on the device.
            self.host_copy.clear();
            let memory = self.storage.reserve(gpu, indices.len().next_power_of_two())?;
            gpu.driver().upload_words(indices, memory, 0)?;
            indices.clone_into(&mut self.host_copy);
        }
        Ok(self.storage.get_memory(gpu))
    }
}
