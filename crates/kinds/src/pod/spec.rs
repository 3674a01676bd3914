use foldhash::HashSet;
use skeg_api::{
    Quantity, View,
    core::{PodSpec, ResourceRequirements},
    names,
};

use super::{container, placement, security, volume};
use crate::{At, Fault, meta, syntax};

/// A `PodSpec`, of a pod or of a template.
pub(super) fn validate(at: At) {
    at.field("volumes").unique("name").each(volume::validate);
    at.field("resourceClaims").unique("name").each(|claim| {
        claim.field("name").required().is(names::dns_label);
        let sources = ["resourceClaimName", "resourceClaimTemplateName"]
            .map(|name| claim.field(name).is(names::dns_subdomain).is_set());
        claim.invalid_if(
            sources[0] == sources[1],
            "must specify one of: `resourceClaimName`, `resourceClaimTemplateName`",
        );
    });
    containers(at);
    at.field("restartPolicy").required().one_of(&["Always", "OnFailure", "Never"]);
    at.field("nodeSelector").with(meta::labels);
    at.field("affinity").with(placement::affinity);
    at.field("topologySpreadConstraints").with(placement::spread);
    at.field("tolerations").with(placement::tolerations);
    security::pod(at);
    dns(at);
    at.field("readinessGates").each(|gate| {
        gate.field("conditionType").is(names::qualified_name);
    });
    at.field("schedulingGates").unique("name").each(|gate| {
        gate.holding(gate.get("name")).is(names::qualified_name);
    });
    for field in ["serviceAccountName", "nodeName", "priorityClassName", "runtimeClassName"] {
        at.field(field).is(names::dns_subdomain);
    }
    at.field("activeDeadlineSeconds").between(1, i32::MAX.into());
    at.field("preemptionPolicy").one_of(&["PreemptLowerPriority", "Never"]);
    at.field("overhead").with(container::resource_list);
    at.field("os").with(|os| {
        os.field("name").required();
        os.holding(os.get("name")).optional().one_of(&["linux", "windows"]);
    });
    at.field("resources").with(|resources| own_resources(resources, View::of(at.value)));
}

fn containers(at: At) {
    let mut names = HashSet::default();
    let volumes = at.get("volumes").items().iter().map(|volume| (volume["name"].str(), volume)).collect();
    at.field("containers").required();
    for (list, role) in [
        ("containers", container::Role::Main),
        ("initContainers", container::Role::Init),
        ("ephemeralContainers", container::Role::Ephemeral),
    ] {
        let mut host_ports = HashSet::default();
        at.field(list).each(|one| {
            container::validate(one, at.value, &volumes, role);
            if !names.insert(one.get("name").text()) && !one.get("name").is_zero() {
                one.field("name").fail(Fault::Duplicate, "");
            }
            // Init containers run one at a time.
            if role == container::Role::Init {
                host_ports.clear();
            }
            one.field("ports").each(|port| {
                port.field("hostPort").with(|host_port| {
                    let key =
                        format!("{}/{}/{}", port.get("protocol").str(), port.get("hostIP").str(), host_port.value);
                    if !host_ports.insert(key.clone()) {
                        host_port.holding(&key.into()).fail(Fault::Duplicate, "");
                    }
                    let is_mismatch = at.get("hostNetwork").is_true() && host_port.value != port.get("containerPort");
                    host_port.invalid_if(is_mismatch, "must match `containerPort` when `hostNetwork` is true");
                });
            });
        });
    }
}

fn own_resources(at: At, spec: &PodSpec) {
    at.field("claims").forbidden_if(true, "claims may not be set for Resources at pod-level");
    for side in ["limits", "requests"] {
        at.field(side).each_entry(|name, amount| {
            if !name.starts_with("hugepages-") {
                amount.holding(&name.into()).one_of(&["cpu", "hugepages-", "memory"]);
            }
        });
    }
    container::resources(at, spec.raw());
    for (name, needed) in spec.container_total(ResourceRequirements::requests) {
        at.field("requests").key(&name).with(|request| {
            let is_short = request.quantity().unwrap_or(Quantity::ZERO) < needed;
            request.invalid_if(
                is_short,
                format_args!("must be greater than or equal to aggregate container requests of {needed}"),
            );
        });
    }
}

fn dns(at: At) {
    at.field("dnsPolicy").required().one_of(&["ClusterFirstWithHostNet", "ClusterFirst", "Default", "None"]);
    let config = at.field("dnsConfig");
    if at.get("dnsPolicy") == "None" {
        config.required_because("must provide `dnsConfig` when `dnsPolicy` is None").with(|config| {
            config
                .field("nameservers")
                .required_because("must provide at least one DNS nameserver when `dnsPolicy` is None");
        });
    }
    config.with(|config| {
        let (servers, searches) = (config.field("nameservers"), config.field("searches"));
        servers
            .invalid_if(servers.value.items().len() > 3, "must not have more than 3 nameservers")
            .each_is(syntax::ip);
        searches.invalid_if(searches.value.items().len() > 32, "must not have more than 32 search paths");
        let length: usize = searches.value.strs().map(|domain| domain.len() + 1).sum();
        searches
            .invalid_if(length > 2049, "must not have more than 2048 characters (including spaces) in the search list");
        searches.each_is(|domain| {
            names::dns_subdomain(&domain.trim_end_matches('.').replace('_', "a")).filter(|_| domain != ".")
        });
        config.field("options").each(|option| {
            option.holding(option.get("name")).required_because("must not be empty");
        });
    });
    at.field("hostname").is(names::dns_label);
    at.field("subdomain").is(names::dns_label);
    at.field("hostAliases").each(|alias| {
        alias.field("ip").is(syntax::ip);
        alias.field("hostnames").each_is(names::dns_subdomain);
    });
}
