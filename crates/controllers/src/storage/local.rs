//! The `local-storage` add-on: a default StorageClass whose volumes are folders on the node that first needs them.
//!
//! A node may write little but its own Node, so that is where the two sides talk. An annotation named after the
//! volume goes from `create` to the folder's path, or from `remove` to `removed`; see [`super::folders`].

use skeg_api::{
    MapOf, Object, Resource, Text,
    core::{Node, PersistentVolume, PersistentVolumeClaim},
    storage::StorageClass,
    value,
    volume::SELECTED_NODE,
};
use skeg_client::{Cache, Change, Context, Driver, Index, Key, Plan};

use super::binder::{DEFAULT_CLASS, PROVISIONED_BY, PROVISIONER};
use crate::shared::{Cooldown, Memory, read_live, without_finalizer};

const CLASS: &str = "local-storage";
/// The provisioner's name, and that of the finalizer which keeps a volume until its folder has gone.
const NAME: &str = "skeg.dev/local-storage";
pub const ORDER_PREFIX: &str = "local-storage.skeg.dev/";
pub const CREATE: &str = "create";
pub const REMOVE: &str = "remove";
pub const REMOVED: &str = "removed";
/// Followed by what went wrong.
pub const FAILED: &str = "failed: ";

struct Provisioner {
    claims: Cache<PersistentVolumeClaim>,
    volumes: Cache<PersistentVolume>,
    classes: Cache<StorageClass>,
    nodes: Cache<Node>,
    /// For the volumes whose folder could not be removed.
    removals: Memory<Cooldown>,
}

const BY_UID: Index = Index { name: "uid", terms: |object, emit| emit(&[object["metadata"]["uid"].str()]) };

/// Its keys are the names of volumes, with the node that holds an order for one as the namespace; or empty for the class.
pub fn run(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "local-storage-provisioner");
    let claims = driver.watch(|change: Change<PersistentVolumeClaim>, queue| {
        let ours = change.states().filter(|claim| claim.annotations().get(PROVISIONER) == Some(NAME));
        queue.extend(
            ours.map(|claim| Key::new(claim.annotations().get(SELECTED_NODE).unwrap_or_default(), &volume_name(claim))),
        );
    });
    let volumes = driver.watch(|change: Change<PersistentVolume>, queue| {
        let ours = change.latest().filter(|volume| volume.annotations().get(PROVISIONED_BY) == Some(NAME));
        queue.extend(
            ours.map(|volume| Key::new(volume.annotations().get(SELECTED_NODE).unwrap_or_default(), volume.name())),
        );
    });
    let (stranded_claims, stranded_volumes) = (claims.clone(), volumes.clone());
    let nodes = driver.watch(move |change: Change<Node>, queue| {
        let Some(node) = change.latest().filter(|_| change.alters(Object::annotations)) else { return };
        let orders =
            change.states().flat_map(|node| node.annotations().keys()).filter_map(|key| key.strip_prefix(ORDER_PREFIX));
        queue.extend(orders.map(|volume| Key::new(node.name(), volume)));
        if change.new.is_none() {
            let is_here = |annotations: &MapOf<Text>| annotations.get(SELECTED_NODE) == Some(node.name());
            let of_claims = stranded_claims
                .list()
                .into_iter()
                .filter(|claim| is_here(claim.annotations()))
                .map(|claim| volume_name(&claim));
            let of_volumes = stranded_volumes
                .list()
                .into_iter()
                .filter(|one| is_here(one.annotations()))
                .map(|one| one.name().to_owned());
            queue.extend(of_claims.chain(of_volumes).map(|volume| Key::new(node.name(), &volume)));
        }
    });
    let classes = driver.consult();
    driver.queue().push(Key::default());
    let provisioner = Provisioner { claims, volumes, classes, nodes, removals: Memory::default() };
    driver.run(move |key, plan| match &*key.name {
        "" => provisioner.offer_class(plan),
        _ => _ = provisioner.decide(plan, &key.namespace, &key.name),
    })
}

fn volume_name(claim: &PersistentVolumeClaim) -> String {
    format!("pvc-{}", claim.uid())
}

impl Provisioner {
    fn offer_class(&self, plan: &mut Plan) {
        if self.classes.get("", CLASS).is_none() {
            let mut class =
                StorageClass::named("", CLASS).with_provisioner(NAME).with_volume_binding_mode("WaitForFirstConsumer");
            if !self.classes.any(|other| other.annotations().get(DEFAULT_CLASS) == Some("true")) {
                class.meta_mut().annotations_mut().insert(DEFAULT_CLASS, "true");
            }
            plan.create(class);
        }
    }

