//! Spreading endpoints over EndpointSlices with few writes: an endpoint stays in the slice that it is in.

use std::collections::BTreeMap;

use skeg_api::{
    MapOf, Object, Resource, Text, Value,
    discovery::{Endpoint, EndpointSlice},
};
use skeg_client::{Cache, Change, Driver, Index, Key, Plan};

use crate::shared::{generate_name, ownership::is_controlled_by};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";
const MANAGER_LABEL: &str = "endpointslice.kubernetes.io/managed-by";
const MOST_PER_SLICE: usize = 100;

/// Endpoints that can share a slice.
pub struct Group {
    address_type: &'static str,
    ports: Vec<Value>,
    /// By address and pod name.
    endpoints: BTreeMap<(Text, Text), Endpoint>,
}

#[derive(Default)]
pub struct Groups(Vec<Group>);

impl Groups {
    pub fn add(&mut self, ports: Vec<Value>, endpoint: Endpoint) {
        let identity = identity(&endpoint);
        let address_type = if identity.0.contains(':') { "IPv6" } else { "IPv4" };
        self.group(address_type, ports).endpoints.insert(identity, endpoint);
    }

    /// Where there are no endpoints, an empty slice says so.
    pub fn or_placeholder(mut self) -> Self {
        if self.0.is_empty() {
            self.group("IPv4", Vec::new());
        }
        self
    }

    fn group(&mut self, address_type: &'static str, ports: Vec<Value>) -> &mut Group {
        match self.0.iter().position(|group| group.address_type == address_type && group.ports == ports) {
            Some(at) => &mut self.0[at],
            None => self.0.push_mut(Group { address_type, ports, endpoints: BTreeMap::new() }),
        }
    }
}

fn identity(endpoint: &Endpoint) -> (Text, Text) {
    (endpoint.raw()["addresses"][0].text(), endpoint.raw()["targetRef"]["name"].text())
}

/// The slices that one controller manages.
pub struct Slices {
    cache: Cache<EndpointSlice>,
    manager: &'static str,
}

impl Slices {
    pub fn watch(driver: &mut Driver, manager: &'static str) -> Self {
        let cache = driver.watch(move |change: Change<EndpointSlice>, queue| {
            for slice in change.states().filter(|slice| slice.labels().get(MANAGER_LABEL) == Some(manager)) {
                queue.extend(slice.labels().get(SERVICE_LABEL).map(|service| Key::new(slice.namespace(), service)));
            }
        });
        Self { cache, manager }
    }

    fn of(&self, key: &Key) -> Vec<EndpointSlice> {
        let mut slices = self.cache.lookup(Index::LABEL, &[&key.namespace, SERVICE_LABEL, &key.name]);
        slices.retain(|slice| slice.labels().get(MANAGER_LABEL) == Some(self.manager) && !slice.is_terminating());
        slices
    }

    pub fn remove(&self, plan: &mut Plan, key: &Key) {
        for slice in self.of(key) {
            plan.delete(&slice);
        }
    }

    pub fn write(&self, plan: &mut Plan, owner: &impl Resource, mut labels: MapOf<Text>, Groups(groups): Groups) {
        labels.insert(SERVICE_LABEL, owner.name());
        labels.insert(MANAGER_LABEL, self.manager);
        let mut unused = self.of(&Key::of(owner));
        let mut wanted: Vec<(Option<EndpointSlice>, &Group, Vec<Endpoint>)> = Vec::new();
        for group in &groups {
            let is_of_group = |slice: &mut EndpointSlice| {
                is_controlled_by(slice, owner)
                    && slice.address_type() == group.address_type
                    && slice.raw()["ports"].items() == group.ports
            };
            let existing: Vec<EndpointSlice> = unused.extract_if(.., is_of_group).collect();
            let mut contents = pack(&existing, group.endpoints.clone()).into_iter();
            for (slice, endpoints) in existing.into_iter().zip(contents.by_ref()) {
                if endpoints.is_empty() && (!group.endpoints.is_empty() || !wanted.is_empty()) {
                    unused.push(slice);
                } else {
                    wanted.push((Some(slice), group, endpoints));
                }
            }
            wanted.extend(contents.map(|endpoints| (None, group, endpoints)));
        }

        for (existing, group, endpoints) in wanted {
            let existing = existing.or_else(|| {
                let fits = |slice: &EndpointSlice| {
                    is_controlled_by(slice, owner) && slice.address_type() == group.address_type
                };
                Some(unused.remove(unused.iter().position(fits)?))
            });
            let mut slice = existing.clone().unwrap_or_else(|| {
                let mut slice = EndpointSlice::named(owner.namespace(), "").with_address_type(group.address_type);
                generate_name(plan, &mut slice, &format!("{}-", owner.name()));
                slice.meta_mut().set_owner_references([owner.controller_reference()]);
                slice
            });
            slice.meta_mut().set_labels(labels.clone());
            if slice.endpoints() != endpoints || slice.raw()["ports"].items() != group.ports {
                slice = slice.with_endpoints(endpoints).with_ports(group.ports.clone());
            }
            match existing {
                Some(existing) if existing == slice => continue,
                Some(_) => plan.update(slice),
                None => plan.create(slice),
            }
            .or_warn(owner, "FailedToUpdateEndpointSlices", "Error updating Endpoint Slices");
        }
        // New slices come first, so that no endpoint is ever missing.
        plan.then();
        for slice in unused {
            plan.delete(&slice);
        }
    }
}

/// The next content of each existing slice, and then of any new ones. There is always at least one.
fn pack(existing: &[EndpointSlice], mut homeless: BTreeMap<(Text, Text), Endpoint>) -> Vec<Vec<Endpoint>> {
    let keep =
        |slice: &EndpointSlice| slice.endpoints().iter().filter_map(|old| homeless.remove(&identity(old))).collect();
    let mut contents: Vec<Vec<Endpoint>> = existing.iter().map(keep).collect();
    let mut homeless = homeless.into_values();
    // Slices that must be written anyway are filled first.
    let mut order: Vec<usize> = (0..existing.len()).collect();
    order.sort_by_key(|at| existing[*at].endpoints() == contents[*at]);
    for at in order {
        let room = MOST_PER_SLICE.saturating_sub(contents[at].len());
        contents[at].extend(homeless.by_ref().take(room));
    }
    while homeless.len() > 0 || contents.is_empty() {
        contents.push(homeless.by_ref().take(MOST_PER_SLICE).collect());
    }
    contents
}

#[cfg(test)]
mod tests {
    use super::*;

    fn endpoints(numbers: impl Iterator<Item = usize>) -> BTreeMap<(Text, Text), Endpoint> {
        let all = numbers.map(|number| Endpoint::new().with_addresses([format!("10.0.0.{number}")]));
        all.map(|endpoint| (identity(&endpoint), endpoint)).collect()
    }

    #[test]
    fn replacing_one_endpoint_rewrites_one_slice() {
        let first = pack(&[], endpoints(0..250));
        assert_eq!(first.iter().map(Vec::len).collect::<Vec<_>>(), [100, 100, 50]);
        let slices: Vec<_> = first.iter().map(|content| EndpointSlice::new().with_endpoints(content)).collect();
        let second = pack(&slices, endpoints(1..251));
        assert_eq!(first.iter().zip(&second).filter(|(before, after)| before != after).count(), 1);
    }
}
