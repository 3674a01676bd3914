//! The agent's handle on one pod. It holds no state: each call goes to the supervisor or to the disk.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use rustix::io::Errno;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::{TcpSocket, TcpStream, UnixStream};

use crate::supervisor::Spawner;
use crate::wire::{self, Places, Reply, Request};
use crate::{Cgroup, ContainerSpec, Run, SandboxSpec, blocking, files, sys};

const STOP_PATIENCE: std::time::Duration = std::time::Duration::from_secs(5);
pub(crate) const WRITABLE_LAYER: &str = "upper";
pub(crate) const RECORD: &str = "run.json";

pub(crate) fn run_dir(disk: &Path, id: &str) -> PathBuf {
    disk.join(format!("run-{id}"))
}

#[derive(Clone)]
pub struct Pod(Arc<(Places, Arc<Spawner>)>);

impl Pod {
    pub(crate) fn new(disk: PathBuf, memory: PathBuf, cgroup: Cgroup, spawner: Arc<Spawner>) -> Self {
        Self(Arc::new((Places { disk, memory, cgroup }, spawner)))
    }

    /// The pod's folder on disk, which outlives a reboot.
    pub fn disk(&self) -> &Path {
        &self.0.0.disk
    }

    /// The pod's folder in memory.
    pub fn memory(&self) -> &Path {
        &self.0.0.memory
    }

    /// The pod's cgroup. Each running container has a child named after its ID.
    pub fn cgroup(&self) -> &Cgroup {
        &self.0.0.cgroup
    }

    /// The folder of one run, removed with it.
    pub fn run_dir(&self, id: &str) -> PathBuf {
        run_dir(self.disk(), id)
    }

    pub fn writable_layer(&self, id: &str) -> PathBuf {
        self.run_dir(id).join(WRITABLE_LAYER)
    }

    fn socket(&self) -> PathBuf {
        self.memory().join("socket")
    }

    /// Starts the supervisor and the pod's namespaces. Any earlier sandbox must have been stopped.
    pub async fn create(&self, spec: SandboxSpec) -> Result<Exits> {
        files::make_private_dir(self.memory())?;
        files::if_present(std::fs::remove_file(self.socket()))?;
        let listener = UnixListener::bind(self.socket()).context("creating the supervisor's socket")?;
        // Connected first, so that the supervisor finds either a request or a hang-up, and never waits for ever.
        let mut stream = UnixStream::connect(self.socket()).await?;
        self.0.1.spawn(listener.as_fd())?;
        drop(listener);
        let places = Places { disk: self.disk().into(), memory: self.memory().into(), cgroup: self.cgroup().clone() };
        exchange(&mut stream, &Request::Create(Box::new((places, spec)))).await?;
        Ok(Exits(stream))
    }

    /// Watches a sandbox that is already running, if there is one. Call [`Self::runs`] after this, to miss no exit.
    pub async fn reattach(&self) -> Option<Exits> {
        self.call(&Request::Watch).await.ok().map(|(stream, ..)| Exits(stream))
    }

    /// Every recorded run, oldest first. A record that a power cut left incomplete is skipped.
    pub fn runs(&self) -> Result<Vec<Run>> {
        let mut runs: Vec<Run> = Vec::new();
        for name in files::names_in(self.disk())?.iter().filter(|name| name.starts_with("run-")) {
            let path = self.disk().join(name).join(RECORD);
            let bytes =
                files::if_present(std::fs::read(&path)).with_context(|| format!("reading {}", path.display()))?;
            let states = serde_json::Deserializer::from_slice(bytes.as_deref().unwrap_or_default()).into_iter();
            runs.extend(states.map_while(Result::ok).last());
        }
        runs.sort_by_key(|run| (run.identity.attempt, run.started_at));
        Ok(runs)
    }

    async fn call(&self, request: &Request) -> Result<(UnixStream, Reply, Vec<OwnedFd>)> {
        let mut stream = UnixStream::connect(self.socket()).await.context("the pod's sandbox is not running")?;
        let (reply, fds) = exchange(&mut stream, request).await?;
        Ok((stream, reply, fds))
    }

