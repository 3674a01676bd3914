//! Facts about a pod on which the API server, the scheduler, the controllers and the node must agree.

use std::collections::BTreeMap;

use crate::{
    MapOf, Quantity, Text, condition_is_true,
    core::{Container, Pod, PodSpec, ResourceRequirements, Taint, Toleration},
};

/// Amounts by resource name.
pub type Amounts = BTreeMap<Text, Quantity>;

impl Pod {
    pub fn is_ready(&self) -> bool {
        condition_is_true(self.status().conditions(), "Ready")
    }

    /// Whether its containers have ended for good.
    pub fn is_finished(&self) -> bool {
        matches!(self.status().phase(), "Succeeded" | "Failed")
    }
}

impl Container {
    /// Whether this init container goes on running beside the main ones.
    pub fn is_sidecar(&self) -> bool {
        self.restart_policy() == Some("Always")
    }
}

impl PodSpec {
    /// Init, main and ephemeral containers, in that order.
    pub fn all_containers(&self) -> impl Iterator<Item = &Container> {
        let ephemeral = self.ephemeral_containers().iter().map(|container| container.cast());
        self.init_containers().iter().chain(self.containers()).chain(ephemeral)
    }

    /// The most that the pod requests at any one time, with its overhead.
    pub fn total_requests(&self) -> Amounts {
        let mut total = self.total(ResourceRequirements::requests);
        add(&mut total, self.overhead());
        total
    }

    /// The same for limits. Overhead raises only those that are set.
    pub fn total_limits(&self) -> Amounts {
        let mut total = self.total(ResourceRequirements::limits);
        total.iter_mut().for_each(|(name, limit)| *limit += self.overhead().get(name).unwrap_or_default());
        total
    }

    /// What the containers alone add up to at their peak.
    pub fn container_total(&self, side: fn(&ResourceRequirements) -> &MapOf<Quantity>) -> Amounts {
        let (mut running, mut peak) = (Amounts::new(), Amounts::new());
        for container in self.init_containers() {
            let mut during = running.clone();
            add(&mut during, side(container.resources()));
            raise(&mut peak, &during);
            if container.is_sidecar() {
                running = during;
            }
        }
        self.containers().iter().for_each(|container| add(&mut running, side(container.resources())));
        raise(&mut running, &peak);
        running
    }

    fn total(&self, side: fn(&ResourceRequirements) -> &MapOf<Quantity>) -> Amounts {
        let mut total = self.container_total(side);
        total.extend(
            self.resources().into_iter().flat_map(|own| side(own).iter()).map(|(name, amount)| (name.into(), amount)),
        );
        total
    }

    /// `Guaranteed`, `Burstable` or `BestEffort`.
    pub fn qos_class(&self) -> &'static str {
        let own = self.resources().filter(|own| !own.requests().is_empty() || !own.limits().is_empty());
        let containers = self.init_containers().iter().chain(self.containers()).map(Container::resources);
        let (mut sets_any, mut is_guaranteed) = (false, true);
        for resources in own.into_iter().chain(containers.filter(|_| own.is_none())) {
            for name in ["cpu", "memory"] {
                let [request, limit] =
                    [resources.requests(), resources.limits()].map(|side| side.get(name).unwrap_or_default());
                sets_any |= !request.is_zero() || !limit.is_zero();
                is_guaranteed &= !limit.is_zero() && request == limit;
            }
        }
        match (sets_any, is_guaranteed) {
            (false, _) => "BestEffort",
            (true, true) => "Guaranteed",
            (true, false) => "Burstable",
        }
    }
}

impl Toleration {
    pub fn tolerates(&self, taint: &Taint) -> bool {
        (self.effect().is_empty() || self.effect() == taint.effect())
            && (self.key().is_empty() || self.key() == taint.key())
            && (self.operator() == "Exists" || self.value() == taint.value())
    }
}

fn add(total: &mut Amounts, more: &MapOf<Quantity>) {
    more.iter().for_each(|(name, amount)| *total.entry(name.into()).or_default() += amount);
}

fn raise(peak: &mut Amounts, to: &Amounts) {
    for (name, amount) in to {
        peak.entry(name.clone()).and_modify(|peak| *peak = (*peak).max(*amount)).or_insert(*amount);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Value, value};

    #[test]
    fn sidecars_count_during_and_after_initialisation() {
        let asking =
            |cpu: &str, restart: Value| value!({"restartPolicy": restart, "resources": {"requests": {"cpu": cpu}}});
        let spec = |init_cpu| {
            let init = [asking("100m", "Always".into()), asking(init_cpu, Value::Null)];
            PodSpec::from(value!({"initContainers": init[..], "containers": [asking("200m", Value::Null)]}))
        };
        assert_eq!(spec("1").total_requests()["cpu"].millis(), 1100);
        assert_eq!(spec("10m").total_requests()["cpu"].millis(), 300);
        assert_eq!(spec("1").qos_class(), "Burstable");
    }
}
