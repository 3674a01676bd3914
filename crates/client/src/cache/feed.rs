//! Keeps a store current by list and watch, and tells handlers of each change.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    time::Duration,
};

use futures_util::StreamExt;
use parking_lot::{Mutex, RwLock};
use skeg_api::{ApiResult, Options, Reason, Request, ResourceId, Text, Value, Verb, WatchEvent};
use tokio::{sync::Notify, time::Instant};

use super::{Key, Scope, store::Store};
use crate::{Client, backoff};

const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_secs(2);
/// A watch that lasted this long ended in the ordinary way.
const HEALTHY_WATCH: Duration = Duration::from_secs(1);

type Handler = Box<dyn FnMut(Option<&Value>, Option<&Value>) + Send>;

#[derive(Default)]
pub(super) struct Feed {
    pub store: RwLock<Store>,
    /// Held across a change and its handlers, so that a new handler neither misses one nor hears it twice.
    pub handlers: Mutex<BTreeMap<u64, Handler>>,
    pub revision: AtomicU64,
    pub is_synced: AtomicBool,
    pub lists_begun: AtomicU64,
    pub last_list_done: AtomicU64,
    pub list_again: Notify,
    progress: Notify,
}

impl Feed {
    pub async fn wait_until(&self, is_met: impl Fn(&Self) -> bool) {
        loop {
            let progress = self.progress.notified();
            if is_met(self) {
                return;
            }
            progress.await;
        }
    }

    pub async fn follow(&self, client: Client, resource: ResourceId, scope: Scope) {
        let options = Options { label_selector: scope.labels, field_selector: scope.fields, ..Options::default() };
        let request = Request::new(Verb::List, resource, &scope.namespace, "").options(options);
        let (mut position, mut failures) = (None, 0);
        loop {
            let began = Instant::now();
            let outcome = self.list_and_watch(&client, &request, &mut position).await;
            failures = if began.elapsed() < HEALTHY_WATCH { failures + 1 } else { 0 };
            if let Err(error) = outcome {
                if error.is(Reason::Expired) || error.is(Reason::Gone) || error.has_cause("ResourceVersionTooLarge") {
                    position = None;
                } else if failures == 8 {
                    tracing::warn!("cannot watch {}, and will keep trying: {error}", request.resource);
                }
            }
            tokio::time::sleep(backoff(failures, FIRST_RETRY, LONGEST_RETRY)).await;
        }
    }

    async fn list_and_watch(&self, client: &Client, request: &Request, position: &mut Option<Text>) -> ApiResult<()> {
        if position.is_none() {
            let number = self.lists_begun.fetch_add(1, Ordering::SeqCst) + 1;
            let list = client.call(request.clone()).await?;
            self.replace(list["items"].items());
            self.is_synced.store(true, Ordering::SeqCst);
            self.last_list_done.store(number, Ordering::SeqCst);
            *position = Some(self.advance(&list));
        }
        let mut request = request.clone();
        request.options.allow_watch_bookmarks = true;
        request.options.resource_version = position.clone().unwrap_or_default();
        let watch = async {
            let mut events = client.api().watch(request).await?;
            while let Some(event) = events.next().await.transpose()? {
                match &event {
                    WatchEvent::Added(object) | WatchEvent::Modified(object) => self.put(object),
                    WatchEvent::Deleted(object) => self.remove(&Key::of_value(object)),
                    WatchEvent::Bookmark(_) => {}
                }
                *position = Some(self.advance(event.object()));
                tokio::task::consume_budget().await;
            }
            Ok(())
        };
        tokio::select! {
            biased;
            () = self.list_again.notified() => *position = None,
            outcome = watch => return outcome,
        }
        Ok(())
    }

    fn advance(&self, to: &Value) -> Text {
        let position = to["metadata"]["resourceVersion"].text();
        self.revision.store(position.parse().unwrap_or_default(), Ordering::SeqCst);
        self.progress.notify_waiters();
        position
    }

    /// Swaps the whole content at once, so that no reader sees part of one list and part of another.
    pub fn replace(&self, objects: &[Value]) {
        let mut handlers = self.handlers.lock();
        let mut store = self.store.write();
        let mut missing: BTreeSet<Key> = store.objects.keys().cloned().collect();
        let mut changes = Vec::new();
        for object in objects {
            let key = Key::of_value(object);
            missing.remove(&key);
            match store.put(&key, Some(object)) {
                Some(old) if old == *object => {}
                Some(old) if old["metadata"]["uid"] != object["metadata"]["uid"] => {
                    changes.extend([(Some(old), None), (None, Some(object))]);
                }
                old => changes.push((old, Some(object))),
            }
        }
        changes.extend(missing.iter().map(|key| (store.put(key, None), None)));
        drop(store);
        for (old, new) in changes {
            handlers.values_mut().for_each(|handler| handler(old.as_ref(), new));
        }
    }

    fn put(&self, object: &Value) {
        let mut handlers = self.handlers.lock();
        let old = self.store.write().put(&Key::of_value(object), Some(object));
        handlers.values_mut().for_each(|handler| handler(old.as_ref(), Some(object)));
    }

    fn remove(&self, key: &Key) {
        let mut handlers = self.handlers.lock();
        let old = self.store.write().put(key, None);
        if old.is_some() {
            handlers.values_mut().for_each(|handler| handler(old.as_ref(), None));
        }
    }
}
