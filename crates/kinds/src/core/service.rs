//! Services. Choosing their addresses and node ports needs the others, so the API server does that.

use foldhash::HashSet;
use skeg_api::{Time, Value, names, value};

use crate::{
    At, Fault, Kind, Write,
    defaults::{change_items, fill},
    meta, syntax,
    table::{self, NONE},
};

pub(crate) static SERVICE: Kind = Kind {
    name: names::dns_1035_label,
    prepare,
    validate,
    validate_status: |at| {
        at.field("status.loadBalancer.ingress")
            .forbidden_if(at.get("spec.type") != "LoadBalancer", "may only be used when `spec.type` is 'LoadBalancer'")
            .with(load_balancer_status);
    },
    creates_on_update: true,
    returns_deleted: true,
    selectable: &["spec.clusterIP", "spec.type"],
    columns: "Name, Type, Cluster-IP, External-IP, Port(s), Age, Selector*",
    cells,
    ..Kind::PLAIN
};

fn has_node_ports(spec: &Value) -> bool {
    matches!(spec["type"].str(), "NodePort" | "LoadBalancer")
}

fn is_external(spec: &Value) -> bool {
    has_node_ports(spec) || spec["type"] == "ClusterIP" && spec["externalIPs"].is_set()
}

fn has_health_port(spec: &Value) -> bool {
    spec["type"] == "LoadBalancer" && spec["externalTrafficPolicy"] == "Local"
}

pub(super) fn defaults(service: &mut Value) {
    let spec = &mut service["spec"];
    fill(spec, "type", "ClusterIP");
    fill(spec, "sessionAffinity", "None");
    match spec["sessionAffinity"].str() {
        "None" => drop(spec.remove("sessionAffinityConfig")),
        "ClientIP" => fill(spec, "sessionAffinityConfig.clientIP.timeoutSeconds", 10800),
        _ => {}
    }
    change_items(spec, "ports", |port| {
        if port["targetPort"].is_zero() {
            port.set("targetPort", port["port"].clone());
        }
    });
    if is_external(spec) {
        fill(spec, "externalTrafficPolicy", "Cluster");
    }
    if spec["type"] != "ExternalName" {
        fill(spec, "internalTrafficPolicy", "Cluster");
    }
    if spec["type"] == "LoadBalancer" {
        fill(spec, "allocateLoadBalancerNodePorts", true);
        change_items(service, "status.loadBalancer.ingress", |ingress| {
            if ingress["ip"].is_set() {
                fill(ingress, "ipMode", "VIP");
            }
        });
    }
}

fn prepare(service: &mut Value, write: &Write) {
    if !write.subresource.is_empty() {
        return;
    }
    if service["spec"]["type"] != "LoadBalancer" {
        service["status"].set("loadBalancer", value!({}));
    }
    let (spec, old) = (&mut service["spec"], &write.old["spec"]);
    if !write.is_create() {
        keep_allocations(spec, old);
        drop_what_the_type_no_longer_uses(spec, old);
    }
    if spec["clusterIP"].is_set()
        && (spec["clusterIPs"].is_null()
            || spec["clusterIPs"] == old["clusterIPs"] && spec["clusterIP"] != old["clusterIP"])
    {
        spec["clusterIPs"] = value!([spec["clusterIP"]]);
    }
    if spec["type"] != "ExternalName" {
        // With no selector and no address, a Service stands for whatever endpoints it is given.
        let is_open = spec["clusterIP"] == "None" && spec["selector"].is_null();
        fill(spec, "ipFamilyPolicy", &old["ipFamilyPolicy"]);
        fill(spec, "ipFamilyPolicy", if is_open { "RequireDualStack" } else { "SingleStack" });
        let is_dual = is_open && spec["ipFamilyPolicy"] != "SingleStack";
        fill(spec, "ipFamilies", if is_dual { value!(["IPv4", "IPv6"]) } else { value!(["IPv4"]) });
    }
}

