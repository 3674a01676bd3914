//! Making, judging and removing a workload's pods.

use std::{cmp::Reverse, collections::BTreeMap};

use skeg_api::{
    Object, Resource, Time, condition,
    core::{Pod, PodTemplateSpec},
    value,
};
use skeg_client::{Action, Plan};

use super::{after, created, generate_name, has_come};

/// The most pods that one run creates or deletes, so that a large change reports progress and notices edits.
pub const BURST: usize = 500;

pub fn is_active(pod: &Pod) -> bool {
    !pod.is_finished() && !pod.is_terminating()
}

fn ready_since(pod: &Pod) -> Option<Time> {
    let ready = condition(pod.status().conditions(), "Ready").filter(|ready| ready.status() == "True")?;
    Some(ready.last_transition_time().unwrap_or_default())
}

/// Whether it has been ready for long enough. If only time is lacking, the key runs again when that has passed.
pub fn is_available(plan: &mut Plan, pod: &Pod, min_ready_seconds: i64) -> bool {
    match min_ready_seconds {
        0 => pod.is_ready(),
        _ => ready_since(pod).is_some_and(|since| has_come(plan, after(since, min_ready_seconds))),
    }
}

/// A pod of this template under `owner`, with a generated name.
pub fn from_template(plan: &mut Plan, owner: &impl Resource, template: &PodTemplateSpec) -> Pod {
    let mut pod = Pod::named(owner.namespace(), "").with_spec(template.spec().clone());
    for field in ["labels", "annotations", "finalizers"] {
        pod.meta_mut().raw_mut().set(field, &template.metadata().raw()[field]);
    }
    pod.meta_mut().set_owner_references([owner.controller_reference()]);
    generate_name(plan, &mut pod, &format!("{}-", owner.name()));
    pod
}

pub fn create(plan: &mut Plan, owner: &impl Object, pod: Pod) {
    let message = format!("Created pod: {}", pod.name());
    plan.create(pod).noting(owner, "SuccessfulCreate", message).or_warn(owner, "FailedCreate", "Error creating");
}

/// A pod that was chosen for not being ready is spared if it has changed since, as it may be ready now.
pub fn remove<'a>(plan: &'a mut Plan, pod: &Pod) -> &'a mut Action {
    if pod.is_ready() { plan.delete(pod) } else { plan.delete_unchanged(pod, None) }
}

pub fn delete(plan: &mut Plan, owner: &impl Object, pod: &Pod) {
    announce_deletion(remove(plan, pod), owner, pod);
}

pub fn announce_deletion(deletion: &mut Action, owner: &impl Object, pod: &Pod) {
    let message = format!("Deleted pod: {}", pod.name());
    deletion.noting(owner, "SuccessfulDelete", message).or_warn(owner, "FailedDelete", "Error deleting");
}

/// Says on the pod why it is about to be removed, for a Job's failure policy to judge.
pub fn mark_disrupted(plan: &mut Plan, pod: &Pod, reason: &str, message: &str, phase: Option<&str>) {
    let disrupted = value!({
        "type": "DisruptionTarget", "status": "True", "reason": reason, "message": message, "lastTransitionTime": plan.now,
    });
    let mut status = value!({"conditions": [disrupted]});
    status.set("phase", phase);
    plan.patch(pod, "status", value!({"status": status}));
}

/// Puts first the pods that are cheapest to lose. `related` are the pods to spread over nodes.
///
/// Unlike upstream, a pod that is not yet available goes before every one that is, which a rollout's budget counts on.
pub fn sort_for_deletion(plan: &mut Plan, pods: &mut [Pod], related: &[Pod], min_ready_seconds: i64) {
    let mut crowding = BTreeMap::<&str, usize>::new();
    related
        .iter()
        .filter(|pod| is_active(pod))
        .for_each(|pod| *crowding.entry(pod.spec().node_name()).or_default() += 1);
    pods.sort_by_cached_key(|pod| {
        let phase = ["Unknown", "Running"].iter().position(|phase| *phase == pod.status().phase());
        let cost =
            pod.annotations().get("controller.kubernetes.io/pod-deletion-cost").and_then(|cost| cost.parse().ok());
        let restarts = pod.status().container_statuses().iter().map(|status| status.restart_count()).max();
        (
            !pod.spec().node_name().is_empty(),
            phase,
            (pod.is_ready(), is_available(plan, pod, min_ready_seconds)),
            cost.unwrap_or(0_i32),
            Reverse(crowding.get(pod.spec().node_name()).copied()),
            Reverse((ready_since(pod), restarts, created(pod))),
        )
    });
}
