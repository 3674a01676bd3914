//! The Node authorizer: a node reads only what its own pods need. Admission confines what it writes.

use skeg_api::{
    Object, Value,
    core::{PersistentVolume, PersistentVolumeClaim, Pod},
};

use super::{Attributes, User};
use crate::server::Core;

pub fn node_name(user: &User) -> Option<&str> {
    user.username()
        .strip_prefix("system:node:")
        .filter(|name| !name.is_empty() && user.groups().contains("system:nodes"))
}

pub fn may(core: &Core, node: &str, request: &Attributes) -> bool {
    let Attributes { verb, namespace, name, .. } = request;
    let is_one_of = |verbs: &str| verbs.split(' ').any(|known| known == verb);
    let (reads, is_own) = (is_one_of("get list watch"), name == node);
    let selects_own = || request.selected("spec.nodeName").is_some_and(|selected| selected == node);
    let own_pods = || core.cache.of::<Pod>().by_term(node).into_iter().map(|stored| Pod::from(stored.value.clone()));
    let is_used = |uses: fn(&Pod, &str) -> bool| {
        !name.is_empty() && own_pods().any(|pod| pod.namespace() == namespace && uses(&pod, name))
    };

    match (request.resource.group.as_str(), request.resource.plural.as_str(), request.subresource.as_str()) {
        ("", "nodes", "") => reads && is_own || is_one_of("create update patch"),
        ("", "nodes" | "pods", "status") => {
            is_one_of("update patch") || verb == "get" && request.resource.plural == "nodes" && is_own
        }
        ("", "pods", "") if reads => selects_own() || is_used(|pod, name| pod.name() == name),
        ("", "pods", "") => is_one_of("create delete"),
        ("", "pods", "eviction") => verb == "create",
        ("", "secrets", "") => reads && is_used(uses_secret),
        ("", "configmaps", "") => {
            reads
                && is_used(|pod, name| {
                    refers(pod.spec().raw(), &["configMap", "configMapRef", "configMapKeyRef"], name)
                })
        }
        ("", "persistentvolumeclaims", "") => reads && is_used(|pod, name| claims(pod).any(|claim| claim == name)),
        ("", "persistentvolumeclaims", "status") => {
            is_one_of("get update patch") && is_used(|pod, name| claims(pod).any(|claim| claim == name))
        }
        ("", "persistentvolumes", "") => {
            reads
                && core
                    .cache
                    .get::<PersistentVolume>("", name)
                    .is_some_and(|volume| own_pods().any(|pod| mounts(core, &pod, &volume)))
        }
        ("", "serviceaccounts", "") => verb == "get" && is_used(|pod, name| pod.spec().service_account_name() == name),
        ("", "serviceaccounts", "token") => {
            verb == "create" && is_used(|pod, name| pod.spec().service_account_name() == name)
        }
        ("", "services", "") | ("node.k8s.io", "runtimeclasses", "") | ("storage.k8s.io", "csidrivers", "") => reads,
        ("", "endpoints", "") => verb == "get",
        ("" | "events.k8s.io", "events", "") => is_one_of("create update patch"),
        ("coordination.k8s.io", "leases", "") => {
            namespace == "kube-node-lease" && (verb == "create" || is_own && is_one_of("get update patch delete"))
        }
        ("storage.k8s.io", "csinodes", "") => verb == "create" || is_own && is_one_of("get update patch delete"),
        ("resource.k8s.io", "resourceslices", "") => is_one_of("list watch deletecollection") && selects_own(),
        ("certificates.k8s.io", "certificatesigningrequests", "") => reads || verb == "create",
        ("authentication.k8s.io", "tokenreviews", "")
        | ("authorization.k8s.io", "subjectaccessreviews" | "localsubjectaccessreviews", "") => verb == "create",
        _ => false,
    }
}

/// Whether a reference under one of these keys, anywhere in a spec, has this name.
fn refers(within: &Value, keys: &[&str], name: &str) -> bool {
    let is_reference =
        |key: &str, value: &Value| keys.contains(&key) && (value["name"] == name || value["secretName"] == name);
    within.items().iter().any(|item| refers(item, keys, name))
        || within.entries().iter().any(|(key, value)| is_reference(key, value) || refers(value, keys, name))
}

fn uses_secret(pod: &Pod, name: &str) -> bool {
    pod.spec().image_pull_secrets().iter().any(|secret| secret.name() == name)
        || refers(pod.spec().raw(), &["secret", "secretRef", "secretKeyRef", "nodePublishSecretRef", "azureFile"], name)
}

fn claims(pod: &Pod) -> impl Iterator<Item = String> {
    pod.spec().volumes().iter().filter_map(|volume| match volume.persistent_volume_claim() {
        Some(source) => Some(source.claim_name().into()),
        None => volume.ephemeral().map(|_| format!("{}-{}", pod.name(), volume.name())),
    })
}

/// The volume must name the claim, since anyone who makes a claim can make it name any volume.
fn mounts(core: &Core, pod: &Pod, volume: &PersistentVolume) -> bool {
    volume.spec().claim_ref().is_some_and(|claim| {
        claim.namespace() == pod.namespace()
            && claims(pod).any(|used| used == claim.name())
            && core.cache.get::<PersistentVolumeClaim>(claim.namespace(), claim.name()).is_some()
    })
}
