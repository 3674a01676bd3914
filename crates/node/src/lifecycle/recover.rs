//! Builds the machine from what survives an agent: the runtime's records, and the pod's last status.

use std::collections::BTreeMap;

use skeg_api::Time;
use skeg_api::core::{ContainerStatus, PodStatus};
use skeg_runtime::{Cause, Exit, Identity, Run};

use super::slot::Live;
use super::start::{Resize, unseen_exit};
use super::status::{ID_PREFIX, statuses};
use super::{Lifecycle, Sandbox, SandboxState, Settings, Wanted};

impl Lifecycle {
    /// `sandbox` is the one that is running, if any. `runs` are oldest first. Send [`super::Input::Tick`] next.
    pub fn new(
        settings: Settings,
        wanted: Wanted,
        last: &PodStatus,
        sandbox: Option<Sandbox>,
        runs: Vec<Run>,
        now: Time,
    ) -> Self {
        let remembered = last.pod_ip().parse().ok().map(|ip| Sandbox { id: 0, ip });
        let mut machine = Self {
            settings,
            wanted: Wanted::default(),
            started_at: last.start_time().unwrap_or(now),
            sandbox: sandbox.map_or(SandboxState::Absent { failures: 0, retry_at: None }, SandboxState::Up),
            last_sandbox: sandbox.or(remembered),
            sandbox_trouble: None,
            slots: BTreeMap::new(),
            ending: None,
            resize: Resize::Idle,
            now,
            actions: Vec::new(),
            wake_at: None,
        };
        machine.want(wanted);
        for run in runs {
            if let Some(slot) = machine.slots.get_mut(run.identity.name.as_str()) {
                let older = std::mem::replace(&mut slot.previous, slot.current.replace(run));
                machine.actions.extend(older.map(|run| super::Action::Discard(run.identity)));
            }
        }
        for (name, slot) in &mut machine.slots {
            let reported = statuses(last).find(|status| status.name() == name);
            if slot.current.is_none() {
                slot.current = reported.and_then(run_from_status);
            }
            for run in slot.current.iter_mut().chain(&mut slot.previous).filter(|run| run.exit.is_none()) {
                let reported = reported.filter(|status| status.container_id().ends_with(&run.identity.id));
                if sandbox.is_none_or(|sandbox| sandbox.id != run.identity.sandbox) {
                    run.exit = reported.and_then(run_from_status).and_then(|run| run.exit).or(Some(unseen_exit(now)));
                    continue;
                }
                let mut live = Live::new(run, &slot.container);
                if let Some(status) = reported.filter(|status| status.state().running().is_some()) {
                    live.started |= status.started() == Some(true);
                    live.ready |= status.ready();
                    live.probes = if status.ready() { live.probes.resumed() } else { live.probes };
                    live.resources = status.resources().cloned().unwrap_or(live.resources);
                }
                slot.live = Some(live);
            }
        }
        machine
    }
}

/// Stands in for a record that is gone, so that a finished container does not run again nor a count go back.
fn run_from_status(status: &ContainerStatus) -> Option<Run> {
    let nanos = |time: Option<Time>| time.and_then(|time| time.as_nanosecond().try_into().ok()).unwrap_or(0);
    let identity = Identity {
        id: status.container_id().strip_prefix(ID_PREFIX)?.into(),
        name: status.name().into(),
        attempt: status.restart_count().try_into().ok()?,
        image: status.image().into(),
        image_ref: status.image_id().into(),
        ..Identity::default()
    };
    let ended = status.state().terminated();
    let exit = ended.map(|ended| Exit {
        code: ended.exit_code().try_into().unwrap_or(i32::MAX),
        cause: match ended.reason() {
            "OOMKilled" => Cause::OutOfMemory,
            "StartError" => Cause::NeverStarted,
            "Unknown" => Cause::Unknown,
            _ => Cause::Exited,
        },
        message: ended.message().into(),
        finished_at: nanos(ended.finished_at()),
    });
    let started_at = ended.map_or(status.state().running().and_then(|r| r.started_at()), |ended| ended.started_at());
    Some(Run { identity, started_at: nanos(started_at), user: None, exit })
}
