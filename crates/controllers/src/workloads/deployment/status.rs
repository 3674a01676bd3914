//! A Deployment's counts and conditions.

use skeg_api::{
    Object, Time,
    apps::{Deployment, DeploymentStatus, ReplicaSet, ReplicaSetStatus},
    condition,
};
use skeg_client::Plan;

use super::{replicas, sizing::Budget};
use crate::shared::{
    after,
    conditions::{self, Condition},
    has_come,
};

pub const CREATE_ERROR: &str = "ReplicaSetCreateError";
const COMPLETE: &str = "NewReplicaSetAvailable";
const TIMED_OUT: &str = "ProgressDeadlineExceeded";
const PAUSED: &str = "DeploymentPaused";

pub struct Rollout<'a> {
    pub deployment: &'a Deployment,
    pub budget: &'a Budget,
    pub sets: &'a [ReplicaSet],
    pub current: Option<&'a ReplicaSet>,
    /// Whether the current set is only now being made.
    pub creates: bool,
}

pub fn is_complete(budget: &Budget, status: &DeploymentStatus) -> bool {
    [status.replicas(), status.updated_replicas(), status.available_replicas()] == [budget.desired; 3]
}

impl Rollout<'_> {
    pub fn status(&self, plan: &mut Plan) -> DeploymentStatus {
        let sum = |field: fn(&ReplicaSetStatus) -> i64| self.sets.iter().map(|set| field(set.status())).sum::<i64>();
        let available = sum(ReplicaSetStatus::available_replicas);
        let mut status = (self.deployment.status().clone())
            .with_observed_generation(self.deployment.meta().generation())
            .with_replicas(sum(ReplicaSetStatus::replicas))
            .with_updated_replicas(self.current.map_or(0, |set| set.status().replicas()))
            .with_ready_replicas(sum(ReplicaSetStatus::ready_replicas))
            .with_available_replicas(available)
            .with_unavailable_replicas((self.sets.iter().map(replicas).sum::<i64>() - available).max(0));

        let has_minimum = available >= self.budget.floor();
        let (reason, message) = match has_minimum {
            true => ("MinimumReplicasAvailable", "Deployment has minimum availability."),
            false => ("MinimumReplicasUnavailable", "Deployment does not have minimum availability."),
        };
        set(&mut status, &Condition::new("Available", has_minimum, reason, message), plan.now);

        match self.deployment.spec().progress_deadline_seconds().filter(|seconds| *seconds != i64::from(i32::MAX)) {
            Some(deadline) => self.judge_progress(plan, &mut status, deadline),
            None => conditions::remove(&mut status, "Progressing"),
        }
        match self.sets.iter().rev().find_map(|set| condition(set.status().conditions(), "ReplicaFailure")) {
            Some(failure) => {
                set(
                    &mut status,
                    &Condition::new("ReplicaFailure", true, failure.reason(), failure.message()),
                    plan.now,
                );
            }
            None => conditions::remove(&mut status, "ReplicaFailure"),
        }
        status
    }

    fn judge_progress(&self, plan: &mut Plan, status: &mut DeploymentStatus, deadline: i64) {
        let (before, now) = (self.deployment.status(), plan.now);
        let was = condition(before.conditions(), "Progressing").map(|progress| progress.reason());
        let name = self.current.map(Object::name);
        let subject = match name {
            Some(name) => format!("ReplicaSet {name:?}"),
            None => format!("Deployment {:?}", self.deployment.name()),
        };
        let name = name.unwrap_or_default();
        let old_pods = |status: &DeploymentStatus| status.replicas() - status.updated_replicas();
        let has_advanced = status.updated_replicas() > before.updated_replicas()
            || old_pods(status) < old_pods(before)
            || status.ready_replicas() > before.ready_replicas()
            || status.available_replicas() > before.available_replicas();
        let is_settled = was == Some(COMPLETE) && old_pods(status) == 0;
        let is_complete = is_complete(self.budget, status);
        let failure = plan.last_failure.as_ref().filter(|failure| self.creates && failure.reason == CREATE_ERROR);

        let verdict = if self.deployment.spec().paused() {
            (was != Some(TIMED_OUT)).then(|| ("Unknown", PAUSED, "Deployment is paused".to_owned()))
        } else if let Some(failure) = failure {
            Some((
                "False",
                CREATE_ERROR,
                format!("Failed to create new replica set {name:?}: {}", failure.error.message),
            ))
        } else if self.creates {
            Some(("True", "NewReplicaSetCreated", format!("Created new replica set {name:?}")))
        } else if is_complete {
            Some(("True", COMPLETE, format!("{subject} has successfully progressed.")))
        } else if is_settled {
            None
        } else if has_advanced || was == Some(COMPLETE) {
            Some(("True", "ReplicaSetUpdated", format!("{subject} is progressing.")))
        } else if was == Some(PAUSED) {
            Some(("Unknown", "DeploymentResumed", "Deployment is resumed".to_owned()))
        } else {
            was.is_none().then(|| ("True", "FoundNewReplicaSet", format!("Found new replica set {name:?}")))
        };
        if let Some((holds, reason, message)) = &verdict {
            let progress = Condition { kind: "Progressing", status: holds, reason, message };
            set(status, &progress, now);
            if *reason == "ReplicaSetUpdated" {
                progress.set(status, now).set("lastUpdateTime", now);
            }
        }

        let is_timed = |reason| ![COMPLETE, TIMED_OUT, PAUSED, CREATE_ERROR].contains(&reason);
        let progress = condition(status.conditions(), "Progressing").filter(|progress| is_timed(progress.reason()));
        // The stored time has lost its fraction of a second.
        if progress
            .and_then(|progress| progress.last_update_time())
            .is_some_and(|at| has_come(plan, after(at, deadline + 1)))
        {
            let message = format!("{subject} has timed out progressing.");
            set(status, &Condition::new("Progressing", false, TIMED_OUT, &message), now);
        }
    }
}

fn set(status: &mut DeploymentStatus, new: &Condition, now: Time) {
    let is_same = condition(status.conditions(), new.kind)
        .is_some_and(|old| (old.status(), old.reason(), old.message()) == (new.status, new.reason, new.message));
    if !is_same {
        new.set(status, now).set("lastUpdateTime", now);
    }
}
