//! Output locks, shared cache entries and concurrent atomic writes. File locks exclude threads as they do processes.

use std::fs;
use std::io::Write;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use lowbit_formats::{Error, InFile, ProgressCallback, Result, Stage};
use lowbit_storage::{OutputLock, ensure_cache_entry, write_atomically, write_directory_atomically};

const TIMEOUT: Duration = Duration::from_secs(60);

fn count_entries(directory: &Path) -> usize {
    fs::read_dir(directory).unwrap().count()
}

fn create_entry(directory: &Path, contents: &str) -> Result<()> {
    write_directory_atomically(directory, |path| fs::write(path.join("model"), contents).in_file(path))
}

#[test]
fn output_lock_excludes_other_spellings_until_it_is_dropped() {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("nested")).unwrap();
    let other_spelling = directory.path().join("nested/../model");

    let lock = OutputLock::acquire(&directory.path().join("model")).unwrap();
    let error = OutputLock::acquire(&other_spelling).err().unwrap();
    assert!(error.to_string().contains("another process is writing this output"), "{error}");
    drop(OutputLock::acquire(&directory.path().join("other_model")).unwrap());

    drop(lock);
    drop(OutputLock::acquire(&other_spelling).unwrap());
    assert_eq!(count_entries(directory.path()), 1);
}

#[test]
fn lock_file_of_a_killed_process_is_removed() {
    let directory = tempfile::tempdir().unwrap();
    fs::write(directory.path().join("model.lowbit-lock"), "").unwrap();
    drop(OutputLock::acquire(&directory.path().join("model")).unwrap());
    assert_eq!(count_entries(directory.path()), 0);
}

#[test]
fn temporary_file_of_a_killed_process_is_removed() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("output");
    let mut temporary_path = None;
    let result = write_atomically(&path, |_| {
        temporary_path = Some(fs::read_dir(directory.path())?.next().unwrap()?.path());
        Ok(())
    });
    result.unwrap();

    fs::write(temporary_path.unwrap(), "a long incomplete file").unwrap();
    write_atomically(&path, |mut file| file.write_all(b"complete")).unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"complete");
    assert_eq!(count_entries(directory.path()), 1);
}

#[test]
fn concurrent_writers_never_mix_their_contents() {
    const WRITE_COUNT: usize = 10;
    const FILE_BYTES: usize = 200;

    let directory = tempfile::tempdir().unwrap();
    let path = &directory.path().join("output");
    thread::scope(|scope| {
        for writer_id in 0..4 {
            scope.spawn(move || {
                for _ in 0..WRITE_COUNT {
                    write_atomically(path, |mut file| (0..FILE_BYTES).try_for_each(|_| file.write_all(&[writer_id])))
                        .unwrap();
                    let contents = fs::read(path).unwrap();
                    assert_eq!(contents, [contents[0]; FILE_BYTES]);
                }
            });
        }
    });
    assert_eq!(count_entries(directory.path()), 1);
}

#[test]
fn second_request_waits_and_then_shares_the_entry_or_takes_over() {
    for (does_first_succeed, expected_contents) in [(true, "first"), (false, "second")] {
        let cache = tempfile::tempdir().unwrap();
        let entry = &cache.path().join("entry");
        let (sender, receiver) = mpsc::channel();
        let progress = &ProgressCallback::new(move |progress| {
            sender.send(progress.stage).unwrap();
            ControlFlow::Continue(())
        });

        thread::scope(|scope| {
            let result = ensure_cache_entry(entry, &ProgressCallback::default(), || {
                scope.spawn(|| ensure_cache_entry(entry, progress, || create_entry(entry, "second")).unwrap());
                assert_eq!(receiver.recv_timeout(TIMEOUT), Ok(Stage::Waiting));
                if does_first_succeed { create_entry(entry, "first") } else { Err(Error::Input("injected".into())) }
            });
            assert_eq!(result.is_ok(), does_first_succeed);
        });
        assert_eq!(fs::read_to_string(entry.join("model")).unwrap(), expected_contents);
        assert_eq!(count_entries(cache.path()), 1);
    }
}

#[test]
fn wait_for_a_cache_entry_can_be_cancelled() {
    let cache = tempfile::tempdir().unwrap();
    let entry = cache.path().join("entry");
    let cancel = ProgressCallback::new(|_| ControlFlow::Break(()));

    let result = ensure_cache_entry(&entry, &cancel, || ensure_cache_entry(&entry, &cancel, || panic!("not locked")));
    assert!(matches!(result, Err(Error::Cancelled(message)) if message.contains("waiting for another process")));
}
