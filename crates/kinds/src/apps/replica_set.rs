use skeg_api::{Value, value};

use super::{count, long_running_template, replica_status, with_template, workload};
use crate::{At, Kind, defaults::fill, table};

const SHARED: Kind = Kind {
    validate_status: |at| replica_status(at, &["fullyLabeledReplicas", "readyReplicas", "availableReplicas"]),
    generation: &["spec"],
    selectable: &["status.replicas"],
    columns: "Name, Desired:integer, Current:integer, Ready:integer, Age, Containers*, Images*, Selector*",
    ..Kind::PLAIN
};

pub(crate) static REPLICA_SET: Kind = Kind {
    validate: |at| workload(at.field("spec")),
    cells: |set, _| with_template(counts(set), &set["spec"]),
    ..SHARED
};

pub(crate) static REPLICATION_CONTROLLER: Kind = Kind {
    validate: controller,
    orphans_by_default: true,
    cells: |controller, _| {
        let mut cells = with_template(counts(controller), &value!({"template": controller["spec"]["template"]}));
        cells.list_mut().pop();
        cells.list_mut().push(table::labels(&controller["spec"]["selector"]).into());
        cells
    },
    ..SHARED
};

fn counts(set: &Value) -> Value {
    ["spec.replicas", "status.replicas", "status.readyReplicas"].into_iter().map(|path| count(set, path)).collect()
}

pub(super) fn controller_defaults(controller: &mut Value) {
    let labels = controller.at("spec.template.metadata.labels").clone();
    fill(controller, "spec.selector", &labels);
    fill(controller, "metadata.labels", labels);
}

fn controller(at: At) {
    let spec = at.field("spec");
    spec.counts(&["replicas", "minReadySeconds"]);
    let selector = spec.field("selector").required();
    spec.field("template").required().with(long_running_template).with(|template| {
        let labels = template.field("metadata.labels");
        if selector.value.entries().iter().any(|(key, value)| labels.value[key.as_str()] != *value) {
            labels.invalid("`selector` does not match template `labels`");
        }
    });
}
