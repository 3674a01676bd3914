//! A Job's status may come from a controller that is not ours (`spec.managedBy`), so its transitions are checked.

use crate::{At, table::is_true};

pub(super) fn validate(at: At) {
    let (status, spec) = (at.field("status"), at.get("spec"));
    status.counts(&["active", "succeeded", "failed", "ready", "terminating"]);
    for list in ["uncountedTerminatedPods.succeeded", "uncountedTerminatedPods.failed"] {
        status.field(list).unique("");
    }
    let is_indexed = spec["completionMode"] == "Indexed";
    for (field, is_tracked) in
        [("completedIndexes", is_indexed), ("failedIndexes", spec["backoffLimitPerIndex"].is_set())]
    {
        let listed = status
            .field(field)
            .changed()
            .optional()
            .invalid_if(!is_tracked, "cannot be set for a Job that does not track these indexes");
        super::job::indexes(listed, spec["completions"].int());
    }
    // An elastic Job forgets the indexes that it is scaled below.
    for count in ["failed", "succeeded"].into_iter().filter(|count| *count == "failed" || !is_indexed) {
        if status.get(count).int() < status.old[count].int() {
            status.field(count).invalid(format_args!("cannot decrease the {count} counter"));
        }
    }
    status
        .field("ready")
        .changed()
        .invalid_if(status.get("ready").int() > status.get("active").int(), "cannot set more ready pods than active");
    if status.old["completionTime"].is_set() {
        status.field("completionTime").immutable();
    }
    if status.old["startTime"].is_set()
        && !spec["suspend"].is_true()
        && !is_true(at.old, "Suspended")
        && status.field("startTime").is_changed()
    {
        status.field("startTime").missing("startTime cannot be removed or changed for unsuspended job");
    }
    conditions(at, status);
}

fn conditions(at: At, status: At) {
    let (holds, conditions) = (|name| is_true(at.value, name), status.field("conditions"));
    for name in ["Complete", "Failed", "FailureTarget", "SuccessCriteriaMet"]
        .into_iter()
        .filter(|name| is_true(at.old, name) && !holds(name))
    {
        conditions.invalid(format_args!("cannot disable the terminal {name}=True condition"));
    }
    let succeeds = holds("Complete") || holds("SuccessCriteriaMet");
    conditions.invalid_if(succeeds && (holds("Failed") || holds("FailureTarget")), "cannot both succeed and fail");
    for (end, herald) in [("Complete", "SuccessCriteriaMet"), ("Failed", "FailureTarget")] {
        conditions.changed().invalid_if(
            holds(end) && !holds(herald),
            format_args!("cannot set {end}=True condition without the {herald}=true condition"),
        );
    }
    let completed = status
        .field("completionTime")
        .invalid_if(!holds("Complete"), "cannot set completionTime when there is no Complete=True condition");
    completed.invalid_if(completed.str() < status.get("startTime").str(), "must be equal to or after `startTime`");
    if holds("Complete") {
        completed.required_because("completionTime is required for Complete jobs");
    }
    if holds("Complete") || holds("Failed") {
        if !(at.get("spec.suspend").is_true() && at.get("spec.completions").as_int() == Some(0)) {
            status.field("startTime").required_because("startTime is required for finished job");
        }
        for field in ["active", "terminating", "uncountedTerminatedPods"] {
            status.field(field).optional().invalid_if(true, "must be empty for finished job");
        }
    }
}
