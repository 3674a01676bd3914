use skeg_api::Value;

use super::{count, surge_and_unavailable, with_template, workload};
use crate::{At, Kind, Write, defaults::fill, syntax, table};

/// Counts the templates that the DaemonSet has had.
const TEMPLATE_GENERATION: &str = "deprecated.daemonset.template.generation";

pub(crate) static DAEMON_SET: Kind = Kind {
    prepare,
    validate,
    validate_status: |at| {
        at.field("status").with(|status| {
            let counts = status.value.entries().keys().filter(|key| *key != "conditions");
            counts.for_each(|key| {
                status.field(key).non_negative();
            });
        });
    },
    generation: &["spec"],
    columns: "Name, Desired:integer, Current:integer, Ready:integer, Up-to-date:integer, Available:integer, Node Selector, Age, \
              Containers*, Images*, Selector*",
    cells: |set, _| {
        let counts = [
            "desiredNumberScheduled",
            "currentNumberScheduled",
            "numberReady",
            "updatedNumberScheduled",
            "numberAvailable",
        ];
        let counts = counts.into_iter().map(|key| Value::from(count(&set["status"], key)));
        with_template(
            counts.chain([table::labels(set.at("spec.template.spec.nodeSelector")).into()]).collect(),
            &set["spec"],
        )
    },
    ..Kind::PLAIN
};

pub(super) fn defaults(set: &mut Value) {
    if set["metadata"]["annotations"][TEMPLATE_GENERATION].is_null() {
        set["metadata"]["annotations"].set(TEMPLATE_GENERATION, "0");
    }
    fill(set, "spec.revisionHistoryLimit", 10);
    fill(set, "spec.updateStrategy.type", "RollingUpdate");
    if set.at("spec.updateStrategy.type") == "RollingUpdate" {
        fill(set, "spec.updateStrategy.rollingUpdate.maxUnavailable", 1);
        fill(set, "spec.updateStrategy.rollingUpdate.maxSurge", 0);
    }
}

fn prepare(set: &mut Value, write: &Write) {
    let number =
        |set: &Value| set["metadata"]["annotations"][TEMPLATE_GENERATION].str().parse::<i64>().unwrap_or_default();
    let is_new_template = set["spec"]["template"] != write.old["spec"]["template"];
    let generation =
        if write.is_create() { number(set).max(1) } else { number(write.old).saturating_add(is_new_template.into()) };
    set["metadata"]["annotations"].set(TEMPLATE_GENERATION, generation.to_string());
}

fn validate(at: At) {
    let spec = at.field("spec").with(workload);
    let (strategy, rolling) = (spec.field("updateStrategy"), spec.field("updateStrategy.rollingUpdate"));
    if strategy.holding(strategy.get("type")).one_of(&["RollingUpdate", "OnDelete"]).value == "RollingUpdate" {
        syntax::share(rolling.field("maxSurge"));
        match surge_and_unavailable(rolling) {
            (Some(0), Some(0)) => rolling.field("maxUnavailable").missing("cannot be 0 when maxSurge is 0"),
            (Some(1..), Some(1..)) => {
                rolling.field("maxSurge").invalid("may not be set when maxUnavailable is non-zero")
            }
            _ => {}
        }
    }
}
