//! The queue of requests that are not in the batch, in which submissions take turns.

use std::collections::VecDeque;

use super::request::Request;

#[derive(Default)]
pub struct WaitingQueue {
    /// A submission moves to the back each time that one of its requests is admitted.
    submissions: VecDeque<QueuedSubmission>,
}

struct QueuedSubmission {
    id: u64,
    /// Preempted requests, followed by those that have not started. It is never empty.
    requests: VecDeque<Request>,
    /// The number of leading `requests` that cannot be admitted in the current round.
    skipped_count: usize,
}

/// The next request of one submission. It is invalidated by any change to the queue.
#[derive(Clone, Copy)]
pub struct Candidate {
    submission_index: usize,
}

impl WaitingQueue {
    pub fn is_empty(&self) -> bool {
        self.submissions.is_empty()
    }

    /// Appends the `requests` of a new submission.
    pub fn push_submission(&mut self, requests: Vec<Request>) {
        if let Some(id) = requests.first().map(|request| request.submission.id) {
            self.submissions.push_back(QueuedSubmission { id, requests: requests.into(), skipped_count: 0 });
        }
    }

    /// Inserts a preempted `request` before the others of its submission.
    pub fn push_preempted(&mut self, request: Request) {
        let id = request.submission.id;
        match self.submissions.iter_mut().find(|submission| submission.id == id) {
            Some(submission) => submission.requests.push_front(request),
            None => self.submissions.push_front(QueuedSubmission { id, requests: [request].into(), skipped_count: 0 }),
        }
    }

    /// Removes the cancelled requests, and returns their number.
    pub fn remove_cancelled_requests(&mut self) -> usize {
        let mut cancelled_count = 0;
        self.submissions.retain_mut(|QueuedSubmission { requests, .. }| {
            let initial_count = requests.len();
            requests.retain(|request| !request.is_cancelled());
            cancelled_count += initial_count - requests.len();
            !requests.is_empty()
        });
        cancelled_count
    }

    /// Makes every request a candidate again, except those of submissions whose caller is behind in reading events.
    pub fn begin_admission_round(&mut self) {
        for QueuedSubmission { requests, skipped_count, .. } in &mut self.submissions {
            *skipped_count = if requests.iter().all(Request::can_resume) { 0 } else { requests.len() };
        }
    }

    /// Returns the next request of the submission with the fewest running requests. On a tie, it is the submission
    /// that has waited longest. `count_running` takes a submission's ID.
    pub fn select_candidate(&self, count_running: impl Fn(u64) -> usize) -> Option<Candidate> {
        self.submissions
            .iter()
            .enumerate()
            .filter(|(_, submission)| submission.skipped_count < submission.requests.len())
            .min_by_key(|(_, submission)| count_running(submission.id))
            .map(|(submission_index, _)| Candidate { submission_index })
    }

    pub fn get_request_mut(&mut self, candidate: Candidate) -> &mut Request {
        let submission = &mut self.submissions[candidate.submission_index];
        &mut submission.requests[submission.skipped_count]
    }

    /// Leaves `candidate` queued for the rest of the round.
    pub fn skip_request(&mut self, candidate: Candidate) {
        self.submissions[candidate.submission_index].skipped_count += 1;
    }

    /// Removes `candidate`, and moves the rest of its submission to the back.
    pub fn take_request(&mut self, candidate: Candidate) -> Request {
        let mut submission = self.submissions.remove(candidate.submission_index).expect("the candidate is queued");
        let request = submission.requests.remove(submission.skipped_count).expect("the candidate is queued");
        if !submission.requests.is_empty() {
            self.submissions.push_back(submission);
        }
        request
    }
}
