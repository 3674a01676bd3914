use skeg_api::{Time, Value, value};

use crate::{At, Kind, Write, pod, table};

/// The fields of a spec that are not its source.
const SETTINGS: [&str; 9] = [
    "capacity",
    "accessModes",
    "claimRef",
    "persistentVolumeReclaimPolicy",
    "storageClassName",
    "mountOptions",
    "volumeMode",
    "nodeAffinity",
    "volumeAttributesClassName",
];

pub(crate) static VOLUME: Kind = Kind {
    prepare,
    validate,
    returns_deleted: true,
    columns: "Name, Capacity, Access Modes, Reclaim Policy, Status, Claim, StorageClass, VolumeAttributesClass, Reason, Age, VolumeMode*",
    cells,
    ..Kind::PLAIN
};

fn prepare(volume: &mut Value, write: &Write) {
    const SINCE: &str = "lastPhaseTransitionTime";
    let (status, old) = (&mut volume["status"], &write.old["status"]);
    if status[SINCE].is_null() || status[SINCE] == old[SINCE] {
        let is_same_phase = !write.is_create() && status["phase"] == old["phase"];
        status.set(SINCE, if is_same_phase { old[SINCE].clone() } else { write.now.into() });
    }
}

fn validate(at: At) {
    let spec = at.field("spec").with(super::access).with(pod::volume_source);
    let capacity = spec.field("capacity").required().each_entry(|_, amount| {
        amount.positive();
    });
    capacity.value.entries().keys().for_each(|name| {
        capacity.holding(&name.into()).one_of(&["storage"]);
    });
    let policy = spec.field("persistentVolumeReclaimPolicy").one_of(&["Delete", "Recycle", "Retain"]);
    policy.forbidden_if(
        policy.value == "Recycle" && spec.get("hostPath.path") == "/",
        "may not be 'Recycle' for a hostPath mount of '/'",
    );
    spec.field("csi").with(|csi| csi.requires(&["volumeHandle"]));
    let affinity = spec.field("nodeAffinity").with(|affinity| {
        affinity.field("required").required_because("must specify required node constraints").with(pod::node_selector);
    });
    if spec.has("local") {
        affinity.required_because("Local volume requires node affinity");
    }
    if affinity.old.is_set() {
        affinity.immutable();
    }
    at.field("volumeMode")
        .holding(spec.get("volumeMode"))
        .invalid_if(at.is_update && spec.field("volumeMode").is_changed(), "field is immutable");
    let source = |spec: &Value| {
        spec.entries()
            .iter()
            .find(|(key, _)| !SETTINGS.contains(&key.as_str()))
            .map(|(key, source)| (key.clone(), source.clone()))
    };
    if at.is_update && source(spec.value) != source(spec.old) {
        spec.member("persistentvolumesource").forbidden("spec.persistentvolumesource is immutable after creation");
    }
}

fn cells(volume: &Value, _: Time) -> Value {
    let spec = &volume["spec"];
    value!([
        spec["capacity"]["storage"],
        super::short_modes(&spec["accessModes"]),
        spec["persistentVolumeReclaimPolicy"],
        super::phase(volume),
        spec.get("claimRef")
            .map(|claim| format!("{}/{}", claim["namespace"].str(), claim["name"].str()))
            .unwrap_or_default(),
        super::class(volume),
        table::or(&spec["volumeAttributesClassName"], "<unset>"),
        volume["status"]["reason"].str(),
        spec["volumeMode"],
    ])
}
