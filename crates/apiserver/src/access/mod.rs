//! Who a request is from, and what they may do.

mod attributes;
mod escalation;
mod impersonation;
mod node;
mod rbac;
pub mod tokens;

pub use attributes::{Attributes, verb_name};
pub use node::node_name;
use skeg_api::{ApiError, ApiResult, Reason, authentication::UserInfo};

use crate::{errors, server::Core};

pub type User = UserInfo;

pub const MASTERS: &str = "system:masters";
pub const AUTHENTICATED: &str = "system:authenticated";
pub const ANONYMOUS: &str = "system:anonymous";
const UNAUTHENTICATED: &str = "system:unauthenticated";

#[derive(Default)]
pub struct State {
    bindings: rbac::BindingIndex,
    tokens: tokens::Verified,
}

/// Why a request is allowed.
pub enum Grant {
    Master,
    Node,
    Binding(skeg_api::Value),
}

/// A known user, who is therefore also in `system:authenticated`.
pub fn user(name: &str, groups: &[&str]) -> User {
    User::new()
        .with_username(name)
        .with_groups(groups.iter().copied().filter(|group| *group != AUTHENTICATED).chain([AUTHENTICATED]))
}

pub fn anonymous() -> User {
    User::new().with_username(ANONYMOUS).with_groups([UNAUTHENTICATED])
}

impl Core {
    pub(crate) fn grant(&self, attributes: &Attributes) -> Option<Grant> {
        if attributes.user.groups().contains(MASTERS) {
            Some(Grant::Master)
        } else if node_name(&attributes.user).is_some_and(|node| node::may(self, node, attributes)) {
            Some(Grant::Node)
        } else {
            self.granting_binding(attributes).map(Grant::Binding)
        }
    }

    pub(crate) fn authorize(&self, attributes: &Attributes) -> ApiResult<()> {
        if self.grant(attributes).is_some() {
            return Ok(());
        }
        let Attributes { verb, resource, subresource, namespace, name, .. } = attributes;
        let who = format!("User {:?} cannot {verb}", attributes.user.username());
        if !attributes.is_resource() {
            return Err(ApiError::new(Reason::Forbidden, format!("forbidden: {who} path {:?}", attributes.path)));
        }
        let what = if subresource.is_empty() {
            resource.plural.to_string()
        } else {
            format!("{}/{subresource}", resource.plural)
        };
        let scope = if namespace.is_empty() {
            "at the cluster scope".into()
        } else {
            format!("in the namespace {namespace:?}")
        };
        Err(errors::forbidden(
            resource,
            name,
            format!("{who} resource {what:?} in API group {:?} {scope}", resource.group),
        ))
    }
}

impl std::fmt::Display for Grant {
    fn fmt(&self, output: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self::Binding(binding) = self else { return Ok(()) };
        let (role, metadata) = (&binding["roleRef"], &binding["metadata"]);
        let name = [metadata.get("name"), metadata.get("namespace")]
            .into_iter()
            .flatten()
            .map(|part| part.str())
            .collect::<Vec<_>>()
            .join("/");
        write!(output, "RBAC: allowed by {} {name:?} of {} {}", binding["kind"].str(), role["kind"].str(), role["name"])
    }
}
