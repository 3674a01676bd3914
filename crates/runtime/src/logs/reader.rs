use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{rotated, rotations};
use crate::files::if_present;

const BLOCK: usize = 256 << 10;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub tail_lines: Option<u64>,
    pub since: Option<jiff::Timestamp>,
    pub limit_bytes: Option<u64>,
    pub timestamps: bool,
}

/// Reads a log as the container wrote it, across rotations, and goes on from there when asked again.
pub struct LogReader {
    path: PathBuf,
    options: Options,
    /// The file being read, then newer ones.
    files: VecDeque<File>,
    /// The start of an entry whose end has not been read.
    unparsed: Vec<u8>,
    /// `since` as an entry's time is written, in which form times sort as text.
    since: Vec<u8>,
    mid_line: bool,
}

/// All of a log's files, oldest first, as they were at one instant.
fn open_all(log: &Path) -> Result<VecDeque<File>> {
    loop {
        let numbers = rotations(log)?;
        let paths = numbers.iter().map(|number| rotated(log, *number)).chain([log.to_owned()]);
        let files = paths.filter_map(|path| if_present(File::open(path)).transpose()).collect::<Result<_, _>>();
        if rotations(log)? == numbers {
            return files.with_context(|| format!("opening {}", log.display()));
        }
    }
}

impl LogReader {
    pub fn open(path: &Path, options: Options) -> Result<Self> {
        let mut files = open_all(path)?;
        if let Some(lines) = options.tail_lines {
            seek_to_tail(&mut files, lines)?;
        }
        let since = options.since.map(|time| format!("{time:.9}").into_bytes()).unwrap_or_default();
        Ok(Self { path: path.into(), options, files, unparsed: Vec::new(), since, mid_line: false })
    }

    /// Whether the limit on bytes has been reached.
    pub fn is_spent(&self) -> bool {
        self.options.limit_bytes == Some(0)
    }

    /// The next piece of output. It is empty when there is no more for now.
    pub fn read(&mut self) -> Result<Vec<u8>> {
        let mut output = Vec::new();
        while output.is_empty() && !self.is_spent() {
            // Looked for before reading: once a file has a successor, reaching its end means having all of it.
            if self.files.len() <= 1 {
                self.find_newer_files()?;
            }
            let Some(file) = self.files.front() else { break };
            if file.take(BLOCK as u64).read_to_end(&mut self.unparsed)? > 0 {
                self.parse(&mut output);
            } else if self.files.len() > 1 {
                self.files.pop_front();
                self.unparsed.clear();
            } else {
                break;
            }
        }
        if let Some(left) = &mut self.options.limit_bytes {
            output.truncate(usize::try_from(*left).unwrap_or(usize::MAX));
            *left -= output.len() as u64;
        }
        Ok(output)
    }

    fn find_newer_files(&mut self) -> Result<()> {
        let reading = self.files.back().map(File::metadata).transpose()?.map(|found| found.ino());
        if if_present(self.path.metadata())?.is_some_and(|current| Some(current.ino()) != reading) {
            let mut all = open_all(&self.path)?;
            let known = all.iter().position(|file| file.metadata().is_ok_and(|found| Some(found.ino()) == reading));
            self.files.extend(all.drain(known.map_or(0, |index| index + 1)..));
        }
        Ok(())
    }

    fn parse(&mut self, output: &mut Vec<u8>) {
        let mut start = 0;
        for end in memchr::memchr_iter(b'\n', &self.unparsed) {
            let mut fields = self.unparsed[start..end].splitn(4, |byte| *byte == b' ');
            start = end + 1;
            let mut next = || fields.next().unwrap_or_default();
            let (time, _channel, tag, text) = (next(), next(), next(), next());
            if time < self.since.as_slice() {
                continue;
            }
            if self.options.timestamps && !self.mid_line {
                output.extend_from_slice(time);
                output.push(b' ');
            }
            output.extend_from_slice(text);
            self.mid_line = tag == b"P";
            if !self.mid_line {
                output.push(b'\n');
            }
        }
        self.unparsed.drain(..start);
    }
}

/// Leaves `files` positioned at the start of the last `lines` entries.
fn seek_to_tail(files: &mut VecDeque<File>, lines: u64) -> Result<()> {
    let (mut block, mut seen) = (vec![0; BLOCK], 0);
    for index in (0..files.len()).rev() {
        let mut end = files[index].metadata()?.len();
        while end > 0 {
            let start = end.saturating_sub(BLOCK as u64);
            let block = &mut block[..(end - start) as usize];
            files[index].read_exact_at(block, start)?;
            for newline in memchr::memrchr_iter(b'\n', block) {
                if seen == lines {
                    files[index].seek(SeekFrom::Start(start + newline as u64 + 1))?;
                    files.drain(..index);
                    return Ok(());
                }
                seen += 1;
            }
            end = start;
        }
    }
    Ok(())
}
