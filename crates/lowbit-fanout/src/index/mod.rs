//! A vector index in one safetensors file. Only the sign bits are kept in memory; vectors and texts are read on demand.

mod file;
mod ranking;
mod rescore_depth;
mod scan;

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytemuck::cast_slice;
use lowbit_compute::CpuOptions;
use lowbit_compute::binary::WORD_BITS;
use lowbit_formats::checkpoint::SafetensorsFile;
use lowbit_formats::{Error, InFile, Result};
use lowbit_storage::{FileKind, OutputPolicy};
use rayon::prelude::*;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::{Deserialize, Serialize};

use crate::corpus::Corpus;
use crate::vectors::{Vectors, is_zero};
use file::write_index_file;
pub use ranking::{Candidates, Hit, MMR_POOL_SIZE};
use rescore_depth::{MIN_RESCORE_DEPTH, calibrate_rescore_depth};
use scan::{BinaryIndex, pack_centered_bits};

/// The metadata key of the [`IndexOrigin`]. It includes the version of the file layout.
const ORIGIN_KEY: &str = "lowbit-index-1";
/// The metadata key of the rescore depth. It is stored only if it exceeds [`MIN_RESCORE_DEPTH`].
const RESCORE_DEPTH_KEY: &str = "depth";
const VECTORS_TENSOR: &str = "vectors";
const SIGNS_TENSOR: &str = "signs";
const MEAN_TENSOR: &str = "mean";
/// The indices of the documents whose vector is not zero. It is stored only if some document is empty.
const NON_EMPTY_TENSOR: &str = "non_empty";
const TEXTS_TENSOR: &str = "texts";
const FILE_NAMES_TENSOR: &str = "names";
/// The limit on the document count and on the dimension. Document indices are `u32`.
const MAX_AXIS_LENGTH: usize = u32::MAX as usize;
/// Each requested result adds this many candidates per direction to the rescore depth.
const CANDIDATES_PER_RESULT: usize = 10;
/// The minimum number of candidate vectors that one parallel task reads.
const MIN_READS_PER_TASK: usize = 256;

const FILE_KIND: FileKind = FileKind {
    description: "a search index",
    matches_prefix: |prefix| String::from_utf8_lossy(prefix).contains(&format!("\"{ORIGIN_KEY}\":")),
};

/// Identifies the corpus and the encoder that an index was built from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IndexOrigin {
    /// The CRC-32 of the corpus.
    #[serde(rename = "corpus")]
    pub corpus_checksum: u32,
    /// The encoder's name, or `None` if the vectors were precomputed.
    #[serde(rename = "encoder")]
    pub encoder_name: Option<String>,
    /// The encoder's directory at the time of indexing.
    #[serde(rename = "encoder_folder")]
    pub encoder_directory: Option<PathBuf>,
}

/// A list of strings as two tensors: their concatenated bytes, and `count + 1` offsets into those.
struct StringTable {
    name: &'static str,
    contents: String,
    offsets: Vec<u64>,
}

impl StringTable {
    fn new(name: &'static str, strings: &[String]) -> Self {
        let mut offsets = vec![0];
        for string in strings {
            offsets.push(offsets[offsets.len() - 1] + string.len() as u64);
        }
        Self { name, contents: strings.concat(), offsets }
    }

    fn format_offsets_name(table_name: &str) -> String {
        format!("{table_name}.starts")
    }
}

/// Documents and their unit vectors, searchable by cosine similarity.
///
/// A document with a zero vector is empty: it keeps its index, and is never a result.
pub struct Index {
    file: SafetensorsFile,
    origin: IndexOrigin,
    document_count: usize,
    binary_index: BinaryIndex,
    rescore_depth: usize,
    thread_pool: rayon::ThreadPool,
}

