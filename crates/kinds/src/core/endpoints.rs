use skeg_api::{Value, names, value};

use crate::{At, Kind, syntax, table};

pub(crate) static ENDPOINTS: Kind = Kind {
    validate: |at| {
        at.field("subsets").each(subset);
    },
    creates_on_update: true,
    columns: "Name, Endpoints, Age",
    cells: |endpoints, _| value!([table::abridged(endpoints["subsets"].items().iter().flat_map(targets), table::NONE)]),
    deprecation: "v1 Endpoints is deprecated in v1.33+; use discovery.k8s.io/v1 EndpointSlice",
    ..Kind::PLAIN
};

fn subset(at: At) {
    if !at.has("addresses") && !at.has("notReadyAddresses") {
        at.missing("must specify `addresses` or `notReadyAddresses`");
    }
    for list in ["addresses", "notReadyAddresses"] {
        at.field(list).each(|address| {
            address.field("ip").is(syntax::endpoint_ip);
            address.field("hostname").is(names::dns_label);
            address.field("nodeName").is(names::dns_subdomain);
        });
    }
    at.field("ports").each(|port| super::service::named_port(port, at.get("ports").items().len()));
}

fn targets(subset: &Value) -> Vec<String> {
    let addresses = table::pluck(&subset["addresses"], "ip");
    if subset["ports"].is_null() {
        return addresses.map(String::from).collect();
    }
    let hosts: Vec<_> = addresses.map(|ip| if ip.contains(':') { format!("[{ip}]") } else { ip.into() }).collect();
    subset["ports"]
        .items()
        .iter()
        .flat_map(|port| hosts.iter().map(move |host| format!("{host}:{}", port["port"])))
        .collect()
}
