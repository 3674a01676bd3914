//! Carries out a plan, and waits for the caches to show what it did.

use std::time::Duration;

use futures_util::{StreamExt, stream::FuturesUnordered};
use skeg_api::{AnyObject, ApiError, ApiResult, Object, Reason, Request, ResourceId, Text, Value, Verb};

use super::plan::{Action, Failure, Note, Stage};
use crate::{Context, Key, Recorder, backoff, cache::Written, found};

const MOST_WRITES_IN_FLIGHT: usize = 128;

pub(super) struct Executor<'a> {
    pub context: &'a Context,
    pub recorder: Recorder,
    pub manager: Text,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub has_failed: bool,
    pub failure: Option<Failure>,
}

struct Done {
    resource: ResourceId,
    key: Key,
    written: Option<Written>,
    outcome: Outcome,
}

impl Executor<'_> {
    pub async fn run(&self, stages: Vec<Stage>) -> Outcome {
        let (mut outcome, mut done) = (Outcome::default(), Vec::new());
        let mut is_blocked = false;
        for stage in stages {
            is_blocked &= stage.needs_success;
            // Each success makes room for two more writes, so a refusal that would meet all of them costs one.
            let (mut waiting, mut in_flight, mut room) = (stage.actions.into_iter(), FuturesUnordered::new(), 1);
            let mut is_refused = is_blocked;
            loop {
                let free = if is_refused { 0 } else { room - in_flight.len() };
                in_flight.extend(waiting.by_ref().take(free).map(|action| self.perform(action)));
                let Some(mut one) = in_flight.next().await else { break };
                room = MOST_WRITES_IN_FLIGHT.min(room + 1);
                is_blocked |= one.outcome.has_failed;
                is_refused |= one.outcome.failure.is_some();
                outcome.has_failed |= one.outcome.has_failed;
                outcome.failure = outcome.failure.or(one.outcome.failure.take());
                done.push(one);
            }
        }
        for Done { resource, key, written, .. } in done {
            if let Some(written) = written {
                self.context.caches.catch_up(&resource, &key, &written).await;
            }
        }
        outcome
    }

    pub fn record(&self, note: Note) {
        self.recorder.record(note.about, note.severity, &note.reason, note.message);
    }

    async fn perform(&self, action: Action) -> Done {
        let key = action.key();
        let Action { mut request, uid, on_success, on_failure } = action;
        let resource = request.resource.clone();
        let is_creation = matches!(request.verb, Verb::Create(_)) && request.name.is_empty();
        let is_deletion = matches!(request.verb, Verb::Delete(_));
        if matches!(request.verb, Verb::Create(_) | Verb::Update(_) | Verb::Patch(..)) {
            request.options.field_manager = self.manager.clone();
        }
        let mut outcome = Outcome::default();
        let written = match self.context.client.call(request).await {
            Ok(reply) => {
                on_success.into_iter().for_each(|note| self.record(note));
                match revision_of(&reply) {
                    Some(revision) => Some(revision),
                    None if is_deletion => Some(Written::Gone { uid }),
                    None => self.look_up(&resource, &key, uid).await,
                }
            }
            Err(error) if error.is(Reason::NotFound) && !is_creation => {
                outcome.has_failed = !is_deletion;
                Some(Written::Gone { uid })
            }
            Err(error) => {
                let may_be_stale = error.code == 409 || error.code >= 500;
                outcome = self.failed(error, on_failure);
                if may_be_stale { self.look_up(&resource, &key, uid).await } else { None }
            }
        };
        Done { resource, key, written, outcome }
    }

    fn failed(&self, error: ApiError, note: Option<Note>) -> Outcome {
        if error.code == 409 {
            return Outcome { has_failed: true, failure: None };
        }
        let reason = note.as_ref().map(|note| note.reason.clone()).unwrap_or_default();
        if let Some(note) = note.filter(|_| !error.has_cause("NamespaceTerminating")) {
            self.record(Note { message: format!("{}: {}", note.message, error.message), ..note });
        }
        Outcome { has_failed: true, failure: Some(Failure { reason, error }) }
    }

    /// After a lost reply or a lost race, only the server knows what the caches must catch up with.
    async fn look_up(&self, resource: &ResourceId, key: &Key, uid: Text) -> Option<Written> {
        if key.name.is_empty() {
            return None;
        }
        let request = Request::new(Verb::Get, resource.clone(), &key.namespace, &key.name);
        let mut failures = 0;
        loop {
            let reply: ApiResult<_> = found(self.context.client.call(request.clone()).await);
            match reply {
                Ok(Some(object)) => return revision_of(&object),
                Ok(None) => return Some(Written::Gone { uid }),
                Err(error) if error.code < 500 && !error.is(Reason::TooManyRequests) => return None,
                Err(_) => failures += 1,
            }
            tokio::time::sleep(backoff(failures, Duration::from_millis(20), Duration::from_secs(5))).await;
        }
    }
}

fn revision_of(reply: &Value) -> Option<Written> {
    Some(AnyObject::of(reply).revision()).filter(|revision| *revision > 0).map(Written::Revision)
}
