//! The two transports of Kubernetes' streams.

pub mod spdy;
pub mod websocket;

use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc;

/// Chunks that may wait for a slow reader before the writer is held up.
pub const BACKLOG: usize = 4;
/// How long a client gets to read the last of a stream and hang up.
const FAREWELL: Duration = Duration::from_secs(10);

/// Numbered byte streams in both directions, whichever transport carries them.
pub struct Channels {
    /// `None` ends one channel. The queue itself ends when the client has gone.
    pub incoming: mpsc::Receiver<(u8, Option<Bytes>)>,
    /// Dropping it closes the connection, once all has been sent.
    pub outgoing: mpsc::Sender<(u8, Bytes)>,
}

/// The transport's ends of [`Channels`].
pub struct Ends {
    pub incoming: mpsc::Sender<(u8, Option<Bytes>)>,
    pub outgoing: mpsc::Receiver<(u8, Bytes)>,
}

pub fn channels() -> (Channels, Ends) {
    let (incoming, outgoing) = (mpsc::channel(BACKLOG), mpsc::channel(BACKLOG));
    (Channels { incoming: incoming.1, outgoing: outgoing.0 }, Ends { incoming: incoming.0, outgoing: outgoing.1 })
}

/// Runs both halves of a connection. When the writer is done, the reader gets a while to see the client hang up;
/// closing sooner could reset the connection under data that the client has not read.
pub async fn converse(read: impl Future<Output = anyhow::Result<()>>, write: impl Future<Output = anyhow::Result<()>>) {
    let mut read = std::pin::pin!(read);
    let outcome = tokio::select! {
        outcome = &mut read => outcome,
        outcome = write => outcome.and(tokio::time::timeout(FAREWELL, read).await.unwrap_or(Ok(()))),
    };
    outcome.unwrap_or_else(|error| tracing::debug!("a stream was cut: {error:#}"));
}
