//! How many replicas one metric asks for.

use std::collections::BTreeMap;

use skeg_api::{
    ApiResult, Object, Options, Quantity, Request, ResourceId, Selector, Value, Verb,
    autoscaling::{MetricIdentifier, MetricSpec, MetricTarget},
    condition,
    core::{Pod, ResourceRequirements},
    value,
};
use skeg_client::{Plan, path_of};

use crate::shared::{after, catalog::Kinds, count};

const RESOURCE_METRICS: ResourceId = ResourceId::new_static("metrics.k8s.io", "v1beta1", "pods");
const CUSTOM_METRICS: &str = "custom.metrics.k8s.io/v1beta2";
const EXTERNAL_METRICS: &str = "external.metrics.k8s.io/v1beta1";
/// For this long after it starts, a pod's CPU use counts only if it was measured while the pod was ready.
const STARTUP_SECONDS: i64 = 300;
const FIRST_READINESS_SECONDS: i64 = 30;

pub struct Target<'a> {
    pub namespace: &'a str,
    pub selector: &'a Selector,
    pub pods: &'a [Pod],
    pub replicas: i64,
    /// The ratios of use to target that call for no change.
    pub tolerated: std::ops::RangeInclusive<f64>,
    pub kinds: &'a Kinds,
}

pub struct Proposal {
    pub replicas: i64,
    pub description: String,
    /// A `MetricValueStatus`.
    pub current: Value,
}

/// The field of a `MetricSpec` or a `MetricStatus` that its type names.
pub fn source_field(metric: &MetricSpec) -> String {
    let (initial, rest) = metric.r#type().split_at_checked(1).unwrap_or_default();
    initial.to_lowercase() + rest
}

fn millis(value: &Value) -> f64 {
    value.str().parse::<Quantity>().unwrap_or_default().as_float() * 1000.0
}

fn quantity(millis: f64) -> Quantity {
    Quantity::from_millis(millis as i64)
}

