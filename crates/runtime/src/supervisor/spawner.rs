//! The process that forks supervisors. Forked from one small parent, they share nearly all of their memory.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};
use rustix::process::DumpableBehavior;

use crate::sys::{self, MountChange};
use crate::{Cgroup, container, wire};

const ARGUMENT: &str = "supervise-pods";
const OOM_SCORE: i32 = -998;

/// Call this first in `main`, before any thread starts. In a helper process it does not return.
pub fn run_helper_if_asked() {
    if std::env::args_os().nth(1).is_some_and(|argument| argument == ARGUMENT) {
        if let Err(error) = serve() {
            eprintln!("skeg: the process that starts pods failed: {error:#}");
            sys::exit(1);
        }
        sys::exit(0);
    }
}

/// Forks a supervisor for each listening socket that arrives on standard input, until the agent goes.
fn serve() -> Result<()> {
    let agent = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    sys::close_all_but(&[agent.as_fd()])?;
    rustix::process::setsid()?;
    rustix::thread::set_name(c"skeg-spawner")?;
    container::adjust_oom_score(OOM_SCORE)?;
    // Keeps a container from reaching into a process that is on its way in.
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    sys::reap_children_automatically(true);
    while let Some(((), mut fds)) = wire::receive::<()>(&agent)? {
        let listener = UnixListener::from(fds.pop().context("no socket came")?);
        // If this fails the socket closes, which the agent sees and reports on the pod.
        if let Err(error) = sys::fork(0, None, || i32::from(super::supervise(listener).is_err())) {
            eprintln!("skeg: cannot fork a pod's supervisor: {error}");
        }
    }
    Ok(())
}

pub struct Spawner {
    cgroup: Cgroup,
    running: Mutex<Running>,
}

struct Running {
    process: Child,
    socket: UnixStream,
}

impl Spawner {
    pub fn start(cgroup: Cgroup) -> Result<Self> {
        Ok(Self { running: Mutex::new(Running::start(&cgroup)?), cgroup })
    }

    pub fn spawn(&self, listener: BorrowedFd) -> Result<()> {
        let mut running = self.running.lock();
        if running.process.try_wait()?.is_some() {
            *running = Running::start(&self.cgroup)?;
        }
        wire::send(&running.socket, &(), &[listener]).context("asking for a supervisor")
    }
}

impl Running {
    fn start(cgroup: &Cgroup) -> Result<Self> {
        // Containers descend from this process and can name its program as /proc/self/exe. Through a read-only mount
        // that is attached nowhere, they can never write to it (CVE-2019-5736).
        let program =
            open_tree(CWD, "/proc/self/exe", OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)
                .context("opening skeg's own binary as a mount; skeg needs Linux 5.15 or later")?;
        sys::change_mount(program.as_fd(), false, &MountChange { set: libc::MOUNT_ATTR_RDONLY, ..Default::default() })
            .context("making a read-only view of skeg's binary; skeg needs Linux 5.15 or later")?;
        let (socket, theirs) = UnixStream::pair()?;
        let process = Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()))
            .arg0("skeg")
            .arg(ARGUMENT)
            .env_clear()
            .current_dir("/")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .context("starting the process that starts pods")?;
        cgroup.adopt(process.id())?;
        Ok(Self { process, socket })
    }
}
