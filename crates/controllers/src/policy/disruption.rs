//! How many of a PodDisruptionBudget's pods may be evicted now.

use std::collections::BTreeMap;

use skeg_api::{
    AnyObject, Object, Request, Resource, Text, Verb,
    apps::{Deployment, ReplicaSet, StatefulSet},
    core::{Pod, ReplicationController},
    meta::OwnerReference,
    policy::PodDisruptionBudget,
};
use skeg_client::{Cache, Change, Context, Driver, Key, Plan, Scope, selector_of};

use crate::shared::{
    after,
    catalog::{Catalog, Librarian},
    conditions::Condition,
    count, has_come,
};

/// How long an eviction that was granted may take to show as a deletion.
const EVICTION_SECONDS: i64 = 120;

struct Workloads {
    /// By kind.
    built_in: BTreeMap<&'static str, Cache<AnyObject>>,
    catalog: Catalog,
}

pub fn run(context: &Context, librarian: &Librarian) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "disruption-controller");
    let budgets: Cache<PodDisruptionBudget> = driver.primary();
    let covering = budgets.clone();
    let pods = driver.watch(move |change: Change<Pod>, queue| {
        if change.alters(|pod| (pod.labels(), pod.is_ready(), pod.is_terminating(), pod.controller())) {
            queue.extend(change.states().flat_map(|pod| covering.selecting(pod)).map(|budget| Key::of(&budget)));
        }
    });
    let kinds = [
        (Deployment::KIND, Deployment::ID),
        (ReplicaSet::KIND, ReplicaSet::ID),
        (StatefulSet::KIND, StatefulSet::ID),
        (ReplicationController::KIND, ReplicationController::ID),
    ];
    let built_in = kinds.map(|(kind, resource)| {
        let (cache, budgets) = (context.caches.dynamic(resource, Scope::default()), budgets.clone());
        driver.follow(&cache, move |change, queue| {
            if let Some(workload) = change.latest().filter(|_| change.alters(|one| &one.raw()["spec"]["replicas"])) {
                queue.extend(budgets.in_namespace(workload.namespace()).iter().map(Key::of));
            }
        });
        (kind, cache)
    });
    let workloads = Workloads { built_in: built_in.into(), catalog: librarian.catalog.clone() };
    driver.run(move |key, plan| {
        if let Some(budget) = budgets.at(key) {
            let covered = selector_of(budget.raw()).map(|selector| pods.select(&key.namespace, &selector));
            workloads.decide(plan, &budget, &covered.unwrap_or_default());
        }
    })
}

impl Workloads {
    fn decide(&self, plan: &mut Plan, budget: &PodDisruptionBudget, pods: &[Pod]) -> Option<()> {
        let (spec, mut status) = (budget.spec(), budget.status().clone());
        let is_absolute =
            spec.max_unavailable().is_none() && spec.min_available().is_none_or(|n| n.percent().is_none());
        let expected = match if is_absolute { Ok(pods.len() as i64) } else { self.scale(plan, pods)? } {
            Ok(expected) => expected,
            Err(problem) => {
                plan.warn(
                    budget,
                    "CalculateExpectedPodCountFailed",
                    format!("Failed to calculate the number of expected pods: {problem}"),
                );
                plan.retry();
                status.set_disruptions_allowed(0);
                Condition::new("DisruptionAllowed", false, "SyncFailed", &problem).set(&mut status, plan.now);
                plan.set_status(budget, status);
                return None;
            }
        };
        let desired = match (spec.max_unavailable(), spec.min_available()) {
            (Some(most), _) => (expected - most.ceil_of(expected)?).max(0),
            (_, Some(least)) => least.ceil_of(expected)?,
            _ => 0,
        };
        let staying = || pods.iter().filter(|pod| !pod.is_terminating());
        let granted = staying().filter_map(|pod| Some((pod.name(), budget.status().disrupted_pods().get(pod.name())?)));
        status.set_disrupted_pods(granted.filter(|(_, at)| !has_come(plan, after(*at, EVICTION_SECONDS))).collect());
        let healthy = count(staying(), |pod| pod.is_ready() && !status.disrupted_pods().contains(pod.name()));
        let allowed = if expected > 0 { (healthy - desired).max(0) } else { 0 };

        let generation = budget.meta().generation();
        let reason = if allowed > 0 { "SufficientPods" } else { "InsufficientPods" };
        let condition = Condition::new("DisruptionAllowed", allowed > 0, reason, "").set(&mut status, plan.now);
        condition.set("message", "");
        condition.set("observedGeneration", generation);
        let status = (status.with_observed_generation(generation).with_expected_pods(expected))
            .with_desired_healthy(desired)
            .with_current_healthy(healthy)
            .with_disruptions_allowed(allowed);
        plan.set_status(budget, status);
        Some(())
    }

    /// How many pods the controllers of these pods want in all.
    fn scale(&self, plan: &mut Plan, pods: &[Pod]) -> Option<Result<i64, String>> {
        let controllers: BTreeMap<_, _> =
            pods.iter().filter_map(|pod| pod.controller().map(|owner| (owner.uid(), (pod, owner)))).collect();
        let mut scales = BTreeMap::new();
        for (pod, owner) in controllers.into_values() {
            match self.scale_of(plan, pod.namespace(), owner)? {
                Some((uid, replicas)) => scales.insert(uid, replicas),
                None => return Some(Err(format!("found no controllers for pod {:?}", pod.name()))),
            };
        }
        Some(Ok(scales.values().sum()))
    }

    /// The UID and size of the workload at the top. The outer `None` means that a read is under way.
    fn scale_of(&self, plan: &mut Plan, namespace: &str, owner: &OwnerReference) -> Option<Option<(Text, i64)>> {
        let cached = |owner: &OwnerReference| {
            self.built_in.get(owner.kind())?.get(namespace, owner.name()).filter(|found| found.uid() == owner.uid())
        };
        let workload = match cached(owner) {
            Some(set) => {
                set.controller().filter(|above| above.kind() == Deployment::KIND).and_then(cached).or(Some(set))
            }
            None => match self.catalog.kinds().as_ref().and_then(|kinds| kinds.of(owner.api_version(), owner.kind())) {
                Some(kind) => {
                    let request = Request::new(Verb::Get, kind.resource.clone(), namespace, owner.name());
                    let scale = plan.read(request.subresource("scale"))?;
                    scale.ok().map(AnyObject::from).filter(|scale| scale.uid() == owner.uid())
                }
                None => None,
            },
        };
        Some(workload.map(|workload| (workload.uid().into(), workload.raw()["spec"]["replicas"].int())))
    }
}
