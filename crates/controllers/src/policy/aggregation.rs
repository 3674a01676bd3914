//! ClusterRoles whose rules are the union of other roles' rules.

use skeg_api::{
    Object,
    rbac::{ClusterRole, PolicyRule},
};
use skeg_client::{Change, Context, Driver, Key};

pub fn run(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "clusterrole-aggregation-controller");
    let roles = driver.watch(|_: Change<ClusterRole>, queue| queue.push(Key::default()));
    driver.run(move |_, plan| {
        let roles = roles.list();
        for role in &roles {
            let Some(aggregation) = role.aggregation_rule() else { continue };
            let sources = aggregation.cluster_role_selectors().iter().flat_map(|selector| {
                roles.iter().filter(|other| other.name() != role.name() && selector.matches(other.labels()))
            });
            let mut rules: Vec<&PolicyRule> = Vec::new();
            for rule in sources.flat_map(ClusterRole::rules) {
                if !rules.contains(&rule) {
                    rules.push(rule);
                }
            }
            // Order means nothing, and roles that include each other could reorder for ever.
            if rules.len() != role.rules().len() || rules.iter().any(|rule| !role.rules().contains(rule)) {
                plan.regardless().update(role.clone().with_rules(rules));
            }
        }
    })
}
