use skeg_api::{Value, names, value};

use super::{readiness, replica_status, with_template, workload};
use crate::{
    At, Kind,
    defaults::{change_items, drop_disabled, fill},
    storage,
};

pub(crate) static STATEFUL_SET: Kind = Kind {
    name: names::dns_label,
    validate,
    validate_status: |at| {
        replica_status(at, &["readyReplicas", "currentReplicas", "updatedReplicas", "availableReplicas"])
    },
    generation: &["spec"],
    columns: "Name, Ready, Age, Containers*, Images*",
    cells: |set, _| with_template(value!([readiness(set)]), &set["spec"]),
    ..Kind::PLAIN
};

pub(super) fn defaults(spec: &mut Value) {
    fill(spec, "replicas", 1);
    fill(spec, "revisionHistoryLimit", 10);
    fill(spec, "podManagementPolicy", "OrderedReady");
    fill(spec, "persistentVolumeClaimRetentionPolicy.whenDeleted", "Retain");
    fill(spec, "persistentVolumeClaimRetentionPolicy.whenScaled", "Retain");
    if spec["updateStrategy"]["type"].is_null() {
        fill(spec, "updateStrategy.type", "RollingUpdate");
        fill(spec, "updateStrategy.rollingUpdate", value!({}));
    }
    if spec["updateStrategy"]["type"] == "RollingUpdate" && spec["updateStrategy"]["rollingUpdate"].is_set() {
        fill(spec, "updateStrategy.rollingUpdate.partition", 0);
        drop_disabled(spec.at_mut("updateStrategy.rollingUpdate"), &["maxUnavailable"]);
    }
    change_items(spec, "volumeClaimTemplates", |claim| {
        claim.set("apiVersion", "v1");
        claim.set("kind", "PersistentVolumeClaim");
    });
}

fn validate(at: At) {
    let spec = at.field("spec");
    // Each claim template is also a volume that containers may mount.
    let mut with_claims = spec.value.clone();
    for claim in spec.get("volumeClaimTemplates").items() {
        let (name, volumes) = (&claim["metadata"]["name"], with_claims.at_mut("template.spec.volumes").list_mut());
        volumes.retain(|volume| volume["name"] != *name);
        volumes.push(value!({"name": name, "persistentVolumeClaim": {"claimName": name}}));
    }
    workload(spec.holding(&with_claims));

    let policy = spec.field("podManagementPolicy");
    policy.invalid_if(!matches!(policy.str(), "OrderedReady" | "Parallel"), "must be 'OrderedReady' or 'Parallel'");
    let strategy = spec.field("updateStrategy");
    strategy.invalid_if(
        !matches!(strategy.get("type").str(), "RollingUpdate" | "OnDelete"),
        "must be 'RollingUpdate' or 'OnDelete'",
    );
    strategy
        .field("rollingUpdate")
        .invalid_if(strategy.get("type") == "OnDelete", "only allowed for updateStrategy 'RollingUpdate'");
    spec.counts(&["updateStrategy.rollingUpdate.partition", "ordinals.start"]);
    for when in ["whenDeleted", "whenScaled"] {
        spec.field("persistentVolumeClaimRetentionPolicy").field(when).one_of(&["Retain", "Delete"]);
    }
    spec.field("serviceName").changed().optional().is(names::dns_label);
    spec.field("volumeClaimTemplates").changed().each(|claim| storage::claim_spec(claim.field("spec")));

    let is_fixed_changed = ["serviceName", "podManagementPolicy", "volumeClaimTemplates"]
        .into_iter()
        .any(|field| spec.field(field).is_changed());
    spec.forbidden_if(
        at.is_update && is_fixed_changed,
        "updates to statefulset spec for fields other than 'replicas', 'ordinals', 'template', 'updateStrategy', \
         'revisionHistoryLimit', 'persistentVolumeClaimRetentionPolicy' and 'minReadySeconds' are forbidden",
    );
}
