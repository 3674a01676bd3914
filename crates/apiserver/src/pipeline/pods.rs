//! Binding a pod to a node, and evicting one within its disruption budget.

use skeg_api::{
    ApiError, ApiResult, Object, Reason, Request, Resource as _, Time, Value, Verb, View, core::Pod,
    meta::DeleteOptions, policy::PodDisruptionBudget, value,
};
use skeg_kinds::Report;

use super::{Call, Reply, delete::check_preconditions};
use crate::{
    admission::{Admission, Operation},
    errors,
    server::Core,
};

/// Evictions that a budget's controller has yet to see. Past this many it is not keeping up.
const MAX_DISRUPTED_PODS: usize = 2000;

impl Core {
    /// The body of a request that stores nothing itself, after admission.
    pub(super) async fn admitted_body(
        &self,
        call: &Call,
        body: &Value,
        validate: impl FnOnce(skeg_kinds::At),
    ) -> ApiResult<Value> {
        let expected = call.subresource_kind();
        let mut body = call.check(body.clone(), &Value::Null, &expected)?;
        let admission = Admission::new(call, Operation::Create, &Value::Null);
        self.admit_mutating(&admission, &mut body).await?;
        let report = Report::default();
        validate(report.root(&body, &Value::Null, &call.subresource));
        let group = skeg_api::ResourceId::new(expected.api_version, "").group;
        report.finish().map_err(|errors| skeg_kinds::invalid(&group, expected.kind, &call.name, &errors))?;
        self.admit_validating(&admission, &body).await?;
        Ok(body)
    }

    fn pod_call(&self, call: &Call, verb: Verb, name: &str) -> ApiResult<Call> {
        Ok(call.redirect(verb, self.resource(&Pod::ID).ok_or_else(errors::no_such_route)?, &call.namespace, name))
    }

    pub(super) async fn bind(&self, call: &Call, body: &Value) -> ApiResult<Reply> {
        let binding = self.admitted_body(call, body, skeg_kinds::builtin("v1", "bindings").validate).await?;
        let name = if call.name.is_empty() { binding["metadata"]["name"].str() } else { &call.name };
        let (now, wanted) = (self.now(), &binding["metadata"]);
        let bind = |object: &mut Value| {
            let pod = Pod::of(object);
            let refusal = match pod.spec().node_name() {
                _ if wanted.get("uid").is_some_and(|uid| uid != pod.uid()) => {
                    Some("is not the one with the binding's UID".into())
                }
                _ if wanted.get("resourceVersion").is_some_and(|version| version != pod.meta().resource_version()) => {
                    Some("has been modified".into())
                }
                _ if pod.is_terminating() => Some("is being deleted, cannot be assigned to a host".into()),
                "" if !pod.spec().scheduling_gates().is_empty() => Some("has non-empty .spec.schedulingGates".into()),
                "" => None,
                node => Some(format!("is already assigned to node {node:?}")),
            };
            if let Some(why) = refusal {
                return Err(errors::conflict(
                    &skeg_api::ResourceId::new("v1", "pods/binding"),
                    name,
                    format!("pod {name} {why}"),
                ));
            }
            object["spec"].set("nodeName", &binding["target"]["name"]);
            object["status"].remove("nominatedNodeName");
            if wanted["annotations"].is_set() {
                object["metadata"]["annotations"].map_mut().extend(wanted["annotations"].entries().clone());
            }
            set_condition(object, value!({"type": "PodScheduled", "status": "True"}), now);
            Ok(())
        };
        self.amend(&self.pod_call(call, Verb::Get, name)?, bind).await?;
        Ok(accepted())
    }

