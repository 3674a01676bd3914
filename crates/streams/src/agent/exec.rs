//! `exec` and `attach`: Kubernetes' remote command protocol, versions 1 to 5.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use skeg_api::{ApiError, ApiResult, Object, Reason, Value, value};
use skeg_client::Task;
use skeg_node::Snapshot;
use skeg_runtime::{Attachment, Stream};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use crate::web::{self, CHUNK, Io, Query, Request, Response};
use crate::wire::{self, Channels, Ends, spdy, websocket};

const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
/// SPDY's names for those channels.
const STREAM_TYPES: [&str; 5] = ["stdin", "stdout", "stderr", "error", "resize"];

const OVER_WEBSOCKET: [&str; 6] = [
    "v5.channel.k8s.io",
    "v4.channel.k8s.io",
    "v4.base64.channel.k8s.io",
    "channel.k8s.io",
    "base64.channel.k8s.io",
    "",
];
const OVER_SPDY: [&str; 4] = ["v4.channel.k8s.io", "v3.channel.k8s.io", "v2.channel.k8s.io", "channel.k8s.io"];

const STREAM_CREATION: Duration = Duration::from_secs(30);
/// After a command has exited, something that it started may still hold its output open. This much silence ends it.
const LINGER: Duration = Duration::from_millis(500);

struct Session {
    sandbox: skeg_runtime::Pod,
    id: String,
    /// `None` to attach.
    command: Option<Vec<String>>,
    stdin: bool,
    stdout: bool,
    stderr: bool,
    tty: bool,
    /// Whether the end of the client's input is passed on to the process. If not, it ends the session.
    passes_end_of_input: bool,
}

pub fn serve(
    snapshot: Snapshot,
    container: &str,
    query: &Query,
    is_exec: bool,
    mut request: Request,
) -> ApiResult<Response> {
    let run = snapshot.runs.iter().find(|run| run.identity.name == container && run.exit.is_none());
    let missing = || match snapshot.pod.is_finished() {
        true => ApiError::bad_request(format_args!(
            "the pod {} has completed; its phase is {}",
            snapshot.pod.name(),
            snapshot.pod.status().phase()
        )),
        false => ApiError::new(Reason::NotFound, format_args!("container not found ({container:?})")),
    };
    let spec = snapshot.pod.spec().all_containers().find(|spec| spec.name() == container).ok_or_else(missing)?;
    let tty = query.flag("tty");
    let session = Session {
        id: run.ok_or_else(missing)?.identity.id.clone(),
        command: is_exec.then(|| query.all("command").map(str::to_owned).collect()),
        stdin: query.flag("stdin"),
        stdout: query.flag("stdout"),
        stderr: query.flag("stderr") && !tty,
        tty,
        passes_end_of_input: is_exec || spec.stdin_once() && !spec.tty(),
        sandbox: snapshot.sandbox.clone(),
    };
    if !(session.stdin || session.stdout || session.stderr) {
        return Err(ApiError::bad_request("you must specify at least 1 of stdin, stdout, stderr"));
    }
    if session.command.as_ref().is_some_and(Vec::is_empty) {
        return Err(ApiError::bad_request("you must specify at least one command"));
    }
    let (channels, ends) = wire::channels();
    if websocket::is_requested(&request) {
        return websocket::accept(&mut request, &OVER_WEBSOCKET, async move |socket, protocol| {
            // An empty first message tells the client that the connection is up.
            let first = [(session.stdout, STDOUT), (session.stderr, STDERR)].into_iter().find(|(wanted, _)| *wanted);
            if channels.outgoing.send((first.map_or(STATUS, |(_, channel)| channel), Bytes::new())).await.is_ok() {
                tokio::join!(websocket::carry_channels(socket, protocol, ends), session.run(channels, protocol));
            }
        });
    }
    spdy::accept(&mut request, &OVER_SPDY, async move |io, protocol| {
        let resizes = session.tty && protocol >= "v3";
        let expected =
            1 + [session.stdin, session.stdout, session.stderr, resizes].iter().filter(|wanted| **wanted).count();
        match timeout(STREAM_CREATION, gather(io, expected)).await {
            Ok(Some(streams)) => drop(tokio::join!(carry_over_spdy(streams, ends), session.run(channels, protocol))),
            _ => tracing::debug!("a client did not open the streams that it asked for"),
        }
    })
}

async fn gather(io: Box<dyn Io>, expected: usize) -> Option<HashMap<u8, spdy::Stream>> {
    let (mut opened, mut streams) = (spdy::serve(io), HashMap::new());
    while streams.len() < expected {
        let stream = opened.recv().await?;
        let channel =
            STREAM_TYPES.iter().position(|kind| stream.headers.get("streamtype").is_some_and(|named| named == kind))?;
        streams.insert(channel as u8, stream);
    }
    Some(streams)
}

