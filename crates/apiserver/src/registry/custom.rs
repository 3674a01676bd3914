//! The resources that a CustomResourceDefinition defines.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use skeg_api::{
    Object, ResourceId, Text, Time, Value,
    apiextensions::{CustomResourceDefinition, CustomResourceDefinitionVersion},
};
use skeg_kinds::{
    custom::{CUSTOM, Schema},
    table,
};
use skeg_openapi::Subresource;
use skeg_schema::{jsonpath::JsonPath, ownership::FieldSet};

use super::{Resource, ScalePaths};
use crate::{cache::Cache, discovery::version_order, remote::Remote};

const VERBS: [&str; 8] = ["delete", "deletecollection", "get", "list", "patch", "create", "update", "watch"];

/// One version of a custom resource.
pub struct Custom {
    pub definition: Arc<Definition>,
    pub schema: Arc<Schema>,
    /// Each printer column as it was declared, and its path.
    columns: Vec<(Value, Option<JsonPath>)>,
}

/// What the versions of a custom resource share.
pub struct Definition {
    pub id: u64,
    pub is_terminating: bool,
    pub stored_api_version: Text,
    /// By API version.
    pub schemas: Vec<(Text, Arc<Schema>)>,
    /// The conversion webhook, and the version of `ConversionReview` that it reads.
    pub converter: Option<(Remote, Text)>,
}

/// Changes whenever what the definition serves does.
pub fn identify(definition: &CustomResourceDefinition) -> u64 {
    let mut hasher = DefaultHasher::new();
    (
        definition.uid(),
        definition.meta().generation(),
        definition.is_terminating(),
        definition.status().accepted_names().raw(),
    )
        .hash(&mut hasher);
    hasher.finish()
}

/// One for each version that is served.
pub fn resources<'a>(declared: &'a CustomResourceDefinition, cache: &'a Cache) -> impl Iterator<Item = Resource> + 'a {
    let definition = define(declared);
    let served = declared.spec().versions().iter().enumerate().filter(|(_, version)| version.served());
    served.map(move |(index, _)| resource(declared, index, &definition, cache))
}

/// The version that is stored, which the server can work on even if it is not served.
pub fn custom_resource(declared: &CustomResourceDefinition, cache: &Cache) -> Option<Resource> {
    Some(resource(
        declared,
        declared.spec().versions().iter().position(|version| version.storage())?,
        &define(declared),
        cache,
    ))
}

fn define(declared: &CustomResourceDefinition) -> Arc<Definition> {
    let spec = declared.spec();
    let api_version =
        |version: &CustomResourceDefinitionVersion| Text::from(format!("{}/{}", spec.group(), version.name()));
    let webhook = spec.raw()["conversion"].get("webhook").filter(|_| spec.raw()["conversion"]["strategy"] == "Webhook");
    Arc::new(Definition {
        id: identify(declared),
        is_terminating: declared.is_terminating(),
        stored_api_version: spec
            .versions()
            .iter()
            .find(|version| version.storage())
            .map(api_version)
            .unwrap_or_default(),
        schemas: spec
            .versions()
            .iter()
            .map(|version| {
                (api_version(version), Arc::new(Schema::new(version.raw().at("schema.openAPIV3Schema").clone())))
            })
            .collect(),
        converter: webhook.map(|webhook| {
            (
                Remote::webhook(&webhook["clientConfig"]),
                crate::remote::review_version(&webhook["conversionReviewVersions"]).into(),
            )
        }),
    })
}

