use skeg_api::{Value, value};

use super::{count, readiness, replica_status, surge_and_unavailable, with_template, workload};
use crate::{At, Kind, defaults::fill};

pub(crate) static DEPLOYMENT: Kind = Kind {
    validate,
    validate_status: |at| replica_status(at, &["updatedReplicas", "readyReplicas", "availableReplicas"]),
    status_keeps: &["spec", "metadata.labels"],
    // Annotations are copied to the ReplicaSets, so the controller has work to do when they change.
    generation: &["spec", "metadata.annotations"],
    columns: "Name, Ready, Up-to-date, Available, Age, Containers*, Images*, Selector*",
    cells: |deployment, _| {
        let counts = value!([
            readiness(deployment),
            count(deployment, "status.updatedReplicas"),
            count(deployment, "status.availableReplicas")
        ]);
        with_template(counts, &deployment["spec"])
    },
    ..Kind::PLAIN
};

pub(super) fn defaults(spec: &mut Value) {
    fill(spec, "replicas", 1);
    fill(spec, "revisionHistoryLimit", 10);
    fill(spec, "progressDeadlineSeconds", 600);
    fill(spec, "strategy.type", "RollingUpdate");
    if spec["strategy"]["type"] == "RollingUpdate" {
        fill(spec, "strategy.rollingUpdate.maxSurge", "25%");
        fill(spec, "strategy.rollingUpdate.maxUnavailable", "25%");
    }
}

fn validate(at: At) {
    let spec = at.field("spec").with(workload);
    let rolling = spec.field("strategy.rollingUpdate");
    match spec.field("strategy").holding(spec.get("strategy.type")).one_of(&["Recreate", "RollingUpdate"]).str() {
        "Recreate" => {
            rolling.forbidden_if(true, "may not be specified when strategy `type` is 'Recreate'");
        }
        _ if surge_and_unavailable(rolling) == (Some(0), Some(0)) => {
            rolling.field("maxUnavailable").invalid("may not be 0 when `maxSurge` is 0")
        }
        _ => {}
    }
    let deadline = spec.field("progressDeadlineSeconds").non_negative();
    deadline
        .invalid_if(deadline.value.int() <= spec.get("minReadySeconds").int(), "must be greater than minReadySeconds");
}
