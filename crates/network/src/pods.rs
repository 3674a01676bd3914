//! The seam to the node: a routed veth and an address for each pod. All of its state can be read back from the kernel.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use ipnet::Ipv4Net;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::config::{Config, Protocol, gateway, nth};
use crate::error::{During, Error, Result, blocking};
use crate::host::{self, POD_LINK_PREFIX};
use crate::kernel::conntrack::forget_udp_flows;
use crate::kernel::links::{Address, LOOPBACK, Links, Route, Scope, Veth, mac_of};
use crate::nft::Table;

pub(crate) const TABLE: &str = "skeg-pods";
const RANGE_FILE: &str = "pod-range";
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostPort {
    /// `None` and 0.0.0.0 both mean every address of the host.
    pub address: Option<IpAddr>,
    pub protocol: Protocol,
    pub host_port: u16,
    pub container_port: u16,
}

/// A pod that has a network namespace of its own.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sandbox {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub host_ports: Vec<HostPort>,
}

struct State {
    links: Links,
    /// Each pod owns its rules by its UID; `None` owns the standing ones.
    table: Table<Option<String>>,
    attached: HashMap<String, (Ipv4Addr, Sandbox)>,
    /// Addresses are handed out in turn, so that one rests as long as possible before its next pod.
    last_index: u32,
}

struct Shared {
    config: Config,
    anchor_link: u32,
    mtu: u32,
    range: watch::Sender<Option<Ipv4Net>>,
    state: Mutex<State>,
}

#[derive(Clone)]
pub struct PodNetwork(Arc<Shared>);

impl PodNetwork {
    /// Prepares the host. Pods that are attached already keep their links and rules.
    pub fn open(config: Config) -> Result<Self> {
        let mut links = Links::open().during("open a netlink socket")?;
        let mtu = host::pod_mtu(&mut links, config.node_address)?;
        let anchor_link = host::prepare(&mut links, config.ranges)?;
        std::fs::create_dir_all(&config.state_dir).during(format!("create {}", config.state_dir.display()))?;
        let mut table = Table::open(TABLE)?;
        table.set(None, host::standing_rules(config.ranges));
        let state = Mutex::new(State { links, table, attached: HashMap::new(), last_index: 1 });
        let network = Self(Arc::new(Shared { config, anchor_link, mtu, range: watch::Sender::new(None), state }));
        // The file only lets static pods start before the API answers; the Node's own field overrules it.
        let remembered = std::fs::read_to_string(network.0.config.state_dir.join(RANGE_FILE));
        if let Some(range) = remembered.ok().and_then(|text| text.parse().ok()) {
            network.set_range(range)?;
        }
        Ok(network)
    }

    pub fn dns_address(&self) -> IpAddr {
        self.0.config.ranges.dns_address().into()
    }

    pub fn node_address(&self) -> IpAddr {
        self.0.config.node_address.into()
    }

    /// Takes up the node's `spec.podCIDR`.
    pub fn set_range(&self, range: Ipv4Net) -> Result<()> {
        let Shared { config, anchor_link, .. } = &*self.0;
        if *self.0.range.borrow() != Some(range) {
            host::adopt_range(&mut self.0.state.lock().links, *anchor_link, config.ranges, range)
                .during(format!("take up the pod range {range}"))?;
            self.0.range.send_replace(Some(range));
            std::fs::write(config.state_dir.join(RANGE_FILE), range.to_string()).during("save the pod range")?;
        }
        Ok(())
    }

    /// Call it once, before any `attach`, with the pods that still run. It returns the address of each one that is
    /// attached, by UID, and removes what other pods left behind.
    pub async fn recover(&self, running: &[Sandbox]) -> Result<HashMap<String, IpAddr>> {
        let (shared, running) = (self.0.clone(), running.to_vec());
        blocking(move || shared.state.lock().recover(running, shared.config.ranges.pods)).await
    }

    /// Gives the namespace `lo`, `eth0`, an address and a default route, and forwards the pod's host ports.
    pub async fn attach(&self, sandbox: &Sandbox, namespace: BorrowedFd<'_>) -> Result<IpAddr> {
        if let Some(address) = sandbox.host_ports.iter().filter_map(|port| port.address).find(IpAddr::is_ipv6) {
            return Err(Error::Refused(format!("hostIP {address} is IPv6, and skeg's network is IPv4 only")));
        }
        let range = self.wait_for_range().await?;
        let namespace = namespace.try_clone_to_owned().during("hold the pod's network namespace")?;
        let (shared, sandbox) = (self.0.clone(), sandbox.clone());
        let address = blocking(move || {
            let mut inside = Links::open_in(namespace.as_fd()).during("enter the pod's network namespace")?;
            let mut state = shared.state.lock();
            state.detach(&sandbox.uid)?;
            let address = state.free_address(range)?;
            let plug = Plug { uid: &sandbox.uid, address, gateway: gateway(range), mtu: shared.mtu };
            plug.connect(&mut state.links, &mut inside, namespace.as_fd()).during("create the pod's link")?;
            state.remember(address, sandbox.clone());
            state.table.commit()?;
            forget_host_port_flows(&sandbox)?;
            Ok(address)
        });
        Ok(address.await?.into())
    }

    /// Cuts the pod off and frees its address. Its link goes with its namespace, which spares 30 ms here.
    pub async fn detach(&self, uid: &str) -> Result<()> {
        let (shared, uid) = (self.0.clone(), uid.to_owned());
        blocking(move || shared.state.lock().detach(&uid)).await
    }

