//! Fields that two managers keep taking from each other.

use skeg_api::{AnyObject, Object, Value, autoscaling::HorizontalPodAutoscaler, value};

use crate::{deletion::managers_of, finding::abridged, snapshot::Snapshot};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const APPLIER: &str = "kubectl-client-side-apply";

/// A field's place, as `fieldsV1` spells it and as people do.
#[derive(Clone)]
struct Place {
    steps: Vec<String>,
    shown: String,
}

impl Place {
    fn down(&self, step: String, shown: String) -> Self {
        Self { steps: [&self.steps[..], &[step]].concat(), shown: self.shown.clone() + &shown }
    }
}

impl Snapshot {
    pub fn disputes(&self, workload: &AnyObject) -> Vec<String> {
        let applied = workload
            .annotations()
            .get(LAST_APPLIED)
            .and_then(|json| Value::from_json(json.as_bytes()).ok())
            .unwrap_or_default();
        let mut notes = Vec::new();
        let spec = Place { steps: vec!["f:spec".into()], shown: "spec".into() };
        overridden(workload, &applied["spec"], &workload.raw()["spec"], &spec, &mut notes);

        let is_applier = |entry: &&skeg_api::meta::ManagedFieldsEntry| {
            entry.operation() == "Apply" && entry.raw()["fieldsV1"]["f:spec"]["f:replicas"].is_set()
        };
        let declarer = workload.meta().managed_fields().iter().find(is_applier).map(|entry| entry.manager());
        if let Some(declarer) = declarer.or(applied["spec"].get("replicas").map(|_| "kubectl apply")) {
            let is_its = |one: &HorizontalPodAutoscaler| {
                let target = one.spec().scale_target_ref();
                workload.raw()["kind"] == target.kind() && workload.name() == target.name()
            };
            notes.extend(self.within(workload.namespace()).into_iter().filter(is_its).map(|autoscaler| {
                format!(
                    "{declarer} and the autoscaler {} fight over spec.replicas; leave replicas out of the manifest",
                    autoscaler.name()
                )
            }));
        }
        abridged(notes)
    }
}

/// Finds where the live object differs from what was applied, because someone else has written there since.
fn overridden(object: &AnyObject, applied: &Value, live: &Value, place: &Place, notes: &mut Vec<String>) {
    match applied {
        Value::Map(fields) => {
            for (field, applied) in fields {
                overridden(
                    object,
                    applied,
                    &live[&**field],
                    &place.down(format!("f:{field}"), format!(".{field}")),
                    notes,
                );
            }
        }
        Value::List(items) if items.iter().all(|item| item["name"].is_set()) => {
            for item in items {
                let live = live.items().iter().find(|live| live["name"] == item["name"]).unwrap_or(&Value::Null);
                let place =
                    place.down(format!("k:{}", value!({"name": item["name"]})), format!("[{}]", item["name"].str()));
                overridden(object, item, live, &place, notes);
            }
        }
        _ if applied.is_null() || applied == live => {}
        _ => {
            if let Some(rival) = managers_of(object, &place.steps).into_iter().find(|manager| *manager != APPLIER) {
                notes.push(format!(
                    "kubectl apply and {rival} fight over {}: applied as {applied}, it is now {live}",
                    place.shown
                ));
            }
        }
    }
}
