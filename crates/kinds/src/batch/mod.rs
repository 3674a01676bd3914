//! Jobs and CronJobs.

mod cron_job;
mod job;
mod job_status;

pub(crate) use cron_job::CRON_JOB;
pub(crate) use job::JOB;

use crate::defaults::{Defaulters, fill};

pub(crate) const DEFAULTS: Defaulters = &[
    ("batch.v1.Job", job::defaults),
    ("batch.v1.PodFailurePolicyOnPodConditionsPattern", |pattern| fill(pattern, "status", "True")),
    ("batch.v1.CronJobSpec", |spec| {
        fill(spec, "concurrencyPolicy", "Allow");
        fill(spec, "suspend", false);
        fill(spec, "successfulJobsHistoryLimit", 3);
        fill(spec, "failedJobsHistoryLimit", 1);
    }),
];

#[cfg(test)]
mod tests {
    use crate::testing::Fixture;

    #[test]
    fn jobs() {
        let job = Fixture(
            "batch/v1",
            "jobs",
            "spec: {template: {spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}}",
        );
        assert_eq!(job.create("")["spec"]["selector"]["matchLabels"]["batch.kubernetes.io/controller-uid"], "u");
        job.check_creates(
            "spec: {template: {spec: {restartPolicy: null}}} => spec.template.spec.restartPolicy Required
             spec: {completionMode: Indexed, parallelism: 2} => spec.completions Required
             spec: {backoffLimitPerIndex: 1} => spec.backoffLimitPerIndex Invalid
             spec: {completionMode: Indexed, completions: 3, successPolicy: {rules: [{succeededIndexes: 1-3}]}} => spec.successPolicy.rules[0].succeededIndexes Invalid
             spec: {podFailurePolicy: {rules: [{action: FailJob, onExitCodes: {operator: In, values: [0]}}]}} => spec.podFailurePolicy.rules[0].onExitCodes.values[0] Invalid",
        );
        job.check_updates(
            "",
            "spec: {parallelism: 0, suspend: true} => ok\n spec: {completions: 5} => spec.completions Invalid",
        );
        job.check_updates("status", "status: {active: 1, ready: 2} => status.ready Invalid");
    }

    #[test]
    fn cron_jobs() {
        let template = "spec: {schedule: '@daily', jobTemplate: {spec: {template: {spec: {restartPolicy: Never, containers: [{name: c, image: i}]}}}}}";
        Fixture("batch/v1", "cronjobs", template).check_creates(
            "spec: {concurrencyPolicy: Never} => spec.concurrencyPolicy NotSupported
             spec: {schedule: '0 24 * * *'} => spec.schedule Invalid
             spec: {timeZone: Mars/Olympus} => spec.timeZone Invalid
             spec: {schedule: 'TZ=UTC 0 0 1 1 *'} => spec.schedule Invalid",
        );
    }
}
