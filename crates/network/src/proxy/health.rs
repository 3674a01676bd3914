//! `healthCheckNodePort`: tells an outside load balancer whether this node has endpoints of a Local Service.

use std::collections::{BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::time::Duration;

use skeg_api::value;
use skeg_client::{Key, Task};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::dirty::Dirty;
use crate::services::{Services, address_of, is_ready, port_number};
use crate::sockets::accept_each;

const MOST_CONNECTIONS: usize = 64;
const PATIENCE: Duration = Duration::from_secs(5);

pub async fn run(node: String, services: Services) {
    let dirty = Dirty::new();
    let marker = dirty.clone();
    let _subscription = services.services.on_change(move |change| {
        marker.extend(change.states().filter(|service| service.spec().health_check_node_port() != 0).map(Key::of));
    });
    let mut listeners: HashMap<Key, (u16, Task)> = HashMap::new();
    loop {
        dirty.changed().await;
        for key in dirty.take().keys {
            match services.services.at(&key).and_then(|service| port_number(service.spec().health_check_node_port())) {
                None => drop(listeners.remove(&key)),
                Some(port) if listeners.get(&key).is_some_and(|(open, _)| *open == port) => {}
                Some(port) => {
                    let task = Task::spawn(serve(port, key.clone(), node.clone(), services.clone()));
                    listeners.insert(key, (port, task));
                }
            }
        }
    }
}

async fn serve(port: u16, service: Key, node: String, services: Services) {
    let listener = match TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).await {
        Ok(listener) => listener,
        Err(error) => return tracing::warn!("cannot open health check port {port} of Service {service}: {error}"),
    };
    accept_each(listener, MOST_CONNECTIONS, |mut stream, _| {
        let reply = reply(&service, &node, &services);
        let exchange = async move {
            let _request_size = stream.read(&mut [0; 4096]).await?;
            stream.write_all(reply.as_bytes()).await
        };
        async { tokio::time::timeout(PATIENCE, exchange).await? }
    })
    .await;
}

fn reply(service: &Key, node: &str, services: &Services) -> String {
    let slices = services.slices_of(service);
    let endpoints = slices.iter().flat_map(|slice| slice.endpoints());
    let here = endpoints.filter(|endpoint| is_ready(endpoint) && endpoint.node_name() == Some(node));
    let count = here.filter_map(address_of).collect::<BTreeSet<_>>().len() as i64;
    let body = value!({
        "service": {"namespace": service.namespace, "name": service.name},
        "localEndpoints": count,
        "serviceProxyHealthy": true,
    });
    let status = if count == 0 { "503 Service Unavailable" } else { "200 OK" };
    let headers =
        format!("Content-Type: application/json\r\nX-Load-Balancing-Endpoint-Weight: {count}\r\nConnection: close");
    format!("HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}")
}
