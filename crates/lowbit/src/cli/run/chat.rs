//! The interactive chat loop.

use std::sync::atomic::Ordering;

use super::chat_input::ChatInput;
use super::response::{INTERRUPTED, print_truncation_note, read_response};
use crate::cli::terminal;
use crate::{Backend, ChatRequest, Error, GenerateOptions, Message, Model, Result, Session};

/// Answers each line of standard input until end of file. `request` holds the system prompt, if there is one.
pub fn run_chat(model: &Model<impl Backend>, mut request: ChatRequest, options: &GenerateOptions) -> Result<()> {
    // A model without a usable tokenizer is rejected before the user types anything.
    model.tokenizer()?;
    let mut input = ChatInput::open()?;
    let is_interactive = input.is_interactive();
    if is_interactive {
        ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))
            .map_err(|error| Error::Runtime(format!("cannot install a Ctrl-C handler: {error}")))?;
        terminal::print_note("/clear resets the conversation, Ctrl-C cancels an answer, and Ctrl-D or /exit quits.");
    }

    let mut session = model.session();
    let system_message_count = request.messages.len();
    loop {
        let Some(line) = input.read_line()? else { return Ok(()) };
        match line.trim() {
            "" => {}
            "/exit" => return Ok(()),
            "/clear" => request.messages.truncate(system_message_count),
            _ => {
                request.messages.push(Message::user(line));
                match print_response(&mut session, &request, options) {
                    Ok(response) => request.messages.push(response),
                    Err(error @ Error::ContextExceeded { .. }) if is_interactive => {
                        terminal::print_note(format_args!("{error}; /clear resets the conversation"));
                        request.messages.pop();
                    }
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

fn print_response(
    session: &mut Session<impl Backend>,
    request: &ChatRequest,
    options: &GenerateOptions,
) -> Result<Message> {
    let mut chat = session.chat(request, options)?;
    let response = read_response(std::iter::from_fn(|| chat.parse_next_token()), true)?;
    print_truncation_note(chat.generation().finish_reason());
    Ok(response.message)
}