impl Target<'_> {
    /// `None` while the metric is being read.
    pub fn propose(&self, plan: &mut Plan, metric: &MetricSpec) -> Option<Result<Proposal, String>> {
        let source = &metric.raw()[&*source_field(metric)];
        let (target, identifier) = (MetricTarget::of(&source["target"]), MetricIdentifier::of(&source["metric"]));
        let reply = match self.fetch(plan, metric.r#type(), source, identifier)? {
            Ok(reply) => reply,
            Err(error) => return Some(Err(format!("unable to fetch metrics: {}", error.message))),
        };
        let items = reply["items"].items();
        Some(match metric.r#type() {
            "Resource" | "ContainerResource" => self.by_resource(plan, source, target, items),
            "Pods" => {
                let used = items.iter().map(|item| (item["describedObject"]["name"].str(), millis(&item["value"])));
                let goal = millis(&target.raw()["averageValue"]);
                self.by_pods(&used.collect(), |_| Ok(goal), |_| false, 1.0).map(|(replicas, used, _)| Proposal {
                    replicas,
                    description: format!("pods metric {}", identifier.name()),
                    current: value!({"averageValue": quantity(used)}),
                })
            }
            _ if items.is_empty() => Err("no metrics returned".into()),
            kind => {
                let (replicas, current) = self.by_total(items.iter().map(|item| millis(&item["value"])).sum(), target);
                Ok(Proposal {
                    replicas,
                    current,
                    description: format!("{} metric {}", kind.to_lowercase(), identifier.name()),
                })
            }
        })
    }

    fn fetch(
        &self,
        plan: &mut Plan,
        kind: &str,
        source: &Value,
        metric: &MetricIdentifier,
    ) -> Option<ApiResult<Value>> {
        let narrowing = metric.selector().map(Selector::from).unwrap_or_default().to_string();
        let list = |resource, name: &str, subresource: &str, labels: &str| {
            let request = Request::new(Verb::List, resource, self.namespace, name).subresource(subresource);
            request.options(Options { label_selector: labels.into(), ..Options::default() })
        };
        let custom = match kind {
            "Resource" | "ContainerResource" => {
                return plan.read(list(RESOURCE_METRICS, "", "", &self.selector.to_string()));
            }
            "External" => {
                return plan.read_path(&path_of(&list(
                    ResourceId::new(EXTERNAL_METRICS, metric.name()),
                    "",
                    "",
                    &narrowing,
                )));
            }
            "Pods" => list(ResourceId::new(CUSTOM_METRICS, "pods"), "*", metric.name(), &self.selector.to_string()),
            _ => {
                let object = &source["describedObject"];
                match self.kinds.of(object["apiVersion"].str(), object["kind"].str()).filter(|kind| kind.is_namespaced)
                {
                    Some(kind) => list(
                        ResourceId::new(CUSTOM_METRICS, &kind.resource.to_string()),
                        object["name"].str(),
                        metric.name(),
                        "",
                    ),
                    None => list(ResourceId::new(CUSTOM_METRICS, "metrics"), metric.name(), "", ""),
                }
            }
        };
        let mut path = path_of(&custom);
        if !narrowing.is_empty() {
            path.extend([if path.contains('?') { "&" } else { "?" }, "metricLabelSelector="]);
            path.extend(skeg_client::escaped(&narrowing));
        }
        plan.read_path(&path)
    }

    fn by_resource(
        &self,
        plan: &Plan,
        source: &Value,
        target: &MetricTarget,
        items: &[Value],
    ) -> Result<Proposal, String> {
        let (resource, only) = (source["name"].str(), source["container"].as_str());
        let by_pod: BTreeMap<&str, &Value> = items.iter().map(|item| (item["metadata"]["name"].str(), item)).collect();
        let used = by_pod.iter().filter_map(|(pod, item)| {
            let mut chosen =
                item["containers"].items().iter().filter(|one| only.is_none_or(|name| one["name"] == name)).peekable();
            chosen.peek()?;
            Some((*pod, chosen.map(|container| container["usage"].get(resource).map(millis)).sum::<Option<f64>>()?))
        });
        let is_warming_up = |pod: &Pod| resource == "cpu" && is_starting(plan, pod, by_pod.get(pod.name()).copied());
        let Some(percent) = target.average_utilization() else {
            let goal = millis(&target.raw()["averageValue"]);
            let (replicas, used, _) = self.by_pods(&used.collect(), |_| Ok(goal), is_warming_up, 1.0)?;
            let current = value!({"averageValue": quantity(used)});
            return Ok(Proposal { replicas, current, description: format!("{resource} resource") });
        };
        let share = percent as f64 / 100.0;
        let goal = |pod: &Pod| requested(pod, resource, only).map(|request| request * share);
        let (replicas, used, ratio) = self.by_pods(&used.collect(), goal, is_warming_up, (1.0 / share).max(1.0))?;
        let current =
            value!({"averageValue": quantity(used), "averageUtilization": (ratio * percent as f64 + 1e-9) as i64});
        Ok(Proposal {
            replicas,
            current,
            description: format!("{resource} resource utilization (percentage of request)"),
        })
    }

    /// Gives the replicas, the average use, and the ratio of use to target.
    ///
    /// Pods with no reading damp the change: as idle when scaling up, and at `assumed` times their target when down.
    fn by_pods(
        &self,
        readings: &BTreeMap<&str, f64>,
        goal: impl Fn(&Pod) -> Result<f64, String>,
        is_warming_up: impl Fn(&Pod) -> bool,
        assumed: f64,
    ) -> Result<(i64, f64, f64), String> {
        #[derive(Default)]
        struct Group {
            pods: f64,
            goal: f64,
        }
        let (mut measured, mut unready, mut missing, mut used) =
            (Group::default(), Group::default(), Group::default(), 0.0);
        for pod in self.pods.iter().filter(|pod| !pod.is_terminating() && pod.status().phase() != "Failed") {
            let group = match readings.get(pod.name()) {
                _ if pod.status().phase() == "Pending" => &mut unready,
                None => &mut missing,
                Some(_) if is_warming_up(pod) => &mut unready,
                Some(reading) => {
                    used += reading;
                    &mut measured
                }
            };
            *group = Group { pods: group.pods + 1.0, goal: group.goal + goal(pod)? };
        }
        if measured.goal <= 0.0 {
            return Err("did not receive metrics for targeted pods (pods might be unready)".into());
        }
        let ratio = used / measured.goal;
        let (damped, pods) = match ratio > 1.0 {
            true => (used / (measured.goal + missing.goal + unready.goal), measured.pods + missing.pods + unready.pods),
            false => ((used + missing.goal * assumed) / (measured.goal + missing.goal), measured.pods + missing.pods),
        };
        let replicas = match (damped * pods - 1e-9).ceil() as i64 {
            _ if self.tolerated.contains(&damped) || (damped > 1.0) != (ratio > 1.0) => self.replicas,
            replicas if damped > 1.0 => replicas.max(self.replicas),
            replicas => replicas.min(self.replicas),
        };
        Ok((replicas, used / measured.pods, ratio))
    }

    fn by_total(&self, total: f64, target: &MetricTarget) -> (i64, Value) {
        let (ratio, wanted, current) = if target.r#type() == "AverageValue" {
            let (wanted, replicas) = (total / millis(&target.raw()["averageValue"]), self.replicas.max(1) as f64);
            (wanted / replicas, wanted, value!({"averageValue": quantity((total / replicas).ceil())}))
        } else {
            let ratio = total / millis(&target.raw()["value"]);
            (ratio, ratio * count(self.pods, Pod::is_ready) as f64, value!({"value": quantity(total)}))
        };
        (if self.tolerated.contains(&ratio) { self.replicas } else { wanted.ceil() as i64 }, current)
    }
}

