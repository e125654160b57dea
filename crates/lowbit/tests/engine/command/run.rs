//! `lowbit run`

use std::fs::File;

use lowbit::{GenerateOptions, Message, Result};
use serde_json::json;

use super::{CommandExt, build_command};
use crate::fixtures::TestDirectory;
use crate::support::{FAST, load_model};

const MODEL: &str = "qwen3-modelopt-nvfp4";

fn limit_tokens(tokens: usize) -> GenerateOptions {
    GenerateOptions { max_tokens: Some(tokens), ..GenerateOptions::default() }
}

#[test]
fn command_output_matches_the_library() {
    let directory = TestDirectory::from_fixture(MODEL).with_file("prompt.txt", "\u{feff}Hi");
    let model = load_model(directory.path(), FAST);
    let paths = [directory.path(), &directory.join("prompt.txt")];
    for (arguments, messages) in [
        ("-p Hi --raw", vec![]),
        ("-p Hi", vec![Message::user("Hi")]),
        ("-f @", vec![Message::user("Hi")]),
        ("-p Hi --system Brief", vec![Message::system("Brief"), Message::user("Hi")]),
    ] {
        let mut session = model.session();
        let generation = if messages.is_empty() {
            session.complete("Hi", &limit_tokens(12))
        } else {
            session.answer(&messages, &limit_tokens(12))
        };
        let prompt_tokens = generation.as_ref().unwrap().prompt_token_count();
        let text: String = generation.unwrap().collect::<Result<_>>().unwrap();

        let run = || build_command(&format!("run @ -n 12 {arguments}"), &paths);
        assert_eq!(run().read_stdout(), format!("{text}\n"), "{arguments}");
        let report =
            json!({ "text": text, "finish_reason": "length", "prompt_tokens": prompt_tokens, "generated_tokens": 12 });
        let actual = run().read_json();
        assert!(report.as_object().unwrap().iter().all(|(key, value)| actual[key] == *value), "{arguments}: {actual}");
    }
}

#[test]
fn sampling_follows_the_seed_the_flags_and_the_models_defaults() {
    let greedy = TestDirectory::from_fixture(MODEL);
    let sampling = TestDirectory::from_fixture(MODEL)
        .with_file("generation_config.json", r#"{"do_sample": true, "temperature": 1.5}"#);
    let run = |directory: &TestDirectory, arguments| {
        build_command(&format!("run @ -p Hi -n 24 --ignore-eos {arguments}"), &[directory.path()]).read_stdout()
    };
    let greedy_text = run(&greedy, "");
    let sampled_text = run(&sampling, "--seed 1");
    assert_ne!(greedy_text, sampled_text);
    for (directory, arguments, expected) in [
        (&sampling, "--seed 1 --threads 3", Some(&sampled_text)),
        (&greedy, "--seed 1 --temperature 1.5 --top-k 50", Some(&sampled_text)),
        (&sampling, "--temperature 0", Some(&greedy_text)),
        (&sampling, "--top-k 1", Some(&greedy_text)),
        (&sampling, "--top-p 0", Some(&greedy_text)),
        (&sampling, "--min-p 1", Some(&greedy_text)),
        (&sampling, "--seed 2", None),
        (&greedy, "--seed 1 --top-p 0.99", None),
        (&greedy, "--repetition-penalty 0.1", None),
    ] {
        let text = run(directory, arguments);
        assert_eq!([&greedy_text, &sampled_text].into_iter().find(|&known| *known == text), expected, "{arguments}");
    }
}

#[test]
fn output_ends_before_a_stop_string() {
    let directory = TestDirectory::from_fixture(MODEL);
    let run = || build_command("run @ -p Hi -n 60 --ignore-eos", &[directory.path()]);
    let text = run().read_stdout();
    let pairs = text.as_bytes().windows(2).skip(10).find(|pair| pair.iter().all(u8::is_ascii_graphic));
    let stop = str::from_utf8(pairs.unwrap()).unwrap();
    let before = text.split(stop).next().unwrap();
    let stops = ["--stop", "never said", "--stop", stop];
    assert_eq!(run().args(stops).read_stdout(), format!("{before}\n"));
    let report = run().args(stops).read_json();
    assert_eq!((&report["text"], &report["finish_reason"]), (&json!(before), &json!("stop")));
}

#[test]
fn each_line_of_standard_input_is_a_turn_of_a_chat() {
    let directory =
        TestDirectory::from_fixture(MODEL).with_file("input", "\u{feff}One\r\n\nTwo\n/clear\nThree\n/exit\nFour\n");
    let model = load_model(directory.path(), FAST);
    let mut session = model.session();
    let mut expected = String::new();
    for turns in [&["One", "Two"][..], &["Three"]] {
        let mut messages = vec![Message::system("Brief")];
        for &turn in turns {
            messages.push(Message::user(turn));
            let answer: String = session.answer(&messages, &limit_tokens(8)).unwrap().collect::<Result<_>>().unwrap();
            expected += &format!("{answer}\n");
            messages.push(Message::assistant(answer));
        }
    }
    let input = File::open(directory.join("input")).unwrap();
    assert_eq!(build_command("run @ -n 8 --system Brief", &[directory.path()]).stdin(input).read_stdout(), expected);
}

#[test]
fn a_full_context_is_reported() {
    let directory = TestDirectory::from_fixture(MODEL).with_config(json!({ "max_position_embeddings": 32 }));
    let run = |character_count| {
        build_command("run @ --raw --ignore-eos -p @", &[directory.path(), &"x".repeat(character_count)])
    };
    run(32).assert_fails_with("the input has 33 tokens, but the model's context length is 32");
    assert_eq!(run(28).read_json()["finish_reason"], "length");
    let output = run(28).output().unwrap();
    assert!(output.status.success() && String::from_utf8(output.stderr).unwrap().contains("context is full"));
}

#[test]
fn broken_pipe_is_not_an_error() {
    let directory = TestDirectory::from_fixture(MODEL);
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = build_command("run @ -p Hi -n 8", &[directory.path()]).stdout(writer).output().unwrap();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(0), &[][..]));
}

#[test]
fn missing_or_invalid_text_files_are_named_in_the_error() {
    let model = || TestDirectory::from_fixture(MODEL);
    for (directory, arguments, expected_message) in [
        (model().without_file("tokenizer.json"), "-p Hi", "tokenizer.json: "),
        (model().with_file("tokenizer.json", "{\"model\": "), "-p Hi", "tokenizer.json: "),
        (model().without_file("tokenizer_config.json"), "-p Hi", "no chat template; pass --raw"),
        (model().without_file("tokenizer_config.json"), "", "no chat template"),
        (model().with_file("prompt.txt", ""), "-f @", "prompt.txt: the file is empty"),
        (model().with_file("prompt.txt", [0xFF]), "-f @", "prompt.txt: line 1 is not valid UTF-8"),
        (
            TestDirectory::from_fixture("mistral-window"),
            "-p z --raw",
            "token id 92 is outside the model's vocabulary of 64",
        ),
    ] {
        build_command(&format!("run @ {arguments}"), &[directory.path(), &directory.join("prompt.txt")])
            .assert_fails_with(expected_message);
    }
}
