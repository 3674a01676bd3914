//! The objects that every cluster has for its network's sake. One that is deleted comes back.

use skeg_api::core::Service;
use skeg_api::rbac::{ClusterRole, ClusterRoleBinding, PolicyRule};
use skeg_api::{Object, Resource, Value, View, value};
use skeg_client::{Context, Driver, Key, Scope};

use super::{ControlSettings, NODE_GROUP};
use crate::ingress;
use skeg_api::networking::IngressClass;

pub async fn run(context: &Context, settings: ControlSettings) {
    let mut dns = Service::named("kube-system", "kube-dns");
    dns.meta_mut().labels_mut().insert("k8s-app", "kube-dns");
    dns.raw_mut()["spec"] = value!({
        "clusterIP": settings.ranges.dns_address().to_string(),
        "ports": [{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "dns-tcp", "port": 53, "protocol": "TCP"}],
    });
    let role = ClusterRole::named("", NODE_GROUP).with_rules([
        reading("", &["namespaces", "nodes", "pods", "services"]),
        reading("discovery.k8s.io", &["endpointslices"]),
        reading("networking.k8s.io", &["ingressclasses", "ingresses", "networkpolicies"]),
    ]);
    let mut binding = ClusterRoleBinding::named("", NODE_GROUP);
    bind_to_nodes(binding.raw_mut(), ClusterRole::KIND, NODE_GROUP);
    // Nodes serve only the Ingresses whose class exists, so without it the add-on is off.
    let mut class = IngressClass::named("", ingress::CLASS);
    class.meta_mut().annotations_mut().insert("ingressclass.kubernetes.io/is-default-class", "true");
    class.spec_mut().set_controller(ingress::CONTROLLER);
    tokio::join!(
        keep(context, dns, true),
        keep(context, role, true),
        keep(context, binding, true),
        keep(context, class, settings.ingress)
    );
}

pub fn reading(group: &str, resources: &[&str]) -> PolicyRule {
    PolicyRule::new()
        .with_api_groups([group])
        .with_resources(resources.iter().copied())
        .with_verbs(["get", "list", "watch"])
}

pub fn bind_to_nodes(binding: &mut Value, kind: &str, role: &str) {
    const RBAC: &str = "rbac.authorization.k8s.io";
    binding["roleRef"] = value!({"apiGroup": RBAC, "kind": kind, "name": role});
    binding["subjects"] = value!([{"apiGroup": RBAC, "kind": "Group", "name": NODE_GROUP}]);
}

async fn keep<Tag: 'static>(context: &Context, wanted: View<Tag>, is_wanted: bool)
where
    View<Tag>: Resource,
{
    let mut driver = Driver::new(context, "skeg-network");
    let cache = context.caches.scoped::<View<Tag>>(Scope::object(wanted.namespace(), wanted.name()));
    driver.follow(&cache, |change, queue| queue.extend(change.latest().map(Key::of)));
    driver.queue().push(Key::of(&wanted));
    driver
        .run(move |key, plan| match cache.at(key) {
            found if !is_wanted => found.iter().for_each(|found| _ = plan.delete(found)),
            None => drop(plan.create(wanted.clone())),
            Some(mut found) if found.raw()["rules"] != wanted.raw()["rules"] => {
                found.raw_mut()["rules"] = wanted.raw()["rules"].clone();
                plan.update(found);
            }
            Some(_) => {}
        })
        .await;
}
