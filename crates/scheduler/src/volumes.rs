//! Where a pod's claims let it run, and what must be bound or provisioned before it does.

use std::collections::{BTreeMap, BTreeSet};

use skeg_api::{
    Object, Text,
    core::{Node, PersistentVolume, PersistentVolumeClaim, Pod},
    storage::StorageClass,
    volume::{NO_PROVISIONER, SELECTED_NODE},
};
use skeg_client::Key;

use crate::{
    cluster::{Cluster, Host},
    observed::Observed,
    refusal::Refusal,
};

const ZONE_LABELS: [&str; 2] = ["topology.kubernetes.io/zone", "topology.kubernetes.io/region"];

/// How a claim that waited for its first consumer is to be met.
#[derive(Clone)]
pub struct Supply {
    pub claim: PersistentVolumeClaim,
    pub node: Text,
    /// `None` asks the class's provisioner for a new one.
    pub volume: Option<PersistentVolume>,
}

/// Supplies that are chosen but may not be in the caches yet, by pod.
pub type Promises = BTreeMap<Key, Vec<Supply>>;

struct Unbound {
    claim: PersistentVolumeClaim,
    class: StorageClass,
    /// The node that an earlier consumer has settled on.
    pinned: Option<Text>,
    offers: Vec<PersistentVolume>,
}

#[derive(Default)]
pub struct Needs {
    bound: Vec<Option<PersistentVolume>>,
    unbound: Vec<Unbound>,
    /// Claims that only one pod may use at a time, and that one does.
    contested: Vec<Key>,
}

impl Needs {
    /// Fails with what keeps the pod off every node.
    pub fn of(pod: &Pod, observed: &Observed, cluster: &Cluster, promises: &Promises) -> Result<Self, String> {
        let mut needs = Self::default();
        let mut seen = BTreeSet::new();
        for volume in pod.spec().volumes() {
            let Some(name) = pod.claim_for(volume).filter(|name| seen.insert(name.clone())) else { continue };
            let claim = usable_claim(pod, &name, volume.ephemeral().is_some(), observed)?;
            let key = Key::of(&claim);
            if claim.spec().access_modes().contains("ReadWriteOncePod") && cluster.claim_users.contains_key(&key) {
                needs.contested.push(key);
            }
            if claim.is_bound() {
                needs.bound.push(observed.volumes.get("", claim.spec().volume_name()));
                continue;
            }
            let waits = |class: &StorageClass| class.volume_binding_mode() == Some("WaitForFirstConsumer");
            let class = observed.classes.get("", claim.class_name()).filter(waits);
            let class = class.filter(|_| claim.spec().volume_name().is_empty());
            let class = class.ok_or("pod has unbound immediate PersistentVolumeClaims")?;
            let promised = promises.values().flatten().find(|supply| supply.claim.uid() == claim.uid());
            let pinned =
                promised.map(|supply| supply.node.clone()).or(claim.annotations().get(SELECTED_NODE).map(Text::new));
            let taken: BTreeSet<&str> =
                promises.values().flatten().flat_map(|supply| &supply.volume).map(Object::name).collect();
            let offers = match promised {
                Some(supply) => supply.volume.iter().cloned().collect(),
                None if pinned.is_some() => Vec::new(),
                None => observed.volumes.list().into_iter().filter(|volume| !taken.contains(volume.name())).collect(),
            };
            let offers = offers.into_iter().filter(|volume| claim.best_of([volume].into_iter()).is_some()).collect();
            needs.unbound.push(Unbound { claim, class, pinned, offers });
        }
        needs.unbound.sort_by_key(|unbound| unbound.claim.size());
        Ok(needs)
    }

    pub fn is_empty(&self) -> bool {
        self.bound.is_empty() && self.unbound.is_empty()
    }

