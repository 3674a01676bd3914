//! Events. `events.k8s.io` serves the core group's, under other field names.

use skeg_api::{Time, Value, names, value};

use crate::{At, Conversion, Kind, table};

/// As the core group has them, and as `events.k8s.io` does.
const RENAMED: [(&str, &str); 7] = [
    ("involvedObject", "regarding"),
    ("message", "note"),
    ("source", "deprecatedSource"),
    ("firstTimestamp", "deprecatedFirstTimestamp"),
    ("lastTimestamp", "deprecatedLastTimestamp"),
    ("count", "deprecatedCount"),
    ("reportingComponent", "reportingController"),
];

const SHARED: Kind = Kind {
    creates_on_update: true,
    columns: "Last Seen, Type, Reason, Object, Subobject*, Source*, Message, First Seen*, Count*, Name*",
    cells,
    ..Kind::PLAIN
};

pub(crate) static EVENT: Kind = Kind {
    name: names::path_segment,
    validate,
    selectable: &[
        "involvedObject.kind",
        "involvedObject.namespace",
        "involvedObject.name",
        "involvedObject.uid",
        "involvedObject.apiVersion",
        "involvedObject.resourceVersion",
        "involvedObject.fieldPath",
        "reason",
        "reportingComponent",
        "source=source.component|reportingComponent",
        "type",
    ],
    ..SHARED
};

pub(crate) static NEW_EVENT: Kind = Kind {
    validate: validate_strictly,
    selectable: &[
        "regarding.kind=involvedObject.kind",
        "regarding.namespace=involvedObject.namespace",
        "regarding.name=involvedObject.name",
        "regarding.uid=involvedObject.uid",
        "regarding.apiVersion=involvedObject.apiVersion",
        "regarding.resourceVersion=involvedObject.resourceVersion",
        "regarding.fieldPath=involvedObject.fieldPath",
        "reason",
        "reportingController=reportingComponent",
        "type",
    ],
    conversion: Some(Conversion {
        stored_api_version: "v1",
        to_stored: |event| RENAMED.into_iter().for_each(|(core, new)| rename(event, new, core)),
        from_stored: |event| RENAMED.into_iter().for_each(|(core, new)| rename(event, core, new)),
    }),
    ..SHARED
};

fn rename(event: &mut Value, from: &str, to: &str) {
    let moved = event.remove(from);
    event.set(to, moved);
}

fn validate(at: At) {
    let (namespace, subject) = (at.get("metadata.namespace"), at.field("involvedObject.namespace"));
    let is_beside_subject = match (subject.is_set(), at.has("eventTime")) {
        (true, is_new_style) => is_new_style || subject.value == namespace,
        (false, is_new_style) => namespace == "default" || is_new_style && namespace == "kube-system",
    };
    subject.or_empty().invalid_if(!is_beside_subject, "does not match event.namespace");
    if at.has("eventTime") {
        at.field("reportingComponent").required().is(names::qualified_name);
        for field in ["reportingInstance", "action", "reason"] {
            at.field(field).required().max_bytes(128);
        }
        at.field("message").max_bytes(1024);
    }
}

fn validate_strictly(at: At) {
    validate(at);
    at.field("series").changed().with(|series| {
        series.field("count").invalid_if(series.get("count").int() < 2, "should be at least 2");
        series.field("lastObservedTime").required();
    });
    if at.is_update {
        for field in RENAMED.iter().map(|(core, _)| *core).chain([
            "reason",
            "type",
            "eventTime",
            "action",
            "related",
            "reportingInstance",
        ]) {
            at.field(field).immutable();
        }
        return;
    }
    at.field("eventTime").required();
    at.field("type")
        .or_empty()
        .invalid_if(!matches!(at.get("type").str(), "Normal" | "Warning"), "must be Normal or Warning");
    for field in ["firstTimestamp", "lastTimestamp", "count", "source"] {
        at.field(field).optional().invalid_if(true, "needs to be unset");
    }
}

fn cells(event: &Value, now: Time) -> Value {
    let first = event.get("firstTimestamp").unwrap_or(&event["eventTime"]);
    let last = event["series"].get("lastObservedTime").or(event.get("lastTimestamp")).unwrap_or(first);
    let count = event["series"].get("count").or(event.get("count")).map_or(1, Value::int);
    let subject = &event["involvedObject"];
    let name = subject.get("name").map(|name| format!("/{}", name.str())).unwrap_or_default();
    let component = table::or(&event["source"]["component"], event["reportingComponent"].str());
    let source = match table::or(&event["source"]["host"], event["reportingInstance"].str()) {
        instance if instance.is_empty() => component,
        instance => format!("{component}, {instance}"),
    };
    value!([
        table::age(last, now),
        event["type"].str(),
        event["reason"].str(),
        subject["kind"].str().to_lowercase() + &name,
        subject["fieldPath"].str(),
        source,
        event["message"].str().trim(),
        table::age(first, now),
        count,
    ])
}
