use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use ipnet::Ipv4Net;

pub const CLUSTER_DOMAIN: &str = "cluster.local";

/// The address ranges that every node of a cluster agrees on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ranges {
    pub pods: Ipv4Net,
    pub services: Ipv4Net,
}

impl Ranges {
    /// The address of the `kube-system/kube-dns` Service.
    pub fn dns_address(&self) -> Ipv4Addr {
        nth(self.services, 10)
    }

    /// What a node calls itself when its host has no network, like a laptop on a train.
    pub fn offline_node_address(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.pods.broadcast().to_bits() - 1)
    }
}

#[derive(Clone, Debug)]
pub struct Config {
    pub node_name: String,
    pub node_address: Ipv4Addr,
    pub ranges: Ranges,
    /// Holds the node's pod range and the logs of the DNS and ingress processes.
    pub state_dir: PathBuf,
    /// With these, CNI plugins make the pods' links, addresses and routes between nodes.
    pub cni: Option<CniFolders>,
}

#[derive(Clone, Debug)]
pub struct CniFolders {
    pub configuration: PathBuf,
    pub programs: Vec<PathBuf>,
}

pub(crate) fn nth(range: Ipv4Net, index: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(range.network().to_bits().wrapping_add(index))
}

/// The node's own address in its pod range.
pub(crate) fn gateway(range: Ipv4Net) -> Ipv4Addr {
    nth(range, 1)
}

/// The host's resolver settings as a pod can use them: systemd-resolved's stub listens on the host's loopback only.
pub fn host_resolv_conf() -> &'static Path {
    let (usual, upstream) = (Path::new("/etc/resolv.conf"), Path::new("/run/systemd/resolve/resolv.conf"));
    let uses_stub = std::fs::read_to_string(usual).is_ok_and(|text| text.contains("nameserver 127.0.0.53"));
    if uses_stub && upstream.exists() { upstream } else { usual }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Protocol {
    /// Reads the API's spelling, in which the default is TCP.
    pub fn from_api(name: &str) -> Self {
        match name {
            "UDP" => Self::Udp,
            "SCTP" => Self::Sctp,
            _ => Self::Tcp,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        }
    }
}
