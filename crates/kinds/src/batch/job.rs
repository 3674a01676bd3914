use skeg_api::{Element, Time, Value, View, meta::LabelSelector, names, value};

use crate::{At, Kind, Write, apps::with_template, defaults::fill, meta, pod, syntax, table};

const UID_LABEL: &str = "batch.kubernetes.io/controller-uid";
/// Bounds the lists of indexes that a status holds.
const MAX_INDEXED: i64 = 100_000;

pub(crate) static JOB: Kind = Kind {
    prepare,
    validate,
    validate_status: super::job_status::validate,
    generation: &["spec"],
    orphans_by_default: true,
    selectable: &["status.successful=status.succeeded|'0'"],
    columns: "Name, Status, Completions, Duration, Age, Containers*, Images*, Selector*",
    cells,
    ..Kind::PLAIN
};

pub(super) fn defaults(job: &mut Value) {
    fill(job, "metadata.labels", job.at("spec.template.metadata.labels").clone());
    let spec = &mut job["spec"];
    if spec["parallelism"].is_null() {
        fill(spec, "completions", 1);
    }
    fill(spec, "parallelism", 1);
    fill(spec, "backoffLimit", if spec["backoffLimitPerIndex"].is_set() { i32::MAX } else { 6 });
    fill(spec, "completionMode", "NonIndexed");
    fill(spec, "suspend", false);
    fill(spec, "manualSelector", false);
    fill(
        spec,
        "podReplacementPolicy",
        if spec["podFailurePolicy"].is_set() { "Failed" } else { "TerminatingOrFailed" },
    );
}

