//! The schemas of a document, gathered as its paths refer to them.

use std::collections::BTreeMap;

use skeg_api::{
    Map, Text, Value,
    table::{self, FieldRow, TypeRow},
    value,
};
use skeg_schema::builtin;

use crate::{Served, Version, group_version_kind};

const META: &str = "io.k8s.apimachinery.pkg.apis.meta.v1";
const EXTENSIONS: &str = "io.k8s.apiextensions-apiserver.pkg.apis.apiextensions.v1";
pub(crate) const KINDS_KEY: &str = "x-kubernetes-group-version-kind";

pub(crate) struct Definitions {
    pub version: Version,
    schemas: BTreeMap<Text, Value>,
    /// By the name of a schema: its own under `type`, and its fields' under `fields`.
    descriptions: Value,
}

impl Definitions {
    pub fn new(version: Version) -> Self {
        let descriptions = Value::from_json(include_bytes!(concat!(env!("OUT_DIR"), "/descriptions.json")));
        Self { version, schemas: BTreeMap::new(), descriptions: descriptions.unwrap_or_default() }
    }

    pub fn finish(self) -> Map {
        self.schemas.into_iter().collect()
    }

    fn link(&self, name: &str) -> Value {
        let folder = if self.version == Version::Two { "definitions" } else { "components/schemas" };
        value!({"$ref": format!("#/{folder}/{name}")})
    }

    /// A reference to the kind of a resource, of its list, or of one of its subresources.
    pub fn kind(&mut self, resource: &Served, api_version: &str, kind: &str) -> Value {
        if resource.schema.is_set() && api_version == resource.id.api_version() {
            return self.custom(resource, kind);
        }
        let shape = builtin::kind(api_version, kind);
        shape.as_ref().and_then(builtin::row).map_or(value!({"type": "object"}), |row| self.builtin(row))
    }

    pub fn named(&mut self, full_name: &str) -> Value {
        builtin::row(&builtin::named(full_name)).map_or(value!({"type": "object"}), |row| self.builtin(row))
    }

    fn builtin(&mut self, row: &TypeRow) -> Value {
        let package = table::packages().find(|package| package.name == row.package);
        let (prefix, api_version) =
            package.map(|package| (package.openapi_prefix, package.api_version)).unwrap_or_default();
        let name = Text::from(format!("{prefix}.{}", row.name));
        // Claimed first, since a type may refer to itself.
        if !self.schemas.contains_key(&name) {
            self.schemas.insert(name.clone(), Value::Null);
            let properties: Map = row.fields.iter().map(|field| (field.name, self.property(&name, field))).collect();
            let required: Value =
                row.fields.iter().filter(|field| field.attributes.has("required")).map(|field| field.name).collect();
            let mut schema = value!({"type": "object", "properties": properties});
            schema.set("required", Some(required).filter(|required| !required.is_zero()));
            schema.set("description", &self.descriptions[name.as_str()]["type"]);
            schema.set("x-kubernetes-map-type", row.attributes.get("map"));
            if row.fields.iter().any(|field| field.name == "kind" && field.number == "-") {
                let api_version = if row.package == "meta.v1" { "v1" } else { api_version };
                schema.set(KINDS_KEY, value!([group_version_kind(api_version, row.name)]));
            }
            self.schemas.insert(name.clone(), schema);
        }
        self.link(&name)
    }

    fn property(&mut self, owner: &str, field: &FieldRow) -> Value {
        let (attributes, mut schema) = (field.attributes, self.shape(field.shape.trim_start_matches('*')));
        let list = |key| attributes.get(key).map(|_| attributes.list(key).collect::<Value>());
        if self.version == Version::Three {
            // In v3 a reference can have no siblings.
            if schema["$ref"].is_set() {
                schema = value!({"allOf": [schema]});
            }
            schema.set("default", attributes.get("default").and_then(|json| Value::from_json(json.as_bytes()).ok()));
            if field.shape.starts_with("[]") { &mut schema["items"] } else { &mut schema }.set("enum", list("enum"));
        }
        schema.set("description", &self.descriptions[owner]["fields"][field.name]);
        schema.set("x-kubernetes-list-map-keys", list("keys"));
        for (key, attribute) in
            [("list-type", "list"), ("map-type", "map"), ("patch-strategy", "patch"), ("patch-merge-key", "mergeKey")]
        {
            schema.set(&format!("x-kubernetes-{key}"), attributes.get(attribute));
        }
        schema
    }

