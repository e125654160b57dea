//! The raw checkpoint layout: one line of JSON, `[state, [buffer lengths]]`, then the buffers as native-endian `f32`s.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::path::Path;
use std::time::Instant;

use lowbit_formats::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::file::ResumeCheckpoint;

/// The contents of a checkpoint in the raw layout.
#[derive(Debug, Default, PartialEq)]
pub struct SavedState<T> {
    /// The value that is stored as JSON.
    pub state: T,
    /// The buffers, in the order in which they were saved.
    pub buffers: Vec<Vec<f32>>,
}

impl ResumeCheckpoint {
    /// Atomically replaces the checkpoint with `state` and `buffers`.
    pub fn save_state(&mut self, state: &impl Serialize, buffers: &[&[f32]]) -> Result<()> {
        self.save_state_after_sync(|| Ok(()), state, buffers)
    }

    /// Calls `sync_output`, which must flush to disk all output that `state` records as written, and then saves.
    ///
    /// The duration of both steps determines when the next save is due.
    pub fn save_state_after_sync(
        &mut self,
        sync_output: impl FnOnce() -> Result<()>,
        state: &impl Serialize,
        buffers: &[&[f32]],
    ) -> Result<()> {
        let start_time = Instant::now();
        sync_output()?;

        self.write_file(start_time, |file| write_checkpoint(file, state, buffers))
    }

    /// Returns the last saved state, or the default state and no buffers if nothing has been saved.
    pub fn load_state<T: DeserializeOwned + Default>(&self) -> Result<SavedState<T>> {
        Ok(self.read_file(read_checkpoint)?.unwrap_or_default())
    }
}

fn write_checkpoint(mut file: &File, state: &impl Serialize, buffers: &[&[f32]]) -> io::Result<()> {
    let buffer_lengths = Vec::from_iter(buffers.iter().map(|buffer| buffer.len()));
    let header = serde_json::to_string(&(state, buffer_lengths))? + "\n";

    file.write_all(header.as_bytes())?;
    buffers.iter().try_for_each(|buffer| file.write_all(bytemuck::cast_slice(buffer)))
}

fn read_checkpoint<T: DeserializeOwned>(path: &Path) -> io::Result<SavedState<T>> {
    let file = File::open(path)?;
    let file_bytes = file.metadata()?.len();
    let mut reader = BufReader::new(file);
    let mut header = String::new();
    reader.read_line(&mut header)?;
    let (state, buffer_lengths): (T, Vec<usize>) = serde_json::from_str(&header)?;

    // The size is checked before allocating, and in u128 so that corrupt lengths cannot overflow.
    let value_count: u128 = buffer_lengths.iter().map(|&length| length as u128).sum();
    let expected_bytes = header.len() as u128 + value_count * size_of::<f32>() as u128;
    if expected_bytes != file_bytes.into() {
        let message = format!("expected {expected_bytes} bytes, but the file has {file_bytes}");
        return Err(io::Error::new(ErrorKind::InvalidData, message));
    }

    let mut buffers = Vec::from_iter(buffer_lengths.into_iter().map(|length| vec![0.0; length]));
    for buffer in &mut buffers {
        reader.read_exact(bytemuck::cast_slice_mut(buffer))?;
    }
    Ok(SavedState { state, buffers })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn state_round_trips_in_the_stored_format() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("state");
        let mut checkpoint = ResumeCheckpoint::new(path.clone());
        assert_eq!(checkpoint.load_state::<u32>().unwrap(), SavedState::default());

        checkpoint.save_state(&7, &[&[1.5], &[]]).unwrap();
        assert_eq!(fs::read(&path).unwrap(), [&b"[7,[1,0]]\n"[..], &1.5f32.to_ne_bytes()].concat());
        assert_eq!(checkpoint.load_state().unwrap(), SavedState { state: 7, buffers: vec![vec![1.5], vec![]] });
    }

    #[test]
    fn truncated_checkpoint_is_rejected() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("state");
        fs::write(&path, "[7,[1]]\n").unwrap();

        let error = ResumeCheckpoint::new(path).load_state::<u32>().unwrap_err();
        assert!(error.to_string().contains("expected 12 bytes, but the file has 8"), "{error}");
    }
}
