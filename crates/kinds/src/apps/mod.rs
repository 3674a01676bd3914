//! The workloads that keep pods running, and their history.

mod daemon_set;
mod deployment;
mod replica_set;
mod stateful_set;

pub(crate) use daemon_set::DAEMON_SET;
pub(crate) use deployment::DEPLOYMENT;
pub(crate) use replica_set::{REPLICA_SET, REPLICATION_CONTROLLER};
use skeg_api::{Value, View, meta::LabelSelector, value};
pub(crate) use stateful_set::STATEFUL_SET;

use crate::{
    At, Kind,
    defaults::{Defaulters, drop_disabled, fill},
    meta, pod, syntax, table,
};

pub(crate) const DEFAULTS: Defaulters = &[
    ("apps.v1.DeploymentSpec", deployment::defaults),
    ("apps.v1.DeploymentStatus", |status| drop_disabled(status, &["terminatingReplicas"])),
    ("apps.v1.DaemonSet", daemon_set::defaults),
    ("apps.v1.ReplicaSetSpec", |spec| fill(spec, "replicas", 1)),
    ("apps.v1.ReplicaSetStatus", |status| drop_disabled(status, &["terminatingReplicas"])),
    ("apps.v1.StatefulSetSpec", stateful_set::defaults),
    ("core.v1.ReplicationController", replica_set::controller_defaults),
];

pub(crate) static CONTROLLER_REVISION: Kind = Kind {
    validate: |at| {
        at.field("data").required().immutable();
        at.field("revision").non_negative();
    },
    columns: "Name, Controller, Revision, Age",
    cells: |revision, _| {
        let owner = revision["metadata"]["ownerReferences"].items().iter().find(|owner| owner["controller"].is_true());
        let shown = owner.map(|owner| {
            let group =
                owner["apiVersion"].str().split_once('/').map(|(group, _)| format!(".{group}")).unwrap_or_default();
            format!("{}{group}/{}", owner["kind"].str().to_lowercase(), owner["name"].str())
        });
        value!([shown.unwrap_or(table::NONE.into()), revision["revision"]])
    },
    ..Kind::PLAIN
};

/// What every spec here has: a selector, and a template that it selects.
fn workload(spec: At) {
    spec.counts(&["replicas", "minReadySeconds", "revisionHistoryLimit"]);
    let selector = spec.field("selector").required().with(meta::selector).immutable();
    selector.invalid_if(selector.value.is_zero(), "empty selector is invalid");
    let labels = spec.field("template.metadata.labels");
    if !selector.is_set() || !LabelSelector::of(selector.value).matches(View::of(labels.value)) {
        labels.invalid("`selector` does not match template `labels`");
    }
    long_running_template(spec.field("template"));
}

fn long_running_template(at: At) {
    at.with(pod::template);
    at.field("spec.restartPolicy").one_of(&["Always"]);
    at.field("spec.activeDeadlineSeconds")
        .forbidden_if(true, "activeDeadlineSeconds is not supported for pods that run for ever");
}

/// Gives the two numbers, where they are valid.
fn surge_and_unavailable(at: At) -> (Option<i64>, Option<i64>) {
    (syntax::count_or_percent(at.field("maxSurge")), syntax::share(at.field("maxUnavailable")))
}

/// Counts that are never negative, and that never exceed `replicas`.
fn replica_status(at: At, counts: &[&str]) {
    let status = at.field("status");
    status.counts(&["replicas", "observedGeneration", "unavailableReplicas", "collisionCount"]);
    status.counts(counts);
    let at_most = |count: &str, bound: &str| {
        let number = status.get(count).int();
        status
            .field(count)
            .holding(&number.into())
            .invalid_if(number > status.get(bound).int(), format_args!("cannot be greater than status.{bound}"));
    };
    counts.iter().for_each(|count| at_most(count, "replicas"));
    at_most("availableReplicas", "readyReplicas");
    let collisions = status.field("collisionCount");
    if collisions.value.int() < collisions.old.int() {
        collisions.invalid("cannot be decremented");
    }
}

fn count(object: &Value, path: &str) -> i64 {
    object.at(path).int()
}

/// `ready/desired`
fn readiness(workload: &Value) -> String {
    format!("{}/{}", count(workload, "status.readyReplicas"), count(workload, "spec.replicas"))
}

/// The cells, and then those of `-o wide`: containers, images and the selector.
pub(crate) fn with_template(mut cells: Value, spec: &Value) -> Value {
    let template = &spec["template"];
    cells.list_mut().extend(
        [table::containers(template), table::images(template), table::selector(&spec["selector"])].map(Value::from),
    );
    cells
}

#[cfg(test)]
mod tests {
    use skeg_api::value;

    use crate::testing::Fixture;

    const SPEC: &str = "spec: {selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}}, spec: {containers: [{name: c, image: i}]}}}";

    #[test]
    fn deployments() {
        let deployment = Fixture("apps/v1", "deployments", SPEC);
        assert_eq!(
            deployment.create("")["spec"]["strategy"]["rollingUpdate"],
            value!({"maxSurge": "25%", "maxUnavailable": "25%"})
        );
        deployment.check_creates(
            "spec: {strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 0%}}} => spec.strategy.rollingUpdate.maxUnavailable Invalid
             spec: {strategy: {rollingUpdate: {maxUnavailable: 101%}}} => spec.strategy.rollingUpdate.maxUnavailable Invalid
             spec: {strategy: {type: Recreate, rollingUpdate: {}}} => spec.strategy.rollingUpdate Forbidden
             spec: {selector: {matchLabels: {a: c}}} => spec.template.metadata.labels Invalid
             spec: {template: {spec: {restartPolicy: Never}}} => spec.template.spec.restartPolicy NotSupported
             spec: {minReadySeconds: 600} => spec.progressDeadlineSeconds Invalid",
        );
        deployment.check_updates(
            "",
            "spec: {selector: {matchExpressions: [{key: a, operator: Exists}]}} => spec.selector Invalid",
        );
        deployment.check_updates("status", "status: {readyReplicas: 1} => status.readyReplicas Invalid");
        assert_eq!(deployment.row(""), r#"["x","0/1",0,0,"<unknown>","c","i","a=b"]"#);
    }

    #[test]
    fn the_other_workloads() {
        Fixture("apps/v1", "statefulsets", SPEC)
            .check_updates("", "spec: {replicas: 3} => ok\n spec: {serviceName: other} => spec Forbidden");
        Fixture("apps/v1", "daemonsets", SPEC).check_creates("spec: {updateStrategy: {rollingUpdate: {maxSurge: 1}}} => spec.updateStrategy.rollingUpdate.maxSurge Invalid");
        Fixture("apps/v1", "replicasets", SPEC).check_creates("spec: {replicas: -1} => spec.replicas Invalid");
        let controller = Fixture(
            "v1",
            "replicationcontrollers",
            "spec: {template: {metadata: {labels: {a: b}}, spec: {containers: [{name: c, image: i}]}}}",
        );
        assert_eq!(controller.create("")["spec"]["selector"], value!({"a": "b"}));
        Fixture("apps/v1", "controllerrevisions", "data: {a: 1}").check_updates("", "data: {a: 2} => data Invalid");
    }
}
