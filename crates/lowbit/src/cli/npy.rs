//! Reads and writes float arrays in NumPy's `.npy` format.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Write};
use std::path::Path;

use lowbit_formats::InFile;
use npyz::{NpyFile, Order, WriterBuilder};

use crate::fanout::Vectors;
use crate::{Error, FileKind, OutputFile, Result};

/// The existing files that [`write_array`] may replace.
pub const FILE_KIND: FileKind =
    FileKind { description: "a NumPy array", matches_prefix: |prefix| prefix.starts_with(b"\x93NUMPY") };

pub fn is_npy(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy"))
}

/// Reads a float32 or float64 array of shape `[dimension]` or `[vector_count, dimension]`.
pub fn read_vectors(path: &Path) -> Result<Vectors> {
    let is_valid_shape = |shape: &[u64]| matches!(shape, [1..=u64::MAX] | [1..=u64::MAX, 1..=u64::MAX]);
    read_array(path, is_valid_shape, "[vector_count, dimension]")
}

/// Reads a float32 or float64 array of exactly `expected_shape`.
pub fn read_with_shape(path: &Path, expected_shape: &[usize]) -> Result<Vectors> {
    let is_valid_shape = |shape: &[u64]| shape.iter().map(|&size| size as usize).eq(expected_shape.iter().copied());
    read_array(path, is_valid_shape, &format!("{expected_shape:?}"))
}

/// `expected_shape` describes the shapes that `is_valid_shape` accepts, for the error message.
fn read_array(path: &Path, is_valid_shape: impl Fn(&[u64]) -> bool, expected_shape: &str) -> Result<Vectors> {
    let reader = BufReader::new(File::open(path).in_file(path)?);
    let file = NpyFile::new(reader).map_err(|error| wrap_error(path, "this is not a .npy file", error))?;
    let shape = file.shape().to_vec();
    let order = file.order();
    let dtype = file.dtype().descr();

    let byte_count = shape.iter().try_fold(size_of::<f64>() as u64, |byte_count, &size| byte_count.checked_mul(size));
    if !is_valid_shape(&shape) || byte_count.is_none() {
        return Err(Error::file(path, format!("its shape is {shape:?}; expected {expected_shape}")));
    }
    let values: io::Result<Vec<f32>> = match file.try_data::<f32>().map_err(NpyFile::data::<f64>) {
        Ok(values) => values.collect(),
        Err(Ok(values)) => values.map(|value| value.map(|value| value as f32)).collect(),
        Err(Err(_)) => return Err(Error::file(path, format!("its dtype is {dtype}; expected float32 or float64"))),
    };
    let mut values = values.map_err(|error| wrap_error(path, "the file is truncated", error))?;

    if order == Order::Fortran {
        values = (0..values.len()).map(|index| values[to_fortran_offset(index, &shape)]).collect();
    }
    Vectors::new(values, shape[shape.len() - 1] as usize).in_file(path)
}

/// Converts the row-major offset of an element of an array of `shape` to its column-major offset.
fn to_fortran_offset(row_major_offset: usize, shape: &[u64]) -> usize {
    let mut remainder = row_major_offset;
    let mut offset = 0;
    for size in shape.iter().rev().map(|&size| size as usize) {
        offset = offset * size + remainder % size;
        remainder /= size;
    }
    offset
}

/// Writes a float32 array to `output`.
pub fn write_array(output: &OutputFile, shape: &[usize], values: &[f32]) -> Result<()> {
    let shape = Vec::from_iter(shape.iter().map(|&size| size as u64));
    output.write(|file| {
        let mut writer = BufWriter::new(file);
        let mut array = npyz::WriteOptions::new().default_dtype().shape(&shape).writer(&mut writer).begin_nd()?;
        array.extend(values.iter().copied())?;
        array.finish()?;
        writer.flush()
    })
}

fn wrap_error(path: &Path, context: &str, source: io::Error) -> Error {
    Error::File { path: path.into(), message: format!("{context}: {source}"), source: Some(source.into()) }
}
