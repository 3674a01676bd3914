use skeg_api::{FieldSelector, Request, ResourceId, Text, Verb};

use super::User;

/// What a request is, as far as access goes: a verb on a resource, or an HTTP method on a path.
#[derive(Clone, Debug, Default)]
pub struct Attributes {
    pub user: User,
    /// `get`, `list`, `watch`, `create` and so on; or for a path, the method in lower case.
    pub verb: Text,
    /// Its plural is empty if the request names no resource.
    pub resource: ResourceId,
    pub subresource: Text,
    pub namespace: Text,
    pub name: Text,
    pub field_selector: Text,
    /// The URL's whole path. Empty for a request about a resource that did not come over HTTP.
    pub path: String,
}

pub fn verb_name(verb: &Verb) -> &'static str {
    match verb {
        Verb::Get => "get",
        Verb::List => "list",
        Verb::Create(_) => "create",
        Verb::Update(_) => "update",
        Verb::Patch(..) => "patch",
        Verb::Delete(_) => "delete",
        Verb::DeleteCollection(_) => "deletecollection",
    }
}

impl Attributes {
    pub fn is_resource(&self) -> bool {
        !self.resource.plural.is_empty()
    }

    pub fn of_path(user: &User, verb: &str, path: &str) -> Self {
        Self { user: user.clone(), verb: verb.into(), path: path.into(), ..Self::default() }
    }

    pub fn of_object(user: &User, verb: &str, resource: &ResourceId, namespace: &str, name: &str) -> Self {
        let (resource, namespace, name) = (resource.clone(), namespace.into(), name.into());
        Self { resource, namespace, name, ..Self::of_path(user, verb, "") }
    }

    pub(crate) fn of_request(user: &User, request: &Request, is_watch: bool) -> Self {
        let verb = if is_watch { "watch" } else { verb_name(&request.verb) };
        let about = Self::of_object(user, verb, &request.resource, &request.namespace, &request.name);
        Self { subresource: request.subresource.clone(), ..about }.selecting(&request.options.field_selector)
    }

    /// A list or a watch of one name is about that object, and a role that names it allows them.
    pub(crate) fn selecting(mut self, field_selector: &Text) -> Self {
        if matches!(self.verb.as_str(), "list" | "watch" | "deletecollection") && !field_selector.is_empty() {
            self.field_selector = field_selector.clone();
            if self.name.is_empty() && self.verb != "deletecollection" {
                self.name = self.selected("metadata.name").unwrap_or_default();
            }
        }
        self
    }

    /// The value to which the field selector confines a field.
    pub(crate) fn selected(&self, field: &str) -> Option<Text> {
        self.field_selector.parse::<FieldSelector>().ok()?.fixed(field).cloned()
    }
}
