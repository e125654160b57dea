//! Maps tensor names between a text-only checkpoint and one that nests the decoder in another module.

use lowbit_formats::Checkpoint;

/// The prefix of the decoder's tensors in a family's table.
const DECODER_PREFIX: &str = "model.";

/// The prefixes that published checkpoints use instead. A prefix precedes any other that it starts with.
const NESTED_PREFIXES: [TensorPrefixes; 5] = [
    TensorPrefixes { decoder: "model.language_model.model.", head: "" },
    TensorPrefixes { decoder: "model.language_model.", head: "" },
    TensorPrefixes { decoder: "language_model.model.", head: "language_model." },
    TensorPrefixes { decoder: "language_model.backbone.", head: "language_model." },
    TensorPrefixes { decoder: "backbone.", head: "" },
];

/// The prefixes of a checkpoint's tensor names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorPrefixes {
    /// The replacement for [`DECODER_PREFIX`].
    decoder: &'static str,
    /// The prefix of the modules outside the decoder, such as the LM head.
    head: &'static str,
}

impl TensorPrefixes {
    /// The prefixes of a checkpoint that has the table's own names.
    pub const PLAIN: Self = Self { decoder: DECODER_PREFIX, head: "" };

    /// Returns the prefixes under which `checkpoint` stores its decoder layers.
    pub fn detect(checkpoint: &Checkpoint) -> Self {
        let has_layers = |prefixes: &Self| {
            let layer_prefix = format!("{}layers.", prefixes.decoder);
            checkpoint.tensor_names().any(|name| name.starts_with(&layer_prefix))
        };
        NESTED_PREFIXES.into_iter().find(has_layers).unwrap_or(Self::PLAIN)
    }

    /// Converts a name in the family's table to the name in the checkpoint.
    pub fn to_stored_name(self, name: &str) -> String {
        match name.strip_prefix(DECODER_PREFIX) {
            Some(suffix) => format!("{}{suffix}", self.decoder),
            None => format!("{}{name}", self.head),
        }
    }

    /// The inverse of [`Self::to_stored_name`]. A name that has neither prefix is returned unchanged.
    pub fn to_table_name(self, stored_name: &str) -> String {
        match stored_name.strip_prefix(self.decoder) {
            Some(suffix) => format!("{DECODER_PREFIX}{suffix}"),
            None => stored_name.strip_prefix(self.head).unwrap_or(stored_name).into(),
        }
    }
}
