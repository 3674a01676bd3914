//! All that scheduling needs to know of a pod. The pods of one template have one shape, and share the work done on it.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use foldhash::HashMap;
use skeg_api::{
    Object, Quantity, Text, Value, condition,
    core::{Container, Pod, PodAffinityTerm, PodSpec},
    value,
};

/// CPU in thousandths, and everything else in units.
pub type Amounts = BTreeMap<Text, i64>;

/// What a container that requests no CPU or no memory is taken to use, when spreading load.
const ASSUMED: [(&str, i64); 2] = [("cpu", 100), ("memory", 200 << 20)];

pub struct Shape {
    pub id: u64,
    /// The first pod seen with this shape. Only the fields in [`signature`] stand for the others.
    pub sample: Pod,
    pub priority: i64,
    pub requests: Amounts,
    /// CPU and memory, with [`ASSUMED`] amounts where none is requested.
    pub weight: [i64; 2],
    pub host_ports: Vec<HostPort>,
    pub terms: Vec<Term>,
}

pub struct HostPort {
    address: Text,
    protocol: Text,
    number: i64,
}

/// One rule of pod affinity or anti-affinity.
pub struct Term {
    pub rule: PodAffinityTerm,
    pub force: Force,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Force {
    Requires,
    Forbids,
    /// Negative for anti-affinity.
    Prefers(i64),
}

pub fn amount(name: &str, quantity: Quantity) -> i64 {
    if name == "cpu" { quantity.millis() } else { quantity.units() }
}

impl Shape {
    pub fn spec(&self) -> &PodSpec {
        self.sample.spec()
    }

    pub fn clashes_with(&self, other: &Self) -> bool {
        let overlap = |ours: &HostPort, theirs: &HostPort| {
            (ours.number, &ours.protocol) == (theirs.number, &theirs.protocol)
                && (ours.address == theirs.address || ours.address.is_empty() || theirs.address.is_empty())
        };
        self.host_ports.iter().any(|ours| other.host_ports.iter().any(|theirs| overlap(ours, theirs)))
    }

    /// Whether placing another pod can make room for this one.
    pub fn follows_other_pods(&self) -> bool {
        self.terms.iter().any(|term| term.force == Force::Requires)
            || self.spec().topology_spread_constraints().iter().any(|rule| rule.when_unsatisfiable() == "DoNotSchedule")
    }

    fn new(id: u64, pod: &Pod) -> Self {
        let spec = pod.spec();
        let requests: Amounts = (with_allocations(pod).total_requests().into_iter())
            .map(|(name, quantity)| (name.clone(), amount(&name, quantity)))
            .filter(|(_, amount)| *amount > 0)
            .collect();
        let weight = ASSUMED.map(|(name, assumed)| {
            let silent = spec.containers().iter().filter(|container| !container.resources().requests().contains(name));
            requests.get(name).unwrap_or(&0).saturating_add(assumed * silent.count() as i64)
        });
        let sidecars = spec.init_containers().iter().filter(|container| container.is_sidecar());
        let ports = sidecars.chain(spec.containers()).flat_map(Container::ports).filter(|port| port.host_port() > 0);
        let host_ports = ports.map(|port| HostPort {
            address: if port.host_ip() == "0.0.0.0" { "" } else { port.host_ip() }.into(),
            protocol: if port.protocol().is_empty() { "TCP" } else { port.protocol() }.into(),
            number: port.host_port(),
        });
        let mut terms = Vec::new();
        for (side, force, sign) in [("podAffinity", Force::Requires, 1), ("podAntiAffinity", Force::Forbids, -1)] {
            let side = &spec.raw()["affinity"][side];
            let required = side["requiredDuringSchedulingIgnoredDuringExecution"].items().iter();
            terms.extend(required.map(|rule| Term { rule: rule.clone().into(), force }));
            terms.extend(side["preferredDuringSchedulingIgnoredDuringExecution"].items().iter().map(|weighted| Term {
                rule: weighted["podAffinityTerm"].clone().into(),
                force: Force::Prefers(sign * weighted["weight"].int()),
            }));
        }
        let (priority, host_ports) = (spec.priority().unwrap_or(0), host_ports.collect());
        Self { id, sample: pod.clone(), priority, requests, weight, host_ports, terms }
    }
}

fn with_allocations(pod: &Pod) -> PodSpec {
    let mut spec = pod.spec().clone();
    for (name, resource, held) in held_otherwise(pod) {
        for container in spec.containers_mut().iter_mut().filter(|container| container.name() == name) {
            container.resources_mut().requests_mut().insert(resource, held);
        }
    }
    spec
}

/// Where a container holds another amount than it asks for. During a resize it holds the larger of the old and the
/// new, and if its node can never grant the new, the old.
fn held_otherwise(pod: &Pod) -> impl Iterator<Item = (&str, &str, Quantity)> {
    let is_refused =
        condition(pod.status().conditions(), "PodResizePending").is_some_and(|why| why.reason() == "Infeasible");
    let statuses = pod.status().container_statuses().iter();
    let containers = statuses
        .filter_map(|status| Some((pod.spec().containers().iter().find(|one| one.name() == status.name())?, status)));
    containers.flat_map(move |(container, status)| {
        container.resources().requests().iter().filter_map(move |(resource, asked)| {
            let applied = status.resources()?.requests().get(resource);
            let given = applied.max(status.allocated_resources().get(resource)).unwrap_or_default();
            (given > asked || is_refused && given < asked).then_some((container.name(), resource, given))
        })
    })
}

fn signature(pod: &Pod) -> Value {
    let (spec, metadata) = (pod.spec().raw(), pod.meta().raw());
    let containers = |list: &str| -> Value {
        let parts = |one: &Value| value!([one["resources"], one["ports"], one["image"], one["restartPolicy"]]);
        spec[list].items().iter().map(parts).collect()
    };
    let allocations: Value =
        held_otherwise(pod).map(|(name, resource, given)| value!([name, resource, given])).collect();
    value!([
        metadata["namespace"],
        metadata["labels"],
        metadata["ownerReferences"],
        pod.is_terminating(),
        containers("initContainers"),
        containers("containers"),
        allocations,
        spec["resources"],
        spec["overhead"],
        spec["nodeSelector"],
        spec["affinity"],
        spec["tolerations"],
        spec["topologySpreadConstraints"],
        spec["priority"],
    ])
}

#[derive(Default)]
pub struct Shapes {
    known: HashMap<Value, Weak<Shape>>,
    next_id: u64,
    sweep_at: usize,
}

impl Shapes {
    pub fn of(&mut self, pod: &Pod) -> Arc<Shape> {
        if self.known.len() > self.sweep_at {
            self.known.retain(|_, shape| shape.strong_count() > 0);
            self.sweep_at = self.known.len() * 2 + 16;
        }
        let known = self.known.entry(signature(pod)).or_default();
        known.upgrade().unwrap_or_else(|| {
            self.next_id += 1;
            let shape = Arc::new(Shape::new(self.next_id, pod));
            *known = Arc::downgrade(&shape);
            shape
        })
    }
}