fn requested(pod: &Pod, resource: &str, only: Option<&str>) -> Result<f64, String> {
    let of =
        |resources: &ResourceRequirements| resources.requests().get(resource).map(|amount| amount.as_float() * 1000.0);
    if let Some(whole) = pod.spec().resources().filter(|_| only.is_none()).and_then(of) {
        return Ok(whole);
    }
    let running =
        pod.spec().containers().iter().chain(pod.spec().init_containers().iter().filter(|one| one.is_sidecar()));
    let requests = running.filter(|container| only.is_none_or(|name| name == container.name())).map(|container| {
        let missing =
            || format!("missing request for {resource} in container {} of Pod {}", container.name(), pod.name());
        of(container.resources()).ok_or_else(missing)
    });
    requests.sum()
}

fn is_starting(plan: &Plan, pod: &Pod, reading: Option<&Value>) -> bool {
    let (Some(ready), Some(start)) = (condition(pod.status().conditions(), "Ready"), pod.status().start_time()) else {
        return true;
    };
    let (is_ready, since) = (ready.status() == "True", ready.last_transition_time().unwrap_or(start));
    if plan.now > after(start, STARTUP_SECONDS) {
        return !is_ready && since < after(start, FIRST_READINESS_SECONDS);
    }
    let window_start = reading.and_then(|reading| {
        let window: jiff::SignedDuration = reading["window"].str().parse().ok()?;
        reading["timestamp"].str().parse::<skeg_api::Time>().ok()?.checked_sub(window).ok()
    });
    !is_ready || window_start.is_some_and(|measured_from| measured_from < since)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replicas(readings: [Option<f64>; 4]) -> i64 {
        let names = ["a", "b", "c", "d"];
        let pods = names.map(|name| Pod::from(value!({"metadata": {"name": name}})));
        let (selector, kinds) = (&Selector::default(), &Kinds::default());
        let target = Target { namespace: "", selector, pods: &pods, replicas: 4, tolerated: 0.9..=1.1, kinds };
        let readings = names.into_iter().zip(readings).filter_map(|(name, reading)| Some((name, reading?))).collect();
        target.by_pods(&readings, |_| Ok(100.0), |_| false, 1.0).unwrap().0
    }

    #[test]
    fn replicas_follow_use_outside_the_tolerance() {
        assert_eq!([200.0, 105.0, 50.0].map(|used| replicas([Some(used); 4])), [8, 4, 2]);
    }

    #[test]
    fn pods_with_no_reading_damp_the_change() {
        assert_eq!([300.0, 150.0, 10.0].map(|used| replicas([Some(used), Some(used), None, None])), [6, 4, 3]);
    }
}
