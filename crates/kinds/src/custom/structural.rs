//! Whether a CRD's schema is one that objects can be pruned, defaulted and merged by.

use skeg_api::Value;
use skeg_cel::{formats, pattern};
use skeg_schema::Path;

use super::{
    EMBEDDED, INT_OR_STRING, LIST_KEYS, LIST_TYPE, MAP_TYPE, PRESERVE, RULES, constraints, is_resource, prune,
    rules::{self, Rule},
};
use crate::At;

const UNSUPPORTED: [&str; 7] =
    ["$ref", "$schema", "id", "additionalItems", "patternProperties", "definitions", "dependencies"];
/// What says what a value is, and so may not depend on a branch of `anyOf` or the like.
const STRUCTURAL: [&str; 13] = [
    "type",
    "additionalProperties",
    "default",
    "title",
    "description",
    "nullable",
    PRESERVE,
    EMBEDDED,
    INT_OR_STRING,
    LIST_TYPE,
    LIST_KEYS,
    MAP_TYPE,
    RULES,
];

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Root,
    Field,
    Item,
}

pub fn validate(root: At) {
    let before = root.error_count();
    node(root, Place::Root);
    root.field("nullable").forbidden_if(true, "nullable cannot be true at the root");
    root.field("additionalProperties").forbidden_if(true, "must not be used at the root");
    root.field("properties").key("metadata").with(|metadata| {
        let is_plain = metadata
            .value
            .entries()
            .keys()
            .all(|key| matches!(key.as_str(), "type" | "properties" | "description"))
            && metadata.get("properties").entries().keys().all(|key| matches!(key.as_str(), "name" | "generateName"));
        metadata.forbidden_if(
            !is_plain,
            "must not specify anything other than name and generateName, but metadata is implicitly specified",
        );
    });
    // Defaults and rules mean something only in a schema that is sound.
    if root.error_count() == before {
        contents(root, true, true);
    }
}

fn each_child(at: At, mut visit: impl FnMut(At, Place)) {
    at.field("properties").each_entry(|_, property| visit(property, Place::Field));
    for (key, place) in [("additionalProperties", Place::Field), ("items", Place::Item)] {
        if at.get(key).as_map().is_some() {
            visit(at.field(key), place);
        }
    }
}

fn each_branch(at: At, mut visit: impl FnMut(At)) {
    for key in ["allOf", "anyOf", "oneOf"] {
        at.field(key).each(&mut visit);
    }
    at.field("not").with(visit);
}

/// What holds for every node, in a branch or not.
fn keywords(at: At) {
    for key in UNSUPPORTED {
        at.member(key).forbidden_if(true, &format!("{key} is not supported"));
    }
    at.field("uniqueItems")
        .forbidden_if(true, "uniqueItems cannot be set to true since the runtime complexity becomes quadratic");
    at.field("items")
        .forbidden_if(at.get("items").as_list().is_some(), "items must be a schema object and not an array");
    if let Some(problem) = at.get("pattern").as_str().and_then(|wanted| pattern::compile(wanted).err()) {
        at.field("pattern").invalid(format_args!("must be a valid regular expression, but isn't: {problem}"));
    }
    if let Some(format) = at
        .get("format")
        .as_str()
        .filter(|format| at.get("type") == "string" && formats::has_format(format, "").is_none())
    {
        at.renamed("").warn(format_args!("unrecognized format {format:?}"));
    }
}

fn node(at: At, place: Place) {
    keywords(at);
    if at.value["$ref"].is_set() {
        return;
    }
    let (declared, is_open) = (
        at.field("type").one_of(&["array", "boolean", "integer", "number", "object", "string"]),
        at.value[PRESERVE].is_true(),
    );
    if !is_open && !at.value[INT_OR_STRING].is_true() || at.value[EMBEDDED].is_true() {
        declared.required_because(
            [
                "must not be empty at the root",
                "must not be empty for specified object fields",
                "must not be empty for specified array items",
            ][place as usize],
        );
    }
    declared.invalid_if(
        is_resource(at.value, place == Place::Root) && declared.value != "object",
        "must be object at the root and for an embedded resource",
    );
    if declared.value == "array" {
        at.field("items").required_because("must be specified");
    }
    if at.value[EMBEDDED].is_true() && !is_open {
        at.field("properties").required_because(
            "must not be empty if x-kubernetes-embedded-resource is true without x-kubernetes-preserve-unknown-fields",
        );
    }
    at.member(PRESERVE).invalid_if(!is_open, "must be true or undefined");
    let additional = at.field("additionalProperties");
    additional.forbidden_if(
        at.has("properties") && !additional.value.is_true(),
        "additionalProperties and properties are mutual exclusive",
    );
    at.member(MAP_TYPE).one_of(&["atomic", "granular"]).with(|_| {
        declared
            .or_empty()
            .invalid_if(declared.value != "object", "must be object if x-kubernetes-map-type is specified");
    });
    list_type(at);
    each_child(at, node);
    each_branch(at, |inner| branch(inner, at, place == Place::Root));
}

