//! What an object costs against a ResourceQuota. Admission and the quota controller must agree on it.

use jiff::SignedDuration;

use crate::{
    Object, Quantity, Requirement, ResourceId, Text, Time, Value, View,
    core::{PersistentVolumeClaim, Pod, PodAffinityTerm, ResourceQuota, Service},
    pod::Amounts,
    value,
};

const COUNTED_BY_PLURAL: [&str; 6] =
    ["configmaps", "persistentvolumeclaims", "replicationcontrollers", "resourcequotas", "secrets", "services"];
const COMPUTE: [&str; 3] = ["cpu", "memory", "ephemeral-storage"];
const PER_CLASS: &str = ".storageclass.storage.k8s.io/";

/// The group and plural of the resource whose objects count toward this name in `spec.hard`.
pub fn charged_resource(name: &str) -> Option<(&str, &str)> {
    if let Some(counted) = name.strip_prefix("count/") {
        return Some(counted.split_once('.').map_or(("", counted), |(plural, group)| (group, plural)));
    }
    let is_compute =
        COMPUTE.contains(&name) || ["requests.", "limits.", "hugepages-"].iter().any(|p| name.starts_with(p));
    let plural = match name {
        "services.nodeports" | "services.loadbalancers" => "services",
        _ if name == "requests.storage" || name.contains(PER_CLASS) => "persistentvolumeclaims",
        _ if name == "pods" || is_compute => "pods",
        _ => *COUNTED_BY_PLURAL.iter().find(|plural| **plural == name)?,
    };
    Some(("", plural))
}

/// What the object uses, under every name by which a quota could limit it.
pub fn usage(resource: &ResourceId, object: &Value, now: Time) -> Amounts {
    let one = Quantity::from_units(1);
    let mut used = Amounts::from([(format!("count/{resource}").into(), one)]);
    if !resource.group.is_empty() {
        return used;
    }
    if COUNTED_BY_PLURAL.contains(&&*resource.plural) {
        used.insert(resource.plural.clone(), one);
    }
    match &*resource.plural {
        "pods" => add_pod(&mut used, View::of(object), now),
        "services" => add_service(&mut used, View::of(object)),
        "persistentvolumeclaims" => add_claim(&mut used, View::of(object)),
        _ => {}
    }
    used
}

/// When a terminating pod stops counting, even if its node never confirms that it has gone.
pub fn released_at(pod: &Pod) -> Option<Time> {
    let grace = SignedDuration::from_secs(pod.meta().deletion_grace_period_seconds()?);
    pod.meta().deletion_timestamp()?.checked_add(grace).ok()
}

fn add_pod(used: &mut Amounts, pod: &Pod, now: Time) {
    if pod.is_finished() || released_at(pod).is_some_and(|released| released < now) {
        return;
    }
    used.insert("pods".into(), Quantity::from_units(1));
    for (name, amount) in pod.spec().total_requests() {
        used.insert(format!("requests.{name}").into(), amount);
        if COMPUTE.contains(&&*name) || name.starts_with("hugepages-") {
            used.insert(name, amount);
        }
    }
    let limits = pod.spec().total_limits().into_iter().filter(|(name, _)| COMPUTE.contains(&name.as_str()));
    used.extend(limits.map(|(name, amount)| (format!("limits.{name}").into(), amount)));
}

