use skeg_api::{names, value};

use crate::{At, Kind, syntax};

const SHARED: Kind = Kind {
    validate: |at| {
        at.field("webhooks").unique("name").each(webhook);
    },
    generation: &["webhooks"],
    needs_version: true,
    columns: "Name, Webhooks:integer, Age",
    cells: |configuration, _| value!([configuration["webhooks"].items().len()]),
    ..Kind::PLAIN
};

pub(crate) static MUTATING_WEBHOOKS: Kind = SHARED;
pub(crate) static VALIDATING_WEBHOOKS: Kind = SHARED;

fn webhook(at: At) {
    at.field("name").required().is(|name| {
        names::dns_subdomain(name).or(syntax::unless(
            name.split('.').count() >= 3,
            "should be a domain with at least three segments separated by dots",
        ))
    });
    at.field("rules").each(super::rule);
    super::matching(at);
    at.field("failurePolicy").one_of(&["Fail", "Ignore"]);
    at.field("sideEffects")
        .required_because("must specify one of None, NoneOnDryRun")
        .one_of(&["None", "NoneOnDryRun"]);
    at.field("timeoutSeconds").between(1, 30);
    at.field("reinvocationPolicy").one_of(&["IfNeeded", "Never"]);
    review_versions(at.field("admissionReviewVersions"));
    client_config(at.field("clientConfig"));
    super::match_conditions(at.field("matchConditions"), &super::Environment::new(&skeg_api::Value::Null));
}

pub(crate) fn review_versions(at: At) {
    let versions = at.required_because("must specify one of v1, v1beta1").unique("").each_is(names::dns_1035_label);
    versions.invalid_if(
        !versions.value.strs().any(|version| matches!(version, "v1" | "v1beta1")),
        "must include at least one of v1, v1beta1",
    );
}

/// Where an admission or conversion webhook is.
pub(crate) fn client_config(at: At) {
    if at.has("url") == at.has("service") {
        return at.missing("exactly one of url or service is required");
    }
    at.field("url").is(|url| {
        let Some(rest) = url.strip_prefix("https://") else { return Some("'https' is the only allowed URL scheme") };
        let authority = rest.split('/').next().unwrap_or_default();
        syntax::unless(!authority.is_empty(), "host must be specified")
            .or(syntax::unless(!authority.contains('@'), "user information is not permitted in the URL"))
            .or(syntax::unless(
                !rest.contains(['?', '#']),
                "query parameters and fragments are not permitted in the URL",
            ))
    });
    at.field("service").with(|service| {
        service.requires(&["name", "namespace"]);
        service.field("port").port();
        service.field("path").optional().is(|path| match path.strip_prefix('/') {
            Some(steps) => steps.split_terminator('/').find_map(names::dns_subdomain),
            None => Some("must start with a '/'"),
        });
    });
}
