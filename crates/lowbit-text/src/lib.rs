//! The device-independent text side of generation: tokenizers, chat templates, sampling, stop strings, constrained
//! decoding and tool-call parsing.

#![forbid(unsafe_code)]

mod byte_symbols;
mod chat;
mod config;
mod detokenizer;
mod finish;
mod format;
mod generation_config;
mod gguf;
mod grammar;
mod key_table;
mod options;
mod overrides;
mod parser;
mod prompt;
mod range;
mod sampling;
mod stop;
mod tokenizer;
mod tools;
mod utf8;
mod vocabulary_file;

pub use chat::{
    ChatRequest, ChatTemplate, Message, OpenAiMessage, OpenAiToolCall, PreparedChat, ReasoningEffort, ToolCall,
};
pub use detokenizer::IncrementalDetokenizer;
pub use finish::FinishReason;
pub use format::{
    ArgumentFormat, ChatFormat, Delimiters, JsonType, Pattern, PatternPart, ResponseSchema, ResponseSpec,
    ResponseStart, TaggedArguments, ToolCallFormat,
};
pub use generation_config::GenerationConfig;
pub use grammar::{CompiledGrammar, GRAMMAR_STACK_BYTES, Grammar, GrammarMatcher, TokenMask, Verdict};
pub use options::GenerateOptions;
pub use overrides::{GenerateOverrides, OneOrMany};
pub use parser::{ChatEvent, ChatFinish, ChatParser};
pub use prompt::Prompt;
pub use sampling::{RequestSampler, Sampler, SamplingParams, StoppingCriteria};
pub use stop::StopStringMatcher;
pub use tokenizer::Tokenizer;
pub use tools::{FunctionDefinition, ToolChoice, ToolConfig};
pub use vocabulary_file::find_tokenizer_file;
