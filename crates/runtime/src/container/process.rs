//! The last steps before exec: streams, identity and confinement. A container and a command in it share them.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Access, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, mount, mount_change};
use rustix::thread::{self, CapabilitySet, CapabilitySets, LinkNameSpaceType};

use super::{Account, Launch, Report, UserNamespace, rootfs};
use crate::rooted::Root;
use crate::{Process, User, files, sys, wire};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn apparmor_enabled() -> bool {
    std::fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|flag| flag.starts_with(b"Y"))
}

/// Without CAP_SYS_RESOURCE the score cannot be lowered, and stays where it is.
pub fn adjust_oom_score(score: i32) -> Result<()> {
    match std::fs::write("/proc/self/oom_score_adj", score.to_string()) {
        Err(error) if error.kind() != ErrorKind::PermissionDenied => Err(error).context("setting oom_score_adj"),
        _ => Ok(()),
    }
}

/// The steps that need the host's `/proc`, which no container can have tampered with.
pub(super) fn prepare(process: &Process) -> Result<()> {
    adjust_oom_score(process.oom_score_adj)?;
    if let Some(profile) = &process.apparmor {
        files::write("/proc/thread-self/attr/apparmor/exec", format!("exec {profile}"))
            .with_context(|| format!("applying the AppArmor profile {profile:?}; is it loaded?"))?;
    }
    sys::leave_session_keyring().context("creating a session keyring")
}

pub(super) fn exec(
    process: &Process,
    account: &Account,
    args: &[String],
    launch: &Launch,
    users: Option<&UserNamespace>,
) -> Result<Infallible> {
    let Account { user, home } = account;
    rustix::process::setsid()?;
    let master = connect_streams(launch, user.uid.saturating_add(users.map_or(0, |users| users.first_host_id)))?;
    wire::send(&launch.report, &Report::Ready(account.clone()), master.as_ref().map(OwnedFd::as_fd).as_slice())?;
    drop(master);
    if let Some(users) = users {
        thread::move_into_link_name_space(users.fd.as_fd(), Some(LinkNameSpaceType::User))
            .context("entering the user namespace")?;
    }
    // From here on nothing of the host is open, so no path through /proc/self/fd leads out.
    sys::close_all_but(&[launch.report.as_fd()])?;
    rustix::process::chdir(if process.cwd.is_empty() { "/" } else { &process.cwd })
        .with_context(|| format!("changing to the working directory {:?}", process.cwd))?;
    rustix::process::umask(Mode::from_raw_mode(0o022));
    sys::reset_signals();

    let mut env: Vec<(&str, &str)> = process.env.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
    let terminal = launch.streams.is_none().then_some(("TERM", "xterm"));
    for default in [("PATH", DEFAULT_PATH), ("HOME", home.as_str())].into_iter().chain(terminal) {
        if env.iter().all(|(name, _)| *name != default.0) {
            env.push(default);
        }
    }
    let search_path = env.iter().find(|(name, _)| *name == "PATH").map_or("", |(_, value)| value);
    let name = args.first().context("no command specified")?;
    let program = CString::new(find_program(name, search_path)?.into_os_string().into_vec())?;
    let args = args.iter().map(|arg| CString::new(arg.as_str()).context("an argument holds a NUL byte"));
    let env = env.iter().map(|(name, value)| {
        CString::new(format!("{name}={value}")).ok().with_context(|| format!("the variable {name} holds a NUL byte"))
    });
    let (args, env) = (args.collect::<Result<Vec<_>>>()?, env.collect::<Result<Vec<_>>>()?);
    confine(process, user)?;
    sys::execve(&program, &args, &env).with_context(|| format!("exec: {name:?}"))
}

