//! Whether a Job has succeeded or failed.

use skeg_api::{batch::Job, condition};
use skeg_client::Plan;

use super::{
    attempt::{Attempt, Outcome},
    indexes::Indexes,
    tally::Tally,
};
use crate::shared::{after, has_come};

pub struct Verdict {
    pub is_success: bool,
    pub reason: String,
    pub message: String,
}

impl Verdict {
    fn new(is_success: bool, reason: &str, message: &str) -> Self {
        Self { is_success, reason: reason.into(), message: message.into() }
    }

    /// The condition that is set at once, and the one that is set when all pods have ended.
    pub fn conditions(&self) -> [&'static str; 2] {
        if self.is_success { ["SuccessCriteriaMet", "Complete"] } else { ["FailureTarget", "Failed"] }
    }

    /// The one that the Job's status already holds, which is final.
    pub fn recorded(job: &Job) -> Option<Self> {
        [(true, "SuccessCriteriaMet"), (false, "FailureTarget")].into_iter().find_map(|(is_success, kind)| {
            let held = condition(job.status().conditions(), kind).filter(|held| held.status() == "True")?;
            Some(Self::new(is_success, held.reason(), held.message()))
        })
    }

    pub fn reach(plan: &mut Plan, job: &Job, attempts: &[Attempt], tally: &Tally) -> Option<Self> {
        let spec = job.spec();
        let failure = |reason, message: &str| Some(Self::new(false, reason, message));
        if let Some((_, message)) =
            attempts.iter().find(|one| one.is_tracked && one.is_ruled("FailJob")).and_then(|one| one.ruling.as_ref())
        {
            return failure("PodFailurePolicy", message);
        }
        let limit = spec.backoff_limit().unwrap_or(i64::MAX);
        if tally.failed() > limit || restarts(job, attempts) >= limit.max(1) {
            return failure("BackoffLimitExceeded", "Job has reached the specified backoff limit");
        }
        if let Some(seconds) = spec.active_deadline_seconds().filter(|_| spec.suspend() != Some(true))
            && has_come(plan, after(job.status().start_time().unwrap_or(plan.now), seconds))
        {
            return failure("DeadlineExceeded", "Job was active longer than specified deadline");
        }
        let failed_indexes = tally.failed_indexes.count();
        if spec.max_failed_indexes().is_some_and(|most| failed_indexes > most) {
            return failure(
                "MaxFailedIndexesExceeded",
                "Job has exceeded the specified maximal number of failed indexes",
            );
        }
        if failed_indexes > 0 && Some(failed_indexes + tally.succeeded()) >= spec.completions() {
            return failure("FailedIndexes", "Job has failed indexes");
        }
        let rules = spec.success_policy().map(|policy| policy.rules()).unwrap_or_default();
        let met = rules.iter().position(|rule| match rule.succeeded_indexes() {
            Some(text) => {
                let wanted = Indexes::parse(text, spec.completions().unwrap_or(0));
                wanted.count() > 0
                    && wanted.count_shared(&tally.completed_indexes) >= rule.succeeded_count().unwrap_or(wanted.count())
            }
            None => rule.succeeded_count().is_some_and(|wanted| tally.succeeded() >= wanted),
        });
        if let Some(at) = met {
            return Some(Self::new(true, "SuccessPolicy", &format!("Matched rules at index {at}")));
        }
        let is_complete = tally.succeeded() >= spec.completions().unwrap_or(1)
            && attempts.iter().all(|attempt| attempt.outcome != Outcome::Active);
        is_complete.then(|| Self::new(true, "CompletionsReached", "Reached expected number of succeeded pods"))
    }
}

/// Under `OnFailure` the node retries in place, and those restarts count against the limit.
fn restarts(job: &Job, attempts: &[Attempt]) -> i64 {
    let retrying = attempts
        .iter()
        .filter(|one| job.spec().template().spec().restart_policy() == "OnFailure" && !one.pod.is_finished());
    let containers = retrying
        .flat_map(|one| one.pod.status().init_container_statuses().iter().chain(one.pod.status().container_statuses()));
    containers.map(|container| container.restart_count()).sum()
}
