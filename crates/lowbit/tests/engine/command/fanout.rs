//! Tests of the `lowbit fanout` subcommands.

use std::fs;

use lowbit::Isa;
use serde_json::{Value, json};

use super::{CommandExt, build_command};
use crate::fanout::get_fanout_fixture_path;
use crate::fixtures::{TestDirectory, get_fixture_path};
use crate::support::{compute_max_difference, read_vectors};

#[test]
fn exported_model_matches_numpy_reference() {
    let directory = TestDirectory::empty();
    let model_path = directory.join("model.bin");
    let output_path = directory.join("out.npy");
    let checkpoint_path = get_fanout_fixture_path("state.safetensors");
    let queries_path = get_fanout_fixture_path("queries.npy");
    // The noise file is float64, in Fortran order.
    let noise_path = get_fanout_fixture_path("noise.npy");

    build_command("fanout export @ -o @", &[&checkpoint_path, &model_path]).assert_fails_with("with --heads N");
    build_command("fanout export @ -o @ --heads 4", &[&checkpoint_path, &model_path]).read_stdout();
    assert!(directory.read_file("model.bin") == fs::read(get_fanout_fixture_path("model.bin")).unwrap());

    let expected = read_vectors(&get_fanout_fixture_path("directions.npy"));
    for isa in Isa::list_available() {
        let arguments = format!("fanout run @ --queries @ --noise @ -o @ --precise --isa {isa}");
        let report = build_command(&arguments, &[&model_path, &queries_path, &noise_path, &output_path]).read_json();
        assert_eq!(report["shape"], json!([11, 7, 20]));
        assert!(compute_max_difference(read_vectors(&output_path).values(), expected.values()) < 1e-5, "{isa}");
    }

    assert_eq!(
        build_command("inspect @", &[&model_path]).read_json()["file_bytes"],
        directory.read_file("model.bin").len()
    );
    let benchmark = build_command("bench @ --batch 3 --repeat 1", &[&model_path]).read_json();
    assert!(benchmark["queries_per_second"].as_f64().unwrap() > 0.0);
    build_command("fanout run @ --queries @ -o @", &[&model_path, &queries_path, &model_path])
        .assert_fails_with("written over");
    build_command("run @ -p A", &[&model_path]).assert_fails_with("this is a B1FO model");
}

#[test]
fn invalid_query_files_are_rejected() {
    let read_fixture = |name| fs::read(get_fanout_fixture_path(name)).unwrap();
    let valid_bytes = read_fixture("queries.npy");
    let bytes_with_nan = [&valid_bytes[..valid_bytes.len() - 4], &f32::NAN.to_le_bytes()].concat();
    let directory = TestDirectory::empty();
    let model_path = get_fanout_fixture_path("model.bin");
    let input_path = directory.join("in.npy");
    let output_path = directory.join("out.npy");

    for (bytes, expected) in [
        (&valid_bytes[..9], "not a .npy file"),
        (&valid_bytes[..valid_bytes.len() - 1], "truncated"),
        (&bytes_with_nan, "vector 10 has a value that is NaN"),
        (&read_fixture("bert.npy"), "dimension 40, but the model expects 20"),
        (&read_fixture("directions.npy"), "its shape is [11, 7, 20]"),
    ] {
        fs::write(&input_path, bytes).unwrap();
        build_command("fanout run @ --queries @ -o @", &[&model_path, &input_path, &output_path])
            .assert_fails_with(expected);
    }
}

#[test]
fn ambiguous_text_column_error_names_the_flag() {
    let directory = TestDirectory::empty().with_file("texts.csv", "question,answer\na,b");
    build_command("fanout embed @ -o @", &[&directory.join("texts.csv"), &directory.join("out.npy")])
        .assert_fails_with("specify the text column with --column NAME");
}

