use foldhash::{HashMap, HashSet};
use skeg_api::{
    Element, Quantity, Value,
    names::{self, Problem},
};

use super::security;
use crate::{
    At, Fault,
    syntax::{self, unless},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Main,
    Init,
    Ephemeral,
}

const PROBES: [&str; 3] = ["livenessProbe", "readinessProbe", "startupProbe"];
const ENV_FIELDS: &[&str] = &[
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "spec.nodeName",
    "spec.serviceAccountName",
    "status.hostIP",
    "status.hostIPs",
    "status.podIP",
    "status.podIPs",
];
pub(super) const VOLUME_FIELDS: &[&str] =
    &["metadata.annotations", "metadata.labels", "metadata.name", "metadata.namespace", "metadata.uid"];

pub(super) fn validate(at: At, spec: &Value, volumes: &HashMap<&str, &Value>, role: Role) {
    at.field("name").required().is(names::dns_label);
    at.field("image").required();
    at.field("terminationMessagePolicy").one_of(&["File", "FallbackToLogsOnError"]);
    at.field("ports").unique("name").each(|port| {
        port.field("name").is(names::port_name);
        port.field("containerPort").optional().required().port();
        port.field("hostPort").port();
        port.field("protocol").one_of(syntax::PROTOCOLS);
    });
    at.field("env").each(variable);
    at.field("envFrom").each(|source| {
        source.field("prefix").is(variable_name);
        let set = ["configMapRef", "secretRef"].map(|name| source.field(name).with(referenced_name).is_set());
        at.field("envFrom").invalid_if(set[0] == set[1], "must specify exactly one of: `configMapRef` or `secretRef`");
    });
    mounts(at, volumes);
    at.field("imagePullPolicy").one_of(&["Always", "IfNotPresent", "Never"]);
    resources(at.field("resources"), spec);
    at.field("resizePolicy").unique("resourceName").each(|policy| {
        let list = at.field("resizePolicy");
        list.holding(policy.get("resourceName")).required().one_of(&["cpu", "memory"]);
        let restart = list.holding(policy.get("restartPolicy")).required().one_of(&["NotRequired", "RestartContainer"]);
        restart.invalid_if(
            spec["restartPolicy"] == "Never" && restart.value != "NotRequired",
            "must be 'NotRequired' when `restartPolicy` is 'Never'",
        );
    });
    at.field("securityContext").with(|context| security::container(context, spec));

    let forbid = |fields: &[&str], why| {
        for field in fields {
            at.field(field).optional().forbidden_if(true, why);
        }
    };
    match role {
        Role::Main => forbid(&["restartPolicy"], "may not be set for non-init containers"),
        Role::Init if at.has("restartPolicy") => {
            at.field("restartPolicy").one_of(&["Always"]);
        }
        Role::Init => {
            return forbid(
                &[&["lifecycle"], &PROBES[..]].concat(),
                "may not be set for init containers without restartPolicy=Always",
            );
        }
        Role::Ephemeral => {
            at.field("targetContainerName").with(|target| {
                let mut others = spec["containers"].items().iter().chain(spec["initContainers"].items());
                if !others.any(|other| other["name"] == *target.value) {
                    target.fail(Fault::NotFound, "");
                }
            });
            let why = "cannot be set for an Ephemeral Container";
            at.field("volumeMounts").each(|mount| {
                mount.field("subPath").forbidden_if(true, why);
                mount.field("subPathExpr").forbidden_if(true, why);
            });
            return forbid(
                &[&["ports", "resources", "resizePolicy", "restartPolicy", "lifecycle"], &PROBES[..]].concat(),
                why,
            );
        }
    }
    for name in PROBES {
        at.field(name).with(|one| probe(one, name == "readinessProbe"));
    }
    for hook in ["lifecycle.postStart", "lifecycle.preStop"] {
        at.field(hook).with(|hook| {
            handler(hook, &["exec", "httpGet", "tcpSocket", "sleep"]);
            let (seconds, grace) = (hook.get("sleep.seconds"), spec["terminationGracePeriodSeconds"].int());
            let problem = format_args!("must be non-negative and less than terminationGracePeriodSeconds ({grace})");
            hook.field("sleep").holding(seconds).invalid_if(!(0..=grace).contains(&seconds.int()), problem);
        });
    }
}

fn referenced_name(at: At) {
    at.field("name").required().is(names::dns_subdomain);
}

fn variable_name(name: &str) -> Problem {
    let is_printable = name.bytes().all(|byte| (b' '..=b'~').contains(&byte) && byte != b'=');
    unless(
        is_printable,
        "a valid environment variable name must consist only of printable ASCII characters other than '='",
    )
}

