//! The caches that the scheduler reads, and word of what has changed in them.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::Mutex;
use skeg_api::{
    AnyObject, Object, Resource, View,
    apps::{ReplicaSet, StatefulSet},
    core::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, ReplicationController, Service},
    policy::PodDisruptionBudget,
    storage::{CSINode, StorageClass},
};
use skeg_client::{Cache, Caches, Change, Key, Scope, Subscription};
use tokio::sync::Notify;

#[derive(Clone)]
pub struct Observed {
    pub pods: Cache<Pod>,
    pub nodes: Cache<Node>,
    pub namespaces: Cache<Namespace>,
    pub services: Cache<Service>,
    /// By kind.
    pub workloads: [(&'static str, Cache<AnyObject>); 3],
    pub budgets: Cache<PodDisruptionBudget>,
    pub claims: Cache<PersistentVolumeClaim>,
    pub volumes: Cache<PersistentVolume>,
    pub classes: Cache<StorageClass>,
    pub drivers: Cache<CSINode>,
}

#[derive(Default)]
pub struct News {
    pub pods: BTreeSet<Key>,
    pub nodes: BTreeSet<Key>,
    /// Something changed that says which pods belong together.
    pub selectors: bool,
    pub namespaces: bool,
    pub storage: bool,
}

#[derive(Clone, Default)]
pub struct Inbox {
    pub news: Arc<Mutex<News>>,
    pub bell: Arc<Notify>,
}

impl Observed {
    pub fn new(caches: &Caches) -> Self {
        let workloads = [
            (ReplicaSet::KIND, ReplicaSet::ID),
            (StatefulSet::KIND, StatefulSet::ID),
            (ReplicationController::KIND, ReplicationController::ID),
        ];
        Self {
            pods: caches.all(),
            nodes: caches.all(),
            namespaces: caches.all(),
            services: caches.all(),
            workloads: workloads.map(|(kind, resource)| (kind, caches.dynamic(resource, Scope::default()))),
            budgets: caches.all(),
            claims: caches.all(),
            volumes: caches.all(),
            classes: caches.all(),
            drivers: caches.all(),
        }
    }

    pub fn subscribe(&self, inbox: &Inbox) -> Vec<Subscription> {
        let mut subscriptions = vec![
            inbox.follow(&self.pods, |_| true, |news, key| news.pods.extend([key])),
            inbox.follow(&self.nodes, alters_placement, |news, key| news.nodes.extend([key])),
            inbox.follow(&self.namespaces, |change| change.alters(Object::labels), |news, _| news.namespaces = true),
            inbox.follow(&self.services, alters_selector, |news, _| news.selectors = true),
            inbox.follow(&self.budgets, |_| false, |_, _| {}),
            inbox.follow(&self.claims, |_| true, |news, _| news.storage = true),
            inbox.follow(&self.volumes, |_| true, |news, _| news.storage = true),
            inbox.follow(&self.classes, |_| true, |news, _| news.storage = true),
            inbox.follow(&self.drivers, |_| true, |news, _| news.storage = true),
        ];
        let workloads = self.workloads.iter().map(|(_, cache)| cache);
        subscriptions
            .extend(workloads.map(|cache| inbox.follow(cache, alters_selector, |news, _| news.selectors = true)));
        subscriptions
    }
}

impl Inbox {
    fn follow<Tag: 'static>(
        &self,
        cache: &Cache<View<Tag>>,
        matters: fn(&Change<View<Tag>>) -> bool,
        note: fn(&mut News, Key),
    ) -> Subscription {
        let inbox = self.clone();
        cache.on_change(move |change| {
            if let Some(object) = change.latest().filter(|_| matters(&change)) {
                note(&mut inbox.news.lock(), Key::of(object));
                inbox.bell.notify_one();
            }
        })
    }
}

fn alters_placement(change: &Change<Node>) -> bool {
    change.alters(|node| (node.labels(), node.spec(), node.status().allocatable(), node.status().images()))
}

fn alters_selector<Tag>(change: &Change<View<Tag>>) -> bool {
    change.alters(|object| &object.raw()["spec"]["selector"])
}
