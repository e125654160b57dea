//! A chat template with a tokenizer that has one token for each byte, so that tests can split a response anywhere.

use lowbit_text::{
    ChatEvent, ChatRequest, ChatTemplate, FinishReason, GenerateOptions, Message, PreparedChat, Tokenizer, ToolCall,
};
use serde_json::{Value, json};

use crate::support::create_model_directory;

const BYTE_COUNT: u32 = 256;
const EOS_TOKEN: &str = "</s>";

pub struct ByteModel {
    pub template: ChatTemplate,
    pub tokenizer: Tokenizer,
}

impl ByteModel {
    /// Creates a model in which `<s>`, `</s>` and each `<|tag|>` or `[TAG]` of `source` is a special token.
    pub fn new(source: &str) -> Self {
        Self::from_files(source, &[("chat_template.jinja", source)]).unwrap()
    }

    /// Creates a model from the `(name, contents)` of `files`, with the special tokens that occur in `tags`.
    pub fn from_files(tags: &str, files: &[(&str, &str)]) -> lowbit_formats::Result<Self> {
        let tokenizer_json = build_tokenizer_json(tags).to_string();
        let directory = create_model_directory(&[files, &[("tokenizer.json", &tokenizer_json)]].concat());
        Ok(Self {
            template: ChatTemplate::open(directory.path())?.unwrap(),
            tokenizer: Tokenizer::open(directory.path())?,
        })
    }

    pub fn prepare(&self, request: &ChatRequest) -> lowbit_formats::Result<PreparedChat> {
        request.prepare(&self.template, &self.tokenizer, GenerateOptions::default())
    }

    /// Returns the prompt of `request`, with the names of its special tokens.
    pub fn render(&self, request: &ChatRequest) -> String {
        self.decode(self.prepare(request).unwrap().prompt.token_ids())
    }

    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.tokenizer.encode_rendered(text).unwrap()
    }

    pub fn decode(&self, ids: &[u32]) -> String {
        String::from_utf8(ids.iter().flat_map(|&id| self.tokenizer.get_token_bytes(id).unwrap()).collect()).unwrap()
    }

    /// Parses the response `ids` one byte at a time, and checks that parsing it whole gives the same message.
    pub fn parse(&self, prepared: &PreparedChat, ids: &[u32]) -> Message {
        let mut parser = prepared.parser.clone();
        let mut events = Vec::new();
        for chunk in ids.chunk_by(|&left, &right| left < BYTE_COUNT && right < BYTE_COUNT) {
            let is_text = chunk[0] < BYTE_COUNT;
            events.extend(
                if is_text { parser.push_text(&self.decode(chunk)) } else { parser.push_token(chunk[0]) }.unwrap(),
            );
        }
        events.extend(parser.finish(FinishReason::Stop).unwrap());

        let message = collect_message(&parse_tokens(prepared, ids, FinishReason::Stop));
        assert_eq!(collect_message(&events), message, "the result depends on the chunking");
        message
    }
}

pub fn parse_tokens(prepared: &PreparedChat, ids: &[u32], reason: FinishReason) -> Vec<ChatEvent> {
    let mut parser = prepared.parser.clone();
    let mut events = Vec::from_iter(ids.iter().flat_map(|&id| parser.push_token(id).unwrap()));
    events.extend(parser.finish(reason).unwrap());
    events
}

/// Accumulates `events`, without the random IDs of the calls.
pub fn collect_message(events: &[ChatEvent]) -> Message {
    let mut message = Message::assistant("");
    events.iter().for_each(|event| message.apply_event(event));
    message.tool_calls.iter_mut().for_each(|call| call.id.clear());
    message
}

pub fn create_call(name: &str, arguments: &Value) -> ToolCall {
    ToolCall { id: String::new(), name: name.into(), arguments: arguments.to_string() }
}

/// Returns `{"name": ..., "arguments": ...}` for each call of `message`. Invalid arguments stay a string.
pub fn list_calls(message: &Message) -> Value {
    let convert_call = |call: &ToolCall| {
        let arguments = serde_json::from_str(&call.arguments).unwrap_or_else(|_| json!(call.arguments));
        json!({ "name": call.name, "arguments": arguments })
    };
    message.tool_calls.iter().map(convert_call).collect()
}

fn build_tokenizer_json(tags: &str) -> Value {
    let mut special_tokens = Vec::from_iter(list_special_tokens(tags).chain(["<s>", EOS_TOKEN]));
    special_tokens.sort_unstable();
    special_tokens.dedup();
    let added_tokens = Vec::from_iter((BYTE_COUNT..).zip(special_tokens).map(|(id, content)| {
        json!({ "id": id, "content": content, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false })
    }));

    // In GPT-2's alphabet, printable bytes stand for themselves, and the others for U+0100 onward.
    let mut substitutes = '\u{100}'..;
    let vocabulary = serde_json::Map::from_iter((0..=u8::MAX).map(|byte| {
        let is_printable = matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..);
        (if is_printable { byte.into() } else { substitutes.next().unwrap() }.to_string(), byte.into())
    }));
    let byte_level =
        json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true });
    let model = json!({ "type": "BPE", "vocab": vocabulary, "merges": [] });
    json!({ "version": "1.0", "added_tokens": added_tokens, "pre_tokenizer": byte_level, "decoder": byte_level, "model": model })
}

fn list_special_tokens(text: &str) -> impl Iterator<Item = &str> {
    text.match_indices(['<', '[']).filter_map(|(start, bracket)| {
        let length = text[start..].find(if bracket == "<" { '>' } else { ']' })?;
        let inner = &text[start + 1..start + length];
        let is_special = match bracket {
            "<" => inner.starts_with(['|', '｜']) || inner.ends_with(['|', '｜']),
            _ => {
                inner.len() > 3
                    && inner.chars().all(|character| character.is_ascii_uppercase() || "_/".contains(character))
            }
        };
        (is_special && !inner.contains([' ', '<', '\n'])).then(|| &text[start..=start + length])
    })
}
