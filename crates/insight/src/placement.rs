//! Why a pod has no node, a claim no volume, or a node no health.

use skeg_api::{
    Object, condition,
    core::{Node, PersistentVolumeClaim, Pod},
    storage::StorageClass,
    volume::SELECTED_NODE,
};

use crate::{
    finding::{Finding, Stage, Stuck, abridged},
    snapshot::Snapshot,
};

/// A phrase of the scheduler's message, and what to do about it.
const MENDS: [(&str, &str); 9] = [
    ("Insufficient", "lower the pod's requests, free some room, or add a node"),
    (
        "free ports",
        "drop the hostPort or add a node; in a rollout, allow maxUnavailable: 1 so that the old pod frees the port",
    ),
    ("ReadWriteOncePod", "only one pod can use the claim; in a rollout, use the Recreate strategy"),
    ("affinity rules", "relax the pod affinity or anti-affinity, or add a node that meets it"),
    ("topology spread", "relax topologySpreadConstraints, or add a node in the emptiest domain"),
    ("node affinity/selector", "correct nodeSelector or the node affinity, or label a node to match"),
    ("taint", "add a toleration, or remove the taint"),
    ("unschedulable", "run kubectl uncordon on a node"),
    ("Too many pods", "add a node, or raise its limit on pods"),
];

impl Snapshot {
    pub fn unscheduled(&self, pod: &Pod) -> Stuck {
        let spec = pod.spec();
        if !spec.scheduling_gates().is_empty() {
            let gates: Vec<&str> = spec.scheduling_gates().iter().map(|gate| gate.name()).collect();
            let evidence = format!("it is held by the scheduling gates {}", gates.join(", "));
            return Stuck::new(
                Stage::Schedule,
                evidence,
                "get whatever set the gate to remove it, or remove it from the pod",
            );
        }
        for name in pod.claims().filter(|_| self.sees::<PersistentVolumeClaim>()) {
            let Some(claim) = self.get::<PersistentVolumeClaim>(pod.namespace(), &name) else {
                return Stuck::new(
                    Stage::Volume,
                    format!("claim {name} does not exist"),
                    "create the claim, or correct claimName",
                );
            };
            if let Some(stuck) = self.unbound(&claim) {
                return stuck;
            }
        }
        let Some(refusal) =
            condition(pod.status().conditions(), "PodScheduled").filter(|held| held.status() == "False")
        else {
            let evidence = format!("the scheduler {:?} has not looked at it", spec.scheduler_name());
            return Stuck::new(
                Stage::Schedule,
                evidence,
                "check that a scheduler of that name is running, or remove schedulerName",
            );
        };
        let message = refusal
            .message()
            .split(" preemption:")
            .next()
            .unwrap_or_default()
            .trim_end_matches(" no new claims to deallocate,");
        let mend = MENDS
            .iter()
            .find(|(phrase, _)| message.contains(phrase))
            .map_or("add a node that suits the pod", |(_, mend)| mend);
        let is_storage = message.to_lowercase().contains("persistentvolume") || message.contains("persistent volumes");
        let nodes = self.within::<Node>("");
        let objections =
            nodes.iter().filter_map(|node| Some(format!("{}: {}", node.name(), self.objection(pod, node, message)?)));
        Stuck::new(if is_storage { Stage::Volume } else { Stage::Schedule }, message, mend)
            .and(abridged(objections.collect()))
            .since(refusal.last_transition_time())
    }

    /// The particulars that the scheduler's message leaves out.
    fn objection(&self, pod: &Pod, node: &Node, message: &str) -> Option<String> {
        let spec = pod.spec();
        if let Some(taint) = spec.repelling_taint(node) {
            let value = if taint.value().is_empty() { String::new() } else { format!("={}", taint.value()) };
            return Some(format!("has the taint {}{value}:{}", taint.key(), taint.effect()));
        }
        if let Some((key, value)) =
            spec.node_selector().iter().find(|(key, value)| node.labels().get(key) != Some(*value))
        {
            return Some(format!("lacks the label {key}={value}"));
        }
        if let Some(required) = spec.required_node_affinity().filter(|required| !required.matches(node)) {
            let expressions = required.node_selector_terms().iter().flat_map(|term| term.match_expressions());
            let wanted: Vec<_> =
                expressions.map(|one| format!("{} {} {}", one.key(), one.operator(), one.values().raw())).collect();
            return Some(format!("does not meet the node affinity {}", wanted.join(", ")));
        }
        let ports = |pod: &Pod| -> Vec<i64> {
            pod.spec()
                .all_containers()
                .flat_map(|one| one.ports())
                .map(|port| port.host_port())
                .filter(|port| *port > 0)
                .collect()
        };
        let neighbours = self.find::<Pod>(|all| all.on_node(node.name()));
        let mut rivals = neighbours.iter().filter(|other| !other.is_finished());
        if let Some(taken) =
            rivals.find_map(|other| Some((other, ports(other).into_iter().find(|port| ports(pod).contains(port))?)))
        {
            return Some(format!("host port {} is held by pod {}", taken.1, taken.0.name()));
        }
        let (name, wanted) =
            spec.total_requests().into_iter().find(|(name, _)| message.contains(&format!("Insufficient {name}")))?;
        let all = node.status().allocatable().get(&name).unwrap_or_default();
        Some(format!("offers {all} of {name} to all its pods, and this one asks for {wanted}"))
    }

