//! DaemonSets: one pod on each node that suits it.

use std::collections::{BTreeMap, BTreeSet};

use skeg_api::{
    Object, Text,
    apps::{ControllerRevision, DaemonSet},
    core::{Node, Pod, PodTemplateSpec, Toleration},
    value,
};
use skeg_client::{Cache, Change, Context, Driver, Plan};

use crate::{
    lifecycle::nodes::{NOT_READY, UNREACHABLE, UNSCHEDULABLE},
    shared::{
        Cooldown, Memory, count, created,
        history::{History, REVISION_LABEL},
        length,
        ownership::{claim, watch_dependents},
        pods,
    },
};

const GENERATION_ANNOTATION: &str = "deprecated.daemonset.template.generation";
const GENERATION_LABEL: &str = "pod-template-generation";

type Cooldowns = BTreeMap<Text, Cooldown>;

pub fn run(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "daemonset-controller");
    let sets: Cache<DaemonSet> = driver.primary();
    let all_pods: Cache<Pod> = watch_dependents(&mut driver, &sets);
    let revisions: Cache<ControllerRevision> = watch_dependents(&mut driver, &sets);
    let affected = sets.clone();
    let nodes = driver.watch(move |change: Change<Node>, queue| {
        if change.alters(|node| (node.labels(), node.spec().taints())) {
            queue.extend(affected.keys());
        }
    });
    let memory = Memory::<Cooldowns>::default();
    driver.run(move |key, plan| {
        let mut cooldowns = memory.recall(key).unwrap_or_default();
        let Some(set) = sets.at(key) else { return };
        if let Some(history) = History::of(plan, &set, &revisions, REVISION_LABEL)
            && let Some(members) = claim(plan, &set, &all_pods)
        {
            decide(plan, &set, &history, &nodes.list(), members, &mut cooldowns);
        }
        cooldowns.retain(|_, cooldown| !cooldown.is_over(plan.now));
        memory.keep(key, cooldowns);
    })
}

/// One node, and the set's pods on it.
struct Post<'a> {
    node: &'a str,
    is_wanted: bool,
    /// Whether a pod that is there may stay, though a new one might not be scheduled.
    is_tolerated: bool,
    /// Whether any pod is there, even one that has ended or is ending.
    is_occupied: bool,
    /// The best active pod of the newest revision, and that of any other.
    new: Option<Daemon<'a>>,
    old: Option<Daemon<'a>>,
}

#[derive(Clone, Copy)]
struct Daemon<'a> {
    pod: &'a Pod,
    is_available: bool,
}

#[derive(Default)]
struct Moves<'a> {
    create_on: Vec<&'a str>,
    delete: Vec<&'a Pod>,
}

fn decide(
    plan: &mut Plan,
    set: &DaemonSet,
    history: &History,
    nodes: &[Node],
    mut members: Vec<Pod>,
    cooldowns: &mut Cooldowns,
) {
    let template = pod_template(set, history);
    let is_new = |pod: &Pod| pod.labels().get(REVISION_LABEL) == history.newest.labels().get(REVISION_LABEL);
    members.sort_by_cached_key(|pod| (!pod.is_ready(), pod.spec().node_name().is_empty(), created(pod)));
    let mut by_node = BTreeMap::<&str, Vec<&Pod>>::new();
    members.iter().for_each(|pod| by_node.entry(target_node(pod)).or_default().push(pod));

    let (mut moves, mut posts) = (Moves::default(), Vec::new());
    for node in nodes {
        let (spec, here) = (template.spec(), by_node.remove(node.name()).unwrap_or_default());
        let suits = (spec.node_name().is_empty() || spec.node_name() == node.name()) && spec.selects(node);
        let mut post = Post {
            node: node.name(),
            is_wanted: suits && spec.repelling_taint(node).is_none(),
            is_tolerated: suits
                && node.spec().taints().iter().all(|one| one.effect() != "NoExecute" || spec.tolerates(one)),
            is_occupied: !here.is_empty(),
            new: None,
            old: None,
        };
        for pod in here.into_iter().filter(|pod| !pod.is_terminating()) {
            let place = if is_new(pod) { &mut post.new } else { &mut post.old };
            if pod.is_finished() && post.is_tolerated {
                if cooldowns.entry(node.name().into()).or_default().allows(plan) {
                    let message =
                        format!("Found ended daemon pod {} on node {}, will replace it", pod.name(), node.name());
                    plan.warn(set, "FailedDaemonPod", message);
                    moves.delete.push(pod);
                }
            } else if post.is_tolerated && place.is_none() {
                *place =
                    Some(Daemon { pod, is_available: pods::is_available(plan, pod, set.spec().min_ready_seconds()) });
            } else {
                moves.delete.push(pod);
            }
        }
        posts.push(post);
    }
    // Those that were bound to a node that has gone are the pod collector's.
    moves.delete.extend(
        by_node.into_values().flatten().filter(|pod| pod.spec().node_name().is_empty() && !pod.is_terminating()),
    );

    let desired = count(&posts, |post| post.is_wanted);
    roll(set, &posts, desired, &mut moves);
    if !set.is_terminating() {
        // A node first loses what it has too many of.
        let clearing: BTreeSet<&str> = moves.delete.iter().map(|pod| target_node(pod)).collect();
        for node in moves.create_on.into_iter().filter(|node| !clearing.contains(node)).take(pods::BURST) {
            let mut pod = pods::from_template(plan, set, &template);
            let term = value!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
            let required = "spec.affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution";
            *pod.raw_mut().at_mut(required) = value!({"nodeSelectorTerms": [term]});
            pods::create(plan, set, pod);
        }
        plan.regardless();
        moves.delete.into_iter().take(pods::BURST).for_each(|pod| pods::delete(plan, set, pod));
        let in_use: BTreeSet<_> = members.iter().map(|pod| pod.labels().get(REVISION_LABEL)).collect();
        history
            .trim(plan, set.spec().revision_history_limit(), |old| in_use.contains(&old.labels().get(REVISION_LABEL)));
    }

    let serving = || posts.iter().filter(|post| post.is_wanted).filter_map(|post| post.old.or(post.new));
    let available = count(serving(), |daemon| daemon.is_available);
    let status = (set.status().clone().with_observed_generation(set.meta().generation()))
        .with_desired_number_scheduled(desired)
        .with_current_number_scheduled(count(&posts, |post| post.is_wanted && post.is_occupied))
        .with_number_misscheduled(count(&posts, |post| !post.is_wanted && post.is_occupied))
        .with_updated_number_scheduled(count(serving(), |daemon| is_new(daemon.pod)))
        .with_number_ready(count(serving(), |daemon| daemon.pod.is_ready()))
        .with_number_available(available)
        .with_number_unavailable(desired - available);
    plan.regardless().set_status(set, status);
}

