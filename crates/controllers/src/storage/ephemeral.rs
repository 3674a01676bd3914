//! Makes the claim behind each of a pod's ephemeral volumes. The pod owns it, so it goes when the pod does.

use skeg_api::{
    Object, Resource,
    core::{PersistentVolumeClaim, Pod},
};
use skeg_client::{Change, Context, Driver, Key};

use super::BY_CLAIM;
use crate::shared::ownership::is_controlled_by;

pub fn run(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "ephemeral-volume-controller");
    let pods = driver.watch(|change: Change<Pod>, queue| {
        let has_any =
            |pod: &&Pod| change.old.is_none() && pod.spec().volumes().iter().any(|volume| volume.ephemeral().is_some());
        queue.extend(change.new.filter(has_any).map(Key::of));
    });
    let users = pods.clone();
    let claims = driver.watch(move |change: Change<PersistentVolumeClaim>, queue| {
        if let (Some(gone), None) = (change.old, change.new) {
            queue.extend(users.lookup(BY_CLAIM, &[gone.namespace(), gone.name()]).iter().map(Key::of));
        }
    });
    driver.run(move |key, plan| {
        let Some(pod) = pods.at(key).filter(|pod| !pod.is_terminating()) else { return };
        for volume in pod.spec().volumes() {
            let template = volume.ephemeral().and_then(|source| source.volume_claim_template());
            let Some((template, name)) = template.zip(pod.claim_for(volume)) else { continue };
            let about = format!("ephemeral volume {}", volume.name());
            match claims.get(pod.namespace(), &name) {
                Some(claim) if is_controlled_by(&claim, &pod) => {}
                Some(_) => {
                    plan.warn(&pod, "FailedBinding", format!("{about}: claim {name} exists and is not this pod's"))
                }
                None => {
                    let mut claim =
                        PersistentVolumeClaim::named(pod.namespace(), &name).with_spec(template.spec().clone());
                    claim.meta_mut().set_labels(template.metadata().labels().clone());
                    claim.meta_mut().set_annotations(template.metadata().annotations().clone());
                    claim.meta_mut().set_owner_references([pod.controller_reference()]);
                    plan.create(claim).or_warn(&pod, "FailedBinding", about);
                }
            }
        }
    })
}
