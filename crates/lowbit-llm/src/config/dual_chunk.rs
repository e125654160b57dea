//! Reads `dual_chunk_attention_config`, which extends the context of some Qwen models.

use lowbit_formats::{ConfigReader, Result};
use serde_json::{Map, Value};

const CONFIG_KEY: &str = "dual_chunk_attention_config";

/// Returns the length up to which dual chunk attention equals ordinary attention, or `None` if the model has none.
///
/// With `chunk_length = chunk_size - local_size`, a key's RoPE position is taken modulo `chunk_length`. A query in the
/// second chunk keeps its true distance to the keys of the first, up to position `chunk_size`. Beyond
/// `original_max_position_embeddings`, attention scores are also scaled.
pub fn read_dual_chunk_context_limit(model_reader: ConfigReader) -> Result<Option<usize>> {
    let Some(values) = model_reader.get::<Map<String, Value>>(CONFIG_KEY)? else { return Ok(None) };
    let reader = ConfigReader { values: &values, ..model_reader };
    let chunk_size = reader.get_size("chunk_size")?;
    let local_size = reader.get::<usize>("local_size")?;
    let Some((chunk_size, local_size)) = chunk_size.zip(local_size).filter(|(chunk, local)| local < chunk) else {
        return Err(
            reader.make_error(format!("{CONFIG_KEY} needs a chunk_size, and a local_size that is less than it"))
        );
    };

    let original_length = reader.get::<usize>("original_max_position_embeddings")?.filter(|&length| length > 0);
    Ok(Some(chunk_size.min(2 * (chunk_size - local_size)).min(original_length.unwrap_or(usize::MAX))))
}
