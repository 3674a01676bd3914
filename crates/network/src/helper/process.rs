//! The unprivileged process's side.

use std::ffi::CString;
use std::io;
use std::os::fd::AsFd;

use parking_lot::RwLock;
use rustix::process::{Gid, Resource, Rlimit, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use super::Message;
use crate::config::Ranges;
use crate::{dns, ingress};

const NOBODY: u32 = 65534;

/// What a process serves from. The agent names each entry, to replace or remove it later.
pub trait Model: Default {
    type Entry: DeserializeOwned;

    fn set(&mut self, name: String, entry: Option<Self::Entry>);
}

/// If this process was started as skeg's DNS server or ingress, serves as that and never returns.
/// Call it before any thread starts.
pub fn run_helper_if_asked() {
    let arguments: Vec<String> = std::env::args_os().map(|argument| argument.to_string_lossy().into()).collect();
    let [program, greeting, pods, services] = &arguments[..] else { return };
    let (Ok(pods), Ok(services)) = (pods.parse(), services.parse()) else { return };
    let outcome = match program.as_str() {
        dns::PROGRAM => confine(program, NOBODY, CapabilitySet::empty())
            .and_then(|()| dns::serve(greeting, Ranges { pods, services })),
        ingress::PROGRAM => {
            confine(program, ingress::GROUP, CapabilitySet::NET_BIND_SERVICE).and_then(|()| ingress::serve(greeting))
        }
        _ => return,
    };
    if let Err(error) = &outcome {
        eprintln!("{program}: {error}");
    }
    std::process::exit(outcome.is_err().into());
}

fn confine(name: &str, group: u32, kept: CapabilitySet) -> io::Result<()> {
    // Ctrl-C in the agent's terminal must not reach it.
    rustix::process::setsid()?;
    thread::set_name(&CString::new(name)?)?;
    let files = rustix::process::getrlimit(Resource::Nofile);
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    let (user, group) = (Uid::from_raw(NOBODY), Gid::from_raw(group));
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(user, user, user)?;
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() },
    )?;
    Ok(thread::set_no_new_privs(true)?)
}

/// Keeps the model current, calling `changed` after each burst of news. It is `None` until the first agent has told
/// all. Returns when an agent of another build wants this process gone.
pub async fn follow_agent<M: Model>(greeting: &str, model: &RwLock<Option<M>>, changed: impl Fn()) -> io::Result<()> {
    let listener = std::os::unix::net::UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    loop {
        let (stream, _) = listener.accept().await?;
        if let Ok(Session::Replaced) = listen(stream, greeting, model, &changed).await {
            return Ok(());
        }
    }
}

enum Session {
    Ended,
    Replaced,
}

async fn listen<M: Model>(
    stream: UnixStream,
    greeting: &str,
    model: &RwLock<Option<M>>,
    changed: impl Fn(),
) -> io::Result<Session> {
    let mut lines = BufReader::new(stream).lines();
    let mut draft = Some(M::default());
    while let Some(line) = lines.next_line().await? {
        match serde_json::from_str(&line)? {
            Message::Hello(expected) if expected != greeting => return Ok(Session::Replaced),
            Message::Hello(_) => {}
            Message::Set(name, entry) => match (&mut draft, &mut *model.write()) {
                (Some(target), _) | (None, Some(target)) => target.set(name, entry),
                (None, None) => {}
            },
            Message::Synced => *model.write() = draft.take(),
            Message::Confirm => lines.get_mut().write_u8(0).await?,
        }
        if draft.is_none() && lines.get_ref().buffer().is_empty() {
            changed();
        }
    }
    Ok(Session::Ended)
}
