//! Which pods a running Job should gain or lose.

use std::{collections::BTreeSet, time::Duration};

use skeg_api::{Object, Time, batch::Job, core::Pod, value};
use skeg_client::{Plan, backoff};

use super::{
    FINALIZER,
    attempt::{Attempt, FAILURE_COUNT, IGNORED_COUNT, INDEX, Outcome},
    is_indexed,
    tally::Tally,
};
use crate::shared::{after, count, generate_name, has_come, length, pods};

const FIRST_DELAY: Duration = Duration::from_secs(10);
const LONGEST_DELAY: Duration = Duration::from_secs(600);
const INDEX_VARIABLE: &str = "JOB_COMPLETION_INDEX";
const LONGEST_PREFIX: usize = 58;

/// Plans creations, and gives the active pods that are too many.
pub fn adjust(plan: &mut Plan, job: &Job, attempts: &[Attempt], tally: &Tally) -> Vec<Pod> {
    let spec = job.spec();
    let active = || attempts.iter().filter(|attempt| attempt.outcome == Outcome::Active);
    let parallelism = spec.parallelism().unwrap_or(1);
    let wanted = match spec.completions() {
        _ if spec.suspend() == Some(true) => 0,
        Some(completions) => (completions - tally.succeeded()).clamp(0, parallelism),
        // In a work queue, one success means that no work is left to start.
        None if tally.succeeded() > 0 => active().count() as i64,
        None => parallelism,
    };

    // From the most worth keeping to the least.
    let mut ranked: Vec<Pod> = active().map(|attempt| attempt.pod.clone()).collect();
    pods::sort_for_deletion(plan, &mut ranked, &[], 0);
    let (mut taken, mut surplus, mut kept) = (BTreeSet::new(), Vec::new(), 0);
    for pod in ranked.iter().rev() {
        let is_open = |index| !tally.completed_indexes.contains(index) && !tally.failed_indexes.contains(index);
        let is_needed =
            !is_indexed(job) || Attempt::of(job, pod).index.is_some_and(|index| is_open(index) && taken.insert(index));
        if is_needed && kept < wanted { kept += 1 } else { surplus.push(pod.clone()) }
    }
    let ending = || attempts.iter().filter(|attempt| attempt.outcome == Outcome::Ending);
    let missing = length(wanted - kept - ending().count() as i64).min(pods::BURST);
    if !surplus.is_empty()
        || missing == 0
        || spec.backoff_limit_per_index().is_none() && !has_come(plan, resumes_at(attempts))
    {
        return surplus;
    }
    if !is_indexed(job) {
        for _ in 0..missing {
            let pod = new_pod(plan, job);
            pods::create(plan, job, pod);
        }
        return surplus;
    }

    taken.extend(ending().filter_map(|attempt| attempt.index));
    let (mut index, mut created) = (0, 0);
    while created < missing && Some(index) < spec.completions() {
        if let Some(end) = tally.completed_indexes.run_end(index).or(tally.failed_indexes.run_end(index)) {
            index = end;
        } else if !taken.contains(&index) {
            let last = tally.last_failures.get(&index);
            if last.is_none_or(|last| has_come(plan, delayed(last.ended_at(), last.failures().iter().sum()))) {
                let pod = indexed_pod(plan, job, index, last.map(|last| last.failures()).unwrap_or_default());
                pods::create(plan, job, pod);
                created += 1;
            }
        }
        index += 1;
    }
    surplus
}

fn delayed(since: Time, failures: i64) -> Time {
    after(since, backoff(failures.try_into().unwrap_or(u32::MAX), FIRST_DELAY, LONGEST_DELAY).as_secs() as i64)
}

/// The wait doubles with each failure since the last success. A pod that the Job itself dismissed is no failure.
fn resumes_at(attempts: &[Attempt]) -> Time {
    let failed =
        attempts.iter().filter(|one| one.outcome == Outcome::Failed && (one.is_tracked || !one.pod.is_terminating()));
    let failures: Vec<Time> = failed.map(Attempt::ended_at).collect();
    let Some(last) = failures.iter().max() else { return Time::MIN };
    let success = attempts.iter().filter(|one| one.outcome == Outcome::Succeeded).map(Attempt::ended_at).max();
    delayed(*last, count(&failures, |failure| Some(*failure) > success))
}

fn new_pod(plan: &mut Plan, job: &Job) -> Pod {
    let mut pod = pods::from_template(plan, job, job.spec().template());
    if !pod.finalizers().contains(FINALIZER) {
        pod.meta_mut().finalizers_mut().push(FINALIZER);
    }
    pod
}

fn indexed_pod(plan: &mut Plan, job: &Job, index: i64, [counted, ignored]: [i64; 2]) -> Pod {
    let (mut pod, suffix) = (new_pod(plan, job), format!("-{index}-"));
    let stem = &job.name()[..job.name().floor_char_boundary(LONGEST_PREFIX - suffix.len())];
    generate_name(plan, &mut pod, &format!("{stem}{suffix}"));
    pod.meta_mut().labels_mut().insert(INDEX, index.to_string());
    let annotations = pod.meta_mut().annotations_mut();
    annotations.insert(INDEX, index.to_string());
    if job.spec().backoff_limit_per_index().is_some() {
        annotations.insert(FAILURE_COUNT, counted.to_string());
        annotations.raw_mut().set(IGNORED_COUNT, (ignored > 0).then(|| ignored.to_string()));
    }
    pod.spec_mut().set_hostname(format!("{}-{index}", job.name()));
    let source = value!({"fieldRef": {"apiVersion": "v1", "fieldPath": format!("metadata.labels['{INDEX}']")}});
    for list in ["initContainers", "containers"] {
        for container in pod.spec_mut().raw_mut().get_mut(list).map(|list| list.items_mut()).unwrap_or_default() {
            if container["env"].items().iter().all(|variable| variable["name"] != INDEX_VARIABLE) {
                container["env"].list_mut().push(value!({"name": INDEX_VARIABLE, "valueFrom": source}));
            }
        }
    }
    pod
}
