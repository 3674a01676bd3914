//! Counts the objects that a watch tells of, without decoding them, so that the client is not what is timed.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use http_body_util::BodyExt;
use skeg_api::{Request, Verb};
use skeg_client::{Https, wire};

const TRIES: usize = 600;
const RETRY_AFTER: Duration = Duration::from_millis(100);

/// Opens the watch, and gives a future that ends once it has told of `wanted` objects. None of them may change.
pub async fn open(
    connection: &Arc<Https>,
    list: &Request,
    wanted: usize,
) -> Result<impl Future<Output = Result<()>> + use<>> {
    let (connection, path) = (connection.clone(), wire::watch_path_of(list));
    let open = async move || {
        for _ in 0..TRIES {
            match connection.send(wire::encode(&Verb::List, &path)?).await {
                Err(error) if error.code == 429 => tokio::time::sleep(RETRY_AFTER).await,
                reply => return Ok(reply?.into_body()),
            }
        }
        anyhow::bail!("the server refused a watch {TRIES} times as one request too many")
    };
    let (mut watch, mut lines) = (open().await?, 0);
    Ok(async move {
        while lines < wanted {
            match watch.frame().await {
                Some(frame) => {
                    lines += frame?.data_ref().map_or(0, |data| data.iter().filter(|byte| **byte == b'\n').count())
                }
                // Upstream ends a watch that a burst outruns. A new one tells of every object again.
                None => (watch, lines) = (open().await?, 0),
            }
        }
        Ok(())
    })
}