fn add_service(used: &mut Amounts, service: &Service) {
    let (spec, is_balancer) = (service.spec(), service.spec().r#type() == "LoadBalancer");
    let allocates =
        spec.r#type() == "NodePort" || is_balancer && spec.allocate_load_balancer_node_ports() != Some(false);
    let node_ports = spec.ports().iter().filter(|port| allocates || is_balancer && port.node_port() != 0).count();
    used.insert("services.nodeports".into(), Quantity::from_units(node_ports as i64));
    used.insert("services.loadbalancers".into(), Quantity::from_units(is_balancer.into()));
}

fn add_claim(used: &mut Amounts, claim: &PersistentVolumeClaim) {
    let requested = claim.spec().resources().requests().get("storage");
    let storage = requested.max(claim.status().allocated_resources().get("storage")).unwrap_or_default();
    let storage = if storage.is_whole() { storage } else { Quantity::from_units(storage.units()) };
    used.insert("requests.storage".into(), storage);
    let class = claim.class_name();
    if !class.is_empty() {
        used.insert(format!("{class}{PER_CLASS}persistentvolumeclaims").into(), Quantity::from_units(1));
        used.insert(format!("{class}{PER_CLASS}requests.storage").into(), storage);
    }
}

impl PersistentVolumeClaim {
    /// Its storage class, which an older annotation overrides.
    pub fn class_name(&self) -> &str {
        let annotated = self.annotations().get("volume.beta.kubernetes.io/storage-class");
        annotated.or(self.spec().storage_class_name()).unwrap_or_default()
    }
}

/// Whether the object is within all the quota's scopes.
pub fn is_in_scope(quota: &ResourceQuota, resource: &ResourceId, object: &Value) -> bool {
    let plain = quota.spec().scopes().iter().map(|scope| value!({"scopeName": scope, "operator": "Exists"}));
    let selected = quota.spec().raw()["scopeSelector"]["matchExpressions"].items().iter().cloned();
    plain.chain(selected).all(|scope| {
        let accepts = |name: &str| {
            Requirement::from_expression(crate::AnyObject::of(&scope))
                .accepts(Some(name).filter(|name| !name.is_empty()))
        };
        let spec = Pod::of(object).spec();
        match (&*resource.group, &*resource.plural, scope["scopeName"].str()) {
            ("", "pods", "Terminating") => spec.active_deadline_seconds().is_some(),
            ("", "pods", "NotTerminating") => spec.active_deadline_seconds().is_none(),
            ("", "pods", "BestEffort") => spec.qos_class() == "BestEffort",
            ("", "pods", "NotBestEffort") => spec.qos_class() != "BestEffort",
            ("", "pods", "PriorityClass") => accepts(spec.priority_class_name()),
            ("", "pods", "CrossNamespacePodAffinity") => looks_across_namespaces(&spec.raw()["affinity"]),
            ("", "persistentvolumeclaims", "VolumeAttributesClass") => {
                accepts(object["spec"]["volumeAttributesClassName"].str())
            }
            _ => false,
        }
    })
}

fn looks_across_namespaces(affinity: &Value) -> bool {
    [&affinity["podAffinity"], &affinity["podAntiAffinity"]].into_iter().any(|side| {
        let required = side["requiredDuringSchedulingIgnoredDuringExecution"].items().iter();
        let preferred = side["preferredDuringSchedulingIgnoredDuringExecution"].items().iter();
        let mut terms = required.chain(preferred.map(|weighted| &weighted["podAffinityTerm"])).map(PodAffinityTerm::of);
        terms.any(|term| !term.namespaces().is_empty() || term.namespace_selector().is_some())
    })
}

/// The part of an object's usage that counts against this quota.
pub fn charge(quota: &ResourceQuota, resource: &ResourceId, object: &Value, now: Time) -> Amounts {
    let mut used = if is_in_scope(quota, resource, object) { usage(resource, object, now) } else { Amounts::new() };
    used.retain(|name: &Text, _| quota.spec().hard().contains(name));
    used
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Resource;

    fn charged(quota: Value, resource: ResourceId, object: Value) -> String {
        let used = charge(&value!({"spec": quota}).into(), &resource, &object, Time::UNIX_EPOCH);
        assert!(used.keys().all(|name| charged_resource(name) == Some((&resource.group, &resource.plural))));
        used.iter().map(|(name, amount)| format!("{name}={amount}")).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_finished_pod_counts_only_as_an_object() {
        let quota = value!({"hard": {"pods": "1", "count/pods": "1", "cpu": "1", "limits.cpu": "1"}});
        let mut pod = value!({"spec": {"containers": [{"resources": {"requests": {"cpu": "100m"}}}]}});
        assert_eq!(charged(quota.clone(), Pod::ID, pod.clone()), "count/pods=1 cpu=100m pods=1");
        pod["status"]["phase"] = "Failed".into();
        assert_eq!(charged(quota, Pod::ID, pod), "count/pods=1");
    }

    #[test]
    fn scopes_choose_pods() {
        let high = value!({"scopeName": "PriorityClass", "operator": "In", "values": ["high"]});
        let quota =
            value!({"hard": {"pods": "1"}, "scopes": ["BestEffort"], "scopeSelector": {"matchExpressions": [high]}});
        assert_eq!(charged(quota.clone(), Pod::ID, value!({"spec": {"priorityClassName": "high"}})), "pods=1");
        assert_eq!(charged(quota, Pod::ID, value!({"spec": {}})), "");
    }

    #[test]
    fn a_balancer_uses_a_node_port_for_each_port() {
        let quota = value!({"hard": {"services": "1", "services.nodeports": "1"}});
        let service = value!({"spec": {"type": "LoadBalancer", "ports": [{}, {}]}});
        assert_eq!(charged(quota, Service::ID, service), "services=1 services.nodeports=2");
    }
}
