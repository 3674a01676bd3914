//! What the public API shows at one moment. Everything that follows from it is worked out with no further I/O.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use skeg_api::{
    AnyObject, Object, Reason, Request, Resource, ResourceId, Time, Verb, View,
    apps::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
    autoscaling::HorizontalPodAutoscaler,
    batch::{CronJob, Job},
    core::{Event, Namespace, Node, PersistentVolumeClaim, Pod, ReplicationController, ResourceQuota, Service},
    discovery::EndpointSlice,
    networking::{Ingress, IngressClass},
    storage::StorageClass,
};
use skeg_client::{Cache, Client, Index};

pub struct Kind {
    pub name: &'static str,
    pub resource: ResourceId,
    pub is_namespaced: bool,
}

const fn kind<T: Resource>() -> Kind {
    Kind { name: T::KIND, resource: T::ID, is_namespaced: T::NAMESPACED }
}

/// The kinds that can be asked about.
pub static SUBJECTS: [Kind; 13] = [
    kind::<Node>(),
    kind::<Namespace>(),
    kind::<Deployment>(),
    kind::<StatefulSet>(),
    kind::<DaemonSet>(),
    kind::<ReplicaSet>(),
    kind::<ReplicationController>(),
    kind::<CronJob>(),
    kind::<Job>(),
    kind::<Pod>(),
    kind::<PersistentVolumeClaim>(),
    kind::<Service>(),
    kind::<Ingress>(),
];
static BACKGROUND: [Kind; 6] = [
    kind::<Event>(),
    kind::<EndpointSlice>(),
    kind::<ResourceQuota>(),
    kind::<StorageClass>(),
    kind::<IngressClass>(),
    kind::<HorizontalPodAutoscaler>(),
];

const BY_SUBJECT: Index = Index { name: "subject", terms: |event, emit| emit(&[event["involvedObject"]["uid"].str()]) };

pub struct Snapshot {
    pub now: Time,
    caches: BTreeMap<&'static str, Cache<AnyObject>>,
    /// The resources that the caller may not list.
    pub hidden: Vec<String>,
}

impl Snapshot {
    /// An empty namespace takes them all.
    pub async fn take(client: &Client, namespace: &str) -> Result<Self> {
        let kinds = || SUBJECTS.iter().chain(&BACKGROUND);
        let list = |kind: &Kind| {
            let request =
                Request::new(Verb::List, kind.resource.clone(), if kind.is_namespaced { namespace } else { "" }, "");
            client.call(request)
        };
        let mut snapshot = Self { now: Time::now(), caches: BTreeMap::new(), hidden: Vec::new() };
        for (kind, list) in kinds().zip(join_all(kinds().map(list)).await) {
            match list {
                Ok(list) => {
                    _ = snapshot
                        .caches
                        .insert(kind.name, Cache::fixed(AnyObject::slice(list["items"].items()).to_vec()))
                }
                Err(error) if kind.name != Pod::KIND && (error.is(Reason::Forbidden) || error.is(Reason::NotFound)) => {
                    snapshot.hidden.push(kind.resource.plural.to_string());
                }
                Err(error) => bail!("cannot list {}: {}", kind.resource.plural, error.message),
            }
        }
        Ok(snapshot)
    }

    pub fn of_kind(&self, kind: &str) -> Option<&Cache<AnyObject>> {
        self.caches.get(kind)
    }

    pub fn sees<T: Resource>(&self) -> bool {
        self.caches.contains_key(T::KIND)
    }

    pub fn find<T: Resource>(&self, look: impl FnOnce(&Cache<AnyObject>) -> Vec<AnyObject>) -> Vec<T> {
        self.caches
            .get(T::KIND)
            .map(look)
            .unwrap_or_default()
            .into_iter()
            .map(|object| T::from(object.into()))
            .collect()
    }

    pub fn get<T: Resource>(&self, namespace: &str, name: &str) -> Option<T> {
        self.find(|all| all.get(namespace, name).into_iter().collect()).pop()
    }

    pub fn within<T: Resource>(&self, namespace: &str) -> Vec<T> {
        self.find(|all| all.in_namespace(namespace))
    }

    pub fn owned<T: Resource>(&self, owner: &impl Object) -> Vec<T> {
        self.find(|all| all.owned_by(owner.uid()))
    }

    /// The objects of any kind that this one owns.
    pub fn dependents(&self, owner: &impl Object) -> Vec<AnyObject> {
        self.caches.values().flat_map(|all| all.owned_by(owner.uid())).collect()
    }

    /// The object's latest event that passes the test.
    pub fn last_event<Tag: 'static>(&self, about: &View<Tag>, test: impl Fn(&Event) -> bool) -> Option<Event> {
        let events = self.find::<Event>(|all| all.lookup(BY_SUBJECT, &[about.uid()]));
        events
            .into_iter()
            .filter(test)
            .max_by_key(|event| (event.last_timestamp().or(event.event_time()), event.revision()))
    }
}
