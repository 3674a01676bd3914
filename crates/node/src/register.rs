//! The Node object and its Lease.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use skeg_api::coordination::Lease;
use skeg_api::core::{Node, NodeCondition, NodeStatus};
use skeg_api::{ApiResult, MapOf, Object, PatchType, Quantity, Reason, Resource, Text, Time, Value, condition, value};
use skeg_client::backoff;
use tokio::time::{Instant, sleep, timeout};

use crate::Agent;
use crate::machine::ARCHITECTURE;

const LEASE_NAMESPACE: &str = "kube-node-lease";
const LEASE_SECONDS: i64 = 40;
const HEARTBEAT: Duration = Duration::from_secs(10);
/// An unchanged status is written this often.
const STATUS_REFRESH: Duration = Duration::from_secs(300);
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_secs(3);
/// Failures before one is logged. Fewer are usual while a server starts.
const QUIET_FAILURES: u32 = 8;
const MOST_IMAGES: usize = 50;
/// Nothing listens there: the node's API is reached through the server's node proxy, where clients name this port.
const NOMINAL_PORT: i64 = 10250;

async fn retry<T, Work: Future<Output = ApiResult<T>>>(what: &str, attempt: impl Fn() -> Work) -> T {
    let mut failures = 0;
    loop {
        let problem = match timeout(HEARTBEAT, attempt()).await {
            Ok(Ok(done)) => return done,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "the server did not answer".into(),
        };
        failures += 1;
        if failures == QUIET_FAILURES {
            tracing::warn!("cannot {what}, and will keep trying: {problem}");
        }
        sleep(backoff(failures, FIRST_RETRY, LONGEST_RETRY)).await;
    }
}

pub async fn keep_registered(agent: Arc<Agent>) {
    let node = retry("register this node", || register(&agent)).await;
    agent.recorder.normal(&node, "Starting", "Starting kubelet.");
    let listener = agent.clone();
    let _subscription = agent.node.on_change(move |_| listener.status_changed.notify_one());
    tokio::join!(keep_lease(&agent, &node), keep_status(&agent));
}

async fn register(agent: &Agent) -> ApiResult<Node> {
    let (client, name) = (&agent.context.client, agent.config.name.as_str());
    let mut labels: MapOf<Text> = agent.config.options.labels.iter().map(|(k, v)| (k.as_str(), v.as_str())).collect();
    labels.insert("kubernetes.io/hostname", name);
    for prefix in ["kubernetes.io", "beta.kubernetes.io"] {
        labels.insert(format!("{prefix}/os"), "linux");
        labels.insert(format!("{prefix}/arch"), ARCHITECTURE);
    }
    let Some(node) = client.find::<Node>("", name).await? else {
        let mut node = Node::named("", name).with_status(status(agent, &NodeStatus::new(), Time::now(), true));
        node.meta_mut().set_labels(labels);
        node.spec_mut().set_taints(&agent.config.options.taints);
        return client.create(&node).await;
    };
    if labels.iter().all(|(key, value)| node.labels().get(key) == Some(value)) {
        return Ok(node);
    }
    client.patch("", name, PatchType::Merge, value!({"metadata": {"labels": labels}})).await
}

