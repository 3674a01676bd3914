use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{Channel, rotated, rotations};

const MAX_FILE_BYTES: u64 = 10 << 20;
const KEPT_ROTATIONS: usize = 4;
pub(super) const MAX_ENTRY_TEXT: usize = 16 << 10;

pub struct LogWriter {
    path: PathBuf,
    file: File,
    size: u64,
    pub(super) max_size: u64,
    /// For each channel, the start of a line whose end has not come.
    unfinished: [Vec<u8>; 2],
}

fn open(path: &Path) -> Result<File> {
    File::options()
        .create(true)
        .append(true)
        .mode(0o640)
        .open(path)
        .with_context(|| format!("opening {}", path.display()))
}

impl LogWriter {
    pub fn open(path: &Path) -> Result<Self> {
        if let Some(dir) = path.parent() {
            fs::create_dir_all(dir).with_context(|| format!("creating {}", dir.display()))?;
        }
        let file = open(path)?;
        let size = file.metadata()?.len();
        Ok(Self { path: path.into(), file, size, max_size: MAX_FILE_BYTES, unfinished: Default::default() })
    }

    pub fn write(&mut self, channel: Channel, mut bytes: &[u8]) -> Result<()> {
        let (prefix, mut entries) = (prefix(channel), Vec::new());
        let unfinished = &mut self.unfinished[channel as usize];
        loop {
            let room = MAX_ENTRY_TEXT - unfinished.len();
            let (tag, length, used) = match memchr::memchr(b'\n', &bytes[..bytes.len().min(room + 1)]) {
                Some(end) => (b"F ", end, end + 1),
                None if bytes.len() > room => (b"P ", room, room),
                None => break,
            };
            for part in [prefix.as_bytes(), tag, unfinished, &bytes[..length], b"\n"] {
                entries.extend_from_slice(part);
            }
            unfinished.clear();
            bytes = &bytes[used..];
        }
        unfinished.extend_from_slice(bytes);
        self.append(&entries)
    }

    /// Writes out lines that never got their end.
    pub fn finish(&mut self) -> Result<()> {
        for channel in [Channel::Stdout, Channel::Stderr] {
            let text = std::mem::take(&mut self.unfinished[channel as usize]);
            if !text.is_empty() {
                self.append(&[prefix(channel).as_bytes(), b"P ", &text, b"\n"].concat())?;
            }
        }
        Ok(())
    }

    fn append(&mut self, entries: &[u8]) -> Result<()> {
        if self.size >= self.max_size {
            self.rotate().with_context(|| format!("rotating {}", self.path.display()))?;
        }
        if let Err(error) = self.file.write_all(entries) {
            // A full disk must not leave half an entry for the next one to be joined to.
            self.file.set_len(self.size)?;
            return Err(error).with_context(|| format!("writing {}", self.path.display()));
        }
        self.size += entries.len() as u64;
        Ok(())
    }

    fn rotate(&mut self) -> Result<()> {
        let older = rotations(&self.path)?;
        crate::files::if_present(fs::rename(&self.path, rotated(&self.path, older.last().unwrap_or(&0) + 1)))?;
        (self.file, self.size) = (open(&self.path)?, 0);
        let mut surplus = older.iter().rev().skip(KEPT_ROTATIONS - 1);
        Ok(surplus.try_for_each(|number| fs::remove_file(rotated(&self.path, *number)))?)
    }
}

fn prefix(channel: Channel) -> String {
    format!("{:.9} {} ", jiff::Timestamp::now(), channel.name())
}
