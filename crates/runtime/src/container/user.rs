//! Finds a process's IDs in the container's own `/etc/passwd` and `/etc/group`.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::OFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::rooted::Root;
use crate::{Process, User};

const MAX_TABLE_BYTES: u64 = 16 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Account {
    pub user: User,
    pub home: String,
}

/// Call it inside the container's root, and only before the container runs: afterwards it may rewrite the tables.
pub fn resolve(process: &Process) -> Result<Account> {
    look_up(process, &read_table("/etc/passwd")?, &read_table("/etc/group")?)
}

fn read_table(path: &str) -> Result<String> {
    let file = match Root::chroot(File::open("/")?.as_fd()).open(Path::new(path), OFlags::RDONLY | OFlags::NONBLOCK) {
        Err(Errno::NOENT | Errno::NOTDIR) => return Ok(String::new()),
        other => File::from(other.with_context(|| format!("opening {path}"))?),
    };
    ensure!(file.metadata()?.is_file(), "{path} is not a regular file");
    let mut bytes = Vec::new();
    file.take(MAX_TABLE_BYTES).read_to_end(&mut bytes).with_context(|| format!("reading {path}"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Each row's name, ID and remaining fields.
fn rows(table: &str) -> impl Iterator<Item = (&str, u32, Vec<&str>)> {
    table.lines().filter_map(|line| {
        let mut fields = line.split(':');
        Some((fields.next()?, fields.nth(1)?.parse().ok()?, fields.collect()))
    })
}

fn look_up(process: &Process, passwd: &str, group: &str) -> Result<Account> {
    let wanted = if process.user.is_empty() { "0" } else { &process.user };
    let number = wanted.parse::<u32>().ok();
    let account = rows(passwd).find(|(name, id, _)| number.map_or(*name == wanted, |number| number == *id));
    let uid = number.or(account.as_ref().map(|account| account.1));
    let uid = uid.with_context(|| format!("the image's /etc/passwd has no user {wanted:?}"))?;
    let field = |index: usize| account.as_ref().and_then(|account| account.2.get(index).copied());
    let gid = match process.group.as_str() {
        "" => field(0).and_then(|gid| gid.parse().ok()).unwrap_or(0),
        wanted => (wanted.parse().ok().or_else(|| rows(group).find(|row| row.0 == wanted).map(|row| row.1)))
            .with_context(|| format!("the image's /etc/group has no group {wanted:?}"))?,
    };
    let mut groups = [&[gid], process.extra_groups.as_slice()].concat();
    if let Some((name, ..)) = account.as_ref().filter(|_| !process.strict_groups) {
        let has_member = |members: &&str| members.split(',').any(|member| member == *name);
        groups.extend(rows(group).filter(|row| row.2.first().is_some_and(has_member)).map(|row| row.1));
    }
    groups.sort_unstable();
    groups.dedup();
    // To the kernel, the largest ID means "stay as you are", which here is root.
    ensure!(uid != u32::MAX && !groups.contains(&u32::MAX), "{} is not a valid user or group ID", u32::MAX);
    let home = field(2).filter(|home| !home.is_empty()).unwrap_or("/").to_owned();
    Ok(Account { user: User { uid, gid, groups }, home })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(user: &str, group: &str, strict_groups: bool) -> Result<(u32, u32, Vec<u32>, String)> {
        let process = Process { user: user.into(), group: group.into(), strict_groups, ..Process::default() };
        let passwd = "root:x:0:0::/root:/bin/sh\nweb:x:33:34::/var/www:/bin/sh\n";
        look_up(&process, passwd, "logs:x:50:other,web\n")
            .map(|Account { user, home }| (user.uid, user.gid, user.groups, home))
    }

    #[test]
    fn names_and_numbers_resolve() {
        assert_eq!(find("", "", false).unwrap(), (0, 0, vec![0], "/root".into()));
        assert_eq!(find("web", "", false).unwrap(), (33, 34, vec![34, 50], "/var/www".into()));
        assert_eq!(find("33", "7", true).unwrap(), (33, 7, vec![7], "/var/www".into()));
        assert_eq!(find("1000", "logs", false).unwrap(), (1000, 50, vec![50], "/".into()));
        assert!(find("ghost", "", false).is_err());
        assert!(find("4294967295", "", false).is_err());
    }
}
