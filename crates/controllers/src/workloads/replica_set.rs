//! ReplicaSets and ReplicationControllers: so many pods of one template.

use skeg_api::{
    Object, Resource, Selector, View,
    apps::{ReplicaSet, ReplicaSetStatus},
    condition,
    core::{Pod, tag},
};
use skeg_client::{Cache, Context, Driver, Plan};

use crate::shared::{
    conditions::{self, Condition},
    count, length,
    ownership::{claim, controlled_by, watch_dependents},
    pods,
};

/// The two kinds have the same fields, but for the form of the selector.
pub fn run<Tag: 'static>(context: &Context, name: &'static str) -> impl Future<Output = ()> + use<Tag>
where
    View<Tag>: Resource,
{
    let mut driver = Driver::new(context, name);
    let sets: Cache<View<Tag>> = driver.primary();
    let pods = watch_dependents::<_, tag::Pod>(&mut driver, &sets);
    driver.run(move |key, plan| {
        let Some(set) = sets.at(key) else { return };
        let Some(members) = claim(plan, &set, &pods) else { return };
        let related = || {
            let siblings = set.controller().map_or_else(|| vec![set.clone()], |owner| sets.owned_by(owner.uid()));
            siblings.iter().flat_map(|sibling| controlled_by(&pods, sibling)).collect()
        };
        decide(plan, &set, members, related);
    })
}

fn decide(plan: &mut Plan, owner: &impl Resource, mut active: Vec<Pod>, related: impl Fn() -> Vec<Pod>) {
    let set = ReplicaSet::of(owner.as_ref());
    let spec = set.spec();
    active.retain(pods::is_active);
    let missing = if set.is_terminating() { 0 } else { spec.replicas().unwrap_or(1) - active.len() as i64 };
    for _ in 0..length(missing).min(pods::BURST) {
        let pod = pods::from_template(plan, owner, spec.template());
        pods::create(plan, owner, pod);
    }
    if missing < 0 {
        pods::sort_for_deletion(plan, &mut active, &related(), spec.min_ready_seconds());
        active.iter().take(length(-missing).min(pods::BURST)).for_each(|pod| pods::delete(plan, owner, pod));
    }

    let labels = Selector::from_labels(spec.template().metadata().labels());
    let available = active.iter().filter(|pod| pods::is_available(plan, pod, spec.min_ready_seconds())).count();
    let mut status: ReplicaSetStatus = (set.status().clone())
        .with_observed_generation(set.meta().generation())
        .with_replicas(active.len() as i64)
        .with_fully_labeled_replicas(count(&active, |pod| labels.matches(pod.labels())))
        .with_ready_replicas(count(&active, Pod::is_ready))
        .with_available_replicas(available as i64);
    let failure = plan.last_failure.as_ref().filter(|failure| !failure.reason.is_empty());
    if missing == 0 {
        conditions::remove(&mut status, "ReplicaFailure");
    } else if let Some(failure) = failure.filter(|_| condition(status.conditions(), "ReplicaFailure").is_none()) {
        Condition::new("ReplicaFailure", true, &failure.reason, &failure.error.message).set(&mut status, plan.now);
    }
    plan.regardless().set_status(owner, status);
}
