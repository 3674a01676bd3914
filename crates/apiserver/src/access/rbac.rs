//! Role-based access control, read straight from the cache: a grant or a revocation holds from the next request.

use foldhash::HashMap;
use skeg_api::{
    Text, Value,
    rbac::{ClusterRole, ClusterRoleBinding, Role, RoleBinding},
};

use super::{Attributes, User};
use crate::{cache::Derived, server::Core};

/// ClusterRoleBindings by the users and the groups that they name.
pub type BindingIndex = Derived<HashMap<Subject, Vec<Value>>>;

#[derive(PartialEq, Eq, Hash)]
pub enum Subject {
    User(Text),
    Group(Text),
}

fn subjects(binding: &Value) -> impl Iterator<Item = Subject> {
    binding["subjects"].items().iter().map(|subject| match subject["kind"].str() {
        "Group" => Subject::Group(subject["name"].text()),
        "ServiceAccount" => {
            let namespace = subject.get("namespace").unwrap_or(&binding["metadata"]["namespace"]);
            Subject::User(format!("system:serviceaccount:{}:{}", namespace.str(), subject["name"].str()).into())
        }
        _ => Subject::User(subject["name"].text()),
    })
}

/// Whether a rule's list has the value, or `*`.
pub(super) fn lists(list: &Value, wanted: &str) -> bool {
    list.strs().any(|listed| listed == "*" || listed == wanted)
}

pub(super) fn allows(rule: &Value, request: &Attributes) -> bool {
    if !lists(&rule["verbs"], &request.verb) {
        return false;
    }
    if !request.is_resource() {
        return rule["nonResourceURLs"].strs().any(|url| {
            url == request.path || url.ends_with('*') && request.path.starts_with(url.trim_end_matches('*'))
        });
    }
    let is_resource = |listed: &str| match listed.split_once('/') {
        Some((plural, subresource)) => {
            (plural == "*" || plural == request.resource.plural)
                && subresource == request.subresource
                && !subresource.is_empty()
        }
        None => listed == "*" || listed == request.resource.plural && request.subresource.is_empty(),
    };
    let names = &rule["resourceNames"];
    lists(&rule["apiGroups"], &request.resource.group)
        && rule["resources"].strs().any(is_resource)
        && (names.is_null() || names.strs().any(|name| name == request.name))
}

impl Core {
    /// The cluster's bindings that name the user, and then those of a namespace.
    fn bindings_of(&self, user: &User, namespace: &str) -> impl Iterator<Item = Value> {
        let cluster_wide = self.cache.of::<ClusterRoleBinding>();
        let index = self.access.bindings.get(cluster_wide.version(), |_| {
            let mut index = HashMap::<_, Vec<_>>::default();
            for binding in cluster_wide.in_namespace::<Value>("") {
                subjects(&binding).for_each(|subject| index.entry(subject).or_default().push(binding.clone()));
            }
            index
        });
        let groups = user.groups().raw().items().iter().map(|group| Subject::Group(group.text()));
        let identities: Vec<_> = [Subject::User(user.raw()["username"].text())].into_iter().chain(groups).collect();
        let general: Vec<_> = identities.iter().filter_map(|identity| index.get(identity)).flatten().cloned().collect();
        let local = std::iter::once_with(|| self.cache.of::<RoleBinding>().in_namespace::<Value>(namespace)).flatten();
        general
            .into_iter()
            .chain(local.filter(move |binding| subjects(binding).any(|subject| identities.contains(&subject))))
    }

    /// The role that a binding refers to, if it exists.
    pub(super) fn bound_role(&self, binding: &Value) -> Option<Value> {
        let (role, namespace) = (&binding["roleRef"], binding["metadata"]["namespace"].str());
        match role["kind"].str() {
            "Role" => self.cache.get::<Role>(namespace, role["name"].str()).map(Value::from),
            _ => self.cache.get::<ClusterRole>("", role["name"].str()).map(Value::from),
        }
    }

    pub(super) fn granting_binding(&self, request: &Attributes) -> Option<Value> {
        let grants = |binding: &Value| {
            self.bound_role(binding).is_some_and(|role| role["rules"].items().iter().any(|rule| allows(rule, request)))
        };
        self.bindings_of(&request.user, &request.namespace).find(grants)
    }

    pub(crate) fn rules_of(&self, user: &User, namespace: &str) -> Vec<Value> {
        let roles = self.bindings_of(user, namespace).filter_map(|binding| self.bound_role(&binding));
        roles.flat_map(|role| role["rules"].items().to_vec()).collect()
    }
}
