//! Runs a command under an injected fault: a kill, or a file size limit that acts as a full disk.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

const RUN_TIMEOUT: Duration = Duration::from_secs(300);
const POLL_INTERVAL: Duration = Duration::from_micros(300);
const SIGKILL: i32 = 9;
const SIGXFSZ: i32 = 25;
/// The unit of `ulimit -f` in a POSIX shell.
pub const LIMIT_BLOCK_BYTES: usize = 512;

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// `SIGKILL`, once the working directory has been seen to change `change_count` times.
    Kill { change_count: usize },
    /// `SIGXFSZ` in the middle of the write that takes a file past `block_count` blocks.
    KillDuringWrite { block_count: usize },
    /// The same limit with its signal ignored, so that the write fails as it does on a full disk.
    FullDisk { block_count: usize },
}

pub struct RunOutcome {
    /// Whether the fault ended the command. If not, the command succeeded.
    pub is_interrupted: bool,
    /// The number of times that the working directory was seen to change.
    pub change_count: usize,
}

/// Runs `command` in `working_directory`, and asserts that it either succeeds or ends as `fault` implies.
pub fn run_with_fault(command: &Command, working_directory: &Path, fault: Option<Fault>) -> RunOutcome {
    let setup = match fault {
        None | Some(Fault::Kill { .. }) => String::new(),
        Some(Fault::KillDuringWrite { block_count }) => format!("ulimit -c 0; ulimit -f {block_count};"),
        Some(Fault::FullDisk { block_count }) => format!("trap '' XFSZ; ulimit -f {block_count};"),
    };
    let mut shell = Command::new("sh");
    shell.args(["-ec", &format!("{setup} exec \"$@\""), "sh"]).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }

    let mut previous_sizes = list_file_sizes(working_directory);
    let mut change_count = 0;
    let deadline = Instant::now() + RUN_TIMEOUT;
    let mut child = shell.current_dir(working_directory).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    while child.try_wait().unwrap().is_none() {
        let sizes = list_file_sizes(working_directory);
        change_count += usize::from(sizes != previous_sizes);
        previous_sizes = sizes;
        let is_kill_due = matches!(fault, Some(Fault::Kill { change_count: kill_count }) if change_count >= kill_count);
        if is_kill_due || Instant::now() > deadline {
            child.kill().unwrap();
            assert!(is_kill_due, "{command:?} did not exit within {RUN_TIMEOUT:?}");
            break;
        }
        std::thread::sleep(POLL_INTERVAL);
    }

    let Output { status, stderr, .. } = child.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&stderr);
    let is_interrupted = match fault {
        None => false,
        Some(Fault::Kill { .. }) => status.signal() == Some(SIGKILL),
        Some(Fault::KillDuringWrite { .. }) => status.signal() == Some(SIGXFSZ),
        Some(Fault::FullDisk { .. }) => {
            let is_write_error = |line: &str| line.starts_with("error: ") && line.contains("File too large");
            status.code() == Some(1) && stderr.lines().last().is_some_and(is_write_error)
        }
    };
    assert!(is_interrupted || status.success(), "{command:?} with {fault:?}: {status}: {stderr}");
    RunOutcome { is_interrupted, change_count }
}

/// Returns the size of each file under `root`, by its relative path. Entries that vanish meanwhile are skipped.
pub fn list_file_sizes(root: &Path) -> BTreeMap<PathBuf, u64> {
    let mut sizes = BTreeMap::new();
    for entry in fs::read_dir(root).into_iter().flatten().flatten() {
        let name = PathBuf::from(entry.file_name());
        match entry.metadata() {
            Ok(metadata) if metadata.is_dir() => {
                sizes.extend(list_file_sizes(&entry.path()).into_iter().map(|(path, size)| (name.join(path), size)));
            }
            Ok(metadata) => _ = sizes.insert(name, metadata.len()),
            Err(_) => {}
        }
    }
    sizes
}
