//! Ingresses, NetworkPolicies, EndpointSlices, and the record of Service addresses.

mod ingress;
mod policy;

use std::net::IpAddr;

pub(crate) use ingress::{INGRESS, INGRESS_CLASS};
pub(crate) use policy::NETWORK_POLICY;
use skeg_api::{Value, names, value};

use crate::{
    At, Cidr, Kind,
    defaults::{Defaulters, fill},
    syntax, table,
};

pub(crate) const DEFAULTS: Defaulters = &[
    ("networking.v1.NetworkPolicyPort", |port| fill(port, "protocol", "TCP")),
    ("networking.v1.NetworkPolicySpec", |spec| {
        fill(
            spec,
            "policyTypes",
            if spec["egress"].is_set() { value!(["Ingress", "Egress"]) } else { value!(["Ingress"]) },
        );
    }),
    ("networking.v1.IngressClassParametersReference", |parameters| fill(parameters, "scope", "Cluster")),
    ("discovery.v1.EndpointPort", |port| {
        fill(port, "name", "");
        fill(port, "protocol", "TCP");
    }),
];

pub(crate) static ENDPOINT_SLICE: Kind = Kind {
    validate: endpoint_slice,
    generation: &["addressType", "endpoints", "ports", "metadata.labels"],
    columns: "Name, AddressType, Ports, Endpoints, Age",
    cells: |slice, _| {
        let ports = slice["ports"].items().iter().map(|port| table::or(port.get("port").unwrap_or(&port["name"]), "*"));
        let addresses = slice["endpoints"].items().iter().flat_map(|endpoint| endpoint["addresses"].strs());
        value!([slice["addressType"], table::abridged(ports, "<unset>"), table::abridged(addresses, "<unset>")])
    },
    ..Kind::PLAIN
};

fn endpoint_slice(at: At) {
    let address_type = at.field("addressType").required().one_of(&["FQDN", "IPv4", "IPv6"]).immutable();
    if address_type.value == "FQDN" {
        address_type.warn("FQDN endpoints are deprecated");
    }
    at.field("endpoints").max_items(1000).each(|endpoint| {
        endpoint.field("addresses").required_because("must contain at least 1 address").max_items(100).each_is(
            |address| match address_type.str() {
                "FQDN" => names::dns_subdomain(address.trim_end_matches('.')),
                family => syntax::endpoint_ip(address).or(syntax::unless(
                    address.contains(':') == (family == "IPv6"),
                    "must be of the slice's address type",
                )),
            },
        );
        endpoint.field("nodeName").is(names::dns_subdomain);
        endpoint.field("hostname").is(names::dns_label);
        for hints in ["hints.forZones", "hints.forNodes"] {
            endpoint.field(hints).max_items(8).unique("name");
        }
    });
    at.field("ports").max_items(20000).unique("name").each(|port| {
        port.field("name").optional().is(names::dns_label);
        port.field("protocol").one_of(syntax::PROTOCOLS);
        port.field("appProtocol").is(names::qualified_name);
    });
}

pub(crate) static IP_ADDRESS: Kind = Kind {
    name: |name| {
        syntax::unless(
            name.parse::<IpAddr>().is_ok_and(|address| address.to_string() == name),
            "must be an IP address in canonical form",
        )
    },
    validate: |at| {
        at.field("spec.parentRef").required().immutable().with(|parent| {
            parent.field("group").is(names::dns_subdomain);
            parent.field("namespace").is(names::path_segment);
            parent.field("resource").required().is(names::path_segment);
            parent.field("name").required().is(names::path_segment);
        });
    },
    columns: "Name, ParentRef",
    cells: |address, _| {
        let parent = &address["spec"]["parentRef"];
        let resource =
            ["resource", "group"].into_iter().filter_map(|key| parent[key].as_str()).collect::<Vec<_>>().join(".");
        let path = ["namespace", "name"].into_iter().filter_map(|key| parent[key].as_str());
        value!([[resource.as_str()].into_iter().chain(path).collect::<Vec<_>>().join("/")])
    },
    ..Kind::PLAIN
};

pub(crate) static SERVICE_CIDR: Kind = Kind {
    validate: |at| {
        let ranges = at.field("spec.cidrs").required_because("at least one CIDR required").each_is(|range| match range
            .parse::<Cidr>(
        ) {
            Ok(range) => {
                syntax::unless(range.nth(0) == range.address, "must not have bits set beyond the prefix length")
            }
            Err(problem) => Some(problem),
        });
        let families: Vec<_> = ranges.value.strs().map(|range| range.contains(':')).collect();
        ranges.invalid_if(
            families.len() > 2 || families.get(1) == families.first(),
            "may specify no more than one IP for each IP family",
        );
        ranges.invalid_if(!ranges.value.items().starts_with(ranges.old.items()), "field is immutable");
    },
    columns: "Name, CIDRs, Age",
    cells: |range: &Value, _| value!([table::joined(range["spec"]["cidrs"].strs(), "")]),
    ..Kind::PLAIN
};

#[cfg(test)]
mod tests {
    use crate::testing::Fixture;

    const GROUP: &str = "networking.k8s.io/v1";

    #[test]
    fn ingresses() {
        let rule = |path: &str| {
            format!(
                "spec: {{rules: [{{http: {{paths: [{{backend: {{service: {{name: a, port: {{number: 80}}}}}}, {path}}}]}}}}]}}"
            )
        };
        let ingress = Fixture(GROUP, "ingresses", "");
        ingress.check_creates(&format!("{} => ok", rule("path: /a, pathType: Prefix")));
        ingress.check_creates(&format!("{} => spec.rules[0].http.paths[0].pathType Required", rule("path: /")));
        ingress.check_creates(&format!(
            "{} => spec.rules[0].http.paths[0].path Invalid",
            rule("path: /a/../b, pathType: Exact")
        ));
        ingress.check_creates(
            "spec: {} => spec Invalid\n spec: {rules: [{host: 192.0.2.1}]} => spec.rules[0].host Invalid",
        );
    }

    #[test]
    fn policies_slices_and_addresses() {
        Fixture(GROUP, "networkpolicies", "").check_creates(
            "spec: {egress: [{to: [{}]}]} => spec.egress[0].to[0] Required
             spec: {ingress: [{from: [{ipBlock: {cidr: 192.0.2.0/24, except: [10.0.0.0/28]}}]}]} => spec.ingress[0].from[0].ipBlock.except[0] Invalid
             spec: {ingress: [{ports: [{port: 90, endPort: 80}]}]} => spec.ingress[0].ports[0].endPort Invalid",
        );
        Fixture("discovery.k8s.io/v1", "endpointslices", "addressType: IPv4").check_creates(
            "endpoints: [{addresses: [192.0.2.1]}], ports: [{port: 80}] => ok
             endpoints: [{addresses: ['2001:db8::1']}] => endpoints[0].addresses[0] Invalid",
        );
        Fixture(GROUP, "servicecidrs", "spec: {cidrs: [10.0.0.0/24]}")
            .check_updates("", "spec: {cidrs: [10.0.1.0/24]} => spec.cidrs Invalid");
    }
}
