//! Runs containers: images, pod sandboxes, cgroups and logs. It knows nothing of the Kubernetes API.
//!
//! Three kinds of process are involved. The agent holds a [`Runtime`]. It starts one *spawner*, a single-threaded
//! copy of the binary, which forks one *supervisor* for each pod. A supervisor holds the pod's namespaces, starts its
//! containers, writes their logs and records their exits, so all of that goes on while the agent is away.

mod cgroup;
mod container;
pub mod files;
pub mod image;
pub mod logs;
mod pod;
mod rooted;
pub mod seccomp;
mod spec;
mod supervisor;
mod sys;
mod walk;
mod wire;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use cgroup::{Cgroup, Limits, Usage};
pub use container::{apparmor_enabled, capability_mask, signal_number};
pub use pod::{Attachment, Exec, Exits, Growth, Pod, Stream};
pub use spec::*;
pub use supervisor::run_helper_if_asked;

/// Where the runtime keeps things, and how it reaches registries.
#[derive(Clone, Debug)]
pub struct Config {
    /// Holds images and the pods' writable layers.
    pub data_dir: PathBuf,
    /// The runtime mounts a tmpfs here, for sockets and for files that must never reach a disk.
    pub run_dir: PathBuf,
    pub registries: image::Registries,
}

pub struct Runtime {
    pods_on_disk: PathBuf,
    pods_in_memory: PathBuf,
    images: Arc<image::Images>,
    cgroup: Cgroup,
    spawner: Arc<supervisor::Spawner>,
}

impl Runtime {
    /// Prepares the machine. Pods that an earlier agent started are left as they are.
    pub fn open(config: Config) -> Result<Self> {
        ensure!(
            rustix::process::geteuid().is_root(),
            "running containers needs root; use sudo, or `skeg up --no-node` for the control plane alone"
        );
        let open_files = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: open_files, maximum: open_files })
            .context("raising the limit on open files")?;
        let data_dir = std::path::absolute(&config.data_dir)?;
        let (pods_on_disk, pods_in_memory) = (data_dir.join("pods"), config.run_dir.join("pods"));
        files::make_private_dir(&pods_on_disk)?;
        files::mount_shared_tmpfs(&config.run_dir)
            .context("skeg needs CAP_SYS_ADMIN; in a container, make the container privileged")?;
        files::make_private_dir(&pods_in_memory)?;
        let cgroup = Cgroup::prepare_root()?;
        let spawner = Arc::new(supervisor::Spawner::start(cgroup.child("supervisors"))?);
        let images = Arc::new(image::Images::open(&data_dir, config.registries)?);
        Ok(Self { pods_on_disk, pods_in_memory, images, cgroup: cgroup.child("pods"), spawner })
    }

    pub fn images(&self) -> &Arc<image::Images> {
        &self.images
    }

    /// The cgroup that holds every pod.
    pub fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    /// The filesystem of this folder holds images, writable layers and disk volumes.
    pub fn disk(&self) -> &Path {
        &self.pods_on_disk
    }

    /// A handle on the pod with this ID, which need not exist yet.
    pub fn pod(&self, id: &str, class: Class) -> Result<Pod> {
        ensure!(files::is_plain_name(id), "{id:?} cannot be a pod's ID");
        let cgroup = class.cgroup(&self.cgroup).child(&format!("pod{id}"));
        Ok(Pod::new(self.pods_on_disk.join(id), self.pods_in_memory.join(id), cgroup, self.spawner.clone()))
    }

    /// The IDs of the pods that have anything on this machine.
    pub fn pod_ids(&self) -> Result<Vec<String>> {
        let mut ids = files::names_in(&self.pods_on_disk)?;
        ids.extend(files::names_in(&self.pods_in_memory)?);
        ids.sort();
        ids.dedup();
        Ok(ids)
    }

    /// Kills the pod's processes and removes everything it had, whatever state it was left in.
    pub async fn remove_pod(&self, id: &str) -> Result<()> {
        for class in Class::ALL {
            self.pod(id, class)?.stop().await?;
        }
        self.pod(id, Class::BestEffort)?.remove_files().await
    }

    /// Removes every pod, the runtime's cgroups and its tmpfs.
    pub async fn remove_all(self) -> Result<()> {
        for id in self.pod_ids()? {
            self.remove_pod(&id).await?;
        }
        let run_dir = self.pods_in_memory.parent().context("the run folder has no parent")?.to_owned();
        drop(self);
        blocking(move || {
            Cgroup::prepare_root()?.destroy()?;
            files::remove_tree(&run_dir)
        })
        .await
    }
}

/// Runs filesystem work off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Nanoseconds since 1970, the unit of every time in this crate.
pub fn now() -> i64 {
    i64::try_from(jiff::Timestamp::now().as_nanosecond()).unwrap_or(i64::MAX)
}
