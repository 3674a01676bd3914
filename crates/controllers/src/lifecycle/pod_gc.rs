//! Removes pods that no node will: those on nodes that are gone, and finished ones past a limit.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use skeg_api::{
    Object, Resource, Time, condition,
    core::{Node, Pod},
    meta::DeleteOptions,
    value,
};
use skeg_client::{Cache, Change, Context, Driver, Key, Plan};

use crate::shared::{Memory, after, created, has_come, pods, read_live};

const MOST_FINISHED: usize = 12_500;
/// Trimming goes this far below the limit, so that it sorts the pods once for many deletions.
const TRIM_MARGIN: usize = 100;
/// A node that is deleted may register again.
const QUARANTINE_SECONDS: i64 = 40;
const STALE_DISRUPTION_SECONDS: i64 = 120;

pub fn run(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "pod-garbage-collector");
    let residents: Cache<Pod> = context.caches.all();
    let nodes = driver.watch(move |change: Change<Node>, queue| {
        if let Some(node) = change.old.filter(|_| change.alters(is_out_of_service)) {
            queue.extend(residents.on_node(node.name()).iter().map(Key::of));
        }
    });
    let (finished, hosts) = (Arc::new(AtomicUsize::new(0)), nodes.clone());
    let tally = finished.clone();
    let all_pods = driver.watch(move |change: Change<Pod>, queue| {
        let [was, is] = [change.old, change.new].map(|pod| usize::from(pod.is_some_and(Pod::is_finished)));
        if tally.fetch_add(is.wrapping_sub(was), Ordering::Relaxed) >= MOST_FINISHED && is > was {
            queue.push(Key::default());
        }
        let is_suspect = |pod: &&Pod| match pod.spec().node_name() {
            _ if disrupted_since(pod).is_some() => true,
            "" => pod.is_terminating(),
            node => hosts.get("", node).is_none_or(|node| is_out_of_service(&node)),
        };
        queue.extend(change.new.filter(is_suspect).or(change.old.filter(is_suspect)).map(Key::of));
    });
    let homeless_since = Memory::<Time>::default();
    driver.run(move |key, plan| {
        if key.name.is_empty() && finished.load(Ordering::Relaxed) > MOST_FINISHED {
            return trim(plan, all_pods.list());
        }
        let since = homeless_since.recall(key).unwrap_or(plan.now);
        let Some(pod) = all_pods.at(key) else { return };
        match (pod.spec().node_name(), nodes.get("", pod.spec().node_name())) {
            ("", _) if pod.is_terminating() => remove(plan, &pod, None),
            (_, Some(node)) if pod.is_terminating() && is_out_of_service(&node) => remove(plan, &pod, None),
            ("", _) | (_, Some(_)) => clear_stale_disruption(plan, &pod),
            (name, None) => {
                homeless_since.keep(key, since);
                if has_come(plan, after(since, QUARANTINE_SECONDS)) && read_live::<Node>(plan, "", name) == Some(None) {
                    remove(plan, &pod, Some("PodGC: node no longer exists"));
                }
            }
        }
    })
}

fn is_out_of_service(node: &Node) -> bool {
    !node.is_ready() && node.spec().taints().iter().any(|taint| taint.key() == "node.kubernetes.io/out-of-service")
}

fn trim(plan: &mut Plan, mut finished: Vec<Pod>) {
    finished.retain(|pod| pod.is_finished() && !pod.is_terminating());
    finished.sort_by_cached_key(|pod| (pod.status().reason() != "Evicted", created(pod)));
    let excess = finished.len().saturating_sub(MOST_FINISHED - TRIM_MARGIN);
    finished.iter().take(excess).for_each(|pod| remove(plan, pod, None));
}

/// It fails the pod first, so that a Job which is waiting to count it can.
fn remove(plan: &mut Plan, pod: &Pod, disruption: Option<&str>) {
    if !pod.is_finished() {
        match disruption {
            Some(message) => pods::mark_disrupted(plan, pod, "DeletionByPodGC", message, Some("Failed")),
            None => _ = plan.patch(pod, "status", value!({"status": {"phase": "Failed"}})),
        }
        plan.then();
    }
    if pod.meta().deletion_grace_period_seconds() != Some(0) {
        plan.delete_with(Pod::ID, pod, DeleteOptions::new().with_grace_period_seconds(0));
    }
}

fn disrupted_since(pod: &Pod) -> Option<Time> {
    let disrupted =
        condition(pod.status().conditions(), "DisruptionTarget").filter(|target| target.status() == "True")?;
    let is_pending = !pod.is_terminating() && !pod.is_finished() && disrupted.reason() != "TerminationByKubelet";
    disrupted.last_transition_time().filter(|_| is_pending)
}

/// Whoever marked the pod for removal never deleted it.
fn clear_stale_disruption(plan: &mut Plan, pod: &Pod) {
    if disrupted_since(pod).is_some_and(|since| has_come(plan, after(since, STALE_DISRUPTION_SECONDS))) {
        let cleared = value!({
            "type": "DisruptionTarget", "status": "False", "reason": null, "message": null, "lastTransitionTime": plan.now,
        });
        plan.patch(pod, "status", value!({"status": {"conditions": [cleared]}}));
    }
}
