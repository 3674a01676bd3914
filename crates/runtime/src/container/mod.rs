//! What a forked child does to become a container, or a command inside one.

mod names;
mod process;
mod rootfs;
mod system_mounts;
mod user;

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions, pidfd_open, waitid};
use rustix::thread::{LinkNameSpaceType, ThreadNameSpaceType, UnshareFlags};
use serde::{Deserialize, Serialize};

pub use names::{capability_mask, signal_number};
pub use process::apparmor_enabled;
pub(crate) use process::{adjust_oom_score, become_idle_init};
pub(crate) use user::Account;

use crate::sys::{self, Child};
use crate::{Cgroup, ContainerSpec, Process, wire};

/// The supervisor waits for a launch, which a hung filesystem or a SIGSTOP from the container could stall for ever.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(30);

/// What a sandbox gives each of its containers, beyond the namespaces that they inherit.
pub(crate) struct Shared {
    /// An empty folder on which each container mounts its root, in its own mount namespace.
    pub stage: std::path::PathBuf,
    pub shm: std::path::PathBuf,
    pub users: Option<UserNamespace>,
}

pub(crate) struct UserNamespace {
    pub fd: File,
    pub first_host_id: u32,
}

#[derive(Clone, Copy)]
pub(crate) enum Pids<'a> {
    Own,
    Host,
    Of(BorrowedFd<'a>),
}

/// What a child tells its supervisor before it execs. The exec closes the socket.
#[derive(Serialize, Deserialize)]
enum Report {
    Forked(i32),
    /// Comes with the terminal's master side, if there is one.
    Ready(Account),
    Failed(String),
}

pub(crate) struct Started {
    pub child: Child,
    pub account: Account,
    pub stdin: Option<OwnedFd>,
    pub stdout: OwnedFd,
    pub stderr: Option<OwnedFd>,
}

/// The child's ends of its standard streams; `None` when it opens a terminal instead.
type ChildStreams = Option<[OwnedFd; 3]>;

struct Launch {
    report: UnixStream,
    streams: ChildStreams,
}

impl Launch {
    /// Runs `body`, which returns only if it fails, and reports the failure.
    fn attempt(&self, body: impl FnOnce() -> Result<Infallible>) -> i32 {
        let Err(error) = body();
        if wire::send(&self.report, &Report::Failed(format!("{error:#}")), &[]).is_ok() { 1 } else { 2 }
    }
}

/// Starts a container's first process in `cgroup`, with its writable layer in `dir`.
pub(crate) fn start(spec: &ContainerSpec, dir: &Path, cgroup: &Cgroup, shared: &Shared, pids: Pids) -> Result<Started> {
    launch(spec.stdin, spec.tty, |launch| {
        let become_container = || {
            launch.attempt(|| {
                cgroup.enter_v1()?;
                process::prepare(&spec.process)?;
                if !spec.process.privileged {
                    sys::unshare(UnshareFlags::NEWCGROUP).context("creating a cgroup namespace")?;
                }
                rootfs::enter(spec, dir, cgroup, shared)?;
                let account = user::resolve(&spec.process)?;
                process::exec(&spec.process, &account, &spec.process.args, launch, shared.users.as_ref())
            })
        };
        let birthplace = cgroup.birthplace()?;
        let flags = libc::CLONE_NEWNS | if matches!(pids, Pids::Own) { libc::CLONE_NEWPID } else { 0 };
        let fork = || sys::fork(flags, birthplace.as_ref().map(File::as_fd), become_container).context("forking");
        let Pids::Of(other) = pids else { return fork() };
        let own = File::open("/proc/self/ns/pid")?;
        rustix::thread::move_into_thread_name_spaces(other, ThreadNameSpaceType::PROCESS_ID)
            .context("joining a PID namespace")?;
        let child = fork();
        rustix::thread::move_into_link_name_space(own.as_fd(), Some(LinkNameSpaceType::ProcessID))?;
        child
    })
}

/// A command to run inside a container.
pub(crate) struct Command<'a> {
    pub args: &'a [String],
    pub stdin: bool,
    pub tty: bool,
}

