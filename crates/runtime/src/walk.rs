//! Walks a tree of any depth with a fixed amount of stack and descriptors. A pod or an image chooses the depth.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Dir, Mode, OFlags, fstat, openat};
use rustix::io::{Errno, Result};

const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// A folder on the way from the top to the current one.
struct Level {
    name: CString,
    identity: (u64, u64),
    unvisited: Vec<CString>,
}

/// Calls `visit` for each name below `top`, and enters the folder if it answers true. Calls `leave` for that name
/// afterwards. No link is followed, and what vanishes meanwhile is skipped.
pub fn walk(
    top: &Path,
    mut visit: impl FnMut(BorrowedFd, &CStr) -> Result<bool>,
    mut leave: impl FnMut(BorrowedFd, &CStr) -> Result<()>,
) -> Result<()> {
    let mut list = |dir: &OwnedFd, name: CString| -> Result<Level> {
        let mut unvisited = Vec::new();
        for entry in Dir::new(rustix::io::fcntl_dupfd_cloexec(dir, 0)?)? {
            let Some(entry) = unless_gone(entry)? else { break };
            let name = entry.file_name();
            if name != c"." && name != c".." && unless_gone(visit(dir.as_fd(), name))? == Some(true) {
                unvisited.push(name.to_owned());
            }
        }
        Ok(Level { name, identity: identity(dir)?, unvisited })
    };
    let Some(top) = unless_gone(rustix::fs::open(top, FOLDER, Mode::empty()))? else { return Ok(()) };
    let mut levels = vec![list(&top, CString::default())?];
    let mut dir = retrace(&top, &mut levels)?;
    while let Some(mut level) = levels.pop() {
        if let Some(name) = level.unvisited.pop() {
            levels.push(level);
            if let Some(child) = open_folder(&dir, &name)? {
                levels.push(list(&child, name)?);
                dir = child;
            }
        } else if let Some(above) = levels.last() {
            match open_folder(&dir, c"..")? {
                Some(parent) if identity(&parent)? == above.identity => {
                    dir = parent;
                    unless_gone(leave(dir.as_fd(), &level.name))?;
                }
                // The folder was moved, so its `..` may even be outside the tree.
                _ => dir = retrace(&top, &mut levels)?,
            }
        }
    }
    Ok(())
}

/// Opens the deepest level that its names still lead to, and forgets those below it.
fn retrace(top: &OwnedFd, levels: &mut Vec<Level>) -> Result<OwnedFd> {
    let (mut dir, mut reached) = (rustix::io::fcntl_dupfd_cloexec(top, 0)?, 1);
    for level in levels.iter().skip(1) {
        let Some(child) = open_folder(&dir, &level.name)? else { break };
        (dir, reached) = (child, reached + 1);
    }
    levels.truncate(reached);
    Ok(dir)
}

fn open_folder(dir: &OwnedFd, name: &CStr) -> Result<Option<OwnedFd>> {
    unless_gone(openat(dir, name, FOLDER, Mode::empty()))
}

fn identity(dir: &OwnedFd) -> Result<(u64, u64)> {
    fstat(dir).map(|found| (found.st_dev, found.st_ino))
}

/// `None` if the name is missing, or is no longer a folder.
fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        other => other.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;

    use super::*;
    use crate::files;

    #[test]
    fn a_very_deep_tree_is_measured_and_removed_without_following_links() {
        const DEPTH: u64 = 15_000;
        // In memory, because on some disks each `rmdir` takes milliseconds.
        let outer = tempfile::tempdir_in("/dev/shm").unwrap();
        let (tree, kept) = (outer.path().join("tree"), outer.path().join("kept"));
        fs::create_dir(&tree).unwrap();
        fs::write(&kept, "").unwrap();
        let mut dir = OwnedFd::from(File::open(&tree).unwrap());
        for _ in 0..DEPTH {
            rustix::fs::mkdirat(&dir, "d", Mode::RWXU).unwrap();
            dir = open_folder(&dir, c"d").unwrap().unwrap();
        }
        rustix::fs::symlinkat(outer.path(), &dir, "out").unwrap();
        let before = files::disk_usage(&tree).0;
        let mut file = File::from(openat(&dir, "f", OFlags::CREATE | OFlags::WRONLY, Mode::RWXU).unwrap());
        file.write_all(&vec![1; 1 << 20]).unwrap();
        drop((file, dir));

        let (bytes, inodes) = files::disk_usage(&tree);
        files::remove_tree(&tree).unwrap();
        assert_eq!(inodes, DEPTH + 3);
        assert!(bytes >= before + (1 << 20));
        assert!(!tree.exists() && kept.exists());
    }

    #[test]
    fn a_folder_that_is_moved_away_does_not_lead_the_walk_out() {
        let outer = tempfile::tempdir().unwrap();
        let at = |path: &str| outer.path().join(path);
        for path in ["tree/a/inner", "tree/b/inner", "a/outside", "b/outside"] {
            fs::create_dir_all(at(path)).unwrap();
        }
        let mut seen = Vec::new();
        let visit = |dir: BorrowedFd, name: &CStr| {
            if name == c"inner" {
                let here = fs::read_link(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&dir))).unwrap();
                fs::rename(here, at(&format!("moved{}", seen.len()))).unwrap();
            }
            seen.push(name.to_str().unwrap().to_owned());
            Ok(true)
        };
        walk(&at("tree"), visit, |_, _| Ok(())).unwrap();
        seen.sort();
        assert_eq!(seen, ["a", "b", "inner", "inner"]);
    }
}
