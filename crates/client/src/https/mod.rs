//! The API over one HTTP/2 connection, which is made on demand to whichever server answers.

pub mod wire;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderValue, StatusCode, Uri, header};
use http_body_util::Full;
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
    upgrade::Upgraded,
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use rustls::{ClientConfig, pki_types::ServerName};
use skeg_api::{Api, ApiError, ApiResult, Request, Value, Verb, WatchStream};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};
pub use wire::{escaped, path_of};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A little over the server's own limit on a request.
const CALL_TIMEOUT: Duration = Duration::from_secs(65);
const PING_INTERVAL: Duration = Duration::from_secs(3);
const PING_TIMEOUT: Duration = Duration::from_secs(4);

type Outgoing = http::Request<Full<Bytes>>;

/// Where the API is, and who asks.
#[derive(Clone)]
pub struct Endpoint {
    /// URLs of servers of one cluster, such as `https://10.0.0.1:6443`.
    pub servers: Vec<Uri>,
    /// Holds the trusted authority and any client certificate; see [`crate::tls_config`].
    pub tls: Arc<ClientConfig>,
    /// The name to expect in the server's certificate, if not the URL's.
    pub server_name: Option<String>,
    pub bearer_token: Option<String>,
}

impl Endpoint {
    pub fn new(server: Uri, tls: Arc<ClientConfig>) -> Self {
        Self { servers: vec![server], tls, server_name: None, bearer_token: None }
    }
}

pub struct Https {
    endpoint: Mutex<Arc<Endpoint>>,
    connection: tokio::sync::Mutex<Option<Connection>>,
    /// The server that last answered.
    preferred: AtomicUsize,
}

#[derive(Clone)]
struct Connection {
    sender: http2::SendRequest<Full<Bytes>>,
    server: Uri,
    endpoint: Arc<Endpoint>,
}

impl Https {
    pub fn new(endpoint: Endpoint) -> Arc<Self> {
        Arc::new(Self { endpoint: Mutex::new(endpoint.into()), connection: None.into(), preferred: 0.into() })
    }

    pub fn endpoint(&self) -> Arc<Endpoint> {
        self.endpoint.lock().clone()
    }

    /// Takes a renewed certificate or a new list of servers. Open watches go on over the old connection.
    pub fn set_endpoint(&self, endpoint: Endpoint) {
        *self.endpoint.lock() = endpoint.into();
    }

    /// Sends a request whose URI is a path, and gives the reply unless it is an error.
    pub async fn send(&self, mut request: Outgoing) -> ApiResult<http::Response<Incoming>> {
        let Connection { mut sender, server, endpoint } = self.connection().await?;
        let url = format!("{}{}", server.to_string().trim_end_matches('/'), request.uri());
        *request.uri_mut() = url.parse().map_err(ApiError::bad_request)?;
        identify(&mut request, &endpoint)?;
        let response = sender.send_request(request).await.map_err(wire::cut_short)?;
        if response.status().as_u16() < 400 { Ok(response) } else { Err(wire::refusal(response).await) }
    }

    /// The body at a path, such as a pod's log.
    pub async fn get_bytes(&self, path: &str) -> ApiResult<Bytes> {
        self.exchange(&Verb::Get, path).await
    }

    /// Whether a GET of this path succeeds or redirects. The body is not read.
    pub async fn status_at(&self, path: &str) -> ApiResult<()> {
        self.send(wire::encode(&Verb::Get, path)?).await.map(drop)
    }