    pub fn claim(&self, claim: &PersistentVolumeClaim) -> Finding {
        let summary = match claim.spec().volume_name() {
            "" if self.awaits_consumer(claim) => "waiting for its first pod, as its class asks".to_owned(),
            "" => claim.status().phase().to_owned(),
            volume => format!("{}, volume {volume}", claim.status().phase()),
        };
        Finding::of(claim, summary).stuck(self.unbound(claim))
    }

    fn awaits_consumer(&self, claim: &PersistentVolumeClaim) -> bool {
        let class = self.get::<StorageClass>("", claim.class_name());
        class.is_some_and(|class| class.volume_binding_mode() == Some("WaitForFirstConsumer"))
            && claim.spec().volume_name().is_empty()
            && !claim.annotations().contains(SELECTED_NODE)
    }

    fn unbound(&self, claim: &PersistentVolumeClaim) -> Option<Stuck> {
        let (name, class_name, volume) = (claim.name(), claim.class_name(), claim.spec().volume_name());
        let (evidence, mend) = match (claim.status().phase(), self.get::<StorageClass>("", class_name)) {
            _ if claim.is_terminating() => {
                (format!("claim {name} is being deleted"), "wait until it has gone, and create it again")
            }
            ("Bound", _) => return None,
            _ if self.awaits_consumer(claim) => return None,
            ("Lost", _) => {
                (format!("claim {name} has lost its volume {volume}"), "restore the volume, or make a new claim")
            }
            _ if !volume.is_empty() => {
                (format!("claim {name} is not bound to {volume}, which it names"), "create that volume, or free it")
            }
            (_, Some(class)) => (
                format!("claim {name} waits for the provisioner {} of class {class_name}", class.provisioner()),
                "check that the provisioner is running, or create a matching PersistentVolume",
            ),
            (_, None) if class_name.is_empty() => (
                format!("claim {name} has no storage class, and no volume matches it"),
                "name a class, or create a matching PersistentVolume",
            ),
            (_, None) => (
                format!("claim {name} names the storage class {class_name}, which does not exist"),
                "correct storageClassName; see kubectl get storageclass",
            ),
        };
        let warning = self.last_event(claim, |event| event.r#type() == "Warning");
        Some(Stuck::new(Stage::Volume, evidence, mend).and(warning.as_ref().map(|event| event.message())))
    }

    pub fn node(&self, node: &Node) -> Finding {
        let conditions = node.status().conditions();
        let unready = (!node.is_ready()).then(|| {
            let ready = condition(conditions, "Ready").cloned().unwrap_or_default();
            let mend = match ready.status() {
                "False" => "mend what the message names, on that machine",
                _ => "check that the machine is on, that its agent runs, and that it can reach the API",
            };
            Stuck::new(Stage::Ready, format!("node {} is not Ready", node.name()), mend)
                .and([ready.message()])
                .since(ready.last_transition_time())
        });
        let is_trouble = |kind: &str| kind.ends_with("Pressure") || kind == "NetworkUnavailable";
        let troubled =
            conditions.iter().find(|held| held.status() == "True" && is_trouble(held.r#type())).map(|held| {
                let stage = if held.r#type() == "NetworkUnavailable" { Stage::Network } else { Stage::Schedule };
                Stuck::new(stage, format!("{}: {}", held.r#type(), held.message()), "free what the node is short of")
                    .since(held.last_transition_time())
            });
        let cordoned = node.spec().unschedulable().then(|| {
            Stuck::new(
                Stage::Schedule,
                "it is cordoned, and takes no new pod",
                format!("kubectl uncordon {}", node.name()),
            )
        });
        Finding::of(node, if node.is_ready() { "Ready" } else { "NotReady" }).stuck(unready.or(troubled).or(cordoned))
    }
}
