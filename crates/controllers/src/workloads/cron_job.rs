//! CronJobs: a Job for each time that a schedule names. After any outage, only the latest missed time runs.

use skeg_api::{
    Object, Resource, Time,
    batch::{CronJob, Job},
    core::ObjectReference,
    cron::{Schedule, time_zone},
    meta::DeleteOptions,
};
use skeg_client::{Cache, Change, Context, Driver, Key, Plan, reference_to};

use super::job::ending;
use crate::shared::{
    after, created, length,
    ownership::{controlled_by, controller_key},
};

const SCHEDULED_AT: &str = "batch.kubernetes.io/cronjob-scheduled-timestamp";
/// Timers stand still while a laptop sleeps, and ignore a clock that is set.
const LONGEST_WAIT_SECONDS: i64 = 60;

pub fn run(context: &Context) -> impl Future<Output = ()> + use<> {
    let mut driver = Driver::new(context, "cronjob-controller");
    let cron_jobs: Cache<CronJob> = driver.primary();
    let jobs = driver.watch(|change: Change<Job>, queue| {
        if change.alters(|job| (job.controller(), ending(job), job.is_terminating())) {
            queue.extend(change.states().filter_map(controller_key::<CronJob>));
        }
    });
    driver.run(move |key, plan| {
        if let Some(cron) = cron_jobs.at(key) {
            decide(plan, &cron, controlled_by(&jobs, &cron), |key| jobs.at(key).is_some());
        }
    })
}