    /// `leaving` are pods to be taken as gone from the node.
    pub fn meet(
        &self,
        node: &Node,
        host: &Host,
        leaving: &[&Pod],
        observed: &Observed,
    ) -> Result<Vec<Supply>, Refusal> {
        let is_freed = |claim: &Key| {
            leaving.iter().any(|pod| pod.namespace() == claim.namespace && pod.claims().any(|name| name == claim.name))
        };
        if !self.contested.iter().all(is_freed) {
            return Err(Refusal::curable(
                "node has pod using PersistentVolumeClaim with the same name and ReadWriteOncePod access mode",
            ));
        }
        for volume in &self.bound {
            match volume {
                None => {
                    return Err(Refusal::lasting(
                        "node(s) unavailable due to one or more pvc(s) bound to non-existent pv(s)",
                    ));
                }
                Some(volume) if !volume.is_reachable_from(node) => {
                    return Err(Refusal::lasting("node(s) didn't match PersistentVolume's node affinity"));
                }
                Some(volume) if !is_in_zone(volume, node) => {
                    return Err(Refusal::lasting("node(s) had no available volume zone"));
                }
                Some(_) => {}
            }
        }
        let mut supplies: Vec<Supply> = Vec::new();
        for Unbound { claim, class, pinned, offers } in &self.unbound {
            let is_free =
                |offer: &PersistentVolume| supplies.iter().all(|supply| supply.volume.as_ref() != Some(offer));
            let volume =
                claim.best_of(offers.iter().filter(|offer| offer.is_reachable_from(node) && is_free(offer))).cloned();
            let is_spoken_for = offers.iter().any(|offer| offer.is_for(claim));
            if pinned.as_ref().is_some_and(|pinned| pinned != node.name())
                || volume
                    .as_ref()
                    .map_or(is_spoken_for || !can_provision(class, node), |one| is_spoken_for && !one.is_for(claim))
            {
                return Err(Refusal::lasting("node(s) didn't find available persistent volumes to bind"));
            }
            supplies.push(Supply { claim: claim.clone(), node: node.name().into(), volume });
        }
        if self.exceeds_attachments(node, host, leaving, observed) {
            return Err(Refusal::curable("node(s) exceed max volume count"));
        }
        Ok(supplies)
    }

    fn exceeds_attachments(&self, node: &Node, host: &Host, leaving: &[&Pod], observed: &Observed) -> bool {
        let Some(drivers) = observed.drivers.get("", node.name()) else { return false };
        let staying = host.residents.values().map(|resident| &resident.pod).filter(|pod| !leaving.contains(pod));
        let claims =
            staying.flat_map(|pod| pod.claims().filter_map(|name| observed.claims.get(pod.namespace(), &name)));
        let attached: Vec<_> =
            claims.filter_map(|claim| observed.volumes.get("", claim.spec().volume_name())).collect();
        drivers.spec().drivers().iter().any(|driver| {
            let handle = |volume: &PersistentVolume| {
                volume
                    .spec()
                    .csi()
                    .filter(|csi| csi.driver() == driver.name())
                    .map(|csi| Text::new(csi.volume_handle()))
            };
            let present: BTreeSet<Text> = attached.iter().filter_map(handle).collect();
            let added =
                self.bound.iter().flatten().filter_map(handle).filter(|handle| !present.contains(handle)).count()
                    + self.unbound.iter().filter(|unbound| unbound.class.provisioner() == driver.name()).count();
            let limit = driver.allocatable().and_then(|allocatable| allocatable.count());
            added > 0 && limit.is_some_and(|limit| (present.len() + added) as i64 > limit)
        })
    }
}

fn usable_claim(
    pod: &Pod,
    name: &str,
    is_ephemeral: bool,
    observed: &Observed,
) -> Result<PersistentVolumeClaim, String> {
    match observed.claims.get(pod.namespace(), name) {
        None if is_ephemeral => {
            Err(format!("waiting for ephemeral volume controller to create the persistentvolumeclaim {name:?}"))
        }
        None => Err(format!("persistentvolumeclaim {name:?} not found")),
        Some(claim) if claim.is_terminating() => Err(format!("persistentvolumeclaim {name:?} is being deleted")),
        Some(claim) if claim.status().phase() == "Lost" => Err(format!(
            "persistentvolumeclaim {name:?} bound to non-existent persistentvolume {:?}",
            claim.spec().volume_name()
        )),
        Some(claim) if is_ephemeral && claim.controller().is_none_or(|owner| owner.uid() != pod.uid()) => {
            Err(format!("PVC {} was not created for pod {} (pod is not owner)", Key::of(&claim), Key::of(pod)))
        }
        Some(claim) => Ok(claim),
    }
}

fn is_in_zone(volume: &PersistentVolume, node: &Node) -> bool {
    !ZONE_LABELS.iter().any(|key| node.labels().contains(key))
        || ZONE_LABELS.iter().all(|key| {
            volume
                .labels()
                .get(key)
                .is_none_or(|zones| zones.split("__").any(|zone| node.labels().get(key) == Some(zone)))
        })
}

fn can_provision(class: &StorageClass, node: &Node) -> bool {
    let terms = class.allowed_topologies();
    let mut allowing = terms.iter().filter(|term| {
        let mut wanted = term.match_label_expressions().iter();
        wanted.all(|label| node.labels().get(label.key()).is_some_and(|value| label.values().contains(value)))
    });
    class.provisioner() != NO_PROVISIONER && (terms.is_empty() || allowing.next().is_some())
}
