//! Binds claims to volumes. The volume's `claimRef` is written first, and the server lets only one claim win it.

use skeg_api::{
    Object,
    core::{PersistentVolume, PersistentVolumeClaim},
    storage::StorageClass,
    volume::{BIND_COMPLETED, BOUND_BY_CONTROLLER, NO_PROVISIONER, SELECTED_NODE},
};
use skeg_client::{Cache, Change, Context, Driver, Index, Key, Plan};

use crate::shared::{created, read_live};

pub const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";
pub const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
pub const DEFAULT_CLASS: &str = "storageclass.kubernetes.io/is-default-class";
const OLDER_PROVISIONER: &str = "volume.beta.kubernetes.io/storage-provisioner";

/// Claims that are not bound, under one empty term; and the others by their volume.
const BY_VOLUME: Index = Index {
    name: "volume",
    terms: |claim, emit| {
        let claim = PersistentVolumeClaim::of(claim);
        emit(&[if claim.is_bound() { claim.spec().volume_name() } else { "" }]);
    },
};

struct Binder {
    volumes: Cache<PersistentVolume>,
    classes: Cache<StorageClass>,
}

pub fn run_claims(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "persistentvolume-controller");
    let claims: Cache<PersistentVolumeClaim> = driver.primary();
    let (for_volumes, for_classes) = (claims.clone(), claims.clone());
    let volumes = driver.watch(move |change: Change<PersistentVolume>, queue| {
        let Some(volume) = change.latest() else { return };
        queue.extend(for_volumes.lookup(BY_VOLUME, &[volume.name()]).iter().map(Key::of));
        match claim_key(volume) {
            Some(key) => queue.push(key),
            None => queue.extend(for_volumes.lookup(BY_VOLUME, &[""]).iter().map(Key::of)),
        }
    });
    let classes = driver.watch(move |_: Change<StorageClass>, queue| {
        queue.extend(for_classes.lookup(BY_VOLUME, &[""]).iter().map(Key::of));
    });
    let binder = Binder { volumes, classes };
    driver.run(move |key, plan| match claims.at(key) {
        Some(claim) if claim.annotations().contains(BIND_COMPLETED) => binder.verify(plan, &claim),
        Some(claim) if !claim.is_terminating() => binder.seek(plan, &claim),
        _ => {}
    })
}

fn claim_key(volume: &PersistentVolume) -> Option<Key> {
    volume.spec().claim_ref().map(|claim| Key::new(claim.namespace(), claim.name()))
}

impl Binder {
    fn seek(&self, plan: &mut Plan, claim: &PersistentVolumeClaim) {
        let wanted = claim.spec().volume_name();
        if !wanted.is_empty() {
            let Some(volume) = self.volumes.get("", wanted) else { return };
            if volume.is_for(claim)
                || volume.spec().claim_ref().is_none()
                    && volume.holds(claim)
                    && volume.class_name() == claim.class_name()
            {
                bind(plan, claim, &volume);
            } else if volume.spec().claim_ref().is_some() {
                plan.warn(claim, "FailedBinding", format!("volume {wanted:?} already bound to a different claim."));
            } else {
                let message =
                    format!("Cannot bind to requested volume {wanted:?}: its size, class or modes do not match");
                plan.warn(claim, "VolumeMismatch", message);
            }
            return;
        }
        let class = self.classes.get("", claim.class_name());
        let waits = class.as_ref().is_some_and(|class| class.volume_binding_mode() == Some("WaitForFirstConsumer"));
        let volumes = self.volumes.list();
        if let Some(volume) = claim.best_of(volumes.iter().filter(|volume| !waits || volume.is_for(claim))) {
            return bind(plan, claim, volume);
        }
        let mut changed = claim.clone();
        match class {
            Some(_) if waits && !claim.annotations().contains(SELECTED_NODE) => {
                plan.note(claim, "WaitForFirstConsumer", "waiting for first consumer to be created before binding");
            }
            Some(class) if class.provisioner() != NO_PROVISIONER => {
                for annotation in [PROVISIONER, OLDER_PROVISIONER] {
                    changed.meta_mut().annotations_mut().insert(annotation, class.provisioner());
                }
                let message =
                    format!("Waiting for a volume to be created by the provisioner '{}'", class.provisioner());
                plan.note(claim, "ExternalProvisioning", message);
            }
            None if !claim.class_name().is_empty() => {
                plan.warn(
                    claim,
                    "ProvisioningFailed",
                    format!("storageclass.storage.k8s.io {:?} not found", claim.class_name()),
                );
            }
            _ => match self.default_class().filter(|_| claim.spec().storage_class_name().is_none()) {
                Some(default) => changed.spec_mut().set_storage_class_name(default.name()),
                None => plan.note(claim, "FailedBinding", "no persistent volumes available for this claim"),
            },
        }
        if changed != *claim {
            plan.update(changed);
        }
    }

    fn default_class(&self) -> Option<StorageClass> {
        self.classes
            .list()
            .into_iter()
            .filter(|class| class.annotations().get(DEFAULT_CLASS) == Some("true"))
            .max_by_key(created)
    }

