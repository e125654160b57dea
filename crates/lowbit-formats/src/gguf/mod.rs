//! The GGUF container: a model's metadata and the locations of its tensors.
//!
//! Parsing a header does not depend on the tensor types. [`Checkpoint`](crate::Checkpoint) interprets those.

mod codebook_types;
mod file_name;
mod header;
mod layout;
mod reader;
pub(crate) mod tensor_types;
mod writer;

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::WithContext;
use crate::files::{PLACEHOLDER_PREFIX_BYTES, reject_placeholder};
use crate::{Error, InFile, Result};
pub use file_name::GgufFileName;
use header::Header;
pub use header::TensorEntry;
pub use writer::{OutputTensor, is_writable, write_file};

/// The parsed header of a GGUF file, or the combined headers of a split model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gguf {
    /// The path of the first file.
    pub path: PathBuf,
    /// The paths of all files, in order.
    pub files: Vec<PathBuf>,
    /// The first file's metadata. JSON cannot represent every GGUF value, so a non-finite float becomes the string
    /// `NaN`, `inf` or `-inf`, and a string that is not UTF-8 becomes an array of bytes.
    pub metadata: Map<String, Value>,
    /// The tensors of all files, in header order.
    pub tensors: Vec<TensorEntry>,
}

impl Gguf {
    /// Reads the header of `path`. If the file is any part of a split model, reads the headers of all parts.
    pub fn open(path: &Path) -> Result<Self> {
        let files = file_name::list_part_paths(path);
        if path.exists()
            && let Some(part_index) = files.iter().position(|part_path| !part_path.exists())
        {
            let message = format!("part {} of {} is missing", part_index + 1, files.len());
            return Err(Error::file(&files[part_index], message));
        }
        Self::from_parts(files.clone(), |part_index| Self::open_file(&files[part_index]))
    }

    /// Combines the headers of `files`, which are all parts of one model. `read_part` parses the part with an index.
    pub fn from_parts(files: Vec<PathBuf>, read_part: impl Fn(usize) -> Result<Self>) -> Result<Self> {
        let open_part = |part_index: usize| {
            let part = read_part(part_index)?;
            part.check_split_metadata(part_index, files.len())?;
            Ok::<_, Error>(part)
        };

        let mut gguf = open_part(0)?;
        for file_index in 1..files.len() {
            let tensors = open_part(file_index)?.tensors;
            gguf.tensors.extend(tensors.into_iter().map(|tensor| TensorEntry { file_index, ..tensor }));
        }
        gguf.files = files;
        gguf.check_tensor_count()?;
        gguf.reject_duplicate_tensors()?;
        Ok(gguf)
    }

    /// Parses the header of one file of `file_bytes` bytes, ignoring any other parts. `path` is not opened.
    pub fn read(path: &Path, mut source: impl Read, file_bytes: u64) -> Result<Self> {
        let mut prefix = Vec::new();
        source.by_ref().take(file_bytes.min(PLACEHOLDER_PREFIX_BYTES)).read_to_end(&mut prefix).in_file(path)?;
        reject_placeholder(path, &prefix)?;

        let Header { metadata, tensors } = header::parse_header(prefix.chain(source), file_bytes).in_file(path)?;
        let gguf = Self { path: path.into(), files: vec![path.into()], metadata, tensors };
        gguf.reject_duplicate_tensors()?;
        Ok(gguf)
    }

    /// Deserializes the metadata value `key`, or returns `None` if it is absent. A type mismatch is an error.
    pub fn get<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        self.metadata.get(key).map(T::deserialize).transpose().with_context(&self.path, key)
    }

    /// Like [`Self::get`], but returns an error if `key` is absent.
    pub fn require<'a, T: Deserialize<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.make_error(format!("{key} is missing")))
    }

    /// Creates an error that names the first file.
    pub fn make_error(&self, message: impl Display) -> Error {
        Error::file(&self.path, message)
    }

    fn open_file(path: &Path) -> Result<Self> {
        let file = File::open(path).in_file(path)?;
        Self::read(path, &file, file.metadata().in_file(path)?.len())
    }

    /// Checks that the `split.*` keys agree with the `part_index` and `part_count` from the file's name.
    fn check_split_metadata(&self, part_index: usize, part_count: usize) -> Result<()> {
        // A merged file keeps these keys, with a count of 0.
        let declared_count = self.get::<u32>("split.count")?.unwrap_or(0).max(1);
        let declared_number = u64::from(self.get::<u32>("split.no")?.unwrap_or(0)) + 1;
        let part_number = part_index as u64 + 1;
        if declared_number == part_number && declared_count as usize == part_count {
            return Ok(());
        }
        Err(self.make_error(format!(
            "split.no and split.count specify part {declared_number} of {declared_count}, but the file name specifies \
             part {part_number} of {part_count}; the expected name format is NAME-00001-of-00002.gguf"
        )))
    }

    fn check_tensor_count(&self) -> Result<()> {
        let actual_count = self.tensors.len();
        match self.get::<usize>("split.tensors.count")? {
            Some(declared_count) if self.files.len() > 1 && declared_count != actual_count => Err(self
                .make_error(format!("split.tensors.count is {declared_count}, but the parts contain {actual_count}"))),
            _ => Ok(()),
        }
    }

    fn reject_duplicate_tensors(&self) -> Result<()> {
        let mut names = HashSet::new();
        match self.tensors.iter().find(|tensor| !names.insert(&tensor.name)) {
            Some(tensor) => {
                Err(Error::file(&self.files[tensor.file_index], format!("tensor {} appears twice", tensor.name)))
            }
            None => Ok(()),
        }
    }
}
