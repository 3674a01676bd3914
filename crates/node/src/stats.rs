//! Resource use, measured when someone asks. An idle node measures nothing.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use skeg_api::{Object, Text, Time, Value, time, value};
use skeg_runtime::{Cgroup, Run, Usage, blocking, files};

use crate::lifecycle::time_of;
use crate::machine::{self, Supply};
use crate::{Agent, Snapshot, volumes, worker};

/// A sample younger than this is given again.
const FRESH: Duration = Duration::from_secs(5);
/// A CPU rate is never averaged over longer than this. After a longer silence, two samples are taken a moment apart.
const LONGEST_WINDOW: Duration = Duration::from_secs(60);
const SHORTEST_WINDOW: Duration = Duration::from_millis(500);
const NODE: &str = "";

#[derive(Clone, Copy, Default)]
pub struct DiskUse {
    pub bytes: u64,
    pub inodes: u64,
}

impl std::ops::Add for DiskUse {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes + other.bytes, inodes: self.inodes + other.inodes }
    }
}

impl DiskUse {
    pub fn of(tree: &Path) -> Self {
        let (bytes, inodes) = files::disk_usage(tree);
        Self { bytes, inodes }
    }

    pub fn of_pod(snapshot: &Snapshot) -> Self {
        Self::of(snapshot.sandbox.disk()) + Self::of(&worker::logs::dir(&snapshot.pod))
    }

    pub fn of_layer(snapshot: &Snapshot, run: &Run) -> Self {
        Self::of(&snapshot.sandbox.run_dir(&run.identity.id))
    }

    pub fn of_logs(run: &Run) -> Self {
        run.identity.log.parent().map(Self::of).unwrap_or_default()
    }
}

#[derive(Clone)]
struct Sample {
    at: Instant,
    time: Time,
    /// By pod UID or container ID, with the CPU rate in billionths of a core.
    cgroups: Arc<HashMap<Text, (Usage, u64)>>,
    window: Duration,
}

#[derive(Default)]
pub struct Samples(tokio::sync::Mutex<Option<Sample>>);

fn running(snapshot: &Snapshot) -> impl Iterator<Item = &Run> {
    snapshot.runs.iter().filter(|run| run.exit.is_none())
}

async fn measure(agent: &Agent, last: Option<&Sample>) -> Result<Sample> {
    let mut cgroups: Vec<(Text, Cgroup)> = vec![(NODE.into(), agent.runtime.cgroup().machine())];
    for snapshot in agent.pods.snapshots() {
        let pod = snapshot.sandbox.cgroup();
        cgroups.push((snapshot.pod.uid().into(), pod.clone()));
        cgroups.extend(running(&snapshot).map(|run| (run.identity.id.as_str().into(), pod.child(&run.identity.id))));
    }
    let last = last.cloned();
    blocking(move || {
        let window = last.as_ref().map_or(Duration::MAX, |last| last.at.elapsed());
        // A cgroup that cannot be read has just ended, and one that is new began at zero within the window.
        let measured = cgroups.into_iter().filter_map(|(key, cgroup)| {
            let (usage, before) = (cgroup.usage().ok()?, last.as_ref().and_then(|last| last.cgroups.get(&key)));
            let spent = usage.cpu_nanos.saturating_sub(before.map_or(0, |(before, _)| before.cpu_nanos));
            Some((key, (usage, (spent as f64 / window.as_secs_f64()) as u64)))
        });
        Ok(Sample { cgroups: Arc::new(measured.collect()), at: Instant::now(), time: Time::now(), window })
    })
    .await
}

async fn sample(agent: &Agent) -> Result<Sample> {
    let mut latest = agent.samples.0.lock().await;
    let snapshots = agent.pods.snapshots();
    let covers_all = |sample: &Sample| {
        snapshots.iter().flat_map(running).all(|run| sample.cgroups.contains_key(run.identity.id.as_str()))
    };
    let base = match latest.clone().filter(|sample| sample.at.elapsed() < LONGEST_WINDOW) {
        Some(sample) if sample.at.elapsed() < FRESH && covers_all(&sample) => return Ok(sample),
        Some(sample) => sample,
        None => measure(agent, None).await?,
    };
    tokio::time::sleep(SHORTEST_WINDOW.saturating_sub(base.at.elapsed())).await;
    Ok(latest.insert(measure(agent, Some(&base)).await?).clone())
}

