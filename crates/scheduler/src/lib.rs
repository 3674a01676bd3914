//! Chooses a node for each pod. The [`planner`] decides one pod at a time with no I/O, and counts each choice at once,
//! so many bindings can be in flight without overfilling a node.

#![forbid(unsafe_code)]

mod cluster;
mod filters;
mod observed;
mod planner;
mod preemption;
mod ranking;
mod refusal;
mod scores;
mod shape;
#[cfg(test)]
mod tests;
mod topology;
mod volumes;
mod writer;

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use observed::{Inbox, Observed};
use planner::{Decision, Planner};
use skeg_client::{Context, backoff};
use tokio::time::{Instant, sleep, sleep_until};
use writer::Writer;

const MOST_WRITES_IN_FLIGHT: usize = 256;
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// Refused pods are tried again at once, and then not for this long for each of them, so that a crowd of them cannot
/// take all the time from pods that fit.
const REST_PER_REFUSED_POD: Duration = Duration::from_micros(100);

/// Schedules the pods that name `default-scheduler`, until this future is dropped.
pub async fn run(context: Context) {
    let (observed, inbox) = (Observed::new(&context.caches), Inbox::default());
    let subscriptions = observed.subscribe(&inbox);
    for subscription in &subscriptions {
        subscription.synced().await;
    }
    let mut planner = Planner::new(observed.clone(), context.random(planner::NAME));
    let writer = Writer { recorder: context.recorder.named(planner::NAME), claims: observed.claims, context };
    // Waiting for a volume takes no place among the writes, or slow storage would hold up every pod.
    let (mut writes, mut waits, mut retries) =
        (FuturesUnordered::new(), FuturesUnordered::new(), FuturesUnordered::new());
    let mut next_review = Instant::now();
    loop {
        let news = std::mem::take(&mut *inbox.news.lock());
        planner.absorb(news);
        if planner.due_for_review() > 0 && next_review <= Instant::now() {
            next_review = Instant::now() + REST_PER_REFUSED_POD * planner.due_for_review() as u32;
            planner.review();
        }
        let (pod, has_worked) = tokio::select! {
            biased;
            Some(done) = writes.next() => done,
            Some(done) = waits.next() => done,
            Some(pod) = retries.next() => {
                planner.retry(&pod);
                continue;
            }
            () = tokio::task::consume_budget(), if planner.has_work() && writes.len() < MOST_WRITES_IN_FLIGHT => {
                if let Some(decision) = planner.decide_next() {
                    let awaits_volumes = matches!(&decision, Decision::Bind { supplies, .. } if !supplies.is_empty());
                    if awaits_volumes { &mut waits } else { &mut writes }.push(writer.carry_out(decision));
                }
                continue;
            }
            () = inbox.bell.notified() => continue,
            () = sleep_until(next_review), if planner.due_for_review() > 0 => continue,
        };
        if has_worked {
            planner.succeeded(&pod);
        } else {
            let delay = backoff(planner.failed(&pod), FIRST_RETRY, LONGEST_RETRY);
            retries.push(async move {
                sleep(delay).await;
                pod
            });
        }
    }
}
