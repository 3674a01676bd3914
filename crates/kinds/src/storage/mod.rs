//! Volumes, claims, and the storage group.

mod claim;
mod classes;
mod csi;
mod volume;

pub(crate) use claim::{CLAIM, spec as claim_spec};
pub(crate) use classes::{ATTRIBUTES_CLASS, STORAGE_CLASS};
pub(crate) use csi::{ATTACHMENT, CSI_CAPACITY, CSI_DRIVER, CSI_NODE};
use skeg_api::{Value, value};
pub(crate) use volume::VOLUME;

use crate::{
    At,
    defaults::{Defaulters, fill, round_resources},
    table,
};

const ACCESS_MODES: [(&str, &str); 4] =
    [("ReadWriteOnce", "RWO"), ("ReadOnlyMany", "ROX"), ("ReadWriteMany", "RWX"), ("ReadWriteOncePod", "RWOP")];

pub(crate) const DEFAULTS: Defaulters = &[
    ("core.v1.PersistentVolumeClaimSpec", |spec| fill(spec, "volumeMode", "Filesystem")),
    ("core.v1.PersistentVolumeClaimStatus", |status| fill(status, "phase", "Pending")),
    ("core.v1.VolumeResourceRequirements", |resources| round_resources(resources, &["limits", "requests"])),
    ("core.v1.PersistentVolume", |volume| {
        fill(volume, "status.phase", "Pending");
        fill(volume, "spec.persistentVolumeReclaimPolicy", "Retain");
        fill(volume, "spec.volumeMode", "Filesystem");
    }),
    ("storage.v1.StorageClass", |class| {
        fill(class, "reclaimPolicy", "Delete");
        fill(class, "volumeBindingMode", "Immediate");
    }),
    ("storage.v1.CSIDriverSpec", |spec| {
        fill(spec, "attachRequired", true);
        ["podInfoOnMount", "storageCapacity", "requiresRepublish", "seLinuxMount"]
            .into_iter()
            .for_each(|flag| fill(spec, flag, false));
        fill(spec, "fsGroupPolicy", "ReadWriteOnceWithFSType");
        fill(spec, "volumeLifecycleModes", value!(["Persistent"]));
    }),
];

/// What the specs of a volume and of a claim have in common.
fn access(spec: At) {
    let modes = spec.field("accessModes").required_because("at least 1 access mode is required");
    modes.value.items().iter().for_each(|mode| {
        modes.holding(mode).one_of(&ACCESS_MODES.map(|(name, _)| name));
    });
    let is_exclusive = modes.value.strs().any(|mode| mode == "ReadWriteOncePod");
    modes.forbidden_if(
        is_exclusive && modes.value.strs().any(|mode| mode != "ReadWriteOncePod"),
        "may not use ReadWriteOncePod with other access modes",
    );
    spec.field("volumeMode").one_of(&["Block", "Filesystem"]);
    for class in ["storageClassName", "volumeAttributesClassName"] {
        spec.field(class).optional().is(skeg_api::names::dns_subdomain);
    }
}

fn short_modes(modes: &Value) -> String {
    table::joined(
        ACCESS_MODES.iter().filter(|(name, _)| modes.strs().any(|mode| mode == *name)).map(|(_, short)| short),
        "",
    )
}

fn phase(object: &Value) -> &str {
    if table::is_terminating(object) { "Terminating" } else { object["status"]["phase"].str() }
}

fn class(object: &Value) -> &str {
    object["metadata"]["annotations"]
        .get("volume.beta.kubernetes.io/storage-class")
        .unwrap_or(&object["spec"]["storageClassName"])
        .str()
}

#[cfg(test)]
mod tests {
    use crate::testing::Fixture;

    #[test]
    fn claims() {
        let claim = Fixture(
            "v1",
            "persistentvolumeclaims",
            "spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}",
        );
        claim.check_creates(
            "spec: {accessModes: [RWO]} => spec.accessModes NotSupported
             spec: {accessModes: [ReadWriteOncePod, ReadOnlyMany]} => spec.accessModes Forbidden
             spec: {resources: null} => spec.resources[storage] Required",
        );
        claim.check_updates("", "spec: {volumeName: v, storageClassName: c} => ok\n spec: {resources: {requests: {storage: 2Gi}}} => spec Forbidden");
    }

    #[test]
    fn volumes_and_classes() {
        let volume = Fixture(
            "v1",
            "persistentvolumes",
            "spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}, hostPath: {path: /a}}",
        );
        volume.check_creates("spec: {hostPath: null, local: {path: /a}} => spec.nodeAffinity Required");
        volume.check_updates(
            "",
            "spec: {claimRef: {name: c}} => ok\n spec: {hostPath: {path: /b}} => spec.persistentvolumesource Forbidden",
        );
        Fixture("storage.k8s.io/v1", "storageclasses", "provisioner: example.com/disk")
            .check_updates("", "parameters: {a: b} => parameters Forbidden");
        Fixture("storage.k8s.io/v1", "csidrivers", "spec: {}")
            .check_updates("", "spec: {attachRequired: false} => spec.attachedRequired Invalid");
        Fixture("storage.k8s.io/v1", "csinodes", "")
            .check_creates("spec: {drivers: [{name: a}]} => spec.drivers[0].nodeID Required");
    }
}
