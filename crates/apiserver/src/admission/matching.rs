//! Whether a webhook or a policy is about a request.

use std::sync::Arc;

use skeg_api::{Object, Value, View, core::Namespace, meta::LabelSelector};

use super::Admission;
use crate::{registry::Resource, server::Core};

/// A webhook sees neither its own configuration, or a broken one could not be mended, nor what the server needs in
/// order to start, when no webhook's pod may be running yet.
pub fn is_exempt(admission: &Admission) -> bool {
    admission.call.is_bootstrap || admission.call.resource.id.group == "admissionregistration.k8s.io"
}

/// The version of the resource that it wants to see, if it matches. `rules` and `excluded` are lists of rules, and
/// `criteria` has the selectors and the match policy.
pub fn version_wanted(
    core: &Core,
    admission: &Admission,
    object: &Value,
    criteria: &Value,
    rules: &Value,
    excluded: &Value,
) -> Option<Arc<Resource>> {
    let requested = &admission.call.resource;
    let name = object["metadata"].get("name").map_or(admission.call.name.as_str(), Value::str);
    let find = |rules: &Value| {
        let covers = |resource: &Resource| rules.items().iter().any(|rule| is_covered(rule, admission, resource, name));
        if covers(requested) {
            return Some(requested.clone());
        }
        let has_equivalents =
            requested.custom.is_some() || matches!(requested.id.plural.as_str(), "events" | "horizontalpodautoscalers");
        let is_equivalent =
            |other: &Arc<Resource>| Arc::ptr_eq(&other.collection, &requested.collection) && covers(other);
        (has_equivalents && criteria["matchPolicy"] != "Exact" && rules.is_set())
            .then(|| core.resources().into_iter().find(is_equivalent))
            .flatten()
    };
    let wanted = if rules.is_set() { find(rules)? } else { requested.clone() };
    (find(excluded).is_none() && is_selected(core, admission, object, criteria)).then_some(wanted)
}

fn is_covered(rule: &Value, admission: &Admission, resource: &Resource, name: &str) -> bool {
    let lists = |key: &str, wanted: &str| rule[key].strs().any(|listed| listed == "*" || listed == wanted);
    let is_resource = |listed: &str| {
        let (plural, subresource) = listed.split_once('/').unwrap_or((listed, ""));
        (plural == "*" || plural == resource.id.plural)
            && (subresource == "*" || subresource == admission.call.subresource)
    };
    rule["resources"].strs().any(is_resource)
        && lists("operations", admission.operation.name())
        && lists("apiGroups", &resource.id.group)
        && lists("apiVersions", &resource.id.version)
        && rule["scope"] != if resource.namespaced { "Cluster" } else { "Namespaced" }
        && rule.get("resourceNames").is_none_or(|names| names.strs().any(|listed| listed == name))
}

fn is_selected(core: &Core, admission: &Admission, object: &Value, criteria: &Value) -> bool {
    let [namespaces, objects] = ["namespaceSelector", "objectSelector"].map(|key| LabelSelector::of(&criteria[key]));
    let selects = |selector: &LabelSelector, object: &Value| selector.matches(View::of(&object["metadata"]["labels"]));
    let is_in_namespace = || match &admission.call.resource {
        resource if resource.is("", "namespaces") => {
            selects(namespaces, if object.is_set() { object } else { admission.old })
        }
        resource if resource.namespaced => {
            namespaces.matches(core.cache.get::<Namespace>("", &admission.call.namespace).unwrap_or_default().labels())
        }
        _ => true,
    };
    (objects.raw().is_zero()
        || [object, admission.old].into_iter().any(|side| side["metadata"].is_set() && selects(objects, side)))
        && (namespaces.raw().is_zero() || is_in_namespace())
}
