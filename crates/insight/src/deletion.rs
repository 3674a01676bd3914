//! What holds an object that is being deleted.

use skeg_api::{
    AnyObject, Object, Resource, Value,
    core::{Namespace, Node, PersistentVolumeClaim, Pod},
};

use crate::{
    finding::{Finding, Stage, Stuck, abridged},
    snapshot::{SUBJECTS, Snapshot},
};

/// The managers that own a field, named by its path in `fieldsV1`.
pub fn managers_of<'a>(object: &'a AnyObject, path: &[impl AsRef<str>]) -> Vec<&'a str> {
    let owns =
        |fields: &Value| path.iter().try_fold(fields, |fields, step| fields.entries().get(step.as_ref())).is_some();
    object
        .meta()
        .managed_fields()
        .iter()
        .filter(|entry| owns(&entry.raw()["fieldsV1"]))
        .map(|entry| entry.manager())
        .collect()
}

impl Snapshot {
    pub fn deletion(&self, object: &AnyObject) -> Finding {
        let mut finding = Finding::of(object, "being deleted");
        let mut evidence: Vec<String> =
            object.finalizers().iter().map(|finalizer| self.holder(object, finalizer)).collect();
        let foreign = object.finalizers().iter().find(|name| !name.contains("kubernetes.io/") && name.contains('/'));
        let mut mend = match foreign {
            Some(name) => {
                format!("get the controller behind {name} running; if it is gone for good, remove that finalizer")
            }
            None => "wait, or delete what is left".to_owned(),
        };
        match object.raw()["kind"].str() {
            Pod::KIND if object.meta().deletion_grace_period_seconds() != Some(0) => {
                let name = Pod::of(object.raw()).spec().node_name();
                if self.sees::<Node>() && self.get::<Node>("", name).is_none_or(|node| !node.is_ready()) {
                    evidence.push(format!("node {name} is not Ready, so nothing confirms that the pod has stopped"));
                    mend = format!("bring {name} back or, once it is surely off, delete the Node");
                } else {
                    let grace = object.meta().deletion_grace_period_seconds().unwrap_or(0);
                    evidence.push(format!("its containers have {grace}s to stop after SIGTERM, and have not yet"));
                    mend = "wait, and make the program exit on SIGTERM".into();
                }
            }
            Namespace::KIND => {
                let held =
                    Namespace::of(object.raw()).status().conditions().iter().filter(|held| held.status() == "True");
                evidence.extend(held.map(|held| held.message().to_owned()));
                let left = SUBJECTS
                    .iter()
                    .filter_map(|kind| self.of_kind(kind.name))
                    .flat_map(|all| all.in_namespace(object.name()));
                finding.children =
                    left.filter(Object::is_terminating).take(5).map(|left| self.deletion(&left)).collect();
            }
            _ => {}
        }
        let grace = jiff::SignedDuration::from_secs(object.meta().deletion_grace_period_seconds().unwrap_or(0));
        let since = object.meta().deletion_timestamp().and_then(|due| due.checked_sub(grace).ok());
        finding
            .stuck(Stuck::new(Stage::Delete, "its deletion has begun and not ended", mend).and(evidence).since(since))
    }

    fn holder(&self, object: &AnyObject, finalizer: &str) -> String {
        let named = |objects: Vec<AnyObject>| {
            abridged(
                objects
                    .iter()
                    .map(|one| format!("{}/{}", one.raw()["kind"].str().to_lowercase(), one.name()))
                    .collect(),
            )
            .join(", ")
        };
        let why = match finalizer {
            "foregroundDeletion" => format!("waits for its dependents: {}", named(self.dependents(object))),
            "orphan" => "waits for the garbage collector to release its dependents".to_owned(),
            "batch.kubernetes.io/job-tracking" => "waits for the Job controller to count it".to_owned(),
            "kubernetes.io/pvc-protection" if object.raw()["kind"] == PersistentVolumeClaim::KIND => {
                let users = self
                    .within::<Pod>(object.namespace())
                    .into_iter()
                    .filter(|pod| pod.claims().any(|name| name == object.name()));
                format!("waits for the pods that use it: {}", named(users.map(|pod| pod.cast().clone()).collect()))
            }
            _ => match managers_of(object, &["f:metadata", "f:finalizers", &format!("v:{finalizer:?}")])[..] {
                [] => "is still there".to_owned(),
                ref managers => format!("was added by {}", managers.join(" and ")),
            },
        };
        format!("finalizer {finalizer} {why}")
    }
}
