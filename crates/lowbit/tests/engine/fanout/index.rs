//! Tests of the vector index and of ranking.

use std::collections::BTreeSet;

use lowbit::CpuOptions;
use lowbit::fanout::{Corpus, Hit, Index, IndexOrigin, Vectors, dot_product};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::enumerate_isa_options;
use crate::fixtures::TestDirectory;
use crate::support::FAST;

fn build_index(documents: &Vectors, options: &CpuOptions) -> Index {
    let directory = TestDirectory::empty();
    let origin = IndexOrigin { corpus_checksum: 0, encoder_name: None, encoder_directory: None };
    Index::write(directory.join("index").as_ref(), &Corpus::default(), documents, &origin, options).unwrap();
    Index::open(directory.join("index").as_ref(), options).unwrap()
}

/// Generates unit vectors with a nonzero mean, like the embeddings of some encoders.
fn generate_random_vectors(count: usize, dimension: usize, seed: u64) -> Vectors {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let values = (0..count * dimension).map(|_| rng.random_range(-0.5..1.5));
    Vectors::new(values.collect(), dimension).unwrap().into_normalized()
}

/// Creates two-dimensional unit vectors from angles in degrees.
fn create_vectors_from_angles(angles: &[f32]) -> Vectors {
    let values = angles.iter().flat_map(|angle| [angle.to_radians().cos(), angle.to_radians().sin()]);
    Vectors::new(values.collect(), 2).unwrap()
}

fn list_direction_document_pairs(hits: &[Hit]) -> Vec<(usize, usize)> {
    hits.iter().map(|hit| (hit.direction, hit.index)).collect()
}

#[test]
fn recall_at_10_is_close_to_exact_search() {
    // With 4 dimensions the sign bits are almost uninformative, which exercises the calibration of the rescore depth.
    for dimension in [4, 130] {
        let documents = generate_random_vectors(5001, dimension, 0);
        let queries = generate_random_vectors(20, dimension, 1);
        let index = build_index(&documents, &FAST);
        let results = index.search(&queries, 1, 10, |candidates| candidates.merge_round_robin(10)).unwrap();

        let mut recalled_count = 0;
        for (query, hits) in queries.rows().zip(&results) {
            let mut exact_scores = Vec::from_iter(documents.rows().map(|document| dot_product(document, query)));
            assert!(hits.iter().all(|hit| hit.score == exact_scores[hit.index]));
            assert!(hits.is_sorted_by(|left, right| left.score >= right.score));
            exact_scores.sort_by(|left, right| right.total_cmp(left));
            recalled_count += hits.iter().filter(|hit| hit.score >= exact_scores[9]).count();
        }
        assert!(recalled_count >= 192, "dimension {dimension}: recalled {recalled_count} of 200");
    }
}

#[test]
fn zero_vectors_keep_their_indices_and_change_no_result() {
    const DIMENSION: usize = 4;
    let dense = generate_random_vectors(3000, DIMENSION, 0);
    let sparse_values = dense.rows().flat_map(|row| [&[0.0; DIMENSION], row].concat());
    let sparse = Vectors::new(sparse_values.collect(), DIMENSION).unwrap();
    // Most documents have a negative cosine with this query, so a zero vector would outrank them.
    let query = Vectors::new(vec![-0.5; DIMENSION], DIMENSION).unwrap();

    let [dense_hits, sparse_hits] = [dense, sparse].map(|documents| {
        build_index(&documents, &FAST).search(&query, 1, 1, |candidates| candidates.merge_round_robin(400)).unwrap()
    });
    let expected = Vec::from_iter(dense_hits[0].iter().map(|hit| Hit { index: 2 * hit.index + 1, ..*hit }));
    assert!(expected[399].score < 0.0);
    assert_eq!(sparse_hits[0], expected);
}

#[test]
fn results_are_invariant_to_thread_count_and_isa() {
    // The corpus is large enough for several parallel tasks, and its low dimension causes many ties.
    let documents = generate_random_vectors(270_000, 8, 0);
    let directions = generate_random_vectors(3, 8, 1);
    let run_search = |options| {
        let index = build_index(&documents, &options);
        index.search(&directions, 3, 10, |candidates| candidates.merge_round_robin(500)).unwrap()
    };

    let expected = run_search(FAST);
    assert_eq!(BTreeSet::from_iter(expected[0].iter().map(|hit| hit.index)).len(), expected[0].len());
    for options in enumerate_isa_options(CpuOptions { threads: Some(3), ..FAST }) {
        assert!(run_search(options) == expected, "{options:?}");
    }
}

fn build_angle_index() -> Index {
    build_index(&create_vectors_from_angles(&[0.0, 1.0, 2.0, 2.0, -30.0, 80.0]), &FAST)
}

#[test]
fn round_robin_takes_one_result_per_direction_per_round() {
    let directions = create_vectors_from_angles(&[90.0, 0.2, 0.3]);
    let results = build_angle_index().search(&directions, 3, 9, |candidates| candidates.merge_round_robin(9)).unwrap();
    assert_eq!(results.len(), 1);
    assert_eq!(list_direction_document_pairs(&results[0]), [(1, 0), (2, 1), (0, 5), (2, 2), (1, 3), (0, 4)]);
}

#[test]
fn mmr_skips_near_duplicates() {
    let index = build_angle_index();
    let query = create_vectors_from_angles(&[-5.0]);
    let run_mmr = |relevance| {
        let results = index.search(&query, 1, 2, |candidates| candidates.rerank_mmr(2, relevance)).unwrap();
        list_direction_document_pairs(&results.concat())
    };
    assert_eq!(run_mmr(1.0), [(0, 0), (0, 1)]);
    assert_eq!(run_mmr(0.48), [(0, 0), (0, 4)]);
}
