//! How every part of skeg but the API server reads and writes the cluster.
//!
//! - [`Client`] gives typed verbs over any [`skeg_api::Api`]: the server in-process, or [`Https`].
//! - [`Caches`] keeps one list-and-watch for each resource and [`Scope`], and hands out indexed [`Cache`]s.
//! - [`Driver`] runs a controller, which is a pure function from caches and the time to a [`Plan`].
//! - [`Recorder`] writes Events.
//!
//! Nothing here reads the system's clock or entropy unless its [`Context`] says so, and nothing iterates in hash
//! order, so a run on one thread with a paused clock repeats exactly.

#![forbid(unsafe_code)]

mod cache;
mod client;
mod context;
mod driver;
mod events;
mod https;
mod kubeconfig;
#[cfg(test)]
mod tests;

pub use cache::{Cache, Caches, Change, Index, Key, Scope, Subscription, selector_of};
pub use client::{Client, found};
pub use context::{Clock, Context, Task, backoff};
pub use driver::{Action, Driver, Failure, Plan, Queue};
pub use events::{Recorder, Severity, reference_to};
pub use https::{Endpoint, Https, escaped, path_of, wire};
pub use kubeconfig::{Kubeconfig, KubeconfigError, tls_config};