    fn decide(&self, plan: &mut Plan, node_name: &str, name: &str) -> Option<()> {
        let claim =
            self.claims.lookup(BY_UID, &[name.strip_prefix("pvc-")?]).pop().filter(|claim| !claim.is_terminating());
        let claim = claim.filter(|claim| claim.annotations().get(PROVISIONER) == Some(NAME));
        if node_name.is_empty() {
            let unplaced = claim.filter(|claim| !claim.is_bound() && !claim.annotations().contains(SELECTED_NODE))?;
            let class = self.classes.get("", unplaced.class_name())?;
            if class.volume_binding_mode() != Some("WaitForFirstConsumer") {
                plan.warn(
                    &unplaced,
                    "ProvisioningFailed",
                    "local storage needs a class whose volumeBindingMode is WaitForFirstConsumer",
                );
            }
            return None;
        }
        let node = self.nodes.get("", node_name).map(Some).or_else(|| read_live(plan, "", node_name))?;
        let annotation = format!("{ORDER_PREFIX}{name}");
        let answer = node.as_ref().and_then(|node| node.annotations().get(&annotation));
        let order = |plan: &mut Plan, order: Option<&str>| {
            if let Some(node) = node.as_ref().filter(|_| answer != order) {
                let metadata =
                    value!({"resourceVersion": node.meta().resource_version(), "annotations": {(annotation): order}});
                plan.patch(node, "", value!({"metadata": metadata}));
            }
        };
        let is_here = |annotations: &MapOf<Text>| annotations.get(SELECTED_NODE) == Some(node_name);

        if let Some(volume) = self.volumes.get("", name).filter(|volume| is_here(volume.annotations())) {
            let phase = volume.status().phase();
            let is_done_with = phase == "Released" || phase == "Available" && volume.is_terminating();
            let is_disposable = volume.spec().persistent_volume_reclaim_policy() == "Delete";
            match answer {
                _ if !is_done_with || !volume.finalizers().contains(NAME) => order(plan, None),
                _ if !volume.is_terminating() && is_disposable => _ = plan.delete_unchanged(&volume, None),
                _ if !volume.is_terminating() => {}
                _ if !is_disposable || node.is_none() || answer == Some(REMOVED) => {
                    _ = plan.update(without_finalizer(&volume, NAME))
                }
                Some(failure) if failure.starts_with(FAILED) => {
                    let (key, mut cooldown) =
                        (Key::of(&volume), self.removals.recall(&Key::of(&volume)).unwrap_or_default());
                    if cooldown.allows(plan) {
                        plan.warn(&volume, "VolumeFailedDelete", failure);
                        order(plan, Some(REMOVE));
                    }
                    self.removals.keep(&key, cooldown);
                }
                _ => order(plan, Some(REMOVE)),
            }
            return None;
        }
        self.removals.recall(&Key::new("", name));
        let Some(claim) = claim.filter(|claim| is_here(claim.annotations()) && claim.spec().volume_name().is_empty())
        else {
            // A folder whose claim went before it had a volume was never used.
            let is_made = answer.is_some_and(|path| path.starts_with('/'));
            let is_unused = is_made && read_live::<PersistentVolume>(plan, "", name)?.is_none();
            if answer != Some(REMOVE) {
                order(plan, is_unused.then_some(REMOVE));
            }
            return None;
        };
        match answer {
            _ if claim.spec().volume_mode() == Some("Block")
                || claim.spec().selector().is_some()
                || claim.spec().data_source_ref().is_some() =>
            {
                plan.warn(
                    &claim,
                    "ProvisioningFailed",
                    "local storage makes empty folders: no block mode, selector or data source",
                );
            }
            Some(path) if path.starts_with('/') => {
                let class = self.classes.get("", claim.class_name()).unwrap_or_default();
                plan.create(new_volume(&claim, &class, node_name, path))
                    .noting(&claim, "ProvisioningSucceeded", format!("Successfully provisioned volume {name}"))
                    .or_warn(&claim, "ProvisioningFailed", "Error creating volume");
            }
            _ if node.is_none() || answer.is_some_and(|answer| answer.starts_with(FAILED)) => {
                // Without this annotation, the scheduler chooses again.
                let mut unplaced = claim.clone();
                unplaced.meta_mut().annotations_mut().remove(SELECTED_NODE);
                plan.update(unplaced).warning(
                    &claim,
                    "ProvisioningFailed",
                    format!("node {node_name} {}", answer.unwrap_or("has gone")),
                );
            }
            Some(REMOVE) => {}
            _ => order(plan, Some(CREATE)),
        }
        None
    }
}

fn new_volume(claim: &PersistentVolumeClaim, class: &StorageClass, node: &str, path: &str) -> PersistentVolume {
    let here = value!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
    let spec = value!({
        "accessModes": claim.spec().access_modes(),
        "capacity": {"storage": claim.size()},
        "hostPath": {"path": path, "type": "Directory"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
        "persistentVolumeReclaimPolicy": class.reclaim_policy().unwrap_or("Delete"),
        "storageClassName": claim.class_name(),
    });
    let mut volume = PersistentVolume::named("", &volume_name(claim)).with_spec(spec.into()).given_to(claim);
    volume.meta_mut().set_annotations([(PROVISIONED_BY, NAME), (SELECTED_NODE, node)].into_iter().collect());
    volume.meta_mut().set_finalizers([NAME]);
    volume
}
