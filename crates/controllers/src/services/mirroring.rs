//! EndpointSlices that repeat the Endpoints which users write for Services with no selector.

use skeg_api::{
    Object,
    core::{Endpoints, Service},
    value,
};
use skeg_client::{Cache, Context, Driver};

use super::packing::{Groups, Slices};

const MOST_PER_SUBSET: usize = 1000;

pub fn run(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "endpoint-slice-mirroring-controller");
    let services: Cache<Service> = driver.primary();
    let all_endpoints: Cache<Endpoints> = driver.primary();
    let slices = Slices::watch(&mut driver, "endpointslicemirroring-controller.k8s.io");
    driver.run(move |key, plan| {
        let is_manual = services.at(key).is_some_and(|service| service.spec().selector().is_empty());
        match all_endpoints.at(key).filter(|endpoints| is_manual && wants_mirror(endpoints)) {
            Some(endpoints) => slices.write(plan, &endpoints, endpoints.labels().clone(), groups(&endpoints)),
            None => slices.remove(plan, key),
        }
    })
}

fn wants_mirror(endpoints: &Endpoints) -> bool {
    endpoints.labels().get("endpointslice.kubernetes.io/skip-mirror") != Some("true")
        && !endpoints.annotations().contains("control-plane.alpha.kubernetes.io/leader")
}

fn groups(endpoints: &Endpoints) -> Groups {
    let mut groups = Groups::default();
    for subset in endpoints.subsets() {
        // In a slice, a port with no name has an empty one.
        let mut ports = subset.raw()["ports"].items().to_vec();
        ports.iter_mut().for_each(|port| port["name"] = port["name"].text().into());
        let ready = subset.addresses().iter().map(|address| (address, true));
        let unready = subset.not_ready_addresses().iter().map(|address| (address, false));
        for (address, is_ready) in ready.chain(unready).take(MOST_PER_SUBSET) {
            let mut endpoint = value!({"addresses": [address.ip()], "conditions": {"ready": is_ready}});
            for field in ["hostname", "nodeName", "targetRef"] {
                endpoint.set(field, &address.raw()[field]);
            }
            groups.add(ports.clone(), endpoint.into());
        }
    }
    groups
}