fn number(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

impl Sample {
    /// The `cpu` and `memory` sections for one cgroup.
    fn describe(&self, key: &str, memory_limit: Option<u64>) -> Option<Value> {
        let (&(usage, rate), time) = (self.cgroups.get(key)?, time::seconds(self.time));
        let mut memory = value!({
            "time": time,
            "usageBytes": number(usage.memory_bytes),
            "workingSetBytes": number(usage.working_set_bytes),
            "rssBytes": number(usage.rss_bytes),
            "pageFaults": number(usage.page_faults),
            "majorPageFaults": number(usage.major_page_faults),
        });
        memory.set("availableBytes", memory_limit.map(|limit| number(limit.saturating_sub(usage.working_set_bytes))));
        let cpu =
            value!({"time": time, "usageNanoCores": number(rate), "usageCoreNanoSeconds": number(usage.cpu_nanos)});
        Some(value!({"cpu": cpu, "memory": memory}))
    }
}

pub async fn summary(agent: &Arc<Agent>, with_disks: bool) -> Result<Value> {
    let (sample, agent) = (sample(agent).await?, agent.clone());
    blocking(move || {
        let (now, (bytes, inodes)) = (time::seconds(sample.time), machine::disk(agent.runtime.disk())?);
        let disk = |used: DiskUse| {
            value!({
                "time": now,
                "capacityBytes": number(bytes.total), "availableBytes": number(bytes.free), "usedBytes": number(used.bytes),
                "inodes": number(inodes.total), "inodesFree": number(inodes.free), "inodesUsed": number(used.inodes),
            })
        };
        let disk = with_disks.then_some(&disk as &dyn Fn(DiskUse) -> Value);
        let pods: Value = agent.pods.snapshots().iter().filter_map(|snapshot| describe_pod(&sample, snapshot, disk)).collect();
        let mut node = sample.describe(NODE, Some(agent.machine.memory_bytes)).unwrap_or_else(Value::object);
        node.set("nodeName", agent.config.name.as_str());
        node.set("startTime", time::seconds(Time::now().checked_sub(agent.started.elapsed())?));
        if let Some(disk) = disk {
            let (used, pids) = (|supply: Supply| supply.total - supply.free, machine::pids()?);
            node.set("fs", disk(DiskUse { bytes: used(bytes), inodes: used(inodes) }));
            node.set("runtime", value!({"imageFs": disk(DiskUse::of(&agent.config.data_dir.join("images")))}));
            node.set("rlimit", value!({"time": now, "maxpid": number(pids.total), "curproc": number(used(pids))}));
        }
        Ok(value!({"node": node, "pods": pods, "windowMillis": sample.window.as_millis() as i64}))
    })
    .await
}

fn describe_pod(sample: &Sample, snapshot: &Snapshot, disk: Option<&dyn Fn(DiskUse) -> Value>) -> Option<Value> {
    use crate::launch::resources::{container_limits, pod_limits};
    let pod = &snapshot.pod;
    let containers = running(snapshot).filter_map(|run| {
        let container = pod.spec().all_containers().find(|container| container.name() == run.identity.name)?;
        let mut stats = sample.describe(&run.identity.id, container_limits(pod, container).memory_bytes)?;
        stats.set("name", container.name());
        stats.set("startTime", time::seconds(time_of(run.started_at)));
        stats.set("rootfs", disk.map(|disk| disk(DiskUse::of_layer(snapshot, run))));
        stats.set("logs", disk.map(|disk| disk(DiskUse::of_logs(run))));
        Some(stats)
    });
    let mut stats = sample.describe(pod.uid(), pod_limits(pod, None).memory_bytes)?;
    stats.set("podRef", value!({"name": pod.name(), "namespace": pod.namespace(), "uid": pod.uid()}));
    stats.set("startTime", &pod.status().raw()["startTime"]);
    stats.set("containers", containers.collect::<Value>());
    stats.set("process_stats", value!({"process_count": number(sample.cgroups.get(pod.uid())?.0.processes)}));
    if let Some(disk) = disk {
        let volumes =
            pod.spec().volumes().iter().map(|volume| (volume.name(), volumes::own_dir(&snapshot.sandbox, volume)));
        let volumes = volumes.filter(|(_, dir)| dir.exists()).map(|(name, dir)| {
            let mut stats = disk(DiskUse::of(&dir));
            stats.set("name", name);
            stats
        });
        stats.set("volume", volumes.collect::<Value>());
        stats.set("ephemeral-storage", disk(DiskUse::of_pod(snapshot)));
    }
    Some(stats)
}