async fn carry_over_spdy(streams: HashMap<u8, spdy::Stream>, Ends { incoming, mut outgoing }: Ends) {
    let (mut writers, mut readers) = (HashMap::new(), Vec::new());
    for (channel, spdy::Stream { incoming: mut data, writer, .. }) in streams {
        writers.insert(channel, writer);
        let incoming = incoming.clone();
        readers.push(Task::spawn(async move {
            loop {
                let chunk = data.recv().await;
                let is_end = chunk.is_none();
                if incoming.send((channel, chunk)).await.is_err() || is_end {
                    return;
                }
            }
        }));
    }
    let write = async {
        while let Some((channel, data)) = outgoing.recv().await {
            writers.get(&channel).context("the client opened no such stream")?.write(&data).await?;
        }
        futures_util::future::try_join_all(writers.values().map(spdy::Writer::finish)).await.map(drop)
    };
    let Some(status) = writers.get(&STATUS) else { return };
    tokio::select! {
        outcome = write => outcome.unwrap_or_else(|error| tracing::debug!("a stream was cut: {error:#}")),
        () = status.abandoned() => {}
    }
}

impl Session {
    async fn run(self, Channels { incoming, outgoing }: Channels, protocol: &str) {
        let status = match self.converse(incoming, &outgoing).await {
            Ok(0) => value!({"metadata": {}, "status": "Success"}),
            Ok(code) => value!({
                "metadata": {},
                "status": "Failure",
                "reason": "NonZeroExitCode",
                "message": format!("command terminated with non-zero exit code: {code}"),
                "details": {"causes": [{"reason": "ExitCode", "message": code.to_string()}]},
            }),
            Err(error) => web::internal(error.context("error executing command in container")).to_status(),
        };
        let report = if protocol >= "v4" { status.to_json() } else { status["message"].str().into() };
        if !report.is_empty() && outgoing.send((STATUS, report.into())).await.is_err() {
            tracing::debug!("a client left before its command ended");
        }
    }

    async fn converse(
        &self,
        incoming: mpsc::Receiver<(u8, Option<Bytes>)>,
        outgoing: &mpsc::Sender<(u8, Bytes)>,
    ) -> Result<i32> {
        let (command, Attachment { stdin, stdout, stderr }) = match self.command.clone() {
            Some(args) => {
                self.sandbox.exec(&self.id, args, self.stdin, self.tty).await.map(|(c, streams)| (Some(c), streams))?
            }
            None => (None, self.sandbox.attach(&self.id, self.stdin).await?),
        };
        let (is_terminal, exited) = (stderr.is_none(), watch::Sender::new(false));
        let wait = async {
            let Some(command) = command else { return Ok(0) };
            let code = command.exit_code().await;
            exited.send_replace(true);
            code
        };
        let errors = async {
            match &stderr {
                Some(stderr) => pump(stderr, self.stderr.then_some(STDERR), outgoing, &exited).await,
                None => Ok(()),
            }
        };
        let output =
            async { tokio::try_join!(wait, pump(&stdout, self.stdout.then_some(STDOUT), outgoing, &exited), errors) };
        tokio::select! {
            outcome = output => outcome.map(|(code, ..)| code),
            () = self.feed(incoming, stdin, is_terminal) => Ok(0),
            () = outgoing.closed() => Ok(0),
        }
    }

    /// Passes input on. It returns when the session should end.
    async fn feed(
        &self,
        mut incoming: mpsc::Receiver<(u8, Option<Bytes>)>,
        mut stdin: Option<Stream>,
        is_terminal: bool,
    ) {
        const END_OF_TRANSMISSION: &[u8] = &[4];
        while let Some(event) = incoming.recv().await {
            let Some(stream) = &stdin else { continue };
            let outcome = match event {
                (STDIN, _) if !self.stdin => Ok(()),
                (STDIN, Some(data)) => stream.write_all(&data).await,
                (STDIN, None) if !self.passes_end_of_input => return,
                (STDIN, None) if is_terminal => stream.write_all(END_OF_TRANSMISSION).await,
                (STDIN, None) => Err(std::io::ErrorKind::UnexpectedEof.into()),
                (RESIZE, Some(data)) if is_terminal => resize(stream, &data),
                _ => Ok(()),
            };
            if outcome.is_err() {
                stdin = None;
            }
        }
    }
}

fn resize(terminal: &Stream, message: &[u8]) -> std::io::Result<()> {
    let size = message.trim_ascii().rsplit(|byte| *byte == b'\n').next().and_then(|json| Value::from_json(json).ok());
    let Some(size) = size else { return Ok(()) };
    let side = |upper: &str, lower: &str| u16::try_from(size[upper].int().max(size[lower].int())).unwrap_or(u16::MAX);
    terminal.resize(side("Width", "width"), side("Height", "height"))
}

/// Sends one output to the client, or discards it if it has no channel.
async fn pump(
    source: &Stream,
    channel: Option<u8>,
    outgoing: &mpsc::Sender<(u8, Bytes)>,
    exited: &watch::Sender<bool>,
) -> Result<()> {
    let (mut buffer, mut exited) = (vec![0; CHUNK], exited.subscribe());
    loop {
        let silence = async {
            if exited.wait_for(|exited| *exited).await.is_ok() {
                tokio::time::sleep(LINGER).await;
            }
        };
        let count = tokio::select! { biased; count = source.read(&mut buffer) => count?, () = silence => 0 };
        match channel {
            _ if count == 0 => return Ok(()),
            Some(channel) => outgoing.send((channel, Bytes::copy_from_slice(&buffer[..count]))).await?,
            None => {}
        }
    }
}
