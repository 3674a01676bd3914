//! What may change in a pod once it exists.

use skeg_api::{Value, View, core::PodSpec, names};

use crate::{At, defaults::change_items, syntax};

const MUTABLE: &str = "pod updates may not change fields other than `spec.containers[*].image`,\
    `spec.initContainers[*].image`,`spec.activeDeadlineSeconds`,`spec.tolerations` (only additions to existing \
    tolerations),`spec.terminationGracePeriodSeconds` (allow it to be set to 1 if it was previously negative)";
const CONTAINERS: [&str; 2] = ["containers", "initContainers"];

pub(super) fn validate(at: At) {
    at.field("metadata.annotations")
        .key("kubernetes.io/config.mirror")
        .frozen("may not add, remove or update mirror pod annotation");
    at.field("spec").changed().with(|spec| match at.subresource {
        "ephemeralcontainers" => ephemeral_containers(spec.field("ephemeralContainers")),
        "resize" => resize(spec),
        _ => main(spec),
    });
}

fn main(spec: At) {
    for list in CONTAINERS {
        if spec.get(list).items().len() != spec.old[list].items().len() {
            return spec.field(list).forbidden("pod updates may not add or remove containers");
        }
    }
    let deadline = spec.field("activeDeadlineSeconds");
    match (deadline.old.as_int(), deadline.value.as_int()) {
        (Some(old), Some(new)) if new > old => return deadline.invalid("must be less than or equal to previous value"),
        (Some(_), None) => deadline.invalid("must not update from a positive integer to nil value"),
        _ => {}
    }
    let tolerations = spec.field("tolerations");
    let same_but_for_seconds =
        |a: &Value, b: &Value| ["key", "operator", "value", "effect"].into_iter().all(|key| a[key] == b[key]);
    if !tolerations
        .old
        .items()
        .iter()
        .all(|old| tolerations.value.items().iter().any(|new| same_but_for_seconds(old, new)))
    {
        tolerations.forbidden("existing toleration can not be modified except its tolerationSeconds");
    }
    spec.field("schedulingGates").each(|gate| {
        if !spec.old["schedulingGates"].items().contains(gate.value) {
            gate.field("name").forbidden(format_args!(
                "only deletion is allowed, but found new scheduling gate '{}'",
                gate.get("name").str()
            ));
        }
    });

    let mut rest = spec.value.clone();
    for field in ["activeDeadlineSeconds", "tolerations", "schedulingGates"] {
        rest.set(field, &spec.old[field]);
    }
    for list in CONTAINERS {
        let mut old = spec.old[list].items().iter();
        change_items(&mut rest, list, |container| container.set("image", old.next().map(|old| &old["image"])));
    }
    if spec.old["schedulingGates"].is_set() {
        narrowing(spec, &mut rest);
    }
    if rest != *spec.old {
        let changed = rest
            .entries()
            .keys()
            .chain(spec.old.entries().keys())
            .find(|key| rest[key.as_str()] != spec.old[key.as_str()]);
        spec.forbidden(format_args!("{MUTABLE}; this one changes `spec.{}`", changed.map_or("", |key| key)));
    }
}

/// While a pod is gated, the nodes that it may run on can be narrowed.
fn narrowing(spec: At, rest: &mut Value) {
    let selector = spec.field("nodeSelector");
    if selector.old.entries().iter().any(|(key, value)| selector.value[key.as_str()] != *value) {
        selector.invalid("only additions to spec.nodeSelector are allowed (no mutations or deletions)");
    }
    let terms = spec.field("affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms");
    if terms.old.is_set() && terms.old.items().len() != terms.value.items().len() {
        terms.invalid("no additions/deletions to non-empty NodeSelectorTerms list are allowed");
    }
    terms.each(|term| {
        let only_adds = ["matchExpressions", "matchFields"]
            .into_iter()
            .all(|list| term.get(list).items().starts_with(term.old[list].items()));
        term.invalid_if(!only_adds, "only additions are allowed (no mutations or deletions)");
    });
    rest.set("nodeSelector", selector.old);
    if ["podAffinity", "podAntiAffinity"].into_iter().all(|key| spec.get("affinity")[key] == spec.old["affinity"][key])
    {
        rest.set("affinity", &spec.old["affinity"]);
    }
}

fn ephemeral_containers(at: At) {
    for old in at.old.items() {
        match at.value.items().iter().find(|new| new["name"] == old["name"]) {
            None => at.forbidden(format_args!("existing ephemeral containers {} may not be removed", old["name"])),
            Some(new) if new != old => {
                at.forbidden(format_args!("existing ephemeral containers {} may not be changed", old["name"]))
            }
            Some(_) => {}
        }
    }
}

fn resize(spec: At) {
    let [old_class, new_class] = [spec.old, spec.value].map(|spec| PodSpec::qos_class(View::of(spec)));
    spec.holding(&new_class.into())
        .invalid_if(old_class != new_class, "Pod QOS Class may not change as a result of resizing");
    spec.forbidden_if(spec.has("resources"), "pods with pod-level resources cannot be resized");
    for list in CONTAINERS {
        spec.field(list).each(|container| {
            let resources = container.field("resources");
            let runs_once = list == "initContainers" && container.get("restartPolicy") != "Always";
            spec.forbidden_if(
                runs_once && resources.is_changed(),
                "resources for non-sidecar init containers are immutable",
            );
            for (side, name) in [(resources.field("requests"), "requests"), (resources.field("limits"), "limits")] {
                if side.old.entries().keys().any(|key| side.value[key.as_str()].is_null()) {
                    side.forbidden(format_args!("resource {name} cannot be removed"));
                }
                let mut others =
                    side.value.entries().iter().filter(|(key, _)| !matches!(key.as_str(), "cpu" | "memory"));
                spec.forbidden_if(
                    others.any(|(key, amount)| side.old[key.as_str()] != *amount),
                    "only cpu and memory resources are mutable",
                );
            }
        });
    }
}

pub(super) fn status(at: At) {
    let (status, spec) = (at.field("status"), at.get("spec"));
    status.field("conditions").changed().each(|condition| {
        condition.member("Type").holding(condition.get("type")).is(names::qualified_name);
        condition.field("observedGeneration").non_negative();
    });
    status.field("observedGeneration").non_negative();
    status.field("nominatedNodeName").is(names::dns_subdomain);
    status.field("qosClass").immutable();
    for list in ["podIPs", "hostIPs"] {
        status.field(list).changed().each(|entry| {
            entry.holding(entry.get("ip")).is(syntax::ip);
        });
    }
    status.field("containerStatuses").changed().each(|container| {
        let old = status.old["containerStatuses"].items().iter().find(|old| old["name"] == *container.get("name"));
        let ended = old.map(|old| &old["state"]["terminated"]).filter(|ended| ended.is_set());
        let is_final = ended.is_some_and(|ended| {
            spec["restartPolicy"] == "Never" || spec["restartPolicy"] == "OnFailure" && ended["exitCode"].int() == 0
        });
        container.field("state").forbidden_if(
            is_final && !container.has("state.terminated"),
            "may not be transitioned to non-terminated state",
        );
    });
}
