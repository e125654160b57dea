//! Several processes that write the same output, or that need the same cache entry.

use std::fs;
use std::io::{BufRead, BufReader};
use std::ops::ControlFlow;
use std::process::Stdio;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use lowbit::{LoadOptions, Model, ProgressCallback, Quant, Stage};

use super::build_command;
use crate::calibration::copy_with_short_context;
use crate::fixtures::TestDirectory;
use crate::support::FAST;

const TIMEOUT: Duration = Duration::from_secs(120);

#[test]
fn second_process_waits_for_a_cache_entry_and_shares_it() {
    let model = copy_with_short_context("llama-bf16");
    let cache = TestDirectory::empty();
    let mut command = build_command("run @ -p Hi -n 2 --quant nf3", &[model.path()]);
    command.env("LOWBIT_CACHE", cache.path()).stdout(Stdio::null()).stderr(Stdio::piped());

    // Once it is quantizing, this process's job starts the command and pauses until that prints a line.
    let (line_sender, line_receiver) = mpsc::channel();
    let (result_sender, result_receiver) = mpsc::channel();
    let mut pending_run = Some((command, result_sender));
    let progress = ProgressCallback::new(move |progress| {
        if let Some((mut command, result_sender)) = pending_run.take_if(|_| progress.stage == Stage::Quantizing) {
            let line_sender = line_sender.clone();
            thread::spawn(move || {
                let mut child = command.spawn().unwrap();
                let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
                line_sender.send(lines.next().unwrap()).unwrap();
                result_sender.send((Vec::from_iter(lines), child.wait().unwrap())).unwrap();
            });
            let first_line = line_receiver.recv_timeout(TIMEOUT).unwrap();
            assert!(first_line.starts_with("waiting for another process"), "{first_line}");
        }
        ControlFlow::Continue(())
    });
    let options = LoadOptions {
        quant: Some(Quant::Nf3),
        cache_directory: Some(cache.path().into()),
        cpu: FAST,
        progress: Some(progress),
        ..LoadOptions::default()
    };
    let cached_model = Model::load(model.path(), &options).unwrap();

    let (later_lines, status) = result_receiver.recv_timeout(TIMEOUT).unwrap();
    assert!(status.success(), "{later_lines:?}");
    assert_eq!(later_lines[0], format!("using the calibrated model in {}", cached_model.path().display()));
    let cache_paths = fs::read_dir(cache.path()).unwrap().map(|entry| entry.unwrap().path());
    let paths_without_aliases =
        cache_paths.filter(|path| path.extension().is_none_or(|extension| extension != "alias"));
    assert_eq!(Vec::from_iter(paths_without_aliases), [cached_model.path()]);
}

#[cfg(feature = "train")]
mod trainers {
    use lowbit::bit1::{self, ModelSize, TrainingBudget};
    use lowbit::fanout::{self, Documents};

    use super::*;
    use crate::command::CommandExt;
    use crate::fanout::get_fanout_fixture_path;
    use crate::fixtures::get_fixture_path;

    const LOCKED_MESSAGE: &str = "another process is writing this output";

    #[test]
    fn second_bit1_trainer_is_rejected_until_the_first_ends() {
        let directory = TestDirectory::empty();
        let text_path = get_fixture_path("lowbit-v1-training/text.txt");
        let output_path = directory.join("model.bin");
        let arguments = "bit1 train @ -o @ --width 64 --layers 1 --feed-forward 32 --steps 2";
        let mut command = build_command(arguments, &[&text_path, &output_path]);
        let options = bit1::TrainOptions {
            model_size: ModelSize { hidden_size: 64, layer_count: 1, intermediate_size: 32 },
            budget: TrainingBudget::Steps(1),
            seed: 0,
            cpu: FAST,
        };

        let mut rejection_count = 0;
        let result = bit1::train(&fs::read(text_path).unwrap(), output_path.as_ref(), &options, |_| {
            command.assert_fails_with(LOCKED_MESSAGE);
            rejection_count += 1;
            ControlFlow::Continue(())
        });
        assert!(result.unwrap().step_count == 1 && rejection_count > 0);
        assert_eq!(command.read_json()["steps"], 2);
    }

    #[test]
    fn second_fanout_trainer_is_rejected_until_the_first_ends() {
        let directory = TestDirectory::empty();
        let corpus_path = get_fixture_path("lowbit-v1-fanout/corpus.txt");
        let encoder_name = get_fanout_fixture_path("bert");
        let arguments = "fanout train @ -o @ --encoder @ --hidden 32 --steps 2";
        let mut command = build_command(arguments, &[&corpus_path, directory.path(), &encoder_name]);
        let corpus = fanout::read_documents(corpus_path.as_ref(), None).unwrap();
        let options = fanout::TrainOptions {
            hidden_size: 32,
            budget: TrainingBudget::Steps(1),
            cpu: FAST,
            ..fanout::TrainOptions::default()
        };

        let mut rejection_count = 0;
        let result =
            fanout::train(Documents::Texts { corpus, encoder_name }, directory.path().as_ref(), &options, |_| {
                command.assert_fails_with(LOCKED_MESSAGE);
                rejection_count += 1;
                ControlFlow::Continue(())
            });
        assert!(result.unwrap().step_count == 1 && rejection_count > 0);
        assert_eq!(command.read_json()["steps"], 2);
    }
}
