//! No one grants a right that they do not hold, unless they may `escalate` or `bind`.

use skeg_api::{ApiResult, ResourceId, Value, value};

use super::{Attributes, rbac};
use crate::{errors, pipeline::Call, server::Core};

const GROUP: &str = "rbac.authorization.k8s.io";
/// Each is checked on its own, and a short rule can multiply out to billions.
const MAX_RIGHTS: usize = 100_000;

impl Core {
    pub(crate) fn check_no_escalation(&self, call: &Call, old: &Value, new: &Value) -> ApiResult<()> {
        let (id, name) = (&call.resource.id, new["metadata"]["name"].str());
        let is_same = |key| old[key] == new[key];
        // The garbage collector edits owners and finalizers, and grants nothing by that.
        if id.group != GROUP
            || old.is_set()
                && ["rules", "aggregationRule", "subjects"].into_iter().all(is_same)
                && old["metadata"]["labels"] == new["metadata"]["labels"]
        {
            return Ok(());
        }
        let may = |verb, resource: &ResourceId, name| {
            self.grant(&Attributes::of_object(&call.user, verb, resource, &call.namespace, name)).is_some()
        };
        let granted = if let Some(reference) = new.get("roleRef") {
            let roles =
                ResourceId { plural: format!("{}s", reference["kind"].str().to_lowercase()).into(), ..id.clone() };
            if may("bind", &roles, reference["name"].str()) {
                return Ok(());
            }
            self.bound_role(new).ok_or_else(|| errors::not_found(id, reference["name"].str()))?["rules"].clone()
        } else if may("escalate", id, &call.name) {
            return Ok(());
        } else if new["aggregationRule"].is_set() || old["aggregationRule"].is_set() {
            // Aggregation can gather any right at all.
            value!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}, {"nonResourceURLs": ["*"], "verbs": ["*"]}])
        } else {
            new["rules"].clone()
        };

        if granted.items().iter().map(rights_in).fold(0, usize::saturating_add) > MAX_RIGHTS {
            let problem = format!(
                "the role grants more than {MAX_RIGHTS} rights, which needs the verb escalate or bind; split it"
            );
            return Err(errors::forbidden(id, name, problem));
        }
        let held = self.rules_of(&call.user, &call.namespace);
        let lacking: Vec<_> =
            granted.items().iter().filter(|rule| !is_covered(rule, &held)).map(Value::to_string).collect();
        if lacking.is_empty() {
            return Ok(());
        }
        let (user, groups) = (call.user.username(), call.user.groups().raw());
        Err(errors::forbidden(
            id,
            name,
            format!(
                "user {user:?} (groups={groups}) is attempting to grant RBAC permissions not currently held:\n{}",
                lacking.join("\n")
            ),
        ))
    }
}

fn rights_in(rule: &Value) -> usize {
    let lists = ["verbs", "apiGroups", "resources", "resourceNames", "nonResourceURLs"];
    lists.into_iter().map(|key| rule[key].items().len().max(1)).fold(1, usize::saturating_mul)
}

/// Whether each single thing that the rule allows is allowed by one of `held`. A `*` is covered only by a `*`.
fn is_covered(rule: &Value, held: &[Value]) -> bool {
    let distinct = |key: &str| rule[key].strs().collect::<std::collections::BTreeSet<_>>();
    let names: Vec<_> = if rule["resourceNames"].is_set() {
        distinct("resourceNames").into_iter().map(Some).collect()
    } else {
        vec![None]
    };
    distinct("verbs").into_iter().all(|verb| {
        let with_verb: Vec<_> = held.iter().filter(|own| rbac::lists(&own["verbs"], verb)).collect();
        let covers_url =
            |url| with_verb.iter().any(|own| rbac::allows(own, &Attributes::of_path(&Default::default(), verb, url)));
        let covers_resource = |group, resource: &str, name: Option<&str>| {
            let (plural, subresource) = resource.split_once('/').unwrap_or((resource, ""));
            let id = ResourceId { group: skeg_api::Text::new(group), plural: plural.into(), ..Default::default() };
            let request = Attributes {
                subresource: subresource.into(),
                ..Attributes::of_object(&Default::default(), verb, &id, "", name.unwrap_or_default())
            };
            with_verb
                .iter()
                .any(|own| rbac::allows(own, &request) && (name.is_some() || own["resourceNames"].is_null()))
        };
        distinct("nonResourceURLs").into_iter().all(covers_url)
            && distinct("apiGroups").into_iter().all(|group| {
                distinct("resources")
                    .into_iter()
                    .all(|resource| names.iter().all(|name| covers_resource(group, resource, *name)))
            })
    })
}
