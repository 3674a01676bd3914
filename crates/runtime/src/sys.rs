//! The kernel calls that rustix does not wrap safely. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::process::Pid;
use rustix::thread::UnshareFlags;
use tokio::io::unix::AsyncFd;

fn checked(result: libc::c_long) -> io::Result<libc::c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Registers a descriptor with tokio.
pub fn register(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: the `AsyncFd` owns the descriptor, so it stays open and the same for as long as it is registered.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

pub struct Child {
    pub pid: Pid,
    pub pidfd: OwnedFd,
}

/// Forks with these clone flags, into a v2 cgroup if given. The child runs `body` and exits with its result.
///
/// Only the spawner and its descendants call this, and they have one thread each.
pub fn fork(flags: libc::c_int, cgroup: Option<BorrowedFd>, body: impl FnOnce() -> i32) -> io::Result<Child> {
    const INTO_CGROUP: u64 = 0x2_0000_0000;
    let mut pidfd: RawFd = -1;
    // A sibling reports to the caller's parent with the caller's own signal.
    let exit_signal = if flags & libc::CLONE_PARENT == 0 { libc::SIGCHLD as u64 } else { 0 };
    let flags = u64::from((flags | libc::CLONE_PIDFD).cast_unsigned()) | cgroup.map_or(0, |_| INTO_CGROUP);
    let cgroup = cgroup.map_or(0, |fd| fd.as_raw_fd() as u64);
    let arguments: [u64; 11] = [flags, &raw mut pidfd as u64, 0, 0, exit_signal, 0, 0, 0, 0, 0, cgroup];
    // SAFETY: the array is a `struct clone_args`. Without CLONE_VM the child has its own copy of memory, and with
    // one thread no lock in that copy is held.
    let pid = checked(unsafe { libc::syscall(libc::SYS_clone3, arguments.as_ptr(), size_of_val(&arguments)) })?;
    match Pid::from_raw(pid as i32) {
        // SAFETY: the kernel stored a new descriptor that nothing else owns.
        Some(pid) => Ok(Child { pid, pidfd: unsafe { OwnedFd::from_raw_fd(pidfd) } }),
        None => exit(body()),
    }
}

/// Exits without running destructors, which belong to the parent.
pub fn exit(code: i32) -> ! {
    // SAFETY: `_exit` takes no pointers and does not return.
    unsafe { libc::_exit(code) }
}

pub fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: only `FILES` can invalidate descriptors, and it is masked out.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags - UnshareFlags::FILES) }?)
}

/// Closes every descriptor above standard error but `keep`. For a forked child, which never drops its parent's values.
pub fn close_all_but(keep: &[BorrowedFd]) -> io::Result<()> {
    let mut keep: Vec<u32> = keep.iter().map(|fd| fd.as_raw_fd().cast_unsigned()).collect();
    keep.sort_unstable();
    let mut first = 3;
    for kept in keep.into_iter().chain([u32::MAX]) {
        if kept > first {
            // SAFETY: the caller goes on to exec or exit, and uses no descriptor but those it named.
            checked(unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) })?;
        }
        first = first.max(kept.saturating_add(1));
    }
    Ok(())
}

/// Has the kernel reap this process's children, or stop doing so.
pub fn reap_children_automatically(on: bool) {
    // SAFETY: neither disposition runs code in this process.
    unsafe { libc::signal(libc::SIGCHLD, if on { libc::SIG_IGN } else { libc::SIG_DFL }) };
}

/// Undoes ignored and blocked signals, which an exec would pass on.
pub fn reset_signals() {
    let zeros = [0u64; 4];
    // SAFETY: zeros are the kernel's default action and its empty set. The calls fail only for SIGKILL and SIGSTOP.
    unsafe {
        for signal in 1..=64 {
            libc::syscall(libc::SYS_rt_sigaction, signal, zeros.as_ptr(), 0usize, 8usize);
        }
        libc::syscall(libc::SYS_rt_sigprocmask, libc::SIG_SETMASK, zeros.as_ptr(), 0usize, 8usize);
    }
}

/// Sends any signal, real-time ones included.
pub fn send_signal(pidfd: BorrowedFd, signal: i32) -> io::Result<()> {
    // SAFETY: a null `siginfo` is allowed.
    checked(unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), signal, 0usize, 0) }).map(drop)
}

pub fn execve(program: &CString, args: &[CString], env: &[CString]) -> io::Result<Infallible> {
    let pointers = |list: &[CString]| list.iter().map(|s| s.as_ptr()).chain([std::ptr::null()]).collect::<Vec<_>>();
    let (args, env) = (pointers(args), pointers(env));
    // SAFETY: both arrays end in null and point at strings that outlive the call.
    unsafe { libc::execve(program.as_ptr(), args.as_ptr(), env.as_ptr()) };
    Err(io::Error::last_os_error())
}

/// A change to a mount, as `struct mount_attr`.
#[derive(Default)]
#[repr(C)]
pub struct MountChange {
    pub set: u64,
    pub clear: u64,
    pub propagation: u64,
    pub user_namespace: u64,
}

pub fn change_mount(mount: BorrowedFd, recursive: bool, change: &MountChange) -> io::Result<()> {
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, size) = (mount.as_raw_fd(), size_of::<MountChange>());
    // SAFETY: the path is a C string, and the struct has the layout and size that the kernel reads.
    checked(unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const *change, size) })
        .map(drop)
}

/// Installs a filter. Each word is one `struct sock_filter`.
pub fn install_seccomp(filter: &[u64]) -> io::Result<()> {
    let len = u16::try_from(filter.len()).map_err(io::Error::other)?;
    let program = libc::sock_fprog { len, filter: filter.as_ptr().cast_mut().cast() };
    // SAFETY: the kernel only reads the program, which has `len` instructions of eight bytes.
    checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program) }).map(drop)
}

/// Gives the process an empty session keyring, so that it does not hold the host's keys.
pub fn leave_session_keyring() -> io::Result<()> {
    // SAFETY: a null name is allowed.
    match checked(unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0usize) }) {
        Err(error) if error.raw_os_error() != Some(libc::ENOSYS) => Err(error),
        _ => Ok(()),
    }
}

/// Loads an eBPF device filter and attaches it to a v2 cgroup. Each word is one instruction.
pub fn attach_device_filter(cgroup: BorrowedFd, program: &[u64]) -> io::Result<()> {
    const LOAD: i32 = 5;
    const ATTACH: i32 = 8;
    const PROGRAM_TYPE: u32 = 15;
    const ATTACH_TYPE: u32 = 6;
    const ALLOW_MULTI: u32 = 2;
    #[repr(C)]
    struct Load(u32, u32, u64, u64);
    let load = Load(PROGRAM_TYPE, program.len() as u32, program.as_ptr() as u64, c"Apache-2.0".as_ptr() as u64);
    // SAFETY: `load` is a prefix of `union bpf_attr` whose pointers outlive the call, which returns a new descriptor.
    let loaded = unsafe {
        OwnedFd::from_raw_fd(checked(libc::syscall(libc::SYS_bpf, LOAD, &raw const load, size_of::<Load>()))? as RawFd)
    };
    let attach = [cgroup.as_raw_fd().cast_unsigned(), loaded.as_raw_fd().cast_unsigned(), ATTACH_TYPE, ALLOW_MULTI];
    // SAFETY: `attach` is a prefix of `union bpf_attr` that holds no pointer.
    checked(unsafe { libc::syscall(libc::SYS_bpf, ATTACH, attach.as_ptr(), size_of_val(&attach)) }).map(drop)
}
