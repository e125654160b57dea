//! Reads the turns of a chat from standard input.

use std::io::{self, IsTerminal, Stdin};

use lowbit_formats::InFile;
use lowbit_formats::files::MAX_TEXT_BYTES;
use lowbit_formats::text::TextReader;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::Result;

const INPUT_NAME: &str = "standard input";

pub enum ChatInput {
    /// A terminal, with line editing and history.
    Terminal(Box<DefaultEditor>),
    /// A file or a pipe, which is decoded like any other text.
    Stream(TextReader<Stdin>),
}

impl ChatInput {
    pub fn open() -> Result<Self> {
        if !io::stdin().is_terminal() {
            return Ok(Self::Stream(TextReader::new(io::stdin(), INPUT_NAME, MAX_TEXT_BYTES)));
        }
        let config = rustyline::Config::builder().auto_add_history(true).build();
        Ok(Self::Terminal(DefaultEditor::with_config(config).in_file(INPUT_NAME)?.into()))
    }

    pub fn is_interactive(&self) -> bool {
        matches!(self, Self::Terminal(_))
    }

    /// Returns the next line, or `None` at the end of the input. Ctrl-C discards the line, and returns an empty one.
    pub fn read_line(&mut self) -> Result<Option<String>> {
        match self {
            Self::Stream(reader) => reader.read_line(),
            Self::Terminal(editor) => match editor.readline("> ") {
                Err(ReadlineError::Interrupted) => Ok(Some(String::new())),
                Err(ReadlineError::Eof) => Ok(None),
                result => result.map(Some).in_file(INPUT_NAME),
            },
        }
    }
}