    async fn wait_for_range(&self) -> Result<Ipv4Net> {
        let mut range = self.0.range.subscribe();
        let known = tokio::time::timeout(PATIENCE, range.wait_for(Option::is_some)).await;
        known.ok().and_then(|range| *range.ok()?).ok_or_else(|| {
            let (name, pods) = (&self.0.config.node_name, self.0.config.ranges.pods);
            Error::Refused(format!(
                "node {name} has no spec.podCIDR yet; the server is unreachable or {pods} is used up"
            ))
        })
    }
}

impl State {
    fn remember(&mut self, address: Ipv4Addr, sandbox: Sandbox) {
        self.table.set(Some(sandbox.uid.clone()), host::pod_rules(address, &sandbox.host_ports));
        self.attached.insert(sandbox.uid.clone(), (address, sandbox));
    }

    fn free_address(&mut self, range: Ipv4Net) -> Result<Ipv4Addr> {
        let taken: HashSet<Ipv4Addr> = self.attached.values().map(|(address, _)| *address).collect();
        self.last_index = next_free(range, self.last_index, &taken).ok_or(Error::RangeFull(range))?;
        Ok(nth(range, self.last_index))
    }

    fn detach(&mut self, uid: &str) -> Result<()> {
        let Some((address, _)) = self.attached.get(uid) else { return Ok(()) };
        self.links.delete_route((*address).into()).during("delete the pod's route")?;
        self.table.set(Some(uid.into()), Vec::new());
        self.table.commit()?;
        self.attached.remove(uid).map_or(Ok(()), |(_, sandbox)| forget_host_port_flows(&sandbox))
    }

    fn recover(&mut self, running: Vec<Sandbox>, pods: Ipv4Net) -> Result<HashMap<String, IpAddr>> {
        let mut running: HashMap<String, Sandbox> = running.into_iter().map(|pod| (pod.uid.clone(), pod)).collect();
        let routes = self.links.our_routes().during("list routes")?;
        let routed = routes.iter().filter(|route| pods.contains(&route.to));
        let addresses: HashMap<u32, Ipv4Addr> =
            routed.filter_map(|route| Some((route.link?, route.to.addr()))).collect();
        for link in self.links.all().during("list links")?.iter().filter(|link| link.name.starts_with(POD_LINK_PREFIX))
        {
            match addresses.get(&link.index).and_then(|&address| Some((address, running.remove(&link.alias)?))) {
                Some((address, sandbox)) => {
                    self.last_index = self.last_index.max(address.to_bits() & 0xff);
                    self.remember(address, sandbox);
                }
                None => self.links.delete(link.index).during(format!("delete the stale link {}", link.name))?,
            }
        }
        self.table.commit()?;
        Ok(self.attached.iter().map(|(uid, (address, _))| (uid.clone(), (*address).into())).collect())
    }
}

/// The first free index after `last`, going round. The network, gateway and broadcast addresses are never free.
fn next_free(range: Ipv4Net, last: u32, taken: &HashSet<Ipv4Addr>) -> Option<u32> {
    let end = range.hostmask().to_bits();
    (last.max(1) + 1..end).chain(2..end).find(|&index| !taken.contains(&nth(range, index)))
}

fn forget_host_port_flows(sandbox: &Sandbox) -> Result<()> {
    let udp = sandbox.host_ports.iter().filter(|port| port.protocol == Protocol::Udp);
    let ports: Vec<u16> = udp.map(|port| port.host_port).collect();
    if ports.is_empty() {
        return Ok(());
    }
    let addresses = host::host_addresses()?;
    forget_udp_flows(|flow| ports.contains(&flow.asked.port()) && addresses.contains(flow.asked.ip()))
        .during("clear UDP flows")
}

struct Plug<'a> {
    uid: &'a str,
    address: Ipv4Addr,
    gateway: Ipv4Addr,
    mtu: u32,
}

impl Plug<'_> {
    fn connect(&self, host: &mut Links, pod: &mut Links, peer_namespace: BorrowedFd) -> std::io::Result<()> {
        let Self { uid, address, gateway, mtu } = *self;
        // An earlier attempt may have got halfway.
        if let Ok(stale) = pod.named("eth0") {
            pod.delete(stale.index)?;
        }
        let name = &format!("{POD_LINK_PREFIX}{:010x}", fastrand::u64(..1 << 40));
        let veth =
            Veth { name, mac: mac_of(gateway), mtu, peer_name: "eth0", peer_mac: mac_of(address), peer_namespace };
        let outer = host.add_veth(&veth)?.index;
        host.set_alias_and_localnet(outer, uid)?;
        host.set_up_without_ipv6(outer)?;

        let inner = pod.named("eth0")?.index;
        pod.set_up(LOOPBACK)?;
        pod.set_up_without_ipv6(inner)?;
        pod.add_address(Address { link: inner, address }, Scope::Global)?;
        pod.set_neighbour(inner, gateway)?;
        pod.set_route(Route { link: Some(inner), gateway: Some(gateway), ..Route::default() })?;

        host.set_neighbour(outer, address)?;
        // This route comes last: it is what `recover` takes as proof of a whole attachment.
        host.set_route(Route { to: address.into(), link: Some(outer), gateway: None, source: Some(gateway) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_go_round_and_skip_the_reserved_ones() {
        let range: Ipv4Net = "10.244.3.0/29".parse().unwrap();
        let taken = |indexes: &[u32]| indexes.iter().map(|&index| nth(range, index)).collect();
        assert_eq!(next_free(range, 1, &taken(&[])), Some(2));
        assert_eq!(next_free(range, 3, &taken(&[4])), Some(5));
        assert_eq!(next_free(range, 6, &taken(&[2])), Some(3));
        assert_eq!(next_free(range, 4, &taken(&[2, 3, 4, 5, 6])), None);
    }
}
