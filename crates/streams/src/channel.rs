//! The node channel. The node dials and authenticates; then the two swap roles and speak HTTP/2, in which each CONNECT
//! stream is one connection to the node's API. Each stream has its own window, so a slow one holds up no other.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::Empty;
use hyper::client::conn::http2::SendRequest;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use skeg_api::{ApiError, ApiResult};
use skeg_client::{Endpoint, Https, backoff};
use skeg_node::Node;
use tokio::time::Instant;

use crate::web::{self, Io};
use crate::{agent, drain};

pub const PATH: &str = "/skeg/v1/channel";
pub const PROTOCOL: &str = "skeg-channel";

const STREAM_WINDOW: u32 = 1 << 20;
const MOST_STREAMS: u32 = 2000;
/// Room for every stream to be stalled at once.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * MOST_STREAMS;
const FRAME_SIZE: u32 = 128 << 10;
/// A silent peer is pinged after this long, and dropped after as long again.
const SILENCE: Duration = Duration::from_secs(15);
const FIRST_RETRY: Duration = Duration::from_millis(20);
const LONGEST_RETRY: Duration = Duration::from_secs(1);
const SERVER_LIST_CHECK: Duration = Duration::from_secs(10);

/// The server's end.
#[derive(Clone)]
pub struct Channel(SendRequest<Empty<Bytes>>);

impl Channel {
    /// The future ends when the channel does.
    pub async fn open(io: Box<dyn Io>) -> hyper::Result<(Self, impl Future<Output = hyper::Result<()>>)> {
        let mut builder = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
        builder
            .timer(TokioTimer::new())
            .keep_alive_interval(SILENCE)
            .keep_alive_timeout(SILENCE)
            .keep_alive_while_idle(true);
        builder
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(FRAME_SIZE);
        builder.handshake(TokioIo::new(io)).await.map(|(sender, connection)| (Self(sender), connection))
    }

    pub async fn dial(mut self) -> ApiResult<Box<dyn Io>> {
        let request = http::Request::connect("node:0").body(Empty::new()).map_err(web::internal)?;
        let response = self.0.send_request(request).await.map_err(ApiError::unavailable)?;
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await.map_err(ApiError::unavailable)?)))
    }
}

/// Keeps a channel open from this node to each of its servers.
pub async fn connect(node: Arc<Node>, https: Arc<Https>) {
    drain::install(&node, drain::Server::Remote(https.clone()));
    loop {
        let servers = https.endpoint().servers.clone();
        let channels = futures_util::future::join_all(servers.iter().map(|server| keep_open(&node, &https, server)));
        let list_changed = async {
            while https.endpoint().servers == servers {
                tokio::time::sleep(SERVER_LIST_CHECK).await;
            }
        };
        tokio::select! { _ = channels, if !servers.is_empty() => {}, () = list_changed => {} }
    }
}

async fn keep_open(node: &Arc<Node>, https: &Https, server: &http::Uri) {
    let mut failures = 0;
    loop {
        let (began, endpoint) =
            (Instant::now(), Endpoint { servers: vec![server.clone()], ..(*https.endpoint()).clone() });
        let problem = match Https::new(endpoint).upgrade(PATH, PROTOCOL).await {
            Ok(io) => serve(node.clone(), Box::new(io))
                .await
                .map_or_else(|error| error.to_string(), |()| "it was closed".into()),
            Err(error) => error.to_string(),
        };
        failures = if began.elapsed() > SILENCE { 1 } else { failures + 1 };
        if failures == 10 {
            tracing::warn!("no channel to {server}, so logs and exec cannot reach this node through it: {problem}");
        }
        tokio::time::sleep(backoff(failures, FIRST_RETRY, LONGEST_RETRY)).await;
    }
}

async fn serve(node: Arc<Node>, io: Box<dyn Io>) -> hyper::Result<()> {
    let service = hyper::service::service_fn(move |request| {
        let node = node.clone();
        tokio::spawn(async move {
            match hyper::upgrade::on(request).await {
                Ok(stream) => agent::serve(node, Box::new(TokioIo::new(stream))).await,
                Err(error) => tracing::debug!("a stream of the channel did not open: {error}"),
            }
        });
        std::future::ready(Ok::<_, Infallible>(http::Response::new(Empty::<Bytes>::new())))
    });
    let mut builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .keep_alive_interval(SILENCE * 2)
        .keep_alive_timeout(SILENCE)
        .max_concurrent_streams(MOST_STREAMS);
    builder
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME_SIZE);
    builder.serve_connection(TokioIo::new(io), service).await
}
