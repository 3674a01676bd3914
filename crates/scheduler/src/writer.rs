//! Carries out the planner's decisions.

use std::time::Duration;

use futures_util::future::try_join_all;
use skeg_api::{
    ApiError, ApiResult, Object, Options, PatchType, Request, Resource, Value, Verb, condition,
    core::{PersistentVolumeClaim, Pod},
    value,
    volume::SELECTED_NODE,
};
use skeg_client::{Cache, Context, Key, Recorder, backoff, found};

use crate::{
    planner::{Decision, NAME},
    volumes::Supply,
};

const LONGEST_PROVISIONING: Duration = Duration::from_secs(600);

pub struct Writer {
    pub context: Context,
    pub recorder: Recorder,
    pub claims: Cache<PersistentVolumeClaim>,
}

impl Writer {
    /// Gives the pod, and whether the decision took effect.
    pub async fn carry_out(&self, decision: Decision) -> (Pod, bool) {
        match decision {
            Decision::Bind { pod, node, supplies } => {
                let has_worked = match self.bind(&pod, &node, &supplies).await {
                    Ok(()) => true,
                    Err(error) => self.is_settled_despite(&pod, &error).await,
                };
                (pod, has_worked)
            }
            Decision::Refuse { pod, message, nominated, victims } => {
                let written = async {
                    self.report(&pod, "Unschedulable", &message, &nominated).await?;
                    try_join_all(victims.iter().map(|victim| self.preempt(victim, &pod, &nominated))).await
                };
                let has_worked = written.await.is_ok();
                (pod, has_worked)
            }
        }
    }

    async fn bind(&self, pod: &Pod, node: &str, supplies: &[Supply]) -> ApiResult<()> {
        try_join_all(supplies.iter().map(|supply| self.supply(supply))).await?;
        let binding = value!({
            "apiVersion": "v1", "kind": "Binding", "target": {"kind": "Node", "name": node},
            "metadata": {"namespace": pod.namespace(), "name": pod.name(), "uid": pod.uid()},
        });
        self.write(pod, "binding", Verb::Create(binding)).await?;
        self.recorder.normal(pod, "Scheduled", format!("Successfully assigned {} to {node}", Key::of(pod)));
        Ok(())
    }

    /// Returns once the claim is bound.
    async fn supply(&self, Supply { claim, node, volume }: &Supply) -> ApiResult<()> {
        let asked_at = match volume {
            Some(volume) => self.context.client.update(&volume.given_to(claim)).await.map(|_| u64::MAX)?,
            None => {
                let mut claim = claim.clone();
                claim.meta_mut().annotations_mut().insert(SELECTED_NODE, node.clone());
                self.context.client.update(&claim).await?.revision()
            }
        };
        let problem = |what: &str| ApiError::unavailable(format!("binding volumes: claim {:?} {what}", claim.name()));
        let outcome =
            self.claims.wait_for(|claims| match claims.at(&Key::of(claim)).filter(|now| now.uid() == claim.uid()) {
                None => Some(Err(problem("was deleted"))),
                Some(now) if now.is_bound() => Some(Ok(now)),
                Some(now) if now.revision() > asked_at && now.annotations().get(SELECTED_NODE) != Some(node) => {
                    Some(Err(problem("cannot be provisioned on this node")))
                }
                Some(_) => None,
            });
        let bound =
            tokio::time::timeout(LONGEST_PROVISIONING, outcome).await.map_err(|_| problem("is still not bound"))??;
        match volume {
            Some(volume) if volume.name() != bound.spec().volume_name() => Err(problem("was bound to another volume")),
            _ => Ok(()),
        }
    }

    /// The binding may have been stored though its reply was lost, so its room is given up only on the server's word.
    async fn is_settled_despite(&self, pod: &Pod, error: &ApiError) -> bool {
        let mut failures = 0;
        let live = loop {
            match self.context.client.find::<Pod>(pod.namespace(), pod.name()).await {
                Ok(live) => break live,
                Err(_) => failures += 1,
            }
            tokio::time::sleep(backoff(failures, Duration::from_millis(20), Duration::from_secs(5))).await;
        };
        let Some(live) = live.filter(|live| live.uid() == pod.uid() && live.spec().node_name().is_empty()) else {
            return true;
        };
        if error.code != 409 && self.report(&live, "SchedulerError", &error.message, "").await.is_err() {
            self.recorder.warning(pod, "FailedScheduling", &error.message);
        }
        false
    }

    async fn report(&self, pod: &Pod, reason: &str, message: &str, nominated: &str) -> ApiResult<()> {
        let old = condition(pod.status().conditions(), "PodScheduled").filter(|old| old.status() == "False");
        if old.is_some_and(|old| (old.reason(), old.message()) == (reason, message))
            && pod.status().nominated_node_name() == nominated
        {
            return Ok(());
        }
        let since = old.and_then(|old| old.last_transition_time()).unwrap_or(self.context.clock.now());
        let unscheduled = value!({
            "type": "PodScheduled", "status": "False", "reason": reason, "message": message,
            "lastTransitionTime": since, "observedGeneration": pod.meta().generation(),
        });
        let patch = value!({
            "metadata": {"resourceVersion": pod.meta().resource_version()},
            "status": {"conditions": [unscheduled], "nominatedNodeName": Some(nominated).filter(|node| !node.is_empty())},
        });
        self.write(pod, "status", Verb::Patch(PatchType::Strategic, patch)).await?;
        self.recorder.warning(pod, "FailedScheduling", message);
        Ok(())
    }

    async fn preempt(&self, victim: &Pod, by: &Pod, node: &str) -> ApiResult<()> {
        if victim.is_terminating() {
            return Ok(());
        }
        let disrupted = value!({
            "type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler",
            "message": format!("{NAME}: preempting to accommodate a higher priority pod"),
            "lastTransitionTime": self.context.clock.now(),
        });
        let patch = value!({"metadata": {"uid": victim.uid()}, "status": {"conditions": [disrupted]}});
        found(self.write(victim, "status", Verb::Patch(PatchType::Strategic, patch)).await)?;
        self.context
            .client
            .delete::<Pod>(victim.namespace(), victim.name(), value!({"preconditions": {"uid": victim.uid()}}).into())
            .await?;
        self.recorder.normal(victim, "Preempted", format!("Preempted by pod {} on node {node}", by.uid()));
        Ok(())
    }

    async fn write(&self, pod: &Pod, subresource: &str, verb: Verb) -> ApiResult<Value> {
        let request = Request::new(verb, Pod::ID, pod.namespace(), pod.name()).subresource(subresource);
        self.context.client.call(request.options(Options { field_manager: NAME.into(), ..Options::default() })).await
    }
}
