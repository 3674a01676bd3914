//! The Kubernetes API. Every request, from HTTP or from this process and for any kind, takes one path:
//!
//! authenticate → authorize → decode or patch → admit → prepare and validate → admit → commit → the cache → watchers
//!
//! Only this crate sees the store.

#![forbid(unsafe_code)]

mod access;
mod admission;
mod aggregation;
mod bootstrap;
mod cache;
mod discovery;
mod errors;
mod extension;
mod http;
mod in_process;
mod keys;
mod pipeline;
mod registry;
mod remote;
mod server;
#[cfg(test)]
mod tests;

pub use access::{Attributes, User, node_name, user};
pub use extension::{Access, Body, Extension, Peer, full_body};
pub use server::{Config, KEYS_FILE, STORE_FILE, Server, StartError, create_keys};

/// The release whose API this is. The build metadata tells skeg from upstream.
pub const KUBERNETES_VERSION: &str = concat!("v1.34.3+skeg.", env!("CARGO_PKG_VERSION"));