    fn verify(&self, plan: &mut Plan, claim: &PersistentVolumeClaim) {
        let name = claim.spec().volume_name();
        let is_ours = |volume: &PersistentVolume| volume.is_for(claim) || volume.spec().claim_ref().is_none();
        let cached = self.volumes.get("", name).filter(is_ours);
        let Some(volume) = cached.map(Some).or_else(|| read_live(plan, "", name)) else { return };
        let (reason, message) = match volume {
            Some(volume) if is_ours(&volume) => return bind(plan, claim, &volume),
            Some(_) => ("ClaimMisbound", "Two claims are bound to the same volume, this one is bound incorrectly"),
            None => ("ClaimLost", "Bound claim has lost its PersistentVolume. Data on the volume is lost!"),
        };
        if let Some(write) = plan.set_status(claim, claim.status().clone().with_phase("Lost")) {
            write.warning(claim, reason, message);
        }
    }
}

/// Takes the next of a binding's three steps.
fn bind(plan: &mut Plan, claim: &PersistentVolumeClaim, volume: &PersistentVolume) {
    let given = volume.given_to(claim);
    if given != *volume {
        plan.update(given);
    } else if !claim.is_bound() {
        let mut bound = claim.clone();
        if claim.spec().volume_name().is_empty() {
            bound.spec_mut().set_volume_name(volume.name());
            bound.meta_mut().annotations_mut().insert(BOUND_BY_CONTROLLER, "yes");
        }
        bound.meta_mut().annotations_mut().insert(BIND_COMPLETED, "yes");
        plan.update(bound);
    } else {
        let mut status =
            claim.status().clone().with_phase("Bound").with_access_modes(volume.spec().access_modes().iter());
        // Later changes of capacity are a resizer's to report.
        if claim.status().phase() != "Bound" {
            status.set_capacity(volume.spec().capacity().clone());
        }
        plan.set_status(claim, status);
    }
}

/// Keeps each volume's phase, and frees it from a claim that was bound elsewhere.
pub fn run_volumes(context: &Context) -> impl Future<Output = ()> + use<> {
    const BY_CLAIM: Index = Index {
        name: "claim",
        terms: |volume, emit| emit(&["namespace", "name"].map(|part| volume["spec"]["claimRef"][part].str())),
    };
    let mut driver = Driver::new(context, "persistentvolume-controller");
    let volumes: Cache<PersistentVolume> = driver.primary();
    let claimed = volumes.clone();
    let claims = driver.watch(move |change: Change<PersistentVolumeClaim>, queue| {
        if let Some(claim) = change.latest() {
            queue.extend(claimed.lookup(BY_CLAIM, &[claim.namespace(), claim.name()]).iter().map(Key::of));
        }
    });
    driver.run(move |key, plan| {
        let Some(volume) = volumes.at(key) else { return };
        let Some(named) =
            claim_key(&volume).filter(|_| volume.spec().claim_ref().is_some_and(|claim| !claim.uid().is_empty()))
        else {
            return set_phase(plan, &volume, "Available", "");
        };
        // Releasing can destroy data, so it takes the server's own word that the claim has gone.
        let cached = claims.at(&named).filter(|claim| volume.is_for(claim));
        let Some(claim) = cached.map(Some).or_else(|| read_live(plan, &named.namespace, &named.name)) else { return };
        let is_disposable = volume.annotations().contains(PROVISIONED_BY)
            && volume.spec().persistent_volume_reclaim_policy() == "Delete";
        match claim.filter(|claim| volume.is_for(claim)).as_ref().map(|claim| claim.spec().volume_name()) {
            Some("") => {}
            Some(name) if name == volume.name() => set_phase(plan, &volume, "Bound", ""),
            Some(_) if !is_disposable => free(plan, &volume),
            _ if is_disposable || volume.spec().persistent_volume_reclaim_policy() == "Retain" => {
                set_phase(plan, &volume, "Released", "")
            }
            _ => {
                let message =
                    "no provisioner can reclaim this volume; clear its data and delete it, or set its policy to Retain";
                set_phase(plan, &volume, "Failed", message);
            }
        }
    })
}

fn free(plan: &mut Plan, volume: &PersistentVolume) {
    let mut freed = volume.clone();
    if freed.meta_mut().annotations_mut().remove(BOUND_BY_CONTROLLER) {
        freed.spec_mut().clear_claim_ref();
    } else {
        freed.spec_mut().claim_ref_mut().set_uid("");
    }
    plan.update(freed);
}

fn set_phase(plan: &mut Plan, volume: &PersistentVolume, phase: &str, message: &str) {
    // A provisioner that failed to delete the volume has said why.
    let is_reported =
        phase == "Released" && volume.status().phase() == "Failed" && volume.annotations().contains(PROVISIONED_BY);
    if volume.status().phase() != phase && !is_reported {
        let now = plan.now;
        plan.set_status(
            volume,
            volume.status().clone().with_phase(phase).with_message(message).with_last_phase_transition_time(now),
        );
    }
}
