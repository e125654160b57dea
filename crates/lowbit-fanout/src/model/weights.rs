//! Reads and writes B1FO files. `docs/fanout.md` specifies the layout.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use bytemuck::{cast_slice, cast_slice_mut};
use lowbit_formats::files::{check_length, format_truncation_message, has_magic};
use lowbit_formats::{Error, InFile, Result};
use lowbit_storage::FileKind;

use super::shape::{BITS_PER_WORD, Shape, TensorSpec};

const MAGIC: [u8; 4] = *b"B1FO";
const VERSION: u32 = 1;
/// The magic number, the version and six dimensions.
const HEADER_WORD_COUNT: usize = 8;
const HEADER_BYTES: u64 = (HEADER_WORD_COUNT * size_of::<u32>()) as u64;
const NOISE_PROJECTION_TENSOR: &str = "input_projection.weight";

/// Returns whether `path` is a B1FO file, possibly a truncated one.
pub fn is_model_file(path: impl AsRef<Path>) -> bool {
    has_magic(path.as_ref(), &MAGIC)
}

/// The contents of a B1FO file. All float values are finite.
pub struct Weights {
    shape: Shape,
    /// The stored words of each tensor, by name.
    tensors: HashMap<String, Vec<u32>>,
}

impl Weights {
    /// B1FO files of the known version.
    pub const FILE_KIND: FileKind = FileKind {
        description: "a B1FO model",
        matches_prefix: |prefix| prefix.starts_with([MAGIC, VERSION.to_le_bytes()].as_flattened()),
    };

    /// Calls `read_words` for each of the [tensors](Shape::list_tensors), in file order. Errors name `source_path`.
    pub(super) fn new(
        shape: Shape,
        source_path: &Path,
        mut read_words: impl FnMut(&TensorSpec) -> Result<Vec<u32>>,
    ) -> Result<Self> {
        shape.validate().in_file(source_path)?;
        let mut tensors = HashMap::new();
        for spec in shape.list_tensors() {
            let words = read_words(&spec)?;
            assert_eq!(words.len(), spec.word_count());
            if !spec.is_binary && !cast_slice::<_, f32>(&words).iter().all(|value| value.is_finite()) {
                return Err(Error::file(source_path, format!("{} has a value that is NaN or infinite", spec.name)));
            }
            tensors.insert(spec.name, words);
        }
        Ok(Self { shape, tensors })
    }

    /// Builds the weights from the float values of each of the [tensors](Shape::list_tensors). A binary weight is +1 if
    /// its value is non-negative.
    pub fn from_floats<'a>(shape: Shape, get_values: impl Fn(&TensorSpec) -> &'a [f32]) -> Result<Self> {
        Self::new(shape, "the model".as_ref(), |spec| Ok(encode_tensor(spec, get_values(spec))))
    }

    /// Reads a B1FO file. Its size is checked against the header before any tensor is allocated.
    pub fn read(path: &Path) -> Result<Self> {
        let mut reader = BufReader::new(File::open(path).in_file(path)?);
        let file_bytes = reader.get_ref().metadata().in_file(path)?.len();
        if file_bytes < HEADER_BYTES {
            return Err(Error::file(path, format_truncation_message(file_bytes, HEADER_BYTES)));
        }

        let mut header = [0u32; HEADER_WORD_COUNT];
        reader.read_exact(cast_slice_mut(&mut header)).in_file(path)?;
        let [magic, version, dimensions @ ..] = header;
        if magic.to_le_bytes() != MAGIC {
            return Err(Error::file(path, "this is not a B1FO file"));
        }
        if version != VERSION {
            return Err(Error::file(
                path,
                format!("B1FO version {version} is unknown; lowbit reads version {VERSION}"),
            ));
        }

        let [hidden_size, embedding_size, layer_count, head_count, intermediate_size, direction_count] =
            dimensions.map(|word| word as usize);
        let shape = Shape { hidden_size, embedding_size, layer_count, head_count, intermediate_size, direction_count };
        shape.validate().in_file(path)?;
        check_length(path, file_bytes, shape.file_bytes().into())?;

        Self::new(shape, path, |spec| {
            let mut words = vec![0u32; spec.word_count()];
            reader.read_exact(cast_slice_mut(&mut words)).in_file(path)?;
            Ok(words)
        })
    }

    /// Serializes the weights as a B1FO file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let Shape { hidden_size, embedding_size, layer_count, head_count, intermediate_size, direction_count } =
            self.shape;
        let dimensions = [hidden_size, embedding_size, layer_count, head_count, intermediate_size, direction_count];
        let mut words = vec![u32::from_le_bytes(MAGIC), VERSION];
        words.extend(dimensions.map(|size| size as u32));
        for spec in self.shape.list_tensors() {
            words.extend(self.get_words(&spec.name));
        }
        cast_slice(&words).into()
    }

    /// The dimensions of the model.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// Whether the model predicts an offset from a centered query, which only its settings describe.
    ///
    /// The published layout has no field for this, so the weights themselves are the marker: lowbit's trainer leaves the
    /// noise projection at exactly zero, whereas a denoiser must read its noisy input.
    pub(super) fn requires_settings(&self) -> bool {
        self.get_floats(NOISE_PROJECTION_TENSOR).iter().all(|&weight| weight == 0.0)
    }

    pub(super) fn get_words(&self, name: &str) -> &[u32] {
        &self.tensors[name]
    }

    pub(super) fn get_floats(&self, name: &str) -> &[f32] {
        cast_slice(self.get_words(name))
    }
}

impl Shape {
    /// The size of a B1FO file with these dimensions, in bytes.
    pub fn file_bytes(&self) -> u64 {
        let word_count = self.list_tensors().iter().map(|spec| spec.word_count() as u64).sum::<u64>();
        HEADER_BYTES + word_count * size_of::<u32>() as u64
    }
}

/// Converts float `values` to stored words: sign bits (least significant first) for a binary tensor, and otherwise the
/// `f32` bit patterns.
pub fn encode_tensor(spec: &TensorSpec, values: &[f32]) -> Vec<u32> {
    let pack_signs = |values: &[f32]| values.iter().rfold(0, |word, &value| word << 1 | u32::from(value >= 0.0));
    if spec.is_binary { values.chunks(BITS_PER_WORD).map(pack_signs).collect() } else { cast_slice(values).into() }
}
