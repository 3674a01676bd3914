//! The network's controllers, which run on the server.

mod fixtures;
mod ingress;
mod load_balancer;
pub(crate) mod ranges;

use skeg_client::Context;

use crate::config::Ranges;

/// The group, in each node's certificate, that may read what the proxy, DNS, policies and ingress need.
pub const NODE_GROUP: &str = "skeg:network";

#[derive(Clone, Copy, Debug)]
pub struct ControlSettings {
    pub ranges: Ranges,
    /// No LoadBalancer Service may take it on the nodes' addresses.
    pub api_port: u16,
    pub load_balancer: bool,
    pub ingress: bool,
}

/// Runs until it is dropped.
pub async fn run_controllers(context: Context, settings: ControlSettings) {
    let load_balancer = async {
        if settings.load_balancer {
            load_balancer::run(&context, settings.api_port).await;
        }
    };
    tokio::join!(
        fixtures::run(&context, settings),
        ranges::run(&context, settings.ranges.pods),
        load_balancer,
        ingress::run(&context)
    );
}