    pub async fn network_namespace(&self) -> Result<OwnedFd> {
        self.call(&Request::Network).await?.2.pop().context("the supervisor sent no namespace")
    }

    /// Connects to a port on the pod's own loopback.
    pub async fn connect(&self, port: u16) -> Result<TcpStream> {
        let attempt = async |address: IpAddr| {
            let socket = self.call(&Request::Socket { ipv6: address.is_ipv6() }).await?.2.pop();
            let socket = TcpSocket::from_std_stream(socket.context("the supervisor sent no socket")?.into());
            anyhow::Ok(socket.connect((address, port).into()).await?)
        };
        match attempt(Ipv4Addr::LOCALHOST.into()).await {
            Err(first) => attempt(Ipv6Addr::LOCALHOST.into()).await.map_err(|_| first),
            connected => connected,
        }
    }

    /// The local ports of the pod's TCP connections that are being made or can still carry a reply.
    pub async fn ports_in_use(&self) -> Result<Vec<u16>> {
        // Established, SYN received, and closed by the peer only.
        const LIVE_STATES: [&str; 3] = ["01", "03", "08"];
        let tables = self.call(&Request::SocketTables).await?.2;
        let live_port = |row: &str| {
            let mut fields = row.split_whitespace();
            let (local, state) = (fields.nth(1)?, fields.nth(1)?);
            u16::from_str_radix(local.rsplit_once(':')?.1, 16).ok().filter(|_| LIVE_STATES.contains(&state))
        };
        blocking(move || {
            let tables = tables.into_iter().map(|table| io::read_to_string(std::fs::File::from(table)));
            Ok(tables.collect::<io::Result<String>>()?.lines().filter_map(live_port).collect())
        })
        .await
    }

    /// Sets sysctls, named as paths below `/proc/sys`, in the pod's namespaces.
    pub async fn set_sysctls(&self, sysctls: Vec<(String, String)>) -> Result<()> {
        self.call(&Request::Sysctls(sysctls)).await.map(drop)
    }

    /// Starts a container. If its process cannot start, the run has an exit that says why.
    pub async fn start(&self, spec: ContainerSpec) -> Result<Run> {
        match self.call(&Request::Start(Box::new(spec))).await?.1 {
            Reply::Run(run) => Ok(*run),
            other => Err(unexpected(&other)),
        }
    }

    /// Signals a container's first process. One that has exited is left alone.
    pub async fn signal(&self, id: &str, signal: i32) -> Result<()> {
        self.call(&Request::Signal { id: id.into(), signal }).await.map(drop)
    }

    /// Runs a command in a container, with the container's confinement. Dropping the [`Exec`] kills it.
    pub async fn exec(&self, id: &str, args: Vec<String>, stdin: bool, tty: bool) -> Result<(Exec, Attachment)> {
        let (stream, reply, fds) = self.call(&Request::Exec { id: id.into(), args, stdin, tty }).await?;
        Ok((Exec(stream), Attachment::new(&reply, fds)?))
    }

    pub async fn attach(&self, id: &str, stdin: bool) -> Result<Attachment> {
        let (_, reply, fds) = self.call(&Request::Attach { id: id.into(), stdin }).await?;
        Attachment::new(&reply, fds)
    }

    /// Tells when a container's log grows. `None` if the container is not running.
    pub async fn follow(&self, id: &str) -> Option<Growth> {
        self.call(&Request::Follow { id: id.into() }).await.ok().map(|(stream, ..)| Growth(stream))
    }

    /// Kills whatever runs and ends the sandbox. Records, logs and volumes stay.
    pub async fn stop(&self) -> Result<()> {
        if let Ok(mut stream) = UnixStream::connect(self.socket()).await {
            // The supervisor's answer is to exit. If it is held up by a launch, emptying the cgroup frees it.
            if tokio::time::timeout(STOP_PATIENCE, exchange(&mut stream, &Request::Stop)).await.is_err() {
                tracing::debug!("the supervisor in {} is slow to stop", self.memory().display());
            }
        }
        let cgroup = self.cgroup().clone();
        if cgroup.exists() { blocking(move || cgroup.destroy()).await } else { Ok(()) }
    }

