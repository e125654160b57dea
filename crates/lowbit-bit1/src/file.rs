//! Reads a BIT1 file. `docs/bit1.md` specifies the layout.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;

use bytemuck::{Pod, cast_slice_mut};
use lowbit_compute::binary::WORD_BITS;
use lowbit_formats::files::{check_length, format_truncation_message, has_magic};
use lowbit_formats::{Error, InFile, Result};

use crate::linear::Linear;
use crate::shape::{MatrixShape, Shape};
use crate::weights::{LayerWeights, MAGIC, VERSION};

const HEADER_BYTES: u64 = 40;

/// Returns whether `path` is a BIT1 file, even a truncated one.
pub fn is_model_file(path: impl AsRef<Path>) -> bool {
    has_magic(path.as_ref(), &MAGIC)
}

/// A sequential reader of a file whose size has been checked against its header.
pub struct Reader<'a> {
    path: &'a Path,
    source: Box<dyn Read + 'a>,
    pub shape: Shape,
    /// The multiplier of the LM head's dot product.
    pub logit_scale: i64,
    pub file_bytes: u64,
}

impl<'a> Reader<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        let file = File::open(path).in_file(path)?;
        Self::new(path, file.metadata().in_file(path)?.len(), Box::new(BufReader::new(file)))
    }

    /// Reads and validates the header of `source`. `path` is used only in error messages.
    pub fn new(path: &'a Path, file_bytes: u64, mut source: Box<dyn Read + 'a>) -> Result<Self> {
        if file_bytes < HEADER_BYTES {
            return Err(Error::file(path, format_truncation_message(file_bytes, HEADER_BYTES)));
        }

        let mut read_u32 = || read_value::<u32>(&mut source).in_file(path);
        if read_u32()?.to_le_bytes() != MAGIC {
            return Err(Error::file(path, "this is not a BIT1 file"));
        }
        let version = read_u32()?;
        if version != VERSION {
            let message = format!("BIT1 version {version} is unsupported; expected version {VERSION}");
            return Err(Error::file(path, message));
        }

        let shape = Shape {
            vocab_size: read_u32()? as usize,
            hidden_size: read_u32()? as usize,
            layer_count: read_u32()? as usize,
            head_count: read_u32()? as usize,
            intermediate_size: read_u32()? as usize,
            max_sequence_length: read_u32()? as usize,
        };
        let logit_scale = read_value(&mut source).in_file(path)?;

        shape.validate().map_err(|message| Error::file(path, message))?;
        check_length(path, file_bytes, compute_file_bytes(&shape))?;
        Ok(Self { path, source, shape, logit_scale, file_bytes })
    }

    /// Reads the embeddings or the LM head: `[vocab_size, hidden words]`.
    pub fn read_token_table(&mut self) -> Result<Vec<u64>> {
        self.read_values(self.shape.vocab_size * self.shape.hidden_word_count())
    }

    /// Reads one layer. The thresholds of `down` are returned as stored, for the padded input.
    pub fn read_layer(&mut self) -> Result<LayerWeights> {
        let [query, key, value, output, gate, up, down] = self.shape.matrix_shapes();
        Ok(LayerWeights {
            slopes: self.read_values(self.shape.head_count)?,
            query: self.read_matrix(query)?,
            key: self.read_matrix(key)?,
            value: self.read_matrix(value)?,
            output: self.read_matrix(output)?,
            gate: self.read_matrix(gate)?,
            up: self.read_matrix(up)?,
            down: self.read_matrix(down)?,
        })
    }

    /// Reads the logit bias of each token, and rejects a bias with which a logit could overflow `i64`.
    pub fn read_biases(&mut self) -> Result<Vec<i64>> {
        let biases: Vec<i64> = self.read_values(self.shape.vocab_size)?;
        let max_dot_product = 2 * self.shape.hidden_word_count() * WORD_BITS - self.shape.hidden_size;
        let max_bias = i128::from(i64::MAX) - i128::from(self.logit_scale).abs() * max_dot_product as i128;

        if let Some(bias) = biases.iter().find(|&&bias| i128::from(bias).abs() > max_bias) {
            let message = format!("a logit scale of {} and a bias of {bias} overflow 64 bits", self.logit_scale);
            return Err(Error::file(self.path, message));
        }
        Ok(biases)
    }

    fn read_matrix(&mut self, shape: MatrixShape) -> Result<Linear> {
        Ok(Linear {
            column_count: shape.column_count,
            bits: self.read_values(shape.row_count * shape.column_count.div_ceil(WORD_BITS))?,
            thresholds: self.read_values(shape.row_count)?,
        })
    }

    fn read_values<T: Pod>(&mut self, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        self.source.read_exact(cast_slice_mut(&mut values)).in_file(self.path)?;
        Ok(values)
    }
}

fn read_value<T: Pod>(source: &mut impl Read) -> io::Result<T> {
    let mut value = T::zeroed();
    source.read_exact(bytemuck::bytes_of_mut(&mut value))?;
    Ok(value)
}

/// Computes the size of a file with this `shape`. The result is `u128` so that no header can overflow it.
fn compute_file_bytes(shape: &Shape) -> u128 {
    const I32_BYTES: u128 = 4;
    const I64_BYTES: u128 = 8;

    let get_row_bytes = |column_count: usize| I64_BYTES * column_count.div_ceil(WORD_BITS) as u128;
    let matrix_bytes: u128 = shape
        .matrix_shapes()
        .iter()
        .map(|matrix| matrix.row_count as u128 * (get_row_bytes(matrix.column_count) + I32_BYTES))
        .sum();
    let layer_bytes = I32_BYTES * shape.head_count as u128 + matrix_bytes;
    // Each token has an embedding row, an LM head row and a bias.
    let token_bytes = 2 * get_row_bytes(shape.hidden_size) + I64_BYTES;

    u128::from(HEADER_BYTES) + shape.layer_count as u128 * layer_bytes + shape.vocab_size as u128 * token_bytes
}
