use std::{collections::HashMap, sync::Arc};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use smol_str::SmolStr;

use crate::{FIRST_REVISION, Observer, Revision, Store, StoreError, Write};

/// Keeps nothing and starts no thread, so that a simulation on it is deterministic.
pub struct MemoryStore {
    state: Mutex<(Revision, HashMap<SmolStr, Revision>)>,
    observer: Arc<dyn Observer>,
}

impl MemoryStore {
    pub fn new(observer: Arc<dyn Observer>) -> Self {
        observer.loaded(FIRST_REVISION);
        Self { state: Mutex::new((FIRST_REVISION, HashMap::new())), observer }
    }
}

impl Store for MemoryStore {
    fn commit(&self, write: Write) -> BoxFuture<'_, Result<Revision, StoreError>> {
        Box::pin(async move {
            let (latest, revisions) = &mut *self.state.lock();
            let current = revisions.get(&write.key).copied();
            if current.unwrap_or(0) != write.expected || current.is_none() && write.value.is_none() {
                return Err(StoreError::Conflict);
            }
            *latest += 1;
            match write.value {
                Some(_) => revisions.insert(write.key.clone(), *latest),
                None => revisions.remove(&write.key),
            };
            self.observer.apply(vec![write.committed(*latest)]);
            Ok(*latest)
        })
    }
}
