//! The iterator over a generation's text.

use lowbit::{ChatEvent, ChatParser, Engine, Event, EventReceiver, Message};
use pyo3::prelude::*;

use crate::chat::format_message;
use crate::error::to_python_error;
use crate::worker::SIGNAL_POLL_INTERVAL;

/// An iterator over chunks of text as they are generated.
#[pyclass(module = "lowbit")]
pub struct Stream {
    receiver: Option<EventReceiver>,
    parser: Option<ChatParser>,
    message: Message,
    finish_reason: Option<&'static str>,
}

#[pymethods]
impl Stream {
    fn __iter__(this: PyRef<Self>) -> PyRef<Self> {
        this
    }

    fn __next__(&mut self, py: Python) -> PyResult<Option<String>> {
        // An error or Ctrl-C drops the receiver, which cancels the request.
        let Some(receiver) = self.receiver.take() else { return Ok(None) };
        loop {
            py.check_signals()?;
            let event = py.detach(|| receiver.recv_timeout(SIGNAL_POLL_INTERVAL)).ok();
            match event.transpose().map_err(to_python_error)? {
                Some(Event::Token(token)) => {
                    let events = self.parser.as_mut().map(|parser| parser.push_token(token.id));
                    self.apply_events(events.unwrap_or_else(|| Ok(vec![ChatEvent::Text(token.text.clone())])))?;
                    if !token.text.is_empty() {
                        self.receiver = Some(receiver);
                        return Ok(Some(token.text));
                    }
                }
                Some(Event::Finished(reason, _)) => {
                    self.finish_reason = Some(reason.as_openai_str());
                    if let Some(mut parser) = self.parser.take() {
                        self.apply_events(parser.finish(reason))?;
                    }
                    return Ok(None);
                }
                None if receiver.is_disconnected() && receiver.is_empty() => {
                    return Err(to_python_error(Engine::make_stopped_error()));
                }
                Some(Event::PromptLogprobs(_)) | None => {}
            }
        }
    }

    /// `"stop"`, `"length"` or `"tool_calls"` once generation has finished, and `None` before that.
    #[getter]
    fn finish_reason(&self) -> Option<&str> {
        self.finish_reason
    }

    /// The response so far, with its reasoning and its tool calls.
    #[getter]
    pub fn message<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        Ok(pythonize::pythonize(py, &format_message(&self.message))?)
    }
}

impl Stream {
    /// Without `parser`, the response has only content.
    pub fn new(receiver: EventReceiver, parser: Option<ChatParser>) -> Self {
        Self { receiver: Some(receiver), parser, message: Message::assistant(""), finish_reason: None }
    }

    fn apply_events(&mut self, events: lowbit::Result<Vec<ChatEvent>>) -> PyResult<()> {
        for event in events.map_err(to_python_error)? {
            self.message.apply_event(&event);
            if let ChatEvent::Finish(finish) = event {
                self.finish_reason = Some(finish.as_openai_str());
            }
        }
        Ok(())
    }

    /// Waits for the generation to finish, and returns its whole text.
    pub fn collect_text(&mut self, py: Python) -> PyResult<String> {
        std::iter::from_fn(|| self.__next__(py).transpose()).collect()
    }
}
