use skeg_api::value;

use crate::{Kind, meta, syntax, table};

pub(crate) static DISRUPTION_BUDGET: Kind = Kind {
    validate: |at| {
        let spec = at.field("spec");
        spec.invalid_if(
            spec.has("minAvailable") && spec.has("maxUnavailable"),
            "minAvailable and maxUnavailable cannot be both set",
        );
        syntax::share(spec.field("minAvailable"));
        syntax::share(spec.field("maxUnavailable"));
        spec.field("selector").with(meta::selector);
        spec.field("unhealthyPodEvictionPolicy").one_of(&["AlwaysAllow", "IfHealthyBudget"]);
    },
    validate_status: |at| {
        at.field("status").counts(&["disruptionsAllowed", "currentHealthy", "desiredHealthy", "expectedPods"]);
        at.field("status.conditions").with(meta::conditions);
    },
    name: skeg_api::names::path_segment,
    generation: &["spec"],
    needs_version: true,
    columns: "Name, Min Available, Max Unavailable, Allowed Disruptions:integer, Age",
    cells: |budget, _| {
        let spec = &budget["spec"];
        value!([
            table::or(&spec["minAvailable"], "N/A"),
            table::or(&spec["maxUnavailable"], "N/A"),
            budget["status"]["disruptionsAllowed"].int()
        ])
    },
    ..Kind::PLAIN
};