fn decide(plan: &mut Plan, cron: &CronJob, mut jobs: Vec<Job>, exists: impl Fn(&Key) -> bool) {
    jobs.sort_by_cached_key(|job| job.status().start_time().unwrap_or_else(|| created(job)));
    let (running, ended): (Vec<&Job>, Vec<&Job>) = jobs.iter().partition(|job| ending(job).is_none());
    let mut status = cron.status().clone();
    for listed in cron.status().active() {
        match jobs.iter().find(|job| job.uid() == listed.uid()).map(ending) {
            Some(Some(how)) => plan.note(
                cron,
                "SawCompletedJob",
                format!("Saw completed job: {}, condition: {}", listed.name(), how.r#type()),
            ),
            Some(None) => {}
            None => plan.note(cron, "MissingJob", format!("Active job went missing: {}", listed.name())),
        }
    }
    let reference = |job: &&Job| -> ObjectReference {
        cron.status()
            .active()
            .iter()
            .find(|listed| listed.uid() == job.uid())
            .cloned()
            .unwrap_or_else(|| reference_to(*job))
    };
    status.set_active(running.iter().map(reference));
    if let Some(time) =
        ended.iter().map(|job| job.status().completion_time()).fold(status.last_successful_time(), Ord::max)
    {
        status.set_last_successful_time(time);
    }
    // A Job is itself the record that its time has run, should the status never have been written.
    let started = jobs.iter().map(|job| job.annotations().get(SCHEDULED_AT)?.parse::<Time>().ok());
    let last = started.fold(status.last_schedule_time(), Ord::max);
    if let Some(time) = last {
        status.set_last_schedule_time(time);
    }

    if let Some(due) = due_time(plan, cron, last) {
        let job = new_job(cron, due);
        if exists(&Key::of(&job)) {
            status.set_last_schedule_time(due);
        } else if cron.spec().concurrency_policy() == "Forbid" && !running.is_empty() {
            plan.note(
                cron,
                "JobAlreadyActive",
                "Not starting job because prior execution is running and concurrency policy is Forbid",
            );
        } else {
            running
                .iter()
                .filter(|_| cron.spec().concurrency_policy() == "Replace")
                .for_each(|job| delete(plan, cron, job));
            let message = format!("Created job {}", job.name());
            plan.then().create(job).noting(cron, "SuccessfulCreate", message).or_warn(
                cron,
                "FailedCreate",
                "Error creating job",
            );
            if plan.last_failure.is_none() {
                // Stored with the creation, so that a Job which is soon deleted does not run again.
                plan.then().set_status(cron, status.with_last_schedule_time(due));
                return;
            }
        }
    }
    plan.regardless().set_status(cron, status);
    plan.then();
    for (kind, limit) in
        [("Complete", cron.spec().successful_jobs_history_limit()), ("Failed", cron.spec().failed_jobs_history_limit())]
    {
        let alike: Vec<_> = ended
            .iter()
            .filter(|job| !job.is_terminating() && ending(job).is_some_and(|how| how.r#type() == kind))
            .collect();
        alike
            .iter()
            .take(alike.len().saturating_sub(limit.map_or(usize::MAX, length)))
            .for_each(|job| delete(plan, cron, job));
    }
}

/// The latest time that has come and not yet run. It also asks to be woken for the next.
fn due_time(plan: &mut Plan, cron: &CronJob, last: Option<Time>) -> Option<Time> {
    let spec = cron.spec();
    if spec.suspend() == Some(true) || cron.is_terminating() {
        return None;
    }
    let zone = time_zone(spec.time_zone()).inspect_err(|problem| plan.warn(cron, "UnknownTimeZone", problem)).ok()?;
    let schedule = spec.schedule().parse::<Schedule>();
    let schedule = schedule
        .inspect_err(|problem| plan.warn(cron, "UnparseableSchedule", format!("unparseable schedule: {problem}")))
        .ok()?;
    let since = last.unwrap_or_else(|| created(cron));
    let due = schedule.latest_between(since, plan.now, &zone);
    if let Some(next) = schedule.next_after(due.unwrap_or(since), &zone) {
        plan.wake_at(next.min(after(plan.now, LONGEST_WAIT_SECONDS)));
    }
    // Times are whole seconds, so a deadline of zero still allows the second itself.
    due.filter(|due| {
        spec.starting_deadline_seconds().is_none_or(|seconds| plan.now < after(*due, seconds.saturating_add(1)))
    })
}

fn new_job(cron: &CronJob, due: Time) -> Job {
    let template = cron.spec().job_template();
    let mut job = Job::named(cron.namespace(), &format!("{}-{}", cron.name(), due.as_second() / 60));
    let metadata = job.meta_mut();
    metadata.set_labels(template.metadata().labels().clone());
    metadata.set_annotations(template.metadata().annotations().clone());
    metadata.annotations_mut().insert(SCHEDULED_AT, due.to_string());
    metadata.set_owner_references([cron.controller_reference()]);
    job.with_spec(template.spec().clone())
}

fn delete(plan: &mut Plan, cron: &CronJob, job: &Job) {
    plan.delete_with(Job::ID, job, DeleteOptions::new().with_propagation_policy("Background"))
        .noting(cron, "SuccessfulDelete", format!("Deleted job {}", job.name()))
        .or_warn(cron, "FailedDelete", "Error deleting job");
}

#[cfg(test)]
mod tests {
    use skeg_api::{Value, Verb, value};

    use super::*;

    /// The Jobs that are created at 12:34:56 by an hourly CronJob from a year before.
    fn started(mut spec: Value, jobs: Vec<Job>) -> Vec<String> {
        spec.set("schedule", "0 * * * *");
        spec.set("timeZone", "UTC");
        let cron = value!({"metadata": {"name": "c", "creationTimestamp": "2024-01-01T00:00:00Z"}, "spec": spec});
        let mut plan = Plan::new("2025-01-01T12:34:56Z".parse().unwrap(), fastrand::Rng::with_seed(0));
        decide(&mut plan, &cron.into(), jobs, |_| false);
        let scheduled = |action: &skeg_client::Action| match &action.request.verb {
            Verb::Create(job) => Some(job["metadata"]["annotations"][SCHEDULED_AT].str().to_owned()),
            _ => None,
        };
        plan.actions().filter_map(scheduled).collect()
    }

    #[test]
    fn after_an_outage_the_latest_time_runs_once() {
        assert_eq!(started(value!({}), vec![]), ["2025-01-01T12:00:00Z"]);
        let already = value!({"metadata": {"annotations": {(SCHEDULED_AT): "2025-01-01T12:00:00Z"}}});
        assert!(started(value!({}), vec![already.into()]).is_empty());
    }

    #[test]
    fn a_deadline_or_a_running_job_holds_it_back() {
        assert!(started(value!({"startingDeadlineSeconds": 600}), vec![]).is_empty());
        assert!(started(value!({"concurrencyPolicy": "Forbid"}), vec![Job::new()]).is_empty());
    }
}
