//! The ConfigMaps and Secrets that one pod uses. Each is watched by name from its first use until the pod ends.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use skeg_api::core::{ConfigMap, Secret};
use skeg_api::{AnyObject, Resource, Text};
use skeg_client::{Cache, Caches, Scope, Subscription};
use tokio::sync::watch;

const SYNC_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    ConfigMap,
    Secret,
}

impl Kind {
    pub fn name(self) -> &'static str {
        if self == Self::Secret { "secret" } else { "configmap" }
    }
}

/// An object's keys and their content.
pub type Data = std::collections::BTreeMap<Text, Vec<u8>>;

type Watched = (Cache<AnyObject>, Subscription);

pub struct Sources {
    caches: Caches,
    namespace: Text,
    watched: Mutex<HashMap<(Kind, Text), Watched>>,
    changes: watch::Sender<()>,
}

impl Sources {
    pub fn new(caches: Caches, namespace: &str) -> Self {
        Self { caches, namespace: namespace.into(), watched: Mutex::default(), changes: watch::Sender::new(()) }
    }

    /// Marked whenever an object that has been asked for changes.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    pub fn release(&self) {
        self.watched.lock().clear();
    }

    async fn find(&self, kind: Kind, name: &str) -> Result<Option<AnyObject>> {
        let watch = || {
            let resource = if kind == Kind::Secret { Secret::ID } else { ConfigMap::ID };
            let (cache, changes) =
                (self.caches.dynamic(resource, Scope::object(&self.namespace, name)), self.changes.clone());
            let subscription = cache.on_change(move |_| changes.send_replace(()));
            (cache, subscription)
        };
        let cache = self.watched.lock().entry((kind, name.into())).or_insert_with(watch).0.clone();
        let synced = tokio::time::timeout(SYNC_PATIENCE, cache.synced()).await.ok();
        synced.with_context(|| format!("cannot read the {} {name:?}: the API server has not answered", kind.name()))?;
        Ok(cache.get(&self.namespace, name))
    }

    /// `None` if the object is missing and `optional`. Without `binary`, a ConfigMap's `binaryData` is left out.
    pub async fn data(&self, kind: Kind, name: &str, optional: bool, binary: bool) -> Result<Option<Data>> {
        let Some(object) = self.find(kind, name).await? else {
            return optional.then_some(None).with_context(|| format!("{} {name:?} not found", kind.name()));
        };
        let (secret, map): (&Secret, &ConfigMap) = (object.cast(), object.cast());
        Ok(Some(if kind == Kind::Secret {
            secret.data().iter().map(|(key, bytes)| (key.into(), bytes)).collect()
        } else {
            let text = map.data().iter().map(|(key, text)| (key, text.as_bytes().to_vec()));
            text.chain(map.binary_data().iter().filter(|_| binary)).map(|(key, bytes)| (key.into(), bytes)).collect()
        }))
    }
}
