//! Incremental detokenization: converts generated tokens to text that can be printed immediately.

use lowbit_formats::Result;

use crate::finish::FinishReason;
use crate::options::GenerateOptions;
use crate::parser::{ChatEvent, ChatParser};
use crate::prompt::Prompt;
use crate::stop::StopStringMatcher;
use crate::tokenizer::Tokenizer;
use crate::utf8::Utf8Decoder;

/// Decodes one token at a time, buffering incomplete UTF-8 sequences and partial stop strings.
pub struct IncrementalDetokenizer(Decoder);

enum Decoder {
    Plain(Box<PlainDecoder>),
    /// Only the content of a chat response is text. Its reasoning and its tool calls cannot match a stop string.
    Chat(Box<ChatParser>),
}

struct PlainDecoder {
    tokenizer: Tokenizer,
    stop_matcher: StopStringMatcher,
    /// Whether any text, including the prompt's, precedes the next token.
    has_preceding_text: bool,
    utf8_decoder: Utf8Decoder,
}

impl IncrementalDetokenizer {
    /// Creates a detokenizer whose output ends before the first of `stop_strings` to be completed.
    ///
    /// `prompt_ids` is the text being continued, which determines whether a leading space is kept.
    pub fn new(tokenizer: &Tokenizer, prompt_ids: &[u32], stop_strings: &[String]) -> Result<Self> {
        let stop_matcher = StopStringMatcher::new(stop_strings)?;
        let first_text_token =
            prompt_ids.iter().find_map(|&id| tokenizer.decode_token(id, false).transpose()).transpose()?;
        Ok(Self(Decoder::Plain(Box::new(PlainDecoder {
            tokenizer: tokenizer.clone(),
            stop_matcher,
            has_preceding_text: first_text_token.is_some(),
            utf8_decoder: Utf8Decoder::default(),
        }))))
    }

    /// Creates the detokenizer of a request. A completion continues its prompt's text, and a chat response does not.
    pub fn from_request(tokenizer: &Tokenizer, prompt: &Prompt, options: &GenerateOptions) -> Result<Self> {
        let stop_strings = options.list_stop_strings(tokenizer)?;
        match (&options.response, prompt) {
            (Some(spec), _) => Ok(Self(Decoder::Chat(ChatParser::from_options(spec, tokenizer, options)?.into()))),
            (None, Prompt::Text(prompt_ids)) => Self::new(tokenizer, prompt_ids, &stop_strings),
            (None, Prompt::Chat(_)) => Self::new(tokenizer, &[], &stop_strings),
        }
    }

    /// Appends the token `id` and returns the text that has become final, which may be empty.
    pub fn push(&mut self, id: u32) -> Result<String> {
        match &mut self.0 {
            Decoder::Plain(decoder) => decoder.push(id),
            Decoder::Chat(parser) => parser.push_token(id).map(collect_text),
        }
    }

    /// Returns the stop string that has matched, if one has. Later tokens produce no text.
    pub fn stop_string(&self) -> Option<&str> {
        match &self.0 {
            Decoder::Plain(decoder) => decoder.stop_matcher.stop_string(),
            Decoder::Chat(parser) => parser.stop_string(),
        }
    }

    /// Returns whether a stop string has matched.
    pub fn is_stopped(&self) -> bool {
        self.stop_string().is_some()
    }

    /// Returns the buffered text after the last token. An incomplete character becomes U+FFFD.
    pub fn finish(&mut self) -> Result<String> {
        match &mut self.0 {
            Decoder::Plain(decoder) => Ok(decoder.finish()),
            Decoder::Chat(parser) => parser.finish(FinishReason::Stop).map(collect_text),
        }
    }
}

impl PlainDecoder {
    fn push(&mut self, id: u32) -> Result<String> {
        let Some(bytes) = self.tokenizer.decode_token(id, self.has_preceding_text)? else { return Ok(String::new()) };
        self.has_preceding_text = true;
        let output = self.stop_matcher.push(self.utf8_decoder.push(&bytes).as_bytes());
        Ok(String::from_utf8_lossy(&output).into_owned())
    }

    fn finish(&mut self) -> String {
        let mut output = self.stop_matcher.push(self.utf8_decoder.finish().as_bytes());
        output.extend(self.stop_matcher.finish());
        String::from_utf8_lossy(&output).into_owned()
    }
}

fn collect_text(events: Vec<ChatEvent>) -> String {
    events.into_iter().filter_map(|event| if let ChatEvent::Text(text) = event { Some(text) } else { None }).collect()
}