/// A client that sends its manifest again keeps the address and ports that it was given.
fn keep_allocations(spec: &mut Value, old: &Value) {
    if spec["type"] != "ExternalName" {
        fill(spec, "clusterIP", &old["clusterIP"]);
        fill(spec, "clusterIPs", &old["clusterIPs"]);
    }
    if has_node_ports(spec) && spec["allocateLoadBalancerNodePorts"].as_bool() != Some(false) {
        let taken: Vec<_> = spec["ports"].items().iter().map(|port| port["nodePort"].clone()).collect();
        change_items(spec, "ports", |port| {
            let before = old["ports"]
                .items()
                .iter()
                .find(|before| before["name"] == port["name"] && !taken.contains(&before["nodePort"]));
            fill(port, "nodePort", before.map(|before| &before["nodePort"]));
        });
    }
    if has_health_port(spec) {
        fill(spec, "healthCheckNodePort", &old["healthCheckNodePort"]);
    }
}

/// A client that changes the type need not clear what the old one filled in.
fn drop_what_the_type_no_longer_uses(spec: &mut Value, old: &Value) {
    type Uses = fn(&Value) -> bool;
    let fields: [(&[&str], Uses); 4] = [
        (&["clusterIP", "clusterIPs", "ipFamilies", "ipFamilyPolicy", "internalTrafficPolicy"], |spec| {
            spec["type"] != "ExternalName"
        }),
        (&["allocateLoadBalancerNodePorts", "loadBalancerClass"], |spec| spec["type"] == "LoadBalancer"),
        (&["healthCheckNodePort"], has_health_port),
        (&["externalTrafficPolicy"], is_external),
    ];
    for (names, uses) in fields {
        if uses(old) && !uses(spec) {
            spec.map_mut().retain(|key, value| !names.contains(&key.as_str()) || *value != old[key.as_str()]);
        }
    }
    if has_node_ports(old) && !has_node_ports(spec) {
        change_items(spec, "ports", |port| {
            if old["ports"].items().iter().any(|before| before["nodePort"] == port["nodePort"]) {
                port.remove("nodePort");
            }
        });
    }
}

fn validate(service: At) {
    let at = service.field("spec");
    let service_type = at.field("type").one_of(&["ClusterIP", "ExternalName", "LoadBalancer", "NodePort"]).str();
    let is_headless = at.get("clusterIP") == "None";
    if service_type == "ExternalName" {
        for field in ["clusterIPs", "ipFamilies", "ipFamilyPolicy"] {
            at.field(field).forbidden_if(true, "may not be set for ExternalName services");
        }
        at.field("externalName").required().is(|name| names::dns_subdomain(name.strip_suffix('.').unwrap_or(name)));
    } else {
        addresses(at, is_headless);
        if !is_headless {
            at.field("ports").required();
        }
        at.field("externalName").with(|name| name.warn("is ignored when spec.type is not \"ExternalName\""));
    }
    ports(at.field("ports"), service_type == "ClusterIP");
    at.field("selector").with(meta::labels);
    at.field("sessionAffinity").one_of(&["ClientIP", "None"]);
    at.field("sessionAffinityConfig.clientIP.timeoutSeconds").between(1, 86400);
    at.field("externalIPs").each_is(syntax::endpoint_ip);
    at.field("internalTrafficPolicy").one_of(&["Cluster", "Local"]);
    at.field("externalTrafficPolicy")
        .invalid_if(!is_external(at.value), "may only be set for externally-accessible services")
        .one_of(&["Cluster", "Local"]);
    at.field("trafficDistribution").one_of(&["PreferClose", "PreferSameZone", "PreferSameNode"]);

    let (is_balanced, only_balanced) =
        (service_type == "LoadBalancer", "may only be used when `type` is 'LoadBalancer'");
    at.member("LoadBalancerSourceRanges")
        .holding(at.get("loadBalancerSourceRanges"))
        .forbidden_if(!is_balanced, only_balanced)
        .each_is(|range| syntax::cidr(range.trim()));
    at.field("allocateLoadBalancerNodePorts").forbidden_if(!is_balanced, only_balanced);
    let class = at.field("loadBalancerClass").forbidden_if(!is_balanced, only_balanced).is(names::qualified_name);
    if is_balanced && at.old["type"] == "LoadBalancer" && class.is_changed() {
        class.invalid("may not change once set");
    }
    let problem = "may only be set when `type` is 'LoadBalancer' and `externalTrafficPolicy` is 'Local'";
    let health_port = at.field("healthCheckNodePort").port().invalid_if(!has_health_port(at.value), problem);
    if has_health_port(at.value) && has_health_port(at.old) {
        health_port.frozen("field is immutable");
    }
    for field in ["loadBalancerIP", "externalIPs"].into_iter().filter(|_| is_headless) {
        at.field(field).with(|ignored| ignored.warn("is ignored for headless services"));
    }
}

