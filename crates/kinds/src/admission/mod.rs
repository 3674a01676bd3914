//! The kinds that configure admission: webhooks and policies.

mod expressions;
mod policy;
mod webhooks;

pub use expressions::Environment;
pub(crate) use policy::{POLICY, POLICY_BINDING};
use skeg_api::{Value, names, value};
pub(crate) use webhooks::{MUTATING_WEBHOOKS, VALIDATING_WEBHOOKS, client_config, review_versions};

use crate::{
    At,
    defaults::{Defaulters, fill},
    meta,
};

pub(crate) const DEFAULTS: Defaulters = &[
    ("admissionregistration.v1.ValidatingWebhook", webhook_defaults),
    ("admissionregistration.v1.MutatingWebhook", |webhook| {
        webhook_defaults(webhook);
        fill(webhook, "reinvocationPolicy", "Never");
    }),
    ("admissionregistration.v1.RuleWithOperations", |rule| fill(rule, "scope", "*")),
    ("admissionregistration.v1.NamedRuleWithOperations", |rule| fill(rule, "scope", "*")),
    ("admissionregistration.v1.ServiceReference", |service| fill(service, "port", 443)),
    ("admissionregistration.v1.MatchResources", match_defaults),
    ("admissionregistration.v1.ValidatingAdmissionPolicySpec", |spec| fill(spec, "failurePolicy", "Fail")),
];

fn match_defaults(matching: &mut Value) {
    fill(matching, "matchPolicy", "Equivalent");
    fill(matching, "namespaceSelector", value!({}));
    fill(matching, "objectSelector", value!({}));
}

fn webhook_defaults(webhook: &mut Value) {
    match_defaults(webhook);
    fill(webhook, "failurePolicy", "Fail");
    fill(webhook, "timeoutSeconds", 10);
}

/// The fields that webhooks and policies both choose requests by.
fn matching(at: At) {
    at.field("matchPolicy").one_of(&["Equivalent", "Exact"]);
    at.field("namespaceSelector").with(meta::selector);
    at.field("objectSelector").with(meta::selector);
}

fn rule(at: At) {
    for field in ["operations", "apiGroups", "apiVersions"] {
        let list = at.field(field).required();
        list.invalid_if(
            list.value.items().len() > 1 && list.value.strs().any(|item| item == "*"),
            "if '*' is present, must not specify others",
        );
    }
    at.field("operations").each_one_of(&["*", "CONNECT", "CREATE", "DELETE", "UPDATE"]);
    at.field("apiVersions").each(|version| {
        version.required();
    });
    let resources = at.field("resources").required().each(|resource| {
        resource.required();
    });
    let has = |wanted| resources.value.strs().any(|resource| resource == wanted);
    resources.invalid_if(
        has("*/*") && resources.value.items().len() > 1,
        "if '*/*' is present, must not specify other resources",
    );
    let has_plain = resources.value.strs().any(|resource| resource != "*" && !resource.contains('/'));
    resources
        .invalid_if(has("*") && has_plain, "if '*' is present, must not specify other resources without subresources");
    at.field("scope").one_of(&["*", "Cluster", "Namespaced"]);
}

fn match_conditions(at: At, environment: &Environment) {
    at.max_items(64).unique("name").each(|condition| {
        condition.field("name").required().is(names::qualified_name);
        environment.check(condition.field("expression").required(), &skeg_cel::Type::BOOL);
    });
}
