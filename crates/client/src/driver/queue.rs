//! Which keys are to run, and when. A key is queued at most once, so the objects that exist bound the queue.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::Failure;
use crate::Key;

#[derive(Clone, Default)]
pub struct Queue(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    pushed: Notify,
}

#[derive(Default)]
struct State {
    entries: HashMap<Key, Entry>,
    ready: VecDeque<Key>,
    deadlines: BTreeSet<(Instant, Key)>,
}

#[derive(Default)]
struct Entry {
    is_wanted: bool,
    is_running: bool,
    deadline: Option<Instant>,
    history: History,
}

/// What one run of a key leaves to the next.
#[derive(Default)]
pub(super) struct History {
    pub failures: u32,
    pub last_failure: Option<Box<Failure>>,
}

impl Queue {
    pub fn push(&self, key: Key) {
        if self.0.state.lock().want(key) {
            self.0.pushed.notify_one();
        }
    }

    pub fn extend(&self, keys: impl IntoIterator<Item = Key>) {
        keys.into_iter().for_each(|key| self.push(key));
    }

    /// Waits for a key that is due and not running. Safe to cancel.
    pub(super) async fn next(&self) -> (Key, History) {
        loop {
            let earliest = {
                let mut state = self.0.state.lock();
                if let Some(next) = state.start(Instant::now()) {
                    return next;
                }
                state.deadlines.first().map(|(deadline, _)| *deadline)
            };
            match earliest {
                Some(deadline) => drop(tokio::time::timeout_at(deadline, self.0.pushed.notified()).await),
                None => self.0.pushed.notified().await,
            }
        }
    }

    pub(super) fn finish(&self, key: Key, history: History, deadline: Option<Instant>) {
        let mut state = self.0.state.lock();
        let is_wanted = state.entries.remove(&key).is_some_and(|entry| entry.is_wanted);
        let deadline = deadline.filter(|_| !is_wanted);
        if is_wanted {
            state.ready.push_back(key.clone());
        } else if let Some(deadline) = deadline {
            state.deadlines.insert((deadline, key.clone()));
        } else {
            return;
        }
        state.entries.insert(key, Entry { is_wanted, is_running: false, deadline, history });
    }
}

impl State {
    /// Whether the key became ready.
    fn want(&mut self, key: Key) -> bool {
        let entry = self.entries.entry(key.clone()).or_default();
        if std::mem::replace(&mut entry.is_wanted, true) || entry.is_running {
            return false;
        }
        if let Some(deadline) = entry.deadline.take() {
            self.deadlines.remove(&(deadline, key.clone()));
        }
        self.ready.push_back(key);
        true
    }

    fn start(&mut self, now: Instant) -> Option<(Key, History)> {
        while let Some((_, key)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now).cloned() {
            self.want(key);
        }
        let key = self.ready.pop_front()?;
        let entry = self.entries.insert(key.clone(), Entry { is_running: true, ..Entry::default() })?;
        Some((key, entry.history))
    }
}
