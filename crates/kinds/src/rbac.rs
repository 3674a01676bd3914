use skeg_api::{Value, names, value};

use crate::{
    At, Kind,
    defaults::{Defaulters, fill},
    meta, table,
};

const GROUP: &str = "rbac.authorization.k8s.io";

pub(crate) const DEFAULTS: Defaulters = &[
    ("rbac.v1.RoleRef", |role| fill(role, "apiGroup", GROUP)),
    ("rbac.v1.Subject", |subject| {
        if matches!(subject["kind"].str(), "User" | "Group") {
            fill(subject, "apiGroup", GROUP);
        }
    }),
];

pub(crate) static ROLE: Kind =
    Kind { name: names::path_segment, validate: role, creates_on_update: true, ..Kind::PLAIN };

pub(crate) static BINDING: Kind = Kind {
    name: names::path_segment,
    validate: binding,
    creates_on_update: true,
    columns: "Name, Role, Age, Users*, Groups*, ServiceAccounts*",
    cells: |binding, _| {
        let show = |subject: &Value| match subject["kind"].str() {
            "ServiceAccount" => format!("{}/{}", subject["namespace"].str(), subject["name"].str()),
            _ => subject["name"].str().into(),
        };
        let of_kind = |kind: &str| {
            binding["subjects"]
                .items()
                .iter()
                .filter(|subject| subject["kind"] == kind)
                .map(show)
                .collect::<Vec<_>>()
                .join(", ")
        };
        let role = format!("{}/{}", table::or(&binding["roleRef"]["kind"], ""), binding["roleRef"]["name"].str());
        value!([role, of_kind("User"), of_kind("Group"), of_kind("ServiceAccount")])
    },
    ..Kind::PLAIN
};

fn role(at: At) {
    at.field("rules").each(|rule| {
        rule.field("verbs").required_because("verbs must contain at least one value");
        let urls = rule
            .field("nonResourceURLs")
            .invalid_if(at.get("kind") == "Role", "namespaced rules cannot apply to non-resource URLs");
        let names_resources = ["apiGroups", "resources", "resourceNames"].into_iter().any(|field| rule.has(field));
        if !urls
            .invalid_if(names_resources, "rules cannot apply to both regular resources and non-resource URLs")
            .is_set()
        {
            rule.field("apiGroups").required_because("resource rules must supply at least one api group");
            rule.field("resources").required_because("resource rules must supply at least one resource");
        }
    });
    at.field("aggregationRule").with(|rule| {
        rule.field("clusterRoleSelectors")
            .required_because("at least one clusterRoleSelector required if aggregationRule is non-nil")
            .each(meta::selector);
    });
}

fn binding(at: At) {
    let (role, is_namespaced) = (at.field("roleRef"), at.get("kind") == "RoleBinding");
    role.field("apiGroup").one_of(&[GROUP]);
    role.field("kind").one_of(if is_namespaced { &["Role", "ClusterRole"] } else { &["ClusterRole"] });
    role.field("name").required().is(names::path_segment);
    role.invalid_if(at.is_update && role.is_changed(), "cannot change roleRef");
    at.field("subjects").each(|subject| {
        let name = subject.field("name").required();
        match subject.field("kind").one_of(&["ServiceAccount", "User", "Group"]).str() {
            "ServiceAccount" => {
                name.is(names::dns_subdomain);
                subject.field("apiGroup").one_of(&[""]);
                subject.requires(if is_namespaced { &[] } else { &["namespace"] });
            }
            "User" | "Group" => {
                subject.field("apiGroup").one_of(&[GROUP]);
            }
            _ => {}
        }
    });
}

#[cfg(test)]
mod tests {
    use crate::testing::Fixture;

    #[test]
    fn roles_and_bindings() {
        Fixture("rbac.authorization.k8s.io/v1", "roles", "").check_creates(
            "rules: [{nonResourceURLs: [/healthz], verbs: [get]}] => rules[0].nonResourceURLs Invalid
             rules: [{resources: [pods], verbs: [get]}] => rules[0].apiGroups Required",
        );
        let binding =
            Fixture("rbac.authorization.k8s.io/v1", "clusterrolebindings", "roleRef: {kind: ClusterRole, name: a}");
        binding.check_creates("subjects: [{kind: ServiceAccount, name: s}] => subjects[0].namespace Required");
        binding.check_updates("", "roleRef: {name: b} => roleRef Invalid");
    }
}
