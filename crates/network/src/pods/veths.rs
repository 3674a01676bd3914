//! skeg's own wiring: a routed veth for each pod. All of its state can be read back from the kernel.

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;
use std::os::fd::BorrowedFd;

use ipnet::Ipv4Net;
use parking_lot::Mutex;

use super::{Sandbox, Wiring};
use crate::config::{Ranges, gateway, nth};
use crate::error::{During, Error, Result};
use crate::host::{self, POD_LINK_PREFIX};
use crate::kernel::links::{Address, LOOPBACK, Links, Route, Scope, Veth, mac_of};

struct State {
    links: Links,
    addresses: HashMap<String, Ipv4Addr>,
    /// Addresses are handed out in turn, so that one rests as long as possible before its next pod.
    last_index: u32,
}

pub struct Veths {
    ranges: Ranges,
    anchor_link: u32,
    mtu: u32,
    state: Mutex<State>,
}

impl Veths {
    pub fn new(links: Links, ranges: Ranges, anchor_link: u32, mtu: u32) -> Self {
        Self { ranges, anchor_link, mtu, state: Mutex::new(State { links, addresses: HashMap::new(), last_index: 1 }) }
    }
}

impl Wiring for Veths {
    fn adopt(&self, range: Ipv4Net) -> Result<()> {
        host::adopt_range(&mut self.state.lock().links, self.anchor_link, self.ranges, range)
            .during(format!("take up the pod range {range}"))
    }

    fn connect(&self, pod: &Sandbox, range: Ipv4Net, namespace: BorrowedFd) -> Result<Ipv4Addr> {
        let mut inside = Links::open_in(namespace).during("enter the pod's network namespace")?;
        let state = &mut *self.state.lock();
        let taken = state.addresses.values().copied().chain([self.ranges.offline_node_address()]).collect();
        state.last_index = next_free(range, state.last_index, &taken).ok_or(Error::RangeFull(range))?;
        let address = nth(range, state.last_index);
        let plug = Plug { uid: &pod.uid, address, gateway: gateway(range), mtu: self.mtu };
        plug.connect(&mut state.links, &mut inside, namespace).during("create the pod's link")?;
        state.addresses.insert(pod.uid.clone(), address);
        Ok(address)
    }

    /// Without its route the pod is cut off both ways. The link goes with its namespace, which spares 30 ms here.
    fn disconnect(&self, uid: &str) -> Result<()> {
        let state = &mut *self.state.lock();
        if let Some(&address) = state.addresses.get(uid) {
            state.links.delete_route(address.into()).during("delete the pod's route")?;
            state.addresses.remove(uid);
        }
        Ok(())
    }

    fn recover(&self, running: &HashSet<&str>) -> Result<HashMap<String, Ipv4Addr>> {
        let State { links, addresses, last_index } = &mut *self.state.lock();
        let routes = links.our_routes().during("list routes")?;
        let to_pods = routes.iter().filter(|route| self.ranges.pods.contains(&route.to));
        let by_link: HashMap<u32, Ipv4Addr> =
            to_pods.filter_map(|route| Some((route.link?, route.to.addr()))).collect();
        let all = links.all().during("list links")?;
        for link in all.into_iter().filter(|link| link.name.starts_with(POD_LINK_PREFIX)) {
            match by_link.get(&link.index).filter(|_| running.contains(link.alias.as_str())) {
                Some(&address) => {
                    *last_index = u32::from(address.octets()[3]).max(*last_index);
                    addresses.insert(link.alias, address);
                }
                None => links.delete(link.index).during(format!("delete the stale link {}", link.name))?,
            }
        }
        Ok(addresses.clone())
    }
}

/// The first free index after `last`, going round. The network, gateway and broadcast addresses are never free.
fn next_free(range: Ipv4Net, last: u32, taken: &HashSet<Ipv4Addr>) -> Option<u32> {
    let end = range.hostmask().to_bits();
    (last.max(1) + 1..end).chain(2..end).find(|&index| !taken.contains(&nth(range, index)))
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
