//! Local, indexed copies of what the API holds. In-process they share the server's memory.

mod feed;
mod selecting;
mod store;

use std::{
    collections::BTreeMap,
    marker::PhantomData,
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use feed::Feed;
use parking_lot::{Mutex, RwLockReadGuard, RwLockWriteGuard};
pub use selecting::selector_of;
use skeg_api::{AnyObject, Object, Resource, ResourceId, Selector, Text, Value, View};
use store::Store;
pub use store::{Index, Key};

use crate::{Client, Task};

/// A cache that has not shown a write after this long lists afresh.
const LONGEST_LAG: Duration = Duration::from_secs(10);

/// The part of a resource that a cache holds. Empty fields select everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scope {
    pub namespace: Text,
    pub labels: Text,
    pub fields: Text,
}

impl Scope {
    /// By a field selector, such as `spec.nodeName=a`.
    pub fn fields(selector: &str) -> Self {
        Self { fields: selector.into(), ..Self::default() }
    }

    pub fn object(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), ..Self::fields(&format!("metadata.name={name}")) }
    }
}

/// The caches of a process. Each starts when it is first asked for, and stops when its last handle is dropped.
#[derive(Clone)]
pub struct Caches {
    client: Client,
    running: Arc<Mutex<Registry>>,
}

type Registry = BTreeMap<ResourceId, BTreeMap<Scope, Weak<Running>>>;

struct Running {
    feed: Arc<Feed>,
    _task: Option<Task>,
}

/// What a cache must show before it can be said to know of a write.
#[derive(Clone, Debug)]
pub(crate) enum Written {
    Revision(u64),
    Gone { uid: Text },
}

impl Caches {
    pub fn new(client: Client) -> Self {
        Self { client, running: Arc::default() }
    }

    pub fn all<T: Resource>(&self) -> Cache<T> {
        self.scoped(Scope::default())
    }

    pub fn scoped<T: Resource>(&self, scope: Scope) -> Cache<T> {
        Cache { running: self.start(T::ID, scope), kind: PhantomData }
    }

    pub fn dynamic(&self, resource: ResourceId, scope: Scope) -> Cache<AnyObject> {
        Cache { running: self.start(resource, scope), kind: PhantomData }
    }

    fn start(&self, resource: ResourceId, scope: Scope) -> Arc<Running> {
        let mut registry = self.running.lock();
        let scopes = registry.entry(resource.clone()).or_default();
        if let Some(running) = scopes.get(&scope).and_then(Weak::upgrade) {
            return running;
        }
        scopes.retain(|_, running| running.strong_count() > 0);
        let feed = Arc::<Feed>::default();
        let (follower, client, followed) = (feed.clone(), self.client.clone(), scope.clone());
        let task = Task::spawn(async move { follower.follow(client, resource, followed).await });
        let running = Arc::new(Running { feed, _task: Some(task) });
        scopes.insert(scope, Arc::downgrade(&running));
        running
    }

    /// Waits until every cache that this write concerns shows it.
    pub(crate) async fn catch_up(&self, resource: &ResourceId, key: &Key, written: &Written) {
        let scopes = self.running.lock().get(resource).cloned().unwrap_or_default();
        for (scope, running) in scopes {
            let Some(feed) = running.upgrade().map(|running| running.feed.clone()) else { continue };
            let shows = |feed: &Feed| match written {
                Written::Gone { uid } => {
                    feed.store.read().objects.get(key).is_none_or(|object| AnyObject::of(object).uid() != uid)
                }
                Written::Revision(revision) => {
                    feed.revision.load(Ordering::SeqCst) >= *revision
                        || scope != Scope::default() && !feed.store.read().objects.contains_key(key)
                }
            };
            let lists_before = feed.lists_begun.load(Ordering::SeqCst);
            let is_current = |feed: &Feed| shows(feed) || feed.last_list_done.load(Ordering::SeqCst) > lists_before;
            while running.strong_count() > 0
                && tokio::time::timeout(LONGEST_LAG, feed.wait_until(is_current)).await.is_err()
            {
                feed.list_again.notify_one();
            }
        }
    }
}

/// Every read gives objects in the order of their keys, and costs a reference count for each.
pub struct Cache<T> {
    running: Arc<Running>,
    kind: PhantomData<fn() -> T>,
}

impl<T> Clone for Cache<T> {
    fn clone(&self) -> Self {
        Self { running: self.running.clone(), kind: PhantomData }
    }
}

/// An addition has no `old`, and a deletion no `new`. Both, when present, have one UID.
pub struct Change<'a, T> {
    pub old: Option<&'a T>,
    pub new: Option<&'a T>,
}

impl<'a, T> Change<'a, T> {
    /// The old state and the new, where they exist.
    pub fn states(&self) -> impl Iterator<Item = &'a T> + use<'a, T> {
        self.old.into_iter().chain(self.new)
    }

    pub fn latest(&self) -> Option<&'a T> {
        self.new.or(self.old)
    }

    /// Whether the object came or went, or this part of it changed.
    pub fn alters<Part: PartialEq>(&self, part: impl Fn(&'a T) -> Part) -> bool {
        self.old.map(&part) != self.new.map(&part)
    }
}

