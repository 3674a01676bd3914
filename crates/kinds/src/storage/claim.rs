use skeg_api::{Time, Value, names, value};

use crate::{At, Kind, Write, defaults::fill, meta, table};

pub(crate) static CLAIM: Kind = Kind {
    prepare,
    validate,
    validate_status: |at| {
        at.field("status.capacity").each_entry(|_, amount| {
            amount.non_negative();
        });
    },
    returns_deleted: true,
    columns: "Name, Status, Volume, Capacity, Access Modes, StorageClass, VolumeAttributesClass, Age, VolumeMode*",
    cells,
    ..Kind::PLAIN
};

/// `dataSource` and `dataSourceRef` mirror each other, where both can say the same.
fn prepare(claim: &mut Value, write: &Write) {
    let spec = &mut claim["spec"];
    let is_known = matches!(spec["dataSource"]["kind"].str(), "PersistentVolumeClaim" | "VolumeSnapshot");
    if write.is_create() && !is_known && spec["dataSourceRef"].is_null() {
        spec.remove("dataSource");
    }
    if let Some(source) = spec.get_mut("dataSourceRef") {
        crate::defaults::drop_disabled(source, &["namespace"]);
    }
    fill(spec, "dataSourceRef", spec["dataSource"].clone());
    fill(spec, "dataSource", spec["dataSourceRef"].clone());
}

/// A `PersistentVolumeClaimSpec`, of a claim or of a template.
pub(crate) fn spec(at: At) {
    super::access(at);
    at.field("selector").with(meta::selector);
    at.field("resources").key("storage").holding(&at.get("resources.requests")["storage"]).required().positive();
    for field in ["dataSource", "dataSourceRef"] {
        at.field(field).with(|source| {
            source.requires(&["name", "kind"]);
            let is_core = source.field("apiGroup").optional().is(names::dns_subdomain).value.is_null();
            source.invalid_if(
                is_core && source.get("kind") != "PersistentVolumeClaim",
                "must be 'PersistentVolumeClaim' when referencing the default apiGroup",
            );
        });
    }
    let differ =
        ["apiGroup", "kind", "name"].into_iter().any(|key| at.get("dataSource")[key] != at.get("dataSourceRef")[key]);
    at.invalid_if(at.has("dataSource") && at.has("dataSourceRef") && differ, "must match dataSourceRef");
}

fn validate(at: At) {
    let spec = at.field("spec").with(self::spec);
    if !at.is_update {
        return;
    }
    let mut fixed = spec.value.clone();
    for set_once in ["volumeName", "storageClassName"].into_iter().filter(|field| spec.old[*field].is_null()) {
        fixed.remove(set_once);
    }
    if at.get("status.phase") == "Bound" {
        fixed.at_mut("resources.requests").set("storage", &spec.old["resources"]["requests"]["storage"]);
        fixed.set("volumeAttributesClassName", &spec.old["volumeAttributesClassName"]);
    }
    spec.holding(&fixed).frozen(
        "spec is immutable after creation except resources.requests and volumeAttributesClassName for bound claims",
    );
    let request = spec.field("resources.requests.storage");
    let has_shrunk = request.quantity() < request.holding(request.old).quantity();
    request.forbidden_if(
        has_shrunk && request.quantity() <= at.field("status.capacity.storage").quantity(),
        "field can not be less than status.capacity",
    );
}

fn cells(claim: &Value, _: Time) -> Value {
    let (spec, status) = (&claim["spec"], &claim["status"]);
    let capacity = table::or(&status["capacity"]["storage"], if spec["volumeName"].is_set() { "0" } else { "" });
    value!([
        super::phase(claim),
        spec["volumeName"].str(),
        capacity,
        super::short_modes(&status["accessModes"]),
        super::class(claim),
        table::or(&spec["volumeAttributesClassName"], "<unset>"),
        spec["volumeMode"],
    ])
}
