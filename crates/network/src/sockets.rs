use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

/// Serves each connection in a task of its own, at most `limit` at a time. Those tasks outlive this future.
pub async fn accept_each<Served: Future<Output = io::Result<()>> + Send + 'static>(
    listener: TcpListener,
    limit: usize,
    mut serve: impl FnMut(TcpStream, SocketAddr) -> Served,
) {
    let places = std::sync::Arc::new(Semaphore::new(limit));
    while let Ok(place) = places.clone().acquire_owned().await {
        match listener.accept().await {
            Ok((stream, peer)) => {
                let served = serve(stream, peer);
                tokio::spawn(async move {
                    served.await.unwrap_or_else(|error| tracing::debug!("connection from {peer}: {error}"));
                    drop(place);
                });
            }
            Err(error) => {
                tracing::debug!("cannot accept a connection: {error}");
                // Out of descriptors, trying again at once would only spin.
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
    }
}
