//! HorizontalPodAutoscalers. They are stored as v2; v1 carries what it has no field for in annotations.

use skeg_api::{Time, Value, names, value};

use crate::{
    At, Conversion, Kind,
    defaults::{Defaulters, drop_disabled, fill},
    table,
};

/// Each metric type, and the field that holds its source.
const SOURCES: [(&str, &str); 5] = [
    ("Object", "object"),
    ("External", "external"),
    ("Pods", "pods"),
    ("Resource", "resource"),
    ("ContainerResource", "containerResource"),
];

/// Annotations of v1, and the fields of v2 that they carry.
const CARRIED: [(&str, &str, &str); 4] = [
    ("autoscaling.alpha.kubernetes.io/metrics", "spec", "metrics"),
    ("autoscaling.alpha.kubernetes.io/behavior", "spec", "behavior"),
    ("autoscaling.alpha.kubernetes.io/current-metrics", "status", "currentMetrics"),
    ("autoscaling.alpha.kubernetes.io/conditions", "status", "conditions"),
];

/// v1's one metric: its field there, and v2's section, list and measure.
const CPU: [(&str, &str, &str, &str); 2] = [
    ("targetCPUUtilizationPercentage", "spec", "metrics", "target"),
    ("currentCPUUtilizationPercentage", "status", "currentMetrics", "current"),
];

pub(crate) const DEFAULTS: Defaulters = &[
    ("autoscaling.v1.HorizontalPodAutoscalerSpec", |spec| fill(spec, "minReplicas", 1)),
    ("autoscaling.v2.HorizontalPodAutoscalerSpec", |spec| {
        fill(spec, "minReplicas", 1);
        fill(spec, "metrics", value!([cpu_metric("target", &80.into())]));
    }),
    ("autoscaling.v2.HPAScalingRules", |rules| drop_disabled(rules, &["tolerance"])),
    ("autoscaling.v2.HorizontalPodAutoscalerBehavior", |behavior| {
        let policy = |unit: &str, amount: i64| value!({"type": unit, "value": amount, "periodSeconds": 15});
        fill(behavior, "scaleUp.stabilizationWindowSeconds", 0);
        fill(behavior, "scaleUp.selectPolicy", "Max");
        fill(behavior, "scaleUp.policies", value!([policy("Pods", 4), policy("Percent", 100)]));
        fill(behavior, "scaleDown.selectPolicy", "Max");
        fill(behavior, "scaleDown.policies", value!([policy("Percent", 100)]));
    }),
];

const SHARED: Kind = Kind {
    validate,
    validate_status: |at| at.counts(&["status.currentReplicas", "status.desiredReplicas"]),
    columns: "Name, Reference, Targets, MinPods, MaxPods, Replicas, Age",
    cells,
    ..Kind::PLAIN
};

pub(crate) static AUTOSCALER: Kind = SHARED;
pub(crate) static AUTOSCALER_V1: Kind =
    Kind { conversion: Some(Conversion { stored_api_version: "autoscaling/v2", to_stored, from_stored }), ..SHARED };

fn cpu_metric(measure: &str, percent: &Value) -> Value {
    let mut amount = value!({"averageUtilization": percent});
    amount.set("type", (measure == "target").then_some("Utilization"));
    value!({"type": "Resource", "resource": {"name": "cpu", (measure): amount}})
}

fn to_stored(autoscaler: &mut Value) {
    for (annotation, section, field) in CARRIED {
        let carried =
            autoscaler["metadata"].get_mut("annotations").and_then(|annotations| annotations.remove(annotation));
        autoscaler[section].set(field, carried.and_then(|json| Value::from_json(json.str().as_bytes()).ok()));
    }
    let percent = autoscaler["spec"].remove(CPU[0].0).map(|percent| cpu_metric("target", &percent));
    if let Some(metric) = percent {
        autoscaler["spec"]["metrics"].list_mut().push(metric);
    }
    if let Some(percent) = autoscaler["status"].remove(CPU[1].0) {
        fill(autoscaler, "status.currentMetrics", value!([cpu_metric("current", &percent)]));
    }
}

fn from_stored(autoscaler: &mut Value) {
    for (field, section, list, measure) in CPU {
        let percent_of = |metric: &Value| {
            metric["resource"][measure]
                .get("averageUtilization")
                .filter(|_| metric["resource"]["name"] == "cpu")
                .cloned()
        };
        let percent = autoscaler[section][list].items().iter().find_map(percent_of);
        autoscaler[section].set(field, percent);
        if section == "spec" {
            autoscaler[section][list].list_mut().retain(|metric| percent_of(metric).is_none());
        }
    }
    for (annotation, section, field) in CARRIED {
        if let Some(carried) = autoscaler[section].remove(field).filter(|carried| !carried.is_zero()) {
            autoscaler["metadata"]["annotations"].set(annotation, carried.to_string());
        }
    }
}

fn reference(at: At) {
    for field in ["kind", "name"] {
        at.field(field).required().is(names::path_segment);
    }
}

