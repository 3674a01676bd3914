//! File operations whose errors name the path.

use std::ffi::CStr;
use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, FileType, StatxAttributes, StatxFlags, makedev, statx, unlinkat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount};

use crate::walk::walk;

/// Whether `name` is safe as a single component of a path.
pub fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\0'])
}

/// Turns "no such file" into `None`.
pub fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub fn make_private_dir(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(|| format!("creating {}", path.display()))
}

pub fn read_text(path: impl AsRef<Path>) -> Result<String> {
    fs::read_to_string(&path).with_context(|| format!("reading {}", path.as_ref().display()))
}

pub fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
    fs::write(&path, content).with_context(|| format!("writing {}", path.as_ref().display()))
}

/// Replaces a file so that a reader, or a SIGKILL, meets either the old content or the new.
pub fn replace(path: &Path, content: impl AsRef<[u8]>) -> Result<()> {
    let draft = path.with_extension("new");
    write(&draft, content)?;
    fs::rename(&draft, path).with_context(|| format!("replacing {}", path.display()))
}

/// The names in a folder; none if it is missing.
pub fn names_in(dir: &Path) -> Result<Vec<String>> {
    let list = || -> io::Result<Vec<String>> {
        let entries = if_present(fs::read_dir(dir))?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    };
    list().with_context(|| format!("listing {}", dir.display()))
}

pub fn is_mount_point(path: &Path) -> bool {
    statx(CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

/// Mounts a tmpfs with these options at `path`, unless something is mounted there.
pub fn mount_tmpfs(path: &Path, options: &str) -> Result<()> {
    make_private_dir(path)?;
    if is_mount_point(path) {
        return Ok(());
    }
    let options = std::ffi::CString::new(options)?;
    mount("tmpfs", path, "tmpfs", MountFlags::NODEV, options.as_c_str())
        .with_context(|| format!("mounting a tmpfs on {}", path.display()))
}

/// Shared, so that what the agent later mounts below it reaches the supervisors.
pub(crate) fn mount_shared_tmpfs(path: &Path) -> Result<()> {
    mount_tmpfs(path, "mode=0700")?;
    mount_change(path, MountPropagationFlags::SHARED).with_context(|| format!("sharing {}", path.display()))
}

/// Removes a file or tree. Whatever is mounted in it is detached first, so nothing outside it is touched.
pub fn remove_tree(path: &Path) -> Result<()> {
    detach_mounts(path).and_then(|()| remove_all(path)).with_context(|| format!("removing {}", path.display()))
}

/// Removes a file, or a tree that holds no mounts, if it exists. `fs::remove_dir_all` overflows the stack on a deep one.
pub fn remove_all(path: &Path) -> io::Result<()> {
    match if_present(fs::symlink_metadata(path))? {
        Some(found) if found.is_dir() => {
            let unlink_unless_folder = |dir: BorrowedFd, name: &CStr| match unlinkat(dir, name, AtFlags::empty()) {
                Err(Errno::ISDIR) => Ok(true),
                other => other.map(|()| false),
            };
            walk(path, unlink_unless_folder, |dir, name| unlinkat(dir, name, AtFlags::REMOVEDIR))?;
            if_present(fs::remove_dir(path)).map(drop)
        }
        Some(_) => fs::remove_file(path),
        None => Ok(()),
    }
}

fn detach_mounts(tree: &Path) -> io::Result<()> {
    let Some(tree) = if_present(fs::canonicalize(tree))? else { return Ok(()) };
    let table = fs::read("/proc/thread-self/mounts")?;
    let table = String::from_utf8_lossy(&table);
    let points = table.lines().filter_map(|line| line.split(' ').nth(1));
    let unescape =
        |point: &str| point.replace("\\040", " ").replace("\\011", "\t").replace("\\012", "\n").replace("\\134", "\\");
    for point in points.rev().map(unescape).filter(|point| Path::new(point).starts_with(&tree)) {
        if is_mount_point(Path::new(&point)) {
            unmount(&point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?;
        }
    }
    Ok(())
}

/// Tells of the next change to the files in a folder, or to whether the folder exists.
pub struct Changes(crate::Stream);

impl Changes {
    pub fn of(dir: &Path) -> Result<Self> {
        use rustix::fs::inotify::{CreateFlags, WatchFlags as On, add_watch, init};
        let (dir, queue) = (std::path::absolute(dir)?, init(CreateFlags::CLOEXEC)?);
        let nearest = dir.ancestors().find(|dir| dir.is_dir()).unwrap_or(&dir);
        let contents = if nearest == dir { On::CLOSE_WRITE | On::DELETE } else { On::empty() };
        add_watch(&queue, nearest, contents | On::CREATE | On::MOVE | On::MOVE_SELF | On::DELETE_SELF)
            .with_context(|| format!("watching {}", nearest.display()))?;
        Ok(Self(crate::Stream::new(queue)?))
    }

    pub async fn next(self) {
        if let Err(error) = self.0.read(&mut [0; 512]).await {
            tracing::debug!("a watch on a folder failed: {error}");
        }
        // A file is created, written and renamed in quick steps. Only the result is of interest.
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
}

/// The bytes and inodes that a tree takes on its own filesystem. Files that vanish meanwhile are skipped.
pub fn disk_usage(root: &Path) -> (u64, u64) {
    let Ok(top) = fs::symlink_metadata(root) else { return (0, 0) };
    let (mut bytes, mut inodes) = (top.blocks() * 512, 1);
    let count = |dir: BorrowedFd, name: &CStr| {
        let found = statx(dir, name, AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT, StatxFlags::BASIC_STATS)?;
        if makedev(found.stx_dev_major, found.stx_dev_minor) != top.dev() {
            return Ok(false);
        }
        let is_dir = FileType::from_raw_mode(found.stx_mode.into()).is_dir();
        inodes += 1;
        bytes += found.stx_blocks * 512 / if is_dir { 1 } else { found.stx_nlink.max(1).into() };
        Ok(is_dir)
    };
    if let Err(error) = walk(root, count, |_, _| Ok(())) {
        tracing::warn!("only part of {} counts toward storage limits, as reading it failed: {error}", root.display());
    }
    (bytes, inodes)
}
