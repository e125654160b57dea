//! The index of a sharded safetensors checkpoint.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::files::read_optional_json;
use crate::{Error, Result};

/// The file that maps each tensor to its shard.
pub const INDEX_FILE: &str = "model.safetensors.index.json";

/// The top-level modules in which multimodal models encode images, video and audio.
const MEDIA_MODULES: [&str; 13] = [
    "audio_tower",
    "embed_audio",
    "embed_vision",
    "mm_projector",
    "multi_modal_projector",
    "perception_emb_norm",
    "vision_adapter",
    "vision_embedder",
    "vision_encoder",
    "vision_model",
    "vision_projection",
    "vision_tower",
    "visual",
];

/// Returns whether the tensor `name` belongs to a vision or audio encoder, which a text model does not read.
pub fn is_media_tensor(name: &str) -> bool {
    let name = name.strip_prefix("model.").unwrap_or(name);
    // Some fine-tuning tools nest the encoder in the language model.
    let name = name.strip_prefix("language_model.").unwrap_or(name);
    name.split_once('.').is_some_and(|(module, _)| MEDIA_MODULES.contains(&module))
}

/// The contents of [`INDEX_FILE`], without [media tensors](is_media_tensor). A shard with only those is not needed.
#[derive(Deserialize)]
pub struct ShardIndex {
    /// The shard file name for each tensor name.
    pub weight_map: BTreeMap<String, String>,
}

impl ShardIndex {
    /// Reads the index in `model_directory`, if there is one. A shard path that could escape the directory is an error.
    pub fn read(model_directory: &Path) -> Result<Option<Self>> {
        let path = model_directory.join(INDEX_FILE);
        let mut index: Option<Self> = read_optional_json(&path)?;
        if let Some(index) = &mut index {
            index.weight_map.retain(|name, _| !is_media_tensor(name));
        }
        let mut shard_names = index.iter().flat_map(|index| index.weight_map.values());
        match shard_names.find(|&name| Path::new(name).file_name() != Some(name.as_ref())) {
            Some(name) => Err(Error::file(path, format!("the shard {name:?} must be a file name without a directory"))),
            None => Ok(index),
        }
    }
}
