//! Predicts where the prompt of a conversation's next turn diverges from the current prompt.
//!
//! Many templates render earlier turns without their reasoning, and so also without the `<think>` that ended the
//! generation prompt. A recurrent layer can resume at that position only if it has a snapshot there.

use lowbit_formats::Result;

use super::conversation::Conversation;
use super::message::Message;
use super::template::AnalyzedTemplate;

const PLACEHOLDER_CONTENT: &str = "x";

impl Conversation<'_> {
    /// Returns the number of tokens at the end of `prompt`, this conversation's rendering, that the template renders
    /// differently once a response and another user message follow.
    pub fn count_rewritten_tokens(&self, template: &AnalyzedTemplate, prompt: &str) -> Result<usize> {
        if self.continues_final_message {
            return Ok(0);
        }
        let next_turn = [Message::assistant(PLACEHOLDER_CONTENT), Message::user(PLACEHOLDER_CONTENT)];
        let messages = [self.messages, &next_turn].concat();
        let next_conversation = Conversation { messages: &messages, variables: self.variables.clone(), ..*self };
        let next_prompt = match next_conversation.render(template) {
            Ok(next_prompt) => next_prompt,
            Err(error) => {
                tracing::debug!(%error, "the chat template rejects a next turn; assuming that it keeps the prompt");
                return Ok(0);
            }
        };

        // No token spans the start of a control token, so only the text from the last common one is tokenized.
        let common_length = count_common_prefix(prompt.as_bytes(), next_prompt.as_bytes());
        let control_tokens = &template.control_tokens;
        let tail_offset = control_tokens.find_last_offset(&prompt.as_bytes()[..common_length]).unwrap_or(0);
        let tail_ids = control_tokens.encode_rendered(&prompt[tail_offset..])?;
        let next_tail_ids = control_tokens.encode_rendered(&next_prompt[tail_offset..])?;
        Ok(tail_ids.len() - count_common_prefix(&tail_ids, &next_tail_ids))
    }
}

fn count_common_prefix<T: PartialEq>(first: &[T], second: &[T]) -> usize {
    first.iter().zip(second).take_while(|(first, second)| first == second).count()
}