fn addresses(at: At, is_headless: bool) {
    let addresses = at.field("clusterIPs").each_is(|address| syntax::ip(address).filter(|_| address != "None"));
    addresses.invalid_if(!at.has("clusterIP"), "must be empty when `clusterIP` is not specified");
    addresses.invalid_if(
        at.has("clusterIP") && addresses.value[0] != *at.get("clusterIP"),
        "first value must match `clusterIP`",
    );
    let first = addresses.index(0);
    first.invalid_if(
        is_headless && has_node_ports(at.value),
        format_args!("may not be set to 'None' for {} services", at.get("type").str()),
    );
    first.invalid_if(first.old.is_set() && first.is_changed(), "may not change once set");

    let policy = at.field("ipFamilyPolicy").one_of(&["PreferDualStack", "RequireDualStack", "SingleStack"]);
    let families = at.field("ipFamilies").each_one_of(&["IPv4", "IPv6"]).unique("");
    if !is_headless || at.has("selector") {
        policy.invalid_if(policy.value == "RequireDualStack", "this cluster is not configured for dual-stack services");
        families.each(|family| {
            family.invalid_if(family.value == "IPv6", "not configured on this cluster");
        });
        addresses.index(1).invalid_if(true, "this cluster is not configured for dual-stack services");
    }
}

/// A port of a Service or of Endpoints, one of `count`.
pub(super) fn named_port(at: At, count: usize) {
    let name = at.field("name").is(names::dns_label);
    if count > 1 {
        name.required();
    }
    at.field("port").port();
    at.field("protocol").one_of(syntax::PROTOCOLS);
    at.field("appProtocol").is(names::qualified_name);
}

fn ports(at: At, is_internal: bool) {
    let mut seen = HashSet::default();
    at.unique("name").each(|port| {
        named_port(port, at.value.items().len());
        port.field("targetPort").with(syntax::port_or_name);
        let node_port = port.field("nodePort").forbidden_if(is_internal, "may not be used when `type` is 'ClusterIP'");
        for (role, number, blamed) in [("port", port.get("port"), port), ("nodePort", node_port.value, node_port)] {
            if number.is_set() && !seen.insert((role, number.int(), port.get("protocol").text())) {
                blamed.fail(Fault::Duplicate, "");
            }
        }
    });
}

/// The `ingress` list of a Service's or an Ingress's status.
pub(crate) fn load_balancer_status(at: At) {
    at.each(|ingress| {
        ingress.field("ip").is(syntax::ip);
        ingress
            .field("ipMode")
            .forbidden_if(!ingress.has("ip"), "may not be specified when `ip` is not set")
            .one_of(&["Proxy", "VIP"]);
        ingress.field("hostname").is(|name| {
            names::dns_subdomain(name)
                .or(syntax::unless(syntax::ip(name).is_some(), "must be a DNS name, not an IP address"))
        });
    });
}

pub(crate) fn load_balancer_addresses(object: &Value) -> impl Iterator<Item = &str> {
    object
        .at("status.loadBalancer.ingress")
        .items()
        .iter()
        .filter_map(|ingress| ingress.get("ip").or(ingress.get("hostname"))?.as_str())
}

fn cells(service: &Value, _: Time) -> Value {
    let spec = &service["spec"];
    let external = match spec["type"].str() {
        "ExternalName" => spec["externalName"].str().into(),
        "LoadBalancer" => {
            table::joined(load_balancer_addresses(service).chain(spec["externalIPs"].strs()), "<pending>")
        }
        _ => table::joined(spec["externalIPs"].strs(), NONE),
    };
    let ports = spec["ports"].items().iter().map(|port| {
        let node_port = port.get("nodePort").map(|number| format!(":{number}")).unwrap_or_default();
        format!("{}{node_port}/{}", port["port"], port["protocol"].str())
    });
    value!([
        spec["type"],
        table::or(&spec["clusterIP"], NONE),
        external,
        table::joined(ports, NONE),
        table::labels(&spec["selector"])
    ])
}
