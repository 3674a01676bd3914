//! The operations on a resource. kubectl finds a kind's schema, and learns what the server supports, from these.

use skeg_api::{PatchType, Text, Value, value};

use crate::{
    Served, Version,
    definitions::{Definitions, KINDS_KEY},
    group_version_kind,
};

const WRITE: &str = "dryRun fieldManager fieldValidation";
const DELETE: &str = "dryRun gracePeriodSeconds:integer propagationPolicy";
const LIST: &str = "allowWatchBookmarks:boolean continue fieldSelector labelSelector limit:integer resourceVersion \
    resourceVersionMatch sendInitialEvents:boolean timeoutSeconds:integer watch:boolean";

/// One URL, and the kind that it reads and writes.
struct Route<'a> {
    path: String,
    api_version: &'a str,
    kind: &'a str,
    verbs: Vec<&'a str>,
}

pub(crate) fn of(resource: &Served, definitions: &mut Definitions) -> Vec<(String, Value)> {
    let (api_version, plural) = (resource.id.api_version(), &resource.id.plural);
    let root = format!("/{}/{api_version}", if resource.id.group.is_empty() { "api" } else { "apis" });
    let collection = format!("{root}{}/{plural}", if resource.namespaced { "/namespaces/{namespace}" } else { "" });
    let route = |path, wanted: &[&str]| {
        let verbs = resource.verbs.iter().map(Text::as_str).filter(|verb| wanted.contains(verb)).collect();
        Route { path, api_version: &api_version, kind: &resource.kind, verbs }
    };
    let mut routes = vec![
        route(collection.clone(), &["list", "create", "deletecollection"]),
        route(format!("{collection}/{{name}}"), &["get", "update", "patch", "delete"]),
    ];
    routes.extend(resource.namespaced.then(|| route(format!("{root}/{plural}"), &["list"])));
    routes.extend(resource.subresources.iter().map(|subresource| Route {
        path: format!("{collection}/{{name}}/{}", subresource.name),
        api_version: &subresource.api_version,
        kind: &subresource.kind,
        verbs: subresource.verbs.iter().map(Text::as_str).collect(),
    }));
    routes
        .into_iter()
        .filter(|route| !route.verbs.is_empty())
        .map(|route| (route.path.clone(), path_item(resource, &route, definitions)))
        .collect()
}

fn path_item(resource: &Served, route: &Route, definitions: &mut Definitions) -> Value {
    let version = definitions.version;
    let in_path = ["name", "namespace"].into_iter().filter(|name| route.path.contains(&format!("{{{name}}}")));
    let mut item = value!({"parameters": in_path.map(|name| parameter(name, "path", version)).collect::<Value>()});
    for verb in &route.verbs {
        // The options of a connection are no body, and what it streams has no schema.
        let is_stream = route.kind.ends_with("Options");
        let own = if is_stream {
            value!({"type": "string"})
        } else {
            definitions.kind(resource, route.api_version, route.kind)
        };
        let (method, query, body, reply) = match *verb {
            "list" => {
                ("get", LIST.into(), Value::Null, definitions.kind(resource, route.api_version, &resource.list_kind))
            }
            "create" => ("post", WRITE.into(), own.clone(), own),
            "update" => ("put", WRITE.into(), own.clone(), own),
            "patch" => ("patch", format!("{WRITE} force:boolean"), definitions.patch(), own),
            "delete" | "deletecollection" => (
                "delete",
                DELETE.into(),
                definitions.named("meta.v1.DeleteOptions"),
                definitions.named("meta.v1.Status"),
            ),
            _ => ("get", String::new(), Value::Null, own),
        };
        let words = route
            .path
            .split(['/', '.', '{', '}', '-'])
            .filter_map(|word| Some(word.get(..1)?.to_uppercase() + &word[1..]));
        let mut operation = value!({
            "operationId": format!("{verb}{}", words.collect::<String>()),
            "parameters": query.split_whitespace().map(|name| parameter(name, "query", version)).collect::<Value>(),
            "x-kubernetes-action": if is_stream { "connect" } else if matches!(method, "post" | "put") { method } else { verb },
            (KINDS_KEY): group_version_kind(route.api_version, route.kind),
        });
        let patch_types =
            PatchType::ALL.into_iter().filter(|patch| *patch != PatchType::Strategic || resource.schema.is_null());
        let consumes: Vec<_> =
            if method == "patch" { patch_types.map(PatchType::media_type).collect() } else { vec!["*/*"] };
        add_bodies(&mut operation, &consumes, body, reply, version);
        item.set(method, operation);
    }
    item
}

fn add_bodies(operation: &mut Value, consumes: &[&str], body: Value, reply: Value, version: Version) {
    if version == Version::Two {
        operation.set("responses", value!({"200": {"description": "OK", "schema": reply}}));
        operation.set("consumes", value!(consumes));
        operation["parameters"]
            .list_mut()
            .extend(body.is_set().then(|| value!({"name": "body", "in": "body", "schema": body})));
    } else {
        operation.set(
            "responses",
            value!({"200": {"description": "OK", "content": {"application/json": {"schema": reply}}}}),
        );
        let content = Value::Map(consumes.iter().map(|media_type| (*media_type, value!({"schema": body}))).collect());
        operation.set("requestBody", body.is_set().then(|| value!({"content": content})));
    }
}

fn parameter(declaration: &str, place: &str, version: Version) -> Value {
    let (name, value_type) = declaration.split_once(':').unwrap_or((declaration, "string"));
    let mut parameter = value!({"name": name, "in": place});
    parameter.set("required", (place == "path").then_some(true));
    if version == Version::Two { &mut parameter } else { &mut parameter["schema"] }.set("type", value_type);
    parameter
}
