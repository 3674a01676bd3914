//! Lossless termination: a pod's stop signal waits until no node sends it requests, and it has answered those it has.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use skeg_api::Object;
use skeg_api::core::Pod;
use skeg_api::discovery::{Endpoint, EndpointSlice};
use skeg_client::{Cache, Https};
use skeg_node::Node;

use crate::Hub;

/// Answers once every live node has applied the EndpointSlices up to `?revision=`.
pub const PATH: &str = "/skeg/v1/applied";
const FIRST_LOOK: Duration = Duration::from_millis(2);
const LONGEST_LOOK: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub enum Server {
    Local(Weak<Hub>),
    Remote(Arc<Https>),
}

impl Server {
    async fn applied_everywhere(&self, revision: u64) -> Result<()> {
        match self {
            Self::Local(hub) => {
                if let Some(hub) = hub.upgrade() {
                    hub.applied_everywhere(revision).await;
                }
            }
            Self::Remote(https) => drop(https.get_bytes(&format!("{PATH}?revision={revision}")).await?),
        }
        Ok(())
    }
}

pub fn install(node: &Node, server: Server) {
    let slices = node.context().caches.all::<EndpointSlice>();
    node.drain_with(Box::new(move |pod, sandbox| {
        let (slices, server) = (slices.clone(), server.clone());
        Box::pin(async move {
            if let Err(error) = drain(&slices, &server, &pod, &sandbox).await {
                tracing::debug!(
                    "cannot tell when the traffic of {} has moved, so it waits in full: {error:#}",
                    pod.name()
                );
                std::future::pending::<()>().await;
            }
        })
    }));
}

fn is_ready(endpoint: &Endpoint) -> bool {
    endpoint.conditions().ready() != Some(false)
}

fn is_of(endpoint: &Endpoint, pod: &Pod) -> bool {
    endpoint.target_ref().is_some_and(|target| target.uid() == pod.uid())
}

/// The slices that list the pod, in Services that have somewhere else to send its traffic.
fn movable(slices: &[EndpointSlice], pod: &Pod) -> Vec<EndpointSlice> {
    fn service(slice: &EndpointSlice) -> Option<&str> {
        slice.labels().get("kubernetes.io/service-name")
    }
    let has_another = |own: &EndpointSlice| {
        let mut endpoints =
            slices.iter().filter(|slice| service(slice) == service(own)).flat_map(|slice| slice.endpoints());
        endpoints.any(|endpoint| {
            is_ready(endpoint) && endpoint.conditions().terminating() != Some(true) && !is_of(endpoint, pod)
        })
    };
    let is_proxied = |slice: &EndpointSlice| !slice.labels().contains("service.kubernetes.io/headless");
    let lists_pod = |slice: &EndpointSlice| slice.endpoints().iter().any(|endpoint| is_of(endpoint, pod));
    slices.iter().filter(|slice| is_proxied(slice) && lists_pod(slice) && has_another(slice)).cloned().collect()
}

async fn drain(slices: &Cache<EndpointSlice>, server: &Server, pod: &Pod, sandbox: &skeg_runtime::Pod) -> Result<()> {
    let withdrawn = |cache: &Cache<EndpointSlice>| {
        let listed = movable(&cache.in_namespace(pod.namespace()), pod);
        let mut own = listed.iter().flat_map(|slice| slice.endpoints()).filter(|endpoint| is_of(endpoint, pod));
        own.all(|endpoint| endpoint.conditions().terminating() == Some(true)).then(|| listed.clone())
    };
    let listed = slices.wait_for(withdrawn).await;
    let Some(revision) = listed.iter().map(Object::revision).max() else { return Ok(()) };
    server.applied_everywhere(revision).await?;

    let ports: Vec<i64> = listed.iter().flat_map(|slice| slice.ports()).filter_map(|port| port.port()).collect();
    // The kernel cannot announce that the last connection has closed. The first pause lets a handshake in flight land.
    let mut pause = FIRST_LOOK;
    loop {
        tokio::time::sleep(pause).await;
        if !sandbox.ports_in_use().await?.into_iter().any(|port| ports.contains(&port.into())) {
            return Ok(());
        }
        pause = (pause * 2).min(LONGEST_LOOK);
    }
}

#[cfg(test)]
mod tests {
    use skeg_api::value;

    use super::*;

    #[test]
    fn a_pod_waits_only_for_services_that_have_another_ready_endpoint() {
        let slice = |service: &str, uid: &str, ready: bool| {
            let endpoint = value!({"targetRef": {"uid": uid}, "conditions": {"ready": ready}});
            EndpointSlice::from(
                value!({"metadata": {"labels": {"kubernetes.io/service-name": service}}, "endpoints": [endpoint]}),
            )
        };
        let pod = Pod::from(value!({"metadata": {"uid": "me"}}));
        let shared = slice("shared", "me", true);
        let slices =
            [shared.clone(), slice("shared", "peer", true), slice("alone", "me", true), slice("alone", "sick", false)];
        assert_eq!(movable(&slices, &pod), [shared]);
        assert!(movable(&slices[1..], &pod).is_empty());
    }
}