/// Keeps a handler, and its cache, alive.
#[must_use = "dropping it removes the handler"]
pub struct Subscription {
    running: Arc<Running>,
    id: u64,
}

impl Subscription {
    pub async fn synced(&self) {
        self.running.feed.wait_until(|feed| feed.is_synced.load(Ordering::SeqCst)).await;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // Bound to a name so that it is dropped after the lock: a handler may own other subscriptions.
        let _handler = self.running.feed.handlers.lock().remove(&self.id);
    }
}

impl<Tag: 'static> Cache<View<Tag>> {
    /// Calls `handler` with each present object as an addition, and then with each change once the cache shows it.
    /// It runs on the cache's task, so it should only queue work. It may read any cache.
    pub fn on_change(&self, mut handler: impl FnMut(Change<View<Tag>>) + Send + 'static) -> Subscription {
        let mut handlers = self.running.feed.handlers.lock();
        self.list().iter().for_each(|object| handler(Change { old: None, new: Some(object) }));
        let id = handlers.last_key_value().map_or(0, |(last, _)| last + 1);
        let untyped = move |old: Option<&Value>, new: Option<&Value>| {
            handler(Change { old: old.map(View::of), new: new.map(View::of) });
        };
        handlers.insert(id, Box::new(untyped));
        Subscription { running: self.running.clone(), id }
    }
}

impl<T: Object> Cache<T> {
    /// Whether any object passes the test, which must not read this cache.
    pub fn any(&self, test: impl Fn(&T) -> bool) -> bool {
        self.store().objects.values().any(|object| test(&object.clone().into()))
    }

    /// A cache that holds just these objects and follows nothing.
    pub fn fixed(objects: impl IntoIterator<Item = T>) -> Self {
        let feed = Arc::<Feed>::default();
        feed.replace(&objects.into_iter().map(Into::into).collect::<Vec<Value>>());
        feed.is_synced.store(true, Ordering::SeqCst);
        Self { running: Arc::new(Running { feed, _task: None }), kind: PhantomData }
    }

    /// Waits for the first list, and for the handlers to have heard of it.
    pub async fn synced(&self) {
        self.running.feed.wait_until(|feed| feed.is_synced.load(Ordering::SeqCst)).await;
    }

    pub fn is_synced(&self) -> bool {
        self.running.feed.is_synced.load(Ordering::SeqCst)
    }

    /// The last revision that it has heard of.
    pub fn revision(&self) -> u64 {
        self.running.feed.revision.load(Ordering::SeqCst)
    }

    /// Waits until the cache is synced and `look` finds something in it.
    pub async fn wait_for<Found>(&self, look: impl Fn(&Self) -> Option<Found>) -> Found {
        loop {
            self.running.feed.wait_until(|_| self.is_synced() && look(self).is_some()).await;
            if let Some(found) = look(self) {
                return found;
            }
        }
    }

    pub fn len(&self) -> usize {
        self.store().objects.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<T> {
        self.at(&Key::new(namespace, name))
    }

    pub fn at(&self, key: &Key) -> Option<T> {
        self.store().objects.get(key).cloned().map(T::from)
    }

    pub fn keys(&self) -> Vec<Key> {
        self.store().objects.keys().cloned().collect()
    }

    pub fn list(&self) -> Vec<T> {
        self.store().objects.values().cloned().map(T::from).collect()
    }

    pub fn in_namespace(&self, namespace: &str) -> Vec<T> {
        self.store().in_namespace(namespace).cloned().map(T::from).collect()
    }

    pub fn owned_by(&self, uid: &str) -> Vec<T> {
        self.lookup(Index::OWNER, &[uid])
    }

    pub fn on_node(&self, node: &str) -> Vec<T> {
        self.lookup(Index::NODE, &[node])
    }

    pub fn lookup(&self, index: Index, term: &[&str]) -> Vec<T> {
        let store = self.store_with(index);
        store.keys_under(index, term).filter_map(|key| store.objects.get(key)).cloned().map(T::from).collect()
    }

    /// The objects of one namespace that match.
    pub fn select(&self, namespace: &str, selector: &Selector) -> Vec<T> {
        let store = self.store_with(Index::LABEL);
        let matching = |object: &Value| selector.matches(AnyObject::of(object).labels()).then(|| object.clone().into());
        match store.under_rarest(namespace, selector.fixed_labels()) {
            Some(keys) => keys.filter_map(|key| store.objects.get(key)).filter_map(matching).collect(),
            None => store.in_namespace(namespace).filter_map(matching).collect(),
        }
    }

    fn store(&self) -> RwLockReadGuard<'_, Store> {
        self.running.feed.store.read()
    }

    fn store_with(&self, index: Index) -> RwLockReadGuard<'_, Store> {
        let store = self.store();
        if store.has(index) {
            return store;
        }
        drop(store);
        let mut store = self.running.feed.store.write();
        store.build(index);
        RwLockWriteGuard::downgrade(store)
    }
}
