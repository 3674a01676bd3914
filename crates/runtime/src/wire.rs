//! The protocol between the agent and a supervisor: one request a connection, as length-prefixed JSON with descriptors.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};

use crate::{Cgroup, ContainerSpec, Run, SandboxSpec};

const MAX_MESSAGE: usize = 64 << 20;
const DESCRIPTOR_SPACE: usize = rustix::cmsg_space!(ScmRights(4));

#[derive(Serialize, Deserialize)]
pub struct Places {
    pub disk: PathBuf,
    pub memory: PathBuf,
    pub cgroup: Cgroup,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Always the first request. The connection then serves as a `Watch`.
    Create(Box<(Places, SandboxSpec)>),
    /// Answered with `Done`, then a `Run` for each exit and a `Warning` for each trouble.
    Watch,
    /// Answered with the descriptor of the network namespace.
    Network,
    /// Answered with a TCP socket in the pod's network namespace.
    Socket {
        ipv6: bool,
    },
    /// Answered with the kernel's open tables of the pod's TCP sockets.
    SocketTables,
    Sysctls(Vec<(String, String)>),
    Start(Box<ContainerSpec>),
    Signal {
        id: String,
        signal: i32,
    },
    /// Answered with `Streams`, then `Exited`. Hanging up before that kills the command.
    Exec {
        id: String,
        args: Vec<String>,
        stdin: bool,
        tty: bool,
    },
    /// Answered with `Streams`.
    Attach {
        id: String,
        stdin: bool,
    },
    /// Answered with `Done`, then a byte whenever the log grows. It is closed when the container has exited.
    Follow {
        id: String,
    },
    Stop,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Failed(String),
    Warning(String),
    Run(Box<Run>),
    /// The descriptors are standard output, standard error unless `tty`, and standard input if `stdin`.
    Streams {
        stdin: bool,
        tty: bool,
    },
    Exited(i32),
}

pub type Received<T> = io::Result<Option<(T, Vec<OwnedFd>)>>;

fn frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 4];
    serde_json::to_writer(&mut bytes, message)?;
    let length = u32::try_from(bytes.len() - 4).map_err(io::Error::other)?;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    Ok(bytes)
}

fn body_for(header: [u8; 4]) -> io::Result<Vec<u8>> {
    match u32::from_le_bytes(header) as usize {
        length @ ..=MAX_MESSAGE => Ok(vec![0; length]),
        length => Err(io::Error::other(format!("a message of {length} bytes is over the limit of {MAX_MESSAGE}"))),
    }
}

fn receive_header(socket: BorrowedFd, header: &mut [u8; 4]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let got = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(header)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    Ok((got.bytes, fds))
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
    let bytes = frame(message)?;
    let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other("too many descriptors for one message"));
    }
    let sent = rustix::net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)?;
    socket.write_all(&bytes[sent..])
}

/// `None` means that the peer hung up between messages.
pub fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> Received<T> {
    let mut header = [0; 4];
    let (count @ 1.., fds) = receive_header(socket.as_fd(), &mut header)? else { return Ok(None) };
    socket.read_exact(&mut header[count..])?;
    let mut body = body_for(header)?;
    socket.read_exact(&mut body)?;
    Ok(Some((serde_json::from_slice(&body)?, fds)))
}

pub async fn send_async(socket: &mut tokio::net::UnixStream, request: &Request) -> io::Result<()> {
    socket.write_all(&frame(request)?).await
}

pub async fn receive_async(socket: &mut tokio::net::UnixStream) -> Received<Reply> {
    let mut header = [0; 4];
    let got = socket.async_io(Interest::READABLE, || receive_header(socket.as_fd(), &mut header)).await?;
    let (count @ 1.., fds) = got else { return Ok(None) };
    socket.read_exact(&mut header[count..]).await?;
    let mut body = body_for(header)?;
    socket.read_exact(&mut body).await?;
    Ok(Some((serde_json::from_slice(&body)?, fds)))
}
