//! Joins Go's descriptors with OpenAPI's list semantics into the table's `package`, `type` and field lines.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::{
    Result, attribute,
    go_types::{Image, Kind, Type},
    items,
};

/// Group-versions whose kinds cross the wire though no resource stores them.
const UNSERVED: [&str; 3] = ["meta.k8s.io/v1", "admission.k8s.io/v1", "apidiscovery.k8s.io/v2"];

/// Types with a JSON form of their own, which the codecs know by these names.
const SCALARS: [(&str, &str); 11] = [
    ("Time", "time"),
    ("MicroTime", "microtime"),
    ("Duration", "duration"),
    ("Quantity", "quantity"),
    ("IntOrString", "intorstring"),
    ("RawExtension", "raw"),
    ("FieldsV1", "fields"),
    ("JSON", "json"),
    ("JSONSchemaPropsOrArray", "schemaorarray"),
    ("JSONSchemaPropsOrBool", "schemaorbool"),
    ("JSONSchemaPropsOrStringArray", "schemaorstrings"),
];

struct Writer<'a> {
    /// Short names, such as `apps.v1`, by import path.
    packages: BTreeMap<String, String>,
    definitions: &'a BTreeMap<String, Value>,
    pending: Vec<Type<'a>>,
}

pub fn print(image: &Image, served: &[&str], definitions: &BTreeMap<String, Value>) -> Result<()> {
    let mut writer = Writer { packages: BTreeMap::new(), definitions, pending: Vec::new() };
    for api_version in served.iter().chain(&UNSERVED) {
        let (group, version) = api_version.split_once('/').unwrap_or(("core", api_version));
        let short = group.split('.').next().unwrap_or(group);
        let path = match short {
            "meta" => format!("k8s.io/apimachinery/pkg/apis/meta/{version}"),
            "apiextensions" => format!("k8s.io/apiextensions-apiserver/pkg/apis/{short}/{version}"),
            "apiregistration" => format!("k8s.io/kube-aggregator/pkg/apis/{short}/{version}"),
            _ => format!("k8s.io/api/{short}/{version}"),
        };
        println!("package {short}.{version} {api_version} {}", openapi_prefix(&path));
        writer.packages.insert(path, format!("{short}.{version}"));
    }
    writer.pending = image.structs().filter(|found| writer.name(*found).is_some() && is_kind(*found)).collect();

    let (mut seen, mut blocks) = (BTreeSet::new(), BTreeMap::new());
    while let Some(next) = writer.pending.pop() {
        let name = writer.name(next).ok_or_else(|| format!("{:?} is in no known package", next.name()))?;
        if seen.insert(name.clone()) {
            let block = writer.block(next, &name).ok_or_else(|| format!("cannot read the fields of {name}"))?;
            blocks.insert(name, block);
        }
    }
    blocks.values().for_each(|block| print!("{block}"));
    Ok(())
}

fn openapi_prefix(import_path: &str) -> String {
    import_path.replace("k8s.io", "io.k8s").replace('/', ".")
}

/// Tables have no protobuf form and cells of any type, so the table leaves them out.
fn is_kind(found: Type) -> bool {
    let has_type_meta = found.fields().into_iter().flatten().any(|field| field.kind.name() == Some("TypeMeta"));
    found.name() == Some("WatchEvent") || has_type_meta && found.name() != Some("Table")
}

impl<'a> Writer<'a> {
    fn name(&self, found: Type) -> Option<String> {
        Some(format!("{}.{}", self.packages.get(found.package()?)?, found.name()?))
    }

    fn block(&mut self, found: Type<'a>, name: &str) -> Option<String> {
        let key = format!("{}.{}", openapi_prefix(found.package()?), found.name()?);
        let definition = self.definitions.get(&key).unwrap_or(&Value::Null);
        let mut block = format!("type {name}{}\n", attribute("map", &definition["x-kubernetes-map-type"]));
        self.fields(found, "", definition, &mut block)?;
        Some(block)
    }

    fn fields(&mut self, found: Type<'a>, outer_numbers: &str, definition: &Value, block: &mut String) -> Option<()> {
        for field in found.fields()? {
            let json = field.tag("json");
            let number = field.tag("protobuf").get(1).map(|number| format!("{outer_numbers}{number}"));
            let name = match json.first().copied() {
                None | Some("-") => continue,
                Some("") => {
                    let prefix = number.map_or("-".to_owned(), |number| number + ".");
                    self.fields(field.kind, &prefix, definition, block)?;
                    continue;
                }
                Some(name) => name,
            };
            let number = number.filter(|number| !number.starts_with('-')).unwrap_or("-".to_owned());
            *block += &format!("  {name} {number} {}", self.shape(field.kind)?);
            let property = &definition["properties"][name];
            for (flag, holds) in [
                (" always", !json.contains(&"omitempty") && !json.contains(&"omitzero")),
                (" omitzero", json.contains(&"omitzero")),
                (" required", items(&definition["required"]).any(|required| required == name)),
            ] {
                *block += if holds { flag } else { "" };
            }
            *block += &attribute("patch", &field.tag("patchStrategy").into());
            *block += &attribute("mergeKey", &field.tag("patchMergeKey").into());
            *block += &attribute("list", &property["x-kubernetes-list-type"]);
            *block += &attribute("keys", &property["x-kubernetes-list-map-keys"]);
            *block += &attribute("map", &property["x-kubernetes-map-type"]);
            *block += &attribute("enum", property.get("enum").unwrap_or(&property["items"]["enum"]));
            if let Some(default) = property.get("default").filter(|default| !default.is_object()) {
                *block += &format!(" default={default}");
            }
            block.push('\n');
        }
        Some(())
    }

    fn shape(&mut self, found: Type<'a>) -> Option<String> {
        Some(match found.kind() {
            Kind::Bool => "bool".to_owned(),
            Kind::Int32 => "int32".to_owned(),
            Kind::Int64 => "int64".to_owned(),
            Kind::Float => "float".to_owned(),
            Kind::String => "string".to_owned(),
            Kind::Pointer => format!("*{}", self.shape(found.element()?)?),
            Kind::Map => format!("{{}}{}", self.shape(found.element()?)?),
            Kind::Slice if found.element()?.kind() == Kind::Byte => "bytes".to_owned(),
            Kind::Slice if matches!(found.name(), Some("ExtraValue" | "Verbs")) => "strings".to_owned(),
            Kind::Slice => format!("[]{}", self.shape(found.element()?)?),
            Kind::Struct => match SCALARS.iter().find(|(go_name, _)| found.name() == Some(go_name)) {
                Some((_, scalar)) => (*scalar).to_owned(),
                None => {
                    self.pending.push(found);
                    self.name(found)?
                }
            },
            Kind::Byte | Kind::Other => return None,
        })
    }
}
