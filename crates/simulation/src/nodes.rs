//! Nodes that send heartbeats and report on pods, but run nothing.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use parking_lot::Mutex;
use skeg_api::{
    Object, PatchType, Resource, Text, Time, Value,
    coordination::Lease,
    core::{Node, Pod},
    meta::DeleteOptions,
    value,
};
use skeg_client::{Cache, Context, Driver, Key, Plan, Queue, Task};

use crate::workloads::NODE_MILLICORES;

const HEARTBEAT: Duration = Duration::from_secs(20);
const LEASES: &str = "kube-node-lease";
/// More would stretch a Job's back-off past the time allowed for converging.
const MOST_FAILED_ATTEMPTS: u32 = 3;

pub struct Nodes {
    context: Context,
    pods: Cache<Pod>,
    queue: Queue,
    /// The heartbeats of the nodes that can reach the API.
    connected: Arc<Mutex<BTreeMap<Text, Task>>>,
    _agent: Task,
}

impl Nodes {
    pub fn start(context: Context) -> Self {
        let mut driver = Driver::new(&context, "kubelet");
        let (pods, queue): (Cache<Pod>, _) = (driver.primary(), driver.queue().clone());
        let connected = Arc::<Mutex<BTreeMap<Text, Task>>>::default();
        let (seen, reachable, state) = (pods.clone(), connected.clone(), Mutex::<Agent>::default());
        let agent = driver.run(move |key, plan| {
            if let Some(pod) = seen.at(key).filter(|pod| reachable.lock().contains_key(pod.spec().node_name())) {
                state.lock().step(plan, &pod);
            }
        });
        Self { context, pods, queue, connected, _agent: Task::spawn(agent) }
    }

    pub async fn add(&self, name: &str) -> Result<()> {
        let mut node = Node::named("", name);
        node.meta_mut().labels_mut().insert("kubernetes.io/hostname", name);
        let room = value!({"cpu": format!("{NODE_MILLICORES}m"), "memory": "8Gi", "pods": "110"});
        node.raw_mut()["status"] = value!({"capacity": room, "allocatable": room});
        self.context.client.create(&node).await?;
        self.context.client.create(&Lease::named(LEASES, name)).await?;
        self.connect(name);
        Ok(())
    }

    pub fn connect(&self, name: &str) {
        let (context, node) = (self.context.clone(), Text::new(name));
        let heartbeats = Task::spawn(async move {
            while beat(&context, &node).await.is_ok() {
                tokio::time::sleep(HEARTBEAT).await;
            }
        });
        self.connected.lock().insert(name.into(), heartbeats);
        self.queue.extend(self.pods.on_node(name).iter().map(Key::of));
    }

    pub fn disconnect(&self, name: &str) {
        self.connected.lock().remove(name);
    }
}

async fn beat(Context { client, clock, .. }: &Context, name: &str) -> Result<()> {
    let renewal = value!({"spec": {"renewTime": skeg_api::time::micro(clock.now())}});
    client.patch::<Lease>(LEASES, name, PatchType::Merge, renewal).await?;
    if !client.get::<Node>("", name).await?.is_ready() {
        let ready = value!({"type": "Ready", "status": "True", "lastHeartbeatTime": clock.now()});
        client.patch_status::<Node>("", name, PatchType::Merge, value!({"status": {"conditions": [ready]}})).await?;
    }
    Ok(())
}

#[derive(Default)]
struct Agent {
    /// When each pod takes its next step, by UID.
    due: BTreeMap<Text, Time>,
    failed_attempts: u32,
}

impl Agent {
    fn step(&mut self, plan: &mut Plan, pod: &Pod) {
        if pod.is_finished() {
            if pod.is_terminating() && pod.meta().deletion_grace_period_seconds() != Some(0) {
                plan.delete_with(Pod::ID, pod, DeleteOptions::new().with_grace_period_seconds(0));
            }
            return;
        }
        let is_batch = pod.spec().restart_policy() == "Never";
        let (phase, is_ready) = match pod.status().phase() {
            _ if pod.is_terminating() => ("Failed", false),
            "Running" if is_batch => ("Succeeded", false),
            "Running" if pod.is_ready() || pod.spec().containers()[0].image() == "broken" => return,
            _ => ("Running", pod.spec().containers()[0].image() != "broken"),
        };
        let delay = Duration::from_millis(plan.random.u64(..2000));
        let due = *self.due.entry(pod.uid().into()).or_insert(plan.now + delay);
        if due > plan.now {
            return plan.wake_at(due);
        }
        self.due.remove(pod.uid());
        let fails = phase == "Succeeded" && self.failed_attempts < MOST_FAILED_ATTEMPTS && plan.random.u8(..4) == 0;
        self.failed_attempts += u32::from(fails);
        let ready = value!({"type": "Ready", "status": if is_ready { "True" } else { "False" }, "lastTransitionTime": plan.now});
        let others =
            pod.status().conditions().iter().filter(|other| other.r#type() != "Ready").map(|other| other.raw().clone());
        let conditions: Vec<Value> = others.chain([ready]).collect();
        let mut status =
            pod.status().clone().with_phase(if fails { "Failed" } else { phase }).with_conditions(conditions);
        if status.pod_ip().is_empty() {
            let address = format!("10.244.{}.{}", pod.revision() / 250 % 250, pod.revision() % 250 + 1);
            status = status.with_pod_ips([value!({"ip": address})]).with_pod_ip(address);
        }
        plan.set_status(pod, status);
    }
}
