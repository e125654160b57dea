//! Chooses the positions in a prompt at which later requests are likely to resume.

use lowbit_compute::{Device, PAGE_TOKENS};

use super::request::RequestState;
use crate::state::{ROLLBACK_TOKENS, Sequence};

/// Without a known branch, a recurrent model snapshots the last multiple of this that is at least as many tokens before
/// the end of the prompt. That serves a second question about the same document.
const SNAPSHOT_STRIDE: usize = 256;
/// A branch that saves fewer tokens than this is not worth a recurrent state. Unrelated prompts often share a few.
const MIN_BRANCH_TOKENS: usize = PAGE_TOKENS;

/// Adds the snapshots for `request` to `sequence`, which has been restored to a prefix of its prompt:
///
/// - `branch_position`, where `request` diverges from cached sequences. This is the end of a shared system prompt or
///   of the previous turn, where other requests are likely to diverge too.
/// - The end of the prompt, where a regenerated or rewritten response diverges.
/// - The position where the next turn diverges, if the chat template rewrites the end of the prompt.
pub fn add_request_snapshots<D: Device>(sequence: &mut Sequence<D>, request: &RequestState, branch_position: usize) {
    let prompt_length = request.usage.prompt_token_count;
    let next_turn_position = prompt_length.saturating_sub(request.rewritten_token_count);
    if !sequence.has_recurrent_state() {
        // A sliding window can also resume shortly before each snapshot.
        sequence.add_snapshot(branch_position);
        sequence.add_snapshot(prompt_length);
        if request.rewritten_token_count > ROLLBACK_TOKENS {
            sequence.add_snapshot(next_turn_position);
        }
        return;
    }

    let cached_count = sequence.token_ids().len();
    let stride_position = prompt_length.saturating_sub(SNAPSHOT_STRIDE) / SNAPSHOT_STRIDE * SNAPSHOT_STRIDE;
    let has_new_branch = branch_position >= cached_count + MIN_BRANCH_TOKENS;
    let resume_position = stride_position.max(cached_count).min(prompt_length);
    sequence.add_snapshot(if has_new_branch { branch_position } else { resume_position });
    // A repeated prompt runs its last token again, for its logits.
    sequence.add_snapshot(prompt_length - 1);
    sequence.add_snapshot(next_turn_position);
}
