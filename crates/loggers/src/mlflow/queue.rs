//! The bounded queue between the training loop and the thread that talks to the server.

use std::collections::VecDeque;
use std::iter;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use fulmen_core::logger::{Image, Status};

use super::limits::MOST_METRICS;

const MOST_BYTES: usize = 64 << 20;
/// How long the worker lets metrics gather, so that fast steps share a request.
const BATCH_DELAY: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) enum Message {
    Resumed(u64),
    Params(Vec<(String, String)>),
    Scalars(Scalars),
    Artifact { step: u64, name: String, content: Content },
}

#[derive(Debug)]
pub(super) struct Scalars {
    pub(super) step: u64,
    pub(super) time: u64,
    pub(super) values: Vec<(String, f64)>,
}

#[derive(Debug)]
pub(super) enum Content {
    Text(String),
    Image(Image),
}

impl Message {
    /// Roughly the memory that it holds.
    fn bytes(&self) -> usize {
        const ENTRY: usize = 48;
        let held = match self {
            Self::Resumed(_) => 0,
            Self::Params(params) => params.iter().map(|(name, text)| ENTRY + name.len() + text.len()).sum(),
            Self::Scalars(scalars) => scalars.values.iter().map(|(name, _)| ENTRY + name.len()).sum(),
            Self::Artifact { content: Content::Text(text), .. } => text.len(),
            Self::Artifact { content: Content::Image(image), .. } => image.pixels().len(),
        };
        size_of::<Self>() + held
    }
}

pub(super) enum Next {
    Send(Vec<Message>),
    End(Status),
    Abandon,
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Debug, Default)]
struct State {
    messages: VecDeque<Message>,
    bytes: usize,
    has_overflowed: bool,
    ending: Option<Status>,
    /// The logger or the worker has quit, so the other need not go on.
    is_abandoned: bool,
}

impl Queue {
    /// Never blocks: a message that does not fit is dropped.
    pub(super) fn push(&self, message: Message) {
        let (bytes, mut state) = (message.bytes(), self.lock());
        if state.is_abandoned {
            return;
        }
        if state.bytes + bytes <= MOST_BYTES {
            state.bytes += bytes;
            state.messages.push_back(message);
        } else if !std::mem::replace(&mut state.has_overflowed, true) {
            tracing::warn!("the queue for MLflow is full; values are dropped until the server catches up");
        }
    }

    /// Asks the worker to send what is left and end the run. Returns whether it finished in time.
    pub(super) fn finish(&self, status: Status, timeout: Duration) -> bool {
        self.lock().ending = Some(status);
        self.changed.notify_all();
        self.wait(timeout, |state| state.is_abandoned).is_abandoned
    }

    pub(super) fn abandon(&self) {
        *self.lock() = State { is_abandoned: true, ..State::default() };
        self.changed.notify_all();
    }

    /// Pauses before a retry, and returns whether to make it. The end of the run cuts a pause short.
    pub(super) fn pause(&self, time: Duration) -> bool {
        let was_ending = self.lock().ending.is_some();
        let time = if was_ending { time.min(BATCH_DELAY) } else { time };
        !self.wait(time, |state| state.is_abandoned || state.ending.is_some() != was_ending).is_abandoned
    }

    /// The worker's next job, after a short wait if little is queued. A `Send` may be empty.
    pub(super) fn next(&self) -> Next {
        let is_urgent = |state: &State| state.ending.is_some() || state.messages.len() >= MOST_METRICS;
        let mut state = self.wait(BATCH_DELAY, |state| state.is_abandoned || is_urgent(state));
        match state.ending {
            _ if state.is_abandoned => Next::Abandon,
            Some(status) if state.messages.is_empty() => Next::End(status),
            _ => {
                let messages: Vec<_> =
                    iter::from_fn(|| state.messages.pop_front()).take(MOST_METRICS).collect();
                state.bytes -= messages.iter().map(Message::bytes).sum::<usize>();
                Next::Send(messages)
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn wait(&self, timeout: Duration, is_over: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.changed.wait_timeout_while(self.lock(), timeout, |state| !is_over(state));
        waited.unwrap_or_else(PoisonError::into_inner).0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_drops_new_messages_until_it_is_read() {
        let queue = Queue::default();
        let content = || Content::Text("x".repeat(MOST_BYTES / 4));
        let push = |step| queue.push(Message::Artifact { step, name: String::new(), content: content() });
        let steps = || {
            let Next::Send(messages) = queue.next() else { panic!("the run has not ended") };
            let step = |message| if let Message::Artifact { step, .. } = message { step } else { 0 };
            messages.into_iter().map(step).collect::<Vec<_>>()
        };
        (1..=6).for_each(push);
        assert_eq!(steps(), [1, 2, 3]);
        push(7);
        assert_eq!(steps(), [7]);
    }
}
