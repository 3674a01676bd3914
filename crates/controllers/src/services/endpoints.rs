//! Endpoints objects, the older and smaller form of a Service's endpoints.

use skeg_api::{
    Object, Resource, Value,
    core::{EndpointSubset, Endpoints, Pod, Service},
    value,
};
use skeg_client::{Cache, Context, Driver};

use super::{address, hostname, labels, members, ports, target, watch_pods};

const MANAGER_LABEL: &str = "endpoints.kubernetes.io/managed-by";
const MANAGER: &str = "endpoint-controller";
const OVER_CAPACITY: &str = "endpoints.kubernetes.io/over-capacity";
const MOST_ADDRESSES: usize = 1000;

pub fn run(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, MANAGER);
    let services: Cache<Service> = driver.primary();
    let all_endpoints: Cache<Endpoints> = driver.primary();
    let pods = watch_pods(&mut driver, &services);
    driver.run(move |key, plan| {
        let existing = all_endpoints.at(key);
        let Some(service) = services.at(key) else {
            if let Some(left) = existing.filter(|left| left.labels().get(MANAGER_LABEL) == Some(MANAGER)) {
                plan.delete(&left);
            }
            return;
        };
        let Some(mut members) = members(&service, &pods) else { return };
        members.retain(|pod| service.spec().publish_not_ready_addresses() || !pod.is_terminating());

        let mut endpoints = existing.clone().unwrap_or_else(|| Endpoints::named(&key.namespace, &key.name));
        let (mut labels, mut annotations) = (labels(&service), endpoints.annotations().clone());
        labels.insert(MANAGER_LABEL, MANAGER);
        annotations.remove(OVER_CAPACITY);
        if members.len() > MOST_ADDRESSES {
            annotations.insert(OVER_CAPACITY, "truncated");
            members.sort_by_key(|pod| !pod.is_ready());
            members.truncate(MOST_ADDRESSES);
        }
        endpoints.meta_mut().set_labels(labels);
        endpoints.meta_mut().set_annotations(annotations);
        endpoints.set_subsets(subsets(&service, members));
        match existing {
            Some(existing) if existing == endpoints => return,
            Some(_) => plan.update(endpoints),
            None => plan.create(endpoints),
        }
        .or_warn(&service, "FailedToUpdateEndpoint", "Failed to update endpoint");
    })
}

fn subsets(service: &Service, mut members: Vec<Pod>) -> Vec<EndpointSubset> {
    members.sort_by(|a, b| address(a).cmp(&address(b)));
    let mut subsets: Vec<EndpointSubset> = Vec::new();
    for pod in &members {
        let mut ports = ports(service, pod);
        if ports.is_empty() && !service.spec().ports().is_empty() {
            continue;
        }
        ports.iter_mut().filter(|port| port["name"] == "").for_each(|port| port.set("name", Value::Null));
        let subset = match subsets.iter().position(|subset| subset.raw()["ports"].items() == ports) {
            Some(at) => &mut subsets[at],
            None => subsets.push_mut(EndpointSubset::new().with_ports(ports)),
        };
        let mut entry = value!({"ip": address(pod), "nodeName": pod.spec().node_name(), "targetRef": target(pod)});
        entry.set("hostname", hostname(service, pod));
        if pod.is_ready() || service.spec().publish_not_ready_addresses() {
            subset.addresses_mut().push(entry);
        } else {
            subset.not_ready_addresses_mut().push(entry);
        }
    }
    subsets
}
