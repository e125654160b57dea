//! The tokenized input of a generation request.

/// The token IDs that generation starts from. The variant determines how a leading space in the output is decoded.
#[derive(Clone, Debug)]
pub enum Prompt {
    /// Plain text, which the output continues.
    Text(Vec<u32>),
    /// A rendered chat template. The output is the assistant's response.
    Chat(Vec<u32>),
}

impl Prompt {
    /// Returns the prompt's token IDs.
    pub fn token_ids(&self) -> &[u32] {
        let (Self::Text(ids) | Self::Chat(ids)) = self;
        ids
    }
}
