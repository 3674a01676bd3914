//! What one pod means to its Job.

use skeg_api::{
    Object, Time,
    batch::{Job, PodFailurePolicyRule},
    condition,
    core::Pod,
};

use super::{FINALIZER, is_indexed};
use crate::shared::{after, created};

pub const INDEX: &str = "batch.kubernetes.io/job-completion-index";
pub const FAILURE_COUNT: &str = "batch.kubernetes.io/job-index-failure-count";
pub const IGNORED_COUNT: &str = "batch.kubernetes.io/job-index-ignored-failure-count";

#[derive(Clone, Copy, PartialEq)]
pub enum Outcome {
    Active,
    /// Being deleted, in a Job that waits to see how it ends.
    Ending,
    Succeeded,
    Failed,
}

pub struct Attempt<'a> {
    pub pod: &'a Pod,
    pub outcome: Outcome,
    /// Whether it has the finalizer, and so is yet to be counted.
    pub is_tracked: bool,
    /// Missing unless the Job is indexed and the pod's index is in range.
    pub index: Option<i64>,
    /// The action of the failure policy's rule that matches, and a message that says how it did.
    pub ruling: Option<(&'a str, String)>,
}

pub fn waits_for_endings(job: &Job) -> bool {
    job.spec().pod_replacement_policy().map_or(job.spec().pod_failure_policy().is_some(), |policy| policy == "Failed")
}

impl<'a> Attempt<'a> {
    pub fn of(job: &'a Job, pod: &'a Pod) -> Self {
        let outcome = match pod.status().phase() {
            "Succeeded" => Outcome::Succeeded,
            "Failed" => Outcome::Failed,
            _ if !pod.is_terminating() => Outcome::Active,
            _ if waits_for_endings(job) => Outcome::Ending,
            _ => Outcome::Failed,
        };
        let range = 0..job.spec().completions().filter(|_| is_indexed(job)).unwrap_or(0);
        let index =
            pod.annotations().get(INDEX).and_then(|text| text.parse().ok()).filter(|index| range.contains(index));
        let policy = job.spec().pod_failure_policy().filter(|_| outcome == Outcome::Failed);
        let ruling =
            policy.map(|policy| policy.rules()).unwrap_or_default().iter().enumerate().find_map(|(at, rule)| {
                Some((rule.action(), format!("{} matching {} rule at index {at}", evidence(rule, pod)?, rule.action())))
            });
        Self { pod, outcome, is_tracked: pod.finalizers().contains(FINALIZER), index, ruling }
    }

    pub fn is_ruled(&self, action: &str) -> bool {
        self.ruling.as_ref().is_some_and(|(ruled, _)| *ruled == action)
    }

    /// The failures of its index up to and including this one: those that count, and those that are ignored.
    pub fn failures(&self) -> [i64; 2] {
        let before = |annotation| self.pod.annotations().get(annotation).and_then(|text| text.parse::<u32>().ok());
        let [counted, ignored] =
            [FAILURE_COUNT, IGNORED_COUNT].map(|annotation| i64::from(before(annotation).unwrap_or(0)));
        if self.is_ruled("Ignore") { [counted, ignored + 1] } else { [counted + 1, ignored] }
    }

    pub fn ended_at(&self) -> Time {
        let (status, metadata) = (self.pod.status(), self.pod.meta());
        let containers = status.init_container_statuses().iter().chain(status.container_statuses());
        let stopped = containers.filter_map(|container| container.state().terminated()?.finished_at()).max();
        let deleted =
            metadata.deletion_timestamp().map(|due| after(due, -metadata.deletion_grace_period_seconds().unwrap_or(0)));
        let unready = || condition(status.conditions(), "Ready")?.last_transition_time();
        stopped.filter(|_| self.pod.is_finished()).or(deleted).or_else(unready).unwrap_or_else(|| created(self.pod))
    }
}

fn evidence(rule: &PodFailurePolicyRule, pod: &Pod) -> Option<String> {
    let (status, name) = (pod.status(), skeg_client::Key::of(pod));
    if let Some(codes) = rule.on_exit_codes() {
        let mut containers = status.container_statuses().iter().chain(status.init_container_statuses());
        return containers.find_map(|container| {
            let code = container.state().terminated()?.exit_code();
            let is_match = code != 0
                && codes.container_name().is_none_or(|wanted| wanted == container.name())
                && codes.values().iter().any(|listed| listed == code) == (codes.operator() == "In");
            is_match.then(|| format!("Container {} for pod {name} failed with exit code {code}", container.name()))
        });
    }
    rule.on_pod_conditions().iter().find_map(|pattern| {
        let met = condition(status.conditions(), pattern.r#type()).filter(|held| held.status() == pattern.status())?;
        Some(format!("Pod {name} has condition {}", met.r#type()))
    })
}
