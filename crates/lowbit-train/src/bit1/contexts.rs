//! Deduplication of the tokens of a batch by their context, the preceding tokens that a layer's input depends on.
//!
//! Tokens with the same context have the same hidden state, which is computed once. A batch of thousands of tokens has
//! a few dozen distinct contexts before the first layer and a few hundred before the second.

use std::collections::HashMap;

pub struct Contexts {
    /// For each token, the index of its row in the hidden states.
    pub token_rows: Vec<u32>,
    /// For each row, the fraction of the tokens that map to it.
    pub row_weights: Vec<f32>,
}

/// For each row after attention, the two rows before attention that determine it.
#[derive(Default)]
pub struct ParentRows {
    /// The row of the query token.
    pub query_rows: Vec<u32>,
    /// The row of the token that it attends to.
    pub key_rows: Vec<u32>,
}

impl Contexts {
    pub fn new(token_rows: Vec<u32>, row_count: usize) -> Self {
        let mut row_weights = vec![0.0; row_count];
        for &row in &token_rows {
            row_weights[row as usize] += 1.0 / token_rows.len() as f32;
        }
        Self { token_rows, row_weights }
    }

    /// Returns the contexts after attention: one for each distinct pair of a query row and the key row that it selects.
    ///
    /// `select_key_row` receives the rows of a sequence up to and including the query token.
    pub fn split_by_attention(
        &self,
        sequence_length: usize,
        select_key_row: impl Fn(&[u32]) -> u32,
    ) -> (Self, ParentRows) {
        let mut rows_by_parents = HashMap::new();
        let mut parents = ParentRows::default();
        let mut token_rows = Vec::with_capacity(self.token_rows.len());
        for sequence in self.token_rows.chunks(sequence_length) {
            for (position, &query_row) in sequence.iter().enumerate() {
                let key_row = select_key_row(&sequence[..=position]);
                let row = rows_by_parents.entry((query_row, key_row)).or_insert_with(|| {
                    parents.query_rows.push(query_row);
                    parents.key_rows.push(key_row);
                    parents.query_rows.len() as u32 - 1
                });
                token_rows.push(*row);
            }
        }
        (Self::new(token_rows, parents.query_rows.len()), parents)
    }
}