    pub(crate) async fn remove_files(&self) -> Result<()> {
        let pod = self.clone();
        blocking(move || files::remove_tree(pod.memory()).and_then(|()| files::remove_tree(pod.disk()))).await
    }
}

async fn exchange(stream: &mut UnixStream, request: &Request) -> Result<(Reply, Vec<OwnedFd>)> {
    wire::send_async(stream, request).await.context("writing to the pod's supervisor")?;
    match wire::receive_async(stream).await.context("reading from the pod's supervisor")? {
        Some((Reply::Failed(why), _)) => Err(anyhow!(why)),
        Some(answer) => Ok(answer),
        None => bail!("the pod's supervisor has exited"),
    }
}

fn unexpected(reply: &Reply) -> anyhow::Error {
    anyhow!("the pod's supervisor gave an unexpected answer: {reply:?}")
}

/// The exits of a pod's containers.
pub struct Exits(UnixStream);

impl Exits {
    /// The next run to end, or `None` once the sandbox is gone. Not cancel-safe.
    pub async fn next(&mut self) -> Option<Run> {
        loop {
            match wire::receive_async(&mut self.0).await.ok()??.0 {
                Reply::Run(run) => return Some(*run),
                Reply::Warning(warning) => tracing::warn!("{warning}"),
                other => tracing::warn!("{}", unexpected(&other)),
            }
        }
    }
}

pub struct Growth(UnixStream);

impl Growth {
    /// Waits for more log. False once the container has exited and its log is complete.
    pub async fn wait(&mut self) -> bool {
        matches!(self.0.read(&mut [0; 512]).await, Ok(1..))
    }
}

pub struct Exec(UnixStream);

impl Exec {
    pub async fn exit_code(mut self) -> Result<i32> {
        match wire::receive_async(&mut self.0).await?.context("the pod stopped while the command ran")?.0 {
            Reply::Exited(code) => Ok(code),
            other => Err(unexpected(&other)),
        }
    }
}

/// The standard streams of a process. With a terminal, errors come on `stdout`.
pub struct Attachment {
    pub stdin: Option<Stream>,
    pub stdout: Stream,
    pub stderr: Option<Stream>,
}

impl Attachment {
    fn new(reply: &Reply, fds: Vec<OwnedFd>) -> Result<Self> {
        let &Reply::Streams { stdin, tty } = reply else { return Err(unexpected(reply)) };
        let mut fds = fds.into_iter();
        let mut next = || Stream::new(fds.next().context("the supervisor sent too few streams")?);
        let stdout = next()?;
        let stderr = (!tty).then(&mut next).transpose()?;
        Ok(Self { stdout, stderr, stdin: stdin.then(next).transpose()? })
    }
}

/// One end of a pipe, or a terminal's master side.
pub struct Stream(AsyncFd<OwnedFd>);

impl Stream {
    pub(crate) fn new(fd: OwnedFd) -> Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Self(sys::register(fd)?))
    }

    /// Zero means the end.
    pub async fn read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.async_io(Interest::READABLE, |fd| Ok(read_or_end(fd, buffer)?)).await
    }

    /// What can be read without waiting.
    pub fn read_now(&self, buffer: &mut [u8]) -> usize {
        read_or_end(self.0.get_ref(), buffer).unwrap_or(0)
    }

    pub async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.0.writable().await?;
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|fd| Ok(rustix::io::write(fd, bytes)?)) {
                bytes = &bytes[written?..];
            }
        }
        Ok(())
    }

    /// Sets the size of the terminal behind this stream.
    pub fn resize(&self, columns: u16, rows: u16) -> io::Result<()> {
        let size = rustix::termios::Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(rustix::termios::tcsetwinsize(&self.0, size)?)
    }
}

/// A terminal reports its end as EIO.
pub(crate) fn read_or_end(fd: &OwnedFd, buffer: &mut [u8]) -> rustix::io::Result<usize> {
    match rustix::io::read(fd, buffer) {
        Err(Errno::IO) => Ok(0),
        other => other,
    }
}
