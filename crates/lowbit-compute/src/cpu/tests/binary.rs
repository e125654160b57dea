//! Tests of the XOR-popcount kernels against bit-by-bit references.

use rand::RngExt;

use super::operations::create_seeded_rng;
use crate::binary::{Cache, Heads, Kernels, MAX_HEAD_DIM, Row, WORD_BITS};
use crate::{CpuOptions, Isa};

fn create_kernels() -> impl Iterator<Item = Kernels> {
    Isa::list_available().map(|isa| Kernels::new(&CpuOptions { isa: Some(isa), ..CpuOptions::default() }).unwrap())
}

fn get_bit(words: &[u64], index: usize) -> bool {
    words[index / WORD_BITS] >> (index % WORD_BITS) & 1 == 1
}

fn generate_words(rng: &mut impl RngExt, len: usize) -> Vec<u64> {
    (0..len).map(|_| rng.random()).collect()
}

fn compute_hamming_distance(a: &[u64], b: &[u64]) -> i32 {
    (0..WORD_BITS * a.len()).filter(|&index| get_bit(a, index) != get_bit(b, index)).count() as i32
}

#[test]
fn sums_and_signs_match_reference() {
    let rng = &mut create_seeded_rng();
    for (word_count, row_counts, token_count) in [(1, [1, 64], 1), (4, [70, 3], 9), (15, [5, 130], 4), (47, [17, 1], 6)]
    {
        let weights = generate_words(rng, word_count * row_counts.iter().sum::<usize>());
        let mut inputs = generate_words(rng, word_count * token_count);
        // The first token has the maximum distance from the first row, which would overflow per-byte counts.
        inputs.iter_mut().zip(&weights[..word_count]).for_each(|(input, weight)| *input = !weight);
        let create_row = |bits| Row { bits, offset: rng.random_range(-8..8) - 32 * word_count as i32 };
        let rows = Vec::from_iter(weights.chunks(word_count).map(create_row));
        let matrices = <[_; 2]>::from(rows.split_at(row_counts[0]));

        // `None` stands for a padding row.
        let mut expected_sums = Vec::new();
        for input in inputs.chunks(word_count) {
            for rows in matrices {
                expected_sums
                    .extend(rows.iter().map(|row| Some(row.offset + compute_hamming_distance(row.bits, input))));
                expected_sums.resize(expected_sums.len().next_multiple_of(WORD_BITS), None);
            }
        }

        for kernels in create_kernels() {
            let matrix = kernels.load_matrix(&matrices).unwrap();
            // The outputs start with stale contents and the wrong lengths.
            let mut sums = vec![7; 3];
            let mut signs = vec![7; 999];
            kernels.compute_sums(&matrix, &inputs, &mut sums);
            kernels.compute_signs(&matrix, &inputs, &mut signs);

            assert_eq!(sums.len(), expected_sums.len());
            assert_eq!(WORD_BITS * signs.len(), expected_sums.len());
            for (index, expected) in expected_sums.iter().enumerate() {
                let context = format_args!("{}, {word_count} words, output {index}", kernels.isa());
                assert!(expected.is_none_or(|sum| sum == sums[index]), "{context}");
                assert_eq!(get_bit(&signs, index), expected.is_some_and(|sum| sum < 0), "{context}");
            }
        }
    }
}

/// Returns the attention output of the last token of `history`, whose elements are each token's query, key and value.
fn compute_reference_attention(history: &[Vec<u64>], head_dim: usize, slopes: &[i32]) -> Vec<u64> {
    let position = history.len() - 1;
    let word_count = history[position].len() / 3;
    let query = &history[position][..word_count];

    let mut output = vec![0; word_count];
    for (head, &slope) in slopes.iter().enumerate() {
        let mut mask = vec![0u64; word_count];
        (head * head_dim..(head + 1) * head_dim).for_each(|bit| mask[bit / WORD_BITS] |= 1 << (bit % WORD_BITS));
        let compute_score = |&key_position: &usize| {
            let key = &history[key_position][word_count..];
            let distance: u32 = (0..word_count).map(|word| ((query[word] ^ key[word]) & mask[word]).count_ones()).sum();
            -2 * i64::from(distance) - i64::from(slope) * (position - key_position) as i64
        };
        // `max_by_key` returns the last maximum, which in reverse order is the oldest key.
        let best_position = (0..=position).rev().max_by_key(compute_score).unwrap();
        let value = &history[best_position][2 * word_count..];
        (0..word_count).for_each(|word| output[word] |= value[word] & mask[word]);
    }
    output
}

#[test]
fn attention_selects_oldest_highest_scoring_key() {
    let rng = &mut create_seeded_rng();
    let cases: [(usize, &[i32], usize); 6] = [
        (3, &[0, 1, -1, 6, 7, -6, -7, i32::MAX, i32::MIN], 300),
        (8, &[1, 2, 16, 17], 200),
        (45, &[1, 0, 3], 280),
        (150, &[1, -1], 330),
        (200, &[1], 600),
        (MAX_HEAD_DIM, &[i32::MAX, 1 << 16, -1 << 16], 19),
    ];
    for (head_dim, slopes, token_count) in cases {
        let heads = Heads::new(head_dim, slopes);
        let word_count = (head_dim * slopes.len()).div_ceil(WORD_BITS);
        let mut backends = Vec::from_iter(create_kernels().map(|kernels| (kernels, Cache::default())));
        let mut history = Vec::new();

        // Most keys are the complement of `common_query`, and a few equal it. Those few are selected up to the maximum
        // lookback distance.
        let common_query = generate_words(rng, word_count);
        for position in 0..token_count {
            let mut qkv = generate_words(rng, 3 * word_count);
            if head_dim > 3 && rng.random_ratio(9, 10) {
                qkv[..word_count].copy_from_slice(&common_query);
            }
            if head_dim > 8 && head_dim != 45 {
                let flip_mask = if position % 450 == 2 { 0 } else { u64::MAX };
                qkv[word_count..].iter_mut().zip(&common_query).for_each(|(key, query)| *key = query ^ flip_mask);
            }
            history.push(qkv.clone());

            let expected = compute_reference_attention(&history, head_dim, slopes);
            for (kernels, cache) in &mut backends {
                let mut actual = vec![0; word_count];
                kernels.apply_attention(&heads, cache, &qkv, &mut actual);
                assert!(actual == expected, "{}, head_dim {head_dim}, position {position}", kernels.isa());
            }
        }
    }
}
