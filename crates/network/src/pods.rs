//! The seam to the node: a routed veth and an address for each pod. All of its state can be read back from the kernel.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use ipnet::Ipv4Net;
use parking_lot::Mutex;
use skeg_client::Key;
use tokio::sync::watch;

use crate::agent::Progress;
use crate::config::{Config, Protocol, gateway, nth};
use crate::dirty::Dirty;
use crate::error::{During, Error, Result, blocking};
use crate::host::{self, POD_LINK_PREFIX};
use crate::kernel::conntrack::forget_udp_flows;
use crate::kernel::links::{Address, LOOPBACK, Links, Route, Scope, Veth, mac_of};
use crate::nft::Table;
use crate::policy::Subject;

const TABLE: &str = "skeg-pods";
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
    /// A static pod may start while the API is away. Its NetworkPolicies then follow as soon as they can be read.
    pub is_static: bool,
}

impl Sandbox {
    fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }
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
    is_recovered: watch::Sender<bool>,
    policy_work: Dirty<Subject>,
    progress: watch::Sender<Option<Progress>>,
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
        let network = Self(Arc::new(Shared {
            config,
            anchor_link,
            mtu,
            range: watch::Sender::new(None),
            is_recovered: watch::Sender::new(false),
            policy_work: Dirty::new(),
            progress: watch::Sender::new(None),
            state,
        }));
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
    pub(crate) fn set_range(&self, range: Ipv4Net) -> Result<()> {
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
        let addresses = blocking(move || shared.state.lock().recover(running, shared.config.ranges.pods)).await?;
        self.0.is_recovered.send_replace(true);
        Ok(addresses)
    }

    /// Gives the namespace `lo`, `eth0`, an address and a default route, and forwards the pod's host ports. By the
    /// time it returns, NetworkPolicies hold for the pod.
    pub async fn attach(&self, sandbox: &Sandbox, namespace: BorrowedFd<'_>) -> Result<IpAddr> {
        if let Some(address) = sandbox.host_ports.iter().filter_map(|port| port.address).find(IpAddr::is_ipv6) {
            return Err(Error::Refused(format!("hostIP {address} is IPv6, and skeg's network is IPv4 only")));
        }
        let range = self.wait_for_range().await?;
        let namespace = namespace.try_clone_to_owned().during("hold the pod's network namespace")?;
        let (shared, key, is_static, sandbox) = (self.0.clone(), sandbox.key(), sandbox.is_static, sandbox.clone());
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
        let address = address.await?;
        let patience = if is_static { PATIENCE / 10 } else { PATIENCE };
        match tokio::time::timeout(patience, self.0.policy_work.request(Subject::Pod(key))).await {
            Ok(Ok(())) => Ok(address.into()),
            _ if is_static => Ok(address.into()),
            _ => Err(Error::Refused("cannot apply NetworkPolicies to the pod; is the server reachable?".into())),
        }
    }

    /// Cuts the pod off and frees its address. Its link goes with its namespace, which spares 30 ms here.
    pub async fn detach(&self, uid: &str) -> Result<()> {
        let (shared, uid) = (self.0.clone(), uid.to_owned());
        let gone = blocking(move || shared.state.lock().detach(&uid)).await?;
        self.0.policy_work.extend(gone.map(Subject::Pod));
        Ok(())
    }

    /// Waits until this node's proxy and ingress have applied every EndpointSlice change up to this revision, which
    /// must be an EndpointSlice's own.
    pub async fn applied(&self, revision: u64) {
        let progress = self.0.progress.subscribe().wait_for(Option::is_some).await.ok().and_then(|known| known.clone());
        if let Some(progress) = progress {
            progress.applied(revision).await;
        }
    }

    pub(crate) fn report_progress(&self, progress: Progress) {
        self.0.progress.send_replace(Some(progress));
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    pub(crate) fn mtu(&self) -> u32 {
        self.0.mtu
    }

    pub(crate) fn range(&self) -> Option<Ipv4Net> {
        *self.0.range.borrow()
    }

    pub(crate) async fn range_known(&self) -> Option<Ipv4Net> {
        *self.0.range.subscribe().wait_for(Option::is_some).await.ok()?
    }

    pub(crate) async fn recovered(&self) -> bool {
        self.0.is_recovered.subscribe().wait_for(|&is_recovered| is_recovered).await.is_ok()
    }

    pub(crate) fn policy_work(&self) -> Dirty<Subject> {
        self.0.policy_work.clone()
    }

    pub(crate) fn attached_keys(&self) -> Vec<Key> {
        self.0.state.lock().attached.values().map(|(_, sandbox)| sandbox.key()).collect()
    }

    pub(crate) fn attached_as(&self, key: &Key) -> Vec<(Ipv4Addr, Sandbox)> {
        let is_named = |(_, pod): &&(_, Sandbox)| pod.name == key.name && pod.namespace == key.namespace;
        self.0.state.lock().attached.values().filter(is_named).cloned().collect()
    }

    /// Writes the rules again if another program has deleted them.
    pub(crate) fn restore_rules(&self) -> Result<()> {
        if *self.0.is_recovered.borrow() { self.0.state.lock().table.commit_after(true) } else { Ok(()) }
    }

    async fn wait_for_range(&self) -> Result<Ipv4Net> {
        tokio::time::timeout(PATIENCE, self.range_known()).await.ok().flatten().ok_or_else(|| {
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

    fn detach(&mut self, uid: &str) -> Result<Option<Key>> {
        let Some((address, _)) = self.attached.get(uid) else { return Ok(None) };
        self.links.delete_route((*address).into()).during("delete the pod's route")?;
        self.table.set(Some(uid.into()), Vec::new());
        self.table.commit()?;
        self.attached
            .remove(uid)
            .map(|(_, sandbox)| forget_host_port_flows(&sandbox).map(|()| sandbox.key()))
            .transpose()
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
