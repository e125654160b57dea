//! Training queries and their relevant documents, and their synthesis from the corpus.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;

use lowbit_fanout::{Index, Vectors};
use lowbit_formats::Result;
use rayon::prelude::*;

pub const MIN_QUERY_COUNT: usize = 20;
const MAX_PHRASE_QUERY_COUNT: usize = 30_000;
const MAX_DOCUMENT_QUERY_COUNT: usize = 10_000;
/// The document frequency of a phrase query: high enough for several intents, and too low for a stop word.
const PHRASE_DOCUMENT_FREQUENCY: RangeInclusive<usize> = 4..=500;
/// A word is also a stop word if it occurs in more than `1 / STOP_WORD_DIVISOR` of the documents.
const STOP_WORD_DIVISOR: usize = 5;
/// Document frequencies are estimated from an evenly spaced sample of about this many bytes.
const MAX_SAMPLE_BYTES: usize = 32 << 20;
/// Phrases come only from this many leading words of a document, because the encoder truncates its input.
const MAX_WORDS_PER_DOCUMENT: usize = 200;
const ESTIMATED_BYTES_PER_WORD: usize = 8;
/// The number of nearest neighbors that are relevant to a document query. It is well below MMR's pool size: if the whole
/// pool were relevant, every MMR result would be.
const NEIGHBOR_COUNT: usize = 30;
/// In a small corpus, at most `1 / NEIGHBOR_DIVISOR` of the documents are relevant to a document query.
const NEIGHBOR_DIVISOR: usize = 4;

/// Where the training queries came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuerySource {
    /// The user's file of queries and results. Each result is one intent.
    Sets,
    /// Phrases of the corpus. The intents are clusters of the documents that contain the phrase.
    Phrases,
    /// Documents of the corpus. The intents are clusters of the document's nearest neighbors.
    Documents,
}

/// Queries with their relevant documents. Either `texts` or `vectors` is empty.
pub struct LabeledQueries {
    pub source: QuerySource,
    pub texts: Vec<String>,
    /// `[query_count, embedding_size]`
    pub vectors: Vec<f32>,
    /// For each query, the indices of its relevant documents in ascending order.
    pub relevant_documents: Vec<Vec<u32>>,
}

impl LabeledQueries {
    /// Uses the most frequent unigrams and bigrams without stop words as queries.
    ///
    /// A phrase's relevant documents are those that contain it. Its nearest neighbors would be poor labels: on WordNet, a
    /// model trained on clusters of those covers half as many senses as nearest-neighbor search.
    pub fn from_phrases(texts: &[String]) -> Self {
        let max_document_bytes = ESTIMATED_BYTES_PER_WORD * MAX_WORDS_PER_DOCUMENT;
        let total_bytes = texts.iter().map(|text| text.len().min(max_document_bytes)).sum::<usize>();
        let sample_stride = total_bytes.div_ceil(MAX_SAMPLE_BYTES).max(1);
        let non_empty_texts = texts.iter().filter(|text| !text.is_empty());
        let mut frequencies = HashMap::new();
        for phrase in non_empty_texts.clone().step_by(sample_stride).flat_map(|text| extract_phrases(text)) {
            *frequencies.entry(phrase).or_insert(0) += sample_stride;
        }

        let max_word_frequency = (non_empty_texts.count() / STOP_WORD_DIVISOR).min(*PHRASE_DOCUMENT_FREQUENCY.end());
        let is_stop_word = |word: &str| frequencies[word] > max_word_frequency;
        let mut phrases = Vec::from_iter(frequencies.iter().filter(|(phrase, frequency)| {
            PHRASE_DOCUMENT_FREQUENCY.contains(frequency) && !phrase.split(' ').any(is_stop_word)
        }));
        phrases.sort_unstable_by_key(|&(phrase, frequency)| (Reverse(frequency), phrase));
        let phrases = Vec::from_iter(phrases.iter().take(MAX_PHRASE_QUERY_COUNT).map(|&(phrase, _)| phrase.clone()));

        let relevant_documents = build_posting_lists(&phrases, texts);
        Self { source: QuerySource::Phrases, texts: phrases, vectors: Vec::new(), relevant_documents }
    }

    /// Uses evenly spaced non-empty documents as queries. Each one's nearest neighbors are its relevant documents.
    pub fn from_documents(index: &Index, corpus_vectors: &Vectors) -> Result<Self> {
        let documents = corpus_vectors.list_nonzero_rows();
        let document_count = documents.len();
        let stride = document_count.div_ceil(MAX_DOCUMENT_QUERY_COUNT);
        let queries = corpus_vectors.select_rows(documents.into_iter().step_by(stride));

        let neighbor_count = NEIGHBOR_COUNT.min(document_count / NEIGHBOR_DIVISOR);
        let relevant_documents = index.search(&queries, 1, neighbor_count, |candidates| {
            let hits = candidates.merge_round_robin(neighbor_count);
            Vec::from_iter(BTreeSet::from_iter(hits.iter().map(|hit| hit.index as u32)))
        })?;
        Ok(Self {
            source: QuerySource::Documents,
            texts: Vec::new(),
            vectors: queries.values().into(),
            relevant_documents,
        })
    }

    /// Returns the CRC-32 of the queries and their labels. Checkpoints store it, so the hashed JSON must not change.
    pub fn compute_checksum(&self) -> u32 {
        crc32fast::hash(serde_json::json!([self.texts, self.vectors, self.relevant_documents]).to_string().as_bytes())
    }
}

/// Returns, for each of `phrases`, the indices of the `texts` that contain it, in ascending order.
fn build_posting_lists(phrases: &[String], texts: &[String]) -> Vec<Vec<u32>> {
    let phrase_indices: HashMap<&String, usize> = phrases.iter().zip(0..).collect();
    let find_phrases = |text: &String| {
        Vec::from_iter(extract_phrases(text).iter().filter_map(|phrase| phrase_indices.get(phrase).copied()))
    };
    let matches_by_document: Vec<_> = texts.par_iter().map(find_phrases).collect();

    let mut posting_lists = vec![Vec::new(); phrases.len()];
    for (matches, document) in matches_by_document.into_iter().zip(0..) {
        matches.into_iter().for_each(|phrase_index| posting_lists[phrase_index].push(document));
    }
    posting_lists
}

/// Returns the lowercase unigrams and bigrams of `text` whose words have at least two characters, including a letter.
fn extract_phrases(text: &str) -> BTreeSet<String> {
    let words = text.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty());
    let words = Vec::from_iter(words.take(MAX_WORDS_PER_DOCUMENT).map(str::to_lowercase));
    let is_valid_word = |word: &String| word.chars().nth(1).is_some() && word.chars().any(char::is_alphabetic);
    words
        .windows(1)
        .chain(words.windows(2))
        .filter(|ngram| ngram.iter().all(is_valid_word))
        .map(|ngram| ngram.join(" "))
        .collect()
}
