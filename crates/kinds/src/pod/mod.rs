//! Pods, and the pod template that every workload has.

mod container;
mod defaults;
mod placement;
mod row;
mod security;
mod spec;
mod update;
mod volume;
mod warnings;

pub(crate) use container::{quantity_of, resource_name};
pub(crate) use defaults::DEFAULTS;
pub(crate) use placement::{node_selector, tolerations};
use skeg_api::{Value, View, core::PodSpec, value};
pub(crate) use volume::source as volume_source;

use crate::{At, Kind, Write, defaults::change_items, meta, table};

pub(crate) static POD: Kind = Kind {
    prepare,
    validate,
    validate_status: update::status,
    status_keeps: &["spec", "metadata.deletionTimestamp", "metadata.ownerReferences"],
    generation: &["spec"],
    returns_deleted: true,
    selectable: &[
        "spec.nodeName",
        "spec.restartPolicy",
        "spec.schedulerName",
        "spec.serviceAccountName",
        "spec.hostNetwork=spec.hostNetwork|'false'",
        "status.phase",
        "status.podIP",
        "status.nominatedNodeName",
    ],
    columns: "Name, Ready, Status, Restarts, Age, IP*, Node*, Nominated Node*, Readiness Gates*",
    cells: row::cells,
    ..Kind::PLAIN
};

pub(crate) static TEMPLATE: Kind = Kind {
    validate: |at| {
        at.field("template").with(template);
    },
    generation: &["template"],
    returns_deleted: true,
    columns: "Name, Containers, Images, Pod Labels",
    cells: |object, _| {
        let template = &object["template"];
        value!([table::containers(template), table::images(template), table::labels(&template["metadata"]["labels"])])
    },
    ..Kind::PLAIN
};

fn prepare(pod: &mut Value, write: &Write) {
    match write.subresource {
        "" if write.is_create() => {
            let spec: &PodSpec = View::of(&pod["spec"]);
            let mut status = value!({"phase": "Pending", "qosClass": spec.qos_class()});
            if !spec.scheduling_gates().is_empty() {
                status["conditions"] = value!([{
                    "type": "PodScheduled", "status": "False", "reason": "SchedulingGated",
                    "message": "Scheduling is blocked due to non-empty scheduling gates",
                    "lastProbeTime": null, "lastTransitionTime": write.now,
                }]);
            }
            pod["status"] = status;
            placement::resolve_label_keys(pod);
        }
        "status" => crate::defaults::fill(pod, "status.qosClass", &write.old["status"]["qosClass"]),
        "ephemeralcontainers" => {
            let wanted = std::mem::replace(pod, with_owners_of(write.old, pod));
            pod["spec"].set("ephemeralContainers", &wanted["spec"]["ephemeralContainers"]);
        }
        "resize" => {
            let wanted = std::mem::replace(pod, with_owners_of(write.old, pod));
            for list in ["spec.containers", "spec.initContainers"] {
                let mut resized = wanted.at(list).items().iter();
                change_items(pod, list, |container| {
                    if let Some(new) = resized.next().filter(|new| new["name"] == container["name"]) {
                        ["resources", "resizePolicy"].into_iter().for_each(|key| container.set(key, &new[key]));
                    }
                });
            }
        }
        _ => {}
    }
}

fn with_owners_of(old: &Value, new: &Value) -> Value {
    let mut pod = old.clone();
    pod["metadata"].set("managedFields", &new["metadata"]["managedFields"]);
    pod
}

fn validate(at: At) {
    at.field("metadata.annotations").changed().with(annotations);
    let spec = at.field("spec");
    spec.changed().with(spec::validate).with(|spec| {
        for list in ["containers", "initContainers", "ephemeralContainers"] {
            spec.field(list).each(|container| {
                let image = container.field("image");
                image.invalid_if(image.str() != image.str().trim(), "must not have leading or trailing whitespace");
            });
        }
    });
    if at.is_update {
        return update::validate(at);
    }
    spec.field("ephemeralContainers")
        .forbidden_if(true, "cannot be set on create; use the ephemeralcontainers updates instead");
    spec.field("nodeName")
        .forbidden_if(spec.has("schedulingGates"), "cannot be set until all schedulingGates have been cleared");
    at.field("metadata.annotations")
        .key("kubernetes.io/config.mirror")
        .invalid_if(!spec.has("nodeName"), "must set spec.nodeName if mirror pod annotation is set");
    warnings::of_spec(spec);
}

fn annotations(at: At) {
    at.key("controller.kubernetes.io/pod-deletion-cost").with(|cost| {
        cost.invalid_if(cost.str().parse::<i32>().is_err() || cost.str().starts_with('+'), "must be a 32bit integer");
    });
}

/// A `PodTemplateSpec`.
pub(crate) fn template(at: At) {
    at.changed().with(|at| {
        at.field("labels").holding(at.get("metadata.labels")).with(meta::labels);
        at.field("annotations").holding(at.get("metadata.annotations")).with(meta::annotations).with(annotations);
        at.field("spec").with(spec::validate).with(warnings::of_spec);
        at.field("spec.ephemeralContainers").forbidden_if(true, "ephemeral containers not allowed in pod template");
    });
}

#[cfg(test)]
mod tests;
