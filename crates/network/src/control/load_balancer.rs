//! The `load-balancer` add-on: a LoadBalancer Service gets the addresses of the nodes, whose proxies then serve it.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use skeg_api::core::{LoadBalancerIngress, Node, Service};
use skeg_api::discovery::EndpointSlice;
use skeg_api::{Object, Text, condition_is_true};
use skeg_client::{Change, Context, Driver, Key, Plan};

use crate::Protocol;
use crate::peers::internal_address;
use crate::services::{BALANCERS, Services, is_balanced, is_ready, protocol_of, service_of};

/// The address at which a node takes traffic from outside, if it should now.
pub fn public_address(node: &Node) -> Option<Ipv4Addr> {
    let is_excluded = node.labels().contains("node.kubernetes.io/exclude-from-external-load-balancers");
    let has_agent = !node.spec().pod_cidr().is_empty();
    internal_address(node)
        .filter(|_| has_agent && !is_excluded && condition_is_true(node.status().conditions(), "Ready"))
}

pub async fn run(context: &Context, api_port: u16) {
    let mut driver = Driver::new(context, "load-balancer");
    let services = Services::new(&context.caches);
    let known = driver.watch(|change: Change<Service>, queue| {
        queue.extend(change.states().any(is_balanced).then(Key::default));
    });
    driver.watch(move |change: Change<EndpointSlice>, queue| {
        let service = change.latest().and_then(|slice| known.at(&service_of(slice)));
        queue.extend(service.filter(|service| is_balanced(service) && is_local(service)).map(|_| Key::default()));
    });
    let nodes = driver.watch(|change: Change<Node>, queue| {
        queue.extend((change.old.and_then(public_address) != change.new.and_then(public_address)).then(Key::default));
    });
    driver
        .run(move |_, plan| {
            let balanced = services.services.lookup(BALANCERS, &[""]);
            if !balanced.is_empty() {
                let addresses =
                    nodes.list().into_iter().filter_map(|node| Some((node.name().into(), public_address(&node)?)));
                balance(
                    balanced,
                    &addresses.collect(),
                    api_port,
                    |service| services.slices_of(&Key::of(service)),
                    plan,
                );
            }
        })
        .await;
}

fn is_local(service: &Service) -> bool {
    service.spec().external_traffic_policy() == "Local"
}

fn balance(
    mut services: Vec<Service>,
    nodes: &BTreeMap<Text, Ipv4Addr>,
    api_port: u16,
    slices_of: impl Fn(&Service) -> Vec<EndpointSlice>,
    plan: &mut Plan,
) {
    // Whoever has a port keeps it; among the rest, the oldest goes first.
    services.sort_by_cached_key(|service| {
        (service.status().load_balancer().ingress().is_empty(), service.meta().creation_timestamp())
    });
    let mut holders = BTreeMap::from([((Protocol::Tcp, i64::from(api_port)), "the API server".to_owned())]);
    for service in &services {
        let ports = service.spec().ports().iter().map(|port| (protocol_of(port), port.port()));
        let mut addresses = Vec::new();
        if let Some((port, holder)) = ports.clone().find_map(|port| Some((port.1, holders.get(&port)?))) {
            plan.warn(
                service,
                "PortInUse",
                format!("Port {port} of the nodes belongs to {holder}; choose another port"),
            );
        } else {
            holders.extend(ports.map(|port| (port, format!("Service {}", Key::of(service)))));
            let slices = if is_local(service) { slices_of(service) } else { Vec::new() };
            let ready = slices.iter().flat_map(|slice| slice.endpoints()).filter(|endpoint| is_ready(endpoint));
            let serves =
                |node: &str| !is_local(service) || ready.clone().any(|endpoint| endpoint.node_name() == Some(node));
            addresses.extend(nodes.iter().filter(|(node, _)| serves(node)).map(|(_, address)| address.to_string()));
        }
        let mut status = service.status().clone();
        let ingress = addresses.iter().map(|address| LoadBalancerIngress::new().with_ip(address).with_ip_mode("VIP"));
        status.load_balancer_mut().set_ingress(ingress);
        if status.load_balancer() != service.status().load_balancer() {
            plan.set_status(service, status);
        }
    }
}
