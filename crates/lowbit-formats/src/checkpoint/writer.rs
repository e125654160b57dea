//! Writes a safetensors file in chunks of rows, so that memory use is independent of the model size.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use positioned_io::WriteAt;
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::dialect::{Nvfp4Scheme, WEIGHT, WEIGHT_PACKED, get_block_scale_dtype, get_block_scale_suffix};
use super::safetensors_file::LENGTH_PREFIX_BYTES;
use crate::{Format, InFile, MatrixInfo, Result, WeightSource};

/// The JSON header is padded with spaces to a multiple of this size, so that the data is aligned.
const HEADER_ALIGNMENT: usize = 8;

/// A matrix or vector to write to a checkpoint.
#[derive(Clone, Debug)]
pub struct CheckpointEntry {
    /// The module name of a matrix, such as `lm_head`, or the full tensor name if `shape` is set.
    pub name: String,
    /// The format and the matrix shape. A vector has one row.
    pub info: MatrixInfo,
    /// If set, the entry is stored as a single float tensor with this shape.
    pub shape: Option<Vec<usize>>,
}

/// The header fields of one tensor.
struct TensorSpec {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
}

/// The tensors that store one entry.
struct EntryTensors {
    codes: TensorSpec,
    block_scales: Option<TensorSpec>,
    tensor_scale: Option<TensorSpec>,
    input_scale: Option<TensorSpec>,
}

impl EntryTensors {
    fn new(entry: &CheckpointEntry, scheme: Nvfp4Scheme) -> Self {
        let info = entry.info;
        let nvfp4_names = scheme.get_tensor_names();
        let describe_tensor = |suffix: &str, dtype: Dtype, shape: &[usize]| match &entry.shape {
            Some(shape) => TensorSpec { name: entry.name.clone(), dtype, shape: shape.clone() },
            None => TensorSpec { name: format!("{}.{suffix}", entry.name), dtype, shape: shape.into() },
        };
        let describe_rows = |suffix: &str, dtype: Dtype, row_bytes: usize| {
            describe_tensor(suffix, dtype, &[info.row_count, row_bytes * 8 / dtype.bitsize()])
        };
        let describe_codes = |suffix: &str, dtype: Dtype| describe_rows(suffix, dtype, info.row_code_bytes());
        let describe_scalar = |suffix: &str| describe_tensor(suffix, Dtype::F32, nvfp4_names.scalar_shape);

        let codes = match info.format {
            Format::F32 => describe_codes(WEIGHT, Dtype::F32),
            Format::F16 => describe_codes(WEIGHT, Dtype::F16),
            Format::Bf16 => describe_codes(WEIGHT, Dtype::BF16),
            Format::Int8 => describe_codes(WEIGHT, Dtype::I8),
            Format::Nvfp4 => describe_codes(nvfp4_names.codes, Dtype::U8),
            Format::Nf3 | Format::BlockQuant(_) => describe_codes(WEIGHT_PACKED, Dtype::U8),
        };
        let block_scales = (!info.format.is_float()).then(|| {
            describe_rows(
                &get_block_scale_suffix(info.format),
                get_block_scale_dtype(info.format),
                info.row_scale_bytes(),
            )
        });
        let is_nvfp4 = info.format == Format::Nvfp4;
        Self {
            codes,
            block_scales,
            tensor_scale: is_nvfp4.then(|| describe_scalar(nvfp4_names.tensor_scale)),
            input_scale: (is_nvfp4 && scheme.has_input_scales).then(|| describe_scalar(nvfp4_names.input_scale)),
        }
    }

    fn into_specs(self) -> impl Iterator<Item = TensorSpec> {
        [Some(self.codes), self.block_scales, self.tensor_scale, self.input_scale].into_iter().flatten()
    }
}

/// A safetensors file whose header has been written, and whose entries can be written in any order.
pub struct CheckpointWriter {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_offset: usize,
    scheme: Nvfp4Scheme,
}

impl CheckpointWriter {
    /// Creates or opens `path` and writes the header for `entries`.
    ///
    /// An existing file is not truncated, so an interrupted write of the same `entries` can be resumed.
    pub fn open(path: &Path, entries: &[CheckpointEntry]) -> Result<Self> {
        Self::open_with_scheme(path, entries, Nvfp4Scheme::default())
    }

    /// Like [`Self::open`], but stores NVFP4 matrices according to `scheme`.
    pub fn open_with_scheme(path: &Path, entries: &[CheckpointEntry], scheme: Nvfp4Scheme) -> Result<Self> {
        let mut specs: Vec<_> =
            entries.iter().flat_map(|entry| EntryTensors::new(entry, scheme).into_specs()).collect();
        // Sorting by decreasing element size keeps every tensor aligned without padding.
        specs.sort_by_key(|spec| Reverse(spec.dtype.bitsize()));

        let mut end = 0;
        let tensors = specs.into_iter().map(|TensorSpec { name, dtype, shape }| {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
        });
        let metadata = HashMap::from([("format".into(), "pt".into())]);
        let header = Metadata::new(Some(metadata), tensors.collect()).in_file(path)?;

        let mut json = serde_json::to_vec(&header).in_file(path)?;
        json.resize(json.len().next_multiple_of(HEADER_ALIGNMENT), b' ');
        let mut file = File::options().write(true).create(true).truncate(false).open(path).in_file(path)?;
        file.write_all_at(0, &[&(json.len() as u64).to_le_bytes(), &json[..]].concat()).in_file(path)?;
        Ok(Self { path: path.to_owned(), file, header, data_offset: LENGTH_PREFIX_BYTES as usize + json.len(), scheme })
    }

    /// Writes the data of `entry`, which was passed to [`Self::open`]. `matrix` must have the same format and shape.
    pub fn write_matrix(&self, entry: &CheckpointEntry, matrix: &dyn WeightSource) -> Result<()> {
        let info = matrix.info();
        assert_eq!(MatrixInfo { tensor_scale: info.tensor_scale, ..entry.info }, info);
        let tensors = EntryTensors::new(entry, self.scheme);

        self.write_bytes(tensors.tensor_scale.as_ref(), 0, &self.scheme.encode_scale(info.tensor_scale))?;
        info.split_rows().into_par_iter().try_for_each(|range| {
            let rows = matrix.read_rows(range.clone())?;
            self.write_bytes(Some(&tensors.codes), range.start * info.row_code_bytes(), &rows.codes)?;
            self.write_bytes(tensors.block_scales.as_ref(), range.start * info.row_scale_bytes(), &rows.scales)
        })
    }

    /// Writes the multiplier `scale` as the input scale of `entry`. Does nothing if the entry has no input scale.
    pub fn write_input_scale(&self, entry: &CheckpointEntry, scale: f32) -> Result<()> {
        let tensors = EntryTensors::new(entry, self.scheme);
        self.write_bytes(tensors.input_scale.as_ref(), 0, &self.scheme.encode_scale(scale))
    }

    /// Syncs the file to disk. Some file systems report a full disk only at this point.
    pub fn sync(&self) -> Result<()> {
        self.file.sync_all().in_file(&self.path)
    }

    /// Writes `bytes` at `offset` within `tensor`. Does nothing if `tensor` is absent.
    fn write_bytes(&self, tensor: Option<&TensorSpec>, offset: usize, bytes: &[u8]) -> Result<()> {
        let Some(info) = tensor.and_then(|tensor| self.header.info(&tensor.name)) else { return Ok(()) };
        let file_offset = self.data_offset + info.data_offsets.0 + offset;
        self.file.try_clone().and_then(|mut file| file.write_all_at(file_offset as u64, bytes)).in_file(&self.path)
    }
}
