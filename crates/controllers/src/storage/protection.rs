//! Finalizers that keep a claim while a pod uses it, and a volume while a claim is bound to it.

use skeg_api::{
    Object, Request, Resource, Verb,
    core::{PersistentVolume, PersistentVolumeClaim, Pod},
};
use skeg_client::{Cache, Change, Context, Driver, Plan};

use super::{BY_CLAIM, claim_keys};
use crate::shared::without_finalizer;

pub fn run_claims(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "pvc-protection-controller");
    let claims: Cache<PersistentVolumeClaim> = driver.primary();
    let pods = driver.watch(|change: Change<Pod>, queue| {
        queue.extend(change.old.filter(|_| change.alters(holds_claims)).into_iter().flat_map(claim_keys));
    });
    driver.run(move |key, plan| {
        let Some(claim) = claims.at(key) else { return };
        protect(plan, &claim, "kubernetes.io/pvc-protection", |plan| {
            if pods.lookup(BY_CLAIM, &[&key.namespace, &key.name]).iter().any(holds_claims) {
                return true;
            }
            // The cache may not yet show a pod that has just been bound.
            let Some(live) = plan.read(Request::new(Verb::List, Pod::ID, &key.namespace, "")) else { return true };
            let uses = |pod: &Pod| holds_claims(pod) && pod.claims().any(|name| name == key.name);
            let is_used = live.map_or(true, |list| Pod::slice(list["items"].items()).iter().any(uses));
            if is_used {
                plan.retry();
            }
            is_used
        });
    })
}

pub fn run_volumes(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "pv-protection-controller");
    let volumes: Cache<PersistentVolume> = driver.primary();
    driver.run(move |key, plan| {
        if let Some(volume) = volumes.at(key) {
            protect(plan, &volume, "kubernetes.io/pv-protection", |_| volume.status().phase() == "Bound");
        }
    })
}

/// A pod whose grace period is zero has been stopped by its node, or given up for lost.
fn holds_claims(pod: &Pod) -> bool {
    !pod.spec().node_name().is_empty() && pod.meta().deletion_grace_period_seconds() != Some(0)
}

fn protect<T: Resource>(plan: &mut Plan, object: &T, finalizer: &str, is_in_use: impl Fn(&mut Plan) -> bool) {
    match (object.is_terminating(), object.finalizers().contains(finalizer)) {
        (false, false) => {
            let mut protected = object.clone();
            protected.meta_mut().finalizers_mut().push(finalizer);
            plan.update(protected);
        }
        (true, true) if !is_in_use(plan) => _ = plan.update(without_finalizer(object, finalizer)),
        _ => {}
    }
}
