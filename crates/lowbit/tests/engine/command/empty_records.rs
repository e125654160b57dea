//! Tests that an index is always that of the user's own record, even after empty ones.

use serde_json::json;

use super::{CommandExt, build_command};
use crate::fanout::get_fanout_fixture_path;
use crate::fixtures::TestDirectory;
use crate::support::read_vectors;

fn embed_file(directory: &TestDirectory, name: &str) -> serde_json::Value {
    let paths = [&directory.join(name), &directory.join(&format!("{name}.npy")), &get_fanout_fixture_path("bert")];
    build_command("fanout embed @ -o @ --encoder @", &paths.map(String::as_str)).read_json()
}

#[test]
fn embed_writes_one_vector_per_record_and_zeros_for_an_empty_one() {
    let directory = TestDirectory::empty()
        .with_file("dense.txt", "crane\nbird")
        .with_file("a.txt", "\ncrane\n \nbird\n")
        .with_file("a.csv", "id,text\n1,\n2,crane\n,\n4,bird\n")
        .with_file("a.json", "[\n null,\n \"crane\",\n {\"text\": \"\"},\n \"bird\"\n]");
    std::fs::create_dir(directory.join("files")).unwrap();
    let directory = directory
        .with_file("files/1", "")
        .with_file("files/2", "crane")
        .with_file("files/2.png", b"\x89PNG")
        .with_file("files/3", "\n")
        .with_file("files/4", "bird");

    embed_file(&directory, "dense.txt");
    let dense = read_vectors(&directory.join("dense.txt.npy"));
    let zeros = &vec![0.0; dense.dimension()][..];
    for name in ["a.txt", "a.csv", "a.json", "files"] {
        let report = embed_file(&directory, name);
        let vectors = read_vectors(&directory.join(&format!("{name}.npy")));
        assert_eq!(Vec::from_iter(vectors.rows()), [zeros, dense.row(0), zeros, dense.row(1)], "{name}");
        assert_eq!(report["files"], if name == "files" { json!(["1", "2", "3", "4"]) } else { json!(null) });
    }
}

#[cfg(feature = "train")]
mod training {
    use super::*;

    const DOCUMENT_COUNT: usize = 120;

    /// Each text has a word that 4 documents share, and a unique word.
    fn create_text(index: usize) -> String {
        let create_word =
            |id: usize| String::from_iter([id % 26, id / 26, 7].map(|offset| char::from(b'a' + offset as u8)));
        format!("{} {}", create_word(index % 30), create_word(30 + index))
    }

    /// Trains on a corpus that has `gap` empty lines before each text. In `flags`, `@` is the file `flag_file_name`.
    fn train_with_gaps(gap: usize, flags: &str, flag_file_name: &str) -> TestDirectory {
        let get_line_index = |index: usize| (gap + 1) * index + gap;
        let corpus = String::from_iter((0..DOCUMENT_COUNT).map(|index| "\n".repeat(gap) + &create_text(index) + "\n"));
        let create_set = |index: usize| {
            // With a gap, the third result is an empty document. Without one, it is a duplicate.
            let results = [get_line_index(index), get_line_index(index + 30), get_line_index(index) - gap];
            json!({ "query": create_text(index)[..3], "results": results })
        };
        let sets = serde_json::to_string_pretty(&Vec::from_iter((0..30).map(create_set))).unwrap();
        let directory = TestDirectory::empty().with_file("corpus.txt", corpus).with_file("sets.json", sets);
        embed_file(&directory, "corpus.txt");

        let paths = ["corpus.txt", "trained", flag_file_name].map(|name| directory.join(name));
        let arguments = format!("fanout train @ -o @ --hidden 32 --steps 3 {flags}");
        let mut command = build_command(&arguments, &paths.each_ref().map(String::as_str));
        if !flags.contains("--vectors") {
            command.args(["--encoder", &get_fanout_fixture_path("bert")]);
        }
        command.read_stdout();
        directory
    }

    #[test]
    fn empty_documents_do_not_change_the_trained_model() {
        for (flags, file_name) in [("", ""), ("--sets @", "sets.json"), ("--vectors @", "corpus.txt.npy")] {
            let [dense, sparse] = [0, 2].map(|gap| train_with_gaps(gap, flags, file_name));
            assert!(dense.read_file("trained/model.bin") == sparse.read_file("trained/model.bin"), "{flags}");
        }
    }

    #[test]
    fn results_have_their_own_line_index_and_are_never_empty() {
        let directory = train_with_gaps(1, "", "").with_file("queries.txt", format!("\n{}\n", create_text(17)));
        let model_directory = directory.join("trained");
        for method in ["fanout", "nearest", "mmr"] {
            let arguments = format!("fanout search @ --queries @ -k 1000 --method {method}");
            let report = build_command(&arguments, &[&model_directory, &directory.join("queries.txt")]).read_json();
            assert_eq!(report["searches"][0]["results"], json!([]));

            let results = report["searches"][1]["results"].as_array().unwrap();
            assert_eq!(results.len(), DOCUMENT_COUNT);
            for result in results {
                let index = result["index"].as_u64().unwrap() as usize;
                assert!(index % 2 == 1 && result["text"] == create_text(index / 2), "{result}");
            }
        }

        embed_file(&directory, "queries.txt");
        let paths = [&model_directory, &directory.join("queries.txt.npy"), &directory.join("directions.npy")];
        let report = build_command("fanout run @ --queries @ -o @", &paths.map(String::as_str)).read_json();
        assert_eq!(report["shape"], json!([2, 10, 40]));
        let directions = read_vectors(&directory.join("directions.npy"));
        assert_eq!(directions.list_nonzero_rows(), Vec::from_iter(10..20));
    }
}
