//! Work that is owed to the kernel: keys gather while one batch is applied, and make up the next.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use skeg_client::backoff;
use tokio::sync::{Notify, oneshot, watch};

use crate::error::{Result, blocking};

pub struct Batch<K> {
    pub keys: BTreeSet<K>,
    waiters: Vec<oneshot::Sender<()>>,
}

impl<K> Default for Batch<K> {
    fn default() -> Self {
        Self { keys: BTreeSet::new(), waiters: Vec::new() }
    }
}

impl<K> Batch<K> {
    pub fn is_awaited(&self) -> bool {
        !self.waiters.is_empty()
    }

    pub fn finish(self) {
        // A waiter that gave up needs no answer.
        self.waiters.into_iter().for_each(|waiter| waiter.send(()).unwrap_or_default());
    }
}

#[derive(Clone)]
pub struct Dirty<K>(Arc<(Mutex<Batch<K>>, Notify)>);

impl<K: Ord> Dirty<K> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn extend(&self, keys: impl IntoIterator<Item = K>) {
        let mut batch = self.0.0.lock();
        batch.keys.extend(keys);
        if !batch.keys.is_empty() {
            self.0.1.notify_one();
        }
    }

    /// The answer comes once the key has been applied.
    pub fn request(&self, key: K) -> oneshot::Receiver<()> {
        let (waiter, answer) = oneshot::channel();
        let mut batch = self.0.0.lock();
        batch.keys.insert(key);
        batch.waiters.retain(|waiter| !waiter.is_closed());
        batch.waiters.push(waiter);
        self.0.1.notify_one();
        answer
    }

    pub async fn changed(&self) {
        self.0.1.notified().await;
    }

    pub fn take(&self) -> Batch<K> {
        std::mem::take(&mut self.0.0.lock())
    }

    pub fn put_back(&self, batch: Batch<K>) {
        let mut pending = self.0.0.lock();
        pending.keys.extend(batch.keys);
        pending.waiters.extend(batch.waiters);
    }
}

pub fn retry_delay(failures: u32) -> Duration {
    backoff(failures, Duration::from_millis(20), Duration::from_secs(10))
}

/// Calls `apply` with each batch, at once and then for ever. Its flag says that another program has changed the
/// host's rules, which `disturbed` announces.
pub async fn keep_applied<K: Ord + Clone + Send + 'static>(
    dirty: Dirty<K>,
    mut disturbed: watch::Receiver<()>,
    apply: impl FnMut(&BTreeSet<K>, bool) -> Result<()> + Send + 'static,
) {
    let apply = Arc::new(Mutex::new(apply));
    let (mut failures, mut was_disturbed) = (0, false);
    loop {
        let batch = dirty.take();
        let (apply, keys) = (apply.clone(), batch.keys.clone());
        if let Err(error) = blocking(move || apply.lock()(&keys, was_disturbed)).await {
            tracing::error!("{error}");
            dirty.put_back(batch);
            failures += 1;
            tokio::time::sleep(retry_delay(failures)).await;
            continue;
        }
        batch.finish();
        failures = 0;
        was_disturbed = tokio::select! {
            () = dirty.changed() => false,
            Ok(()) = disturbed.changed() => true,
        };
    }
}
