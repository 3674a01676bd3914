//! Which volume suits which claim, on which the scheduler and the volume controller must agree.

use crate::{
    Object, Quantity, Resource,
    core::{Node, PersistentVolume, PersistentVolumeClaim, Pod, Volume},
    value,
};

/// On a claim: the node that the scheduler chose for its first consumer.
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// On a claim or a volume: skeg, and not a user, named the other side.
pub const BOUND_BY_CONTROLLER: &str = "pv.kubernetes.io/bound-by-controller";
pub const BIND_COMPLETED: &str = "pv.kubernetes.io/bind-completed";
pub const NO_PROVISIONER: &str = "kubernetes.io/no-provisioner";

impl Pod {
    /// The name of the claim behind one of its volumes.
    pub fn claim_for(&self, volume: &Volume) -> Option<String> {
        let named = volume.persistent_volume_claim().map(|source| source.claim_name().to_owned());
        named.or_else(|| volume.ephemeral().map(|_| format!("{}-{}", self.name(), volume.name())))
    }

    pub fn claims(&self) -> impl Iterator<Item = String> {
        self.spec().volumes().iter().filter_map(|volume| self.claim_for(volume))
    }
}

impl PersistentVolumeClaim {
    pub fn is_bound(&self) -> bool {
        !self.spec().volume_name().is_empty() && self.annotations().contains(BIND_COMPLETED)
    }

    pub fn size(&self) -> Quantity {
        self.spec().resources().requests().get("storage").unwrap_or_default()
    }

    /// The volume that is set aside for this claim or, failing that, the smallest free one that suits it.
    pub fn best_of<'a>(&self, volumes: impl Iterator<Item = &'a PersistentVolume>) -> Option<&'a PersistentVolume> {
        let is_open = |volume: &PersistentVolume| {
            volume.spec().claim_ref().is_none()
                && volume.status().phase() == "Available"
                && volume.class_name() == self.class_name()
                && self.spec().selector().is_none_or(|selector| selector.matches(volume.labels()))
        };
        let fitting = volumes.filter(|volume| volume.holds(self) && (volume.is_for(self) || is_open(volume)));
        fitting.min_by_key(|volume| (!volume.is_for(self), volume.spec().access_modes().len(), volume.size()))
    }
}

impl PersistentVolume {
    pub fn class_name(&self) -> &str {
        let annotated = self.annotations().get("volume.beta.kubernetes.io/storage-class");
        annotated.unwrap_or(self.spec().storage_class_name())
    }

    pub fn size(&self) -> Quantity {
        self.spec().capacity().get("storage").unwrap_or_default()
    }

    /// Whether its `claimRef` names this claim.
    pub fn is_for(&self, claim: &PersistentVolumeClaim) -> bool {
        self.spec().claim_ref().is_some_and(|named| {
            (named.namespace(), named.name()) == (claim.namespace(), claim.name())
                && (named.uid().is_empty() || named.uid() == claim.uid())
        })
    }

    /// Whether it has the size and modes that the claim asks for.
    pub fn holds(&self, claim: &PersistentVolumeClaim) -> bool {
        let (ours, wanted) = (self.spec(), claim.spec());
        !self.is_terminating()
            && self.size() >= claim.size()
            && ours.volume_mode().unwrap_or("Filesystem") == wanted.volume_mode().unwrap_or("Filesystem")
            && ours.volume_attributes_class_name().unwrap_or("") == wanted.volume_attributes_class_name().unwrap_or("")
            && wanted.access_modes().iter().all(|mode| ours.access_modes().contains(mode))
    }

    pub fn is_reachable_from(&self, node: &Node) -> bool {
        self.spec()
            .node_affinity()
            .and_then(|affinity| affinity.required())
            .is_none_or(|required| required.matches(node))
    }

    /// The volume with its `claimRef` set to this claim.
    #[must_use]
    pub fn given_to(&self, claim: &PersistentVolumeClaim) -> Self {
        let mut given = self.clone();
        if !self.is_for(claim) {
            given.meta_mut().annotations_mut().insert(BOUND_BY_CONTROLLER, "yes");
        }
        if self.spec().claim_ref().is_none_or(|named| named.uid() != claim.uid()) {
            let reference = value!({
                "apiVersion": "v1", "kind": PersistentVolumeClaim::KIND, "namespace": claim.namespace(),
                "name": claim.name(), "uid": claim.uid(), "resourceVersion": claim.meta().resource_version(),
            });
            given.spec_mut().set_claim_ref(reference.into());
        }
        given
    }
}
