use skeg_api::{names, value};

use skeg_cel::Type;

use super::Environment;
use crate::{At, Kind, meta, syntax, table};

pub(crate) static POLICY: Kind = Kind {
    validate: policy,
    validate_status: |at| meta::conditions(at.field("status.conditions")),
    generation: &["spec"],
    needs_version: true,
    columns: "Name, Validations:integer, ParamKind, Age",
    cells: |policy, _| {
        let parameters =
            policy["spec"].get("paramKind").map(|kind| format!("{}/{}", kind["apiVersion"].str(), kind["kind"].str()));
        value!([policy["spec"]["validations"].items().len(), parameters.unwrap_or("<unset>".into())])
    },
    ..Kind::PLAIN
};

pub(crate) static POLICY_BINDING: Kind = Kind {
    validate: binding,
    generation: &["spec"],
    needs_version: true,
    columns: "Name, PolicyName, ParamRef, Age",
    cells: |binding, _| {
        let parameters = binding["spec"].get("paramRef").map(|wanted| match wanted.get("name") {
            Some(name) => format!("{}/{}", table::or(&wanted["namespace"], "*"), name.str()),
            None => table::selector(&wanted["selector"]),
        });
        value!([binding["spec"]["policyName"], parameters.unwrap_or("<unset>".into())])
    },
    ..Kind::PLAIN
};

fn match_resources(at: At) {
    super::matching(at);
    for rules in ["resourceRules", "excludeResourceRules"] {
        at.field(rules).each(super::rule).each(|rule| {
            rule.field("resourceNames").unique("").each_is(names::path_segment);
        });
    }
}

fn policy(at: At) {
    let spec = at.field("spec");
    spec.field("failurePolicy").one_of(&["Fail", "Ignore"]);
    spec.field("paramKind").with(|kind| kind.requires(&["apiVersion", "kind"]));
    spec.field("matchConstraints")
        .required()
        .with(match_resources)
        .with(|constraints| constraints.requires(&["resourceRules"]));
    if !spec.has("validations") && !spec.has("auditAnnotations") {
        for field in ["validations", "auditAnnotations"] {
            spec.field(field).missing("validations or auditAnnotations must contain at least one item");
        }
    }
    let mut environment = Environment::new(spec.value);
    super::match_conditions(spec.field("matchConditions"), &environment);
    spec.field("variables").unique("name").each(|variable| {
        variable.field("name").required().is(|name| {
            let is_identifier = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
                && !name.starts_with(|first: char| first.is_ascii_digit());
            syntax::unless(is_identifier, "name is not a valid CEL identifier")
        });
        if let (Err(error), true) =
            (environment.declare(variable.value), variable.field("expression").required().is_set())
        {
            variable.field("expression").invalid(error);
        }
    });
    spec.field("validations").each(|validation| {
        environment.check(validation.field("expression").required(), &Type::BOOL);
        environment.check(validation.field("messageExpression"), &Type::STRING);
        validation.field("message").is(|message| {
            syntax::unless(
                !message.trim().is_empty() && !message.trim().contains('\n'),
                "must be one line that is not blank",
            )
        });
        validation.field("reason").one_of(&["Forbidden", "Invalid", "RequestEntityTooLarge", "Unauthorized"]);
    });
    spec.field("auditAnnotations").max_items(20).unique("key").each(|annotation| {
        annotation.field("key").required().is(names::qualified_name);
        environment.check(annotation.field("valueExpression").required().max_bytes(5 << 10), &Type::STRING);
    });
}

fn binding(at: At) {
    let spec = at.field("spec");
    spec.field("policyName").required().is(names::dns_subdomain);
    spec.field("matchResources").with(match_resources);
    spec.field("paramRef").with(|wanted| {
        wanted
            .field("name")
            .is(names::path_segment)
            .forbidden_if(wanted.has("selector"), "name and selector are mutually exclusive");
        if !wanted.field("selector").with(meta::selector).is_set() && !wanted.has("name") {
            wanted.missing("one of name or selector must be specified");
        }
        wanted.field("parameterNotFoundAction").required().one_of(&["Deny", "Allow"]);
    });
    let actions = spec.field("validationActions").required_because("at least one validation action is required");
    let has = |wanted| actions.value.strs().any(|action| action == wanted);
    actions
        .unique("")
        .each_one_of(&["Audit", "Deny", "Warn"])
        .invalid_if(has("Deny") && has("Warn"), "must not contain both Deny and Warn");
}
