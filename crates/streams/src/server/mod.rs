//! The server's side: which nodes are connected, and the routes that lead to them.

mod extension;
mod links;
mod metrics;
mod pods;
mod proxy;
mod relay;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use http::HeaderValue;
use parking_lot::Mutex;
use skeg_api::{ApiError, ApiResult, Text, Value};
use skeg_client::Client;
use skeg_node::Node;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::channel::{self, Channel};
use crate::web::{self, CHUNK, Io, Request, Response};
use crate::{agent, drain};

/// How long a request waits for its node to connect, as after a restart of either end.
const RECONNECTION: Duration = Duration::from_secs(3);
/// A node without a channel may only be restarting its agent, while its kernel goes on routing. For this long it counts.
const PRESUMED_ALIVE: Duration = Duration::from_secs(40);
const DIAL_PATIENCE: Duration = Duration::from_secs(10);
/// A node that has not applied a change by then is taken for dead.
const APPLY_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
enum Link {
    Local(Arc<Node>),
    /// The number tells a node's channel from the one that it replaces.
    Remote(Channel, u64),
}

/// The nodes that this server can reach. It is the API server's extension for everything that goes to one.
pub struct Hub {
    client: Client,
    serves_metrics: bool,
    links: watch::Sender<HashMap<Text, Link>>,
    channels_opened: AtomicU64,
    /// When each node last lost its channel.
    departures: Arc<Mutex<HashMap<Text, Instant>>>,
}

impl Hub {
    /// `client` must be able to read every pod, Service, EndpointSlice and node.
    pub fn new(client: Client, serves_metrics: bool) -> Arc<Self> {
        Arc::new(Self {
            client,
            serves_metrics,
            links: watch::Sender::default(),
            channels_opened: AtomicU64::new(0),
            departures: Arc::default(),
        })
    }

    /// Connects the node that runs in this process.
    pub fn attach_local(self: &Arc<Self>, node: Arc<Node>) {
        drain::install(&node, drain::Server::Local(Arc::downgrade(self)));
        self.links.send_modify(|links| drop(links.insert(node.name().into(), Link::Local(node))));
    }

    fn accept_channel(&self, name: Text, mut request: Request) -> ApiResult<Response> {
        if web::upgrade_of(request.headers()) != Some(channel::PROTOCOL) {
            return Err(ApiError::bad_request("Upgrade request required"));
        }
        let (links, number) = (self.links.clone(), self.channels_opened.fetch_add(1, Ordering::Relaxed));
        let departures = self.departures.clone();
        Ok(web::switch(&mut request, HeaderValue::from_static(channel::PROTOCOL), async move |io| {
            let carry = async {
                let (channel, connection) = Channel::open(io).await?;
                links.send_modify(|links| drop(links.insert(name.clone(), Link::Remote(channel, number))));
                connection.await
            };
            carry.await.unwrap_or_else(|error| tracing::debug!("the channel from {name} was cut: {error}"));
            departures.lock().insert(name, Instant::now());
            links.send_modify(|links| links.retain(|_, link| !matches!(link, Link::Remote(_, own) if *own == number)));
        }))
    }

    fn connected(&self) -> Vec<Text> {
        self.links.borrow().keys().cloned().collect()
    }

    /// A new connection to a node's API.
    async fn dial(&self, node: &str) -> ApiResult<Box<dyn Io>> {
        let unreachable = || {
            ApiError::unavailable(format_args!("node {node} is not connected to this server; is skeg running there?"))
        };
        let mut links = self.links.subscribe();
        let link = timeout(RECONNECTION, links.wait_for(|links| links.contains_key(node)))
            .await
            .ok()
            .and_then(|links| links.ok()?.get(node).cloned());
        match link.ok_or_else(unreachable)? {
            Link::Local(node) => {
                let (near, far) = tokio::io::duplex(4 * CHUNK);
                tokio::spawn(agent::serve(node, Box::new(far)));
                Ok(Box::new(near))
            }
            Link::Remote(channel, _) => timeout(DIAL_PATIENCE, channel.dial()).await.map_err(|_| unreachable())?,
        }
    }

    async fn get_json(&self, node: &str, path: &str) -> ApiResult<Value> {
        let request = http::Request::get(path).body(web::full("")).map_err(ApiError::bad_request)?;
        web::read_json(web::send(self.dial(node).await?, request).await?).await
    }

    /// Waits until every live node routes by the EndpointSlices up to `revision`.
    pub(crate) async fn applied_everywhere(&self, revision: u64) {
        let path = &format!("/applied?revision={revision}");
        let ask = |node: Text| async move {
            if !matches!(timeout(APPLY_PATIENCE, self.get_json(&node, path)).await, Ok(Ok(_))) {
                tracing::debug!("{node} did not confirm revision {revision}");
            }
        };
        let mut nodes: HashSet<Text> = self.connected().into_iter().collect();
        self.departures.lock().retain(|node, at| at.elapsed() < PRESUMED_ALIVE && nodes.insert(node.clone()));
        futures_util::future::join_all(nodes.into_iter().map(ask)).await;
    }
}
