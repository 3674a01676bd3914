//! A pod's namespaces. The supervisor lives in them, which keeps them alive and hands them to each child.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{ThreadNameSpaceType, UnshareFlags};

use crate::container::{self, Pids, Shared, UserNamespace};
use crate::sys::{self, Child};
use crate::wire::Places;
use crate::{IDS_PER_POD, PidMode, SandboxSpec, files};

pub struct Sandbox {
    pub places: Places,
    pub shared: Shared,
    mode: PidMode,
    /// Process 1 of the shared PID namespace.
    pub init: Option<Child>,
}

impl Sandbox {
    pub fn create(places: Places, spec: &SandboxSpec) -> Result<Self> {
        places.cgroup.create_parent()?;
        places.cgroup.apply_new(&spec.limits)?;
        let mut namespaces = UnshareFlags::empty();
        namespaces.set(UnshareFlags::NEWNET | UnshareFlags::NEWUTS, !spec.host_network);
        namespaces.set(UnshareFlags::NEWIPC, !spec.host_ipc);
        let users = spec.first_host_id.map(|first| enter_owned_namespaces(first, namespaces)).transpose()?;
        let own = if users.is_some() { UnshareFlags::empty() } else { namespaces };
        sys::unshare(own | UnshareFlags::NEWNS).context("creating the pod's namespaces")?;
        if !spec.host_network {
            rustix::system::sethostname(spec.hostname.as_bytes()).context("setting the hostname")?;
        }

        let stage = places.memory.join("root");
        files::make_private_dir(&stage)?;
        let shm = if spec.host_ipc { "/dev/shm".into() } else { mount_shared_memory(&places.memory)? };
        let init = (spec.pids == PidMode::Shared).then(|| start_init(&places, &stage)).transpose()?;
        Ok(Self { places, shared: Shared { stage, shm, users }, mode: spec.pids, init })
    }

    pub fn pids(&self) -> Pids<'_> {
        match (&self.init, self.mode) {
            (Some(init), _) => Pids::Of(init.pidfd.as_fd()),
            (None, PidMode::Host) => Pids::Host,
            (None, _) => Pids::Own,
        }
    }
}

fn mount_shared_memory(memory: &Path) -> Result<std::path::PathBuf> {
    let run_dir = memory.ancestors().nth(2).context("the pod's folder is outside the run folder")?;
    mount_change(run_dir, MountPropagationFlags::DOWNSTREAM).context("keeping the pod's mounts to itself")?;
    let shm = memory.join("shm");
    files::make_private_dir(&shm)?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount("shm", &shm, "tmpfs", flags, c"mode=1777,size=65536k").context("mounting the pod's /dev/shm")?;
    Ok(shm)
}

/// Has a child create `namespaces` under a new user namespace, so that the pod's root owns them, and joins them.
fn enter_owned_namespaces(first_host_id: u32, namespaces: UnshareFlags) -> Result<UserNamespace> {
    let (mut held, release) = std::io::pipe()?;
    let flags = libc::CLONE_NEWUSER | namespaces.bits().cast_signed();
    let wait = || i32::from(sys::close_all_but(&[held.as_fd()]).and_then(|()| held.read(&mut [0])).is_err());
    let child = sys::fork(flags, None, wait).context("creating a user namespace")?;
    let proc = Path::new("/proc").join(child.pid.to_string());
    for map in ["uid_map", "gid_map"] {
        files::write(proc.join(map), format!("0 {first_host_id} {IDS_PER_POD}"))?;
    }
    let fd = File::open(proc.join("ns/user"))?;
    let kinds = ThreadNameSpaceType::from_bits_retain(namespaces.bits());
    rustix::thread::move_into_thread_name_spaces(child.pidfd.as_fd(), kinds).context("joining the pod's namespaces")?;
    drop(release);
    container::reap(&child)?;
    Ok(UserNamespace { fd, first_host_id })
}

fn start_init(places: &Places, stage: &Path) -> Result<Child> {
    let cgroup = places.cgroup.child("init");
    cgroup.create()?;
    let (mut readiness, ready) = std::io::pipe()?;
    let idle = || i32::from(cgroup.enter_v1().and_then(|()| container::become_idle_init(stage, ready.into())).is_err());
    let child =
        sys::fork(libc::CLONE_NEWPID | libc::CLONE_NEWNS, cgroup.birthplace()?.as_ref().map(File::as_fd), idle)?;
    ensure!(readiness.read(&mut [0])? == 1, "the first process of the shared PID namespace failed to start");
    Ok(child)
}

pub fn tcp_socket(ipv6: bool) -> Result<std::os::fd::OwnedFd> {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
    let family = if ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
        .context("creating a socket")
}

pub fn set_sysctls(sysctls: &[(String, String)]) -> Result<()> {
    for (name, value) in sysctls {
        let plain = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(plain, "{name:?} is not the name of a sysctl");
        files::write(Path::new("/proc/sys").join(name), value)?;
    }
    Ok(())
}
