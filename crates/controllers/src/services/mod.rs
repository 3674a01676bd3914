//! Where a Service's traffic should go, as EndpointSlices and as Endpoints.

pub mod endpoint_slices;
pub mod endpoints;
pub mod mirroring;
mod packing;

use skeg_api::{
    IntOrString, MapOf, Object, Text, Value,
    core::{Pod, Service, ServicePort},
    value,
};
use skeg_client::{Cache, Change, Driver, Key, selector_of};

const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

/// Queues the Services of a pod whose change could show in their endpoints.
fn watch_pods(driver: &mut Driver, services: &Cache<Service>) -> Cache<Pod> {
    let services = services.clone();
    driver.watch(move |change: Change<Pod>, queue| {
        let shown = |pod| (Pod::labels(pod), address(pod), pod.is_ready(), pod.is_terminating());
        if change.alters(shown) {
            let addressed = change.states().filter(|pod| address(pod).is_some());
            queue.extend(addressed.flat_map(|pod| services.selecting(pod)).map(|service| Key::of(&service)));
        }
    })
}

/// The Service's pods that have an address, or `None` if its endpoints are someone else's to write.
fn members(service: &Service, pods: &Cache<Pod>) -> Option<Vec<Pod>> {
    let selector = selector_of(service.raw()).filter(|_| service.spec().r#type() != "ExternalName")?;
    let mut members = pods.select(service.namespace(), &selector);
    members.retain(|pod| address(pod).is_some());
    Some(members)
}

fn address(pod: &Pod) -> Option<&str> {
    Some(pod.status().pod_ip()).filter(|ip| !ip.is_empty() && !pod.is_finished())
}

fn target(pod: &Pod) -> Value {
    value!({"kind": "Pod", "namespace": pod.namespace(), "name": pod.name(), "uid": pod.uid()})
}

fn hostname<'a>(service: &Service, pod: &'a Pod) -> Option<&'a str> {
    Some(pod.spec().hostname()).filter(|name| !name.is_empty() && pod.spec().subdomain() == service.name())
}

/// The Service's ports as this pod serves them. A named port that the pod lacks is left out.
fn ports(service: &Service, pod: &Pod) -> Vec<Value> {
    let resolve = |port: &ServicePort| match port.target_port() {
        Some(IntOrString::Str(name)) => {
            let sidecars = pod.spec().init_containers().iter().filter(|container| container.is_sidecar());
            let mut offered = pod.spec().containers().iter().chain(sidecars).flat_map(|container| container.ports());
            Some(offered.find(|own| own.name() == name && own.protocol() == port.protocol())?.container_port())
        }
        Some(IntOrString::Int(number)) => Some(number),
        None => Some(port.port()),
    };
    let served = service.spec().ports().iter().filter_map(|port| {
        let mut served = value!({"name": port.name(), "port": resolve(port)?, "protocol": port.protocol()});
        served.set("appProtocol", port.app_protocol());
        Some(served)
    });
    served.collect()
}

fn labels(service: &Service) -> MapOf<Text> {
    let mut labels = service.labels().clone();
    labels.remove(HEADLESS_LABEL);
    if service.spec().cluster_ip() == "None" {
        labels.insert(HEADLESS_LABEL, "");
    }
    labels
}