    pub(super) async fn evict(&self, call: &Call, body: &Value) -> ApiResult<Reply> {
        let mut body = body.clone();
        // Older clients still name the beta version, and upstream takes it.
        if body["apiVersion"] == "policy/v1beta1" {
            body.set("apiVersion", "policy/v1");
        }
        let eviction = self.admitted_body(call, &body, |_| {}).await?;
        let options = DeleteOptions::of(&eviction["deleteOptions"]);
        let deletion = self.pod_call(call, Verb::Delete(options.clone()), &call.name)?;
        let pod = Pod::from(deletion.stored()?.value.clone());
        check_preconditions(&deletion, options, pod.cast())?;
        if !pod.is_finished() && !pod.is_terminating() && pod.status().phase() != "Pending" {
            self.spend_budget(&pod, deletion.is_dry_run()).await?;
        }
        let condition = value!({"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI", "message": "Eviction API: evicting"});
        let now = self.now();
        self.amend(&deletion, |pod| {
            set_condition(pod, condition.clone(), now);
            Ok(())
        })
        .await?;

        // The condition changed the version, and the UID keeps a successor of the same name safe.
        let mut options = options.clone();
        options.raw_mut().set("preconditions", value!({"uid": pod.uid()}));
        self.remove(&deletion, &options, false).await?;
        Ok(accepted())
    }

    async fn spend_budget(&self, pod: &Pod, is_dry_run: bool) -> ApiResult<()> {
        let mut budgets = self.cache.all::<PodDisruptionBudget>(pod.namespace());
        budgets.retain(|budget| budget.spec().selector().is_some_and(|selector| selector.matches(pod.labels())));
        let budget = match &budgets[..] {
            [] => return Ok(()),
            [only] => only,
            _ => {
                return Err(errors::unclassified(
                    "This pod has more than one PodDisruptionBudget, which the eviction subresource does not support.",
                ));
            }
        };
        let status = budget.status();
        let is_met = status.current_healthy() >= status.desired_healthy() && status.desired_healthy() > 0;
        if !pod.is_ready() && (is_met || budget.spec().unhealthy_pod_eviction_policy() == Some("AlwaysAllow")) {
            return Ok(());
        }
        let mut call =
            self.own_call(Request::new(Verb::Get, PodDisruptionBudget::ID, pod.namespace(), budget.name()))?;
        call.options.dry_run = is_dry_run;
        self.amend(&call, |budget| spend(View::of_mut(budget), pod.name(), self.now())).await.map(drop)
    }
}

fn spend(budget: &mut PodDisruptionBudget, pod: &str, now: Time) -> ApiResult<()> {
    let (name, status) = (budget.name(), budget.status());
    let refuse = |cause: String| {
        let error =
            ApiError::new(Reason::TooManyRequests, "Cannot evict pod as it would violate the pod's disruption budget.");
        error.with_cause("DisruptionBudget", "", &format!("The disruption budget {name} {cause}"))
    };
    if status.observed_generation() < budget.meta().generation() || status.disrupted_pods().len() > MAX_DISRUPTED_PODS {
        return Err(refuse("is still being processed by the server.".into()).retry_after(10));
    }
    let left = status.disruptions_allowed() - 1;
    if left < 0 {
        return Err(refuse(format!(
            "needs {} healthy pods and has {} currently",
            status.desired_healthy(),
            status.current_healthy()
        )));
    }
    budget.status_mut().set_disruptions_allowed(left);
    budget.status_mut().disrupted_pods_mut().insert(pod, now);
    if left == 0 {
        let generation = budget.meta().generation();
        let condition = value!({"type": "DisruptionAllowed", "status": "False", "reason": "InsufficientPods", "observedGeneration": generation});
        set_condition(budget.raw_mut(), condition, now);
    }
    Ok(())
}

/// Replaces the condition of its type, and keeps the time of the last transition if the status is the same.
pub fn set_condition(object: &mut Value, mut condition: Value, now: Time) {
    let conditions = object["status"]["conditions"].list_mut();
    let at = conditions.iter().position(|old| old["type"] == condition["type"]);
    let since = at
        .map(|at| &conditions[at])
        .filter(|old| old["status"] == condition["status"])
        .map(|old| old["lastTransitionTime"].clone());
    condition.set("lastTransitionTime", since.unwrap_or(now.into()));
    match at {
        Some(at) => conditions.make_mut()[at] = condition,
        None => conditions.push(condition),
    }
}

fn accepted() -> Reply {
    let mut status = Reply::success();
    status.set("code", 201);
    Reply::created(status)
}