fn resource(
    declared: &CustomResourceDefinition,
    index: usize,
    definition: &Arc<Definition>,
    cache: &Cache,
) -> Resource {
    let (spec, names) = (declared.spec(), declared.status().accepted_names());
    let (version, (api_version, schema)) = (&spec.versions()[index], definition.schemas[index].clone());
    let (declared_subresources, dotted) =
        (&version.raw()["subresources"], |path: &Value| Text::from(path.str().trim_start_matches('.')));
    let subresources =
        [("status", api_version.as_str(), names.kind()), ("scale", "autoscaling/v1", "Scale")].into_iter();
    let subresources =
        subresources.filter(|(name, ..)| declared_subresources[*name].is_set()).map(|(name, api_version, kind)| {
            Subresource {
                name: name.into(),
                api_version: api_version.into(),
                kind: kind.into(),
                verbs: ["get", "patch", "update"].map(Text::new_static).into(),
            }
        });
    let columns = version
        .additional_printer_columns()
        .iter()
        .map(|column| (column.raw().clone(), column.json_path().parse().ok()));
    let shape = schema.shape();
    Resource {
        id: ResourceId::new(&api_version, spec.names().plural()),
        kind: names.kind().into(),
        list_kind: names.list_kind().into(),
        singular: names.singular().into(),
        namespaced: spec.scope() == "Namespaced",
        verbs: VERBS.map(Text::new_static).into(),
        short_names: names.short_names().iter().map(Text::from).collect(),
        categories: names.categories().iter().map(Text::from).collect(),
        subresources: subresources.collect(),
        scale: declared_subresources.get("scale").map(|scale| ScalePaths {
            desired: dotted(&scale["specReplicasPath"]),
            current: dotted(&scale["statusReplicasPath"]),
            selector: dotted(&scale["labelSelectorPath"]),
        }),
        selectable: version
            .selectable_fields()
            .iter()
            .map(|field| dotted(&field.raw()["jsonPath"]))
            .map(|path| (path.clone(), path))
            .collect(),
        deprecation: deprecation(declared, version).into(),
        rules: &CUSTOM,
        working_shape: shape.clone(),
        shape,
        blank: Value::object(),
        fixed_by_main: FieldSet::of_paths(declared_subresources.get("status").map(|_| "status")),
        fixed_by_status: FieldSet::of_paths(CUSTOM.status_keeps.iter().copied()),
        collection: cache.collection(spec.group(), spec.names().plural()),
        custom: Some(Custom { definition: definition.clone(), schema, columns: columns.collect() }),
        api_version,
    }
}

fn deprecation(declared: &CustomResourceDefinition, version: &CustomResourceDefinitionVersion) -> String {
    if !version.deprecated() {
        return String::new();
    }
    let (spec, kind) = (declared.spec(), declared.spec().names().kind());
    let current =
        spec.versions().iter().filter(|other| other.served() && !other.deprecated()).map(|other| other.name());
    let successor = current
        .min_by_key(|name| version_order(name))
        .filter(|name| version_order(name) < version_order(version.name()));
    let advice = successor.map(|name| format!("; use {}/{name} {kind}", spec.group())).unwrap_or_default();
    version
        .deprecation_warning()
        .map_or(format!("{}/{} {kind} is deprecated{advice}", spec.group(), version.name()), String::from)
}

impl Custom {
    /// `None` if the definition declares none.
    pub fn columns(&self) -> Option<Value> {
        let declared = self.columns.iter().map(|(column, _)| {
            table::column(
                column["name"].str(),
                column["type"].str(),
                column["format"].str(),
                column["description"].str(),
                column["priority"].int(),
            )
        });
        (!self.columns.is_empty()).then(|| table::columns("Name").items().iter().cloned().chain(declared).collect())
    }

    pub fn cells(&self, object: &Value, now: Time) -> Option<Value> {
        let declared = self.columns.iter().map(|(column, path)| {
            match (column["type"].str(), path.as_ref().and_then(|path| path.first(object))) {
                ("string", Some(text @ Value::Str(_))) | ("boolean", Some(text @ Value::Bool(_))) => text.clone(),
                ("string", Some(other)) => other.to_string().into(),
                ("integer", Some(number)) => number.as_int().or(number.as_float().map(|number| number as i64)).into(),
                ("number", Some(number)) => number.as_float().into(),
                ("date", Some(time @ Value::Str(_))) => table::age(time, now).into(),
                _ => Value::Null,
            }
        });
        (!self.columns.is_empty()).then(|| [object["metadata"]["name"].clone()].into_iter().chain(declared).collect())
    }
}
