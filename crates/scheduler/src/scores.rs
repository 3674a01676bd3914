//! How well a node suits a pod. Each score runs from 0 to 100, and has upstream's default weight.

use skeg_api::core::Node;

use crate::{
    cluster::{Cluster, Host},
    shape::Shape,
};

const FULL: i64 = 100;
const RESOURCES: [&str; 2] = ["cpu", "memory"];
/// Images count from this size, up to the second for each container.
const IMAGE_BYTES: (i64, i64) = (23 << 20, 1000 << 20);

/// The part of a node's merit that depends on no other node.
#[derive(Clone, Copy, Default)]
pub struct Merit {
    absolute: i64,
    disliked_taints: i64,
    preferred_labels: i64,
}

pub struct Candidate {
    pub slot: usize,
    pub merit: Merit,
    /// Matching pods in the node's domains. `None` if it lacks a topology key.
    pub crowding: Option<i64>,
    pub attraction: i64,
}

pub fn merit(shape: &Shape, node: &Node, host: &Host, cluster: &Cluster) -> Merit {
    let spec = shape.spec();
    let disliked =
        node.spec().taints().iter().filter(|taint| taint.effect() == "PreferNoSchedule" && !spec.tolerates(taint));
    let affinity = spec.affinity().and_then(|affinity| affinity.node_affinity());
    let wishes =
        affinity.map(|affinity| affinity.preferred_during_scheduling_ignored_during_execution()).unwrap_or_default();
    Merit {
        absolute: least_allocated(shape, host) + balance(shape, host) + image_locality(shape, host, cluster),
        disliked_taints: disliked.count() as i64,
        preferred_labels: wishes.iter().filter(|wish| wish.preference().matches(node)).map(|wish| wish.weight()).sum(),
    }
}

fn share(used: i128, host: &Host, name: &str) -> Option<f64> {
    Some(host.allocatable(name)).filter(|all| *all > 0).map(|all| (used as f64 / all as f64).min(1.0))
}

fn least_allocated(shape: &Shape, host: &Host) -> i64 {
    let used = [0, 1].map(|at| share(host.load.weight[at] + i128::from(shape.weight[at]), host, RESOURCES[at]));
    let free: f64 = used.iter().flatten().map(|used| 1.0 - used).sum();
    (free * FULL as f64) as i64 / used.iter().flatten().count().max(1) as i64
}

fn balance(shape: &Shape, host: &Host) -> i64 {
    let wanted = RESOURCES.map(|name| i128::from(shape.requests.get(name).copied().unwrap_or(0)));
    match [0, 1].map(|at| share(host.load.requested(RESOURCES[at]) + wanted[at], host, RESOURCES[at])) {
        _ if wanted == [0, 0] => 0,
        [Some(cpu), Some(memory)] => ((1.0 - (cpu - memory).abs() / 2.0) * FULL as f64) as i64,
        _ => FULL,
    }
}

/// An image counts for less the fewer nodes have it, so that its pods do not all crowd onto the first.
fn image_locality(shape: &Shape, host: &Host, cluster: &Cluster) -> i64 {
    if host.images.is_empty() {
        return 0;
    }
    let (mut present, mut containers) = (0.0, 0);
    for image in shape.spec().all_containers().map(|container| container.image()) {
        let tagged = format!("{image}{}", if image.rfind(':') > image.rfind('/') { "" } else { ":latest" });
        let spellings = ["", "docker.io/", "docker.io/library/"].map(|registry| format!("{registry}{tagged}"));
        if let Some((name, size)) = spellings.iter().find_map(|name| host.images.get_key_value(name.as_str())) {
            present += *size as f64 * cluster.image_spread.get(name).map_or(0.0, |nodes| *nodes as f64);
        }
        containers += 1;
    }
    let (least, most) = (IMAGE_BYTES.0, IMAGE_BYTES.1 * containers.max(1));
    FULL * (((present / cluster.node_count as f64) as i64).clamp(least, most) - least) / (most - least)
}

/// The slot of the best candidate, or of any one of the best.
pub fn best(candidates: &[Candidate], random: &mut fastrand::Rng) -> Option<usize> {
    let range = |of: fn(&Candidate) -> Option<i64>| {
        candidates
            .iter()
            .filter_map(of)
            .fold((i64::MAX, i64::MIN), |(least, most), one| (least.min(one), most.max(one)))
    };
    let (_, most_taints) = range(|one| Some(one.merit.disliked_taints));
    let (_, most_labels) = range(|one| Some(one.merit.preferred_labels));
    let (least_crowded, most_crowded) = range(|one| one.crowding);
    let (least_attractive, most_attractive) = range(|one| Some(one.attraction));
    let part = |part: i64, whole: i64| if whole > 0 { FULL * part / whole } else { 0 };
    let (mut best, mut top, mut ties) = (None, i64::MIN, 0_u32);
    for candidate in candidates {
        let Candidate { merit, crowding, attraction, slot } = candidate;
        let total = merit.absolute
            + 3 * (FULL - part(merit.disliked_taints, most_taints))
            + 2 * part(merit.preferred_labels, most_labels)
            + 2 * crowding.map_or(0, |crowding| FULL - part(crowding - least_crowded, most_crowded))
            + 2 * part(attraction - least_attractive, most_attractive - least_attractive);
        if total > top {
            (top, ties) = (total, 0);
        }
        if total == top {
            ties += 1;
            if random.u32(..ties) == 0 {
                best = Some(*slot);
            }
        }
    }
    best
}
