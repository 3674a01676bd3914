//! Metadata, labels, selectors and conditions, which all kinds share.

use skeg_api::{
    Text, Value,
    names::{self, Problem},
};

use crate::{At, Fault, syntax};

const MAX_ANNOTATION_BYTES: usize = 256 << 10;
const STANDARD_FINALIZERS: [&str; 3] = ["kubernetes", "orphan", "foregroundDeletion"];

/// Checks `metadata`.
pub fn validate(at: At, name: fn(&str) -> Problem) {
    if at.is_update {
        for field in ["name", "namespace", "uid", "deletionTimestamp", "deletionGracePeriodSeconds"] {
            at.field(field).immutable();
        }
        let finalizers = at.field("finalizers");
        let added: Vec<_> =
            finalizers.changed().value.strs().filter(|new| !finalizers.old.strs().any(|old| old == *new)).collect();
        if at.old["deletionTimestamp"].is_set() && !added.is_empty() {
            finalizers.forbidden(format_args!(
                "no new finalizers can be added if the object is being deleted, found new finalizers {added:?}"
            ));
        }
    } else {
        at.field("generateName")
            .is(|prefix| name(&prefix.strip_suffix('-').map_or(prefix.into(), |stem| format!("{stem}a"))));
        at.field("name").required_because("name or generateName is required").is(name);
        at.field("namespace").is(names::dns_label);
    }
    at.field("labels").changed().with(labels);
    at.field("annotations").changed().with(annotations);
    at.field("ownerReferences").changed().with(owners);
    at.field("finalizers").changed().with(finalizers);
}

pub fn labels(at: At) {
    for (key, value) in at.value.entries() {
        at.holding(&key.into()).is(names::qualified_name);
        at.holding(value).is(names::label_value);
    }
}

pub fn annotations(at: At) {
    let mut bytes = 0;
    for (key, value) in at.value.entries() {
        at.holding(&key.into()).is(syntax::lowercase_qualified_name);
        bytes += key.len() + value.str().len();
    }
    if bytes > MAX_ANNOTATION_BYTES {
        at.fail(Fault::TooLong, format_args!("may not be more than {MAX_ANNOTATION_BYTES} bytes"));
    }
}

fn owners(at: At) {
    for owner in at.value.items() {
        let owner = at.holding(owner);
        owner
            .field("apiVersion")
            .invalid_if(owner.get("apiVersion").str().rsplit('/').next() == Some(""), "version must not be empty");
        for field in ["kind", "name", "uid"] {
            owner.field(field).invalid_if(owner.get(field).is_zero(), "must not be empty");
        }
        owner.invalid_if(
            owner.get("apiVersion") == "v1" && owner.get("kind") == "Event",
            "an Event is disallowed from being an owner",
        );
    }
    let controllers = at.value.items().iter().filter(|owner| owner["controller"].is_true());
    at.invalid_if(controllers.count() > 1, "Only one reference can have Controller set to true");
}

fn finalizers(at: At) {
    for name in at.value.items() {
        at.holding(name).is(names::qualified_name);
    }
    let has = |wanted| at.value.strs().any(|name| name == wanted);
    at.invalid_if(
        has("orphan") && has("foregroundDeletion"),
        "finalizer orphan and foregroundDeletion cannot be both set",
    );
}

/// The older kinds refuse a finalizer that has no domain, and the others warn of it.
pub fn finalizer_domain(name: &str) -> Problem {
    syntax::unless(
        name.contains('/') || STANDARD_FINALIZERS.contains(&name),
        "name is neither a standard finalizer name nor is it fully qualified",
    )
}

/// A `LabelSelector`.
pub fn selector(at: At) {
    at.field("matchLabels").with(labels);
    at.field("matchExpressions").each(|requirement| {
        let values = requirement.field("values");
        match requirement.get("operator").str() {
            "In" | "NotIn" => values.required_because("must be specified when `operator` is 'In' or 'NotIn'"),
            "Exists" | "DoesNotExist" => {
                values.forbidden_if(true, "may not be specified when `operator` is 'Exists' or 'DoesNotExist'")
            }
            _ => requirement.field("operator").invalid_if(true, "not a valid selector operator"),
        };
        requirement.field("key").is(names::qualified_name);
        values.each_is(names::label_value);
    });
}

/// A list of `meta.k8s.io` conditions.
pub fn conditions(at: At) {
    at.unique("type").each(|condition| {
        condition.field("type").is(names::qualified_name);
        condition.field("status").one_of(&["False", "True", "Unknown"]);
        condition.field("observedGeneration").non_negative();
        condition.field("lastTransitionTime").required();
        condition.field("reason").required().max_bytes(1024).is(|reason| {
            let is_word = reason.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_,:".contains(&byte));
            syntax::unless(is_word && reason.starts_with(char::is_alphabetic), "must be a word in CamelCase")
        });
        condition.field("message").max_bytes(32 << 10);
    });
}

/// The text that a field selector compares with, from a path of [`crate::Kind::selectable`].
pub fn selected(object: &Value, path: &str) -> Text {
    // `a|b` is the first of those that is set, and `a|'x'` has a literal for when none is.
    let found = path.split('|').map(|path| {
        path.strip_prefix('\'').map_or(object.at(path).clone(), |literal| literal.trim_end_matches('\'').into())
    });
    match found.into_iter().find(Value::is_set) {
        Some(Value::Str(text)) => text,
        Some(other) => other.to_string().into(),
        None => Text::default(),
    }
}