fn generated_labels(job: &Value) -> [(&'static str, Value); 4] {
    let (name, uid) = (&job["metadata"]["name"], &job["metadata"]["uid"]);
    [("job-name", name), ("batch.kubernetes.io/job-name", name), ("controller-uid", uid), (UID_LABEL, uid)]
        .map(|(key, value)| (key, value.clone()))
}

fn prepare(job: &mut Value, write: &Write) {
    if write.is_create() && !job["spec"]["manualSelector"].is_true() {
        for (key, value) in generated_labels(job) {
            let lists: &[&str] = if key == UID_LABEL {
                &["template.metadata.labels", "selector.matchLabels"]
            } else {
                &["template.metadata.labels"]
            };
            for labels in lists {
                let labels = job["spec"].at_mut(labels);
                labels.set(key, labels.get(key).unwrap_or(&value).clone());
            }
        }
    }
}

fn validate(at: At) {
    let spec = at.field("spec").with(self::spec);
    let (selector, labels) =
        (spec.field("selector").required().with(meta::selector), spec.field("template.metadata.labels"));
    let selects = |labels: &Value| LabelSelector::of(selector.value).matches(View::of(labels));
    labels.invalid_if(!selects(labels.value), "`selector` does not match template `labels`");
    if at.is_update {
        return update(spec, at.old);
    }
    if !spec.get("manualSelector").is_true() {
        let generated = generated_labels(at.value);
        generated.iter().for_each(|(key, value)| {
            labels.key(key).invalid_if(labels.value[*key] != *value, format_args!("must be {value}"));
        });
        selector.invalid_if(!selects(&Value::Map(generated.into_iter().collect())), "`selector` not auto-generated");
    }
    if spec.get("completionMode") == "Indexed" {
        let hostname = format!("{}-{}", at.get("metadata.name").str(), (spec.get("completions").int() - 1).max(0));
        at.field("metadata.name").invalid_if(
            names::dns_label(&hostname).is_some(),
            format_args!("will not able to create pod with invalid DNS label: {hostname}"),
        );
    }
}

fn update(spec: At, old_job: &Value) {
    for field in
        ["selector", "completionMode", "podFailurePolicy", "backoffLimitPerIndex", "managedBy", "successPolicy"]
    {
        spec.field(field).immutable();
    }
    let completions = spec.field("completions");
    if spec.get("completionMode") == "Indexed" {
        completions.changed().invalid_if(
            completions.value != spec.get("parallelism"),
            "can only be modified in tandem with spec.parallelism",
        );
    } else {
        completions.immutable();
    }
    // Until it first runs, a queueing system may still say where its pods go.
    let mut template = spec.get("template").clone();
    if spec.old["suspend"].is_true() && old_job["status"]["startTime"].is_null() {
        for (parent, key) in [
            ("metadata", "labels"),
            ("metadata", "annotations"),
            ("spec", "nodeSelector"),
            ("spec", "tolerations"),
            ("spec", "schedulingGates"),
            ("spec", "affinity"),
        ] {
            template[parent].set(key, &spec.old["template"][parent][key]);
        }
    }
    spec.field("template").holding(&template).immutable();
}

/// A `JobSpec`, of a Job or of a CronJob.
pub(super) fn spec(at: At) {
    at.counts(&[
        "parallelism",
        "completions",
        "activeDeadlineSeconds",
        "backoffLimit",
        "ttlSecondsAfterFinished",
        "backoffLimitPerIndex",
        "maxFailedIndexes",
    ]);
    at.field("managedBy").is(syntax::domain_prefixed_path).max_bytes(63);
    if at.field("completionMode").one_of(&["NonIndexed", "Indexed"]).value == "Indexed" {
        at.field("completions").required_because("when completion mode is Indexed");
        at.field("parallelism").between(0, MAX_INDEXED);
        at.field("maxFailedIndexes").between(0, at.get("completions").int().min(MAX_INDEXED));
        at.field("successPolicy").with(|policy| success_policy(policy, at.get("completions").int()));
    } else {
        for field in ["backoffLimitPerIndex", "maxFailedIndexes", "successPolicy"] {
            at.field(field).invalid_if(true, "requires indexed completion mode");
        }
    }
    if at.has("maxFailedIndexes") {
        at.field("backoffLimitPerIndex").required_because("when maxFailedIndexes is specified");
    }
    at.field("podFailurePolicy.rules").max_items(20).each(|rule| failure_rule(rule, at.value));
    at.field("podReplacementPolicy").one_of(if at.has("podFailurePolicy") {
        &["Failed"]
    } else {
        &["Failed", "TerminatingOrFailed"]
    });

    at.field("template").with(pod::template);
    let restart = at.field("template.spec.restartPolicy");
    match restart.str() {
        "Always" => restart.missing("valid values: \"OnFailure\", \"Never\""),
        "OnFailure" if at.has("podFailurePolicy") => {
            restart.invalid("only \"Never\" is supported when podFailurePolicy is specified")
        }
        _ => {}
    }
}

fn failure_rule(at: At, spec: &Value) {
    let action = at.field("action").required().one_of(&["Count", "FailIndex", "FailJob", "Ignore"]);
    action.invalid_if(
        action.value == "FailIndex" && spec["backoffLimitPerIndex"].is_null(),
        "requires the backoffLimitPerIndex to be set",
    );
    at.invalid_if(
        at.has("onExitCodes") == at.has("onPodConditions"),
        "specifying exactly one of OnExitCodes and OnPodConditions is required",
    );
    at.field("onExitCodes").with(|codes| {
        codes.field("operator").required().one_of(&["In", "NotIn"]);
        let (name, pod) = (codes.field("containerName"), &spec["template"]["spec"]);
        let mut containers = pod["containers"].items().iter().chain(pod["initContainers"].items());
        name.invalid_if(
            !containers.any(|container| container["name"] == *name.value),
            "must be one of the container or initContainer names in the pod template",
        );
        let values = codes.field("values").max_items(255).unique("");
        values.each(|code| {
            code.invalid_if(code.value.is_zero() && codes.get("operator") == "In", "must not be 0 for the In operator");
        });
        values.invalid_if(!values.value.items().is_sorted_by_key(Value::int), "must be ordered");
        if !codes.has("values") {
            values.invalid("at least one value is required");
        }
    });
    at.field("onPodConditions").max_items(20).each(|pattern| {
        pattern.field("type").is(names::qualified_name);
        pattern.field("status").one_of(&["False", "True", "Unknown"]);
    });
}

fn success_policy(at: At, completions: i64) {
    at.field("rules")
        .required_because("at least one rules must be specified when the successPolicy is specified")
        .max_items(20)
        .each(|rule| {
            if rule.value.is_zero() {
                rule.missing("at least one of succeededCount or succeededIndexes must be specified");
            }
            let listed = indexes(rule.field("succeededIndexes").max_bytes(64 << 10), completions);
            rule.field("succeededCount").between(0, listed.unwrap_or(completions));
        });
}

/// A list such as `1,3-5`. Gives how many it names.
pub(super) fn indexes(at: At, completions: i64) -> Option<i64> {
    let ranges = at.value.as_str()?.split_terminator(',').map(|range| range.split_once('-').unwrap_or((range, range)));
    let counted = ranges.into_iter().try_fold((0, 0), |(count, next), (first, last)| {
        let (first, last): (i64, i64) = (first.parse().ok()?, last.parse().ok()?);
        (next <= first && first <= last && last < completions).then(|| (count + last - first + 1, last + 1))
    });
    at.invalid_if(
        counted.is_none(),
        format_args!("must be increasing indexes and ranges, such as 1,3-5, each under {completions}"),
    );
    counted.map(|(count, _)| count)
}

fn cells(job: &Value, now: Time) -> Value {
    let (spec, status) = (&job["spec"], &job["status"]);
    let holds =
        |state: &&str| if *state == "Terminating" { table::is_terminating(job) } else { table::is_true(job, state) };
    let state = ["Complete", "Failed", "Terminating", "Suspended", "FailureTarget", "SuccessCriteriaMet"]
        .into_iter()
        .find(holds);
    let completions = match (spec["completions"].as_int(), spec["parallelism"].int()) {
        (None, parallelism @ 2..) => format!("{}/1 of {parallelism}", status["succeeded"].int()),
        (wanted, _) => format!("{}/{}", status["succeeded"].int(), wanted.unwrap_or(1)),
    };
    let duration =
        status.get("startTime").map(|start| table::age(start, Time::read(&status["completionTime"]).unwrap_or(now)));
    with_template(value!([state.unwrap_or("Running"), completions, duration.unwrap_or_default()]), spec)
}