async fn keep_lease(agent: &Agent, node: &Node) {
    let (client, name) = (&agent.context.client, node.name());
    loop {
        let renew = || async {
            let now = skeg_api::time::micro(Time::now());
            let spec = value!({"holderIdentity": name, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": now});
            match client.patch(LEASE_NAMESPACE, name, PatchType::Merge, value!({"spec": spec})).await {
                Err(error) if error.is(Reason::NotFound) => {
                    let owner = client.get::<Node>("", name).await?;
                    let mut lease = Lease::named(LEASE_NAMESPACE, name).with_spec(spec.into());
                    let reference = value!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": owner.uid()});
                    lease.meta_mut().set_owner_references([reference]);
                    client.create(&lease).await
                }
                other => other,
            }
        };
        retry("renew this node's lease (if the Node was deleted, restart skeg to register it again)", renew).await;
        sleep(HEARTBEAT).await;
    }
}

async fn keep_status(agent: &Agent) {
    let mut refresh_at = Instant::now() + STATUS_REFRESH;
    loop {
        let is_stale = tokio::time::timeout_at(refresh_at, agent.status_changed.notified()).await.is_err();
        let write = || async {
            let Some(node) = agent.node.get("", &agent.config.name) else { return Ok(is_stale) };
            if !is_stale && status(agent, node.status(), Time::now(), false) == *node.status() {
                return Ok(false);
            }
            let new = status(agent, node.status(), Time::now(), true);
            agent.context.client.update_status(&node.with_status(new)).await.map(|_| true)
        };
        if retry("update this node's status", write).await {
            refresh_at = Instant::now() + STATUS_REFRESH;
        }
    }
}

/// What the node has, and what of that it offers to pods. Extended resources in `stored` are carried over.
pub fn resources(agent: &Agent, stored: &NodeStatus) -> (MapOf<Quantity>, MapOf<Quantity>) {
    let (machine, options) = (&agent.machine, &agent.config.options);
    let bytes = |count: u64| Quantity::from_bytes(count.try_into().unwrap_or(i64::MAX));
    let mut capacity = stored.capacity().clone();
    capacity.insert("cpu", Quantity::from_units(machine.cpus as i64));
    capacity.insert("pods", Quantity::from_units(options.max_pods.into()));
    let mut allocatable = capacity.clone();
    let amounts = [
        ("memory", machine.memory_bytes, options.min_free_memory),
        ("ephemeral-storage", machine.disk_bytes, options.min_free_disk),
    ];
    for (name, total, reserve) in amounts {
        capacity.insert(name, bytes(total));
        allocatable.insert(name, bytes(total.saturating_sub(reserve.of(total))));
    }
    (capacity, allocatable)
}

fn images(agent: &Agent) -> Result<Vec<Value>> {
    let mut images = agent.runtime.images().list()?.to_vec();
    images.sort_by_key(|image| std::cmp::Reverse(image.size));
    let listed = images.iter().filter(|image| !image.names.is_empty()).take(MOST_IMAGES);
    Ok(listed
        .map(|image| value!({"names": image.names[..image.names.len().min(5)], "sizeBytes": image.size as i64}))
        .collect())
}

fn status(agent: &Agent, stored: &NodeStatus, now: Time, beat: bool) -> NodeStatus {
    let pressure = *agent.pressure.borrow();
    let own = [
        (
            "MemoryPressure",
            pressure.memory,
            ("KubeletHasInsufficientMemory", "kubelet has insufficient memory available"),
            ("KubeletHasSufficientMemory", "kubelet has sufficient memory available"),
        ),
        (
            "DiskPressure",
            pressure.disk,
            ("KubeletHasDiskPressure", "kubelet has disk pressure"),
            ("KubeletHasNoDiskPressure", "kubelet has no disk pressure"),
        ),
        (
            "PIDPressure",
            pressure.pids,
            ("KubeletHasInsufficientPID", "kubelet has insufficient PID available"),
            ("KubeletHasSufficientPID", "kubelet has sufficient PID available"),
        ),
        ("Ready", true, ("KubeletReady", "kubelet is posting ready status"), ("", "")),
    ];
    let foreign =
        stored.conditions().iter().filter(|other| own.iter().all(|(kind, ..)| *kind != other.r#type())).cloned();
    let conditions = own.iter().map(|&(kind, holds, if_true, if_false)| {
        let (state, (reason, message)) = if holds { ("True", if_true) } else { ("False", if_false) };
        let old = condition(stored.conditions(), kind).filter(|old| old.status() == state);
        let fresh = || NodeCondition::new().with_type(kind).with_status(state).with_last_transition_time(now);
        let new = old.cloned().unwrap_or_else(fresh).with_reason(reason).with_message(message);
        if beat { new.with_last_heartbeat_time(now) } else { new }
    });
    let (capacity, allocatable) = resources(agent, stored);
    let address = agent.network.node_address().to_string();
    let features = value!({"recursiveReadOnlyMounts": true, "userNamespaces": true});
    let mut status = stored
        .clone()
        .with_capacity(capacity)
        .with_allocatable(allocatable)
        .with_conditions(foreign.chain(conditions))
        .with_addresses([
            value!({"type": "InternalIP", "address": address}),
            value!({"type": "Hostname", "address": agent.config.name}),
        ])
        .with_daemon_endpoints(value!({"kubeletEndpoint": {"Port": NOMINAL_PORT}}).into())
        .with_features(value!({"supplementalGroupsPolicy": true}).into())
        .with_runtime_handlers(crate::worker::RUNTIME_HANDLERS.map(|name| value!({"name": name, "features": features})))
        .with_node_info(agent.machine.info.clone());
    match images(agent) {
        Ok(images) => status.set_images(images),
        Err(error) => tracing::warn!("cannot list images: {error:#}"),
    }
    status
}
