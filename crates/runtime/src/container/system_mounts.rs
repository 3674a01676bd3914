//! `/proc`, `/dev` and `/sys` in a container, and the parts of them that it may not see or change.

use std::fs;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::{AtFlags, CWD, FileType, Gid, Mode, OFlags, Uid, chownat, makedev, mkdirat, mknodat, symlinkat};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Attr, fsconfig_create, fsconfig_set_string, fsmount, fsopen,
};

use super::Shared;
use super::rootfs::{READ_ONLY, attach, attach_at, clone_tree, is_dir};
use crate::rooted::Root;
use crate::{Cgroup, ContainerSpec, cgroup, sys};

const INERT: Attr = Attr::MOUNT_ATTR_NOSUID.union(Attr::MOUNT_ATTR_NOEXEC).union(Attr::MOUNT_ATTR_NODEV);

const DEVICES: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("ptmx", "pts/ptmx"),
];
const HIDDEN: &str = "/proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats \
    /proc/sched_debug /proc/scsi /proc/timer_list /proc/timer_stats /sys/devices/virtual/powercap /sys/firmware";
const UNCHANGEABLE: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";

fn filesystem(kind: &str, options: &[(&str, &str)], attributes: Attr) -> Result<OwnedFd> {
    let create = || {
        let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_set_string(&context, "source", kind)?;
        options.iter().try_for_each(|(key, value)| fsconfig_set_string(&context, *key, *value))?;
        fsconfig_create(&context)?;
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
    };
    create().with_context(|| format!("creating a {kind} filesystem"))
}

pub(super) fn mount_all(root: Root, spec: &ContainerSpec, cgroup: &Cgroup, shared: &Shared) -> Result<()> {
    let privileged = spec.process.privileged;
    let place = |tree: OwnedFd, target: &str| attach(tree.as_fd(), root, Path::new(target)).map(|()| tree);
    // Were these links, the masks below could be steered away from what they are to cover.
    for name in ["/proc", "/sys", "/dev"] {
        let found = root.open(Path::new(name), OFlags::PATH | OFlags::NOFOLLOW);
        ensure!(found.map_or(Ok(true), |found| is_dir(found.as_fd()))?, "{name} in the image is not a directory");
    }
    place(filesystem("proc", &[], INERT)?, "/proc")?;

    let dev = place(filesystem("tmpfs", &[("mode", "755"), ("size", "65536k")], Attr::MOUNT_ATTR_NOSUID)?, "/dev")?;
    for (name, major, minor) in DEVICES {
        mknodat(&dev, name, FileType::CharacterDevice, Mode::from_raw_mode(0o666), makedev(major, minor))
            .with_context(|| format!("creating /dev/{name}"))?;
    }
    LINKS.iter().try_for_each(|(name, target)| symlinkat(*target, &dev, *name))?;
    let first_id = shared.users.as_ref().map_or(0, |users| users.first_host_id);
    let tty_group = (first_id + 5).to_string();
    let terminals = [("ptmxmode", "0666"), ("mode", "0620"), ("gid", &tty_group)];
    place(filesystem("devpts", &terminals, INERT - Attr::MOUNT_ATTR_NODEV)?, "/dev/pts")?;
    place(filesystem("mqueue", &[], INERT)?, "/dev/mqueue")?;
    place(clone_tree(CWD, &shared.shm).context("opening the pod's shared memory")?, "/dev/shm")?;
    if privileged {
        copy_devices(Path::new("/dev"), dev.as_fd()).context("copying the host's devices")?;
    }

    let access = if privileged { INERT } else { INERT | Attr::MOUNT_ATTR_RDONLY };
    place(filesystem("sysfs", &[], access)?, "/sys")?;
    if privileged {
        place(clone_tree(CWD, cgroup::MOUNT)?, cgroup::MOUNT)?;
        return Ok(());
    }
    let view = |controller: &str| {
        let tree = clone_tree(CWD, cgroup.dir(controller))?;
        sys::change_mount(tree.as_fd(), false, &READ_ONLY)?;
        attach(tree.as_fd(), root, &Path::new(cgroup::MOUNT).join(controller))
    };
    if cgroup.is_unified() {
        return view("");
    }
    let hierarchies = place(filesystem("tmpfs", &[("mode", "755")], INERT)?, cgroup::MOUNT)?;
    cgroup.controllers().iter().try_for_each(|controller| view(controller))?;
    Ok(sys::change_mount(hierarchies.as_fd(), false, &READ_ONLY)?)
}

fn copy_devices(from: &Path, to: BorrowedFd) -> Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (name, Ok(found)) = (entry.file_name(), entry.metadata()) else { continue };
        let (kind, mode) = (FileType::from_raw_mode(found.mode()), Mode::from_raw_mode(found.mode()));
        let made = match kind {
            FileType::Directory => mkdirat(to, &name, mode),
            FileType::CharacterDevice | FileType::BlockDevice if name != "console" => {
                mknodat(to, &name, kind, mode, found.rdev())
            }
            _ => continue,
        };
        match made {
            Err(Errno::EXIST) => continue,
            other => other?,
        }
        chownat(to, &name, Some(Uid::from_raw(found.uid())), Some(Gid::from_raw(found.gid())), AtFlags::empty())?;
        if kind == FileType::Directory {
            copy_devices(&entry.path(), rustix::fs::openat(to, &name, OFlags::PATH, Mode::empty())?.as_fd())?;
        }
    }
    Ok(())
}

pub(super) fn mask(root: Root) -> Result<()> {
    let cover = |paths: &str, with: &dyn Fn(BorrowedFd) -> Result<OwnedFd>| {
        paths.split_whitespace().try_for_each(|path| match root.open(Path::new(path), OFlags::PATH) {
            Err(Errno::NOENT) => Ok(()),
            found => {
                let found = found?;
                let tree = with(found.as_fd())?;
                sys::change_mount(tree.as_fd(), true, &READ_ONLY)?;
                attach_at(tree.as_fd(), found.as_fd()).with_context(|| format!("masking {path}"))
            }
        })
    };
    cover(UNCHANGEABLE, &|found| Ok(clone_tree(found, "")?))?;
    cover(HIDDEN, &|found| {
        if is_dir(found)? { filesystem("tmpfs", &[], INERT) } else { Ok(clone_tree(CWD, "/dev/null")?) }
    })
}
