//! Connections to one endpoint, kept alive between requests.

use std::cell::Cell;
use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::body::Relayed;
use super::site::BackendProtocol;

pub const MOST_WORKERS: usize = 8;
const MOST_IDLE: usize = 256;

thread_local! {
    /// Each worker keeps its own connections, so that no request crosses threads.
    pub static WORKER: Cell<usize> = const { Cell::new(0) };
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Target {
    pub address: SocketAddrV4,
    pub protocol: BackendProtocol,
}

enum Sender {
    Http1(http1::SendRequest<Relayed>),
    Http2(http2::SendRequest<Relayed>),
}

pub struct Upstream {
    pub target: Target,
    routes: AtomicUsize,
    idle: [Mutex<Vec<Sender>>; MOST_WORKERS],
}

/// The use of a connection. Dropping it closes the connection.
pub struct Lease {
    upstream: Arc<Upstream>,
    sender: Sender,
    pub is_reused: bool,
}

impl Upstream {
    pub fn new(target: Target) -> Arc<Self> {
        Arc::new(Self { target, routes: 0.into(), idle: Default::default() })
    }

    pub fn hold(&self) {
        self.routes.fetch_add(1, Ordering::SeqCst);
    }

    /// Returns whether that was its last route. Then its idle connections close, and each busy one when it is done.
    pub fn release(&self) -> bool {
        let was_last = self.routes.fetch_sub(1, Ordering::SeqCst) == 1;
        self.idle.iter().filter(|_| was_last).for_each(|idle| idle.lock().clear());
        was_last
    }

    fn keep(&self, sender: Sender) {
        let mut idle = self.idle[WORKER.get()].lock();
        let room = if self.target.protocol.is_http2 { 1 } else { MOST_IDLE };
        if self.routes.load(Ordering::SeqCst) > 0 && idle.len() < room {
            idle.push(sender);
        }
    }

    fn lease(self: &Arc<Self>, sender: Sender, is_reused: bool) -> Lease {
        if let Sender::Http2(shared) = &sender {
            self.keep(Sender::Http2(shared.clone()));
        }
        Lease { upstream: self.clone(), sender, is_reused }
    }

    pub fn reuse(self: &Arc<Self>) -> Option<Lease> {
        let mut idle = self.idle[WORKER.get()].lock();
        idle.retain(|sender| match sender {
            Sender::Http1(sender) => !sender.is_closed(),
            Sender::Http2(sender) => !sender.is_closed(),
        });
        let sender = idle.iter().rposition(|sender| !matches!(sender, Sender::Http1(sender) if !sender.is_ready()));
        let sender = idle.remove(sender?);
        drop(idle);
        Some(self.lease(sender, true))
    }

    pub async fn connect(self: &Arc<Self>) -> io::Result<Lease> {
        let Target { address, protocol } = self.target;
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let sender = if protocol.is_tls {
            let mut tls = skeg_pki::tls::unverified_client_config().map_err(io::Error::other)?;
            tls.alpn_protocols = vec![if protocol.is_http2 { "h2" } else { "http/1.1" }.into()];
            shake_hands(TlsConnector::from(Arc::new(tls)).connect((*address.ip()).into(), stream).await?, protocol)
                .await
        } else {
            shake_hands(stream, protocol).await
        };
        Ok(self.lease(sender.map_err(io::Error::other)?, false))
    }
}

async fn shake_hands(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    protocol: BackendProtocol,
) -> hyper::Result<Sender> {
    // A connection's failure reaches the request that was using it.
    if protocol.is_http2 {
        let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Sender::Http2(sender))
    } else {
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        Ok(Sender::Http1(sender))
    }
}

impl Lease {
    pub async fn send(
        &mut self,
        request: Request<Relayed>,
    ) -> Result<Response<Incoming>, TrySendError<Request<Relayed>>> {
        match &mut self.sender {
            Sender::Http1(sender) => sender.try_send_request(request).await,
            Sender::Http2(sender) => sender.try_send_request(request).await,
        }
    }

    pub fn give_back(self) {
        if matches!(self.sender, Sender::Http1(_)) {
            self.upstream.keep(self.sender);
        }
    }
}
