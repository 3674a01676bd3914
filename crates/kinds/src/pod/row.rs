//! A pod's line in `kubectl get pods`.

use skeg_api::{Time, Value, value};

use crate::table::{self, NONE};

pub(super) fn cells(pod: &Value, now: Time) -> Value {
    let (spec, status) = (&pod["spec"], &pod["status"]);
    let is_sidecar = |container: &&Value| {
        spec["initContainers"]
            .items()
            .iter()
            .any(|declared| declared["name"] == container["name"] && declared["restartPolicy"] == "Always")
    };
    let (init, main) = (status["initContainerStatuses"].items(), status["containerStatuses"].items());
    let blocking = init.iter().position(|container| {
        let has_succeeded = container["state"]["terminated"]["exitCode"].as_int() == Some(0);
        !(has_succeeded || is_sidecar(&container) && container["started"].is_true())
    });
    let is_initialising = blocking.is_some() && !table::is_true(pod, "Initialized");

    let running: Vec<_> = init.iter().filter(is_sidecar).chain(main.iter().filter(|_| !is_initialising)).collect();
    let ready = running
        .iter()
        .filter(|container| container["ready"].is_true() && container["state"]["running"].is_set())
        .count();
    let total = spec["containers"].items().len() + spec["initContainers"].items().iter().filter(is_sidecar).count();

    let counted = if is_initialising { init.iter().collect() } else { running };
    let restarts: i64 = counted.iter().map(|container| container["restartCount"].int()).sum();
    let last_end =
        counted.iter().map(|container| container.at("lastState.terminated.finishedAt")).max_by_key(|time| time.str());
    let restarts = match last_end.filter(|time| time.is_set() && restarts > 0) {
        Some(time) => format!("{restarts} ({} ago)", table::age(time, now)),
        None => restarts.to_string(),
    };

    let gates = spec["readinessGates"].items();
    let open_gates = gates.iter().filter(|gate| table::is_true(pod, gate["conditionType"].str())).count();
    value!([
        format!("{ready}/{total}"),
        summary(pod, blocking, is_initialising),
        restarts,
        table::or(&status["podIP"], NONE),
        table::or(&spec["nodeName"], NONE),
        table::or(&status["nominatedNodeName"], NONE),
        if gates.is_empty() { NONE.into() } else { format!("{open_gates}/{}", gates.len()) },
    ])
}

fn summary(pod: &Value, blocking: Option<usize>, is_initialising: bool) -> String {
    let status = &pod["status"];
    if table::is_terminating(pod) && status["reason"] == "NodeLost" {
        return "Unknown".into();
    }
    if table::is_terminating(pod) && !matches!(status["phase"].str(), "Succeeded" | "Failed") {
        return "Terminating".into();
    }
    let main = status["containerStatuses"].items();
    let troubled = main.iter().find_map(trouble).filter(|_| !is_initialising);
    let init = blocking.map(|at| {
        match trouble(&status["initContainerStatuses"][at]).filter(|reason| reason != "PodInitializing") {
            Some(reason) => format!("Init:{reason}"),
            None => format!("Init:{at}/{}", pod["spec"]["initContainers"].items().len()),
        }
    });
    let is_any_running =
        main.iter().any(|container| container["ready"].is_true() && container["state"]["running"].is_set());
    match troubled.or(init) {
        Some(reason) if reason == "Completed" && is_any_running => {
            if table::is_true(pod, "Ready") { "Running" } else { "NotReady" }.into()
        }
        Some(reason) => reason,
        None if table::condition(pod, "PodScheduled")["reason"] == "SchedulingGated" => "SchedulingGated".into(),
        None => table::or(&status["reason"], status["phase"].str()),
    }
}

/// Why a container is not running.
fn trouble(container: &Value) -> Option<String> {
    let (waiting, ended) = (&container["state"]["waiting"], &container["state"]["terminated"]);
    let reason = waiting.get("reason").or(ended.get("reason")).map(|reason| reason.str().to_owned());
    reason
        .or(ended.get("signal").map(|signal| format!("Signal:{signal}")))
        .or(ended.get("exitCode").map(|code| format!("ExitCode:{code}")))
}
