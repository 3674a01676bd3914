//! Replaces all of a volume's files at once, in upstream's layout, on which programs that reload their files rely:
//! each name is a link into `..data`, itself a link to the folder of the current version.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use skeg_runtime::files;

const CURRENT: &str = "..data";
const NEXT: &str = "..data_tmp";

pub struct File {
    pub content: Vec<u8>,
    pub mode: u32,
    pub owner: Option<u32>,
}

pub type Payload = BTreeMap<PathBuf, File>;

pub fn is_written(dir: &Path) -> bool {
    dir.join(CURRENT).exists()
}

fn count_files(dir: &Path) -> usize {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries
        .map(|entry| if entry.file_type().is_ok_and(|kind| kind.is_dir()) { count_files(&entry.path()) } else { 1 })
        .sum()
}

pub fn write(dir: &Path, payload: &Payload, group: Option<u32>) -> Result<()> {
    let mut names = BTreeSet::new();
    for path in payload.keys() {
        let mut parts = path.components().filter(|part| *part != Component::CurDir);
        let first =
            parts.clone().next().map(|part| part.as_os_str().to_string_lossy().into_owned()).unwrap_or_default();
        let is_plain = parts.all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_plain && !first.is_empty() && !first.starts_with(".."), "{path:?} is not a valid path in a volume");
        names.insert(first);
    }
    let mode_of = |file: &File| file.mode & 0o777 | group.map_or(0, |_| 0o440);
    let current = dir.join(CURRENT);
    let is_same = |(path, file): (&PathBuf, &File)| {
        fs::metadata(current.join(path)).is_ok_and(|found| found.mode() & 0o777 == mode_of(file))
            && fs::read(current.join(path)).is_ok_and(|content| content == file.content)
    };
    if !(is_written(dir) && count_files(&current) == payload.len() && payload.iter().all(is_same)) {
        let version = format!("..{}.{}", jiff::Timestamp::now().strftime("%Y_%m_%d_%H_%M_%S"), fastrand::u32(..));
        let make_dir = |path: &Path| {
            fs::create_dir(path)?;
            fs::set_permissions(path, Permissions::from_mode(group.map_or(0o755, |_| 0o2755)))
        };
        make_dir(&dir.join(&version))?;
        for (name, file) in payload {
            let path = dir.join(&version).join(name);
            let missing: Vec<_> = path.ancestors().skip(1).take_while(|parent| !parent.exists()).collect();
            missing
                .into_iter()
                .rev()
                .try_for_each(make_dir)
                .with_context(|| format!("creating the folder of {name:?}"))?;
            files::write(&path, &file.content)?;
            chown(&path, file.owner, group)?;
            fs::set_permissions(&path, Permissions::from_mode(mode_of(file)))?;
        }
        files::if_present(fs::remove_file(dir.join(NEXT)))?;
        symlink(&version, dir.join(NEXT))?;
        fs::rename(dir.join(NEXT), &current)?;
    }
    // Done even when nothing changed, which finishes the work of an agent that was killed here.
    let (version, present) = (fs::read_link(&current)?, files::names_in(dir)?);
    for name in names.iter().filter(|name| !present.contains(name)) {
        symlink(Path::new(CURRENT).join(name), dir.join(name))?;
    }
    for path in present.iter().filter(|name| !names.contains(*name) && *name != CURRENT && version != Path::new(name)) {
        // Any other folder or file is the mount point of a volume nested in this one.
        let (is_version, path) = (path.starts_with(".."), dir.join(path));
        if path.is_symlink() {
            fs::remove_file(path)?;
        } else if is_version {
            files::remove_all(&path)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn payload(files: &[(&str, &str)]) -> Payload {
        files
            .iter()
            .map(|(path, text)| (path.into(), File { content: text.as_bytes().into(), mode: 0o644, owner: None }))
            .collect()
    }

    #[test]
    fn a_version_replaces_the_last_whole_and_only_when_it_differs() {
        let dir = tempfile::tempdir().unwrap();
        let (dir, first) = (dir.path(), payload(&[("a", "1"), ("deep/er/b", "2")]));
        write(dir, &first, None).unwrap();
        let version = fs::read_link(dir.join(CURRENT)).unwrap();
        write(dir, &first, None).unwrap();
        assert_eq!(fs::read_link(dir.join(CURRENT)).unwrap(), version);
        assert_eq!(fs::read_to_string(dir.join("deep/er/b")).unwrap(), "2");

        write(dir, &payload(&[("a", "3")]), None).unwrap();
        assert_eq!(fs::read_to_string(dir.join("a")).unwrap(), "3");
        assert_eq!(files::names_in(dir).unwrap().len(), 3);
        for bad in ["../x", "/x", "..data", "a/../../x", ""] {
            assert!(write(dir, &payload(&[(bad, "")]), None).is_err(), "{bad}");
        }
    }
}