/// Fills empty nodes, and replaces old pods as far as the update strategy's budget allows.
fn roll<'a>(set: &DaemonSet, posts: &[Post<'a>], desired: i64, moves: &mut Moves<'a>) {
    let strategy = set.spec().update_strategy();
    let rolling = strategy.rolling_update().filter(|_| strategy.r#type() == "RollingUpdate");
    let surge = rolling.and_then(|rolling| rolling.max_surge()?.ceil_of(desired)).unwrap_or(0);
    let unavailable = rolling.and_then(|rolling| rolling.max_unavailable()?.ceil_of(desired)).unwrap_or(0).max(1);
    let (mut spent, mut waiting) = (0, Vec::new());
    for post in posts {
        match (post.old, post.new) {
            (None, None) => {
                moves.create_on.extend((post.is_wanted && !post.is_occupied).then_some(post.node));
                spent += i64::from(surge == 0 && post.is_wanted);
            }
            (None, Some(new)) => spent += i64::from(surge == 0 && !new.is_available),
            (Some(old), Some(new)) => {
                let is_relieved = new.is_available || !old.pod.is_ready();
                moves.delete.extend(if is_relieved { Some(old.pod) } else { (surge == 0).then_some(new.pod) });
                spent += i64::from(!is_relieved);
            }
            (Some(_), None) if rolling.is_none() => {}
            (Some(old), None) if old.is_available => waiting.push((post, old.pod)),
            (Some(_), None) if surge > 0 && post.is_wanted => moves.create_on.push(post.node),
            (Some(old), None) => {
                moves.delete.push(old.pod);
                spent += i64::from(surge == 0);
            }
        }
    }
    for (post, old) in waiting.into_iter().take(length(if surge > 0 { surge } else { unavailable } - spent)) {
        if surge > 0 && post.is_wanted { moves.create_on.push(post.node) } else { moves.delete.push(old) }
    }
}

/// The node that a pod is on, or that its affinity holds it to.
fn target_node(pod: &Pod) -> &str {
    let terms = pod.spec().required_node_affinity().map(|required| required.node_selector_terms()).unwrap_or_default();
    let named = terms.iter().flat_map(|term| term.match_fields()).find_map(|field| field.values().first());
    Some(pod.spec().node_name()).filter(|node| !node.is_empty()).or(named).unwrap_or_default()
}

/// The set's template with its revision, and the tolerations that keep a daemon on a node in trouble.
fn pod_template(set: &DaemonSet, history: &History) -> PodTemplateSpec {
    let mut template = set.spec().template().clone();
    let labels = template.metadata_mut().labels_mut();
    labels.insert(REVISION_LABEL, history.newest.labels().get(REVISION_LABEL).unwrap_or_default());
    if let Some(generation) = set.annotations().get(GENERATION_ANNOTATION) {
        labels.insert(GENERATION_LABEL, generation);
    }
    let tolerated = [
        (NOT_READY, "NoExecute"),
        (UNREACHABLE, "NoExecute"),
        ("node.kubernetes.io/disk-pressure", "NoSchedule"),
        ("node.kubernetes.io/memory-pressure", "NoSchedule"),
        ("node.kubernetes.io/pid-pressure", "NoSchedule"),
        (UNSCHEDULABLE, "NoSchedule"),
    ];
    let networkless =
        template.spec().host_network().then_some(("node.kubernetes.io/network-unavailable", "NoSchedule"));
    let tolerations = template.spec_mut().tolerations_mut();
    for (key, effect) in tolerated.into_iter().chain(networkless) {
        tolerations.retain(|own| (own.key(), own.effect(), own.operator()) != (key, effect, "Exists"));
        tolerations.push(Toleration::new().with_key(key).with_operator("Exists").with_effect(effect));
    }
    template
}