/// Sets descriptors 0 to 2, owned by the user so that `/dev/stdout` can be reopened. Returns a terminal's master side.
fn connect_streams(launch: &Launch, host_uid: u32) -> Result<Option<OwnedFd>> {
    let connect = |streams: [&OwnedFd; 3]| {
        streams.iter().try_for_each(|fd| std::os::unix::fs::fchown(fd, Some(host_uid), None))?;
        rustix::stdio::dup2_stdin(streams[0])?;
        rustix::stdio::dup2_stdout(streams[1])?;
        anyhow::Ok(rustix::stdio::dup2_stderr(streams[2])?)
    };
    if let Some(pipes) = &launch.streams {
        return connect(pipes.each_ref()).map(|()| None);
    }
    let master = Root::chroot(File::open("/")?.as_fd())
        .open(Path::new("/dev/pts/ptmx"), OFlags::RDWR | OFlags::NOCTTY)
        .context("opening a terminal")?;
    rustix::pty::unlockpt(&master)?;
    let flags = rustix::pty::OpenptFlags::RDWR | rustix::pty::OpenptFlags::NOCTTY | rustix::pty::OpenptFlags::CLOEXEC;
    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    rustix::process::ioctl_tiocsctty(&terminal)?;
    connect([&terminal; 3]).map(|()| Some(master))
}

fn find_program(name: &str, search_path: &str) -> Result<PathBuf> {
    if name.contains('/') {
        if let Err(Errno::NOENT) = rustix::fs::stat(name) {
            bail!("exec: {name:?}: stat {name}: no such file or directory");
        }
        return Ok(name.into());
    }
    let mut candidates = search_path.split(':').map(|dir| Path::new(dir).join(name));
    candidates
        .find(|path| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok())
        .with_context(|| format!("exec: {name:?}: executable file not found in $PATH"))
}

fn confine(process: &Process, user: &User) -> Result<()> {
    let granted = CapabilitySet::from_bits_retain(process.capabilities);
    for capability in (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)).filter(|c| !granted.contains(*c)) {
        match thread::remove_capability_from_bounding_set(capability) {
            Err(Errno::INVAL) => break,
            other => other.context("dropping a capability")?,
        }
    }
    let install = || process.seccomp.as_deref().map_or(Ok(()), sys::install_seccomp).context("installing seccomp");
    let hold = |set| {
        let sets = CapabilitySets { effective: set, permitted: set, inheritable: CapabilitySet::empty() };
        thread::set_capabilities(None, sets).context("setting capabilities")
    };
    thread::set_keep_capabilities(true)?;
    switch_user(user)?;
    if process.no_new_privileges {
        thread::set_no_new_privs(true)?;
        // Root regains its set from the bounding set at exec; for anyone else the exec clears it.
        hold(granted)?;
        return install();
    }
    // Without no-new-privileges a filter takes CAP_SYS_ADMIN. Being outside the bounding set, it ends at the exec.
    hold(granted | CapabilitySet::SYS_ADMIN)?;
    install()
}

fn switch_user(user: &User) -> Result<()> {
    let groups: Vec<Gid> = user.groups.iter().map(|gid| Gid::from_raw(*gid)).collect();
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    thread::set_thread_groups(&groups).context("setting supplementary groups")?;
    thread::set_thread_res_gid(gid, gid, gid).with_context(|| format!("changing to group {}", user.gid))?;
    thread::set_thread_res_uid(uid, uid, uid).with_context(|| format!("changing to user {}", user.uid))
}

/// Becomes process 1 of a shared PID namespace: it reaps orphans, and has nothing that a container could take over.
pub fn become_idle_init(stage: &Path, ready: OwnedFd) -> Result<Infallible> {
    const NOBODY: u32 = 65535;
    thread::set_name(c"pause")?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount("tmpfs", stage, "tmpfs", MountFlags::RDONLY, c"size=4k")?;
    rootfs::pivot(File::open(stage)?.as_fd())?;
    sys::close_all_but(&[ready.as_fd()])?;
    sys::reap_children_automatically(true);
    let process =
        Process { no_new_privileges: true, seccomp: Some(crate::seccomp::default_filter(0)), ..Process::default() };
    confine(&process, &User { uid: NOBODY, gid: NOBODY, groups: Vec::new() })?;
    ensure!(rustix::io::write(ready, b"1")? == 1, "reporting readiness");
    loop {
        rustix::event::pause();
    }
}
