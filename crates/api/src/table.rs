//! Reads `schema.table`, the one source of wire facts. The build script and `skeg-schema` share this reader.
//!
//! Each line is words and then attributes, which are flags or `key=a,b`:
//!
//! ```text
//! resource API_VERSION PLURAL[/SUBRESOURCE] KIND [namespaced] [verbs=…] [shortNames=…] …
//! package SHORT_NAME API_VERSION OPENAPI_PREFIX
//! type PACKAGE.NAME [map=atomic]
//!   FIELD PROTOBUF_NUMBER SHAPE [always] [omitzero] [required] [patch=…] [mergeKey=…] [list=…] [keys=…] …
//! ```
//!
//! A number such as `1.2` is field 2 of a struct that Go inlines as field 1, and `-` is no number. A shape is a scalar
//! or a type, behind `*` (absent differs from zero), `[]` (a list) or `{}` (a map). `always` fields appear in JSON even
//! when they are zero.

pub const TEXT: &str = include_str!("../schema.table");

#[derive(Clone, Copy)]
pub struct Attributes(&'static str);

pub struct ResourceRow {
    pub api_version: &'static str,
    pub name: &'static str,
    pub kind: &'static str,
    pub attributes: Attributes,
}

pub struct PackageRow {
    pub name: &'static str,
    pub api_version: &'static str,
    pub openapi_prefix: &'static str,
}

pub struct TypeRow {
    pub package: &'static str,
    pub name: &'static str,
    pub full_name: &'static str,
    pub attributes: Attributes,
    pub fields: Vec<FieldRow>,
}

pub struct FieldRow {
    pub name: &'static str,
    pub number: &'static str,
    pub shape: &'static str,
    pub attributes: Attributes,
}

impl Attributes {
    pub fn has(self, flag: &str) -> bool {
        self.0.split(' ').any(|word| word == flag)
    }

    pub fn get(self, key: &str) -> Option<&'static str> {
        self.0.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    pub fn list(self, key: &str) -> impl Iterator<Item = &'static str> + use<> {
        self.get(key).into_iter().flat_map(|values| values.split(','))
    }
}

fn words<const N: usize>(line: &'static str) -> ([&'static str; N], Attributes) {
    let mut parts = line.splitn(N + 1, ' ');
    (std::array::from_fn(|_| parts.next().unwrap_or_default()), Attributes(parts.next().unwrap_or_default()))
}

pub fn resources() -> impl Iterator<Item = ResourceRow> {
    let rows = TEXT.lines().filter_map(|line| line.strip_prefix("resource ")).map(words);
    rows.map(|([api_version, name, kind], attributes)| ResourceRow { api_version, name, kind, attributes })
}

pub fn packages() -> impl Iterator<Item = PackageRow> {
    let rows = TEXT.lines().filter_map(|line| line.strip_prefix("package ")).map(words);
    rows.map(|([name, api_version, openapi_prefix], _)| PackageRow { name, api_version, openapi_prefix })
}

/// In the order of their full names.
pub fn types() -> Vec<TypeRow> {
    let mut types = Vec::new();
    for line in TEXT.lines() {
        if let Some(([full_name], attributes)) = line.strip_prefix("type ").map(words) {
            let (package, name) = full_name.rsplit_once('.').unwrap_or_default();
            types.push(TypeRow { package, name, full_name, attributes, fields: Vec::new() });
        } else if let (Some(([name, number, shape], attributes)), Some(row)) =
            (line.strip_prefix("  ").map(words), types.last_mut())
        {
            row.fields.push(FieldRow { name, number, shape, attributes });
        }
    }
    types
}
