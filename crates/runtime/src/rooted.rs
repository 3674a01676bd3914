//! Paths resolved by the kernel inside a root, so that no symlink or `..` written by a stranger leads out of it.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, chmodat, mkdirat, mknodat, openat2, readlinkat};
use rustix::io::Errno;

/// Bounds the recursion of one `ensure`, which takes a step for each missing name and each dangling link.
const MAX_STEPS: u32 = 512;

#[derive(Clone, Copy)]
pub struct Root<'a> {
    dir: BorrowedFd<'a>,
    resolve: ResolveFlags,
    new_dir_mode: Mode,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Dir,
    File,
}

impl<'a> Root<'a> {
    /// Resolves as if `dir` were `/`.
    pub fn chroot(dir: BorrowedFd<'a>) -> Self {
        Self { dir, resolve: ResolveFlags::IN_ROOT, new_dir_mode: Mode::from_raw_mode(0o755) }
    }

    /// Refuses any path that leaves `dir`. New folders get the mode of `dir`.
    pub fn beneath(dir: BorrowedFd<'a>) -> io::Result<Self> {
        let new_dir_mode = Mode::from_raw_mode(rustix::fs::fstat(dir)?.st_mode);
        Ok(Self { dir, resolve: ResolveFlags::BENEATH, new_dir_mode })
    }

    /// Refuses any path that goes through a symlink.
    pub fn without_links(self) -> Self {
        Self { resolve: self.resolve | ResolveFlags::NO_SYMLINKS, ..self }
    }

    /// Whether `place` is the root itself, which `..` and links give many names.
    pub fn is_top(self, place: BorrowedFd) -> rustix::io::Result<bool> {
        let (top, place) = (rustix::fs::fstat(self.dir)?, rustix::fs::fstat(place)?);
        Ok((top.st_dev, top.st_ino) == (place.st_dev, place.st_ino))
    }

    pub fn open(self, path: &Path, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let resolve = self.resolve | ResolveFlags::NO_MAGICLINKS;
        // The kernel asks for a retry when any mount or rename on the machine raced with a `..`.
        let mut attempts = (0..128).map(|_| openat2(self.dir, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve));
        attempts.find(|result| !matches!(result, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
    }

    /// Opens `path` as a location, first creating it and its parents if missing.
    pub fn ensure(self, path: &Path, kind: Kind) -> rustix::io::Result<OwnedFd> {
        self.ensure_within(path, kind, &mut { MAX_STEPS })
    }

    fn ensure_within(self, path: &Path, kind: Kind, steps_left: &mut u32) -> rustix::io::Result<OwnedFd> {
        match self.open(path, OFlags::PATH) {
            Err(Errno::NOENT) => {}
            found => return found,
        }
        *steps_left = steps_left.checked_sub(1).ok_or(Errno::LOOP)?;
        let parent_path = path.parent().ok_or(Errno::NOENT)?;
        let parent = self.ensure_within(parent_path, Kind::Dir, steps_left)?;
        let Some(name) = path.file_name() else { return self.open(path, OFlags::PATH) };
        let created = match kind {
            Kind::Dir => mkdirat(&parent, name, self.new_dir_mode),
            Kind::File => mknodat(&parent, name, FileType::RegularFile, Mode::from_raw_mode(0o644), 0),
        };
        match created {
            Err(Errno::EXIST) => {
                // A dangling symlink: create what it points at.
                if let Ok(target) = readlinkat(&parent, name, Vec::new()) {
                    let target = parent_path.join(OsStr::from_bytes(target.as_bytes()));
                    return self.ensure_within(&target, kind, steps_left);
                }
            }
            Ok(()) if kind == Kind::Dir => {
                // The umask may have taken bits. Go through a descriptor, as a container may be swapping the name.
                let made = self.open(path, OFlags::PATH | OFlags::DIRECTORY)?;
                chmodat(&made, ".", self.new_dir_mode, AtFlags::empty())?;
                return Ok(made);
            }
            other => other?,
        }
        self.open(path, OFlags::PATH)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::AsFd;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_chain_of_long_dangling_links_is_refused() {
        let outer = tempfile::tempdir().unwrap();
        for link in 0..39 {
            symlink(format!("/{}{}", link + 1, "/d".repeat(1900)), outer.path().join(link.to_string())).unwrap();
        }
        let dir = File::open(outer.path()).unwrap();
        assert_eq!(Root::chroot(dir.as_fd()).ensure(Path::new("0/x"), Kind::Dir).unwrap_err(), Errno::LOOP);
    }

    #[test]
    fn the_top_is_known_by_any_name() {
        let outer = tempfile::tempdir().unwrap();
        symlink("/", outer.path().join("link")).unwrap();
        let dir = File::open(outer.path()).unwrap();
        let root = Root::chroot(dir.as_fd());
        let is_top = |path| root.is_top(root.ensure(Path::new(path), Kind::Dir).unwrap().as_fd()).unwrap();
        assert_eq!(["/", "/..", "/link", "/a/..", "/a"].map(is_top), [true, true, true, true, false]);
    }

    #[test]
    fn links_resolve_inside_a_chroot_and_are_refused_beneath() {
        let outer = tempfile::tempdir().unwrap();
        let inner = outer.path().join("root");
        std::fs::create_dir(&inner).unwrap();
        symlink("../escaped", inner.join("up")).unwrap();
        symlink("loop", inner.join("loop")).unwrap();
        let dir = File::open(&inner).unwrap();

        let beneath = Root::beneath(dir.as_fd()).unwrap();
        assert_eq!(beneath.ensure(Path::new("up/a"), Kind::Dir).unwrap_err(), Errno::XDEV);
        Root::chroot(dir.as_fd()).ensure(Path::new("/up/a/file"), Kind::File).unwrap();
        assert!(inner.join("escaped/a/file").is_file());
        assert!(!outer.path().join("escaped").exists());
        assert_eq!(Root::chroot(dir.as_fd()).ensure(Path::new("loop/x"), Kind::Dir).unwrap_err(), Errno::LOOP);
    }
}
