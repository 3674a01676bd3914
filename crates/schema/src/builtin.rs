//! The shapes of the built-in types, read from the schema table on first use.

use std::sync::{Arc, LazyLock, OnceLock};

use skeg_api::{
    Text, Value,
    table::{self, FieldRow, TypeRow},
};

use crate::{Field, ListKind, ListShape, ObjectShape, PatchRule, Presence, Shape, protobuf::Layout};

pub(crate) struct Type {
    pub shape: ObjectShape,
    pub layout: Layout,
}

static ROWS: LazyLock<Vec<(TypeRow, OnceLock<Type>)>> =
    LazyLock::new(|| table::types().into_iter().map(|row| (row, OnceLock::new())).collect());

/// A type by its name in the table, such as `apps.v1.Deployment`. A name that is not there is [`Shape::Any`].
pub fn named(full_name: &str) -> Shape {
    match ROWS.binary_search_by(|(row, _)| row.full_name.cmp(full_name)) {
        Ok(index) => {
            Shape::Builtin { index: index as u16, is_atomic: ROWS[index].0.attributes.get("map") == Some("atomic") }
        }
        Err(_) => Shape::Any,
    }
}

/// The shape of a kind. Every group-version also has the kinds of `meta.k8s.io`, such as `Status`.
pub fn kind(api_version: &str, kind: &str) -> Option<Shape> {
    static PACKAGES: LazyLock<Vec<table::PackageRow>> = LazyLock::new(|| table::packages().collect());
    let own = PACKAGES.iter().find(|package| package.api_version == api_version).map(|package| package.name);
    own.into_iter()
        .chain(["meta.v1"])
        .map(|package| named(&format!("{package}.{kind}")))
        .find(|shape| shape.object().is_some())
}

/// The table's row for a built-in shape.
pub fn row(shape: &Shape) -> Option<&'static TypeRow> {
    if let Shape::Builtin { index, .. } = shape { Some(&ROWS[usize::from(*index)].0) } else { None }
}

pub fn object_meta() -> &'static Shape {
    static SHAPE: LazyLock<Shape> = LazyLock::new(|| named("meta.v1.ObjectMeta"));
    &SHAPE
}

pub(crate) fn json_schema() -> &'static Shape {
    static SHAPE: LazyLock<Shape> = LazyLock::new(|| named("apiextensions.v1.JSONSchemaProps"));
    &SHAPE
}

pub(crate) fn get(index: u16) -> &'static Type {
    let (row, built) = &ROWS[usize::from(index)];
    built.get_or_init(|| {
        let mut rows: Vec<&FieldRow> = row.fields.iter().collect();
        rows.sort_by_key(|field| field.name);
        let fields = rows.iter().map(|field| read_field(field)).collect();
        let layout = Layout::new(rows.iter().map(|field| field.number));
        Type { shape: ObjectShape { fields, rest: None, is_atomic: false }, layout }
    })
}

fn read_field(row: &FieldRow) -> Field {
    let (attributes, is_pointer) = (row.attributes, row.shape.starts_with('*'));
    let patch = match (attributes.list("patch").next(), attributes.get("mergeKey")) {
        (Some("merge"), Some(key)) => PatchRule::MergeBy(key),
        (Some("merge"), None) => PatchRule::MergeScalars,
        (Some("replace"), _) => PatchRule::Replace,
        _ => PatchRule::Plain,
    };
    let shape = read_shape(row.shape.trim_start_matches('*'), row, patch);
    // Go never omits a struct, and each of these scalars is one.
    let is_struct = matches!(
        shape,
        Shape::Builtin { .. } | Shape::Time | Shape::MicroTime | Shape::Quantity | Shape::IntOrString | Shape::Opaque
    );
    let presence = match (is_pointer, attributes.has("always")) {
        (true, true) => Presence::Nullable,
        (true, false) => Presence::Optional,
        (false, always) if always || is_struct && !attributes.has("omitzero") => Presence::Always,
        (false, _) => Presence::OmitZero,
    };
    let default = attributes.get("default").and_then(|json| Value::from_json(json.as_bytes()).ok()).unwrap_or_default();
    Field { name: Text::new_static(row.name), shape, presence, default, patch }
}

fn read_shape(text: &str, row: &FieldRow, patch: PatchRule) -> Shape {
    let map_type = row.attributes.get("map");
    if let Some(item) = text.strip_prefix("[]") {
        let kind = match (row.attributes.get("list"), patch) {
            (Some("map"), _) => {
                let mut keys: Vec<Text> = row.attributes.list("keys").map(Text::new_static).collect();
                keys.sort();
                ListKind::Map(keys)
            }
            (Some("set"), _) | (None, PatchRule::MergeScalars) => ListKind::Set,
            (None, PatchRule::MergeBy(key)) => ListKind::Map(vec![Text::new_static(key)]),
            _ => ListKind::Atomic,
        };
        return Shape::List(Arc::new(ListShape { item: read_shape(item, row, PatchRule::Plain), kind }));
    }
    if let Some(value) = text.strip_prefix("{}") {
        let rest = Some(read_shape(value, row, PatchRule::Plain));
        return Shape::Object(Arc::new(ObjectShape {
            fields: Vec::new(),
            rest,
            is_atomic: map_type == Some("atomic"),
        }));
    }
    match text {
        "bool" => Shape::Bool,
        "int32" => Shape::Int32,
        "int64" => Shape::Int64,
        "float" => Shape::Float,
        "string" => Shape::Str,
        "bytes" => Shape::Bytes,
        "time" => Shape::Time,
        "microtime" => Shape::MicroTime,
        "quantity" => Shape::Quantity,
        "intorstring" => Shape::IntOrString,
        "raw" | "fields" | "json" => Shape::Opaque,
        "strings" => Shape::Strings,
        "schemaorarray" => Shape::SchemaOrArray,
        "schemaorbool" => Shape::SchemaOrBool,
        "schemaorstrings" => Shape::SchemaOrStrings,
        name => match named(name) {
            Shape::Builtin { index, .. } if map_type.is_some() => {
                Shape::Builtin { index, is_atomic: map_type == Some("atomic") }
            }
            shape => shape,
        },
    }
}
