//! A node changes only itself and its own pods, so that one stolen certificate does not give away the cluster.

use skeg_api::{ApiResult, Value, core::Pod};

use super::{Admission, Operation};
use crate::{access, server::Core};

/// The labels under Kubernetes' own domains that a node may set on itself. Others may steer workloads to it.
const OWN_LABELS: [&str; 10] = [
    "kubernetes.io/hostname",
    "kubernetes.io/arch",
    "kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];

pub fn enforce(core: &Core, admission: &Admission, object: &Value) -> ApiResult<()> {
    let (call, old) = (admission.call, admission.old);
    let Some(node) = access::node_name(&call.user) else { return Ok(()) };
    let name = object["metadata"].get("name").map_or(call.name.as_str(), Value::str);
    let runs =
        |name: &str| core.cache.get::<Pod>(&call.namespace, name).is_some_and(|pod| pod.spec().node_name() == node);
    let (resource, is_same) = (&call.resource, |path| object.at(path) == old.at(path));

    let breach = match (resource.id.plural.as_str(), call.subresource.as_str(), admission.operation) {
        _ if !resource.is_builtin() => None,
        ("nodes" | "leases" | "csinodes", ..) if name != node => Some("it may change only its own".into()),
        ("nodes", _, Operation::Update) if !is_same("spec.taints") || !is_same("metadata.ownerReferences") => {
            Some("it may not modify its taints or owners".into())
        }
        // Its peers route to these, so a node that chose its own could draw other nodes' traffic.
        ("nodes", ..) if !is_same("spec.podCIDRs") && object.is_set() => Some("it may not choose its pod range".into()),
        ("nodes", _, Operation::Create | Operation::Update) => {
            reserved_label(object, old).map(|label| format!("it may not set the label {label}"))
        }
        ("pods", "", Operation::Create) => mirror_problem(node, object).map(String::from),
        ("pods", "status", _) if !is_same("metadata.labels") => Some("it may not change a pod's labels".into()),
        ("pods", ..) if !runs(&call.name) => Some("the pod is not on it".into()),
        ("serviceaccounts", "token", _) => {
            let bound = &object["spec"]["boundObjectRef"];
            (bound["kind"] != "Pod" || bound["uid"].is_null() || !runs(bound["name"].str()))
                .then(|| "the token must be bound to a pod that is on it".into())
        }
        ("persistentvolumeclaims", ..)
            if !is_same("status.phase") || !is_same("metadata.labels") || !is_same("metadata.annotations") =>
        {
            Some("it may update only a claim's capacity and conditions".into())
        }
        _ => None,
    };
    breach.map_or(Ok(()), |why: String| {
        Err(admission.forbid(object, format!("node {node:?} is not allowed to do this: {why}")))
    })
}

fn reserved_label<'a>(new: &'a Value, old: &'a Value) -> Option<&'a str> {
    let (new, old) = (&new["metadata"]["labels"], &old["metadata"]["labels"]);
    let mut changed =
        new.entries().keys().chain(old.entries().keys()).map(|key| key.as_str()).filter(|key| new[*key] != old[*key]);
    changed.find(|key| {
        let domain = key.split_once('/').map_or("", |(domain, _)| domain);
        let is_under =
            |parent: &str| domain.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
        (is_under("kubernetes.io") || is_under("k8s.io"))
            && !OWN_LABELS.contains(key)
            && !is_under("kubelet.kubernetes.io")
            && !is_under("node.kubernetes.io")
    })
}

/// A mirror pod may refer to no other object, since the node would then be allowed to read it.
fn mirror_problem(node: &str, pod: &Value) -> Option<&'static str> {
    fn refers(within: &Value) -> bool {
        const REFERENCES: &str = "secret secretRef secretKeyRef nodePublishSecretRef azureFile imagePullSecrets configMap configMapRef \
            configMapKeyRef persistentVolumeClaim ephemeral resourceClaims serviceAccountName serviceAccountToken";
        let is_reference = |key: &str| REFERENCES.split_whitespace().any(|reference| reference == key);
        within.items().iter().any(refers)
            || within.entries().iter().any(|(key, value)| key != "nodeSelector" && (is_reference(key) || refers(value)))
    }
    let is_own =
        |owner: &Value| owner["kind"] == "Node" && owner["name"] == node && !owner["blockOwnerDeletion"].is_true();
    if pod["metadata"]["annotations"]["kubernetes.io/config.mirror"].is_null() || pod["spec"]["nodeName"] != node {
        Some("it may create only mirror pods that are on it")
    } else if !pod["metadata"]["ownerReferences"].items().iter().all(is_own) {
        Some("a mirror pod's only owner is its node")
    } else {
        refers(&pod["spec"]).then_some("a mirror pod may not refer to Secrets, ConfigMaps, claims or a service account")
    }
}
