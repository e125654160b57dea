//! The merges of a BPE vocabulary, which GGUF metadata lists or implies by token scores.

use std::collections::HashSet;

use lowbit_formats::Result;
use lowbit_formats::gguf::Gguf;
use serde_json::Value;

use super::vocabulary::{TokenKind, Vocabulary, read_per_token_array};

pub const MERGES_KEY: &str = "tokenizer.ggml.merges";
pub const SCORES_KEY: &str = "tokenizer.ggml.scores";
/// Several times the length of any real token. The memory for a token's merges is quadratic in its length.
const MAX_TOKEN_BYTES: usize = 1024;

struct ScoredMerge<'a> {
    left: &'a str,
    right: &'a str,
    score: f64,
}

/// Reads the listed merges, each of which is two tokens with a space between them.
pub fn read_merges(gguf: &Gguf) -> Result<Vec<&str>> {
    // For a duplicate merge, llama.cpp uses the first rank and the `tokenizers` crate would use the last.
    let mut merges: Vec<&str> = gguf.require(MERGES_KEY)?;
    let mut seen_merges = HashSet::with_capacity(merges.len());
    merges.retain(|&merge| seen_merges.insert(merge));
    Ok(merges)
}

/// Returns every split of a token, other than a control token, into two tokens, in rank order.
pub fn derive_merges<'a>(gguf: &Gguf, vocabulary: &Vocabulary<'a>) -> Result<Vec<(&'a str, &'a str)>> {
    // JSON has no infinity or NaN, so such a score is stored as a string.
    let parse_score = |score: &Value| score.as_f64().or_else(|| score.as_str()?.parse().ok());
    let scores = read_per_token_array(gguf, SCORES_KEY, parse_score, 0.0)?;

    let mut merges = Vec::new();
    for token in vocabulary.tokens.iter().filter(|token| token.kind != TokenKind::Control) {
        if token.text.len() > MAX_TOKEN_BYTES {
            return Err(
                gguf.make_error(format!("token {} is longer than the limit of {MAX_TOKEN_BYTES} bytes", token.id))
            );
        }

        // Adding zero turns -0 into +0, so that `total_cmp` treats them as equal.
        let score = scores[token.id as usize] + 0.0;
        for (offset, _) in token.text.char_indices() {
            let (left, right) = token.text.split_at(offset);
            if vocabulary.contains_token(left) && vocabulary.contains_token(right) {
                merges.push(ScoredMerge { left, right, score });
            }
        }
    }

    // SentencePiece breaks score ties by merging the leftmost pair, which ranks cannot express. Ties occur in runs of
    // spaces, where ranking the longest left operand first gives the same result.
    merges.sort_by(|a, b| b.score.total_cmp(&a.score).then(b.left.len().cmp(&a.left.len())));
    Ok(merges.into_iter().map(|merge| (merge.left, merge.right)).collect())
}
