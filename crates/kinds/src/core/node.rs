use std::collections::BTreeSet;

use foldhash::HashSet;
use skeg_api::{Time, Value, names, value};

use crate::{
    At, Fault, Kind,
    defaults::fill,
    pod, syntax,
    table::{self, NONE},
};

pub(crate) static NODE: Kind = Kind {
    validate,
    validate_status: status,
    creates_status: true,
    selectable: &["spec.unschedulable=spec.unschedulable|'false'"],
    columns: "Name, Status, Roles, Age, Version, Internal-IP*, External-IP*, OS-Image*, Kernel-Version*, Container-Runtime*",
    cells,
    ..Kind::PLAIN
};

/// The first of `podCIDRs` is `podCIDR`, which wins where they differ.
pub(super) fn spec_defaults(spec: &mut Value) {
    fill(spec, "podCIDR", spec["podCIDRs"][0].clone());
    if spec["podCIDR"] != spec["podCIDRs"][0] {
        spec.set("podCIDRs", value!([spec["podCIDR"]]));
    }
}

fn validate(at: At) {
    let mut seen = HashSet::default();
    at.field("metadata.taints").holding(at.get("spec.taints")).each(|taint| {
        taint.field("key").is(names::qualified_name);
        taint.field("value").is(names::label_value);
        taint.field("effect").required().one_of(&["NoSchedule", "PreferNoSchedule", "NoExecute"]);
        if !seen.insert((taint.get("key").text(), taint.get("effect").text())) {
            taint.fail(Fault::Duplicate, "taints must be unique by key and effect pair");
        }
    });
    at.field("spec.podCIDRs").each_is(syntax::cidr).unique("");
    for field in ["spec.podCIDRs", "spec.providerID"].into_iter().filter(|field| at.old.at(field).is_set()) {
        at.field(field).frozen("node updates may not change this, except from empty to a valid value");
    }
    status(at);
}

fn status(at: At) {
    for list in ["status.capacity", "status.allocatable"] {
        at.field(list).changed().each_entry(pod::quantity_of);
    }
    at.field("status.addresses").changed().unique("");
}

fn cells(node: &Value, _: Time) -> Value {
    let ready = table::condition(node, "Ready");
    let readiness = if ready.is_null() {
        "Unknown"
    } else if ready["status"] == "True" {
        "Ready"
    } else {
        "NotReady"
    };
    let cordon = if node["spec"]["unschedulable"].is_true() { ",SchedulingDisabled" } else { "" };
    let labels = &node["metadata"]["labels"];
    let roles = labels.entries().keys().filter_map(|key| key.strip_prefix("node-role.kubernetes.io/"));
    let roles: BTreeSet<_> =
        roles.chain(labels["kubernetes.io/role"].as_str()).filter(|role| !role.is_empty()).collect();
    let address = |wanted: &str| {
        node["status"]["addresses"]
            .items()
            .iter()
            .find(|address| address["type"] == wanted)
            .map_or(NONE, |found| found["address"].str())
    };
    let info = |key: &str| table::or(&node["status"]["nodeInfo"][key], "<unknown>");
    value!([
        format!("{readiness}{cordon}"),
        table::joined(roles, NONE),
        node["status"]["nodeInfo"]["kubeletVersion"].str(),
        address("InternalIP"),
        address("ExternalIP"),
        info("osImage"),
        info("kernelVersion"),
        info("containerRuntimeVersion"),
    ])
}
