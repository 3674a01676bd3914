//! Routes to the other nodes' pods: direct where two nodes share a link, and through VXLAN where they do not.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use skeg_api::core::Node;
use skeg_api::{Object, Text};
use skeg_client::Cache;
use tokio::sync::watch;

use crate::PodNetwork;
use crate::config::gateway;
use crate::dirty::{Dirty, keep_applied};
use crate::error::{During, Result};
use crate::kernel::links::{Links, Route, mac_of};

const TUNNEL_LINK: &str = "skeg-vxlan";
const TUNNEL_PORT: u16 = 8472;

/// The other nodes' addresses, by name.
pub type Addresses = BTreeMap<Text, Ipv4Addr>;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Peer {
    address: Ipv4Addr,
    range: Ipv4Net,
}

pub fn internal_address(node: &Node) -> Option<Ipv4Addr> {
    let internal = node.status().addresses().iter().filter(|address| address.r#type() == "InternalIP");
    internal.into_iter().find_map(|address| address.address().parse().ok())
}

fn as_peer(node: &Node) -> Option<Peer> {
    Some(Peer { address: internal_address(node)?, range: node.spec().pod_cidr().parse::<Ipv4Net>().ok()?.trunc() })
}

struct Router {
    network: PodNetwork,
    nodes: Cache<Node>,
    links: Links,
    peers: HashMap<Text, Peer>,
    addresses: watch::Sender<Addresses>,
    is_fresh: bool,
}

/// `link_changes` announces that a link or an address of the host came or went, which takes routes with it.
pub async fn run(
    network: PodNetwork,
    nodes: Cache<Node>,
    addresses: watch::Sender<Addresses>,
    link_changes: watch::Receiver<()>,
) -> Result<()> {
    let dirty = Dirty::new();
    let marker = dirty.clone();
    let _subscription = nodes.on_change(move |change| {
        if change.old.and_then(as_peer) != change.new.and_then(as_peer) {
            marker.extend(change.latest().map(|node| Text::from(node.name())));
        }
    });
    nodes.synced().await;
    network.range_known().await;
    let links = Links::open().during("open a netlink socket")?;
    let mut router = Router { network, nodes, links, peers: HashMap::new(), addresses, is_fresh: true };
    keep_applied(dirty, link_changes, move |names, was_disturbed| {
        router.apply(names, was_disturbed).during("route to the other nodes")
    })
    .await;
    Ok(())
}

impl Router {
    fn apply(&mut self, names: &BTreeSet<Text>, was_disturbed: bool) -> io::Result<()> {
        let (network, Some(own_range)) = (self.network.clone(), self.network.range()) else { return Ok(()) };
        let config = network.config();
        let is_peer = |peer: &Peer| config.ranges.pods.contains(&peer.range) && !peer.range.contains(&own_range);
        for name in names.iter().filter(|&name| *name != config.node_name) {
            let before = self.peers.remove(name);
            let now = self.nodes.get("", name).as_ref().and_then(as_peer).filter(is_peer);
            self.peers.extend(now.map(|peer| (name.clone(), peer)));
            if let Some(gone) = before.filter(|before| self.peers.values().all(|peer| peer.range != before.range)) {
                self.remove(gone.range)?;
            }
        }
        self.addresses.send_replace(self.peers.iter().map(|(name, peer)| (name.clone(), peer.address)).collect());
        if config.cni.is_some() {
            return Ok(());
        }
        if self.is_fresh {
            for route in self.links.our_routes()?.iter().filter(|route| route.gateway.is_some()) {
                if self.peers.values().all(|peer| peer.range != route.to) {
                    self.remove(route.to)?;
                }
            }
            self.is_fresh = false;
        }
        let due = self.peers.iter().filter(|(name, _)| was_disturbed || names.contains(*name));
        for (name, peer) in due.map(|(name, peer)| (name.clone(), *peer)).collect::<Vec<_>>() {
            // One node out of reach must not hold up the rest. A change to the host's links tries it again.
            if let Err(error) = self.add(peer, own_range) {
                tracing::warn!("cannot route to the pods of node {name} at {}: {error}", peer.address);
            }
        }
        Ok(())
    }

    fn add(&mut self, peer: Peer, own_range: Ipv4Net) -> io::Result<()> {
        if let link @ Some(_) = self.links.link_shared_with(peer.address)? {
            return self.links.set_route(Route { to: peer.range, link, gateway: Some(peer.address), source: None });
        }
        let (own, theirs) = (gateway(own_range), gateway(peer.range));
        let link = self.links.ensure_vxlan(TUNNEL_LINK, TUNNEL_PORT, mac_of(own), self.network.mtu())?.index;
        self.links.set_up_without_ipv6(link)?;
        self.links.set_tunnel_peer(link, theirs, peer.address)?;
        self.links.set_route(Route { to: peer.range, link: Some(link), gateway: Some(theirs), source: Some(own) })
    }

    fn remove(&mut self, range: Ipv4Net) -> io::Result<()> {
        self.links.delete_route(range)?;
        self.links.named(TUNNEL_LINK).map_or(Ok(()), |link| self.links.delete_tunnel_peer(link.index, gateway(range)))
    }
}