/// The fixture guards backward compatibility of the stored formats. Never regenerate it.
#[test]
fn version_1_directory_gives_the_recorded_results() {
    let list_documents = |report: &Value| {
        let searches = report["searches"].as_array().unwrap();
        let results = searches.iter().flat_map(|search| search["results"].as_array().unwrap());
        Vec::from_iter(results.map(|result| (result["index"].clone(), result["text"].clone())))
    };
    let model_directory = get_fixture_path("lowbit-v1-fanout/trained");
    let queries_path = get_fanout_fixture_path("queries.npy");
    let expected_json = fs::read(get_fixture_path("lowbit-v1-fanout/expected.json")).unwrap();

    let arguments = "fanout search @ --queries @ -k 3 --method fanout --precise";
    let report = build_command(arguments, &[&model_directory, &queries_path]).read_json();
    assert_eq!(list_documents(&report), list_documents(&serde_json::from_slice(&expected_json).unwrap()));
    build_command("fanout search @ crane", &[&model_directory]).assert_fails_with("a query must be a vector too");
}

#[test]
#[cfg(feature = "train")]
fn train_search_and_export_work_end_to_end() {
    // Each text has a word that 5 documents share, a unique word, and a control character.
    let create_word = |id: usize| String::from_iter([id % 26, id / 26, 7].map(|offset| (b'a' + offset as u8) as char));
    let create_text = |index: usize| format!("{} {}\u{7}", create_word(index % 30), create_word(30 + index));
    let texts = Vec::from_iter((0..150).map(create_text));
    let directory =
        TestDirectory::empty().with_file("corpus.csv", format!("A title\nid;Text\n1;{}", texts.join("\n2;")));
    let corpus_path = directory.join("corpus.csv");
    let model_directory = directory.join("trained");
    let create_train_command = |step_count: usize| {
        let arguments = format!("fanout train @ -o @ --encoder @ --hidden 32 --steps {step_count}");
        build_command(&arguments, &[&corpus_path, &model_directory, &get_fanout_fixture_path("bert")])
    };
    let create_search_command =
        |flags: &str, query: &str| build_command(&format!("fanout search @ @ {flags}"), &[&model_directory, query]);

    create_train_command(2).read_stdout();
    let training_report = create_train_command(3).read_json();
    assert_eq!(training_report["steps"], 3);
    assert_eq!(training_report["queries"], "phrases");
    assert_eq!(training_report["held_out"], 6);

    assert_eq!(create_search_command("", "a").read_json()["method"], training_report["winner"]);
    for method in ["fanout", "nearest", "MMR"] {
        let report = create_search_command(&format!("-k 200 --method {method}"), &texts[17]).read_json();
        let results = report["results"].as_array().unwrap();
        if method != "fanout" {
            assert_eq!(results[0]["index"], 17);
            assert_eq!(results[0]["text"], texts[17]);
        }
        let mut indices = Vec::from_iter(results.iter().map(|result| result["index"].as_u64().unwrap()));
        indices.sort_unstable();
        assert!(indices.into_iter().eq(0..150));
    }
    let output = create_search_command("--method fanout", "a").read_stdout();
    assert_eq!(output.matches("direction").count(), 10, "{output}");
    assert!(!output.contains('\u{7}'), "{output}");

    let checkpoint_path = directory.join("trained/training.safetensors");
    let export_report =
        build_command("fanout export @ -o @", &[&checkpoint_path, &directory.join("exported.bin")]).read_json();
    assert_eq!(export_report["bytes"], directory.read_file("trained/model.bin").len());
    let read_mean =
        |name| serde_json::from_slice::<lowbit::fanout::ModelSettings>(&directory.read_file(name)).unwrap().mean;
    assert_eq!(read_mean("exported.bin.json"), read_mean("trained/model.bin.json"));

    create_search_command("", " ").assert_fails_with("the query is empty");
    create_search_command("-k 0", "a").assert_fails_with("from 1 to 10000");
    build_command("fanout search @ a", &[directory.path()]).assert_fails_with("not a trained fan-out directory");
    fs::write(&corpus_path, format!("text\n{}", texts[1..].join("\n"))).unwrap();
    create_train_command(4).assert_fails_with("another corpus");
    fs::write(&corpus_path, "text\none").unwrap();
    create_train_command(4).assert_fails_with("has 1 documents, and training needs at least 50");
}
