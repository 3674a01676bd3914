//! What is valid in a pod but surely not meant.

use foldhash::HashSet;

use crate::At;

const RENAMED_LABELS: [(&str, &str); 5] = [
    ("beta.kubernetes.io/arch", "deprecated since v1.14; use \"kubernetes.io/arch\" instead"),
    ("beta.kubernetes.io/os", "deprecated since v1.14; use \"kubernetes.io/os\" instead"),
    (
        "failure-domain.beta.kubernetes.io/region",
        "deprecated since v1.17; use \"topology.kubernetes.io/region\" instead",
    ),
    ("failure-domain.beta.kubernetes.io/zone", "deprecated since v1.17; use \"topology.kubernetes.io/zone\" instead"),
    ("beta.kubernetes.io/instance-type", "deprecated since v1.17; use \"node.kubernetes.io/instance-type\" instead"),
];
const RETIRED_VOLUMES: [&str; 9] =
    ["photonPersistentDisk", "gitRepo", "scaleIO", "flocker", "storageos", "quobyte", "glusterfs", "cephfs", "rbd"];

pub(super) fn of_spec(spec: At) {
    let label = |key: &str, at: At| {
        RENAMED_LABELS.iter().filter(|(old, _)| *old == key).for_each(|(_, warning)| at.warn(warning))
    };
    spec.field("nodeSelector").each_entry(label);
    spec.field("affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms").each(|term| {
        term.field("matchExpressions")
            .each(|requirement| label(requirement.get("key").str(), requirement.field("key")));
    });
    spec.field("topologySpreadConstraints").each(|constraint| {
        label(constraint.get("topologyKey").str(), constraint.field("topologyKey"));
        if !constraint.has("labelSelector") {
            constraint.field("labelSelector").warn("a null labelSelector results in matching no pod");
        }
    });
    spec.field("volumes").each(|volume| {
        for source in volume.value.entries().keys().filter(|key| RETIRED_VOLUMES.contains(&key.as_str())) {
            volume.field(source).warn("deprecated, and no longer works");
        }
    });
    repeats(spec.field("hostAliases"), "ip", |at, value| at.field("ip").warn(format_args!("duplicate ip {value:?}")));
    repeats(spec.field("imagePullSecrets"), "name", |at, value| {
        at.field("name").warn(format_args!("duplicate name {value:?}"))
    });
    spec.field("imagePullSecrets").each(|secret| {
        if !secret.has("name") {
            secret.field("name").warn("invalid empty name \"\"");
        }
    });
    let (mut port_names, mut ports) = (HashSet::default(), HashSet::default());
    for list in ["initContainers", "containers"] {
        spec.field(list).each(|container| {
            for side in ["resources.limits", "resources.requests"] {
                container.field(side).each_entry(|name, amount| {
                    if matches!(name, "memory" | "ephemeral-storage")
                        && amount.quantity().is_some_and(|bytes| !bytes.is_whole())
                    {
                        amount.warn(format_args!(
                            "fractional byte value {} is invalid, must be an integer",
                            amount.value
                        ));
                    }
                });
            }
            repeats(container.field("env"), "name", |at, name| {
                at.warn(format_args!("hides previous definition of {name:?}, which may be dropped when using apply"));
            });
            container.field("ports").each(|port| {
                if port.has("hostIP") && !port.has("hostPort") {
                    port.warn("hostIP set without hostPort");
                }
                if !ports.insert(["containerPort", "protocol", "hostIP", "hostPort"].map(|key| port.get(key).clone())) {
                    port.warn("duplicate port definition");
                }
                if port.has("name") && !port_names.insert(port.get("name").text()) {
                    port.warn(format_args!(
                        "duplicate port name {}, services and probes that select ports by name will use the first",
                        port.get("name")
                    ));
                }
            });
        });
    }
}

fn repeats(list: At, key: &str, warn: impl Fn(At, &str)) {
    if list.value.items().len() > 1 {
        let mut seen = HashSet::default();
        list.items().filter(|item| !seen.insert(item.get(key))).for_each(|item| warn(item, item.get(key).str()));
    }
}
