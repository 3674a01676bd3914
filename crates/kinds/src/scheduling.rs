//! PriorityClasses and RuntimeClasses.

use skeg_api::{names, value};

use crate::{
    At, Kind,
    defaults::{Defaulters, fill, round_resources},
    meta, pod,
};

const MAX_USER_PRIORITY: i64 = 1_000_000_000;

pub(crate) const DEFAULTS: Defaulters = &[
    ("scheduling.v1.PriorityClass", |class| fill(class, "preemptionPolicy", "PreemptLowerPriority")),
    ("node.v1.Overhead", |overhead| round_resources(overhead, &["podFixed"])),
];

pub(crate) static PRIORITY_CLASS: Kind = Kind {
    prepare: |class, write| class["metadata"].set("generation", write.old["metadata"]["generation"].int().max(1)),
    validate: priority_class,
    columns: "Name, Value:integer, Global-Default:boolean, Age, PreemptionPolicy",
    cells: |class, _| value!([class["value"], class["globalDefault"].is_true(), class["preemptionPolicy"]]),
    ..Kind::PLAIN
};

fn priority_class(at: At) {
    let (name, value) = (at.field("metadata.name"), at.field("value").frozen("may not be changed in an update."));
    match (name.str(), value.value.int()) {
        ("system-cluster-critical", 2_000_000_000) | ("system-node-critical", 2_000_001_000) => {}
        (reserved, _) if reserved.starts_with("system-") => {
            name.forbidden("priority class names with 'system-' prefix are reserved for system use only")
        }
        (_, priority) => {
            value.forbidden_if(
                priority > MAX_USER_PRIORITY,
                "maximum allowed value of a user defined priority is 1000000000",
            );
        }
    }
    at.field("preemptionPolicy").one_of(&["PreemptLowerPriority", "Never"]).immutable();
}

pub(crate) static RUNTIME_CLASS: Kind = Kind {
    validate: |at| {
        at.field("handler").is(names::dns_label).immutable();
        at.field("overhead.podFixed").each_entry(pod::quantity_of);
        at.field("scheduling.nodeSelector").with(meta::labels);
        at.field("scheduling.tolerations").with(pod::tolerations).unique("");
    },
    creates_on_update: true,
    needs_version: true,
    columns: "Name, Handler, Age",
    cells: |class, _| value!([class["handler"]]),
    ..Kind::PLAIN
};