fn validate(at: At) {
    let spec = at.field("spec");
    let (least, most) = (spec.field("minReplicas").positive(), spec.field("maxReplicas").positive());
    most.invalid_if(most.value.int() < least.value.int(), "must be greater than or equal to `minReplicas`");
    reference(spec.field("scaleTargetRef"));
    spec.field("metrics").each(metric);
    for direction in ["behavior.scaleUp", "behavior.scaleDown"] {
        spec.field(direction).with(|rules| {
            rules.field("stabilizationWindowSeconds").between(0, 3600);
            rules.field("selectPolicy").one_of(&["Disabled", "Max", "Min"]);
            rules.field("policies").each(|policy| {
                policy.field("type").one_of(&["Percent", "Pods"]);
                policy.field("value").positive();
                policy.field("periodSeconds").between(1, 1800);
            });
        });
    }
}

fn metric(at: At) {
    let metric_type = at.field("type").required().one_of(&SOURCES.map(|(name, _)| name)).str();
    let present = SOURCES.iter().filter(|(_, field)| at.has(field)).count();
    for (name, field) in SOURCES {
        let source = at
            .field(field)
            .forbidden_if(present > 1 && name != metric_type, "must populate the given metric source only");
        if name == metric_type {
            source.required_because("must populate information for the given metric source");
        }
        source.with(|source| {
            let is_resource = name.ends_with("Resource");
            source.field(if is_resource { "name" } else { "metric.name" }).required();
            if name == "ContainerResource" {
                source.field("container").required().is(names::dns_label);
            }
            source.field("describedObject").with(reference);
            target(source.field("target"), name);
        });
    }
}

fn target(at: At, metric_type: &str) {
    at.field("type").required().invalid_if(
        !matches!(at.get("type").str(), "Utilization" | "Value" | "AverageValue"),
        "must be either Utilization, Value, or AverageValue",
    );
    let given = ["value", "averageValue", "averageUtilization"].map(|field| at.field(field).positive().is_set());
    match (metric_type, given) {
        ("Resource" | "ContainerResource", [_, false, false]) => {
            at.field("averageUtilization").missing("must set either a target raw value or a target utilization")
        }
        ("Resource" | "ContainerResource", [_, true, true]) => {
            at.field("averageValue").forbidden("may not set both a target raw value and a target utilization")
        }
        ("Pods", [_, false, _]) | ("Object" | "External", [false, false, _]) => {
            at.field("averageValue").missing("must set a target value")
        }
        ("External", [true, true, _]) => {
            at.field("value").forbidden("may not set both a target value for metric and a per-pod target")
        }
        _ => {}
    }
}

fn cells(autoscaler: &Value, _: Time) -> Value {
    let (spec, status) = (&autoscaler["spec"], &autoscaler["status"]);
    let shown = spec["metrics"].items().iter().enumerate().map(|(index, metric)| {
        let field = SOURCES.iter().find(|(name, _)| metric["type"] == *name).map_or("", |(_, field)| field);
        let (target, current) = (&metric[field]["target"], &status["currentMetrics"][index][field]["current"]);
        let measure = ["averageValue", "averageUtilization", "value"]
            .into_iter()
            .find(|measure| target[*measure].is_set())
            .unwrap_or_default();
        let amount = |side: &Value| {
            side.get(measure).map_or("<unknown>".into(), |amount| {
                table::or(amount, "") + if measure == "averageUtilization" { "%" } else { "" }
            })
        };
        let name = metric[field].get("name").map(|name| format!("{}: ", name.str())).unwrap_or_default();
        let average = if measure == "averageValue" && matches!(field, "object" | "external") { " (avg)" } else { "" };
        format!("{name}{}/{}{average}", amount(current), amount(target))
    });
    let shown: Vec<_> = shown.collect();
    let more = if shown.len() > 2 { format!(" + {} more...", shown.len() - 2) } else { String::new() };
    value!([
        format!("{}/{}", spec["scaleTargetRef"]["kind"].str(), spec["scaleTargetRef"]["name"].str()),
        shown[..shown.len().min(2)].join(", ") + &more,
        table::or(&spec["minReplicas"], "<unset>"),
        spec["maxReplicas"],
        status["currentReplicas"].int(),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::Fixture;

    const AUTOSCALER: Fixture = Fixture(
        "autoscaling/v2",
        "horizontalpodautoscalers",
        "spec: {maxReplicas: 3, scaleTargetRef: {kind: Deployment, name: web}}",
    );

    #[test]
    fn validation() {
        AUTOSCALER.check_creates(
            "spec: {minReplicas: 5} => spec.maxReplicas Invalid
             spec: {metrics: [{type: Pods}]} => spec.metrics[0].pods Required
             spec: {behavior: {scaleUp: {stabilizationWindowSeconds: 9999}}} => spec.behavior.scaleUp.stabilizationWindowSeconds Invalid",
        );
        assert_eq!(AUTOSCALER.row(""), r#"["x","Deployment/web","cpu: <unknown>/80%","1",3,0,"<unknown>"]"#);
    }

    #[test]
    fn nothing_is_lost_through_v1() {
        let stored = AUTOSCALER.create(
            "spec: {behavior: {}, metrics: [{type: Pods, pods: {metric: {name: rps}, target: {type: AverageValue, averageValue: 1k}}},
             {type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}}]}",
        );
        let mut converted = stored.clone();
        from_stored(&mut converted);
        assert_eq!(converted["spec"]["targetCPUUtilizationPercentage"].int(), 50);
        to_stored(&mut converted);
        assert_eq!(converted["spec"], stored["spec"]);
    }
}
