//! Reads a stranger's tar file in bounded memory. The `tar` crate reads long names and PAX records whole.

use std::cell::Cell;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tar::{Archive, Entry};

const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_PATH_BYTES: usize = 4096;
const SHOWN_CHARACTERS: usize = 200;

/// Fails once more is read than is allowed.
pub struct Rationed<'a> {
    source: &'a mut dyn Read,
    allowed: &'a Cell<u64>,
    position: u64,
}

impl Read for Rationed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let refusal =
            || io::Error::other("an entry's name and attributes take over 1 MiB; rebuild the image without it");
        self.allowed.set(self.allowed.get().checked_sub(count as u64).ok_or_else(refusal)?);
        self.position += count as u64;
        Ok(count)
    }
}

/// The crate skips unread content by seeking, which keeps that content out of the ration.
impl Seek for Rationed<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(ahead @ 0..) = to else { return Err(ErrorKind::Unsupported.into()) };
        let ahead = ahead.unsigned_abs();
        if io::copy(&mut (&mut self.source).take(ahead), &mut io::sink())? < ahead {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the tar file is cut short"));
        }
        self.position += ahead;
        Ok(self.position)
    }
}

pub fn for_each(mut source: impl Read, mut visit: impl FnMut(&mut Entry<Rationed>) -> Result<()>) -> Result<()> {
    let allowed = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(Rationed { source: &mut source, allowed: &allowed, position: 0 });
    for entry in archive.entries_with_seek()? {
        let mut entry = entry.context("reading an entry")?;
        for path in [Some(entry.path()?), entry.link_name()?].into_iter().flatten() {
            let fits = path.as_os_str().len() <= MAX_PATH_BYTES;
            ensure!(fits, "the path {} is over {MAX_PATH_BYTES} bytes; rebuild the image without it", shorten(&path));
        }
        allowed.set(u64::MAX);
        visit(&mut entry)?;
        allowed.set(MAX_HEADER_BYTES);
    }
    Ok(())
}

/// A name from an image, quoted and short enough for an error.
pub fn shorten(name: impl AsRef<Path>) -> String {
    let name = name.as_ref().to_string_lossy();
    let start: String = name.chars().take(SHOWN_CHARACTERS).collect();
    format!("{start:?}{}", if start.len() < name.len() { "..." } else { "" })
}