    fn shape(&mut self, shape: &str) -> Value {
        if let Some(item) = shape.strip_prefix("[]") {
            return value!({"type": "array", "items": self.shape(item)});
        }
        if let Some(member) = shape.strip_prefix("{}") {
            return value!({"type": "object", "additionalProperties": self.shape(member)});
        }
        let either = |other: &str| match self.version {
            Version::Two => value!({"type": "string"}),
            Version::Three => value!({"oneOf": [{"type": "string"}, {"type": other}]}),
        };
        let (name, schema) = match shape {
            "bool" => return value!({"type": "boolean"}),
            "string" => return value!({"type": "string"}),
            "int32" | "int64" => return value!({"type": "integer", "format": shape}),
            "float" => return value!({"type": "number", "format": "double"}),
            "bytes" => return value!({"type": "string", "format": "byte"}),
            "strings" => return self.shape("[]string"),
            "time" => (format!("{META}.Time"), value!({"type": "string", "format": "date-time"})),
            "microtime" => (format!("{META}.MicroTime"), value!({"type": "string", "format": "date-time"})),
            "fields" => (format!("{META}.FieldsV1"), value!({"type": "object"})),
            "patch" => (format!("{META}.Patch"), value!({"type": "object"})),
            "raw" => ("io.k8s.apimachinery.pkg.runtime.RawExtension".into(), value!({"type": "object"})),
            "quantity" => ("io.k8s.apimachinery.pkg.api.resource.Quantity".into(), either("number")),
            "intorstring" => {
                let mut schema = either("integer");
                schema.set("format", "int-or-string");
                ("io.k8s.apimachinery.pkg.util.intstr.IntOrString".into(), schema)
            }
            "json" => (format!("{EXTENSIONS}.JSON"), value!({})),
            "schemaorarray" => (format!("{EXTENSIONS}.JSONSchemaPropsOrArray"), value!({})),
            "schemaorbool" => (format!("{EXTENSIONS}.JSONSchemaPropsOrBool"), value!({})),
            "schemaorstrings" => (format!("{EXTENSIONS}.JSONSchemaPropsOrStringArray"), value!({})),
            full_name => return self.named(full_name),
        };
        self.schemas.insert(name.as_str().into(), schema);
        self.link(&name)
    }

    pub fn patch(&mut self) -> Value {
        self.shape("patch")
    }

    fn custom(&mut self, resource: &Served, kind: &str) -> Value {
        let domain: Vec<_> = resource.id.group.rsplit('.').collect();
        let name = Text::from(format!("{}.{}.{kind}", domain.join("."), resource.id.version));
        if !self.schemas.contains_key(&name) {
            let is_list = kind != resource.kind;
            let mut schema = if is_list {
                value!({"type": "object", "required": ["items"], "properties": {"items": {"type": "array", "items": self.custom(resource, &resource.kind)}}})
            } else {
                self.published(&resource.schema)
            };
            if self.version == Version::Two && schema["x-kubernetes-preserve-unknown-fields"].is_true() {
                schema = value!({"type": "object"});
            } else {
                self.add_standard_fields(
                    &mut schema,
                    if is_list { "meta.v1.List" } else { "meta.v1.PartialObjectMetadata" },
                );
            }
            schema.set(KINDS_KEY, value!([group_version_kind(&resource.id.api_version(), kind)]));
            self.schemas.insert(name.clone(), schema);
        }
        self.link(&name)
    }

    /// `apiVersion`, `kind` and `metadata`, as this built-in type has them and as any kind describes them.
    fn add_standard_fields(&mut self, schema: &mut Value, like: &str) {
        let fields = builtin::row(&builtin::named(like)).into_iter().flat_map(|row| &row.fields);
        for field in fields.filter(|field| field.name != "items") {
            schema["properties"].set(field.name, self.property("io.k8s.api.core.v1.ConfigMap", field));
        }
    }

    /// A CRD's schema. For v2, without what v2 cannot say: kubectl must not refuse what the server would accept.
    fn published(&mut self, schema: &Value) -> Value {
        let mut published = schema.clone();
        if let Some(properties) = published.get_mut("properties") {
            properties.map_mut().iter_mut().for_each(|(_, property)| *property = self.published(property));
        }
        for key in ["items", "additionalProperties"].into_iter().filter(|key| schema[*key].as_map().is_some()) {
            published.set(key, self.published(&schema[key]));
        }
        let is_open = schema["x-kubernetes-preserve-unknown-fields"].is_true();
        if schema["x-kubernetes-embedded-resource"].is_true() && !(is_open && self.version == Version::Two) {
            self.add_standard_fields(&mut published, "meta.v1.PartialObjectMetadata");
        }
        if self.version == Version::Two {
            let is_nullable = schema["nullable"].is_true();
            let is_untyped = is_nullable || is_open && matches!(schema["type"].str(), "array" | "object");
            published.map_mut().retain(|key, _| match key.as_str() {
                "allOf" | "anyOf" | "oneOf" | "not" | "nullable" | "default" => false,
                "items" | "properties" => !is_nullable && !is_open,
                "type" => !is_untyped,
                _ => true,
            });
            if let Some(required) = published.get_mut("required") {
                required.list_mut().retain(|name| !schema["properties"][name.str()]["nullable"].is_true());
            }
        }
        published
    }
}
