//! Container logs, in the CRI format that log collectors read: `TIME STREAM F|P TEXT`, where `P` is part of a line.
//!
//! A log rotates at 10 MiB into `NAME.1`, `NAME.2`, …, of which the newest four are kept.

mod reader;
mod writer;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use reader::{LogReader, Options};
pub(crate) use writer::LogWriter;

use crate::files;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Channel {
    Stdout,
    Stderr,
}

impl Channel {
    fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

/// The numbers of a log's rotated files, oldest first.
fn rotations(log: &Path) -> Result<Vec<u64>> {
    let (dir, name) = log.parent().zip(log.file_name()).context("a log needs a folder and a name")?;
    let prefix = format!("{}.", name.to_string_lossy());
    let mut numbers: Vec<u64> =
        files::names_in(dir)?.iter().filter_map(|name| name.strip_prefix(&prefix)?.parse().ok()).collect();
    numbers.sort_unstable();
    Ok(numbers)
}

fn rotated(log: &Path, number: u64) -> PathBuf {
    log.with_added_extension(number.to_string())
}

/// Removes a log and its rotated files.
pub fn remove(log: &Path) -> Result<()> {
    for path in rotations(log)?.into_iter().map(|number| rotated(log, number)).chain([log.to_owned()]) {
        files::if_present(std::fs::remove_file(&path)).with_context(|| format!("removing {}", path.display()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests;
