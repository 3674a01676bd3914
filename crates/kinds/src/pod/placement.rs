//! Where a pod may run: affinity, spread and tolerations.

use foldhash::HashSet;
use skeg_api::{Value, names, value};

use crate::{At, Fault, defaults::change_items, meta};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
const POD_AFFINITIES: [&str; 2] = ["podAffinity", "podAntiAffinity"];

pub(super) fn affinity(at: At) {
    let weight = |term: At| {
        term.field("weight").invalid_if(!(1..=100).contains(&term.get("weight").int()), "must be in the range 1-100");
    };
    at.field("nodeAffinity").with(|nodes| {
        nodes.field(REQUIRED).with(node_selector);
        nodes.field(PREFERRED).each(weight).each(|term| node_term(term.field("preference")));
    });
    for name in POD_AFFINITIES {
        at.field(name).with(|pods| {
            pods.field(REQUIRED).each(pod_term);
            pods.field(PREFERRED).each(weight).each(|term| pod_term(term.field("podAffinityTerm")));
        });
    }
}

pub(crate) fn node_selector(at: At) {
    at.field("nodeSelectorTerms").required_because("must have at least one node selector term").each(node_term);
}

fn node_term(at: At) {
    at.field("matchExpressions").each(|requirement| {
        let values = requirement.field("values");
        match (requirement.get("operator").str(), values.value.items().len()) {
            ("In" | "NotIn", 0) => values.missing("must be specified when `operator` is 'In' or 'NotIn'"),
            ("Exists" | "DoesNotExist", 1..) => {
                values.forbidden("may not be specified when `operator` is 'Exists' or 'DoesNotExist'")
            }
            ("Gt" | "Lt", 0 | 2..) => values.missing("must be specified single value when `operator` is 'Lt' or 'Gt'"),
            ("In" | "NotIn" | "Exists" | "DoesNotExist" | "Gt" | "Lt", _) => {}
            _ => requirement.field("operator").invalid("not a valid selector operator"),
        }
        requirement.field("key").is(names::qualified_name);
    });
    at.field("matchFields").each(|requirement| {
        let values = requirement.field("values").each_is(names::dns_subdomain);
        if !matches!(requirement.get("operator").str(), "In" | "NotIn") {
            requirement.field("operator").invalid("not a valid selector operator");
        } else if values.value.items().len() != 1 {
            values.missing("must be only one value when `operator` is 'In' or 'NotIn' for node field selector");
        }
        requirement
            .field("key")
            .invalid_if(requirement.get("key") != "metadata.name", "not a valid field selector key");
    });
}

fn pod_term(at: At) {
    selector_with_keys(at);
    at.field("namespaceSelector").with(meta::selector);
    for name in at.get("namespaces").items() {
        at.field("namespace").holding(name).is(names::dns_label);
    }
    at.field("topologyKey").required_because("can not be empty");
    at.field("topologyKey").is(names::qualified_name);
}

fn selector_with_keys(at: At) {
    at.field("labelSelector").with(meta::selector);
    for name in ["matchLabelKeys", "mismatchLabelKeys"] {
        at.field(name)
            .forbidden_if(!at.has("labelSelector"), "must not be specified when labelSelector is not set")
            .each_is(names::qualified_name);
    }
    at.field("matchLabelKeys").each(|key| {
        key.invalid_if(
            at.get("mismatchLabelKeys").items().contains(key.value),
            "exists in both matchLabelKeys and mismatchLabelKeys",
        );
    });
}

pub(super) fn spread(at: At) {
    let mut seen = HashSet::default();
    at.each(|constraint| {
        constraint.field("maxSkew").positive();
        let key = constraint.field("topologyKey").required_because("can not be empty");
        let action = constraint.field("whenUnsatisfiable").one_of(&["DoNotSchedule", "ScheduleAnyway"]);
        if !seen.insert((key.value.text(), action.value.text())) {
            constraint.member("{topologyKey, whenUnsatisfiable}").holding(key.value).fail(Fault::Duplicate, "");
        }
        let problem = "can only use minDomains if whenUnsatisfiable=DoNotSchedule";
        constraint.field("minDomains").positive().invalid_if(action.value != "DoNotSchedule", problem);
        constraint.field("nodeAffinityPolicy").one_of(&["Honor", "Ignore"]);
        constraint.field("nodeTaintsPolicy").one_of(&["Honor", "Ignore"]);
        selector_with_keys(constraint);
    });
}

pub(crate) fn tolerations(at: At) {
    at.each(|toleration| {
        let (operator, effect) =
            (toleration.field("operator").one_of(&["Equal", "Exists"]), toleration.field("effect"));
        if !toleration.field("key").is(names::qualified_name).is_set() && operator.value != "Exists" {
            operator
                .or_empty()
                .invalid("operator must be Exists when `key` is empty, which means \"match all values and all keys\"");
        }
        if toleration.has("tolerationSeconds") && effect.value != "NoExecute" {
            effect.or_empty().invalid("effect must be 'NoExecute' when `tolerationSeconds` is set");
        }
        let value = operator.holding(toleration.get("value")).is(names::label_value);
        value.invalid_if(operator.value == "Exists", "value must be empty when `operator` is 'Exists'");
        effect.one_of(&["NoSchedule", "PreferNoSchedule", "NoExecute"]);
    });
}

/// Writes the pod's own labels, as its terms' `matchLabelKeys` and `mismatchLabelKeys` name them, into their selectors.
pub(super) fn resolve_label_keys(pod: &mut Value) {
    let labels = pod["metadata"]["labels"].clone();
    let resolve = |term: &mut Value| {
        for (list, operator) in [("matchLabelKeys", "In"), ("mismatchLabelKeys", "NotIn")] {
            for key in term[list].clone().strs() {
                if let (Some(value), true) = (labels.get(key), term["labelSelector"].is_set()) {
                    term["labelSelector"]["matchExpressions"]
                        .list_mut()
                        .push(value!({"key": key, "operator": operator, "values": [value]}));
                }
            }
        }
    };
    change_items(pod, "spec.topologySpreadConstraints", resolve);
    for name in POD_AFFINITIES.into_iter().filter(|name| pod["spec"]["affinity"][*name].is_set()).collect::<Vec<_>>() {
        change_items(pod, &format!("spec.affinity.{name}.{REQUIRED}"), resolve);
        change_items(pod, &format!("spec.affinity.{name}.{PREFERRED}"), |term| resolve(&mut term["podAffinityTerm"]));
    }
}
