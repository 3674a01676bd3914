//! The pod network, the Service proxy, DNS, NetworkPolicy and ingress. See `docs/networking.md`.
#![allow(dead_code)]

mod config;
mod error;
mod host;
mod kernel;
mod nft;
mod pods;

pub use config::{CLUSTER_DOMAIN, Config, Protocol, Ranges, host_resolv_conf};
pub use error::{Error, Result};
pub use host::{default_node_address, host_addresses};
pub use pods::{HostPort, PodNetwork, Sandbox};
