//! Writes the safetensors file of an index.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};

use safetensors::tensor::{Metadata, TensorInfo, TensorView};

/// The header is padded with spaces to a multiple of this size, so that the data is aligned.
const HEADER_ALIGNMENT: usize = 8;

/// Writes `tensors` to `file` without copying them, since the vectors can fill most of the memory. The safetensors
/// crate does that only for a file that it creates itself.
pub fn write_index_file(
    mut file: &File,
    mut tensors: Vec<(String, TensorView)>,
    metadata: HashMap<String, String>,
) -> io::Result<()> {
    // The index holds the text of every document, so it is private whatever the umask is.
    #[cfg(unix)]
    if let Err(error) = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600)) {
        tracing::warn!(%error, "cannot restrict the index to its owner");
    }

    // Sorting by decreasing element size keeps every tensor aligned without padding.
    tensors.sort_by_key(|(_, tensor)| Reverse(tensor.dtype().bitsize()));
    let mut end = 0;
    let infos = tensors.iter().map(|(name, tensor)| {
        let start = end;
        end += tensor.data().len();
        (name.clone(), TensorInfo { dtype: tensor.dtype(), shape: tensor.shape().into(), data_offsets: (start, end) })
    });
    let header = Metadata::new(Some(metadata), infos.collect()).map_err(io::Error::other)?;

    // The keys are sorted, because the order of a `HashMap` differs between runs.
    let mut header = serde_json::to_value(header)?;
    header.sort_all_objects();
    let mut json = serde_json::to_vec(&header)?;
    json.resize(json.len().next_multiple_of(HEADER_ALIGNMENT), b' ');

    file.write_all(&(json.len() as u64).to_le_bytes())?;
    file.write_all(&json)?;
    tensors.iter().try_for_each(|(_, tensor)| file.write_all(tensor.data()))
}
