//! The CustomResourceDefinition kind.

use skeg_api::{Value, names};
use skeg_schema::MAX_NESTING;
use skeg_schema::jsonpath::JsonPath;

use super::{member_schema, structural};
use crate::{
    At, Kind, admission,
    defaults::{Defaulters, fill},
    syntax,
};

const APPROVAL: &str = "api-approved.kubernetes.io";

pub(crate) const DEFAULTS: Defaulters = &[
    ("apiextensions.v1.ServiceReference", |service| fill(service, "port", 443)),
    ("apiextensions.v1.CustomResourceDefinitionSpec", |spec| {
        let kind = spec["names"]["kind"].text();
        fill(spec, "names.singular", (!kind.is_empty()).then(|| kind.to_lowercase()));
        fill(spec, "names.listKind", (!kind.is_empty()).then(|| format!("{kind}List")));
        fill(spec, "conversion.strategy", "None");
    }),
];

pub(crate) static DEFINITION: Kind = Kind {
    prepare: |definition, write| {
        let storage = storage_versions(&definition["spec"]).next().cloned();
        if let Some(name) = storage.filter(|name| {
            write.subresource.is_empty() && !definition["status"]["storedVersions"].items().contains(name)
        }) {
            definition["status"]["storedVersions"].list_mut().push(name);
        }
    },
    validate,
    validate_status: |at| {
        names_of(at.field("status.acceptedNames"));
        stored_versions(at);
    },
    status_keeps: Kind::SPEC_AND_METADATA,
    generation: &["spec"],
    needs_version: true,
    ..Kind::PLAIN
};

fn storage_versions(spec: &Value) -> impl Iterator<Item = &Value> {
    spec["versions"].items().iter().filter(|version| version["storage"].is_true()).map(|version| &version["name"])
}

fn validate(at: At) {
    let spec = at.field("spec");
    let (group, wanted) =
        (spec.field("group"), format!("{}.{}", spec.get("names.plural").str(), spec.get("group").str()));
    at.field("metadata.name")
        .invalid_if(at.get("metadata.name") != wanted.as_str(), "must be spec.names.plural+\".\"+spec.group");
    group.required().is(|group| {
        names::dns_subdomain(group).or(syntax::unless(group.contains('.'), "should be a domain with at least one dot"))
    });
    if ["k8s.io", "kubernetes.io"]
        .into_iter()
        .any(|domain| format!(".{}", group.str()).ends_with(&format!(".{domain}")))
    {
        let annotations = at.field("metadata.annotations");
        annotations
            .key(APPROVAL)
            .required_because("protected groups must have approval annotation \"api-approved.kubernetes.io\"")
            .is(|approval| {
                syntax::unless(
                    approval.starts_with("unapproved") || approval.contains("://"),
                    "must be a URL, or a reason starting with \"unapproved\"",
                )
            });
    }
    let scope = spec.field("scope").required().one_of(&["Cluster", "Namespaced"]);
    spec.field("names").with(names_of).requires(&["plural", "kind"]);
    if crate::table::is_true(at.old, "Established") {
        scope.immutable();
        spec.field("names.kind").immutable();
    }
    spec.field("preserveUnknownFields").invalid_if(
        true,
        "cannot set to true, set x-kubernetes-preserve-unknown-fields to true in spec.versions[*].schema instead",
    );
    versions(spec);
    conversion(spec.field("conversion"));
    stored_versions(at);
}

fn names_of(at: At) {
    for field in ["plural", "singular"] {
        at.field(field).optional().is(names::dns_1035_label);
    }
    for field in ["kind", "listKind"] {
        at.field(field).optional().is(|kind| names::dns_1035_label(&kind.to_lowercase()));
    }
    at.field("listKind").invalid_if(at.get("listKind") == at.get("kind"), "kind and listKind may not be the same");
    at.field("shortNames").each_is(names::dns_1035_label);
    at.field("categories").each_is(names::dns_1035_label);
}

