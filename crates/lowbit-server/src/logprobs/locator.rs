//! Finds the bytes that each token adds to a text, and where they start.

use lowbit_formats::Result;
use lowbit_text::Tokenizer;

/// A token at one position of a text.
#[derive(Clone, Copy)]
pub struct LocatedToken {
    pub id: u32,
    /// The index of the character that contains the token's first byte.
    pub text_offset: usize,
    /// A SentencePiece token loses its leading space at the start of a text.
    has_preceding_text: bool,
}

impl LocatedToken {
    /// Returns the bytes that the token `id` has at this position. A special token gives its name.
    pub fn decode_candidate(&self, tokenizer: &Tokenizer, id: u32) -> Result<Vec<u8>> {
        tokenizer.decode_token(id, self.has_preceding_text)?.map_or_else(|| tokenizer.get_token_bytes(id), Ok)
    }
}

/// Follows a text as tokens are appended. As in the detokenizer, each invalid UTF-8 sequence is one character.
#[derive(Clone, Default)]
pub struct TokenLocator {
    has_preceding_text: bool,
    character_count: usize,
    /// The bytes of the last character, which the next token may complete.
    last_character: Vec<u8>,
}

impl TokenLocator {
    /// Creates a locator for a text that continues `prompt_ids`, and whose first character is at `text_offset`.
    pub fn after_prompt(tokenizer: &Tokenizer, prompt_ids: &[u32], text_offset: usize) -> Result<Self> {
        let first_text = prompt_ids.iter().find_map(|&id| tokenizer.decode_token(id, false).transpose()).transpose()?;
        Ok(Self { has_preceding_text: first_text.is_some(), character_count: text_offset, last_character: Vec::new() })
    }

    /// Appends the token `id`, and returns it with the bytes that it adds. A special token adds its name if
    /// `shows_special_token`, and otherwise nothing.
    pub fn push_token(
        &mut self,
        tokenizer: &Tokenizer,
        id: u32,
        shows_special_token: bool,
    ) -> Result<(LocatedToken, Vec<u8>)> {
        let mut token =
            LocatedToken { id, text_offset: self.character_count, has_preceding_text: self.has_preceding_text };
        let bytes = match tokenizer.decode_token(id, self.has_preceding_text)? {
            Some(bytes) => bytes,
            None if shows_special_token => tokenizer.get_token_bytes(id)?,
            None => return Ok((token, Vec::new())),
        };

        self.has_preceding_text = true;
        if let Some((&first_byte, other_bytes)) = bytes.split_first() {
            self.push_byte(first_byte);
            token.text_offset = self.character_count - 1;
            other_bytes.iter().for_each(|&byte| self.push_byte(byte));
        }
        Ok((token, bytes))
    }

    fn push_byte(&mut self, byte: u8) {
        self.last_character.push(byte);
        let continues_character =
            self.last_character.len() > 1 && String::from_utf8_lossy(&self.last_character).chars().count() == 1;
        if !continues_character {
            self.last_character.drain(..self.last_character.len() - 1);
            self.character_count += 1;
        }
    }
}
