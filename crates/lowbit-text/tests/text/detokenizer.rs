//! Incremental detokenization and stop strings.

use lowbit_text::{IncrementalDetokenizer, Tokenizer};

use crate::support::{BYTE_LEVEL_FIXTURE, SENTENCEPIECE_FIXTURE, load_encoding_cases, load_tokenizer};

/// Returns the output of `push` for each of `ids`, followed by the output of `finish`.
fn collect_chunks(detokenizer: &mut IncrementalDetokenizer, ids: &[u32]) -> Vec<String> {
    let mut chunks = Vec::from_iter(ids.iter().map(|&id| detokenizer.push(id).unwrap()));
    chunks.push(detokenizer.finish().unwrap());
    chunks
}

fn decode_incrementally(tokenizer: &Tokenizer, prompt_ids: &[u32], ids: &[u32]) -> Vec<String> {
    collect_chunks(&mut IncrementalDetokenizer::new(tokenizer, prompt_ids, &[]).unwrap(), ids)
}

#[test]
fn incremental_decoding_matches_transformers() {
    for case in load_encoding_cases() {
        assert_eq!(decode_incrementally(&load_tokenizer(&case.tokenizer), &[], &case.ids).concat(), case.decoded);
    }
}

#[test]
fn incomplete_character_is_buffered_and_finally_replaced() {
    for tokenizer in [BYTE_LEVEL_FIXTURE, SENTENCEPIECE_FIXTURE].map(load_tokenizer) {
        // Each of the two characters is four byte tokens.
        let ids = tokenizer.encode_rendered("🦀🦀").unwrap();
        let ids = &ids[ids.len() - 8..];

        assert_eq!(decode_incrementally(&tokenizer, &[], &ids[..4]), ["", "", "", "🦀", ""]);
        for token_count in 5..8 {
            assert_eq!(decode_incrementally(&tokenizer, &[], &ids[..token_count]).concat(), "🦀\u{fffd}");
        }
    }
}

#[test]
fn incremental_decoding_matches_decode_for_arbitrary_ids() {
    // The sequence includes special tokens, out-of-range IDs and invalid UTF-8.
    let ids = Vec::from_iter((0..5000u32).map(|index| index.pow(2) / 7 % 300).chain([u32::MAX]));

    for tokenizer in [BYTE_LEVEL_FIXTURE, SENTENCEPIECE_FIXTURE].map(load_tokenizer) {
        assert_eq!(decode_incrementally(&tokenizer, &[], &ids).concat(), tokenizer.decode(&ids).unwrap());
        assert_eq!(tokenizer.decode(&[299, u32::MAX]).unwrap(), "");
    }
}

#[test]
fn leading_space_is_kept_only_after_prompt_text() {
    let tokenizer = load_tokenizer(SENTENCEPIECE_FIXTURE);
    let ids = tokenizer.encode_rendered("the").unwrap();

    for (prompt, expected) in [("in", " the"), ("", "the")] {
        let prompt_ids = tokenizer.encode(prompt).unwrap();
        assert_eq!(decode_incrementally(&tokenizer, &prompt_ids, &ids).concat(), expected);
    }
}

#[test]
fn output_excludes_stop_strings_and_keeps_preceding_text() {
    let tokenizer = load_tokenizer(BYTE_LEVEL_FIXTURE);

    for (text, stop_strings, expected_chunks, is_stopped) in [
        ("aENDbx", &["END"][..], "a||||", true),
        ("aEN", &["END"], "a||EN", false),
        ("aENx", &["END"], "a||ENx|", false),
        ("xxxy", &["xxy"], "||x||", true),
        ("aENDb", &["ENDb", "ND"], "a||E|", true),
        ("é é!", &["é!"], "|é |||", true),
    ] {
        let stop_strings = Vec::from_iter(stop_strings.iter().map(ToString::to_string));
        let mut detokenizer = IncrementalDetokenizer::new(&tokenizer, &[], &stop_strings).unwrap();
        let chunks = collect_chunks(&mut detokenizer, &tokenizer.encode_rendered(text).unwrap());

        assert_eq!(chunks.join("|"), expected_chunks, "{text}");
        assert_eq!(detokenizer.is_stopped(), is_stopped, "{text}");
    }
    assert!(IncrementalDetokenizer::new(&tokenizer, &[], &[String::new()]).is_err());
}
