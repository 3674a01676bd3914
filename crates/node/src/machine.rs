//! What this machine is and has.

use std::path::Path;

use anyhow::{Context, Result};
use skeg_api::core::NodeSystemInfo;
use skeg_runtime::{Runtime, files};

pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The release of Kubernetes that the agent behaves as.
const KUBERNETES_VERSION: &str = concat!("v1.34.3+skeg.", env!("CARGO_PKG_VERSION"));

pub struct Machine {
    pub cpus: u64,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    /// Whether `memory_bytes` is the limit of a cgroup that the whole node runs in.
    is_confined: bool,
    pub info: NodeSystemInfo,
}

/// How much of something there is, and how much of it is free.
#[derive(Clone, Copy, Debug, Default)]
pub struct Supply {
    pub total: u64,
    pub free: u64,
}

fn memory_field(table: &str, name: &str) -> Result<u64> {
    let line = table.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok());
    Ok(line.with_context(|| format!("/proc/meminfo has no {name}"))? * 1024)
}

fn line_of(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

/// Bytes, then inodes.
pub fn disk(path: &Path) -> Result<(Supply, Supply)> {
    let found = rustix::fs::statvfs(path).with_context(|| format!("measuring {}", path.display()))?;
    let bytes = Supply { total: found.f_blocks * found.f_frsize, free: found.f_bavail * found.f_frsize };
    Ok((bytes, Supply { total: found.f_files, free: found.f_ffree }))
}

pub fn pids() -> Result<Supply> {
    let number = |path| files::read_text(path)?.trim().parse::<u64>().context("reading a limit on processes");
    let total = number("/proc/sys/kernel/pid_max")?.min(number("/proc/sys/kernel/threads-max")?);
    let used: u64 = files::read_text("/proc/loadavg")?.split([' ', '/']).nth(4).unwrap_or_default().parse()?;
    Ok(Supply { total, free: total.saturating_sub(used) })
}

impl Machine {
    pub fn inspect(runtime: &Runtime) -> Result<Self> {
        let release = line_of("/etc/os-release");
        let system = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME=")).unwrap_or("Linux");
        let info = NodeSystemInfo::new()
            .with_architecture(ARCHITECTURE)
            .with_operating_system("linux")
            .with_os_image(system.trim_matches('"'))
            .with_kernel_version(rustix::system::uname().release().to_string_lossy().as_ref())
            .with_boot_id(line_of("/proc/sys/kernel/random/boot_id"))
            .with_machine_id(line_of("/etc/machine-id"))
            .with_system_uuid(line_of("/sys/class/dmi/id/product_uuid"))
            .with_kube_proxy_version("")
            .with_kubelet_version(KUBERNETES_VERSION)
            .with_container_runtime_version(format!("skeg://{VERSION}"));
        let installed = memory_field(&files::read_text("/proc/meminfo")?, "MemTotal:")?;
        let limit = runtime.cgroup().machine().memory_limit().filter(|limit| *limit < installed);
        Ok(Self {
            cpus: std::thread::available_parallelism()?.get() as u64,
            memory_bytes: limit.unwrap_or(installed),
            disk_bytes: disk(runtime.disk())?.0.total,
            is_confined: limit.is_some(),
            info,
        })
    }

    pub fn memory(&self, runtime: &Runtime) -> Result<Supply> {
        let mut free = memory_field(&files::read_text("/proc/meminfo")?, "MemAvailable:")?;
        if self.is_confined {
            free = free.min(self.memory_bytes.saturating_sub(runtime.cgroup().machine().usage()?.working_set_bytes));
        }
        Ok(Supply { total: self.memory_bytes, free })
    }
}