impl Index {
    /// Writes an index to `path`. `vectors` must be normalized. `corpus` has one document per vector, or is empty.
    pub fn write(
        path: &Path,
        corpus: &Corpus,
        vectors: &Vectors,
        origin: &IndexOrigin,
        options: &CpuOptions,
    ) -> Result<()> {
        let output = OutputPolicy::default().plan_side_file(path, FILE_KIND)?;
        let document_count = vectors.count();
        let dimension = vectors.dimension();
        let documents = Vec::from_iter(vectors.list_nonzero_rows().into_iter().map(|index| index as u32));
        if documents.is_empty() {
            return Err(Error::Input("an index needs at least one nonzero vector".into()));
        }
        let mean = vectors.compute_mean();
        let mut sign_words = Vec::new();
        for vector in vectors.rows() {
            pack_centered_bits(vector, &mean, |value| value >= 0.0, &mut sign_words);
        }

        let mut metadata = HashMap::from([(ORIGIN_KEY.into(), serde_json::to_string(origin).in_file(path)?)]);
        let binary_index = BinaryIndex::new(&sign_words, documents, mean.clone(), options)?;
        let rescore_depth = options.build_rayon_pool()?.install(|| calibrate_rescore_depth(&binary_index, vectors));
        if rescore_depth > MIN_RESCORE_DEPTH {
            metadata.insert(RESCORE_DEPTH_KEY.into(), rescore_depth.to_string());
        }

        let string_tables =
            [StringTable::new(TEXTS_TENSOR, &corpus.texts), StringTable::new(FILE_NAMES_TENSOR, &corpus.file_names)];
        let mut tensors = Vec::new();
        let mut add_tensor = |name: &str, dtype: Dtype, shape: &[usize], bytes| {
            TensorView::new(dtype, shape.to_vec(), bytes)
                .map(|view| tensors.push((name.to_owned(), view)))
                .in_file(path)
        };
        add_tensor(VECTORS_TENSOR, Dtype::F32, &[document_count, dimension], cast_slice(vectors.values()))?;
        add_tensor(
            SIGNS_TENSOR,
            Dtype::U64,
            &[document_count, dimension.div_ceil(WORD_BITS)],
            cast_slice(&sign_words),
        )?;
        add_tensor(MEAN_TENSOR, Dtype::F32, &[dimension], cast_slice(&mean))?;
        let documents = binary_index.documents();
        if documents.len() < document_count {
            add_tensor(NON_EMPTY_TENSOR, Dtype::U32, &[documents.len()], cast_slice(documents))?;
        }
        for table in string_tables.iter().filter(|table| table.offsets.len() > 1) {
            let offsets_name = StringTable::format_offsets_name(table.name);
            add_tensor(table.name, Dtype::U8, &[table.contents.len()], table.contents.as_bytes())?;
            add_tensor(&offsets_name, Dtype::U64, &[document_count + 1], cast_slice(&table.offsets))?;
        }

        output.write(|file| write_index_file(file, tensors, metadata))
    }

    /// Opens the index at `path`, and loads its sign bits into memory.
    pub fn open(path: &Path, options: &CpuOptions) -> Result<Self> {
        let file = SafetensorsFile::open(path)?;
        let Some(origin_json) = file.get_metadata(ORIGIN_KEY) else {
            let message = format!("metadata key {ORIGIN_KEY} is missing, so this is not an index that lowbit can read");
            return Err(file.make_error(message));
        };
        let origin = serde_json::from_str(origin_json).in_file(path)?;
        let rescore_depth =
            file.get_metadata(RESCORE_DEPTH_KEY).map_or(Ok(MIN_RESCORE_DEPTH), str::parse).in_file(path)?;

        let vectors = file.get_tensor(VECTORS_TENSOR)?;
        let &[document_count @ 1..=MAX_AXIS_LENGTH, dimension @ 1..=MAX_AXIS_LENGTH] = vectors.shape() else {
            return Err(vectors.make_error("must have the shape [document_count, dimension]"));
        };
        let signs_shape = [document_count, dimension.div_ceil(WORD_BITS)];
        let sign_words = file.get_tensor(SIGNS_TENSOR)?.require_shape(&signs_shape)?.read_values(&[Dtype::U64])?;
        let mean = file.get_tensor(MEAN_TENSOR)?.require_shape(&[dimension])?.read_floats()?;
        let documents = read_non_empty_documents(&file, document_count as u32)?;
        let binary_index = BinaryIndex::new(&sign_words, documents, mean, options)?;
        Ok(Self { file, origin, document_count, binary_index, rescore_depth, thread_pool: options.build_rayon_pool()? })
    }

    /// The corpus and the encoder that the index was built from.
    pub fn origin(&self) -> &IndexOrigin {
        &self.origin
    }

    /// The number of documents, including empty ones.
    pub fn document_count(&self) -> usize {
        self.document_count
    }

    /// The index of the first document that is not empty.
    pub(crate) fn first_document(&self) -> usize {
        self.binary_index.documents()[0] as usize
    }

    /// The mean of the nonzero document vectors.
    pub fn mean(&self) -> &[f32] {
        self.binary_index.mean()
    }

    /// The dimension of the document vectors.
    pub fn dimension(&self) -> usize {
        self.mean().len()
    }

