//! Limits the number of connections by closing idle ones, so that they can never keep a new client waiting.
//!
//! A connection is busy from the end of a request's body to the end of its response, and idle at all other times.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::sync::oneshot;

/// It is below the usual limit of 1,024 file descriptors for a process.
const MAX_CONNECTION_COUNT: usize = 768;
/// The rest of [`MAX_CONNECTION_COUNT`] gives a new connection time to send its request before it is the oldest idle one.
pub const MAX_BUSY_COUNT: usize = 512;

/// The open connections. Clones share them.
#[derive(Clone, Default)]
pub struct ConnectionTable(Arc<Mutex<Connections>>);

#[derive(Default)]
struct Connections {
    next_id: u64,
    by_id: HashMap<u64, ConnectionState>,
}

struct ConnectionState {
    /// It is `None` while the connection is busy.
    idle_since: Option<Instant>,
    /// Dropping it tells the connection's task to close the connection.
    _close_sender: oneshot::Sender<()>,
}

/// One connection's entry in a [`ConnectionTable`], which is removed on drop.
pub struct ConnectionEntry {
    table: ConnectionTable,
    id: u64,
}

/// One request of a connection. Dropping it makes the connection idle.
pub struct RequestGuard(Arc<ConnectionEntry>);

impl ConnectionTable {
    /// Adds an idle connection, and returns its entry with a receiver that disconnects when it must be closed.
    pub fn add_connection(&self) -> (Arc<ConnectionEntry>, oneshot::Receiver<()>) {
        if self.lock().by_id.len() >= MAX_CONNECTION_COUNT {
            self.close_oldest_idle_connection();
        }

        let (close_sender, close_receiver) = oneshot::channel();
        let mut connections = self.lock();
        let id = connections.next_id;
        connections.next_id += 1;
        connections.by_id.insert(id, ConnectionState { idle_since: Some(Instant::now()), _close_sender: close_sender });
        (Arc::new(ConnectionEntry { table: self.clone(), id }), close_receiver)
    }

    /// Closes the connection that has been idle longest. Returns whether there was one.
    pub fn close_oldest_idle_connection(&self) -> bool {
        let mut connections = self.lock();
        let oldest = connections.by_id.iter().filter_map(|(&id, state)| Some((state.idle_since?, id))).min();
        oldest.and_then(|(_, id)| connections.by_id.remove(&id)).is_some()
    }

    fn lock(&self) -> MutexGuard<'_, Connections> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ConnectionEntry {
    /// Starts a request, or returns `None` if it `has_body` and [`MAX_BUSY_COUNT`] connections are busy. A request
    /// without a body is answered immediately, so it is always accepted.
    pub fn begin_request(self: &Arc<Self>, has_body: bool) -> Option<RequestGuard> {
        self.set_idle_since(Some(Instant::now()));
        let count_busy = || self.table.lock().by_id.values().filter(|state| state.idle_since.is_none()).count();
        (!has_body || count_busy() < MAX_BUSY_COUNT).then(|| RequestGuard(self.clone()))
    }

    /// Keeps the connection open until its current [`RequestGuard`] is dropped.
    pub fn mark_busy(&self) {
        self.set_idle_since(None);
    }

    fn set_idle_since(&self, idle_since: Option<Instant>) {
        if let Some(state) = self.table.lock().by_id.get_mut(&self.id) {
            state.idle_since = idle_since;
        }
    }
}

impl Drop for ConnectionEntry {
    fn drop(&mut self) {
        self.table.lock().by_id.remove(&self.id);
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        self.0.set_idle_since(Some(Instant::now()));
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    #[test]
    fn full_table_closes_only_the_oldest_idle_connection() {
        let table = ConnectionTable::default();
        let mut connections = Vec::from_iter((0..MAX_CONNECTION_COUNT).map(|_| table.add_connection()));
        let (busy_entry, _) = &connections[0];
        let _guard = busy_entry.begin_request(true).unwrap();
        busy_entry.mark_busy();

        connections.push(table.add_connection());
        let is_closed = |index: &usize| connections[*index].1.try_recv() == Err(TryRecvError::Closed);
        assert_eq!(Vec::from_iter((0..=MAX_CONNECTION_COUNT).filter(is_closed)), [1]);
    }

    #[test]
    fn busy_limit_rejects_only_requests_with_a_body_until_one_finishes() {
        let table = ConnectionTable::default();
        let mut guards = Vec::from_iter((0..MAX_BUSY_COUNT).map(|_| {
            let (entry, _) = table.add_connection();
            let guard = entry.begin_request(true).unwrap();
            entry.mark_busy();
            guard
        }));

        let (entry, _) = table.add_connection();
        assert!(entry.begin_request(true).is_none());
        assert!(entry.begin_request(false).is_some());
        guards.pop();
        assert!(entry.begin_request(true).is_some());
    }
}
