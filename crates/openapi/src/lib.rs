//! OpenAPI documents, from the schema table and from CRDs. kubectl reads them to explain, validate and patch.

#![forbid(unsafe_code)]

mod definitions;
mod paths;
mod protobuf;

pub use protobuf::v2_protobuf;
use skeg_api::{Map, ResourceId, Text, Value, value};

use crate::definitions::Definitions;

/// A resource at one version.
pub struct Served {
    pub id: ResourceId,
    pub kind: Text,
    pub list_kind: Text,
    pub namespaced: bool,
    pub verbs: Vec<Text>,
    pub subresources: Vec<Subresource>,
    /// A CRD's `openAPIV3Schema`, or null for a built-in kind.
    pub schema: Value,
}

#[derive(Clone)]
pub struct Subresource {
    pub name: Text,
    pub api_version: Text,
    pub kind: Text,
    pub verbs: Vec<Text>,
}

#[derive(Clone, Copy, PartialEq)]
enum Version {
    Two,
    Three,
}

/// The document of one group-version.
pub fn v3(resources: &[Served], server_version: &str) -> Value {
    let (paths, definitions) = describe(resources, Version::Three);
    value!({"openapi": "3.0.0", "info": info(server_version), "paths": paths, "components": {"schemas": definitions}})
}

/// The one document of the whole API.
pub fn v2(resources: &[Served], server_version: &str) -> Value {
    let (paths, definitions) = describe(resources, Version::Two);
    value!({"swagger": "2.0", "info": info(server_version), "paths": paths, "definitions": definitions})
}

fn info(server_version: &str) -> Value {
    value!({"title": "Kubernetes", "version": server_version})
}

fn describe(resources: &[Served], version: Version) -> (Map, Map) {
    let mut definitions = Definitions::new(version);
    let paths = resources.iter().flat_map(|resource| paths::of(resource, &mut definitions)).collect();
    (paths, definitions.finish())
}

fn group_version_kind(api_version: &str, kind: &str) -> Value {
    let id = ResourceId::new(api_version, "");
    value!({"group": id.group, "version": id.version, "kind": kind})
}