fn versions(spec: At) {
    let versions = spec.field("versions").each(|version| {
        version.field("name").is(names::dns_1035_label);
        version.field("schema.openAPIV3Schema").required();
        version
            .field("deprecationWarning")
            .max_bytes(256)
            .invalid_if(!version.has("deprecated"), "can only be set for deprecated versions");
        version
            .field("selectableFields")
            .max_items(8)
            .unique("jsonPath")
            .each(|field| selectable(field.field("jsonPath"), version.get("schema.openAPIV3Schema")));
    });
    let names: std::collections::BTreeSet<_> = crate::table::pluck(versions.value, "name").collect();
    let shown = names.iter().copied().collect();
    if names.len() < versions.value.items().len() {
        versions.holding(&shown).invalid("must contain unique version names");
    }
    if storage_versions(spec.value).count() != 1 {
        versions.holding(&shown).invalid("must have exactly one version marked as storage version");
    }
    // Upstream reports what all versions share once, under the field that an older API had for it.
    let parts = [
        ("schema.openAPIV3Schema", "validation.openAPIV3Schema", structural::validate as fn(At)),
        ("subresources", "subresources", subresources),
        ("additionalPrinterColumns", "additionalPrinterColumns", columns),
    ];
    for (field, shared_as, check) in parts {
        let first = versions.value[0].at(field);
        if versions.value.items().iter().all(|version| version.at(field) == first) {
            spec.member(shared_as).holding(first).with_old(versions.old[0].at(field)).changed().with(check);
        } else {
            versions.each(|version| {
                version.field(field).changed().with(check);
            });
        }
    }
}

fn selectable(at: At, root: &Value) {
    let found = at.str().split('.').skip(1).try_fold(root, |schema, key| member_schema(schema, key));
    let is_scalar = found.is_some_and(|schema| matches!(schema["type"].str(), "string" | "boolean" | "integer"));
    at.required().invalid_if(
        !is_scalar || !at.str().starts_with('.') || at.str().starts_with(".metadata"),
        "must point to a field of type string, boolean or integer, outside metadata",
    );
}

fn subresources(at: At) {
    at.field("scale").with(|scale| {
        scale.requires(&["specReplicasPath", "statusReplicasPath"]);
        for (field, roots) in [
            ("specReplicasPath", &[".spec."][..]),
            ("statusReplicasPath", &[".status."]),
            ("labelSelectorPath", &[".spec.", ".status."]),
        ] {
            let path = scale.field(field).optional();
            path.invalid_if(
                !roots.iter().any(|root| path.str().starts_with(root)),
                format_args!("should be a json path under {}", roots.join(" or ")),
            );
            path.invalid_if(
                path.str().matches('.').count() > MAX_NESTING,
                format_args!("may have {MAX_NESTING} steps"),
            );
        }
    });
}

fn columns(at: At) {
    at.each(|column| {
        column.field("name").required();
        for (field, known) in [
            ("type", "boolean,date,integer,number,string"),
            ("format", "byte,date,date-time,double,float,int32,int64,password"),
        ] {
            column.field(field).invalid_if(
                !known.split(',').any(|known| column.get(field) == known),
                format_args!("must be one of {known}"),
            );
        }
        let shown = column.member("JSONPath");
        let path = shown.holding(column.get("jsonPath")).required();
        path.invalid_if(
            !path.str().starts_with('.') || path.str().parse::<JsonPath>().is_err(),
            "must be a simple json path starting with .",
        );
    });
}

fn conversion(at: At) {
    let uses_webhook = at.field("strategy").one_of(&["None", "Webhook"]).value == "Webhook";
    let shown = at.member("webhookClientConfig");
    let config = shown
        .holding(at.get("webhook.clientConfig"))
        .forbidden_if(!uses_webhook, "should not be set when strategy is not set to Webhook");
    if uses_webhook {
        config.required_because("required when strategy is set to Webhook").with(admission::client_config);
        admission::review_versions(
            at.member("conversionReviewVersions").holding(at.get("webhook.conversionReviewVersions")),
        );
    }
}

fn stored_versions(at: At) {
    let stored = at.field("status.storedVersions").each(|name| {
        let problem = "missing from spec.versions; it was a storage version, and must remain until its objects are migrated and it is removed from status.storedVersions";
        name.invalid_if(!at.get("spec.versions").items().iter().any(|version| version["name"] == *name.value), problem);
    });
    for name in storage_versions(at.get("spec")).filter(|name| !stored.value.items().contains(name)) {
        stored.invalid(format_args!("must have the storage version {}", name.str()));
    }
}
