//! Where logs are kept, which is where log collectors look, and termination messages.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use skeg_api::Object;
use skeg_api::core::Pod;
use skeg_runtime::logs::{LogReader, Options};
use skeg_runtime::{Cause, Identity, Run, files};

use crate::launch::TERMINATION_FILE;

pub const POD_LOGS: &str = "/var/log/pods";
const CONTAINER_LINKS: &str = "/var/log/containers";
const LONGEST_NAME: usize = 255;
const MESSAGE_BYTES: usize = 4096;
const MESSAGE_BYTES_A_POD: usize = 12 << 10;
const LOG_TAIL_LINES: u64 = 80;
const LOG_TAIL_BYTES: usize = 2048;

pub fn dir(pod: &Pod) -> PathBuf {
    let room = LONGEST_NAME.saturating_sub(pod.namespace().len() + pod.uid().len() + 2);
    let name = &pod.name()[..pod.name().floor_char_boundary(room)];
    Path::new(POD_LOGS).join(format!("{}_{name}_{}", pod.namespace(), pod.uid()))
}

pub fn path(pod: &Pod, container: &str, attempt: u32) -> PathBuf {
    dir(pod).join(container).join(format!("{attempt}.log"))
}

/// `POD_NAMESPACE_CONTAINER-ID.log`
fn link_path(run: &Identity) -> Option<PathBuf> {
    let mut parts = run.log.parent()?.parent()?.file_name()?.to_str()?.split('_');
    let (namespace, pod) = (parts.next()?, parts.next()?);
    let name = format!("{pod}_{namespace}_{}-{}.log", run.name, run.id);
    (name.len() <= LONGEST_NAME).then(|| Path::new(CONTAINER_LINKS).join(name))
}

pub fn link(run: &Identity) -> Result<()> {
    let Some(path) = link_path(run) else { return Ok(()) };
    std::fs::create_dir_all(CONTAINER_LINKS)?;
    std::os::unix::fs::symlink(&run.log, &path).with_context(|| format!("creating {}", path.display()))
}

pub fn remove(run: &Identity) -> Result<()> {
    if let Some(link) = link_path(run) {
        files::if_present(std::fs::remove_file(link))?;
    }
    if run.log.is_absolute() { skeg_runtime::logs::remove(&run.log) } else { Ok(()) }
}

/// Fills in the message of a run that has exited.
pub fn add_termination_message(sandbox: &skeg_runtime::Pod, pod: &Pod, run: &mut Run) -> Result<()> {
    let Some(exit) = run.exit.as_mut().filter(|exit| exit.cause != Cause::NeverStarted) else { return Ok(()) };
    let spec = pod.spec();
    let mut room =
        MESSAGE_BYTES.min(MESSAGE_BYTES_A_POD / (spec.init_containers().len() + spec.containers().len()).max(1));
    let mut message = Vec::new();
    if let Some(mut file) = files::if_present(File::open(sandbox.run_dir(&run.identity.id).join(TERMINATION_FILE)))? {
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(room as u64)))?;
        file.take(room as u64).read_to_end(&mut message)?;
    }
    let container = spec.all_containers().find(|container| container.name() == run.identity.name);
    if message.is_empty()
        && exit.code != 0
        && container.is_some_and(|c| c.termination_message_policy() == "FallbackToLogsOnError")
    {
        let mut log =
            LogReader::open(&run.identity.log, Options { tail_lines: Some(LOG_TAIL_LINES), ..Options::default() })?;
        while let piece @ [_, ..] = log.read()?.as_slice() {
            message.extend(piece);
        }
        room = room.min(LOG_TAIL_BYTES);
    }
    exit.message = String::from_utf8_lossy(&message[message.len().saturating_sub(room)..]).into_owned();
    Ok(())
}
