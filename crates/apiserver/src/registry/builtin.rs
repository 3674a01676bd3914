//! The built-in resources: the schema table's rows, joined with their kinds' rules.

use skeg_api::{
    ResourceId, Text,
    table::{self, ResourceRow},
};
use skeg_openapi::Subresource;
use skeg_schema::{Shape, builtin, ownership::FieldSet};

use super::{Resource, ScalePaths};
use crate::cache::Cache;

pub fn resources(cache: &Cache) -> Vec<Resource> {
    let (subresources, mains): (Vec<_>, Vec<_>) = table::resources().partition(|row| row.name.contains('/'));
    mains.iter().map(|row| resource(row, &subresources, cache)).collect()
}

fn list(row: &ResourceRow, key: &str) -> Vec<Text> {
    row.attributes.list(key).map(Text::new_static).collect()
}

fn resource(row: &ResourceRow, all_subresources: &[ResourceRow], cache: &Cache) -> Resource {
    let (id, rules) = (ResourceId::new(row.api_version, row.name), skeg_kinds::builtin(row.api_version, row.name));
    let own = all_subresources.iter().filter(|other| other.api_version == row.api_version);
    let subresources: Vec<_> = own
        .filter_map(|other| Some(subresource(other, other.name.strip_prefix(row.name)?.strip_prefix('/')?)))
        .collect();
    let has = |name| subresources.iter().any(|subresource| subresource.name == name);

    let shape = builtin::kind(row.api_version, row.kind).unwrap_or(Shape::Any);
    let stored_api_version =
        rules.conversion.as_ref().map_or(row.api_version, |conversion| conversion.stored_api_version);
    let selectable = rules.selectable.iter().map(|field| field.split_once('=').unwrap_or((field, field)));
    Resource {
        api_version: Text::new_static(row.api_version),
        kind: Text::new_static(row.kind),
        list_kind: format!("{}List", row.kind).into(),
        singular: Text::new_static(row.attributes.get("singularName").unwrap_or_default()),
        namespaced: row.attributes.has("namespaced"),
        verbs: list(row, "verbs"),
        short_names: list(row, "shortNames"),
        categories: list(row, "categories"),
        scale: has("scale").then(|| ScalePaths {
            desired: "spec.replicas".into(),
            current: "status.replicas".into(),
            selector: "spec.selector".into(),
        }),
        selectable: selectable.map(|(label, path)| (Text::new_static(label), Text::new_static(path))).collect(),
        deprecation: Text::new_static(rules.deprecation),
        rules,
        working_shape: builtin::kind(stored_api_version, row.kind).unwrap_or(Shape::Any),
        blank: skeg_schema::zero(&shape),
        shape,
        fixed_by_main: FieldSet::of_paths(rules.main_keeps.iter().copied().filter(|_| has("status"))),
        fixed_by_status: FieldSet::of_paths(rules.status_keeps.iter().copied()),
        collection: cache.collection(&ResourceId::new(stored_api_version, row.name).group, row.name),
        subresources,
        id,
        custom: None,
    }
}

fn subresource(row: &ResourceRow, name: &'static str) -> Subresource {
    let foreign = row
        .attributes
        .get("group")
        .zip(row.attributes.get("version"))
        .map(|(group, version)| format!("{group}/{version}"));
    let api_version = foreign.map_or(Text::new_static(row.api_version), Text::from);
    Subresource {
        name: Text::new_static(name),
        api_version,
        kind: Text::new_static(row.kind),
        verbs: list(row, "verbs"),
    }
}
