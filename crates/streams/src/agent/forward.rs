//! Port-forward: over SPDY, over SPDY inside a WebSocket, and over a WebSocket's own channels.

use std::collections::HashMap;

use anyhow::{Context, Result};
use bytes::Bytes;
use skeg_api::{ApiError, ApiResult, Object};
use skeg_node::Snapshot;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::web::{self, CHUNK, Io, Query, Request, Response};
use crate::wire::{self, BACKLOG, Channels, spdy, websocket};

const OVER_SPDY: &str = "portforward.k8s.io";
const TUNNELLED: &str = "SPDY/3.1+portforward.k8s.io";
const OVER_CHANNELS: [&str; 3] = ["v4.channel.k8s.io", "v4.base64.channel.k8s.io", ""];
const MOST_UNPAIRED: usize = 1024;
/// Each port takes two of a WebSocket's channels.
const MOST_PORTS: usize = 100;

pub fn serve(pod: Snapshot, query: &Query, mut request: Request) -> ApiResult<Response> {
    if !websocket::is_requested(&request) {
        return spdy::accept(&mut request, &[OVER_SPDY], |io, _| over_spdy(pod, io));
    }
    if web::tokens(request.headers(), "sec-websocket-protocol").any(|offer| offer == TUNNELLED) {
        return websocket::accept(&mut request, &[TUNNELLED], |socket, _| over_spdy(pod, websocket::tunnel(socket)));
    }
    let ports =
        query.all("ports").flat_map(|list| list.split(',')).map(|port| port.parse().ok().filter(|port| *port > 0));
    let ports = ports.collect::<Option<Vec<u16>>>().filter(|ports| (1..=MOST_PORTS).contains(&ports.len()));
    let ports =
        ports.ok_or_else(|| ApiError::bad_request(format_args!("ports must list 1 to {MOST_PORTS} port numbers")))?;
    websocket::accept(&mut request, &OVER_CHANNELS, async move |socket, protocol| {
        let (channels, ends) = wire::channels();
        tokio::join!(websocket::carry_channels(socket, protocol, ends), over_channels(&pod, &ports, channels));
    })
}

/// Carries one connection until the pod's side ends it.
async fn forward<Sent: Future<Output = Result<()>>>(
    pod: &Snapshot,
    port: u16,
    mut incoming: mpsc::Receiver<Bytes>,
    send: impl Fn(Bytes) -> Sent,
) -> Result<()> {
    let carry = async {
        let mut connection =
            pod.sandbox.connect(port).await.context("failed to connect to localhost inside the pod")?;
        connection.set_nodelay(true)?;
        let (mut reader, mut writer) = connection.split();
        let upload = async move {
            // If the pod stops reading, what it has already sent still counts.
            while let Some(chunk) = incoming.recv().await
                && writer.write_all(&chunk).await.is_ok()
            {}
            drop((incoming, writer.shutdown().await));
            std::future::pending().await
        };
        let download = async {
            let mut buffer = vec![0; CHUNK];
            loop {
                match reader.read(&mut buffer).await {
                    Ok(count @ 1..) => send(Bytes::copy_from_slice(&buffer[..count])).await?,
                    // A reset concerns one connection. Reported as an error, it would end kubectl's whole session.
                    _ => return anyhow::Ok(()),
                }
            }
        };
        tokio::select! { outcome = download => outcome, never = upload => never }
    };
    carry.await.with_context(|| format!("error forwarding port {port} to pod {}", pod.pod.name()))
}

async fn over_spdy(pod: Snapshot, io: Box<dyn Io>) {
    let (mut opened, mut unpaired) = (spdy::serve(io), HashMap::new());
    while let Some(stream) = opened.recv().await.filter(|_| unpaired.len() < MOST_UNPAIRED) {
        let request = stream.headers.get("requestid").cloned().unwrap_or_default();
        let Some(other) = unpaired.remove(&request) else {
            unpaired.insert(request, stream);
            continue;
        };
        let is_data = stream.headers.get("streamtype").is_some_and(|kind| kind == "data");
        let ((data, errors), pod) = (if is_data { (stream, other) } else { (other, stream) }, pod.clone());
        tokio::spawn(async move {
            forward_pair(&pod, data, errors)
                .await
                .unwrap_or_else(|error| tracing::debug!("a stream was cut: {error:#}"));
        });
    }
}

async fn forward_pair(pod: &Snapshot, data: spdy::Stream, errors: spdy::Stream) -> Result<()> {
    let port = data.headers.get("port").and_then(|port| port.parse().ok()).context("the stream names no port");
    let writer = &data.writer;
    let outcome = tokio::select! {
        outcome = async { forward(pod, port?, data.incoming, |chunk| async move { writer.write(&chunk).await }).await } => outcome,
        () = writer.abandoned() => Ok(()),
    };
    match outcome {
        Ok(()) => writer.finish().await?,
        Err(error) => {
            errors.writer.write(format!("{error:#}").as_bytes()).await?;
            writer.reset().await?;
        }
    }
    errors.writer.finish().await
}

async fn over_channels(pod: &Snapshot, ports: &[u16], Channels { mut incoming, outgoing }: Channels) {
    let (inputs, queues): (Vec<_>, Vec<_>) = ports.iter().map(|_| mpsc::channel(BACKLOG)).unzip();
    let outgoing = &outgoing;
    let forwards = ports.iter().zip(queues).zip((0u8..).step_by(2)).map(|((&port, queue), data)| async move {
        for channel in [data, data + 1] {
            outgoing.send((channel, Bytes::copy_from_slice(&port.to_le_bytes()))).await?;
        }
        if let Err(error) =
            forward(pod, port, queue, |chunk| async move { Ok(outgoing.send((data, chunk)).await?) }).await
        {
            outgoing.send((data + 1, format!("{error:#}").into())).await?;
        }
        anyhow::Ok(())
    });
    let forwards: Vec<_> = forwards.collect();
    let dispatch = async {
        while let Some((channel, chunk)) = incoming.recv().await {
            if let Some((input, chunk)) = inputs.get(usize::from(channel / 2)).zip(chunk) {
                // Input for a connection that has ended has nowhere to go.
                input.send(chunk).await.ok();
            }
        }
    };
    tokio::select! { _ = futures_util::future::join_all(forwards) => {}, () = dispatch => {} }
}