fn variable(at: At) {
    at.field("name").required().is(variable_name);
    at.field("valueFrom").with(|source| {
        source.field("fieldRef").with(|selector| field_selector(selector, ENV_FIELDS));
        source.field("resourceFieldRef").with(resource_selector);
        for name in ["configMapKeyRef", "secretKeyRef"] {
            source.field(name).with(|selector| {
                selector.field("name").or_empty().is(names::dns_subdomain);
                selector.field("key").required().is(names::config_key);
            });
        }
        let problem = match source.value.entries().len() {
            0 => "must specify one of: `fieldRef`, `resourceFieldRef`, `configMapKeyRef` or `secretKeyRef`",
            _ if at.has("value") => "may not be specified when `value` is not empty",
            1 => return,
            _ => "may not have more than one field specified at a time",
        };
        source.holding(&"".into()).invalid(problem);
    });
}

pub(super) fn field_selector(at: At, supported: &[&str]) {
    at.field("fieldPath").required().with(|path| {
        let subscript = path.str().strip_suffix("']").and_then(|rest| rest.split_once("['"));
        let is_known = [ENV_FIELDS, VOLUME_FIELDS, &["spec.restartPolicy", "spec.schedulerName", "status.phase"]]
            .concat()
            .contains(&path.str());
        match subscript {
            _ if at.get("apiVersion") != "v1" => path.invalid("error converting fieldPath: unsupported pod version"),
            Some(("metadata.labels", key)) => {
                names::qualified_name(key).into_iter().for_each(|problem| at.invalid(problem))
            }
            Some(("metadata.annotations", key)) => {
                syntax::lowercase_qualified_name(key).into_iter().for_each(|problem| at.invalid(problem))
            }
            None if is_known => {
                path.one_of(supported);
            }
            _ => path.invalid(format_args!("error converting fieldPath: field label not supported: {}", path.str())),
        }
    });
}

pub(super) fn resource_selector(at: At) {
    const SUPPORTED: &[&str] = &[
        "limits.cpu",
        "limits.ephemeral-storage",
        "limits.memory",
        "requests.cpu",
        "requests.ephemeral-storage",
        "requests.memory",
    ];
    let resource = at.field("resource").required();
    if !resource.str().starts_with("limits.hugepages-") && !resource.str().starts_with("requests.hugepages-") {
        resource.one_of(SUPPORTED);
    }
    let divisors =
        if resource.str().ends_with(".cpu") { "1m 1" } else { "1 1k 1M 1G 1T 1P 1E 1Ki 1Mi 1Gi 1Ti 1Pi 1Ei" };
    let divisor = at.field("divisor");
    let is_supported = divisor.value == "0" || divisors.split(' ').any(|supported| divisor.value == supported);
    divisor.invalid_if(!is_supported, format_args!("the supported divisors are: {divisors}"));
}

fn mounts(at: At, volumes: &HashMap<&str, &Value>) {
    let volume = |name: &Value| volumes.get(name.str());
    let mounted: HashSet<_> = at.get("volumeMounts").items().iter().map(|mount| mount["name"].str()).collect();
    let mut paths = HashSet::default();
    at.field("volumeMounts").each(|mount| {
        if volume(mount.field("name").required().value).is_none() {
            mount.field("name").fail(Fault::NotFound, "");
        }
        let path = mount.field("mountPath").required();
        path.invalid_if(!paths.insert(path.value.text()), "must be unique");
        at.field("volumeMounts.subPath").holding(mount.get("subPath")).is(syntax::descending_path);
        mount
            .field("subPathExpr")
            .invalid_if(mount.has("subPath"), "subPathExpr and subPath are mutually exclusive")
            .is(syntax::descending_path);
        let (shown, propagation) = (at.field("volumeMounts.mountPropagation"), mount.get("mountPropagation"));
        let is_unprivileged_share = propagation == "Bidirectional" && !at.get("securityContext.privileged").is_true();
        shown.holding(propagation).one_of(&["Bidirectional", "HostToContainer", "None"]).forbidden_if(
            is_unprivileged_share,
            "Bidirectional mount propagation is available only to privileged containers",
        );
        let recursive = mount.field("recursiveReadOnly").one_of(&["Disabled", "IfPossible", "Enabled"]);
        let is_plain_read_only = mount.get("readOnly").is_true() && (propagation.is_null() || propagation == "None");
        recursive.forbidden_if(
            recursive.value != "Disabled" && !is_plain_read_only,
            "may only be specified when readOnly is true and mountPropagation is None",
        );
    });
    at.field("volumeDevices").each(|device| {
        let name = device.field("name").required();
        match volume(name.value) {
            None => name.fail(Fault::NotFound, ""),
            Some(volume) if volume["persistentVolumeClaim"].is_null() && volume["ephemeral"].is_null() => {
                name.invalid("can only use volume source type of PersistentVolumeClaim or Ephemeral for block mode");
            }
            Some(_) => {}
        }
        name.invalid_if(mounted.contains(name.str()), "must not already exist in volumeMounts");
        let path = device.field("devicePath").required().is(syntax::no_backsteps);
        path.invalid_if(!paths.insert(path.value.text()), "must be unique");
    });
}

