//! Pod Security: a namespace's labels say which standard its pods are held to, or warned about.

mod standards;

use skeg_api::{
    ApiResult, Object, Value,
    core::{Namespace, Pod},
};
use skeg_kinds::Report;

use self::standards::Level;
use super::{Admission, Operation};
use crate::server::Core;

const PREFIX: &str = "pod-security.kubernetes.io/";
/// How many of a namespace's pods are looked at when its level is raised.
const MAX_PODS_CHECKED: usize = 3000;

/// One mode's level and version, from a namespace's labels.
struct Policy<'a>(Level, &'a str);

impl<'a> Policy<'a> {
    fn of(labels: &'a Value, mode: &str) -> Self {
        let level = labels[format!("{PREFIX}{mode}").as_str()]
            .as_str()
            .map_or(Level::Privileged, |name| Level::named(name).unwrap_or(Level::Restricted));
        Self(level, labels[format!("{PREFIX}{mode}-version").as_str()].as_str().unwrap_or("latest"))
    }

    /// Such as `"baseline:latest": hostPath volumes (volume "a")`.
    fn violation(&self, pod: &Value) -> Option<String> {
        let found = standards::violations(self.0, pod);
        (!found.is_empty()).then(|| format!("\"{}:{}\": {}", self.0.name(), self.1, found.join(", ")))
    }
}

pub fn enforce(core: &Core, admission: &Admission, object: &Value) -> ApiResult<()> {
    let (call, resource) = (admission.call, &admission.call.resource);
    if !matches!(admission.operation, Operation::Create | Operation::Update) || !resource.is_builtin() {
        return Ok(());
    }
    let pod = match (resource.kind.as_str(), call.subresource.as_str()) {
        ("Namespace", _) => return check_labels(core, admission, object),
        ("Pod", "" | "ephemeralcontainers") if is_significant(admission.old, object) => object,
        ("PodTemplate", "") => &object["template"],
        ("CronJob", "") => object.at("spec.jobTemplate.spec.template"),
        ("ReplicationController" | "ReplicaSet" | "Deployment" | "StatefulSet" | "DaemonSet" | "Job", "") => {
            &object["spec"]["template"]
        }
        _ => return Ok(()),
    };
    let namespace = core.cache.get::<Namespace>("", &call.namespace).unwrap_or_default();
    let labels = namespace.labels().raw();
    if !labels.entries().keys().any(|key| key.starts_with(PREFIX)) {
        return Ok(());
    }
    let enforced = Policy::of(labels, "enforce");
    if let Some(violation) = enforced.violation(pod).filter(|_| resource.kind == "Pod") {
        return Err(admission.forbid(object, format!("violates PodSecurity {violation}")));
    }
    let warned = if labels[format!("{PREFIX}warn").as_str()].is_set() { Policy::of(labels, "warn") } else { enforced };
    warned.violation(pod).into_iter().for_each(|violation| call.warn(format!("would violate PodSecurity {violation}")));
    Ok(())
}

/// A pod from before the label can still have its finalizers and labels changed.
fn is_significant(old: &Value, new: &Value) -> bool {
    let images = |pod| Pod::of(pod).spec().all_containers().map(|container| container.image());
    old.is_null() || !images(old).eq(images(new))
}

fn check_labels(core: &Core, admission: &Admission, namespace: &Value) -> ApiResult<()> {
    let report = Report::default();
    let root = report.root(namespace, admission.old, "");
    let labels = root.field("metadata.labels").each_entry(|key, label| {
        let is_version =
            |text: &str| text == "latest" || text.strip_prefix("v1.").is_some_and(|minor| minor.parse::<u16>().is_ok());
        match key.strip_prefix(PREFIX).filter(|_| label.is_changed()) {
            Some("enforce" | "warn" | "audit") => {
                label.invalid_if(Level::named(label.str()).is_none(), "must be one of privileged, baseline, restricted")
            }
            Some("enforce-version" | "warn-version" | "audit-version") => {
                label.invalid_if(!is_version(label.str()), "must be \"latest\" or \"v1.x\"")
            }
            _ => label,
        };
    });
    let (name, policy) = (namespace["metadata"]["name"].str(), Policy::of(labels.value, "enforce"));
    if policy.0 > Policy::of(labels.old, "enforce").0 {
        for pod in core.cache.all::<Pod>(name).iter().take(MAX_PODS_CHECKED) {
            if let Some(violation) = policy.violation(pod.raw()) {
                admission.call.warn(format!(
                    "existing pods in namespace {name:?} violate the new PodSecurity enforce level \"{}:{}\"",
                    policy.0.name(),
                    policy.1
                ));
                admission.call.warn(format!("{}: {violation}", pod.name()));
            }
        }
    }
    report.finish().map(drop).map_err(|errors| skeg_kinds::invalid("", "Namespace", name, &errors))
}
