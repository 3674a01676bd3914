//! EndpointSlices for Services that have a selector.

use skeg_api::{
    Object,
    core::{Node, Pod, Service},
    discovery::Endpoint,
    value,
};
use skeg_client::{Cache, Change, Context, Driver, Key};

use super::{
    address, hostname, labels, members,
    packing::{Groups, Slices},
    ports, target, watch_pods,
};

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

pub fn run(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "endpoint-slice-controller");
    let services: Cache<Service> = driver.primary();
    let pods = watch_pods(&mut driver, &services);
    let slices = Slices::watch(&mut driver, "endpointslice-controller.k8s.io");
    let (selectors, residents) = (services.clone(), pods.clone());
    let nodes = driver.watch(move |change: Change<Node>, queue| {
        if let Some(node) = change.latest().filter(|_| change.alters(|node| node.labels().get(ZONE_LABEL))) {
            let affected = residents.on_node(node.name()).into_iter().flat_map(|pod| selectors.selecting(&pod));
            queue.extend(affected.map(|service| Key::of(&service)));
        }
    });
    driver.run(move |key, plan| {
        let Some(service) = services.at(key).filter(|service| !service.is_terminating()) else { return };
        let Some(members) = members(&service, &pods) else { return slices.remove(plan, key) };
        let mut groups = Groups::default();
        for pod in &members {
            let node = nodes.get("", pod.spec().node_name());
            if node.is_some() || service.spec().publish_not_ready_addresses() {
                let zone = node.as_ref().and_then(|node| node.labels().get(ZONE_LABEL));
                groups.add(ports(&service, pod), endpoint(&service, pod, zone));
            }
        }
        slices.write(plan, &service, labels(&service), groups.or_placeholder());
    })
}

fn endpoint(service: &Service, pod: &Pod, zone: Option<&str>) -> Endpoint {
    let (serving, terminating) = (pod.is_ready(), pod.is_terminating());
    let ready = service.spec().publish_not_ready_addresses() || serving && !terminating;
    let mut endpoint = value!({
        "addresses": [address(pod)],
        "conditions": {"ready": ready, "serving": serving, "terminating": terminating},
        "nodeName": pod.spec().node_name(),
        "targetRef": target(pod),
    });
    endpoint.set("hostname", hostname(service, pod));
    endpoint.set("zone", zone);
    if let Some(distribution) = service.spec().traffic_distribution().filter(|_| ready) {
        if let Some(zone) = zone {
            endpoint["hints"]["forZones"] = value!([{"name": zone}]);
        }
        if distribution == "PreferSameNode" {
            endpoint["hints"]["forNodes"] = value!([{"name": pod.spec().node_name()}]);
        }
    }
    endpoint.into()
}
