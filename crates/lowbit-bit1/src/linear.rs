//! A binary linear layer in its stored layout.

use lowbit_compute::binary::{Row, WORD_BITS};

/// A binary matrix. An output bit is set if the row's ±1 dot product with the input is at least the row's threshold.
pub struct Linear {
    pub(crate) column_count: usize,
    /// `[rows, words]`, as [`pack_rows`] packs them.
    pub(crate) bits: Vec<u64>,
    pub(crate) thresholds: Vec<i32>,
}

/// Packs the bits `get_bit(row, column)`, least significant bit first. Each row is zero-padded to whole 64-bit words.
pub fn pack_rows(row_count: usize, column_count: usize, get_bit: impl Fn(usize, usize) -> bool) -> Vec<u64> {
    let pack_word = |row, first_column: usize| {
        let columns = first_column..column_count.min(first_column + WORD_BITS);
        columns.rfold(0, |word, column| word << 1 | u64::from(get_bit(row, column)))
    };
    (0..row_count)
        .flat_map(|row| (0..column_count).step_by(WORD_BITS).map(move |first_column| pack_word(row, first_column)))
        .collect()
}

impl Linear {
    /// Creates a matrix with one row per threshold. `get_bit(row, column)` is true for a weight of +1.
    pub fn new(column_count: usize, get_bit: impl Fn(usize, usize) -> bool, thresholds: Vec<i32>) -> Self {
        Self { column_count, bits: pack_rows(thresholds.len(), column_count, get_bit), thresholds }
    }

    /// Returns a matrix whose output bits are the complement of this one's, for every input.
    pub fn negate_outputs(&self) -> Self {
        let word_count = self.column_count.div_ceil(WORD_BITS);
        let get_inverted_bit = |row: usize, column: usize| {
            self.bits[row * word_count + column / WORD_BITS] >> (column % WORD_BITS) & 1 == 0
        };
        Self::new(self.column_count, get_inverted_bit, self.thresholds.iter().map(|threshold| 1 - threshold).collect())
    }

    /// Returns a matrix with the rows of `self` followed by the rows of `other`, which must have as many columns.
    pub fn concat_rows(&self, other: &Self) -> Self {
        assert_eq!(self.column_count, other.column_count);
        Self {
            column_count: self.column_count,
            bits: [&self.bits[..], &other.bits].concat(),
            thresholds: [&self.thresholds[..], &other.thresholds].concat(),
        }
    }

    /// Converts each threshold to an offset such that `distance + offset` is negative when the output bit is set.
    ///
    /// The file format defines the dot product as `column_count - 2 * distance`, with the Hamming distance taken over
    /// whole words. Padding bits therefore count, as they must in the down projection, whose input has its padding set
    /// by the XNOR gate.
    pub(crate) fn to_kernel_rows(&self) -> Vec<Row<'_>> {
        let rows = self.bits.chunks(self.column_count.div_ceil(WORD_BITS)).zip(&self.thresholds);
        rows.map(|(bits, &threshold)| {
            let max_distance = (self.column_count as i64 - i64::from(threshold)).div_euclid(2) as i32;
            Row { bits, offset: -1 - max_distance }
        })
        .collect()
    }
}
