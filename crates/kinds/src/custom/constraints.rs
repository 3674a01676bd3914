//! A value against its schema's OpenAPI keywords.

use foldhash::HashSet;
use skeg_api::{Value, names};
use skeg_cel::{formats, pattern};

use super::{EMBEDDED, INT_OR_STRING, LIST_KEYS, LIST_TYPE, each_item, identity, member_schema};
use crate::{At, Fault, meta};

pub fn check(at: At, schema: &Value) {
    if at.old.is_set() && !at.is_changed() || at.value.is_null() && schema["nullable"].is_true() {
        return;
    }
    let found = at.value.type_name();
    let wanted = if schema[INT_OR_STRING].is_true() { "integer,string" } else { schema["type"].str() };
    if !wanted.is_empty()
        && !wanted.split(',').any(|wanted| wanted == found || (wanted, found) == ("number", "integer"))
    {
        return at
            .holding(&found.into())
            .fail(Fault::TypeInvalid, format_args!("{} in body must be of type {wanted}: {found:?}", at.path));
    }
    if schema.get("enum").is_some_and(|allowed| !allowed.items().contains(at.value)) {
        let allowed: Vec<_> = schema["enum"].items().iter().map(Value::to_string).collect();
        at.fail(Fault::NotSupported, format_args!("supported values: {}", allowed.join(", ")));
    }
    match at.value {
        Value::Int(_) | Value::Float(_) => number(at, schema),
        Value::Str(text) => string(at, text, schema),
        Value::List(_) => list(at, schema),
        Value::Map(_) => object(at, schema),
        Value::Null | Value::Bool(_) => {}
    }
    alternatives(at, schema);
}

fn breach(at: At, rule: impl std::fmt::Display) {
    at.invalid(format_args!("{} in body should {rule}", at.path));
}

fn number(at: At, schema: &Value) {
    let number = at.value.as_float().unwrap_or_default();
    for (key, exclusive, relation, sign) in
        [("minimum", "exclusiveMinimum", "greater", 1.0), ("maximum", "exclusiveMaximum", "less", -1.0)]
    {
        let (margin, is_exclusive) =
            (schema[key].as_float().map(|bound| (number - bound) * sign), schema[exclusive].is_true());
        if margin.is_some_and(|margin| margin < 0.0 || is_exclusive && margin == 0.0) {
            breach(
                at,
                format_args!("be {relation} than {}{}", if is_exclusive { "" } else { "or equal to " }, schema[key]),
            );
        }
    }
    if schema["multipleOf"]
        .as_float()
        .map(|step| number / step)
        .is_some_and(|times| (times - times.round()).abs() > (times.abs() * 4.0 * f64::EPSILON).max(1e-9))
    {
        breach(at, format_args!("be a multiple of {}", schema["multipleOf"]));
    }
    if schema["format"] == "int32" && i32::try_from(at.value.int()).is_err() {
        breach(at, "fit in 32 bits");
    }
}

fn string(at: At, text: &str, schema: &Value) {
    let length = || text.chars().count() as i64;
    if let Some(most) = schema["maxLength"].as_int().filter(|most| length() > *most) {
        at.fail(Fault::TooLong, format_args!("may not be more than {most} bytes"));
    } else if let Some(least) = schema["minLength"].as_int().filter(|least| length() < *least) {
        breach(at, format_args!("be at least {least} chars long"));
    } else if let Some(wanted) =
        schema["pattern"].as_str().filter(|wanted| !pattern::compile(wanted).is_ok_and(|wanted| wanted.is_match(text)))
    {
        breach(at, format_args!("match '{wanted}'"));
    }
    if let Some(format) = schema["format"].as_str().filter(|format| formats::has_format(format, text) == Some(false)) {
        at.fail(Fault::TypeInvalid, format_args!("{} in body must be of type {format}: {}", at.path, at.value));
    }
}

fn size(at: At, least: &Value, most: &Value, what: &str) {
    at.max_items(most.as_int().map_or(usize::MAX, |most| most.max(0) as usize));
    if ((at.value.items().len() + at.value.entries().len()) as i64) < least.int() {
        breach(at, format_args!("have at least {least} {what}"));
    }
}

fn list(at: At, schema: &Value) {
    size(at, &schema["minItems"], &schema["maxItems"], "items");
    let (mut seen, list_type) = (HashSet::default(), schema[LIST_TYPE].str());
    each_item(at, schema, |item| {
        check(item, &schema["items"]);
        let key = if list_type == "map" { identity(item.value, &schema[LIST_KEYS]) } else { item.value.clone() };
        if matches!(list_type, "map" | "set") && !seen.insert(key.clone()) {
            item.holding(&key).fail(Fault::Duplicate, "");
        }
    });
}

fn object(at: At, schema: &Value) {
    size(at, &schema["minProperties"], &schema["maxProperties"], "properties");
    schema["required"]
        .strs()
        .filter(|key| !at.value.entries().contains(key))
        .for_each(|key| at.member(key).missing(""));
    for key in at.value.entries().keys() {
        match member_schema(schema, key) {
            Some(inner) => check(at.member(key), inner),
            None if schema["additionalProperties"].as_bool() == Some(false) => {
                at.member(key).invalid("is a forbidden property")
            }
            None => {}
        }
    }
    if schema[EMBEDDED].is_true() {
        at.requires(&["apiVersion", "kind"]);
        at.field("metadata.name").is(names::path_segment);
        at.field("metadata.labels").with(meta::labels);
        at.field("metadata.annotations").with(meta::annotations);
    }
}

fn alternatives(at: At, schema: &Value) {
    let try_branch = |branch: &Value| at.with_old(&Value::Null).trial(|at| check(at, branch));
    let complain = |rule: &str| at.renamed("").holding(&"".into()).invalid(format_args!("\"{}\" must {rule}", at.path));
    schema["allOf"].items().iter().for_each(|branch| check(at.with_old(&Value::Null), branch));
    for (key, rule) in
        [("anyOf", "validate at least one schema (anyOf)"), ("oneOf", "validate one and only one schema (oneOf)")]
    {
        let trials: Vec<_> = schema[key].items().iter().map(try_branch).collect();
        match (trials.iter().filter(|errors| errors.is_empty()).count(), trials.into_iter().min_by_key(Vec::len)) {
            (0, Some(closest)) => {
                complain(rule);
                at.adopt(closest);
            }
            (valid @ 2.., _) if key == "oneOf" => complain(&format!("{rule}. Found {valid} valid alternatives")),
            _ => {}
        }
    }
    if schema.get("not").is_some_and(|branch| try_branch(branch).is_empty()) {
        complain("not validate the schema (not)");
    }
}