    /// Reads the vectors of a range of documents.
    pub fn read_vectors(&self, documents: Range<usize>) -> Result<Vectors> {
        self.validate_vectors(self.read_vector_values(documents)?)
    }

    fn read_vector_values(&self, documents: Range<usize>) -> Result<Vec<f32>> {
        let elements = documents.start * self.dimension()..documents.end * self.dimension();
        self.file.get_tensor(VECTORS_TENSOR)?.read_range(&[Dtype::F32], elements)
    }

    fn validate_vectors(&self, values: Vec<f32>) -> Result<Vectors> {
        Vectors::new(values, self.dimension())
            .map_err(|error| self.file.make_error(format!("its vectors are corrupt: {error}")))
    }

    /// The text of `document`, or `None` if the corpus has only vectors.
    pub fn text(&self, document: usize) -> Result<Option<String>> {
        self.read_string(TEXTS_TENSOR, document)
    }

    /// The relative path of `document`, or `None` if the corpus is not a directory.
    pub fn file_name(&self, document: usize) -> Result<Option<String>> {
        self.read_string(FILE_NAMES_TENSOR, document)
    }

    /// Reads one entry of a [`StringTable`]. Returns `None` if the file has no such table.
    fn read_string(&self, table_name: &str, document: usize) -> Result<Option<String>> {
        let Some(contents) = self.file.find_tensor(table_name) else { return Ok(None) };
        let offsets = self.file.get_tensor(&StringTable::format_offsets_name(table_name))?;
        let bounds: Vec<u64> = offsets.read_range(&[Dtype::U64], document..document + 2)?;
        let bytes = contents.read_range(&[Dtype::U8], bounds[0] as usize..bounds[1] as usize)?;
        String::from_utf8(bytes).map(Some).map_err(|error| contents.make_error(format!("is corrupt: {error}")))
    }

    /// Returns the union of the `depth` nearest documents of each of `directions` by the binary scan, in ascending order
    /// of index. `directions` is `[direction_count, dimension]`.
    pub fn find_candidates(&self, directions: &[f32], depth: usize) -> Vec<u32> {
        self.binary_index.find_candidates(directions, depth.clamp(1, self.document_count()))
    }

    /// Runs one search per query and returns the output of `rank_candidates` for each.
    ///
    /// Each `directions_per_query` consecutive `directions` belong to one query. The number of candidates is sufficient
    /// for `result_count` results. A query whose directions are zero has no candidates.
    pub fn search<T: Send>(
        &self,
        directions: &Vectors,
        directions_per_query: usize,
        result_count: usize,
        rank_candidates: impl Fn(&Candidates) -> T + Sync,
    ) -> Result<Vec<T>> {
        directions.check_dimension(self.dimension(), "the index")?;
        let depth = result_count.saturating_mul(CANDIDATES_PER_RESULT).saturating_add(self.rescore_depth);
        self.thread_pool.install(|| {
            let queries = directions.values().par_chunks(directions_per_query * self.dimension());
            queries.map(|directions| Ok(rank_candidates(&self.load_candidates(directions, depth)?))).collect()
        })
    }

    fn load_candidates(&self, directions: &[f32], depth: usize) -> Result<Candidates> {
        let documents = if is_zero(directions) { Vec::new() } else { self.find_candidates(directions, depth) };
        let mut values = vec![0.0; documents.len() * self.dimension()];
        let rows = values.par_chunks_mut(self.dimension()).zip(&documents).with_min_len(MIN_READS_PER_TASK);
        rows.try_for_each(|(row, &document)| {
            let document = document as usize;
            self.read_vector_values(document..document + 1).map(|vector| row.copy_from_slice(&vector))
        })?;

        let vectors = self.validate_vectors(values)?;
        Ok(Candidates { directions: Vectors::new(directions.into(), self.dimension())?, documents, vectors })
    }
}

/// Reads [`NON_EMPTY_TENSOR`], or lists every document if the file has no such tensor.
fn read_non_empty_documents(file: &SafetensorsFile, document_count: u32) -> Result<Vec<u32>> {
    let Some(tensor) = file.find_tensor(NON_EMPTY_TENSOR) else { return Ok((0..document_count).collect()) };
    let documents: Vec<u32> = tensor.read_values(&[Dtype::U32])?;
    let is_ascending = documents.is_sorted_by(|left, right| left < right);
    if !is_ascending || documents.last().is_none_or(|&last| last >= document_count) {
        return Err(tensor.make_error(format!("must have ascending document indices below {document_count}")));
    }
    Ok(documents)
}