fn probe(at: At, is_readiness: bool) {
    handler(at, &["exec", "httpGet", "tcpSocket", "grpc"]);
    at.counts(&["initialDelaySeconds", "timeoutSeconds", "periodSeconds", "successThreshold", "failureThreshold"]);
    at.field("terminationGracePeriodSeconds")
        .positive()
        .invalid_if(is_readiness, "must not be set for readinessProbes");
    at.field("successThreshold").invalid_if(!is_readiness && at.get("successThreshold").int() != 1, "must be 1");
}

fn handler(at: At, actions: &[&str]) {
    let Some(name) = at.union(actions, "handler") else { return };
    let action = at.field(name);
    action.field("port").with(syntax::port_or_name);
    action.field("scheme").one_of(&["HTTP", "HTTPS"]);
    for header in action.get("httpHeaders").items() {
        action.field("httpHeaders").holding(&header["name"]).is(|name| {
            let is_token = !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
            unless(
                is_token,
                "a valid HTTP header must consist of alphanumeric characters or '-' (e.g. 'X-Header-Name')",
            )
        });
    }
    if name == "exec" {
        action.field("command").required();
    }
}

/// Outside `kubernetes.io`, and so counted in whole units and never overcommitted.
fn is_extended(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/")
}

fn is_compute(name: &str) -> bool {
    matches!(name, "cpu" | "memory" | "ephemeral-storage") || name.starts_with("hugepages-")
}

const COUNTED: [&str; 9] = [
    "pods",
    "services",
    "replicationcontrollers",
    "resourcequotas",
    "secrets",
    "configmaps",
    "persistentvolumeclaims",
    "services.nodeports",
    "services.loadbalancers",
];

/// The name of any resource, as a quota or a LimitRange has it.
pub(crate) fn resource_name(name: &str) -> Problem {
    let bare = name.strip_prefix("requests.").or(name.strip_prefix("limits.")).unwrap_or(name);
    let is_standard = is_compute(bare) || bare == "storage" || COUNTED.contains(&name);
    names::qualified_name(name)
        .or(unless(is_standard || name.contains('/'), "must be a standard resource type or fully qualified"))
}

pub(crate) fn quantity_of(name: &str, at: At) {
    let is_fraction = at.quantity().is_some_and(|amount| !amount.is_whole());
    at.non_negative().invalid_if(is_fraction && (is_extended(name) || COUNTED.contains(&name)), "must be an integer");
}

pub(super) fn resource_list(at: At) {
    at.each_entry(|name, amount| {
        let is_allowed = if name.contains('/') { !name.starts_with("requests.") } else { is_compute(name) };
        amount
            .holding(&name.into())
            .is(resource_name)
            .invalid_if(!is_allowed, "must be a standard resource for containers");
        quantity_of(name, amount);
    });
}

pub(super) fn resources(at: At, spec: &Value) {
    let (limits, requests) = (at.field("limits").with(resource_list), at.field("requests").with(resource_list));
    for (name, request) in requests.value.entries() {
        let is_exact = is_extended(name) || name.starts_with("hugepages-");
        match (Quantity::read(&limits.value[name.as_str()]), Quantity::read(request)) {
            (None, _) if is_exact => limits.missing("Limit must be set for non overcommitable resources"),
            (Some(limit), Some(amount)) if amount > limit || is_exact && amount != limit => {
                let relation = if is_exact { "equal to" } else { "less than or equal to" };
                requests.holding(request).invalid(format_args!("must be {relation} {name} limit of {limit}"));
            }
            _ => {}
        }
    }
    let mut named = limits.value.entries().keys().chain(requests.value.entries().keys());
    let has_pages = named.clone().any(|name| name.starts_with("hugepages-"));
    at.forbidden_if(
        has_pages && !named.any(|name| name == "cpu" || name == "memory"),
        "HugePages require cpu or memory",
    );
    at.field("claims").unique("").each(|claim| {
        if !spec["resourceClaims"].items().iter().any(|declared| declared["name"] == *claim.get("name")) {
            claim
                .holding(claim.get("name"))
                .fail(Fault::NotFound, "must be one of the names in pod.spec.resourceClaims");
        }
    });
}