/// `outer` is the node whose values the branch constrains.
fn branch(at: At, outer: At, is_under_root: bool) {
    keywords(at);
    let may_name_type = outer.value[INT_OR_STRING].is_true() && matches!(at.get("type").str(), "integer" | "string");
    for key in STRUCTURAL.into_iter().filter(|key| !(*key == "type" && may_name_type)) {
        at.member(key).forbidden_if(true, "must be empty to be structural");
    }
    let properties = outer.field("properties");
    let descend = |inner: At, declared: At| {
        if is_under_root && !declared.is_set() {
            declared.missing(format_args!("because it is defined in {}", inner.path));
        }
        branch(inner, declared, is_under_root && declared.is_set());
    };
    at.field("properties").each_entry(|key, inner| descend(inner, properties.key(key)));
    at.field("items").with(|inner| descend(inner, outer.field("items")));
    each_branch(at, |inner| branch(inner, outer, is_under_root));
}

fn list_type(at: At) {
    let (list_type, items) = (at.member(LIST_TYPE).one_of(&["atomic", "set", "map"]), at.field("items"));
    list_type.with(|_| {
        at.field("type")
            .or_empty()
            .invalid_if(at.get("type") != "array", "must be array if x-kubernetes-list-type is specified");
    });
    let keys = at.member(LIST_KEYS);
    match list_type.str() {
        "map" => {
            items.field("type").or_empty().invalid_if(
                items.get("type") != "object",
                "must be object if parent array's x-kubernetes-list-type is map",
            );
            for key in keys.required_because("must not be empty if x-kubernetes-list-type is map").value.strs() {
                let properties = items.field("properties");
                let property = properties.key(key);
                keys.invalid_if(!property.is_set(), "entries must all be names of item properties");
                property.field("type").invalid_if(
                    matches!(property.get("type").str(), "array" | "object"),
                    "must be a scalar type if parent array's x-kubernetes-list-type is map",
                );
                if property.is_set()
                    && !property.has("default")
                    && !items.get("required").strs().any(|required| required == key)
                {
                    property.field("default").missing("this property is in x-kubernetes-list-map-keys, so it must have a default or be a required property");
                }
            }
        }
        "set" if items.get("type") == "object" && items.value[MAP_TYPE] != "atomic" => {
            items.member(MAP_TYPE).invalid("must be atomic as item of a list with x-kubernetes-list-type=set");
        }
        _ if keys.is_set() => list_type.missing("must be map if x-kubernetes-list-map-keys is non-empty"),
        _ => {}
    }
}

/// `is_correlated`: whether a value here has an old one to be compared with.
fn contents(at: At, is_root: bool, is_correlated: bool) {
    at.field("default").with(|default| {
        let mut unknown = Vec::new();
        let settled = prune::settle(default.value, &Value::Null, at.value, false, &Path::Root, &mut unknown);
        default.invalid_if(!unknown.is_empty() || settled.is_err(), "must not have unknown fields");
        constraints::check(default.holding(settled.as_ref().unwrap_or(default.value)).with_old(&Value::Null), at.value);
    });
    at.member(RULES).with(|declared| {
        let self_type = rules::type_of(at.value, is_root);
        declared.each(|one| {
            let rule = Rule::compile(one.value, &self_type);
            rule.errors().for_each(|(field, error)| one.field(field).invalid(error));
            one.field("rule").invalid_if(
                rule.is_transition() && !is_correlated,
                "oldSelf cannot be used on the uncorrelatable portion of the schema",
            );
            one.field("optionalOldSelf")
                .invalid_if(!rule.is_transition(), "may not be set if oldSelf is not used in rule");
            one.field("message")
                .invalid_if(one.get("message").str().trim().contains('\n'), "message must not contain line breaks");
            one.field("reason").one_of(&[
                "FieldValueDuplicate",
                "FieldValueForbidden",
                "FieldValueInvalid",
                "FieldValueRequired",
            ]);
            let path = one.field("fieldPath");
            path.invalid_if(path.str().parse::<skeg_schema::jsonpath::JsonPath>().is_err(), "must be a valid path");
        });
    });
    each_child(at, |child, place| {
        contents(child, false, is_correlated && (place != Place::Item || at.value[LIST_TYPE] == "map"))
    });
}