    /// Opens a connection of its own, asks at `path` to switch it to `protocol`, and gives the raw stream.
    pub async fn upgrade(&self, path: &str, protocol: &str) -> ApiResult<TokioIo<Upgraded>> {
        let endpoint = self.endpoint();
        let (stream, server) = self.dial(&endpoint, b"http/1.1").await?;
        let mut request = http::Request::get(format!("{}{path}", server.path().trim_end_matches('/')))
            .header(header::HOST, server.authority().map_or("", |authority| authority.as_str()))
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, protocol)
            .body(Full::default())
            .map_err(ApiError::bad_request)?;
        identify(&mut request, &endpoint)?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(wire::cut_short)?;
        tokio::spawn(serve(connection.with_upgrades()));
        let response = within_limit(async { sender.send_request(request).await.map_err(wire::cut_short) }).await?;
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(wire::refusal(response).await);
        }
        hyper::upgrade::on(response).await.map(TokioIo::new).map_err(wire::cut_short)
    }

    async fn exchange(&self, verb: &Verb, path: &str) -> ApiResult<Bytes> {
        within_limit(async { wire::read_body(self.send(wire::encode(verb, path)?).await?.into_body()).await }).await
    }

    async fn connection(&self) -> ApiResult<Connection> {
        let mut current = self.connection.lock().await;
        let endpoint = self.endpoint();
        match &*current {
            Some(open) if !open.sender.is_closed() && Arc::ptr_eq(&open.endpoint, &endpoint) => return Ok(open.clone()),
            // A server whose connection broke may be dead, and trying it first would cost a timeout.
            Some(open) if open.sender.is_closed() => {
                self.preferred.fetch_add(1, Ordering::Relaxed);
                *current = None;
            }
            _ => *current = None,
        }
        let (stream, server) = self.dial(&endpoint, b"h2").await?;
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .handshake(TokioIo::new(stream))
            .await
            .map_err(wire::cut_short)?;
        tokio::spawn(serve(connection));
        Ok(current.insert(Connection { sender, server, endpoint }).clone())
    }

    async fn dial(&self, endpoint: &Endpoint, protocol: &[u8]) -> ApiResult<(TlsStream<TcpStream>, Uri)> {
        let servers = endpoint.servers.iter().enumerate().cycle();
        let mut problems = Vec::new();
        for (at, server) in servers.skip(self.preferred.load(Ordering::Relaxed)).take(endpoint.servers.len()) {
            match timeout(CONNECT_TIMEOUT, shake_hands(endpoint, server, protocol)).await {
                Ok(Ok(stream)) => {
                    self.preferred.store(at, Ordering::Relaxed);
                    return Ok((stream, server.clone()));
                }
                Ok(Err(error)) => problems.push(format!("{server}: {error}")),
                Err(_) => problems.push(format!("{server}: no answer in {CONNECT_TIMEOUT:?}")),
            }
        }
        Err(ApiError::unavailable(format!("cannot reach the API server: {}", problems.join("; "))))
    }
}

async fn shake_hands(endpoint: &Endpoint, server: &Uri, protocol: &[u8]) -> io::Result<TlsStream<TcpStream>> {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    let name = ServerName::try_from(endpoint.server_name.as_deref().unwrap_or(host).to_owned());
    let stream = TcpStream::connect((host, server.port_u16().unwrap_or(443))).await?;
    stream.set_nodelay(true)?;
    let mut tls = ClientConfig::clone(&endpoint.tls);
    tls.alpn_protocols = vec![protocol.to_vec()];
    TlsConnector::from(Arc::new(tls)).connect(name.map_err(io::Error::other)?, stream).await
}

async fn serve(connection: impl Future<Output = hyper::Result<()>>) {
    if let Err(error) = connection.await {
        tracing::debug!("a connection to the API server ended: {error}");
    }
}

async fn within_limit<T>(call: impl Future<Output = ApiResult<T>>) -> ApiResult<T> {
    let late = |_| ApiError::unavailable(format!("the server did not answer in {CALL_TIMEOUT:?}"));
    timeout(CALL_TIMEOUT, call).await.map_err(late)?
}

fn identify(request: &mut Outgoing, endpoint: &Endpoint) -> ApiResult<()> {
    let headers = request.headers_mut();
    headers.insert(header::USER_AGENT, HeaderValue::from_static(concat!("skeg/", env!("CARGO_PKG_VERSION"))));
    if let Some(token) = &endpoint.bearer_token {
        let mut value = HeaderValue::try_from(format!("Bearer {token}"))
            .map_err(|_| ApiError::bad_request("the bearer token has a character that a header cannot carry"))?;
        value.set_sensitive(true);
        headers.insert(header::AUTHORIZATION, value);
    }
    Ok(())
}

impl Api for Https {
    fn call(&self, request: Request) -> BoxFuture<'_, ApiResult<Value>> {
        Box::pin(async move { wire::decode(&self.exchange(&request.verb, &path_of(&request)).await?) })
    }

    fn watch(&self, request: Request) -> BoxFuture<'_, ApiResult<WatchStream>> {
        Box::pin(async move {
            let path = wire::watch_path_of(&request);
            let response = within_limit(self.send(wire::encode(&Verb::List, &path)?)).await?;
            Ok(wire::events(response.into_body()))
        })
    }

    fn get_path<'a>(&'a self, path: &'a str) -> BoxFuture<'a, ApiResult<Value>> {
        Box::pin(async move { wire::decode(&self.get_bytes(path).await?) })
    }
}
