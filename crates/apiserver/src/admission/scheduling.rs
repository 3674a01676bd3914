//! What the scheduler needs written into pods and nodes: priority, overhead, default tolerations and the first taint.

use std::sync::LazyLock;

use skeg_api::{ApiResult, Object, Value, node::RuntimeClass, scheduling::PriorityClass, value};

use super::{Admission, Operation};
use crate::server::Core;

const NOT_READY: &str = "node.kubernetes.io/not-ready";
const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
const TOLERATION_SECONDS: i64 = 300;

/// No pod goes to a node before it has reported ready.
pub fn taint_new_node(_: &Core, admission: &Admission, node: &mut Value) -> ApiResult<()> {
    let taint = value!({"key": NOT_READY, "effect": "NoSchedule"});
    if admission.creates("nodes")
        && !node["spec"]["taints"]
            .items()
            .iter()
            .any(|own| own["key"] == taint["key"] && own["effect"] == taint["effect"])
    {
        node["spec"]["taints"].list_mut().push(taint);
    }
    Ok(())
}

pub fn add_default_tolerations(_: &Core, admission: &Admission, pod: &mut Value) -> ApiResult<()> {
    static DEFAULTS: LazyLock<[Value; 2]> = LazyLock::new(|| {
        [NOT_READY, UNREACHABLE].map(|key| value!({"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": TOLERATION_SECONDS}))
    });
    if admission.creates("pods") || admission.updates("pods") {
        for default in DEFAULTS.iter() {
            let covers =
                |own: &Value| ["key", "effect"].into_iter().all(|key| own[key].is_null() || own[key] == default[key]);
            if !pod["spec"]["tolerations"].items().iter().any(covers) {
                pod["spec"]["tolerations"].list_mut().push(default.clone());
            }
        }
    }
    Ok(())
}

fn default_priority(core: &Core) -> Option<PriorityClass> {
    core.cache
        .all::<PriorityClass>("")
        .into_iter()
        .filter(PriorityClass::global_default)
        .min_by_key(PriorityClass::value)
}

pub fn resolve_priority(core: &Core, admission: &Admission, pod: &mut Value) -> ApiResult<()> {
    let resolved = if admission.updates("pods") {
        admission.old["spec"].clone()
    } else if admission.creates("pods") {
        let class = match pod["spec"]["priorityClassName"].as_str() {
            Some(name) => Some(
                core.cache
                    .get::<PriorityClass>("", name)
                    .ok_or_else(|| admission.forbid(pod, format!("no PriorityClass with name {name} was found")))?,
            ),
            None => default_priority(core),
        };
        pod["spec"].set("priorityClassName", class.as_ref().map(Object::name));
        let policy = class.as_ref().and_then(PriorityClass::preemption_policy).unwrap_or("PreemptLowerPriority");
        value!({"priority": class.as_ref().map_or(0, PriorityClass::value), "preemptionPolicy": policy})
    } else {
        return Ok(());
    };
    for key in ["priority", "preemptionPolicy"] {
        match pod["spec"].get(key) {
            None => pod["spec"].set(key, &resolved[key]),
            Some(given) if *given != resolved[key] && admission.operation == Operation::Create => {
                return Err(admission.forbid(
                    pod,
                    format!(
                        "the {key} ({given}) must not be provided in pod spec; its PriorityClass gives {}",
                        resolved[key]
                    ),
                ));
            }
            Some(_) => {}
        }
    }
    Ok(())
}

pub fn allow_one_default_priority(core: &Core, admission: &Admission, class: &Value) -> ApiResult<()> {
    let wants_default =
        admission.call.resource.is("scheduling.k8s.io", "priorityclasses") && class["globalDefault"].is_true();
    match wants_default
        .then(|| default_priority(core))
        .flatten()
        .filter(|other| class["metadata"]["name"] != other.name())
    {
        Some(other) => Err(admission.forbid(
            class,
            format!("PriorityClass {} is already marked as default. Only one default can exist", other.name()),
        )),
        None => Ok(()),
    }
}

pub fn apply_runtime_class(core: &Core, admission: &Admission, pod: &mut Value) -> ApiResult<()> {
    if !admission.creates("pods") {
        return Ok(());
    }
    let class = match pod["spec"]["runtimeClassName"].as_str() {
        Some(name) => core
            .cache
            .get::<RuntimeClass>("", name)
            .ok_or_else(|| admission.forbid(pod, format!("pod rejected: RuntimeClass {name:?} not found")))?
            .into(),
        None => Value::Null,
    };
    let (overhead, scheduling) = (&class["overhead"]["podFixed"], &class["scheduling"]);
    if pod["spec"].get("overhead").is_some_and(|given| given != overhead) {
        return Err(admission.forbid(pod, "pod rejected: Pod's Overhead doesn't match RuntimeClass's defined Overhead"));
    }
    pod["spec"].set("overhead", overhead);
    for (key, wanted) in scheduling["nodeSelector"].entries() {
        if let Some(own) = pod["spec"]["nodeSelector"].get(key).filter(|own| *own != wanted) {
            return Err(admission.forbid(
                pod,
                format!(
                    "conflict: runtimeClass.scheduling.nodeSelector[{key}] = {}; pod.spec.nodeSelector[{key}] = {}",
                    wanted.str(),
                    own.str()
                ),
            ));
        }
        pod["spec"]["nodeSelector"].set(key, wanted);
    }
    for toleration in scheduling["tolerations"].items() {
        if !pod["spec"]["tolerations"].items().contains(toleration) {
            pod["spec"]["tolerations"].list_mut().push(toleration.clone());
        }
    }
    Ok(())
}
