use std::sync::Arc;

use skeg_api::{Text, Value};
use skeg_schema::{Field, ListKind, ListShape, ObjectShape, PatchRule, Presence, Shape, builtin};

use super::{LIST_KEYS, LIST_TYPE, MAP_TYPE, PRESERVE, is_resource};

/// How server-side apply merges values of this schema.
pub fn of(schema: &Value, is_root: bool) -> Shape {
    match schema["type"].str() {
        "boolean" => Shape::Bool,
        "integer" => Shape::Int64,
        "number" => Shape::Float,
        "string" => Shape::Str,
        "array" => {
            let kind = match schema[LIST_TYPE].str() {
                "set" => ListKind::Set,
                "map" => ListKind::Map(
                    schema[LIST_KEYS]
                        .items()
                        .iter()
                        .map(Value::text)
                        .collect::<std::collections::BTreeSet<_>>()
                        .into_iter()
                        .collect(),
                ),
                _ => ListKind::Atomic,
            };
            Shape::List(Arc::new(ListShape { item: of(&schema["items"], false), kind }))
        }
        other if other == "object" || is_root => object(schema, is_root),
        _ => Shape::Any,
    }
}

fn object(schema: &Value, is_root: bool) -> Shape {
    let field = |name: Text, shape, default| Field {
        name,
        shape,
        presence: Presence::Optional,
        default,
        patch: PatchRule::Plain,
    };
    let standard = [("apiVersion", Shape::Str), ("kind", Shape::Str), ("metadata", builtin::object_meta().clone())];
    let standard = standard
        .into_iter()
        .filter(|_| is_resource(schema, is_root))
        .map(|(name, shape)| field(name.into(), shape, Value::Null));
    let declared = schema["properties"]
        .entries()
        .iter()
        .map(|(name, property)| field(name.clone(), of(property, false), property["default"].clone()));
    let mut fields: Vec<_> = standard.chain(declared).collect();
    fields.sort_by(|a, b| a.name.cmp(&b.name));
    fields.dedup_by(|later, first| later.name == first.name);

    let additional = &schema["additionalProperties"];
    let rest = additional
        .as_map()
        .map(|_| of(additional, false))
        .or((schema[PRESERVE].is_true() || additional.is_true()).then_some(Shape::Any));
    Shape::Object(Arc::new(ObjectShape { fields, rest, is_atomic: schema[MAP_TYPE] == "atomic" }))
}
