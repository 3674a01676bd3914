use skeg_api::{Time, Value, names, value};

use crate::{
    At, Kind, core, syntax,
    table::{self, NONE},
};

const CLASS_ANNOTATION: &str = "kubernetes.io/ingress.class";

pub(crate) static INGRESS: Kind = Kind {
    validate,
    validate_status: |at| core::load_balancer_status(at.field("status.loadBalancer.ingress")),
    generation: &["spec"],
    columns: "Name, Class, Hosts, Address, Ports, Age",
    cells,
    ..Kind::PLAIN
};

pub(crate) static INGRESS_CLASS: Kind = Kind {
    validate: |at| {
        at.field("spec.controller").required().max_bytes(250).is(syntax::domain_prefixed_path).immutable();
        at.field("spec.parameters").with(typed_reference).with(|parameters| {
            let namespace = parameters.field("namespace").is(names::dns_label);
            match parameters.field("scope").one_of(&["Cluster", "Namespace"]).str() {
                "Namespace" => namespace.required_because("`parameters.scope` is set to 'Namespace'"),
                _ => namespace.forbidden_if(true, "`parameters.scope` is set to 'Cluster'"),
            };
        });
    },
    generation: &["spec"],
    columns: "Name, Controller, Parameters, Age",
    cells: |class, _| {
        let parameters = class["spec"].get("parameters").map(|parameters| {
            let group = parameters.get("apiGroup").map(|group| format!(".{}", group.str())).unwrap_or_default();
            format!("{}{group}/{}", parameters["kind"].str(), parameters["name"].str())
        });
        value!([class["spec"]["controller"], parameters.unwrap_or(NONE.into())])
    },
    ..Kind::PLAIN
};

fn validate(at: At) {
    let spec = at.field("spec");
    spec.invalid_if(
        !spec.has("rules") && !spec.has("defaultBackend"),
        "either `defaultBackend` or `rules` must be specified",
    );
    spec.field("defaultBackend").with(backend);
    spec.field("rules").each(|rule| {
        rule.field("host").is(|host| {
            syntax::wildcard_host(host)
                .or(syntax::unless(syntax::ip(host).is_some(), "must be a DNS name, not an IP address"))
        });
        rule.field("http").with(|http| {
            http.field("paths").required().each(path);
        });
    });
    spec.field("tls").each(|tls| {
        tls.field("hosts").each_is(syntax::wildcard_host);
        tls.field("secretName").is(names::dns_subdomain);
    });
    let class = spec.field("ingressClassName").is(names::dns_subdomain);
    let shown = at.renamed("annotations.kubernetes.io/ingress.class");
    let annotation = shown.holding(&at.get("metadata.annotations")[CLASS_ANNOTATION]);
    match (annotation.is_set() && !at.is_update, class.is_set()) {
        (true, true) if annotation.value != class.value => {
            annotation.invalid("must match `ingressClassName` when both are specified")
        }
        (true, false) => at.warn(format_args!(
            "annotation {CLASS_ANNOTATION:?} is deprecated, please use 'spec.ingressClassName' instead"
        )),
        _ => {}
    }
}

fn path(at: At) {
    let path_type = at.field("pathType").required_because("pathType must be specified").one_of(&[
        "Exact",
        "ImplementationSpecific",
        "Prefix",
    ]);
    let path = at.field("path");
    if matches!(path_type.str(), "Exact" | "Prefix") {
        let is_ambiguous = ["//", "/./", "/../", "%2f", "%2F"].iter().any(|step| path.str().contains(step))
            || path.str().ends_with("/..")
            || path.str().ends_with("/.");
        path.invalid_if(is_ambiguous, "must not contain '//', '%2f', or a '.' or '..' step");
        path.or_empty().invalid_if(!path.str().starts_with('/'), "must be an absolute path");
    } else if path_type.is_set() {
        path.invalid_if(!path.str().starts_with('/'), "must be an absolute path");
    }
    backend(at.field("backend"));
}

fn backend(at: At) {
    let empty = Value::from("");
    match (at.has("resource"), at.has("service")) {
        (true, true) => at.holding(&empty).invalid("cannot set both resource and service backends"),
        (false, false) => at.holding(&empty).invalid("resource or service backend is required"),
        (true, false) => typed_reference(at.field("resource")),
        (false, true) => {
            at.field("service.name").required().is(names::dns_1035_label);
            match (
                at.field("service.port.name").is(names::port_name).is_set(),
                at.field("service.port.number").port().is_set(),
            ) {
                (true, true) => at.holding(&empty).invalid("cannot set both port name & port number"),
                (false, false) => at.missing("port name or number is required"),
                _ => {}
            }
        }
    }
}

fn typed_reference(at: At) {
    at.field("apiGroup").is(names::dns_subdomain);
    at.field("kind").required().is(names::path_segment);
    at.field("name").required().is(names::path_segment);
}

fn cells(ingress: &Value, _: Time) -> Value {
    let spec = &ingress["spec"];
    value!([
        table::or(&spec["ingressClassName"], NONE),
        table::abridged(table::pluck(&spec["rules"], "host").filter(|host| !host.is_empty()), "*"),
        table::joined(core::load_balancer_addresses(ingress), ""),
        if spec["tls"].is_set() { "80, 443" } else { "80" },
    ])
}
