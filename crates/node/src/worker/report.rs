//! Writes a pod's status to the API, merging changes that come faster than they can be written.

use std::sync::Arc;
use std::time::Duration;

use skeg_api::core::{Pod, PodStatus};
use skeg_api::{ApiResult, Object, Reason, Time, value};
use skeg_client::{Client, backoff};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};

use crate::Agent;
use crate::lifecycle::status::{merge, statuses};

/// A status that only says "starting" is held back this long, by when most pods have something better to say.
const HOLD_BACK: Duration = Duration::from_millis(250);
/// After an edit of its spec, a pod's status is held back this long. That merges the steps of a restart into one write,
/// and spares the editor's next request a conflict.
const SETTLING: Duration = Duration::from_millis(500);
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Default, PartialEq)]
pub struct Report {
    /// The object that carries the status: the pod, or a static pod's mirror. `None` while there is none.
    pub object: Option<Pod>,
    pub status: PodStatus,
    /// The pod is being deleted and nothing of it runs, so its object can go.
    pub is_released: bool,
}

fn is_merely_starting(status: &PodStatus) -> bool {
    let is_quiet = |container: &skeg_api::core::ContainerStatus| {
        container.state().waiting().is_none_or(|w| w.message().is_empty())
    };
    status.phase() == "Pending" && statuses(status).all(is_quiet)
}

pub async fn keep_reported(agent: Arc<Agent>, mut reports: watch::Receiver<Report>) {
    let (hold_until, mut failures) = (Instant::now() + HOLD_BACK, 0);
    let (mut newest, mut generation, mut settled_at) = (None::<Pod>, None, Instant::now());
    loop {
        let report = reports.borrow_and_update().clone();
        let observed = report.status.observed_generation();
        if report.object.is_some()
            && generation.replace(observed).is_some_and(|last| last != observed)
            && settled_at < Instant::now()
        {
            settled_at = Instant::now() + SETTLING;
        }
        let until = if is_merely_starting(&report.status) { hold_until.max(settled_at) } else { settled_at };
        let is_held = until > Instant::now() && !report.object.as_ref().is_some_and(Object::is_terminating);
        if is_held && timeout_at(until, reports.changed()).await.is_ok_and(|got| got.is_ok()) {
            continue;
        }
        if let Some(heard) = &report.object {
            // The reply to our own write comes before its event does.
            let known = newest.take().filter(|own| own.uid() == heard.uid() && own.revision() > heard.revision());
            let object = newest.insert(known.unwrap_or_else(|| heard.clone()));
            if let Err(error) = Box::pin(write(&agent.context.client, object, &report)).await {
                failures += 1;
                if failures == 10 {
                    tracing::warn!(
                        "cannot report the status of the pod {}/{}: {error}",
                        heard.namespace(),
                        heard.name()
                    );
                }
                sleep(backoff(failures, FIRST_RETRY, LONGEST_RETRY)).await;
                continue;
            }
        }
        failures = 0;
        if reports.changed().await.is_err() {
            return;
        }
    }
}

async fn write(client: &Client, object: &mut Pod, report: &Report) -> ApiResult<()> {
    loop {
        let merged = merge(object.status(), &report.status, Time::now());
        // Nothing brings a finished pod back. The lifecycle agrees once it hears of it.
        if merged == *object.status() || object.is_finished() && merged.phase() != object.status().phase() {
            break;
        }
        match client.update_status(&object.clone().with_status(merged)).await {
            Ok(written) => {
                *object = written;
                break;
            }
            Err(error) if error.is(Reason::Conflict) || error.is(Reason::NotFound) => {
                match client.find::<Pod>(object.namespace(), object.name()).await? {
                    Some(fresh) if fresh.uid() == object.uid() && fresh.revision() == object.revision() => {
                        return Err(error);
                    }
                    Some(fresh) if fresh.uid() == object.uid() => *object = fresh,
                    _ => return Ok(()),
                }
            }
            Err(error) => return Err(error),
        }
    }
    if report.is_released && object.meta().deletion_grace_period_seconds() != Some(0) {
        return delete_now(client, object).await;
    }
    Ok(())
}

/// Deletes this very pod, and no successor of the same name.
pub async fn delete_now(client: &Client, pod: &Pod) -> ApiResult<()> {
    let options = value!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.uid()}});
    match client.delete::<Pod>(pod.namespace(), pod.name(), options.into()).await {
        Err(error) if error.is(Reason::Conflict) => Ok(()),
        other => other,
    }
}