/// Starts a command in the namespaces of `container`, as a child of the caller.
pub(crate) fn exec(
    command: &Command,
    container: BorrowedFd,
    process: &Process,
    account: &Account,
    cgroup: &Cgroup,
    shared: &Shared,
) -> Result<Started> {
    launch(command.stdin, command.tty, |launch| {
        // Two forks, so that the container never sees a process that still has the host's root.
        let enter = || {
            launch.attempt(|| {
                cgroup.enter_v1()?;
                process::prepare(process)?;
                let kinds = ThreadNameSpaceType::MOUNT | ThreadNameSpaceType::PROCESS_ID;
                rustix::thread::move_into_thread_name_spaces(container, kinds | ThreadNameSpaceType::CONTROL_GROUP)
                    .context("entering the container")?;
                let mut keep = vec![launch.report.as_fd()];
                keep.extend(launch.streams.iter().flatten().map(OwnedFd::as_fd));
                keep.extend(shared.users.as_ref().map(|users| users.fd.as_fd()));
                sys::close_all_but(&keep)?;
                let run =
                    || launch.attempt(|| process::exec(process, account, command.args, launch, shared.users.as_ref()));
                let child = sys::fork(libc::CLONE_PARENT, None, run).context("forking")?;
                wire::send(&launch.report, &Report::Forked(child.pid.as_raw_pid()), &[])?;
                sys::exit(0)
            })
        };
        sys::fork(0, cgroup.birthplace()?.as_ref().map(File::as_fd), enter).context("forking")
    })
}

fn launch(stdin: bool, tty: bool, fork: impl FnOnce(&Launch) -> Result<Child>) -> Result<Started> {
    let (reports, report) = UnixStream::pair()?;
    let (mut streams, mut input, mut output, mut stderr) = (None, None, None, None);
    if !tty {
        let pipe = || pipe_with(PipeFlags::CLOEXEC).context("creating a pipe");
        let (zero, one, two) = (pipe()?, pipe()?, pipe()?);
        (input, output, stderr) = (stdin.then_some(zero.1), Some(one.0), Some(two.0));
        streams = Some([zero.0, one.1, two.1]);
    }
    let mut child = fork(&Launch { report, streams })?;
    let mut follow = || {
        reports.set_read_timeout(Some(LAUNCH_PATIENCE))?;
        let mut outcome = Err(anyhow!("the process was killed before it could start; is its memory limit too low?"));
        while let Some((report, mut fds)) = wire::receive(&reports).context("the process did not start in time")? {
            match report {
                Report::Forked(pid) => {
                    let pid = Pid::from_raw(pid).context("the child sent no PID")?;
                    reap(&std::mem::replace(&mut child, Child { pid, pidfd: pidfd_open(pid, PidfdFlags::empty())? }))?;
                }
                Report::Ready(account) => {
                    if let Some(master) = fds.pop() {
                        (input, output) = (Some(master.try_clone()?), Some(master));
                    }
                    outcome = Ok(account);
                }
                Report::Failed(why) => outcome = Err(anyhow!(why)),
            }
        }
        Ok((outcome?, output.take().context("no terminal came")?))
    };
    match follow() {
        Ok((account, stdout)) => Ok(Started { child, account, stdin: input, stdout, stderr }),
        Err(error) => kill(&child, libc::SIGKILL).and_then(|()| reap(&child)).and(Err(error)),
    }
}

/// Signals a child, unless it has exited.
pub(crate) fn kill(child: &Child, signal: i32) -> Result<()> {
    match sys::send_signal(child.pidfd.as_fd(), signal) {
        Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(error).context("sending a signal"),
        _ => Ok(()),
    }
}

/// Waits for a child. Gives its exit status, or 128 plus the signal that ended it.
pub(crate) fn reap(child: &Child) -> Result<i32> {
    let status = waitid(WaitId::PidFd(child.pidfd.as_fd()), WaitIdOptions::EXITED)?.context("no exit status came")?;
    Ok(status.exit_status().unwrap_or_else(|| 128 + status.terminating_signal().unwrap_or(0)))
}
